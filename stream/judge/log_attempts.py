"""Attempts with logs or dumps but no Inspector records: a row, and an incident if they hung or died."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from laterank.model.hang_facts import Fact
from laterank.model.ras_report import RasReport
from laterank.stream.hangs.dossier import Dossier, has_reports
from laterank.stream.judge import hang_evidence, logged
from laterank.stream.judge.aftermath import Aftermath
from laterank.stream.judge.attempt import Attempt
from laterank.stream.judge.closed_attempts import Roster
from laterank.stream.judge.frozen_counts import FrozenCounts, RasView
from laterank.stream.judge.life import Signal
from laterank.stream.judge.logged_attempt import Known, LoggedAttempt
from laterank.stream.judge.results import Results


@dataclass(frozen=True)
class News:
    """What the job knows beside its logs."""

    # By attempt.
    reports: Mapping[str, list[Fact]]
    addresses: list[Fact]
    # None where RAS answers for an attempt that has records.
    frozen: FrozenCounts | None
    ras_view: RasView
    ras_hang: RasReport | None
    ending: Signal | None
    # Why its Inspector records are not scored, if it has some and none is.
    unscored: str | None


class LogAttempts(msgspec.Struct):
    job: str
    written: dict[str, LoggedAttempt] = {}
    writes: int = 0

    def split(
        self, dossier: Dossier, logs: logged.Logs, inspected: Sequence[Attempt]
    ) -> dict[str, list[Fact]]:
        """The reports on each attempt, whether it has Inspector records or only logs."""
        if not has_reports(dossier.facts.values()):
            return {}
        groups = _group(logs, inspected)[0] or ({} if inspected else {logged.UNJOINED: []})
        runs = {}
        # A report that fits no attempt in particular goes to the last of these.
        for name in sorted(groups, key=lambda name: _recency([logs[key] for key in groups[name]])):
            started_us = min((us for key in groups[name] if (us := logs[key].first_us)), default=None)
            runs[name] = hang_evidence.run_of(groups[name], logs, started_us)
        for attempt in sorted(inspected, key=lambda attempt: attempt.last_us):
            runs[attempt.id] = hang_evidence.run_of(attempt.layout.processes, logs, attempt.started_us)
        return dossier.split(runs)

    def write(
        self,
        logs: logged.Logs,
        inspected: Sequence[Attempt],
        news: News,
        now_us: int,
        results: Results,
    ) -> Aftermath | None:
        """Returns what is kept of the latest attempt, if the job ends."""
        groups, owners = _group(logs, inspected)
        has_trouble = logged.UNJOINED in news.reports or news.ras_view != "nothing"
        has_trouble |= bool(news.unscored and news.ending)
        if not groups and not inspected and (has_trouble or logged.UNJOINED in self.written):
            groups = {logged.UNJOINED: []}
        fallback = inspected[-1].id if inspected else next(iter(groups), None)

        self.writes += 1
        for name, old in list(self.written.items()):
            if name not in groups and (
                owner := owners.get(old.process, fallback) if old.process else fallback
            ):
                # The row stays, so that it can follow its attempt through later merges.
                if old.row.get("merged_into") != owner:
                    old.row |= {"merged_into": owner, "version": old.row["version"] + self.writes}
                    results.add_job(dict(old.row))
            elif name not in groups:
                del self.written[name]
        answering = _answering(groups, logs, news.frozen)
        latest = None
        for name, processes in groups.items():
            frozen = news.frozen if name == answering else None
            view, hang = (news.ras_view, news.ras_hang) if frozen else ("nothing", None)
            own_logs = {process: logs[process] for process in processes}
            reports = news.reports.get(name) or news.addresses
            known = Known(
                self.job, name, own_logs, reports, frozen, view, hang, news.ending, now_us, news.unscored
            )
            attempt = self.written.setdefault(name, LoggedAttempt(processes[0] if processes else None))
            # It loses calls as its processes turn up in an attempt with records, and its version must not.
            version = max(known.calls + len(processes) + self.writes, attempt.row.get("version", 0) + 1)
            aftermath = attempt.update(known)
            attempt.row["version"] = version
            results.add_job(dict(attempt.row))
            results.rosters[name] = partial(_roster, own_logs, attempt.row)
            results.add_incidents(attempt.incidents, version)
            if aftermath and name == answering:
                latest, aftermath.row = aftermath, dict(attempt.row)
        return latest


def _roster(logs: logged.Logs, row: Mapping[str, Any]) -> Roster:
    sizes = {comm: at.nranks or 0 for each in logs.values() for (comm, _), at in each.members.items() if comm}
    lacks_ranks = max(sizes.values(), default=0) > row["gpus"]
    return Roster(sizes.keys(), dict.fromkeys(logs, 0), (), lacks_ranks, row["started_at"])


def _answering(
    groups: Mapping[str, list[logged.Process]], logs: logged.Logs, frozen: FrozenCounts | None
) -> str | None:
    """The attempt that RAS answers for: the one with its communicators, or else a live one, or the latest."""
    comms = frozen.comms if frozen else set()

    def likelihood(name: str) -> tuple[object, ...]:
        members = [logs[process] for process in groups[name]]
        shares_comm = any(comm in comms for each in members for comm, _ in each.members)
        return shares_comm, any(each.is_alive for each in members), *_recency(members)

    return max(groups, key=likelihood, default=None)


def _group(
    logs: logged.Logs, inspected: Sequence[Attempt]
) -> tuple[dict[str, list[logged.Process]], dict[logged.Process, str]]:
    """The processes of each attempt that has only logs, and the attempt of every process."""
    owners = {process: attempt.id for attempt in inspected for process in attempt.layout.processes}
    comms = {comm: attempt.id for attempt in inspected for comm in attempt.layout.members}
    for process, each in logs.items():
        if owner := next((comms[comm] for comm, _ in each.members if comm in comms), None):
            owners.setdefault(process, owner)
    rest = {key: each for key, each in logs.items() if key not in owners and (each.members or not inspected)}
    groups = logged.attempts(rest)
    return groups, owners | {process: name for name, processes in groups.items() for process in processes}


def _recency(members: list[logged.Logged]) -> tuple[int, int]:
    return max((each.last_us or 0 for each in members), default=0), len(members)
