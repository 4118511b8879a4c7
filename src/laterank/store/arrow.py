"""Arrow tables on their way into the store, and out of it."""

import io
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import IO, Any

import pyarrow as pa

from laterank.model.tables import NAME

_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Casts the rows to the schema. An optional column may be absent, as it is in an older worker's rows."""
    present = set(rows.schema.names)
    columns = {}
    for field in schema:
        column = rows[field.name] if field.name in present else None
        if not field.nullable and (column is None or column.null_count):
            # The engine would store a zero in its place.
            raise ValueError(f"the column {field.name} is required, but is missing or has NULLs")
        if column is None or column.null_count == rows.num_rows:
            continue
        if field.name == "labels" and column.null_count:
            # It is not Nullable in the store, because the views show it as a map.
            column = column.cast(pa.string()).fill_null("{}")
        if column.type != field.type:
            plain = field.type == NAME and not pa.types.is_dictionary(column.type)
            column = column.cast(pa.string()).dictionary_encode() if plain else column.cast(field.type)
        if pa.types.is_list(field.type) and column.null_count:
            column = column.fill_null(pa.scalar([], field.type))  # ClickHouse has no Nullable arrays.
        columns[field.name] = column
    return pa.table(columns)


def write_stream(rows: pa.Table, file: IO[bytes], batch_rows: int) -> None:
    """Each batch has dictionaries of its own."""
    with pa.ipc.new_stream(file, rows.schema) as writer:
        for start in range(0, rows.num_rows, batch_rows):
            writer.write_table(rows.slice(start, batch_rows).combine_chunks())


def to_stream(rows: pa.Table) -> bytes:
    """One batch, because changing dictionaries are untested on a server."""
    file = io.BytesIO()
    write_stream(rows, file, max(rows.num_rows, 1))
    return file.getvalue()


def _values(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_timestamp(column.type):
        # pyarrow's own conversions import pandas or its compute module, which take longer than most queries.
        ns = _UNIT_NS[column.type.unit]
        counts = (count for chunk in column.chunks for count in chunk.view(pa.int64()).to_pylist())
        return [
            None if count is None else _EPOCH + timedelta(microseconds=count * ns // 1000) for count in counts
        ]
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    return values


def to_dicts(table: pa.Table) -> list[dict[str, Any]]:
    names = table.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(_values, table.columns), strict=True)]


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def read_batches(chunks: Iterator[bytes]) -> Iterator[pa.RecordBatch]:
    """Reads an Arrow stream from chunks that may be split at any byte."""
    yield from pa.ipc.open_stream(io.BufferedReader(_ChunkReader(chunks)))
    # A failure may be reported after the stream's end mark.
    for _ in chunks:
        pass


def join_streams(streams: Iterator[bytes]) -> Iterator[bytes]:
    """Makes one stream of several with the same schema, or an empty one of none."""
    first = True
    for stream in filter(None, streams):
        schema_size = 8 + int.from_bytes(stream[4:8], "little")
        yield stream[0 if first else schema_size :].removesuffix(_END_OF_STREAM)
        first = False
    yield to_stream(pa.table({})) if first else _END_OF_STREAM
