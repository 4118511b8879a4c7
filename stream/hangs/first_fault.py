"""Tells the fault that ended a job from the errors and exits that followed from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from laterank.model.hang_causes import CAUSES, NCCL_ERROR, FaultCause
from laterank.model.hang_facts import Fault, Standing, When
from laterank.model.wording import counted, listed
from laterank.stream.hangs.chronology import earlier, earliest, precedes
from laterank.stream.hangs.directory import Directory, Rank
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.rank_names import name, names, sentence

# Faults of the process or host that reports them. One early in the list can cause the later ones.
_OWN: tuple[FaultCause, ...] = (
    *("node_failure", "gpu_hardware", "port_down", "nic_failure", "gpu_memory", "host_memory", "cuda_error"),
    *("killed", "crash", "mismatch", "usage", "exception", "nccl_error", "dead", "exit"),
)
_ENDINGS = ("killed", "crash", "dead", "exit")
_ABOUT_PEERS: tuple[FaultCause, ...] = ("link_error", "peer_gone")
_OF_VICTIMS: tuple[FaultCause, ...] = (*_ABOUT_PEERS, "collective_error", "stopped", "watchdog_stuck")
# NCCL retries a transfer for up to about so long before anything waits visibly.
_PORT_RETRIES_US = 120_000_000
_ADD_STDERR = "If the input lacks part of the job's stderr, add it."
_ABORTED = f"PyTorch's watchdog also aborts a rank that has only waited. {_ADD_STDERR}"
_ONLY_EXITS = f"A rank that has only waited, or has lost a peer, also exits with an error. {_ADD_STDERR}"


@dataclass(frozen=True)
class _Report:
    fault: Fault
    rank: Rank | None

    @property
    def host(self) -> str | None:
        return self.rank.host if self.rank else None


def _has_exit_code(fault: Fault) -> bool:
    """Whether it ended by itself, and not by a signal."""
    return (fault.detail or "").startswith("exit code")


class Faults:
    def __init__(self, faults: Sequence[Fault], standings: Sequence[Standing], directory: Directory) -> None:
        self._directory = directory
        self._reports = [_Report(fault, directory.find(fault.who)) for fault in faults]
        timeouts = [(directory.find(each.who), each.when) for each in standings if each.timed_out]
        self._timed_out = {rank for rank, _ in timeouts}
        self._first_timeouts = earliest([when for _, when in timeouts])
        self._cancellations = earliest([each.fault.when for each in self.of("cancelled")])
        # When each rank said that it waits, or that a peer or its launcher has failed it.
        self._suffered: dict[Rank | None, list[When]] = defaultdict(list)
        for standing in standings:
            if standing.source == "watchdog" and standing.waits:
                self._suffered[directory.find(standing.who)].append(standing.when)
        # torchrun lists these under its root cause, which may only be the lowest rank that it found dead.
        also_listed = [each for each in self.of("stopped") if _has_exit_code(each.fault)]
        excused = set(self._suffered)
        for report in self.of(*_OF_VICTIMS):
            if report.rank or report.fault.cause != "stopped":
                self._suffered[report.rank].append(report.fault.when)
                excused |= set() if _has_exit_code(report.fault) else {report.rank}
        self._unexcused_exits = [
            _Report(replace(each.fault, cause="exit"), each.rank)
            for each in also_listed
            if not excused & {each.rank, None}
        ]
        # The ranks that say that a collective or a connection has failed.
        self.complainers = {each.rank for each in self.of(*_ABOUT_PEERS, "collective_error") if each.rank}
        links = self.of("link_error")
        self._link_ends = {each.host for each in links}
        self._link_ends |= {directory.host_of(each.fault.peer) for each in links if each.fault.peer}
        if not all(host and directory.is_host(host) for host in self._link_ends):
            # An address that no log explains may be any host's.
            self._link_ends |= {each.host for each in self.of("port_down")}

    def of(self, *causes: FaultCause) -> list[_Report]:
        return [report for report in self._reports if report.fault.cause in causes]

    def own_fault(self, *, trust_printed: bool) -> Explanation | None:
        """`trust_printed` also counts an error that the program may have caught."""
        standing = [report for report in self.of(*_OWN) if self._stands(report)]
        sure = [report for report in standing if report.fault.certainty != "printed"]
        if not sure and not trust_printed:
            return None
        if sure:
            standing = sure + self._last_words(sure, standing)
        if not standing:
            return None
        cause = min((report.fault.cause for report in standing), key=_OWN.index)
        reports = [report for report in standing if report.fault.cause == cause]
        if cause == "host_memory":
            # Slurm names the host whose memory ran out, and the launcher the process that was killed for it.
            hosts = {report.host for report in reports}
            killed = [each for each in sure if each.fault.cause == "killed" and hosts & {each.host, None}]
            reports += [_Report(reports[0].fault, each.rank) for each in killed]
        beside = self._exits_beside(reports) if cause == "exit" else []
        found = self._explain_own(reports + beside)
        if beside and not (self.complainers or self._timed_out):
            ranks = {each.rank for each in reports + beside if each.rank}
            found.summary = sentence(f"{names(ranks)} exited at about the same time, and no line says why")
            found.culprits = []
        return found

    def _exits_beside(self, ended: list[_Report]) -> list[_Report]:
        """Those that a launcher found dead together with the first, and that blame nobody else."""
        firsts = [each for each in ended if each.fault.certainty == "first"]
        times = defaultdict[str | None, list[When]](list)
        for each in firsts:
            times[each.host].append(each.fault.when)
        return [
            each
            for each in self._unexcused_exits
            if any(not precedes(when, each.fault.when) for when in times[each.host])
        ]

    def lost_port(self, waiting_since: When | None) -> Explanation | None:
        """For a hang with no other cause in sight. A port may also be one that the job does not use."""
        reports = [
            report
            for report in self.of("port_down")
            if not any(precedes(report.fault.when, up.fault.when) for up in self._same_port(report))
            and not self._follows(self._first_timeouts, report)
            and not (waiting_since and precedes(report.fault.when, earlier(waiting_since, _PORT_RETRIES_US)))
        ]
        return self._explain_own(reports) if reports else None

    def _same_port(self, down: _Report) -> list[_Report]:
        return [
            up for up in self.of("port_up") if (up.host, up.fault.detail) == (down.host, down.fault.detail)
        ]

    @staticmethod
    def _follows(whens: Iterable[When], report: _Report) -> bool:
        return any(precedes(when, report.fault.when) for when in whens)

    def _stands(self, report: _Report) -> bool:
        """False for what follows from another fault, or did the job no harm."""
        fault, rank = report.fault, report.rank
        if fault.cause == "port_down":
            return report.host in self._link_ends
        if fault.cause in ("node_failure", "gpu_hardware", "nic_failure", "mismatch"):
            return True
        if self._follows(self._cancellations, report):
            return False
        after_timeout = self._follows(self._first_timeouts, report)
        if fault.cause not in _ENDINGS:
            own_trouble = self._suffered.get(rank, []) if rank and fault.cause == "exception" else []
            return not after_timeout and not self._follows(own_trouble, report)
        if rank and rank.is_process and rank in self._suffered:
            return False
        if fault.cause in ("killed", "crash") and fault.certainty == "first":
            # A launcher reports a death only once it has stopped the other ranks, which can take long.
            return True
        return not after_timeout and (fault.cause != "exit" or not self._may_be_a_victims(report))

    def _may_be_a_victims(self, ending: _Report) -> bool:
        """A victim also exits with an error, and its complaint may not say which process it is."""
        return any(
            not precedes(ending.fault.when, whens[0])
            for victim, whens in self._suffered.items()
            if not (victim and ending.rank and victim.differs_from(ending.rank))
        )

    def _last_words(self, sure: list[_Report], standing: list[_Report]) -> list[_Report]:
        """The printed errors of processes that are known to have ended, which say why they did."""
        printed = [report for report in standing if report.fault.certainty == "printed"]
        causes = {report.fault.cause for report in sure}
        if "killed" in causes:
            return [report for report in printed if report.fault.cause == "host_memory"]
        if not causes <= {"exit", "dead"}:
            return []
        ended = [rank for rank in dict.fromkeys(report.rank for report in sure) if rank]
        ended = [rank for rank in ended if rank.is_process] or ended
        own = [each for each in printed if each.rank and not all(map(each.rank.differs_from, ended))]
        # An error that names no process can only be that of the one that ended.
        last = [*own, *(each for each in printed if not each.rank)][-1:] if len(ended) <= 1 else []
        exact = [each for each in own if each.rank in ended]
        return exact or [_Report(each.fault, next(iter(ended), each.rank)) for each in last]

    def _explain_own(self, reports: list[_Report]) -> Explanation:
        first = reports[0].fault
        ranks = list(dict.fromkeys(report.rank for report in reports if report.rank))
        if first.cause in ("port_down", "nic_failure"):
            ranks = [self._directory.host(host) for host in dict.fromkeys(r.host for r in ranks) if host]
        # A report that names only a host adds nothing to one that names a process there.
        hosts = {rank.host for rank in ranks if rank.is_process}
        ranks = [rank for rank in ranks if rank.is_process or not hosts & {rank.host, None}]
        details = list(dict.fromkeys(report.fault.detail for report in reports if report.fault.detail))
        what = CAUSES[first.cause].phrase + (f": {listed(details, most=3)}" if details else "")
        found = Explanation("failed", first.cause, "", ranks, when=first.when)
        if first.cause == "mismatch":
            found.summary = f"The calls of {names(ranks)} do not match: {listed(details, 'against', 3)}."
            if usual := self._usual_call(reports):
                found.culprits = list({e.rank: None for e in reports if e.rank and e.fault.detail != usual})
                odd = listed([each for each in details if each != usual], most=3)
                found.summary = sentence(f"{names(found.culprits)} called {odd}, and the others {usual}")
        elif not ranks and first.cause == "node_failure":
            found.summary = f"A node {what}."
            found.missing.append("The output does not say which. `sinfo -R` and slurmctld's log do.")
        elif not ranks:
            found.summary = f"A process {what}."
            found.missing.append("The output does not say which. Its launcher's report of the exit would.")
        elif self._directory.size_is_known and len(ranks) >= self._directory.size > 1:
            found.summary, found.culprits = f"Each of the {len(ranks)} ranks {what}.", []
        elif len(ranks) == 1:
            whole_host = first.cause in ("node_failure", "port_down", "nic_failure")
            lead = "" if ranks[0].is_process or whole_host else "a process on "
            found.summary = sentence(f"{lead}{name(ranks[0])} {what}")
        else:
            found.summary = f"Each of {names(ranks)} {what}."
        if first.cause in ("port_down", "nic_failure") and len(ranks) == 1 and first.detail:
            found.port = first.detail.split()[0]
        if first.cause == "exit" and "SIGABRT" in (first.detail or ""):
            found.missing.append(_ABORTED)
        elif first.cause == "exit" and _has_exit_code(first) and not (self.complainers or self._timed_out):
            found.missing.append(_ONLY_EXITS)
        found.details = self._consequences(ranks)
        return found

    def _usual_call(self, reports: list[_Report]) -> str | None:
        """The call that most of the job's ranks made, if the others are known to have made another."""
        calls = {(each.rank, each.fault.detail) for each in reports}
        usual, count = Counter(call for _, call in calls).most_common(1)[0]
        is_clear = len(calls) == len(dict(calls)) > count > self._directory.size / 2
        return usual if is_clear else None

    def _consequences(self, culprits: list[Rank]) -> list[str]:
        found = []
        hosts = {rank.host for rank in culprits}
        complaints = [each for each in self.of(*_ABOUT_PEERS) if each.fault.peer]
        if naming := sum(self._directory.host_of(each.fault.peer or "") in hosts for each in complaints):
            found.append(f"Its host is the peer in {naming} of {counted(len(complaints), 'network error')}.")
        if victims := [rank for rank in self._timed_out if rank and rank not in culprits]:
            found.append(sentence(f"{names(victims, brief=True)} then timed out, as a consequence"))
        return found

    def failed_collectives(self, *, trust_printed: bool) -> Explanation | None:
        """Ranks say that a collective has failed, and nothing says why."""
        reports = [
            each
            for each in self.of("collective_error")
            if each.fault.certainty != "printed" or (trust_printed and each.fault.detail == NCCL_ERROR)
        ]
        # A cancellation fails collectives too, so only an error that surely came before it counts.
        if self._cancellations:
            reports = [
                each
                for each in reports
                if any(precedes(each.fault.when, when) for when in self._cancellations)
                and not self._follows(self._cancellations, each)
            ]
        if not reports:
            return None
        ranks = {each.rank for each in reports if each.rank}
        if exits := self._exits_beside([each for each in self.of("exit") if each.rank in ranks]):
            return self._explain_own(exits)
        where = f" on {names(ranks, brief=True)}" if ranks else ""
        summary = f"A collective failed{where}, and the input does not show why."
        missing = ["Add the output of the other hosts, and of the launcher."]
        return Explanation("failed", "collective_error", summary, missing=missing, when=reports[0].fault.when)

    def peer_fault(self) -> Explanation | None:
        """Follows the errors that name the other end of a connection."""
        for cause in ("link_error", "peer_gone"):
            reports = [
                report
                for report in self.of(cause)
                if not self._follows([*self._first_timeouts, *self._cancellations], report)
            ]
            pairs = [(each.host, self._directory.host_of(p)) for each in reports if (p := each.fault.peer)]
            if cause == "peer_gone":
                # A rank that has timed out closes its connections.
                waited = {rank and rank.host for rank in self._timed_out}
                pairs = [pair for pair in pairs if not waited & {pair[1], None}]
                # Connections also break when a job ends well, so it takes a peer that did not complain.
                complaining = {report.host for report in reports}
                is_fatal = any(report.fault.certainty == "fatal" for report in reports)
                pairs = pairs if is_fatal or any(peer not in complaining for _, peer in pairs) else []
            if pairs or (reports and cause == "link_error"):
                return self._explain_peers(cause, reports, pairs)
        return None

    def _explain_peers(
        self, cause: FaultCause, reports: list[_Report], pairs: list[tuple[str | None, str]]
    ) -> Explanation:
        fault = reports[0].fault
        why = f": {fault.detail}" if fault.detail else ""
        reporters = {report.host for report in reports if report.host}
        peers = list(dict.fromkeys(peer for _, peer in pairs))
        # Those that complain of others are victims too.
        hosts = [peer for peer in peers if peer not in reporters]
        if cause == "link_error" and pairs:
            # Either end can be at fault, so look for the one that all the errors share.
            shared = set.intersection(*({own, peer} for own, peer in pairs))
            hosts = [host for host in dict.fromkeys([*peers, *sorted(reporters)]) if host in shared]
            hosts.sort(key=lambda host: not self._directory.is_host(host))
        found = Explanation(
            "failed", cause, "", [self._directory.host(each) for each in hosts], when=fault.when
        )
        if cause == "link_error" and len(hosts) != 1:
            between = listed(hosts or sorted({*reporters, *peers}), most=4)
            found.summary = f"Transfers failed in the network{f' between {between}' if between else ''}{why}."
        elif hosts:
            found.summary = f"The peer{'s' * (len(hosts) > 1)} {listed(hosts)} {CAUSES[cause].phrase}{why}."
        else:
            found.summary = f"A process on {listed(peers, 'or')} went away{why}."
        if seen_by := list(dict.fromkeys(each.rank for each in reports if each.rank)):
            found.details.append(f"Reported by {names(seen_by, brief=True)}.")
        if unknown := [host for host in hosts if not self._directory.is_host(host)]:
            found.missing.append(f"No log in the input is from {listed(unknown)}. Add that host's output.")
        return found
