"""One attempt without Inspector records: its life, its incident and its row of `jobs`."""

import copy
import json
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from laterank.formats.limits import MAX_RANK_GAP
from laterank.model.hang_facts import Fact, Group, Standing
from laterank.model.ras_report import RasReport
from laterank.stream.hangs.dossier import has_reports
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.reasoning import explain
from laterank.stream.job_facts import Place
from laterank.stream.judge import hang_evidence
from laterank.stream.judge.aftermath import Aftermath
from laterank.stream.judge.attempt import common_labels
from laterank.stream.judge.frozen_counts import FrozenCounts, RasView
from laterank.stream.judge.incident_tracker import IncidentTracker, Moment
from laterank.stream.judge.life import CAUSE, Life, Signal
from laterank.stream.judge.logged import Logged, Logs, Process

_REMEDY = "Run the job with NCCL's Inspector plugin (see `laterank env`)."
_ONLY_LOGS = f"Only debug logs were seen, and they hold no durations. {_REMEDY}"
_ONLY_DUMPS = f"Flight Recorder dumps show hangs, and not slowness. {_REMEDY}"
_STILL = (
    "It may hang: NCCL's RAS answers, but has shown no new collective for minutes. All counts are equal, as "
    "they are in a pause, and in a hang in Send, Recv or all-to-all, which RAS does not count. "
    "NCCL's Inspector plugin or Flight Recorder would tell."
)
# A buffer that is flushed as its process dies adds fewer calls than this to a log.
_CALLS_OF_PROGRESS = 256


@dataclass(frozen=True)
class Known:
    """All that is known of the attempt now."""

    job: str
    name: str
    logs: Logs
    reports: list[Fact]
    # RAS's counts, if it answers for this attempt, and what they show.
    frozen: FrozenCounts | None
    ras_view: RasView
    ras_hang: RasReport | None
    ending: Signal | None
    now_us: int
    unscored: str | None

    @property
    def members(self) -> list[Logged]:
        return list(self.logs.values())

    @property
    def places(self) -> list[Place]:
        """Without logs, RAS's addresses stand for the hosts."""
        if self.logs or not (ras := self.ras_hang):
            return [each.place for each in self.members]
        labels = json.dumps(ras.labels, sort_keys=True)
        processes = {*ras.unresponsive, *(at.process for comm in ras.comms for at in comm.ranks)}
        named = {
            *((each.address, each.pid) for each in processes),
            *(self.frozen.gpus if self.frozen else ()),
        }
        return [Place(host, pid, host, ras.cluster, labels) for host, pid in named]

    @property
    def calls(self) -> int:
        return sum(each.calls() for each in self.members)

    @property
    def last_call_us(self) -> int | None:
        return max((each.last_us for each in self.members if each.last_us), default=None)


class LoggedAttempt(msgspec.Struct):
    process: Process | None
    row: dict[str, Any] = {}
    incidents: IncidentTracker = msgspec.field(default_factory=IncidentTracker, name="ledger")
    life: Life = msgspec.field(default_factory=lambda: Life("unknown"))
    # The calls in all its logs when it last ran, and whether RAS has shown it hung since.
    calls: int | None = None
    is_frozen: bool = False

    def __post_init__(self) -> None:
        if CAUSE in self.incidents.active and not self.life.is_stopped:
            self.life.state = "hung"  # State formats 1 and 2 have only the incident.

    def update(self, known: Known) -> Aftermath | None:
        """Returns what is kept of it, if it ends."""
        ras, (cluster, labels) = known.ras_hang, common_labels(known.places)
        gpus = max(sum(each.gpus() for each in known.members), ras.gpus if ras else self.row.get("gpus", 0))
        moment = Moment(known.job, known.name, known.last_call_us or 0, gpus, None, cluster, labels)
        if self.life.is_stopped and self._goes_on(known):
            moved_us = known.frozen.answered_us if known.frozen else 0
            self.life.take("progress", self.incidents, replace(moment, now_us=max(moment.now_us, moved_us)))
        elif found := _explain(known):
            moment = replace(moment, gpus=gpus or _believed_size(found.world_size, known.reports))
            self._report(found, known, moment)
        elif known.ras_view == "still" and self.calls in (None, known.calls):
            self.life.take("lost", self.incidents, moment)
        elif self.life.is_stopped or self._goes_on(known) or any(each.is_alive for each in known.members):
            self.life.take("progress", self.incidents, moment)
        if self.calls is None or not self.life.is_stopped:
            self.calls = known.calls
        self.is_frozen = self.life.is_stopped and (self.is_frozen or ras is not None)
        aftermath = None
        # Its end does not show whether it was cancelled in a hang.
        if ending := "abandon" if known.ending and self._is_still(known) else known.ending:
            life, incidents = copy.deepcopy((self.life, self.incidents))
            clock_ms, logs = known.now_us // 1000, dict(known.logs)
            aftermath = Aftermath(life, incidents, ending, moment, clock_ms, logs, list(known.reports))
            self.life.take(ending, self.incidents, moment)
        self._fill_row(known, moment)
        return aftermath

    def _is_still(self, known: Known) -> bool:
        return known.ras_view == "still" and self.life.state == "unknown"

    def _goes_on(self, known: Known) -> bool:
        added = 0 if self.calls is None else known.calls - self.calls
        is_even = bool(known.frozen and not known.frozen.report and not known.frozen.was_stall)
        if self.life.is_stopped:
            return (self.is_frozen and is_even) or added > _CALLS_OF_PROGRESS * len(known.logs)
        return bool(is_even and known.frozen and known.frozen.moved_us) or added > 0

    def _report(self, found: Explanation, known: Known, moment: Moment) -> None:
        if ras := known.ras_hang:
            at_us, onset_us = ras.asked_at_us, ras.asked_at_us - ras.frozen_us
        else:
            at_us = hang_evidence.reported_us(found, known.last_call_us, known.now_us)
            onset_us = max(at_us - (found.waited_ms or 0) * 1000, 0)
        finding = hang_evidence.finding_of(found, known.places, onset_us, at_us)
        # A log may hold no time at all, and reading it again must find the same incident.
        timeless = not ras and self.incidents.gravest == "insufficient_data"
        moment = replace(moment, now_us=at_us)
        hang_evidence.report(self.life, self.incidents, finding, moment, timeless=timeless)

    def _fill_row(self, known: Known, moment: Moment) -> None:
        verdict = "insufficient_data" if self.life.state == "running" else self.incidents.gravest
        updated_us = known.last_call_us or known.now_us
        nodes = known.ras_hang.nodes if known.ras_hang else self.row.get("nodes", 0)
        has_dumps = any(isinstance(fact, Standing) and fact.source == "dump" for fact in known.reports)
        missing = known.unscored or (_ONLY_DUMPS if has_dumps else _ONLY_LOGS)
        if known.frozen and self._is_still(known):
            missing = f"{_STILL} {known.frozen.gpus_undecided or ''}".rstrip()
        self.row = {
            "job": known.job,
            "attempt": known.name,
            "started_at": min((each.first_us for each in known.members if each.first_us), default=None),
            "ended_at": updated_us if self.life.has_ended else None,
            "updated_at": updated_us,
            "gpus": moment.gpus,
            "nodes": max(len({each.place.host for each in known.members}), nodes),
            "verdict": verdict,
            "state": self.life.state,
            "records": 0,
            "late_records": 0,
            "cluster": moment.cluster,
            "labels": moment.labels,
            "missing": missing if verdict == "insufficient_data" else None,
        }


def _believed_size(world_size: int, reports: list[Fact]) -> int:
    """One report from a rank far beyond all the others does not make the job that large."""
    ranks = sorted({fact.who.rank or 0 for fact in reports if not isinstance(fact, Group)})
    rests_on_one = len(ranks) > 1 and world_size == ranks[-1] + 1
    return ranks[-2] + 1 if rests_on_one and ranks[-1] - ranks[-2] > MAX_RANK_GAP else world_size


def _explain(known: Known) -> Explanation | None:
    if not (has_reports(known.reports) or known.ras_hang):
        return None
    facts = hang_evidence.with_logs(known.reports, known.logs, known.logs)
    if known.frozen and known.ras_hang:
        facts += known.frozen.facts(facts)
    # Calls may have gone on after an error that the program printed.
    ended = bool(known.ending) and not known.calls
    stalled, brief = bool(known.ras_hang), known.ras_view == "brief hang"
    by_gpus = bool(stalled and known.frozen and not known.frozen.report)
    return explain(facts, stalled=stalled, ended=ended, brief=brief, by_gpus=by_gpus)
