import random
import threading
from dataclasses import dataclass

import pytest

from laterank.model.errors import LaterankError, NewerFormat
from laterank.runtime.service import Monitor, ServiceOptions
from laterank.stream.worker.state import Checkpoints, latest_snapshot, live_fragments
from laterank.transport.clients import Outbox, Reader
from laterank.transport.kafka_options import KafkaOptions
from laterank.transport.record import Record
from laterank.transport.topics import ensure_topics
from laterank.transport.worker_messages import Stamp, split_payload


@dataclass(eq=False)
class Blob:
    """Stands in for a task whose state is large, and follows from its offset."""

    name: str = "match"
    partition: int = 0
    resume_offset: int = 0

    def snapshot(self):
        return split_payload(Stamp(self.name, 0, self.resume_offset), self.content())

    def content(self):
        return random.Random(self.resume_offset).randbytes(2_000_000)

    def restore(self, offset, content):
        self.resume_offset = offset
        assert content == self.content()


class Owner:
    def __init__(self, options):
        self.options, self.topics = options, ensure_topics(options)
        self.outbox = Outbox(options, self.topics, Monitor("stream", ServiceOptions()), threading.Event())
        self.checkpoints, self.task = Checkpoints(self.topics.state, self.outbox), Blob()
        self.checkpoints.restore(self.task, self.live())

    def live(self):
        self.outbox.confirm()
        with Reader(self.options) as reader:
            return live_fragments(reader.read(self.topics.state, 0, 0))

    def save(self, offset):
        self.task.resume_offset = offset
        self.checkpoints.save([self.task])
        self.outbox.confirm()

    def kept_offsets(self):
        return {fragment.stamp.offset for fragment in self.live().values()}


@pytest.fixture
def options(kafka, topic_prefix):
    return KafkaOptions(kafka=kafka, topic_prefix=topic_prefix, partitions=1)


def test_a_snapshot_over_the_message_limit_is_restored_and_replaces_the_last(options):
    first = Owner(options)
    first.save(10)
    first.save(20)
    assert first.kept_offsets() == {20}
    assert Owner(options).task.resume_offset == 20


def test_half_a_snapshot_counts_for_nothing_and_is_cleared_away(options):
    killed = Owner(options)
    killed.save(10)
    killed.outbox.send(killed.topics.state, 0, Blob(resume_offset=20).snapshot()[0], key=b"unfinished")
    killed.outbox.confirm()
    successor = Owner(options)
    assert successor.task.resume_offset == 10
    successor.save(15)
    assert successor.kept_offsets() == {15, 20}
    successor.save(30)
    assert successor.kept_offsets() == {30}


def test_a_worker_that_has_lost_its_partition_cannot_turn_the_state_back(options):
    zombie = Owner(options)
    zombie.save(10)
    Owner(options).save(30)
    zombie.save(20)
    third = Owner(options)
    assert third.task.resume_offset == 30
    third.save(40)
    assert third.kept_offsets() == {40}


def test_no_state_is_saved_past_an_output_that_kafka_refused(options):
    owner = Owner(options)
    owner.save(10)
    owner.outbox.send(owner.topics.results, 99, b"for a partition that does not exist")
    with pytest.raises(LaterankError, match="Kafka refuses a message"):
        owner.save(20)
    assert Owner(options).task.resume_offset == 10


def test_each_stage_finds_its_own_state():
    values = [*split_payload(Stamp("decode", 0, 9), b"d"), *split_payload(Stamp("judge", 0, 4), b"j")]
    fragments = live_fragments(
        Record("state", 0, at, 0, value, b"%d" % at) for at, value in enumerate(values)
    )
    found = [latest_snapshot(fragments, stage) for stage in ("decode", "match", "judge")]
    assert found == [(9, b"d"), None, (4, b"j")]


def test_state_from_a_newer_release_is_refused():
    with pytest.raises(NewerFormat, match="offset 3 of state partition 0 is from a newer release"):
        live_fragments([Record("state", 0, 3, 0, b"P\x00lr\x04anything", b"key")])
