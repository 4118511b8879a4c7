"""What workers write to Kafka: ticks, and payloads that hold a batch, clocks, rows or a snapshot.

A message opens with a four-byte tag and a format version. A payload is compressed as a whole and cut into
fragments, each of which carries the payload's stamp: who sent it, and at which offset of its input.
"""

import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

import blosc
import msgspec
import pyarrow as pa
import xxhash
import zstandard

from laterank.model.batches import Batch, Progress, from_streams, to_streams
from laterank.model.errors import BadMessage, NewerFormat
from laterank.model.tables import RECORD_TABLES, Rows
from laterank.transport.kafka import MAX_MESSAGE_BYTES

# Format 1 has no clocks. Formats 1 and 2 compress every payload with zstd.
FORMAT_VERSION = 3
# Tags are long enough that stray text is never taken for a newer format, which would stop the pipeline.
_TICK_TAG, _FRAGMENT_TAG = b"T\x00lr", b"P\x00lr"
TICK = _TICK_TAG + bytes([FORMAT_VERSION])

StageName = Literal["decode", "match", "judge"]
STAGES: tuple[StageName, ...] = ("decode", "match", "judge")
# For some decode partitions, the pipeline time up to which each has nothing to send.
Clocks = dict[int, int]

# Tag, version, stage, partition, input offset, digest of the payload, index, fragments in the payload.
_HEADER = struct.Struct("<4sBBIqQII")

# Its threads would finish sooner, but cost more CPU time.
blosc.set_nthreads(1)


class Stamp(NamedTuple):
    stage: StageName
    partition: int
    offset: int


class Fragment(NamedTuple):
    stamp: Stamp
    digest: int
    number: int
    total: int
    data: bytes


def _has_tag(value: bytes, tag: bytes) -> bool:
    if not value.startswith(tag) or len(value) == len(tag):
        return False
    if (version := value[len(tag)]) > FORMAT_VERSION:
        raise NewerFormat(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")
    return True


def is_tick(value: bytes) -> bool:
    return _has_tag(value, _TICK_TAG)


def _compress_columns(content: bytes) -> bytes:
    """Blosc first groups the bytes of 64-bit numbers by their place, and so beats zstd's speed on columns."""
    packed: bytes = blosc.compress(content, typesize=8, clevel=5, cname="lz4")
    return packed


def compress_state(content: bytes) -> bytes:
    """Much of a snapshot is text, which that grouping does not suit."""
    return zstandard.compress(content, level=-5)


def split_payload(
    stamp: Stamp,
    content: bytes,
    limit_bytes: int = MAX_MESSAGE_BYTES,
    compress: Callable[[bytes], bytes] = _compress_columns,
) -> list[bytes]:
    packed = compress(content)
    head = (_FRAGMENT_TAG, FORMAT_VERSION, STAGES.index(stamp.stage), stamp.partition, stamp.offset)
    digest, size = xxhash.xxh3_64_intdigest(packed), limit_bytes - _HEADER.size
    starts = range(0, len(packed), size)
    return [
        _HEADER.pack(*head, digest, number, len(starts)) + packed[start : start + size]
        for number, start in enumerate(starts)
    ]


def read_fragment(value: bytes) -> Fragment:
    if not _has_tag(value, _FRAGMENT_TAG) or len(value) < _HEADER.size:
        raise BadMessage("it is not a message of a laterank worker")
    _, _, stage, partition, offset, digest, number, total = _HEADER.unpack_from(value)
    if stage >= len(STAGES) or number >= total:
        raise BadMessage("its header is damaged")
    return Fragment(Stamp(STAGES[stage], partition, offset), digest, number, total, value[_HEADER.size :])


def join_payload(pieces: list[bytes], digest: int) -> bytes:
    packed = b"".join(pieces)
    if xxhash.xxh3_64_intdigest(packed) != digest:
        raise BadMessage("its checksum does not match")
    if not packed:  # Blosc would take it for an empty payload.
        raise BadMessage("it cannot be decompressed: it is empty")
    decompress = zstandard.decompress if packed.startswith(zstandard.FRAME_HEADER) else blosc.decompress
    try:
        return decompress(packed)
    except (zstandard.ZstdError, blosc.blosc_extension.error) as error:
        raise BadMessage(f"it cannot be decompressed: {error}") from None


class _Content(msgspec.Struct, array_like=True):
    # Arrow IPC streams, by name.
    tables: dict[str, bytes]
    progress: Progress | None = None


class _ClockContent(msgspec.Struct, array_like=True):
    tables: msgspec.Raw
    progress: msgspec.Raw
    clocks: Clocks = {}


_CONTENT, _CLOCKS = msgspec.msgpack.Decoder(_Content), msgspec.msgpack.Decoder(_ClockContent)


def slim(rows: Rows) -> Rows:
    """Leaves out empty tables, and records' columns that hold only NULLs: a quarter of their bytes."""
    return {
        name: table.select([at for at, column in enumerate(table.columns) if column.null_count < len(column)])
        if name in RECORD_TABLES
        else table
        for name, table in rows.items()
        if table.num_rows
    }


def _encode(tables: Rows, progress: Progress | None) -> bytes:
    streams = {name: memoryview(stream) for name, stream in to_streams(tables).items()}
    return msgspec.msgpack.encode((streams, progress))


def _decode(content: bytes) -> tuple[Rows, Progress | None]:
    try:
        decoded = _CONTENT.decode(content)
        tables = from_streams(decoded.tables)
    except (msgspec.DecodeError, pa.ArrowException, OSError) as error:
        raise BadMessage(f"its content is unreadable: {error}") from None
    return tables, decoded.progress


def encode_rows(rows: Rows) -> bytes:
    return _encode(rows, None)


def decode_rows(content: bytes) -> Rows:
    tables, progress = _decode(content)
    if progress is not None:
        raise BadMessage("it holds a batch for a stage, not rows for the store")
    return tables


def encode_batch(batch: Batch) -> bytes:
    return _encode(batch.tables, batch.progress)


def encode_clocks(clocks: Clocks) -> bytes:
    return msgspec.msgpack.encode(({}, None, clocks))


def decode_clocks(content: bytes) -> Clocks:
    """Empty if the payload holds something else."""
    try:
        return _CLOCKS.decode(content).clocks
    except msgspec.DecodeError as error:
        raise BadMessage(f"its content is unreadable: {error}") from None


def decode_batch(sender: int, content: bytes) -> Batch:
    tables, progress = _decode(content)
    if progress is None:
        raise BadMessage("it holds rows for the store, not a batch for a stage")
    return Batch(sender, progress, tables)
