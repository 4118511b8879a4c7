"""A frame as a Kafka message.

`F`, a version byte, then one zstd frame that holds the header's length (four bytes, little-endian),
the header as JSON, and the text. GPU nodes import this module, so it stays free of numpy and pyarrow.
"""

import threading
from bisect import bisect_right

import msgspec
import zstandard
from msgspec.structs import replace
from pydantic import BaseModel, ValidationError

from laterank.model.errors import BadInput, BadMessage, NewerFormat
from laterank.model.frames import Chunk, Draft, Frame, FrameHeader
from laterank.transport.kafka import MAX_MESSAGE_BYTES

VERSION = 1
# Higher bytes occur in text, and a stray "FAIL" on the topic must not look like a newer format.
_LAST_VERSION = 8
# Bounds what one message may cost its reader, however well it compresses.
MAX_PLAIN_BYTES = 16 << 20
# Neighbouring lines are alike, so a small table compresses as well as level 1, in 75% of the time.
_PACKING = zstandard.ZstdCompressionParameters.from_level(1, hash_log=11, min_match=7, window_log=17)
_LINE_FEED = ord("\n")
_PREFIX = b"F" + bytes([VERSION])


class _Contexts(threading.local):
    """Reused, because creating a zstd context costs as much as compressing a small frame."""

    def __init__(self) -> None:
        self.packer = zstandard.ZstdCompressor(compression_params=_PACKING)
        self.unpacker = zstandard.ZstdDecompressor()


_CONTEXTS = _Contexts()


def _read_report(model: type[BaseModel], fields: object) -> BaseModel:
    """A header's reports on RAS and GPUs are pydantic models."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


_HEADER_READER = msgspec.json.Decoder(FrameHeader, dec_hook=_read_report)
_HEADER_WRITER = msgspec.json.Encoder(enc_hook=lambda report: report.model_dump(exclude_defaults=True))


def encode_frame(frame: Frame) -> list[bytes]:
    return encode_draft(Draft(frame.header, [frame.text]))


def encode_draft(draft: Draft) -> list[bytes]:
    """One or more messages, each a whole frame. Watermarks go in the last, after the text that they cover."""
    header = _HEADER_WRITER.encode(draft.header)
    size_bytes = 4 + len(header) + sum(map(len, draft.texts))
    if size_bytes <= MAX_PLAIN_BYTES:
        packer = _CONTEXTS.packer.compressobj(size=size_bytes)
        parts = map(packer.compress, [len(header).to_bytes(4, "little") + header, *draft.texts])
        message = b"".join([_PREFIX, *parts, packer.flush()])
        if len(message) < MAX_MESSAGE_BYTES:
            return [message]
    return [message for half in _halves(draft.joined()) for message in encode_frame(half)]


def decode_frame(value: bytes) -> Frame:
    if len(value) < 2 or value[:1] != b"F" or not 1 <= value[1] <= _LAST_VERSION:
        raise BadMessage("the message is not a laterank frame")
    if value[1] > VERSION:
        raise NewerFormat(
            f"an agent sent frame format {value[1]}, and this release reads up to {VERSION}. "
            "Upgrade the workers before the agents."
        )
    packed = memoryview(value)[2:]
    try:
        if not 0 <= zstandard.frame_content_size(packed) <= MAX_PLAIN_BYTES:
            raise BadMessage(f"the frame does not state a size of at most {MAX_PLAIN_BYTES} bytes")
        plain = _CONTEXTS.unpacker.decompress(packed, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise BadMessage(f"the frame cannot be decompressed: {error}") from None
    text_start = 4 + int.from_bytes(plain[:4], "little")
    try:
        header = _HEADER_READER.decode(plain[4:text_start])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessage(f"the frame's header is wrong: {error}") from None
    frame = Frame(header, plain[text_start:])
    _check_chunks(frame)
    return frame


def _check_chunks(frame: Frame) -> None:
    """The decode stage relies on this, and does not check again."""
    text, end = frame.text, 0
    if (size_bytes := sum([chunk.size_bytes for chunk in frame.header.chunks])) != len(text):
        raise BadMessage(f"the frame's chunks cover {size_bytes} bytes, and its text has {len(text)}")
    for chunk in frame.header.chunks:
        end += chunk.size_bytes
        if chunk.size_bytes and (text[end - 1] != _LINE_FEED or not _are_runs_in_order(chunk)):
            raise BadMessage(f"the frame's chunk of {chunk.path!r} is not whole lines at known offsets")
    if not frame.text.isascii():
        try:
            frame.text.decode()
        except UnicodeDecodeError:
            raise BadMessage("the frame's text is not UTF-8") from None


def _are_runs_in_order(chunk: Chunk) -> bool:
    if len(chunk.runs) == 1:
        return chunk.runs[0][0] == 0
    positions = [run[0] for run in chunk.runs]
    return positions[:1] == [0] and positions == sorted(set(positions)) and positions[-1] < chunk.size_bytes


def _halves(frame: Frame) -> tuple[Frame, Frame]:
    header, text = frame.header, frame.text
    first = FrameHeader(agent=header.agent, read_at_us=header.read_at_us)
    second = replace(header)
    chunks = header.chunks
    if len(chunks) == 1 and (cut := text.rfind(b"\n", 0, len(text) // 2) + 1 or text.find(b"\n", 0, -1) + 1):
        chunks = _cut_chunk(chunks[0], text, cut)
    if chunks and (len(chunks) > 1 or header.refusals or header.watermarks):
        middle = (len(chunks) + 1) // 2
        first.chunks, second.chunks = chunks[:middle], chunks[middle:]
    elif len(header.refusals) > 1:
        middle = len(header.refusals) // 2
        first.refusals, second.refusals = header.refusals[:middle], header.refusals[middle:]
    elif len(header.watermarks) > 1:
        middle = len(header.watermarks) // 2
        first.refusals, second.refusals = header.refusals, []
        first.watermarks, second.watermarks = header.watermarks[:middle], header.watermarks[middle:]
    else:
        raise BadInput("one line with its labels does not fit a Kafka message. Use fewer or shorter labels.")
    cut = sum(chunk.size_bytes for chunk in first.chunks)
    return Frame(first, text[:cut]), Frame(second, text[cut:])


def _cut_chunk(chunk: Chunk, text: bytes, cut: int) -> list[Chunk]:
    index = bisect_right(chunk.runs, cut, key=lambda run: run[0])
    position, offset, line = chunk.runs[index - 1]
    resumed = (0, offset + cut - position, line + text.count(b"\n", position, cut))
    before = [run for run in chunk.runs[:index] if run[0] < cut]
    after = [resumed, *((position - cut, offset, line) for position, offset, line in chunk.runs[index:])]
    return [
        replace(chunk, runs=before, size_bytes=cut),
        replace(chunk, runs=after, size_bytes=len(text) - cut),
    ]
