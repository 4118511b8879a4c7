"""Says where each rank stood when its job stopped. Ranks that stood alike make one group."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from laterank.model.hang_causes import CAUSES, Cause
from laterank.model.hang_facts import Fact, Fault, Operation, Standing, When
from laterank.model.incidents import RankGroup
from laterank.model.wording import counted
from laterank.stream.hangs.chronology import time_near
from laterank.stream.hangs.directory import Directory, Rank
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.rank_names import names, operation_name
from laterank.stream.hangs.waiting import Waiting

_MOST_GROUPS, _MOST_HOSTS = 10, 8
# A larger size comes from a garbled rank number.
_MOST_RANKS = 2**17
_NO_REPORT = "no report in the input"
# What a fault says of the rank that reports it. For the first two, the table of causes speaks of the peer.
_OF_REPORTER: dict[Cause, str] = {
    "link_error": "had a transfer fail",
    "peer_gone": "lost a connection to a peer",
    "stopped": "was stopped by its launcher",
}


class _Report(NamedTuple):
    text: str
    when: When | None = None


def rank_groups(
    found: Explanation, facts: Sequence[Fact], directory: Directory, torch: Waiting
) -> list[RankGroup]:
    """The suspects come first, and then the others in the order of their reports. Empty without reports."""
    standings = [fact for fact in facts if isinstance(fact, Standing)]
    positions: dict[Rank, str] = {}
    for source in ("calls", "ras"):
        positions |= _positions(Waiting([each for each in standings if each.source == source], [], directory))
    positions |= _positions(torch)
    endings = _endings(found, facts, directory)
    if not positions and not endings:
        return []
    suspects = set(found.culprits)
    members: dict[tuple[bool, str, bool], list[Rank]] = defaultdict(list)
    every, unlisted = _all_ranks(directory)
    for rank in dict.fromkeys([*found.culprits, *every, *endings]):
        parts = [positions.get(rank), endings[rank].text if rank in endings else None]
        text = ", and ".join(filter(None, parts)) or _NO_REPORT
        members[rank in suspects, text, rank.is_process].append(rank)
    delays_s = _delays_s(endings)
    groups = {key: _group(key[0], key[1], ranks, delays_s) for key, ranks in members.items()}
    order = sorted(groups, key=lambda key: _order(groups[key]))
    # Silence is evidence, so those rows are never merged with others.
    rest = [key for key in order[_MOST_GROUPS:] if key[1] != _NO_REPORT]
    rest = rest if len(rest) > 1 else []
    kept = [groups[key] for key in order if key not in rest]
    for is_suspect in (True, False):
        if ranks := [rank for key in rest if key[0] == is_suspect for rank in members[key]]:
            kept.append(_group(is_suspect, "stood elsewhere", ranks, {}))
    if unlisted:
        who = counted(unlisted, "other rank")
        kept.append(RankGroup(who=who, stood=_NO_REPORT, ranks=unlisted, hosts=[], host_count=0))
    return sorted(kept, key=lambda group: not group.is_suspect)


def _all_ranks(directory: Directory) -> tuple[list[Rank], int]:
    """The ranks, and how many more there are where too few are named to list them all."""
    known = directory.processes
    # A process whose global rank is unknown may be any of the ranks that no line names.
    if directory.size > _MOST_RANKS or any(rank.rank is None for rank in known):
        return known, 0
    every, is_whole = directory.members([range(directory.size)])
    return (list(every.values()), 0) if is_whole else (known, max(directory.size - len(known), 0))


def _positions(waiting: Waiting) -> dict[Rank, str]:
    blocked = {(each.operation.group, each.operation.op) for each in waiting.graph.blocked}
    blocked |= {(group, None) for group, _ in blocked}
    found = {}
    for rank, status in waiting.statuses.items():
        if status.waits:
            found[rank] = f"waited in {operation_name(status.waits[0], waiting.groups.labels)}"
        elif status.positions:
            # Of its groups, the one in which others are held up says the most.
            last = max(
                status.positions.values(),
                key=lambda each: ((each.group, each.op) in blocked, each.enqueued, each.group, each.op or ""),
            )
            verb = "finished" if last.completed == last.enqueued else "last called"
            name = operation_name(Operation(last.group, last.enqueued, last.op), waiting.groups.labels)
            found[rank] = f"{verb} {name}" if last.enqueued > 0 else "made no call"
    return found


def _endings(found: Explanation, facts: Sequence[Fact], directory: Directory) -> dict[Rank, _Report]:
    """A rank's timeout, or else its first report of trouble. For the suspect of a fault, that fault."""
    reports = defaultdict(list)
    for fact in facts:
        if not isinstance(fact, Standing | Fault) or not (rank := directory.find(fact.who)):
            continue
        if rank.is_process and (text := _trouble(fact)):
            when = fact.when
            order = isinstance(fact, Fault), when.ts_us is None, when.ts_us or 0, when.offset, text
            reports[rank].append((order, _Report(text, when)))
    endings = {rank: min(own, key=lambda pair: pair[0])[1] for rank, own in reports.items()}
    if found.cause in CAUSES and (found.verdict == "failed" or found.cause == "dead"):
        endings |= dict.fromkeys(found.culprits, _Report(CAUSES[found.cause].phrase, found.when))
    return endings


def _trouble(fact: Standing | Fault) -> str | None:
    if isinstance(fact, Standing):
        return "timed out" if fact.timed_out else None
    # The program may have caught an error that it only printed.
    if fact.certainty == "printed":
        return None
    return _OF_REPORTER.get(fact.cause) or (CAUSES[fact.cause].phrase if fact.cause in CAUSES else None)


def _delays_s(endings: dict[Rank, _Report]) -> dict[Rank, int]:
    """From the first dated report to each rank's. Some lines have no year."""
    whens = {rank: each.when for rank, each in endings.items() if each.when and each.when.ts_us}
    near_us = min(((not when.year_known, when.ts_us or 0) for when in whens.values()), default=(0, 0))[1]
    times_us = {rank: time_near(when, near_us) or 0 for rank, when in whens.items()}
    first_us = min(times_us.values(), default=0)
    return {rank: round((time_us - first_us) / 1e6) for rank, time_us in times_us.items()}


def _group(is_suspect: bool, text: str, ranks: list[Rank], delays_s: dict[Rank, int]) -> RankGroup:
    ranks = sorted(ranks, key=lambda rank: rank.order)
    hosts = list(dict.fromkeys(rank.host for rank in ranks if rank.host))
    return RankGroup(
        who=names(ranks, brief=True),
        stood=text,
        is_suspect=is_suspect,
        ranks=sum(rank.is_process for rank in ranks),
        hosts=hosts[:_MOST_HOSTS],
        host_count=len(hosts),
        after_s=min((delays_s[rank] for rank in ranks if rank in delays_s), default=None),
    )


def _order(group: RankGroup) -> tuple[bool, bool, bool, int, int, str]:
    is_silent, is_undated = group.stood == _NO_REPORT, group.after_s is None
    return not group.is_suspect, is_silent, is_undated, group.after_s or 0, -group.ranks, group.stood
