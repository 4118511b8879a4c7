"""The whole pipeline in one process: the same tailer, stages and store as a fleet's, with no broker."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from laterank.errors import BadInput
from laterank.frames import Frame, FrameHeader, JobMark
from laterank.producers.tailer import Tailer
from laterank.service import Monitor, retrying
from laterank.sinks.buffer import RowBuffer
from laterank.sinks.store import Store
from laterank.stream.decode_stage import DecodeStage
from laterank.stream.judge.stage import JudgeStage
from laterank.stream.match_stage import MatchStage
from laterank.stream.settings import PipelineOptions, StageOptions
from laterank.stream.stage import Output
from laterank.tables import Rows

log = logging.getLogger(__name__)

# Large inserts are cheap ones.
INSERT_BYTES = 20 << 20
# Decoded polls, of about 3 MB each, that may gather during an insert.
_MOST_WAITING = 12
_LIVE_INSERT_INTERVAL_S = 0.5


class Stages:
    """The three stages with one partition each, which hand their batches straight on."""

    def __init__(self, options: StageOptions, *, following: bool = False) -> None:
        self._decode = DecodeStage(0, 1, options)
        self._match = MatchStage(0, 1, options, sources_known=not following)
        self._judge = JudgeStage(0, 1, options)

    def feed(self, frames: Sequence[Frame], clock_ms: int) -> Rows:
        return self.finish(self.decode(frames, clock_ms))

    def decode(self, frames: Sequence[Frame], clock_ms: int) -> Output:
        return self._decode.process([(clock_ms, frame) for frame in frames], clock_ms)

    def feed_decoded(self, rows: Rows, marks: Sequence[JobMark], clock_ms: int) -> Rows:
        """For records that never were text, such as a benchmark's."""
        frame = Frame(FrameHeader(agent="", read_at_us=clock_ms * 1000, marks=list(marks)), b"")
        return self.finish(self._decode.process_decoded(rows, [(clock_ms, frame)], clock_ms))

    def finish(self, decoded: Output) -> Rows:
        matched = self._match.process(decoded.forward[0]).forward
        return decoded.rows | (self._judge.process(matched[0]).rows if matched else {})


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def load(paths: Sequence[Path], store: Store, options: PipelineOptions) -> list[str]:
    """Reads the files to their end, closes every window, and returns the jobs that it found."""
    with closing(Tailer(paths, options, follow=False)) as tailer:
        jobs = drain(tailer, lambda: store, options)
        for problem in tailer.problems:
            log.warning("%s", problem)
        return jobs


def drain(
    tailer: Tailer,
    store: Callable[[], Store],
    options: StageOptions,
    report: Callable[[], None] = lambda: None,
) -> list[str]:
    """Like `load`. The store is asked for only when there is something to put in it."""
    stages, buffer = Stages(options), RowBuffer()
    jobs: dict[str, None] = {}

    def finish(decoded: Output, last: bool) -> None:
        buffer.add(stages.finish(decoded))
        if buffer.size_bytes >= INSERT_BYTES or last:
            buffer.flush(store())

    # The second core matches, judges and stores while the first reads and decodes.
    waiting: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "judge") as second:
        try:
            while not tailer.finished:
                frames = tailer.poll()
                jobs |= dict.fromkeys(mark.job for frame in frames for mark in frame.header.marks)
                if tailer.finished and not tailer.found_nccl:
                    raise BadInput(tailer.no_data_message())
                waiting.append(second.submit(finish, stages.decode(frames, _now_ms()), tailer.finished))
                while waiting and (tailer.finished or len(waiting) > _MOST_WAITING or waiting[0].done()):
                    waiting.popleft().result()
                report()
        finally:
            second.shutdown(cancel_futures=True)
    return list(jobs)


def follow(
    tailer: Tailer,
    store: Store,
    options: PipelineOptions,
    stop: threading.Event,
    monitor: Monitor,
    on_incidents: Callable[[pa.Table], None],
) -> None:
    """Keeps the store current until `stop` is set. While the store is down, the files wait."""
    stages, buffer = Stages(options, following=True), RowBuffer()
    stored_s = 0.0
    monitor.ready = True
    while not stop.is_set():
        started_s = time.monotonic()
        frames = tailer.poll()
        rows = stages.feed(frames, _now_ms())
        buffer.add(rows)
        monitor.beat()
        monitor.lag_s.set(tailer.lag_s)
        monitor.bytes.inc(sum(len(frame.text) for frame in frames))
        monitor.records.inc(sum(len(rows[name]) for name in ("collectives", "calls") if name in rows))
        monitor.rejects.inc(len(rows.get("rejects", ())))
        due = started_s - stored_s >= (_LIVE_INSERT_INTERVAL_S if "scores" in rows else options.window)
        if due or "incidents" in rows or buffer.size_bytes >= INSERT_BYTES:
            retrying(lambda: buffer.flush(store), stop, monitor)
            stored_s = started_s
        if "incidents" in rows:
            on_incidents(rows["incidents"])
        if tailer.idle:
            stop.wait(options.poll_interval_s - (time.monotonic() - started_s))
    retrying(lambda: buffer.flush(store), stop, monitor)
