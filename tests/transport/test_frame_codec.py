import random

import pytest
import zstandard
from msgspec.structs import replace

from laterank.model.errors import BadMessage, NewerFormat
from laterank.model.frames import Chunk, Frame, FrameHeader, HealthSample, Heartbeat, Refusal, Watermark
from laterank.transport.frame_codec import MAX_PLAIN_BYTES, decode_frame, encode_frame
from laterank.transport.kafka import MAX_MESSAGE_BYTES
from tests.support.tailing import placed_lines


def frame_of(text, runs=((0, 0, 1),), **fields):
    chunk = Chunk(kind="debug", job="j", path="p", file_id=2**64 - 1, runs=list(runs), size_bytes=len(text))
    return Frame(FrameHeader(agent="a", read_at_us=1, chunks=[chunk], **fields), text)


def test_a_frame_comes_back_as_it_was():
    beat = Heartbeat(node="n", version="1", lag_s=0, files=1, unreadable_files=0, lost_bytes=0)
    frame = frame_of(
        "é\n".encode(),
        watermarks=[Watermark(job="j", event_us=None, alive=[("h", 1)])],
        heartbeat=beat,
        health=[HealthSample(device="d", metric="m", value=0)],
    )
    (message,) = encode_frame(frame)
    assert message[:1] == b"F"
    assert decode_frame(message) == frame


def test_a_large_frame_is_split_with_its_offsets_kept_and_its_watermarks_last():
    generator = random.Random(1)
    text = b"".join(generator.randbytes(50).hex().encode() + b"\n" for _ in range(50_000))
    runs = [(101 * line, 5000 + 303 * line, 7 + 3 * line) for line in range(0, 50_000, 777)]
    frame = frame_of(text, runs, watermarks=[Watermark(job="j", event_us=5)])
    messages = encode_frame(frame)
    parts = [decode_frame(message) for message in messages]
    assert len(parts) > 2
    assert max(map(len, messages)) < MAX_MESSAGE_BYTES
    assert [line[1:] for part in parts for line in placed_lines(part)] == [
        line[1:] for line in placed_lines(frame)
    ]
    assert [bool(part.header.watermarks) for part in parts] == [False] * (len(parts) - 1) + [True]


def test_text_that_compresses_well_is_still_split_to_what_a_reader_accepts():
    text = (b"x" * 1023 + b"\n") * (MAX_PLAIN_BYTES // 1024 + 1)
    assert b"".join(decode_frame(message).text for message in encode_frame(frame_of(text))) == text


def test_many_refusals_are_split_too():
    generator = random.Random(2)
    refusals = [
        Refusal(job="j", path="p", file_id=1, offset=offset, reason=generator.randbytes(500).hex())
        for offset in range(3000)
    ]
    parts = [decode_frame(message) for message in encode_frame(frame_of(b"a\n", refusals=refusals))]
    assert len(parts) > 1
    assert [refusal for part in parts for refusal in part.header.refusals] == refusals


def test_a_later_version_is_refused_loudly():
    with pytest.raises(NewerFormat, match="Upgrade"):
        decode_frame(b"F\x02anything")


@pytest.mark.parametrize(
    "message",
    [
        b"",
        b"F",
        b"FAIL",
        b"F\x01not zstd",
        b"F\x01" + zstandard.compress(b"\x02\0\0\0{}"),
        b"F\x01" + zstandard.compress(bytes(MAX_PLAIN_BYTES + 1)),
        encode_frame(frame_of(b"a\n"))[0][:-1],
        encode_frame(frame_of(b"no line feed"))[0],
        encode_frame(frame_of(b"\xff\n"))[0],
        encode_frame(frame_of(b"a\n", runs=[]))[0],
        encode_frame(Frame(frame_of(b"a\n").header, b"a\nb\n"))[0],
    ],
    ids=range(11),
)
def test_anything_else_is_a_bad_message(message):
    with pytest.raises(BadMessage):
        decode_frame(message)


@pytest.mark.parametrize(
    "damage",
    [
        {"size_bytes": 3},
        {"size_bytes": 10**6},
        {"runs": [(0, 2**70, 1)]},
        {"runs": [(0, -1, 1)]},
        {"runs": [(0, 0, 2**62)]},
        {"runs": [(2, 0, 1)]},
        {"runs": [(0, 0, 1), (0, 5, 2)]},
        {"runs": [(0, 0, 1), (4, 5, 2)]},
    ],
)
def test_a_header_that_does_not_fit_its_text_is_a_bad_message(damage):
    frame = frame_of(b"a\nb\n")
    frame.header.chunks[0] = replace(frame.header.chunks[0], **damage)
    with pytest.raises(BadMessage):
        decode_frame(encode_frame(frame)[0])


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        (b'"refusals":[{"job":"j","path":"p","offset":0,"reason":"r","file_id":%d}]' % 2**64, "64 bits"),
        (b'"marks":[{"job":"j","event_us":%d}]' % 2**63, r"marks\[0\].event_us"),
        (b'"marks":[{"job":"j","event_us":1,"ras":{"asked_at_us":-1}}]', r"asked_at_us.*marks\[0\].ras"),
        (b'"marks":[{"job":"\xff","event_us":1}]', "(?i)utf-8"),
        (b'"later":' + b"[" * 100_000, "recursion"),
    ],
    ids=range(5),
)
def test_a_wrong_header_is_a_bad_message_that_says_where(fields, place):
    header = b'{"agent":"a","read_at_us":1,%s}' % fields
    with pytest.raises(BadMessage, match=place):
        decode_frame(b"F\x01" + zstandard.compress(len(header).to_bytes(4, "little") + header))
