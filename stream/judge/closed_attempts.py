"""Protects the rows of an attempt that ended while some of its nodes had yet to ship their records.

Those records form a second attempt with the same communicators, a remainder. It keeps the rows of its own
ranks, adds to the closed attempt's `late_records`, and changes the verdict only to a graver one.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from laterank.model.verdicts import Verdict, gravest_first
from laterank.stream.columns import key_of
from laterank.stream.judge.logged import Process

_KEPT_MS = 7 * 86_400_000
_MOST_JOBS, _MOST_IN_A_JOB = 1024, 16
_OF_THE_VERDICT = ("verdict", "state", "missing", "gpu_hours_lost")


@dataclass(frozen=True)
class Roster:
    """Who has taken part in an attempt."""

    comms: Collection[str]
    records: Mapping[Process, int]
    # The processes that fell silent before the others, and whether some ranks never spoke.
    silent: Collection[Process]
    lacks_ranks: bool
    started_us: int | None


class _Closed(msgspec.Struct):
    row: dict[str, Any]
    closed_ms: int
    first_verdict: Verdict
    # As keys.
    comms: set[int]
    processes: set[int]
    # The records that came afterwards, by process. None for a process that had been heard to the end.
    late: dict[int, int | None]
    # The remainders, and those of their incidents that were written.
    remainders: set[str] = set()
    incidents: set[str] = set()

    def is_shared_by(self, roster: Roster, skew_us: float) -> bool:
        in_time = (roster.started_us or 0) <= self.row["ended_at"] + skew_us
        return in_time and not self.comms.isdisjoint(map(key_of, roster.comms))

    def take(self, row: dict[str, Any], roster: Roster | None) -> list[dict[str, Any]]:
        """The rows to write in place of a remainder's. Without a roster, it follows from late reports."""
        before, name = dict(self.row), self.row["attempt"]
        for process, records in roster.records.items() if roster else ():
            if (counted := self.late.setdefault(key_of(*process), 0)) is not None and records > counted:
                self.late[key_of(*process)] = records
                self.row["late_records"] += records - counted
        graver_by = gravest_first(self.row["verdict"]) - gravest_first(row["verdict"])
        # Half a job cannot show that the whole was healthy.
        if graver_by >= 0 and row["verdict"] not in ("healthy", self.first_verdict):
            self.row |= {column: row.get(column) for column in _OF_THE_VERDICT}
            if self.row["state"] == "running":
                self.row["state"] = before["state"]
        rows = [] if row["attempt"] == name else [row | {"merged_into": name}]
        if self.row != before:
            self.row["version"] += 1
            rows.append(dict(self.row))
        return rows

    def lets_through(self, incident: dict[str, Any]) -> bool:
        if gravest_first(incident["verdict"]) < gravest_first(self.first_verdict):
            self.incidents.add(incident["id"])
        return incident["id"] in self.incidents


class ClosedAttempts(msgspec.Struct):
    # The job that closed an attempt last comes last.
    jobs: dict[str, list[_Closed]] = {}

    def protect(
        self,
        job: str,
        rows: dict[str, list[dict[str, Any]]],
        rosters: Mapping[str, Callable[[], Roster]],
        clock_ms: int,
        skew_us: float,
    ) -> Collection[str]:
        """Amends the rows of `jobs` and `incidents` that the judge would write. Returns the remainders."""
        remainders, job_rows = self._remainders(job, rosters, skew_us), rows["jobs"]
        if job in self.jobs:
            rows["jobs"] = self._without_remainders(job, job_rows, remainders, rosters)
            rows["incidents"] = [
                row
                for row in rows["incidents"]
                if row["attempt"] not in remainders or remainders[row["attempt"]][0].lets_through(row)
            ]
        for row in job_rows:
            name = row["attempt"]
            if row["ended_at"] and name in rosters and name not in remainders and not row.get("merged_into"):
                self._remember(job, row, rosters[name](), clock_ms)
        return remainders

    def forget_old(self, clock_ms: int) -> None:
        while self.jobs:
            job, closed = next(iter(self.jobs.items()))
            if len(self.jobs) <= _MOST_JOBS and closed and clock_ms - closed[-1].closed_ms < _KEPT_MS:
                return
            del self.jobs[job]

    def _remember(self, job: str, row: dict[str, Any], roster: Roster, clock_ms: int) -> None:
        if roster.lacks_ranks or roster.silent:
            heard = dict.fromkeys(key_of(*each) for each in roster.records if each not in roster.silent)
            comms, processes = set(map(key_of, roster.comms)), {key_of(*each) for each in roster.records}
            closed = _Closed(dict(row), clock_ms, row["verdict"], comms, processes, heard)
            others = [each for each in self.jobs.pop(job, ()) if each.row["attempt"] != row["attempt"]]
            self.jobs[job] = [*others, closed][-_MOST_IN_A_JOB:]

    def _remainders(
        self, job: str, rosters: Mapping[str, Callable[[], Roster]], skew_us: float
    ) -> dict[str, tuple[_Closed, Roster]]:
        found = {}
        for name in rosters if job in self.jobs else ():
            roster, kept = rosters[name](), []
            for closed in self.jobs[job]:
                is_shared = closed.is_shared_by(roster, skew_us)
                # If all its processes are back, the job goes on or is being read again, and is judged anew.
                is_back = is_shared and closed.processes <= {key_of(*each) for each in roster.records}
                if is_shared and not is_back:
                    found[name] = closed, roster
                    closed.remainders.add(name)
                if not is_back and (is_shared or name != closed.row["attempt"]):
                    kept.append(closed)
            self.jobs[job] = kept
        return found

    def _without_remainders(
        self,
        job: str,
        job_rows: list[dict[str, Any]],
        remainders: Mapping[str, tuple[_Closed, Roster]],
        rosters: Collection[str],
    ) -> list[dict[str, Any]]:
        by_name = {name: each for each in self.jobs[job] for name in (*each.remainders, each.row["attempt"])}
        written = []
        for row in job_rows:
            name, whole = row["attempt"], by_name.get(row.get("merged_into") or "")
            if row.get("merged_into"):
                if not (name in by_name and by_name[name].row["attempt"] == name):
                    written.append(row | {"merged_into": whole.row["attempt"]} if whole else row)
            elif name in remainders:
                written += remainders[name][0].take(row, remainders[name][1])
            elif name in by_name and name not in rosters:
                written += by_name[name].take(row, None)
            else:
                written.append(row)
        return written
