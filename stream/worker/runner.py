"""Runs a worker's tasks, in a thread of their own so that the event loop keeps fetching."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from confluent_kafka import OFFSET_BEGINNING
from prometheus_client import Counter, Gauge

from laterank.model.errors import BadInput, BadMessage, NewerFormat
from laterank.runtime.service import Monitor, retrying
from laterank.stream.worker.inbox import Inbox
from laterank.stream.worker.state import Checkpoints, live_fragments
from laterank.stream.worker.tasks import Task, input_topics, new_task
from laterank.stream.worker.worker_options import StreamOptions
from laterank.transport.clients import Outbox, Reader, refusal, report_loss
from laterank.transport.record import Record
from laterank.transport.topics import Topics
from laterank.transport.worker_messages import STAGES, TICK

log = logging.getLogger(__name__)

Partition = tuple[str, int]

TICK_S = 0.4
# Checkpoints of a large state are spaced out, so that they take at most this share of the time.
_CHECKPOINT_SHARE = 0.05


class Runner:
    """`offer`, `revoke` and `assign` are for the event loop; the rest runs in the thread that calls `run`."""

    def __init__(
        self, options: StreamOptions, topics: Topics, monitor: Monitor, stop: threading.Event
    ) -> None:
        # Tells the consumer group how far the saved state reaches.
        self.acknowledge: Callable[[Mapping[Partition, int]], None] = lambda offsets: None
        self._options, self._topics, self._monitor, self._stop = options, topics, monitor, stop
        self._inbox = Inbox()
        self._outbox = Outbox(options, topics, monitor, stop)
        self._checkpoints = Checkpoints(topics.state, self._outbox)
        self._tasks: dict[Partition, Task] = {}
        self._generation = -1
        self._checkpoint_at_s = self._tick_at_s = 0.0
        # Each partition's end offset at the last fetch, and for those that lag, the append time reached.
        self._end_offsets: dict[Partition, int] = {}
        self._behind_ms: dict[Partition, int] = {}
        monitor.lag_s.set_function(self._lag_s)

        labels: dict[str, Any] = {"labelnames": ["stage"], "registry": monitor.registry}
        self._owned = Gauge("laterank_stage_partitions", "Partitions that this worker owns.", **labels)
        rows = Counter("laterank_stage_rows", "Records or rows that a stage has taken here.", **labels)
        busy = Counter("laterank_stage_busy_seconds", "Time that a stage has worked here.", **labels)
        self._counters = {stage: (rows.labels(stage), busy.labels(stage)) for stage in STAGES}

    def offer(self, record: Record, end_offset: int) -> bool:
        self._end_offsets[record.topic, record.partition] = end_offset
        self._behind_ms.setdefault((record.topic, record.partition), record.append_ms)
        return self._inbox.offer(record)

    def revoke(self) -> Future[None]:
        """Done when the state has been saved for the next owners."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def save() -> None:
            self._checkpoint()
            done.set_result(None)

        self._inbox.interrupt(save)
        return done

    def assign(self, partitions: set[Partition], generation: int) -> None:
        self._inbox.interrupt(partial(self._assign, partitions, generation))

    def run(self) -> None:
        try:
            while not self._stop.is_set():
                item = self._inbox.take(max(0.0, self._tick_at_s - time.monotonic()))
                if isinstance(item, Record):
                    self._receive(item)
                elif item is not None:
                    item()
                self._tick_and_checkpoint()
        except NewerFormat:
            self._checkpoint()
            raise
        self._checkpoint()
        self._outbox.confirm()

    def _tick_and_checkpoint(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._tick_at_s:
            self._tick_at_s = now_s + TICK_S
            self._monitor.beat()
            self._outbox.poll()
            for topic, partition in self._tasks:
                if topic == self._topics.raw:
                    self._outbox.send(topic, partition, TICK)
        if now_s >= self._checkpoint_at_s:
            self._checkpoint()

    def _lag_s(self) -> float:
        behind_ms = [ms for partition, ms in self._behind_ms.copy().items() if partition in self._tasks]
        return max(0.0, time.time() - min(behind_ms) / 1000) if behind_ms else 0.0

    def _checkpoint(self) -> None:
        started_cpu_s = time.thread_time()
        self._checkpoints.save(list(self._tasks.values()))
        pause_s = (time.thread_time() - started_cpu_s) / _CHECKPOINT_SHARE
        self._checkpoint_at_s = time.monotonic() + max(self._options.checkpoint_s, pause_s)
        self.acknowledge({partition: task.resume_offset for partition, task in self._tasks.items()})

    def _assign(self, partitions: set[Partition], generation: int) -> None:
        # After a missed generation, another worker may have taken a partition further.
        kept = partitions if generation == self._generation + 1 else set()
        self._generation = generation
        self._tasks = {partition: task for partition, task in self._tasks.items() if partition in kept}
        self._behind_ms.clear()
        retrying(partial(self._load, partitions), self._stop, self._monitor)
        if self._stop.is_set():
            return
        owned = {
            stage: sorted(task.partition for task in self._tasks.values() if task.name == stage)
            for stage in STAGES
        }
        for stage, numbers in owned.items():
            self._owned.labels(stage).set(len(numbers))
        log.info("working on %s", ", ".join(f"{stage} {numbers}" for stage, numbers in owned.items()))
        self._monitor.ready = True

    def _load(self, partitions: set[Partition]) -> None:
        new = partitions - set(self._tasks)
        with Reader(self._options) as reader:
            for number in sorted({number for _, number in new}):
                fragments = live_fragments(reader.read(self._topics.state, number, OFFSET_BEGINNING))
                for stage, topic in input_topics(self._topics).items():
                    if (topic, number) not in new:
                        continue
                    task = new_task(stage, number, self._topics, self._options)
                    self._checkpoints.restore(task, fragments)
                    if task.resume_offset and task.resume_offset > reader.bounds(topic, number)[1]:
                        raise BadInput(
                            f"the saved state is ahead of {topic} partition {number}, so that topic was "
                            "deleted or has lost messages. Start afresh with another --topic-prefix."
                        )
                    self._tasks[topic, number] = task

    def _receive(self, record: Record) -> None:
        partition = record.topic, record.partition
        if (task := self._tasks.get(partition)) is None:
            return
        self._behind_ms[partition] = record.append_ms
        if record.offset > task.next_offset:
            retrying(partial(self._fill_gap, task, record.offset), self._stop, self._monitor)
            if self._stop.is_set():
                return
        # Faust rewinds to the acknowledged offset, which may be behind the state.
        if record.offset >= task.next_offset:
            self._take(task, record)
        if record.offset + 1 >= self._end_offsets[partition]:
            self._behind_ms.pop(partition, None)

    def _fill_gap(self, task: Task, until: int) -> None:
        """Reads the messages that Faust dropped in a rebalance, or that the group's offset skipped."""
        with Reader(self._options) as reader:
            earliest, _ = reader.bounds(task.topic, task.partition)
            if earliest > task.next_offset:
                report_loss(task.topic, task.partition, task.next_offset, min(earliest, until), self._monitor)
                task.next_offset = min(earliest, until)
            for record in reader.read(task.topic, task.partition, task.next_offset):
                if record.offset >= until or self._stop.is_set():
                    break
                self._take(task, record)
                self._tick_and_checkpoint()

    def _take(self, task: Task, record: Record) -> None:
        started_s, taken_rows, was_quiet = time.monotonic(), task.taken_rows, task.is_quiet
        try:
            output = task.take(record)
        except BadMessage as error:
            self._outbox.dead_letter(record, error)
            return
        except NewerFormat as error:
            raise refusal(record, error) from None
        if task.name == "decode":
            self._monitor.bytes.inc(len(record.value))
        if task.is_quiet and not was_quiet:
            self._outbox.confirm()
        rows, busy_s = self._counters[task.name]
        if output is not None:
            for topic, partition, value in task.outgoing(record, output):
                self._outbox.send(topic, partition, value)
            if "rejects" in output.rows:
                self._monitor.rejects.inc(output.rows["rejects"].num_rows)
            rows.inc(task.taken_rows - taken_rows)
            if task.name == "decode":
                self._monitor.records.inc(task.taken_rows - taken_rows)
        busy_s.inc(time.monotonic() - started_s)
