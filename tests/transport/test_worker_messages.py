import random

import pyarrow as pa
import pytest
import xxhash
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from laterank.model.batches import Batch, JobProgress, Progress
from laterank.model.errors import BadMessage, NewerFormat
from laterank.stream.worker.inbox import Inbox
from laterank.transport import worker_messages
from laterank.transport.assembler import Assembler
from laterank.transport.kafka import MAX_MESSAGE_BYTES
from laterank.transport.record import Record
from laterank.transport.worker_messages import Stamp, read_fragment, split_payload

SMALL = 100


def payload(offset, sender=0, variant=0):
    content = b"%d/%d:" % (sender, offset) + random.Random(variant).randbytes(offset % 4 * 60)
    return split_payload(Stamp("decode", sender, offset), content, SMALL)


def assemble(values, assembler=None):
    assembler = assembler or Assembler()
    found = [assembler.add(read_fragment(value), at, bytes) for at, value in enumerate(values)]
    return [content.partition(b":")[0].decode() for content in found if content is not None]


def test_a_batch_survives_the_trip():
    names = pa.array(["a", None, "b"]).dictionary_encode()
    tables = {'records/a "job"\n': pa.table({"name": names, "n": [1, 2, 3]}), "empty": pa.table({"n": []})}
    batch = Batch(3, Progress(17, {"j": JobProgress(2**62, 5, new_ranks={"c": (1, 8)})}), tables)
    assert worker_messages.decode_batch(3, worker_messages.encode_batch(batch)) == batch


def test_a_large_payload_is_cut_under_kafkas_limit():
    content = random.Random(0).randbytes(3_000_000)
    values = split_payload(Stamp("judge", 1, 9), content)
    assert len(values) == 4 and max(map(len, values)) <= MAX_MESSAGE_BYTES
    assembler = Assembler()
    found = [assembler.add(read_fragment(value), at, bytes) for at, value in enumerate(values)]
    assert found == [None, None, None, content]


@given(st.randoms())
def test_replays_zombies_and_kills_deliver_each_payload_once_and_in_order(chance):
    # Each owner starts at or before what was confirmed, may die in mid-payload, and encodes in its own way.
    log, owners, confirmed = [], [], 0
    for variant in range(4):
        start = chance.randint(0, confirmed)
        values = [value for offset in range(start, 12) for value in payload(offset, variant=variant % 3)]
        owners.append(values if variant == 3 else values[: chance.randint(0, len(values))])
        for _ in range(chance.randint(0, 25)):
            if living := [owner for owner in owners if owner]:
                log.append(chance.choice(living).pop(0))
        confirmed = len(assemble(log))
    log += [value for owner in owners for value in owner]
    assembler = Assembler()
    assert assemble(log, assembler) == [f"0/{offset}" for offset in range(12)]
    assert assembler.unfinished_from() is None


def test_senders_are_counted_apart():
    assert assemble([*payload(8, sender=0), *payload(4, sender=1)]) == ["0/8", "1/4"]


def test_a_reader_resumes_before_an_unfinished_payload_and_ignores_the_tail_of_a_finished_one():
    first, second = payload(3, sender=0), payload(3, sender=1)
    log = [first[0], second[0], *first[1:]]
    assembler = Assembler()
    assert assemble(log, assembler) == ["0/3"]
    assert assembler.unfinished_from() == 1
    resumed = Assembler()
    assert assemble(log[1:] + second[1:], resumed) == ["1/3"]
    assert resumed.unfinished_from() is None


def test_a_damaged_payload_is_refused_and_does_not_hide_the_true_one():
    (value,) = payload(4)
    assembler = Assembler()
    with pytest.raises(BadMessage, match="checksum"):
        assemble([value[:-1] + b"!"], assembler)
    assert assemble([value], assembler) == ["0/4"]


@pytest.mark.parametrize(
    "packed", [b"", b"text", zstandard.FRAME_HEADER, bytes(40), b"\x02\x01" + b"\xff" * 40]
)
def test_a_payload_with_a_true_checksum_that_cannot_be_decompressed_is_bad(packed):
    with pytest.raises(BadMessage, match="decompressed"):
        worker_messages.join_payload([packed], xxhash.xxh3_64_intdigest(packed))


@pytest.mark.parametrize("value", [b"", b"P", b"POISON", b"Test message", b"P\x00lr\x01short", b"{}" * 40])
def test_stray_bytes_are_bad_and_never_a_newer_format(value):
    assert not worker_messages.is_tick(value)
    with pytest.raises(BadMessage):
        read_fragment(value)


@pytest.mark.parametrize("value", [worker_messages.TICK, payload(0)[0]])
def test_a_newer_version_is_refused(value):
    newer = value[:4] + b"\x04" + value[5:]
    with pytest.raises(NewerFormat, match="version 4"):
        worker_messages.is_tick(newer) or read_fragment(newer)


def test_rows_and_batches_are_not_taken_for_each_other():
    with pytest.raises(BadMessage):
        worker_messages.decode_batch(0, worker_messages.encode_rows({}))
    with pytest.raises(BadMessage):
        worker_messages.decode_rows(worker_messages.encode_batch(Batch(0, Progress(0))))
    with pytest.raises(BadMessage):
        worker_messages.decode_rows(b"\x92\x81\xa1t\xc4\x03abc\xc0")


def test_the_inbox_is_bounded_in_bytes():
    inbox, large = Inbox(limit_bytes=2_000_000), Record("t", 0, 0, 0, bytes(900_000))
    assert [inbox.offer(large) for _ in range(4)] == [True, True, True, False]
    assert inbox.take(0) is large
    assert inbox.offer(large)


def test_an_order_does_not_wait_behind_records():
    inbox = Inbox()
    inbox.interrupt(print)
    inbox.offer(Record("t", 0, 0, 0, b""))
    inbox.interrupt(repr)
    assert [inbox.take(0) for _ in range(3)] == [print, repr, None]
