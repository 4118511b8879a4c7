"""The decode stage: turns frames into rows, and tells from their watermarks how far each job has got."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from itertools import groupby
from operator import attrgetter

import msgspec

from laterank.model.batches import Batch, Frames, JobProgress, Output, Progress, join_rows, table_name
from laterank.model.frames import END_US, FrameHeader, Watermark
from laterank.model.hang_facts import FACTS_TABLE
from laterank.model.tables import SCHEMAS, Rows
from laterank.stream import snapshots
from laterank.stream.decode import log_summaries, small_jobs
from laterank.stream.decode.agent_rows import Agents
from laterank.stream.decode.decoder import Decoder, JobInput, inputs_by_job, rejected
from laterank.stream.job_facts import JOB_FACTS, JobFacts, LivenessReport
from laterank.stream.progress import NO_RECORDS_US, Stopwatch, slowest
from laterank.stream.quarantine import Quarantine
from laterank.stream.stage_options import StageOptions
from laterank.stream.stage_protocol import StageWithState

# When every source of a job is silent, waiting delays no other data, so wait this many timeouts.
_LONE_SILENCE_TIMEOUTS = 10
_JOB, _FILE_ID = attrgetter("job"), attrgetter("file_id")


class _Source(msgspec.Struct):
    progress: JobProgress
    last_frame_ms: int = msgspec.field(name="heard_ms")
    # The latest of its frames' times, by the agent's clock.
    read_at_us: int


class _Job(msgspec.Struct):
    sources: dict[str, _Source] = {}
    sent: JobProgress | None = None
    # The files that each agent has sent.
    file_ids: dict[str, set[int]] = {}


class _State(msgspec.Struct):
    watch: Stopwatch = msgspec.field(default_factory=Stopwatch)
    agents: Agents = msgspec.field(default_factory=Agents)
    jobs: dict[str, _Job] = {}
    # The decoder's own snapshot, and when each ended job's part of it may go.
    decoder: bytes = b""
    ended_ms: dict[str, int] = {}
    quarantine: Quarantine = msgspec.field(default_factory=Quarantine)


class DecodeStage(StageWithState[_State]):
    """Its batch is for the window stage of the same partition, in the same process."""

    state_type = _State

    def __init__(self, partition: int, partitions: int, options: StageOptions) -> None:
        super().__init__(partition, partitions, options)
        self._decoder = Decoder()
        self.gpu_of = self._decoder.gpu_of
        # What the window stage adds to the times in some files of a job. Their watermark must move with them.
        self.clock_shift_us: Callable[[str, Collection[int]], int] = lambda *_: 0

    def snapshot(self) -> bytes:
        state = msgspec.structs.replace(self._state, decoder=self._decoder.snapshot())
        return snapshots.dump(state, self._options.window_us)

    def restore(self, snapshot: bytes) -> None:
        super().restore(snapshot)
        self._decoder.restore(self._state.decoder)
        self._state.decoder = b""

    def process(self, frames: Frames) -> Output:
        state, clock_ms = self._state, frames.clock_ms
        state.watch.advance(clock_ms)
        state.quarantine.release_ended(clock_ms)
        job_facts: dict[str, JobFacts] = defaultdict(JobFacts)
        for appended_ms, frame in frames.appended:
            state.agents.add_frame(frame.header, appended_ms, state.watch.elapsed_ms)
            self._add_watermarks(frame.header, appended_ms, job_facts)
        state.agents.notice_silence(clock_ms, state.watch.elapsed_ms, self._timeout_ms)
        inputs = inputs_by_job([frame for _, frame in frames.appended])
        decoded: list[Rows] = []
        job_rows: dict[str, Rows] = {}
        for names in small_jobs.groups(inputs, self._decoder.repeatable_kinds):
            decoded.append(rows := self._decode(names, inputs, clock_ms))
            job_rows |= small_jobs.rows_by_job(rows) if len(names) > 1 else {names[0]: rows}
        job_rows |= frames.decoded

        onward = Batch(self._partition, Progress(clock_ms))
        for name in list(state.jobs):
            work = partial(self._process_job, name, job_rows.get(name, {}), job_facts[name], onward)
            if set_aside := state.quarantine.run(name, work, "decode", clock_ms):
                onward.progress.jobs[name] = set_aside
                self._end(name)
        self._forget_ended()
        stored = {
            name: table.select(SCHEMAS[name].names)
            for name, table in join_rows([*decoded, *frames.decoded.values()]).items()
            if name != FACTS_TABLE
        }
        return Output(stored | state.agents.pop_rows(), {self._partition: onward})

    def _decode(self, names: list[str], inputs: dict[str, JobInput], clock_ms: int) -> Rows:
        """The raw rows of a job that is set aside are still stored, as far as they can be read."""
        job = small_jobs.joined([inputs[name] for name in names])
        try:
            return self._decoder.decode_job(job)
        except MemoryError:
            raise
        except Exception as error:
            if len(names) > 1:
                return join_rows(self._decode([name], inputs, clock_ms) for name in names)
            self._decoder.forget(names[0])
            return rejected(job, self._state.quarantine.add(names[0], "decode", error, clock_ms))

    def _process_job(self, name: str, rows: Rows, job_facts: JobFacts, onward: Batch) -> None:
        job = self._state.jobs[name]
        if "calls" in rows:
            job_facts.log_summaries += log_summaries.from_calls(rows["calls"])
        if "events" in rows:
            job_facts.log_summaries += log_summaries.from_events(rows["events"])
        if FACTS_TABLE in rows:
            job_facts.hang_facts += log_summaries.hang_facts(rows[FACTS_TABLE])
        progress = self._progress(job, onward.progress.clock_ms)
        if job_facts:
            onward.tables[table_name(JOB_FACTS, name)] = job_facts.to_arrow()
        if "collectives" in rows:
            onward.tables[table_name("collectives", name)] = rows["collectives"]
        if progress != job.sent:
            onward.progress.jobs[name] = job.sent = progress
        if progress.event_us == END_US:
            self._end(name)

    def _end(self, name: str) -> None:
        del self._state.jobs[name]
        self._state.ended_ms[name] = self._state.watch.elapsed_ms

    def _add_watermarks(self, header: FrameHeader, appended_ms: int, job_facts: dict[str, JobFacts]) -> None:
        for name, chunks in groupby(header.chunks, _JOB):
            if name not in self._state.jobs or header.agent not in self._state.jobs[name].sources:
                # A split frame's watermarks come last. Until then its data must hold the job's windows.
                self._add_watermark(header, Watermark(job=name, event_us=0), appended_ms)
            self._state.jobs[name].file_ids.setdefault(header.agent, set()).update(map(_FILE_ID, chunks))
        for watermark in (self._shifted(each, header.agent) for each in header.watermarks):
            self._add_watermark(header, watermark, appended_ms)
            if watermark.ras:
                job_facts[watermark.job].ras_reports.append(watermark.ras.model_dump_json().encode())
            for reading in watermark.gpus:
                job_facts[watermark.job].gpu_readings.append(reading.model_dump_json().encode())
            if watermark.alive or watermark.exited:
                job_facts[watermark.job].liveness_reports.append(
                    LivenessReport(
                        watermark.event_us or 0, watermark.alive, watermark.exited, watermark.suspended
                    )
                )

    def _shifted(self, watermark: Watermark, agent: str) -> Watermark:
        job, event_us = self._state.jobs.get(watermark.job), watermark.event_us or 0
        shift_us = self.clock_shift_us(watermark.job, job.file_ids.get(agent, ())) if job else 0
        if not (shift_us and 0 < event_us < NO_RECORDS_US - shift_us):
            return watermark
        return msgspec.structs.replace(watermark, event_us=event_us + shift_us)

    def _add_watermark(self, header: FrameHeader, watermark: Watermark, appended_ms: int) -> None:
        elapsed_ms = self._state.watch.elapsed_ms
        job = self._state.jobs.setdefault(watermark.job, _Job())
        self._state.ended_ms.pop(watermark.job, None)
        if job.sent and job.sent.all_silent:
            # After an outage, the first agent to return restarts the others' timeouts.
            for source in job.sources.values():
                source.last_frame_ms = elapsed_ms
        earlier = job.sources.get(header.agent)
        if earlier and watermark.event_us is None and header.read_at_us < earlier.read_at_us:
            return  # An old frame, sent again. Its empty watermark would close the open windows.
        caught_up_ms = (
            appended_ms if watermark.caught_up else earlier.progress.caught_up_ms if earlier else None
        )
        if not watermark.caught_up and caught_up_ms and appended_ms - caught_up_ms > self._timeout_ms:
            caught_up_ms = None
        event_us = NO_RECORDS_US if watermark.event_us is None else max(min(watermark.event_us, END_US), 0)
        read_at_us = max(header.read_at_us, earlier.read_at_us if earlier else 0)
        job.sources[header.agent] = _Source(JobProgress(event_us, caught_up_ms), elapsed_ms, read_at_us)

    def _progress(self, job: _Job, clock_ms: int) -> JobProgress:
        sources, elapsed_ms = [], self._state.watch.elapsed_ms
        for name, source in job.sources.items():
            silent_ms = elapsed_ms - source.last_frame_ms
            # An agent need not mention a job in every frame.
            if silent_ms > self._timeout_ms and (agent := self._state.agents.known.get(name)):
                silent_ms = min(silent_ms, elapsed_ms - agent.last_frame_ms)
            if silent_ms <= self._timeout_ms or source.progress.event_us == END_US:
                sources.append(source.progress)
            else:
                given_up = silent_ms > self._timeout_ms * _LONE_SILENCE_TIMEOUTS
                sources.append(JobProgress(END_US if given_up else source.progress.event_us, all_silent=True))
        return slowest(sources, clock_ms)

    def _forget_ended(self) -> None:
        """The decoder keeps an ended job's ranks for a while, because a finished file may grow again."""
        for name, ended_ms in list(self._state.ended_ms.items()):
            if self._state.watch.elapsed_ms - ended_ms > self._timeout_ms * _LONE_SILENCE_TIMEOUTS:
                self._decoder.forget(name)
                del self._state.ended_ms[name]
