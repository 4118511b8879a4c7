"""The match stage: holds records until every rank's has arrived, or the missing ones no longer can."""

from collections import defaultdict
from functools import partial

import msgspec
import numpy as np

from laterank.model.batches import Batch, JobProgress, Output, Progress, table_name, tables_by_job
from laterank.model.frames import END_US
from laterank.model.tables import Rows
from laterank.stream.columns import (
    Array,
    Backlog,
    Columns,
    Index,
    concat,
    distinct,
    from_arrow,
    key_of,
    to_arrow,
)
from laterank.stream.match.collectives import Collectives, with_launches
from laterank.stream.progress import NO_RECORDS_US, FutureGuard, Gate, Stopwatch, slowest
from laterank.stream.quarantine import Quarantine
from laterank.stream.stage_options import StageOptions
from laterank.stream.stage_protocol import StageWithState

# Past this many held records, a job stops allowing for clock skew rather than fill the memory.
_MOST_HELD_RECORDS = 3_000_000


class _Job(msgspec.Struct):
    gate: Gate
    senders: dict[int, JobProgress] = {}
    records: Backlog = msgspec.field(default_factory=lambda: Backlog("ts"))
    future: FutureGuard = msgspec.field(default_factory=FutureGuard)
    # (end of a window, the pipeline time at which every source had passed it), oldest first.
    passed: list[tuple[int, int]] = []
    # The window that waits for an incomplete collective, and the cut at which that was last tried.
    blocked_us: int | None = None
    tried_us: int | None = None
    sent: JobProgress | None = None

    def __post_init__(self) -> None:
        for part in self.records.parts:
            part.rows = with_launches(part.rows)


class _State(msgspec.Struct):
    clocks_ms: dict[int, int] = {}
    watch: Stopwatch = msgspec.field(default_factory=Stopwatch)
    jobs: dict[str, _Job] = {}
    quarantine: Quarantine = msgspec.field(default_factory=Quarantine)


class MatchStage(StageWithState[_State]):
    state_type = _State

    def __init__(
        self, partition: int, partitions: int, options: StageOptions, *, sources_known: bool = False
    ) -> None:
        """`sources_known` says that no agent will turn up later, so none needs waiting for."""
        super().__init__(partition, partitions, options)
        if sources_known:
            self._timeout_ms = 0

    def process(self, batch: Batch) -> Output:
        state, arrived = self._state, tables_by_job(batch)
        state.clocks_ms[batch.sender] = batch.progress.clock_ms
        # Time passes only as fast as the slowest decode partition, so its lag times nothing out.
        if len(state.clocks_ms) == self._partitions:
            state.watch.advance(min(state.clocks_ms.values()))
        clock_ms = state.watch.clock_ms or batch.progress.clock_ms
        onward: dict[int, Batch] = defaultdict(lambda: Batch(self._partition, Progress(clock_ms)))
        state.quarantine.release_ended(clock_ms)
        for name in dict.fromkeys([*state.jobs, *arrived]):
            work = partial(self._process_job, name, arrived.get(name, {}), batch, onward)
            if set_aside := state.quarantine.run(
                name, work, "match", clock_ms, batch.progress.jobs.get(name)
            ):
                state.jobs.pop(name, None)
                onward[judge_of(name, self._partitions)].progress.jobs[name] = set_aside
        return Output(forward=dict(sorted(onward.items())))

    def pass_time(self, clocks_ms: dict[int, int]) -> Output:
        """These senders have sent all that they had before these times. Later batches may have come first."""
        known = self._state.clocks_ms
        for sender, clock_ms in clocks_ms.items():
            known[sender] = max(clock_ms, known.get(sender, 0))
        return self.process(Batch(sender, Progress(known[sender])))

    def _process_job(self, name: str, tables: Rows, batch: Batch, onward: dict[int, Batch]) -> None:
        jobs, elapsed_ms = self._state.jobs, self._state.watch.elapsed_ms
        reported, records = batch.progress.jobs.get(name), tables.pop("records", None)
        # The window stage's summaries pass through unchanged.
        for kind, table in tables.items():
            onward[judge_of(name, self._partitions)].tables[table_name(kind, name)] = table
        if name not in jobs and reported is None and records is None:
            return
        job = jobs.get(name) or jobs.setdefault(name, _Job(Gate(elapsed_ms)))
        if reported:
            job.senders[batch.sender] = msgspec.structs.replace(reported, new_ranks={})
            job.gate.saw_ranks(reported.new_ranks, elapsed_ms)
        if records is not None:
            job.records.add(with_launches(from_arrow(records)))
        sums, progress = self._advance(job, has_new_records=records is not None)
        if sums:
            onward[judge_of(name, self._partitions)].tables[table_name("sums", name)] = to_arrow(sums)
        if progress != job.sent:
            onward[judge_of(name, self._partitions)].progress.jobs[name] = job.sent = progress
        if progress.event_us == END_US:
            del jobs[name]

    def _advance(self, job: _Job, has_new_records: bool) -> tuple[Columns, JobProgress]:
        watch, window_us = self._state.watch, self._options.window_us
        clock_ms = watch.clock_ms or 0
        progress = job.gate.limit(slowest(job.senders.values(), clock_ms), watch.elapsed_ms, self._timeout_ms)
        job.future.drop([job.records], progress, watch.elapsed_ms)
        cut_us = progress.event_us
        if cut_us < NO_RECORDS_US:
            cut_us -= cut_us % window_us
        given_up_us = self._given_up_us(job, progress, cut_us)

        sums: Columns = {}
        first_us = job.records.first_us()
        if first_us is None or first_us >= cut_us:
            job.blocked_us = None
        # In a live job the missing record may come at any moment. In a backlog, try once for each cut.
        elif (
            job.blocked_us is None
            or job.blocked_us < given_up_us
            or job.tried_us != cut_us
            or (progress.caught_up_ms is not None and has_new_records)
        ):
            job.tried_us = cut_us
            sums = self._release(job, cut_us, given_up_us)
        event_us = cut_us if job.blocked_us is None else job.blocked_us
        # The judge only needs to know that the job is live. Rounding saves a message at every tick.
        live_ms = None if progress.caught_up_ms is None else progress.caught_up_ms // 2000 * 2000
        return sums, JobProgress(event_us, live_ms, progress.all_silent)

    def _given_up_us(self, job: _Job, progress: JobProgress, cut_us: int) -> int:
        """No record that is missing from a window before this time can still come."""
        options = self._options
        if cut_us >= NO_RECORDS_US or len(job.records) > _MOST_HELD_RECORDS:
            return cut_us
        given_up_us = cut_us - round((options.max_skew_s + options.dump_interval_s) * 1e6)
        job.passed = [entry for entry in job.passed if given_up_us < entry[0] <= cut_us]
        if not job.passed or job.passed[-1][0] < cut_us:
            job.passed.append((cut_us, max(self._state.clocks_ms.values())))
        if progress.caught_up_ms is not None:
            # A file that was read to its end holds no more records, whatever its host's clock says.
            written_ms = progress.caught_up_ms - options.dump_interval_s * 1000
            given_up_us = max([given_up_us, *(end_us for end_us, at_ms in job.passed if at_ms <= written_ms)])
        return given_up_us - given_up_us % options.window_us

    def _release(self, job: _Job, cut_us: int, given_up_us: int) -> Columns:
        if job.blocked_us is None:
            return self._release_before(job, cut_us, given_up_us)
        # A job that loses records stays blocked: looking far ahead would sort its backlog each time.
        reach_us = min(cut_us, max(given_up_us, job.blocked_us) + self._options.window_us)
        sums = self._release_before(job, reach_us, given_up_us)
        if job.blocked_us is not None or reach_us == cut_us:
            return sums
        return concat([part for part in (sums, self._release_before(job, cut_us, given_up_us)) if part])

    def _release_before(self, job: _Job, cut_us: int, given_up_us: int) -> Columns:
        job.blocked_us = None
        due = job.records.pop_before(cut_us)
        if not due:
            return {}
        window_us = self._options.window_us
        records, lacking_us = _with_later_peers(due, job.records)
        # If a collective of the first window still lacks ranks, nothing can be released. In a live job that
        # is the usual first try, so it is found without sorting the records.
        first_us = int(due["ts"].min()) // window_us * window_us
        if given_up_us <= first_us and lacking_us < min(first_us + window_us, cut_us):
            job.blocked_us = first_us
            job.records.add(records)
            return {}
        collectives = Collectives(records, window_us)
        window = collectives.window
        waiting = window[~collectives.complete & (window >= given_up_us) & (window < cut_us)]
        if len(waiting):
            job.blocked_us = cut_us = int(waiting.min())
        job.records.add(collectives.records_from(cut_us))
        return collectives.sums_before(cut_us)


def judge_of(job: str, partitions: int) -> int:
    return key_of(job) % partitions


def _with_later_peers(due: Columns, held: Backlog) -> tuple[Columns, int]:
    """Adds the records of the same collectives that other ranks wrote after the cut.

    Also gives the earliest time of a channel's last collective that still lacks ranks, or else END_US.
    """
    channels, codes = distinct(due["channel"])
    index = Index()
    index.add(channels)
    last_seq = np.full(len(channels) + 1, -1)  # The extra place answers for channels that are not due.
    np.maximum.at(last_seq, codes, due["seq"])

    def is_peer(rows: Columns) -> Array:
        theirs, places = distinct(rows["channel"])
        peer: Array = rows["seq"] <= last_seq[index.find(theirs)][places]
        return peer

    peers = held.pop_where(is_peer)
    records = concat([due, peers]) if peers else due
    codes = np.append(codes, index.find(peers["channel"])) if peers else codes
    last = np.flatnonzero(records["seq"] == last_seq[codes])
    is_lacking = np.bincount(codes[last])[codes[last]] < records["nranks"][last]
    return records, int(records["ts"][last[is_lacking]].min(initial=END_US))
