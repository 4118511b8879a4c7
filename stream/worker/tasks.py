"""A stage on one partition, as a pure function of that partition's log.

Which calls a stage gets depends only on the messages and their append times, never on when they are read.
That is why a replay sends exactly what the first pass sent.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from laterank.model.batches import Batch, Frames, Output
from laterank.model.errors import BadInput, BadMessage
from laterank.model.frames import Frame
from laterank.model.tables import RECORD_TABLES
from laterank.stream.decode_and_window import DecodeAndWindow
from laterank.stream.judge.stage import JudgeStage
from laterank.stream.match.stage import MatchStage
from laterank.stream.stage_options import StageOptions
from laterank.stream.stage_protocol import Stage
from laterank.stream.worker.clock_relay import QUIET_AFTER_MS, RELAY_PARTITION, ClockRelay
from laterank.transport import worker_messages
from laterank.transport.assembler import Assembler
from laterank.transport.frame_codec import decode_frame
from laterank.transport.record import Record
from laterank.transport.topics import Topics
from laterank.transport.worker_messages import STAGES, Clocks, StageName, Stamp

# These decide how frames are grouped into calls. A replay must group them the same way, so a task keeps the
# size that it began with, and changing the span changes the format.
_CALL_TEXT_BYTES = 16 << 20
_CALL_SPAN_MS = 500


class _Saved(msgspec.Struct):
    stage: bytes
    clock_ms: int
    assembler: Assembler
    last_news_ms: int = 0
    relay: ClockRelay = msgspec.field(default_factory=ClockRelay)
    # The default is the size that a release used if it saved none.
    call_text_bytes: int = 8 << 20


def input_topics(topics: Topics) -> dict[StageName, str]:
    return {"decode": topics.raw, "match": topics.match, "judge": topics.judge}


class Task(ABC):
    stage: Stage[Any]

    def __init__(self, name: StageName, partition: int, topics: Topics) -> None:
        self.name, self.partition, self.topic = name, partition, input_topics(topics)[name]
        self._topics = topics
        # The offset of the next message to take, and of the first that the stage's state does not cover.
        self.next_offset = self.resume_offset = 0
        # Lines of text or rows of batches that were given to the stage.
        self.taken_rows = 0
        self._clock_ms = self._last_news_ms = 0
        self._assembler, self._relay = Assembler(), ClockRelay()
        self._call_text_bytes = _CALL_TEXT_BYTES
        # The clocks to send for the last message, and the match partitions that they are for.
        self._clocks: tuple[Clocks, Iterable[int]] | None = None

    @property
    def is_quiet(self) -> bool:
        """Whether it sends clocks in place of batches. These go by another way, and so can overtake a batch.

        Before sending the first clock, confirm all that was sent.
        """
        return self._clock_ms - self._last_news_ms > QUIET_AFTER_MS

    @abstractmethod
    def take(self, record: Record) -> Output | None:
        """Skips a message that raises BadMessage. Stays before one that raises NewerFormat."""

    def outgoing(self, record: Record, output: Output) -> Iterator[tuple[str, int, bytes]]:
        """The topic, partition and value of each message to send for what `record` caused."""
        stamp = Stamp(self.name, self.partition, record.offset)
        onward = self._topics.match if self.name == "decode" else self._topics.judge
        for partition, batch in output.forward.items():
            for value in worker_messages.split_payload(stamp, worker_messages.encode_batch(batch)):
                yield onward, partition, value
        if self._clocks:
            clocks, partitions = self._clocks
            values = worker_messages.split_payload(stamp, worker_messages.encode_clocks(clocks))
            yield from (
                (self._topics.match, partition, value) for partition in partitions for value in values
            )
        if rows := worker_messages.slim(output.rows):
            # Shifted by stage, so that one busy job's rows do not all go to one sink.
            partition = (self.partition + STAGES.index(self.name)) % self._topics.partitions
            for value in worker_messages.split_payload(stamp, worker_messages.encode_rows(rows)):
                yield self._topics.results, partition, value

    def snapshot(self) -> list[bytes]:
        """The state up to `resume_offset`, as fragments."""
        saved = _Saved(
            self.stage.snapshot(),
            self._clock_ms,
            self._assembler,
            self._last_news_ms,
            self._relay,
            self._call_text_bytes,
        )
        stamp = Stamp(self.name, self.partition, self.resume_offset)
        return worker_messages.split_payload(
            stamp, msgspec.msgpack.encode(saved), compress=worker_messages.compress_state
        )

    def restore(self, offset: int, content: bytes) -> None:
        try:
            saved = msgspec.msgpack.decode(content, type=_Saved)
            self.stage.restore(saved.stage)
        except msgspec.DecodeError as error:
            raise BadInput(
                f"the {self.name} state of partition {self.partition} in {self._topics.state} cannot be "
                f"read: {error}. Run the release that saved it, or start afresh with another --topic-prefix."
            ) from None
        self._clock_ms, self._assembler = saved.clock_ms, saved.assembler
        self._last_news_ms, self._relay = saved.last_news_ms, saved.relay
        self._call_text_bytes = saved.call_text_bytes
        self.next_offset = self.resume_offset = offset


class _FrameTask(Task):
    stage: Stage[Frames]

    def __init__(self, partition: int, topics: Topics, options: StageOptions) -> None:
        super().__init__("decode", partition, topics)
        self.stage = DecodeAndWindow(partition, topics.partitions, options)
        self._gathered: list[tuple[int, Frame]] = []
        self._gathered_bytes = 0

    def take(self, record: Record) -> Output | None:
        try:
            frame = None if worker_messages.is_tick(record.value) else decode_frame(record.value)
        except BadMessage:
            self.next_offset = record.offset + 1
            raise
        self.next_offset = record.offset + 1
        # A new leader's clock may be behind the last one's.
        now_ms = max(record.append_ms, self._gathered[-1][0] if self._gathered else self._clock_ms)
        if frame is not None:
            self._gathered.append((now_ms, frame))
            self._gathered_bytes += len(frame.text)
            has_room = self._gathered_bytes < self._call_text_bytes
            if has_room and now_ms - self._gathered[0][0] < _CALL_SPAN_MS:
                return None
        output = self.stage.process(Frames(self._gathered, now_ms))
        self.taken_rows += decoded_records(output)
        self._gathered, self._gathered_bytes = [], 0
        self._clock_ms, self.resume_offset = now_ms, self.next_offset
        if any(batch.tables or batch.progress.jobs for batch in output.forward.values()):
            self._last_news_ms = now_ms
        self._clocks = ({self.partition: now_ms}, [RELAY_PARTITION]) if self.is_quiet else None
        return Output(output.rows) if self.is_quiet else output


class _BatchTask(Task):
    stage: Stage[Batch]

    def __init__(self, name: StageName, partition: int, topics: Topics, options: StageOptions) -> None:
        super().__init__(name, partition, topics)
        self.stage = (MatchStage if name == "match" else JudgeStage)(partition, topics.partitions, options)

    def take(self, record: Record) -> Output | None:
        try:
            fragment = worker_messages.read_fragment(record.value)
            stage, sender, _ = fragment.stamp
            is_relay = (self.name, stage, sender) == ("match", "match", RELAY_PARTITION)
            if not is_relay and (
                stage != STAGES[STAGES.index(self.name) - 1] or sender >= self._topics.partitions
            ):
                raise BadMessage(f"it comes from {stage} partition {sender}, which does not feed this topic")
            batch = self._assembler.add(fragment, record.offset, partial(self._read, sender, is_relay))
        except BadMessage:
            self.next_offset = self.resume_offset = record.offset + 1
            raise
        self.next_offset = self.resume_offset = record.offset + 1
        if batch is None:
            return None
        if isinstance(batch, Batch):
            self.taken_rows += sum(table.num_rows for table in batch.tables.values())
            output = self.stage.process(batch)
        else:
            assert isinstance(self.stage, MatchStage)
            output = self.stage.pass_time(batch)
            if not is_relay:
                self._relay.waiting |= batch
        due = self._relay.take_due(record.append_ms)
        self._clocks = (due, range(RELAY_PARTITION + 1, self._topics.partitions)) if due else None
        return output

    def _read(self, sender: int, is_relay: bool, content: bytes) -> Batch | Clocks:
        if clocks := worker_messages.decode_clocks(content):
            if self.name != "match" or not all(0 <= each < self._topics.partitions for each in clocks):
                raise BadMessage("it holds the clock of a partition that does not feed this topic")
            return clocks
        if is_relay:
            raise BadMessage("it holds a batch from the match stage, which does not feed this topic")
        return worker_messages.decode_batch(sender, content)


def decoded_records(output: Output) -> int:
    return sum(output.rows[name].num_rows for name in RECORD_TABLES if name in output.rows)


def new_task(name: StageName, partition: int, topics: Topics, options: StageOptions) -> Task:
    if name == "decode":
        return _FrameTask(partition, topics, options)
    return _BatchTask(name, partition, topics, options)
