"""The one reasoning over all the evidence on an attempt: `explain`.

1. A fault of a process or host comes before the timeouts and exits that it caused.
2. Next come errors that name the other end of a connection.
3. Otherwise the job hangs, and the waiting is followed to those who wait for nobody.
"""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from laterank.model.hang_causes import CAUSES
from laterank.model.hang_facts import DEFAULT_GROUP, Fact, Fault, Gap, GpuUse, Group, Lag, Standing, When
from laterank.model.incidents import RankGroup
from laterank.model.wording import counted, duration
from laterank.stream.hangs.chronology import earlier, latest_run
from laterank.stream.hangs.directory import Directory, Rank
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.first_fault import Faults
from laterank.stream.hangs.idle_gpus import with_idle_gpus
from laterank.stream.hangs.rank_names import names, sentence
from laterank.stream.hangs.standings import rank_groups
from laterank.stream.hangs.waiting import Waiting

_Kind = TypeVar("_Kind")
_MAY_BE_PAUSE = "The first rank often saves checkpoints alone, so this pages only after --stall-after-s."
BRIEF_WITH_EQUAL_COUNTS = "RAS's counts are equal, as in a pause, so this pages only after --stall-after-s."
_DUMP_MAY_BE_LOST = (
    "A rank that is dead or stuck may write none. If one was written, add it: it may clear that rank."
)
_FIRST_BY_GPUS = "This does not page: RAS's counts are equal, and it may be the first rank working alone."


def explain(
    facts: Sequence[Fact],
    *,
    stalled: bool = False,
    ended: bool = False,
    brief: bool = False,
    by_gpus: bool = False,
) -> Explanation | None:
    """None if the facts show neither a hang nor a failure.

    `stalled`: the caller has seen the collectives stop. Counts of calls alone prove nothing, because they
    differ in any running job. `ended`: the input is complete, and nothing shows that the job went on, so an
    error that a process printed was not caught. `brief`: the stop is so far no longer than a checkpoint.
    `by_gpus`: only the GPUs' states show it.
    """
    facts, earlier_runs = latest_run(_with_global_ranks(facts))
    directory = Directory(facts)
    standings = _only(Standing, facts)
    faults = Faults(_only(Fault, facts), standings, directory)
    hang = _Hang(facts, directory, faults)
    found = faults.own_fault(trust_printed=False) or faults.peer_fault()
    if found and found.cause == "dead" and stalled:
        # Nothing has ended the other ranks, which go on holding their GPUs.
        found.verdict, found.when = "stalled", None
    if not found and (stalled or hang.is_reported()):
        found = hang.explain()
        if found.cause in ("unknown", "inside"):
            found = faults.lost_port(hang.waiting_since()) or found
        found.by_gpus = by_gpus and not hang.is_reported()
        if not hang.is_reported() and (excuse := _why_no_page(found, directory, brief)):
            found.may_be_pause = True
            found.details.append(excuse)
        # An error that names no process is still the likeliest reason for a rank to be missing.
        if printed := faults.own_fault(trust_printed=True):
            found.details.append(f"The output also has an error that may have been caught. {printed.summary}")
    found = (
        found
        or (faults.own_fault(trust_printed=True) if ended else None)
        or faults.failed_collectives(trust_printed=ended)
    )
    if found:
        found.world_size, found.size_is_known = directory.size, directory.size_is_known
        found.culprits.sort(key=lambda rank: rank.order if rank.is_process else (True, 0, "", 0, ""))
        found.details += _neighbours(found.culprits, directory)
        found.details += [
            "The input also holds an earlier run that was stopped. This is the last."
        ] * earlier_runs
        found.timed_out = bool(hang.timeouts)
        found.waited_ms = max((each.waited_ms for each in hang.timeouts if each.waited_ms), default=None)
        found.standings = hang.rank_groups(found, facts)
    return found


def _why_no_page(found: Explanation, directory: Directory, brief: bool) -> str | None:
    if not found.by_gpus:
        is_first = found.cause == "absent" and any(map(directory.is_first, found.culprits))
        return _MAY_BE_PAUSE if brief and is_first else None
    # Without debug logs or records, any process may be the first.
    if not directory.comms or any(map(directory.is_first, found.culprits)):
        return _FIRST_BY_GPUS
    return BRIEF_WITH_EQUAL_COUNTS if brief else None


def _neighbours(culprits: list[Rank], directory: Directory) -> list[str]:
    """Launchers give each host consecutive ranks, so the neighbours narrow down where a rank runs."""
    if len(culprits) != 1 or culprits[0].host or (rank := culprits[0].rank) is None:
        return []
    beside = (directory.by_rank.get(number) for number in (rank - 1, rank + 1))
    places = [f"rank {each.rank} is on {each.host}" for each in beside if each and each.host]
    return [f"No line names the host of rank {rank}, but {' and '.join(places)}."] if places else []


def _only(kind: type[_Kind], facts: Sequence[Fact]) -> list[_Kind]:
    return [fact for fact in facts if isinstance(fact, kind)]


def _with_global_ranks(facts: Sequence[Fact]) -> list[Fact]:
    """Before PyTorch 2.2 a line has only the rank in its group, which is taken for the default group.

    That is wrong, and not done, if one such rank is in two collectives, or other lines have the global rank.
    """
    lines = [each for each in _only(Standing, facts) if each.source == "watchdog" and not each.hearsay]
    bare = [each for each in lines if each.who.rank is None and each.group_rank is not None]
    waits = {(each.group_rank, each.waits[0].seq) for each in bare if each.waits}
    usable = len(waits) == len({rank for rank, _ in waits}) and len(bare) == len(lines)

    def numbered(fact: Fact) -> Fact:
        if not isinstance(fact, Standing) or fact.who.rank is not None or fact.source != "watchdog":
            return fact
        groups = {wait.group for wait in fact.waits} | {each.group for each in fact.positions} or {None}
        if groups == {DEFAULT_GROUP} or (usable and groups == {None}):
            return replace(fact, who=replace(fact.who, rank=fact.group_rank))
        return fact

    return list(map(numbered, facts)) if bare else list(facts)


class _Hang:
    def __init__(self, facts: Sequence[Fact], directory: Directory, faults: Faults) -> None:
        self._directory, self._faults = directory, faults
        self._standings, self._lags, self._gaps = _only(Standing, facts), _only(Lag, facts), _only(Gap, facts)
        self._uses = _only(GpuUse, facts)
        self.timeouts = [each for each in self._standings if each.timed_out]
        # PyTorch's watchdog and its dumps count alike. RAS and the call logs each count in their own way.
        self._torch = Waiting(
            [each for each in self._standings if each.source in ("dump", "watchdog")],
            _only(Group, facts),
            directory,
            complainers=faults.complainers,
            lines_lost=bool(self._gaps),
        )

    def is_reported(self) -> bool:
        dumped = any(each.source == "dump" for each in self._standings)
        stuck = self._faults.of("watchdog_stuck", "unresponsive")
        desync = any(lag.source == "desync" for lag in self._lags)
        in_dumps = dumped and (self._torch.graph.blocked or self._torch.mismatch())
        return bool(self.timeouts or stuck or desync or in_dumps)

    def rank_groups(self, found: Explanation, facts: Sequence[Fact]) -> list[RankGroup]:
        return rank_groups(found, facts, self._directory, self._torch)

    def waiting_since(self) -> When | None:
        starts = [earlier(each.when, each.waited_ms * 1000) for each in self.timeouts if each.waited_ms]
        return min((when for when in starts if when.ts_us), key=lambda when: when.ts_us or 0, default=None)

    def explain(self) -> Explanation:
        found = self._torch.explain()
        if found.cause not in ("mismatch", "behind", "absent"):
            for other in filter(None, self._second_opinions()):
                narrows = set(other.culprits) < set(found.culprits) or not found.culprits
                # It is better evidence for the same ranks.
                confirms = other.cause == "unresponsive" and set(other.culprits) == set(found.culprits)
                if other.culprits and (narrows or (confirms and self.timeouts)):
                    other.details = found.details or other.details
                    found = other
                    break
        # After a timeout kernels are aborted, and an idle GPU no longer means anything.
        uneven = {at.group for each in self._standings if each.source == "ras" for at in each.positions}
        if (self._uses or uneven) and not self.is_reported():
            found = with_idle_gpus(found, self._uses, self._directory, uneven)
        found.summary = " ".join(filter(None, [found.summary or self._nobody(), self._timeouts_in_words()]))
        found.missing += self._missing(found)
        reports = [each.when for each in self.timeouts or self._standings if each.source != "calls"]
        reports = reports or [
            report.fault.when for report in self._faults.of("watchdog_stuck", "unresponsive")
        ]
        found.when = min(reports, key=lambda when: when.ts_us or when.read_at_us, default=None)
        return found

    def _second_opinions(self) -> list[Explanation | None]:
        """The most trusted comes first."""
        victims = {rank for rank, status in self._torch.statuses.items() if status.waits}
        counted_by = {
            source: Waiting(own, [], self._directory, victims=victims).explain()
            for source in ("ras", "calls")
            if (own := [each for each in self._standings if each.source == source])
        }
        fewest = {self._directory.find(lag.who) for lag in self._lags if lag.source == "records"} - victims
        ranks = [rank for rank in fewest if rank]
        by_records = ranks and sentence(f"{names(ranks)} got least far, by Inspector's records")
        return [
            self._by_desync_report(),
            self._by_fault("unresponsive"),
            counted_by.get("ras"),
            self._by_fault("watchdog_stuck"),
            # A rank with no call log is no suspect.
            calls if (calls := counted_by.get("calls")) and calls.cause == "absent" else None,
            Explanation("stalled", "absent", by_records, ranks) if by_records else None,
        ]

    def _by_desync_report(self) -> Explanation | None:
        lags = [lag for lag in self._lags if lag.source == "desync"]
        lags = [lag for lag in lags if lag.joined] or lags
        groups = {
            wait.group for status in self._torch.statuses.values() for wait in status.waits if wait.group
        }
        group = next(iter(groups), DEFAULT_GROUP)
        if not lags or len(groups) > 1:
            return None
        find = (
            self._directory.numbered
            if group == DEFAULT_GROUP
            else lambda n: self._torch.groups.member(group, n)
        )
        ranks = list({rank: None for lag in lags if (rank := find(lag.group_rank or 0))})
        # Those that have joined are the laggards only where the others have finished.
        if not ranks or (lags[0].joined and all(lag.joined for lag in self._lags)):
            return None
        what = f"did not {'finish' if lags[0].joined else 'join'} collective {lags[0].seq}"
        summary = sentence(f"{names(ranks)} {what}, by PyTorch's desync report")
        return Explanation("stalled", "behind" if lags[0].joined else "absent", summary, ranks)

    def _by_fault(self, cause: str) -> Explanation | None:
        """It sets ranks apart only if most others do not have it."""
        reports = [
            each for each in self._faults.of("watchdog_stuck", "unresponsive") if each.fault.cause == cause
        ]
        ranks = list({each.rank: None for each in reports if each.rank})
        if not ranks or (cause == "watchdog_stuck" and 2 * len(ranks) > self._directory.size):
            return None
        if cause == "watchdog_stuck" and not (self._directory.size_is_known or self.timeouts):
            return None
        known = reports[0].fault.cause
        return Explanation("stalled", known, sentence(f"{names(ranks)} {CAUSES[known].phrase}"), ranks)

    def _nobody(self) -> str:
        if stuck := self._faults.of("watchdog_stuck"):
            ranks = {each.rank for each in stuck if each.rank}
            where = f" on {names(ranks, brief=True)}" if ranks else ""
            return (
                f"PyTorch's watchdog was stuck{where}{f' for {d}' if (d := stuck[0].fault.detail) else ''}."
            )
        return "The evidence does not show which rank stopped first."

    def _timeouts_in_words(self) -> str:
        if not self.timeouts:
            return ""
        ranks: set[Rank] = {rank for each in self.timeouts if (rank := self._directory.find(each.who))}
        waited_ms = max(each.waited_ms or 0 for each in self.timeouts)
        after = f" after {duration(waited_ms / 1000)}" if waited_ms else ""
        if self._gaps or not ranks:
            return f"PyTorch's watchdog timed out{after}."
        if all(each.hearsay for each in self.timeouts):
            return sentence(f"{names(ranks, brief=True)} signalled a timeout")
        if len(ranks) == 1:
            return f"Only {names(ranks, brief=True)} reported a timeout{after and ','}{after}."
        return f"{counted(len(ranks), 'rank')} timed out{after}."

    def _missing(self, found: Explanation) -> list[str]:
        if self._gaps:
            merged = counted(max(gap.lines for gap in self._gaps), "line")
            return [f"Ray merged {merged} of other ranks into one. RAY_DEDUP_LOGS=0 prevents that."]
        missing = []
        dumped = {self._directory.find(each.who) for each in self._standings if each.source == "dump"}
        if dumped and (undumped := [rank for rank in found.culprits if rank not in dumped]):
            missing.append(f"No dump is from {names(undumped, brief=True)}. {_DUMP_MAY_BE_LOST}")
        if self.timeouts and not self._directory.size_is_known and found.cause in ("silent", "unknown"):
            missing.append("The job's size is not in the input, so a higher rank may be silent too.")
        return missing
