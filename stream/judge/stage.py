"""The judge stage: sees whole jobs as window summaries, and writes their scores and incidents."""

from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from laterank.model.batches import Batch, JobProgress, Output, join_rows, tables_by_job
from laterank.model.frames import END_US
from laterank.model.tables import Rows
from laterank.stream.judge.aftermath import Aftermath, kept
from laterank.stream.judge.attempts import Attempts
from laterank.stream.judge.closed_attempts import ClosedAttempts
from laterank.stream.judge.job import Job
from laterank.stream.judge.log_attempts import LogAttempts
from laterank.stream.judge.results import Results, tables_of
from laterank.stream.judge.set_aside import closing_rows
from laterank.stream.progress import NO_RECORDS_US
from laterank.stream.quarantine import Quarantine
from laterank.stream.stage_protocol import StageWithState

# Every match partition hears of a job within this much pipeline time of the others.
_SAME_NEWS_MS = 60_000


class _State(msgspec.Struct):
    jobs: dict[str, Job] = {}
    quarantine: Quarantine = msgspec.field(default_factory=Quarantine)
    # Of the jobs that have just ended.
    aftermaths: dict[str, Aftermath] = {}
    closed: ClosedAttempts = msgspec.field(default_factory=ClosedAttempts)
    # Each match partition's latest clock, and since when some have not reported a job that the rest ended.
    clocks_ms: dict[int, int] = {}
    half_ended_ms: dict[str, int] = {}


class JudgeStage(StageWithState[_State]):
    state_type = _State

    def process(self, batch: Batch) -> Output:
        state, clock_ms = self._state, batch.progress.clock_ms
        state.quarantine.release_ended(clock_ms)
        state.aftermaths = kept(state.aftermaths, clock_ms)
        state.closed.forget_old(clock_ms)
        rows: list[Rows] = []
        found: dict[str, Results] = {}
        state.clocks_ms[batch.sender] = clock_ms
        for name, tables in (self._end_half_ended() | tables_by_job(batch)).items():
            self._guard(name, partial(self._process_job, name, tables, batch, found), batch, rows)
        try:
            self._write(found.values(), rows)
        except Exception:  # One by one, to set aside only the job at fault.
            for name, results in found.items():
                self._guard(name, partial(self._write, [results], rows), batch, rows)
        return Output(join_rows(rows))

    def _guard(self, name: str, work: Callable[[], None], batch: Batch, rows: list[Rows]) -> None:
        state, clock_ms = self._state, batch.progress.clock_ms
        was_watched = name not in state.quarantine.jobs
        ending = state.quarantine.run(name, work, "judge", clock_ms, batch.progress.jobs.get(name))
        if ending and ending.set_aside and was_watched:
            job = state.jobs.pop(name, None)
            rows.append(closing_rows(name, job, ending.set_aside, clock_ms, self._options))

    def _write(self, results: Iterable[Results], rows: list[Rows]) -> None:
        rows.append(tables_of(results, self._options.window_us))

    def _end_half_ended(self) -> dict[str, Rows]:
        """If one agent starts as another ends, some match partitions end the job twice, and the rest once."""
        state, ended = self._state, dict[str, Rows]()
        for name, since_ms in list(state.half_ended_ms.items()):
            if name not in state.jobs:
                del state.half_ended_ms[name]
                continue
            silent = set(range(self._partitions)) - state.jobs[name].senders.keys()
            if all(state.clocks_ms.get(sender, 0) > since_ms + _SAME_NEWS_MS for sender in silent):
                state.jobs[name].senders |= dict.fromkeys(silent, JobProgress(END_US))
                ended[name] = {}
        return ended

    def _process_job(self, name: str, tables: Rows, batch: Batch, found: dict[str, Results]) -> None:
        jobs, clock_ms = self._state.jobs, batch.progress.clock_ms
        if (job := jobs.get(name)) is None:
            aftermath = self._state.aftermaths.pop(name, None)
            job = jobs[name] = Job(Attempts(name), LogAttempts(name), aftermath=aftermath)
        for kind, table in tables.items():
            job.receive(kind, table, clock_ms)
        if name in batch.progress.jobs:
            job.senders[batch.sender] = batch.progress.jobs[name]
        self._state.half_ended_ms.pop(name, None)
        is_reopened = job.aftermath is not None and 0 < len(job.senders) < self._partitions
        if is_reopened and all(sender.event_us == END_US for sender in job.senders.values()):
            self._state.half_ended_ms[name] = clock_ms
        # Every match partition gets the same progress, so wait for any that has not reported yet.
        # Also wait if only some know of records: the others' sums are still on their way.
        has_records = {sender.event_us < NO_RECORDS_US for sender in job.senders.values()}
        if len(job.senders) < self._partitions or len(has_records) > 1:
            return
        progress = _least(list(job.senders.values()))
        results = Results(self._options)
        job.advance(progress, clock_ms, self._options, results)
        results.protect(self._state.closed, name, clock_ms)
        found[name] = results
        if progress.event_us == END_US:
            del jobs[name]
            if job.aftermath:
                self._state.aftermaths[name] = job.aftermath


def _least(senders: list[JobProgress]) -> JobProgress:
    live = [sender.caught_up_ms for sender in senders if sender.caught_up_ms is not None]
    return JobProgress(
        min(sender.event_us for sender in senders),
        min(live) if len(live) == len(senders) else None,
        any(sender.all_silent for sender in senders),
    )
