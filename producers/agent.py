"""The node agent's loop: read, publish, wait for Kafka's acknowledgement, and only then save the position."""

import contextlib
import json
import logging
import math
import threading
import time
from collections.abc import Callable

from laterank.model.errors import BadInput, LaterankError, Unavailable
from laterank.model.frames import Draft
from laterank.model.wording import counted, listed, printable, size
from laterank.producers.agent_options import TailOptions
from laterank.producers.checkpoint import Checkpoint
from laterank.producers.health.ras_poller import start_polling
from laterank.producers.health.sampler import HealthSampler
from laterank.producers.health.xids import open_xid_log
from laterank.producers.nccl_metrics import NcclMetrics
from laterank.producers.publisher import Publisher
from laterank.producers.tail.reclaimer import Reclaimer
from laterank.producers.tail.tailer import Tailer
from laterank.runtime.service import Monitor, retrying, stop_event
from laterank.transport.frame_codec import encode_draft

log = logging.getLogger(__name__)

# The most text held in memory. Nothing more is read until Kafka has acknowledged it.
_POLL_BYTES = 2 << 20
_SAVE_INTERVAL_S = 5.0
# With --reclaim, the position is saved sooner once this much has been read, since only then can it be freed.
_RECLAIM_AFTER_BYTES = 16 << 20
# With --once, a broker that stops answering midway gets this long to come back.
_ONCE_TIMEOUT_S = 30.0
_MAX_PROBLEMS_LOGGED = 10


def run_agent(options: TailOptions) -> int:
    # These options decide what is sent and where, so saved positions are valid only while they stay the same.
    scope = json.dumps([options.topic_prefix, options.own_files, options.sample])
    stop = stop_event()
    # Once glibc has freed a block this large, it reuses a poll's buffers instead of mapping them afresh.
    bytes(4 * _POLL_BYTES)
    with Checkpoint(options.state, scope) as checkpoint, Monitor("tail", options) as monitor:
        tailer = Tailer(
            options.paths,
            options,
            follow=not options.once,
            state=checkpoint.load(),
            name=str(options.state.resolve()),
            poll_bytes=_POLL_BYTES,
        )
        publisher = Publisher(options, tailer.agent)
        with contextlib.closing(tailer), contextlib.closing(publisher):
            Agent(options, tailer, publisher, checkpoint, monitor, stop).run()
    return 0


class Agent:
    def __init__(
        self,
        options: TailOptions,
        tailer: Tailer,
        publisher: Publisher,
        checkpoint: Checkpoint,
        monitor: Monitor,
        stop: threading.Event,
    ) -> None:
        self._options, self._tailer, self._publisher = options, tailer, publisher
        self._checkpoint, self._monitor, self._stop = checkpoint, monitor, stop
        self._metrics = NcclMetrics(monitor.registry) if options.metrics else None
        self._health = HealthSampler(xids=open_xid_log()) if options.health and not options.once else None
        self._logged: set[str] = set()
        self._lines = self._sent_bytes = 0
        self._saved_s, self._saved_revision = time.monotonic(), 0
        self._reported_s = -math.inf
        self._save_failed = False
        self._reclaimer = Reclaimer() if options.reclaim else None
        self._saved_bytes = 0
        monitor.lag_s.set_function(lambda: tailer.lag_s)

    def run(self) -> None:
        tailer, options = self._tailer, self._options
        if options.once:
            self._publisher.connect()
        elif not self._retry(self._publisher.connect):
            return
        else:
            log.info("following %s as %s", printable(listed(map(str, options.paths))), tailer.node)
        if self._health:
            self._health.start(self._stop)
        address = None if options.once else options.ras
        ras = start_polling(address, options, tailer, self._stop, gpus=options.health)
        self._monitor.ready = True
        while not tailer.finished:
            # After SIGTERM, one more pass takes what was written since the last.
            stopping = self._stop.is_set()
            started_s = time.monotonic()
            for draft in (tailer.poll_draft(), *(ras.drafts(time.time()) if ras else ())):
                self._queue(draft)
            if not self._retry(self._publisher.deliver):
                break
            # Reached only after Kafka has acknowledged all that the position covers.
            if stopping or tailer.finished or self._is_save_due(started_s):
                self._save()
                if self._reclaimer and self._saved_revision == tailer.revision:
                    tailer.reclaim(self._reclaimer)
            if stopping:
                break
            self._monitor.beat()
            if not options.once and started_s - self._reported_s >= _SAVE_INTERVAL_S:
                self._report(started_s)
            if tailer.idle and not tailer.finished:
                self._stop.wait(options.poll_interval_s - (time.monotonic() - started_s))
        if options.once:
            self._finish_once()

    def _queue(self, draft: Draft) -> None:
        if self._health and draft.header.heartbeat:
            draft.header.health = self._health.take()
        messages = encode_draft(draft)
        self._publisher.add(messages)
        self._sent_bytes += sum(map(len, messages))
        self._monitor.records.inc(self._tailer.lines_shipped - self._lines)
        self._lines = self._tailer.lines_shipped
        self._monitor.bytes.inc(sum(map(len, draft.texts)))
        self._monitor.rejects.inc(len(draft.header.refusals))
        if self._metrics:
            self._metrics.count(draft.joined())

    def _retry(self, call: Callable[[], object]) -> bool:
        """False if told to stop first."""
        give_up_s = time.monotonic() + _ONCE_TIMEOUT_S

        def attempt() -> bool:
            try:
                call()
            except Unavailable as error:
                if self._options.once and time.monotonic() > give_up_s:
                    raise LaterankError(f"{error} Then run this again: it resumes.") from None
                self._tailer.keep_watch()
                raise
            return True

        return retrying(attempt, self._stop, self._monitor) is not None

    def _is_save_due(self, now_s: float) -> bool:
        worth_freeing = self._tailer.bytes_read - self._saved_bytes >= _RECLAIM_AFTER_BYTES
        return now_s - self._saved_s >= _SAVE_INTERVAL_S or (self._options.reclaim and worth_freeing)

    def _save(self) -> None:
        self._saved_s, self._saved_bytes = time.monotonic(), self._tailer.bytes_read
        if self._saved_revision == self._tailer.revision:
            return
        try:
            self._checkpoint.save(self._tailer.state())
        except Unavailable as error:
            if self._options.once:
                raise
            # Shipping goes on: a full disk is when the operator most wants the data.
            if not self._save_failed:
                log.warning("%s", error)
            self._monitor.errors.inc()
            self._save_failed = True
        else:
            self._saved_revision, self._save_failed = self._tailer.revision, False

    def _report(self, now_s: float) -> None:
        tailer, first = self._tailer, self._reported_s == -math.inf
        self._reported_s = now_s
        if first and tailer.idle and not tailer.found_nccl:
            log.warning("%s Waiting for it.", tailer.no_data_message())
            self._logged = set(tailer.problems[:1])
        self._log_problems()
        if self._metrics:
            self._metrics.list_processes(tailer.known_files.live_processes(), tailer.known_files.processes)

    def _log_problems(self) -> None:
        problems = self._tailer.problems
        new = [problem for problem in problems if problem not in self._logged]
        for problem in new[:_MAX_PROBLEMS_LOGGED]:
            log.warning("%s", problem)
        if len(new) > _MAX_PROBLEMS_LOGGED:
            log.warning(
                "%d more files were skipped. `laterank doctor` lists them.", len(new) - _MAX_PROBLEMS_LOGGED
            )
        self._logged = set(problems)

    def _finish_once(self) -> None:
        if not self._tailer.finished:
            raise LaterankError("stopped before the end of the files. Run this again: it resumes.")
        if not self._tailer.found_nccl:
            raise BadInput(self._tailer.no_data_message())
        self._log_problems()
        lines = counted(self._lines, "new line")
        print(f"Shipped {lines} to {self._options.kafka}, in {size(self._sent_bytes)}.")
