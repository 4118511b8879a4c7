"""The whole pipeline in one process: the same tailer, stages and store as a fleet's, with no broker."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from laterank.analysis.fleet.reviewer import review_jobs
from laterank.local.judge_process import judge_here, judged
from laterank.local.polls import Status, matched
from laterank.local.run_options import PipelineOptions
from laterank.model.batches import Batch, Frames, Output
from laterank.model.frames import Draft, Frame, FrameHeader, Watermark
from laterank.model.tables import RECORD_TABLES, SCHEMAS, Rows
from laterank.producers.health.ras_poller import RasPoller
from laterank.producers.tail.tailer import Tailer
from laterank.runtime.service import Monitor, retrying
from laterank.store.client import Store
from laterank.store.row_buffer import RowBuffer
from laterank.stream.decode_and_window import DecodeAndWindow
from laterank.stream.judge.stage import JudgeStage
from laterank.stream.match.stage import MatchStage
from laterank.stream.stage_options import StageOptions
from laterank.stream.stage_protocol import Stage

log = logging.getLogger(__name__)

# Large inserts are cheap ones. Two such buffers exist at once: one fills while the other is stored.
INSERT_BYTES = 20 << 20
# While records fill this share of the buffer, the other tables are small enough to wait.
_MOSTLY_RECORDS_SHARE = 0.75
# They wait for this long at most, so that alerts and readers keep up with a long run.
_SMALL_TABLES_WAIT_S = 10.0
_LIVE_INSERT_INTERVAL_S = 0.5


class Stages:
    """The stages with one partition each, which hand their batches straight on."""

    def __init__(self, options: StageOptions, *, following: bool = False) -> None:
        self._decode: Stage[Frames] = DecodeAndWindow(0, 1, options)
        self._match: Stage[Batch] = MatchStage(0, 1, options, sources_known=not following)
        self._judge: Stage[Batch] = JudgeStage(0, 1, options)

    def feed(self, frames: Sequence[Frame | Draft], clock_ms: int) -> Rows:
        return self._finish(self._decode.process(Frames([(clock_ms, frame) for frame in frames], clock_ms)))

    def feed_decoded(self, rows: Rows, watermarks: Sequence[Watermark], clock_ms: int) -> Rows:
        """For one job's records that never were text, such as a benchmark's."""
        frame = Frame(FrameHeader(agent="", read_at_us=clock_ms * 1000, watermarks=list(watermarks)), b"")
        return self._finish(
            self._decode.process(Frames([(clock_ms, frame)], clock_ms, {watermarks[0].job: rows}))
        )

    def _finish(self, output: Output) -> Rows:
        return judge_here(self._judge, Output(output.rows, self._match.process(output.forward[0]).forward))


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def load(paths: Sequence[Path], store: Store, options: PipelineOptions) -> list[str]:
    """Reads the files to their end, closes every window, and returns the jobs that it found."""
    with closing(Tailer(paths, options, follow=False)) as tailer:
        status = drain(tailer, lambda: store, options)
    for problem in status.problems:
        log.warning("%s", problem)
    return status.jobs


def drain(
    tailer: Tailer,
    store: Callable[[], Store],
    options: StageOptions,
    report: Callable[[Status], None] = lambda status: None,
) -> Status:
    """Reads, judges and stores. The store is asked for only when there is something to put in it."""
    polls, buffer = judged(matched(tailer, options), JudgeStage(0, 1, options)), RowBuffer()
    storing: Future[None] | None = None
    all_stored_s = time.monotonic()
    with ThreadPoolExecutor(1, "store") as writer, closing(polls):
        for status, rows in polls:
            buffer.add(rows)
            if buffer.size_bytes >= INSERT_BYTES or status.finished:
                if storing:
                    storing.result()
                due = pop_due(buffer, status.finished, time.monotonic() - all_stored_s)
                storing = writer.submit(lambda due: due.flush(store()), due)
                all_stored_s = all_stored_s if buffer.size_bytes else time.monotonic()
            report(status)
        if storing:
            storing.result()
    if status.jobs:
        review_jobs(store(), status.jobs)
    return status


def pop_due(buffer: RowBuffer, finished: bool, waited_s: float) -> RowBuffer:
    """Each table is an insert of its own, so the small ones wait for more rows."""
    records_bytes = sum(buffer.sizes_bytes.get(name, 0) for name in RECORD_TABLES)
    is_urgent = finished or waited_s >= _SMALL_TABLES_WAIT_S
    are_small = records_bytes >= _MOSTLY_RECORDS_SHARE * buffer.size_bytes
    return buffer.pop(RECORD_TABLES if are_small and not is_urgent else SCHEMAS)


def follow(
    tailer: Tailer,
    store: Store,
    options: PipelineOptions,
    stop: threading.Event,
    monitor: Monitor,
    on_incidents: Callable[[pa.Table], None],
    ras: RasPoller | None = None,
) -> None:
    """Keeps the store current until `stop` is set. While the store is down, the files wait."""
    stages, buffer = Stages(options, following=True), RowBuffer()
    stored_s = 0.0
    monitor.ready = True
    while not stop.is_set():
        started_s = time.monotonic()
        drafts = [tailer.poll_draft(), *(ras.drafts(time.time()) if ras else ())]
        rows = stages.feed(drafts, _now_ms())
        buffer.add(rows)
        monitor.beat()
        monitor.lag_s.set(tailer.lag_s)
        monitor.bytes.inc(sum(len(text) for draft in drafts for text in draft.texts))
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
