"""The judge's state for one job: rows that wait for their window to close, and the job's attempts."""

import copy
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from laterank.model.batches import JobProgress
from laterank.model.frames import END_US
from laterank.model.hang_facts import Fact, Fault, Standing
from laterank.stream.columns import (
    Backlog,
    Columns,
    Runs,
    changes,
    concat,
    dense_ranks,
    from_arrow,
    length,
    order_by,
    take,
)
from laterank.stream.hangs.dossier import Dossier, has_reports
from laterank.stream.job_facts import JOB_FACTS, JobFacts, LivenessReport, Timeout
from laterank.stream.judge import hang_evidence
from laterank.stream.judge.aftermath import Aftermath
from laterank.stream.judge.attempt import Attempt
from laterank.stream.judge.attempts import Attempts
from laterank.stream.judge.detector import CaughtUp, TroubleReported
from laterank.stream.judge.frozen_counts import FrozenCounts
from laterank.stream.judge.life import Signal
from laterank.stream.judge.log_attempts import LogAttempts, News
from laterank.stream.judge.logged import Logged, Process
from laterank.stream.judge.results import Results
from laterank.stream.judge.unscored import Unscored
from laterank.stream.match.collectives import SUMS, with_all_sums
from laterank.stream.progress import NO_RECORDS_US, FutureGuard
from laterank.stream.stage_options import StageOptions
from laterank.stream.window.summaries import with_all_columns
from laterank.stream.window.transfer_times import merge_fastest

# Ranks time out within moments of each other; their lines are gathered before anyone is named.
_LOG_PERIOD_MS = 5_000
# While reports keep coming, the gathering goes on for up to this long.
_LONGEST_GATHERING_MS = 20_000


class Job(msgspec.Struct):
    attempts: Attempts
    log_attempts: LogAttempts
    senders: dict[int, JobProgress] = {}
    backlogs: dict[str, Backlog] = msgspec.field(
        default_factory=lambda: {kind: Backlog("window") for kind in ("windows", "sums", "fastest")}
    )
    future: FutureGuard = msgspec.field(default_factory=FutureGuard)
    liveness_reports: list[LivenessReport] = msgspec.field(default_factory=list, name="pulses")
    logs: dict[Process, Logged] = {}
    dossier: Dossier = msgspec.field(default_factory=Dossier)
    # Where state formats 1 and 2 keep the watchdog's lines.
    timeouts: list[Timeout] = []
    # When the debug logs first changed since they were last written.
    logs_changed_ms: int | None = None
    # When the latest report of trouble came.
    reported_ms: int = 0
    late_records: int = 0
    unscored: Unscored = msgspec.field(default_factory=Unscored)
    frozen: FrozenCounts = msgspec.field(default_factory=FrozenCounts)
    # The attempt that ended last.
    aftermath: Aftermath | None = None

    def __post_init__(self) -> None:
        for kind, backlog in self.backlogs.items():
            for part in backlog.parts:
                part.rows = _in_current_format(kind, part.rows)
        hang_evidence.receive(map(hang_evidence.from_old_timeout, self.timeouts), self.dossier, self.logs)
        self.timeouts = []

    def receive(self, kind: str, table: pa.Table, clock_ms: int) -> None:
        if kind != JOB_FACTS:
            self.backlogs[kind].add(_in_current_format(kind, from_arrow(table)))
            return
        for job_facts in JobFacts.from_arrow(table):
            self.attempts.announce(job_facts.series)
            self.unscored.add(job_facts.unscored)
            self.liveness_reports += job_facts.liveness_reports
            facts = [*job_facts.hang_facts, *map(hang_evidence.from_old_timeout, job_facts.timeouts)]
            hang_evidence.receive(facts, self.dossier, self.logs)
            if any(isinstance(fact, Standing | Fault) for fact in facts):
                self.reported_ms = clock_ms
            self.late_records += job_facts.late_records
            for document in job_facts.gpu_readings:
                if self.frozen.add_gpu(document, clock_ms) and not self.attempts.running:
                    self.logs_changed_ms = 0
            for document in job_facts.ras_reports:
                self.frozen.drop_stale_gpus(clock_ms)
                if self.frozen.add(document) and not self.attempts.running:
                    self.logs_changed_ms = 0
            for summary in job_facts.log_summaries:
                process = summary.place.host, summary.place.pid
                self.logs.setdefault(process, Logged(summary.place)).add(summary)
            if (job_facts.log_summaries or facts) and self.logs_changed_ms is None:
                self.logs_changed_ms = clock_ms

    def advance(self, progress: JobProgress, clock_ms: int, options: StageOptions, results: Results) -> None:
        ended = progress.event_us == END_US
        if ahead := self.future.drop(self.backlogs.values(), progress, clock_ms):
            self.late_records += int(ahead["ops"].sum())
            self.unscored.note_ahead(self.attempts.named(np.unique(ahead["series"])))
        self._judge_windows(progress.event_us, options, results)
        self.unscored.report(self.attempts.job, clock_ms, results)
        running = self.attempts.running
        if running and self.late_records:
            max(running, key=lambda attempt: attempt.last_us).late_records += self.late_records
            self.late_records = 0
        if self._apply_liveness_reports() and self.logs_changed_ms is None:
            self.logs_changed_ms = clock_ms
        self._drop_outlived_reports()

        # A backlog's debug logs are read first, and the attempt that timed out may be its last.
        settled = ended or progress.caught_up_ms is not None
        finishing = [
            each
            for each in running
            if settled and each.liveness.exited_before(each.layout, progress.event_us)
        ]
        ending: Signal = "abandon" if progress.all_silent else "exit"
        if ended or finishing or (settled and self._logs_are_due(clock_ms)):
            self._review_logs(ending if ended else None, clock_ms, options, results)

        for attempt in running:
            if ended or any(attempt is each for each in finishing):
                self._end(attempt, ending, clock_ms, results)
                continue
            if progress.caught_up_ms is not None and progress.event_us < NO_RECORDS_US:
                frozen = self._frozen_of(attempt)
                attempt.review(CaughtUp(progress.event_us, partial(self._facts_on, attempt), frozen), options)
                if progress.event_us - attempt.seen_us(frozen) > options.forget_after_s * 1e6:
                    self._end(attempt, "abandon", clock_ms, results)
                    continue
            results.add_attempt(attempt)
        self.attempts.remove_ended()

    def _end(self, attempt: Attempt, ending: Signal, clock_ms: int, results: Results) -> None:
        life, incidents = copy.deepcopy((attempt.life, attempt.incidents))
        attempt.signal(ending)
        row, moment = results.add_attempt(attempt), attempt.moment(attempt.last_us)
        reports, layout = self._reports().get(attempt.id) or self.dossier.addresses(), attempt.layout
        logs = {process: self.logs.pop(process) for process in layout.processes if process in self.logs}
        self.aftermath = Aftermath(
            life, incidents, ending, moment, clock_ms, logs, reports, layout, dict(row)
        )
        self.dossier.discard(reports)
        self.unscored.forget(attempt)
        written = self.log_attempts.written.items()
        self.log_attempts.written = {name: at for name, at in written if at.process not in layout.processes}

    def _logs_are_due(self, clock_ms: int) -> bool:
        if self.logs_changed_ms is None:
            return False
        quiet_ms = clock_ms - max(self.logs_changed_ms, self.reported_ms)
        return quiet_ms >= _LOG_PERIOD_MS or clock_ms - self.logs_changed_ms >= _LONGEST_GATHERING_MS

    def _review_logs(
        self, ending: Signal | None, clock_ms: int, options: StageOptions, results: Results
    ) -> None:
        self._pass_to_aftermath(clock_ms, results)
        running, reports = self.attempts.running, self._reports()
        for attempt in running:
            if has_reports(reports.get(attempt.id, [])):
                attempt.review(TroubleReported(self._facts_on(attempt)), options)
        frozen = None if running else self.frozen
        view, hang = (frozen.view(options), frozen.hang(options)) if frozen else ("nothing", None)
        self.frozen.was_stall |= hang is not None
        unscored = None if running or self.aftermath else self.unscored.reason()
        news = News(reports, self.dossier.addresses(), frozen, view, hang, ending, unscored)
        ended = self.log_attempts.write(self.logs, running, news, clock_ms * 1000, results)
        self.aftermath, self.logs_changed_ms = ended or self.aftermath, None
        self._drop_outlived_reports()

    def _pass_to_aftermath(self, clock_ms: int, results: Results) -> None:
        """Reports that no new attempt comes with are about the one that has ended."""
        if self.aftermath is None:
            return
        self.aftermath.join(self.logs, self.attempts.running, results)
        reports = list(self.dossier.facts.values())
        has_begun = self.attempts.running or any(each.members for each in self.logs.values())
        if has_begun or not self.aftermath.is_meant_by(reports, clock_ms):
            self.aftermath = None
            return
        if has_reports(reports):
            self.aftermath.add(reports, results)
        self.dossier, self.logs = Dossier(), {}

    def _drop_outlived_reports(self) -> None:
        """Otherwise a timeout that the job has recovered from would open its incident again."""
        lives = {name: attempt.life for name, attempt in self.log_attempts.written.items()}
        lives |= {attempt.id: attempt.life for attempt in self.attempts.running}
        for name, life in lives.items():
            if life.has_recovered:
                self.dossier.discard(self._reports().get(name, []))
                life.has_recovered = False

    def _frozen_of(self, attempt: Attempt) -> FrozenCounts | None:
        """RAS answers for the processes that run now: those with its communicators, or else the latest."""
        comms, running = self.frozen.comms, self.attempts.running
        meant = max(running, key=lambda each: (not comms.isdisjoint(each.layout.members), each.last_us))
        return self.frozen if meant is attempt else None

    def _reports(self) -> dict[str, list[Fact]]:
        return self.log_attempts.split(self.dossier, self.logs, self.attempts.running)

    def _facts_on(self, attempt: Attempt) -> list[Fact]:
        reports = self._reports().get(attempt.id) or self.dossier.addresses()
        facts = hang_evidence.with_logs(reports, attempt.layout.processes, self.logs)
        facts += hang_evidence.members_of(attempt.layout, attempt.last_us)
        frozen = self._frozen_of(attempt)
        return facts + (frozen.facts(facts) if frozen else [])

    def _apply_liveness_reports(self) -> bool:
        """Whether they have news of a process that is known from its log."""
        changed = False
        for report in self.liveness_reports:
            for attempt in self.attempts.running if report.event_us else ():
                attempt.liveness.add(attempt.layout, report)
            for processes, is_alive in ((report.alive, True), (report.exited, False)):
                for logged in filter(None, map(self.logs.get, processes)):
                    changed, logged.is_alive = changed or logged.is_alive != is_alive, is_alive
        self.liveness_reports = []
        return changed

    def _judge_windows(self, cut_us: int, options: StageOptions, results: Results) -> None:
        windows, sums, fastest = (
            self.backlogs[kind].pop_before(cut_us) for kind in ("windows", "sums", "fastest")
        )
        if not windows:
            return
        rows = _with_sums(windows, sums)
        fastest = merge_fastest(fastest) if fastest else {}
        runs = Runs(changes(rows["window"]))
        for start, last in zip(runs.starts.tolist(), runs.lasts.tolist(), strict=True):
            start_us = int(rows["window"][start])
            bounds = np.searchsorted(fastest["window"], [start_us, start_us + 1]) if fastest else (0, 0)
            window = self.unscored.sift(take(rows, slice(start, last + 1)), self.attempts, options)
            if length(window):
                self._judge_window(window, take(fastest, slice(*bounds)), start_us, options, results)
        results.flush_windows()
        self.attempts.release_forgotten(start_us, self.backlogs["windows"])

    def _judge_window(
        self, rows: Columns, fastest: Columns, start_us: int, options: StageOptions, results: Results
    ) -> None:
        owners, numbers = self.attempts.find(rows["series"])
        if owners.min() < 0:
            results.flush_windows()
            if self.log_attempts.written or self.aftermath:
                self.logs_changed_ms = 0  # An attempt known from its logs may now have records.
            for attempt in self.attempts.admit(rows["series"], rows["first_us"], start_us):
                attempt.signal("exit")
                results.add_attempt(attempt)
            owners, numbers = self.attempts.find(rows["series"])
            self.late_records += int(rows["ops"][owners < 0].sum())
        by_attempt = _split(rows | {"series": numbers}, owners)
        transfers: dict[int, Columns] = {}
        if length(fastest):
            owners, numbers = self.attempts.find(fastest["series"])
            transfers = _split(fastest | {"series": numbers}, owners)
        for owner, own_rows in by_attempt.items():
            attempt = self.attempts.running[owner]
            if start_us < attempt.closed_us:
                attempt.late_records += int(own_rows["ops"].sum())
            else:
                siblings = [
                    other
                    for other in self.attempts.running
                    if other is not attempt and other.runs_beside(attempt, start_us, options)
                ]
                attempt.scorer.has_siblings = bool(siblings) or self.attempts.awaits_others(attempt)
                attempt.judge(
                    own_rows, transfers.get(owner, {}), start_us + options.window_us, siblings, options
                )
                self.unscored.explain(attempt, self.attempts)
                results.add_window(attempt, own_rows, transfers.get(owner, {}))
                if len(ended := attempt.ended_series(options)):
                    results.flush_windows()
                    results.add_attempt(attempt)
                    self.attempts.forget(attempt, ended)


def _in_current_format(kind: str, rows: Columns) -> Columns:
    return with_all_sums(rows) if kind == "sums" else with_all_columns(rows) if kind == "windows" else rows


def _split(rows: Columns, owners: np.ndarray) -> dict[int, Columns]:
    if owners.min() == owners.max():
        return {int(owners[0]): rows} if owners[0] >= 0 else {}
    order = order_by(owners)
    rows, owners = take(rows, order), owners[order]
    runs = Runs(changes(owners))
    return {
        int(owners[start]): take(rows, slice(start, last + 1))
        for start, last in zip(runs.starts.tolist(), runs.lasts.tolist(), strict=True)
        if owners[start] >= 0
    }


def _with_sums(windows: Columns, sums: Columns) -> Columns:
    """The rows in order of window and series, each with what matching found for it."""
    count = length(windows)
    keys = concat([{name: part[name] for name in ("window", "series")} for part in (windows, sums) if part])
    series = dense_ranks(keys["series"])
    # Stable, so a series' own row comes first. A second one is a second agent's copy of it.
    order = order_by(keys["window"], series)
    runs = Runs(changes(keys["window"][order], series[order]))
    summarised = order[runs.starts] < count
    rows = take(windows, order[runs.starts][summarised])
    amounts = np.zeros((len(SUMS), len(order)), np.int64)
    if sums:
        amounts[:, count:] = [sums[name] for name in SUMS]
    totals = np.add.reduceat(amounts.take(order, axis=1), runs.starts, axis=1).compress(summarised, axis=1)
    return rows | dict(zip(SUMS, totals, strict=True))
