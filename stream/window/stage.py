"""The window stage: sends records on for matching, and sums up each rank's records when a window closes."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from laterank.formats.limits import MAX_COMMS_PER_GPU, MAX_RANKS
from laterank.model.batches import Batch, JobProgress, Output, Progress, table_name, tables_by_job
from laterank.model.frames import END_US
from laterank.model.tables import SCHEMAS, Rows
from laterank.stream.columns import (
    Array,
    Backlog,
    Columns,
    Runs,
    changes,
    length,
    order_by,
    take,
    to_arrow,
)
from laterank.stream.job_facts import JOB_FACTS, JobFacts
from laterank.stream.match.collectives import block_of
from laterank.stream.match.stage import judge_of
from laterank.stream.progress import FutureGuard, Stopwatch
from laterank.stream.quarantine import Quarantine
from laterank.stream.stage_options import StageOptions
from laterank.stream.stage_protocol import StageWithState
from laterank.stream.window.launches import follow_launches
from laterank.stream.window.screening import Findings, Screen, event_row
from laterank.stream.window.series import SeriesTable, packed_sizes
from laterank.stream.window.summaries import summarise

# Keeps sums of times far from overflow, whatever a record claims: 19 hours.
_LONGEST_US = 2**36
# A job with more series than its GPUs should have keeps idle ones only this long.
_SERIES_PER_COMM, _CROWDED_IDLE_US = 4, 60_000_000
_MATCHED = ("series", "seq", "ts", "exec_us", "bytes", "queue_us", "cpu_timed")
# Gives the bus id, if it is known, of a job, host, pid, communicator and rank.
GpuLookup = Callable[[str, str, int, str, int], str | None]


class _Job(msgspec.Struct):
    series_table: SeriesTable = msgspec.field(default_factory=SeriesTable, name="roster")
    records: Backlog = msgspec.field(default_factory=lambda: Backlog("ts"))
    future: FutureGuard = msgspec.field(default_factory=FutureGuard)
    screen: Screen = msgspec.field(default_factory=Screen)
    pruned_us: int = 0
    kept_series: int = 0
    progress: JobProgress = msgspec.field(default=JobProgress(0), name="sent")

    def __post_init__(self) -> None:
        # State formats 1 and 2 say nothing of groups, CPU timing or verbose records' spans.
        for part in self.records.parts:
            part.rows.setdefault("joined", np.zeros(length(part.rows), bool))
            part.rows.setdefault("cpu_timed", np.zeros(length(part.rows), bool))
            part.rows.setdefault("span_us", np.zeros(length(part.rows), np.int64))


class _State(msgspec.Struct):
    watch: Stopwatch = msgspec.field(default_factory=Stopwatch)
    jobs: dict[str, _Job] = {}
    quarantine: Quarantine = msgspec.field(default_factory=Quarantine)


class WindowStage(StageWithState[_State]):
    state_type = _State

    def __init__(
        self, partition: int, partitions: int, options: StageOptions, *, gpu_of: GpuLookup = lambda *_: None
    ) -> None:
        super().__init__(partition, partitions, options)
        self._gpu_of = gpu_of

    def clock_shift_us(self, job: str, file_ids: Collection[int]) -> int:
        """By how much the times in these files are moved ahead, because their clock was set back."""
        known = self._state.jobs.get(job)
        return known.screen.clocks.shift_us(file_ids) if known and known.screen.clocks.files else 0

    def process(self, batch: Batch) -> Output:
        state, arrived = self._state, tables_by_job(batch)
        state.watch.advance(batch.progress.clock_ms)
        # Every match partition gets the same progress, whether or not it gets any rows.
        progress = Progress(batch.progress.clock_ms)
        onward = {partition: Batch(self._partition, progress) for partition in range(self._partitions)}
        state.quarantine.release_ended(progress.clock_ms)
        events: list[dict[str, object]] = []
        for name in dict.fromkeys([*state.jobs, *arrived]):
            reported = batch.progress.jobs.get(name)
            work = partial(self._process_job, name, arrived.get(name, {}), reported, onward, events)
            if set_aside := state.quarantine.run(name, work, "window", progress.clock_ms, reported):
                state.jobs.pop(name, None)
                progress.jobs[name] = set_aside
        return Output({"events": pa.Table.from_pylist(events, SCHEMAS["events"])} if events else {}, onward)

    def _process_job(
        self,
        name: str,
        tables: Rows,
        progress: JobProgress | None,
        onward: dict[int, Batch],
        events: list[dict[str, object]],
    ) -> None:
        job = self._state.jobs.get(name) or self._state.jobs.setdefault(name, _Job())
        job.progress = progress or job.progress
        job_facts = JobFacts.from_arrow(tables[JOB_FACTS])[0] if JOB_FACTS in tables else JobFacts()
        new_ranks, found = {}, Findings()
        if "collectives" in tables:
            new_ranks = self._accept(name, tables["collectives"], onward, found)
        if job.progress.event_us == END_US:
            job.screen.finish(job.series_table, found)
        # Summaries go through the match partition with their judge's number, in step with the progress.
        to_judge = onward[judge_of(name, self._partitions)]
        self._close_windows(name, job, to_judge.tables, job_facts, found)
        job_facts.late_records += found.unscored
        for place, cause, message in found.events:
            events.append(event_row(name, place, cause, self._now_us(), message))
            job_facts.unscored += [] if message else [((place.host, place.pid), cause)]
        if job_facts:
            to_judge.tables[table_name(JOB_FACTS, name)] = job_facts.to_arrow()
        if progress or new_ranks:
            to_judge.progress.jobs[name] = msgspec.structs.replace(job.progress, new_ranks=new_ranks)
        if job.progress.event_us == END_US:
            del self._state.jobs[name]

    def _now_us(self) -> int:
        return (self._state.watch.clock_ms or 0) * 1000

    def _accept(
        self, name: str, table: pa.Table, onward: dict[int, Batch], found: Findings
    ) -> dict[str, tuple[int, int]]:
        job = self._state.jobs[name]
        series_table = job.series_table
        series, new_ranks = series_table.number(table)
        records = job.screen.pass_on(
            {"series": series} | _columns(table),
            series_table,
            self._now_us(),
            self._state.watch.elapsed_ms,
            found,
        )
        records = series_table.drop_repeats(records)
        late = series_table.is_late(records)
        found.unscored += int(late.sum())
        records = take(records, ~late)
        synchronous = series_table.facts["synchronous"][records["series"]]
        matched = take({column: records[column] for column in _MATCHED}, synchronous)
        del records["queue_us"]
        records["joined"] = np.zeros_like(synchronous)
        if length(matched):
            matched |= follow_launches(matched, series_table.state)
            records["joined"][synchronous] = matched["joined"]
            del matched["cpu_timed"]
            numbers = matched["series"]
            matched["series"] = series_table.index.keys[numbers]
            matched |= {column: series_table.facts[column][numbers] for column in ("channel", "nranks")}
            for partition, part in self._routed(matched):
                onward[partition].tables[table_name("records", name)] = to_arrow(part)
        job.records.add(records)
        return new_ranks

    def _routed(self, records: Columns) -> Iterator[tuple[int, Columns]]:
        if self._partitions == 1:
            yield 0, records
            return
        partitions = (records["channel"] % self._partitions + block_of(records)) % self._partitions
        for partition in np.flatnonzero(np.bincount(partitions)).tolist():
            yield partition, take(records, partitions == partition)

    def _close_windows(
        self, name: str, job: _Job, tables: Rows, job_facts: JobFacts, found: Findings
    ) -> None:
        window_us = self._options.window_us
        if ahead := job.future.drop([job.records], job.progress, self._state.watch.elapsed_ms):
            job.screen.refuse("ahead", ahead["series"], job.series_table, found)
        cut_us = job.progress.event_us // window_us * window_us
        records = job.records.pop_before(cut_us)
        records = records and job.screen.without_strangers(records, job.series_table, found)
        if not length(records):
            return
        records = take(records, order_by(records["series"], records["ts"]))
        records["window"] = records["ts"] // window_us * window_us
        firsts = Runs(changes(records["series"])).starts
        job_facts.series += job.series_table.announce(
            records["series"][firsts],
            records["window"][firsts],
            lambda series: self._gpu_of(name, series.place.host, series.place.pid, series.comm, series.rank),
        )
        windows, fastest = summarise(records, job.series_table, window_us)
        tables[table_name("windows", name)] = to_arrow(windows)
        if length(fastest):
            tables[table_name("fastest", name)] = to_arrow(fastest)
        self._prune(job, int(windows["window"].max()))

    def _prune(self, job: _Job, now_us: int) -> None:
        """Drops idle series, so that neither a reused job name nor ever new communicators grow the state."""
        forget_us, table = round(self._options.forget_after_s * 1e6), job.series_table
        if len(table.series) > 2 * max(
            job.kept_series, _SERIES_PER_COMM * MAX_COMMS_PER_GPU * len(table.devices)
        ):
            forget_us = min(forget_us, _CROWDED_IDLE_US)
        elif now_us - job.pruned_us < forget_us:
            return
        job.pruned_us = now_us
        old, held = job.series_table, job.records.pop_before(END_US)
        job.series_table = old.without_idle(now_us - forget_us)
        job.kept_series = len(job.series_table.series)
        if held:
            held["series"] = job.series_table.index.find(old.index.keys)[held["series"]]
            job.records.add(held)


def _columns(table: pa.Table) -> Columns:
    return {
        "seq": table["seq"].to_numpy(),
        "ts": table["ts"].to_numpy().view(np.int64),
        "exec_us": np.minimum(table["exec_us"].to_numpy(), _LONGEST_US),
        "bytes": table["bytes"].to_numpy(),
        "peer": _within(table["peer"], -1, MAX_RANKS),
        "queue_us": _within(table["queue_us"], -1, _LONGEST_US),
        "span_us": _within(table["span_us"], 0, _LONGEST_US),
        "cpu_timed": _is_cpu_timed(table["timing"]),
        "sizes": packed_sizes(*(table[name].to_numpy().astype(np.int64) for name in ("nranks", "nnodes"))),
    }


def _within(column: pa.ChunkedArray, least: int, most: int) -> Array:
    """NULL becomes the least value."""
    if column.null_count == len(column):
        return np.full(len(column), least)
    values: Array = column.fill_null(least).to_numpy().astype(np.int64, copy=False).clip(least, most)
    return values


def _is_cpu_timed(timing: pa.ChunkedArray) -> Array:
    names = timing.combine_chunks()
    names = names if pa.types.is_dictionary(names.type) else names.dictionary_encode()
    # The last entry answers for records that do not say how they were timed.
    by_code = np.array([*(name == "collective_cpu" for name in names.dictionary.to_pylist()), False])
    if not by_code.any():
        return np.zeros(len(names), bool)
    cpu_timed: Array = by_code[names.indices.fill_null(-1).to_numpy()]
    return cpu_timed
