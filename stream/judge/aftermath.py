"""Keeps an attempt for a while after its end, since a launcher reports a death once its ranks are gone."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from laterank.model.hang_facts import Fact, Group
from laterank.stream.hangs.dossier import outlived
from laterank.stream.hangs.reasoning import explain
from laterank.stream.judge import hang_evidence
from laterank.stream.judge.attempt import Attempt
from laterank.stream.judge.incident_tracker import IncidentTracker, Moment
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.life import Life, Signal
from laterank.stream.judge.logged import Logged, Process
from laterank.stream.judge.results import Results

# Slurm reports a step's end within its KillWait, and torchrun within its exit barrier of five minutes.
KEPT_MS = 360_000
# Bounds the saved state where many short jobs end.
MOST_KEPT = 32


class Aftermath(msgspec.Struct):
    # As they were just before the ending, so that an incident is rewritten and not opened twice.
    life: Life
    incidents: IncidentTracker
    ending: Signal
    moment: Moment
    ended_ms: int
    logs: dict[Process, Logged]
    reports: list[Fact]
    # None without Inspector records.
    layout: Layout | None = None
    # Its row of `jobs`, as last written.
    row: dict[str, Any] = {}

    def is_meant_by(self, reports: Sequence[Fact], clock_ms: int) -> bool:
        """A report of another process is from the job's next run, which has not got as far as NCCL."""
        pids = {pid for _, pid in (*self.logs, *(self.layout.processes if self.layout else ()))}
        named = {fact.who.pid for fact in reports if not isinstance(fact, Group)} - {None}
        return clock_ms - self.ended_ms < KEPT_MS and (not pids or named <= pids)

    def join(self, logs: dict[Process, Logged], running: Sequence[Attempt], results: Results) -> None:
        """Its debug logs and its records may come in turn, with the job's end between them."""
        if self.layout and not running:
            for process in [process for process in logs if _is_in(logs[process], self.layout)]:
                self.logs[process] = logs.pop(process)
        # A hang that only the logs show keeps its row.
        elif not self.layout and self.row.get("verdict") == "insufficient_data":
            for attempt in running:
                if any(_is_in(each, attempt.layout) for each in self.logs.values()):
                    self.row["version"] += 1
                    results.add_job(self.row | {"merged_into": attempt.id})
                    return

    def add(self, reports: Sequence[Fact], results: Results) -> None:
        """Rewrites the attempt's row and incident, if the reports change them."""
        self.reports += reports
        layout, last_us = self.layout, self.moment.now_us
        facts = hang_evidence.with_logs(self.reports, self.logs, self.logs)
        places = [each.place for each in self.logs.values()]
        if layout:
            stale = set(outlived(facts, last_us))
            facts = [fact for fact in facts if fact not in stale] + hang_evidence.members_of(layout, last_us)
            places = [gpu.place for gpu in layout.gpus]
        found = explain(facts, ended=not layout and not any(each.calls() for each in self.logs.values()))
        # RAS and the records may have named a rank that these reports do not.
        if not found or (self.life.is_stopped and not found.culprits):
            return
        at_us = hang_evidence.reported_us(found, last_us or None, self.ended_ms * 1000)
        onset_us = last_us if layout else max(at_us - (found.waited_ms or 0) * 1000, 0)
        # The job held no GPU between its end and the report.
        moment = replace(self.moment, now_us=last_us if layout else at_us)
        finding = hang_evidence.finding_of(found, places, onset_us, at_us)
        self.incidents.changed = []
        hang_evidence.report(self.life, self.incidents, finding, moment, timeless=not layout)
        life, incidents = copy.deepcopy((self.life, self.incidents))
        life.take(self.ending, incidents, moment)
        self.row |= {"verdict": incidents.gravest, "state": life.state, "missing": None}
        self.row["version"] += 1
        results.add_job(dict(self.row))
        results.add_incidents(incidents, self.row["version"])


def _is_in(logged: Logged, layout: Layout) -> bool:
    return any(comm in layout.members for comm, _ in logged.members)


def kept(aftermaths: dict[str, Aftermath], clock_ms: int) -> dict[str, Aftermath]:
    """Takes them by job, the oldest first."""
    recent = [(job, each) for job, each in aftermaths.items() if clock_ms - each.ended_ms < KEPT_MS]
    return dict(recent[-MOST_KEPT:])
