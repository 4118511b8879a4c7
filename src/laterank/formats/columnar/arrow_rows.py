"""Turns decoded values into Arrow columns and tables."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from laterank.formats.columnar.buffers import Array
from laterank.formats.limits import ABSENT
from laterank.model.hang_facts import FACTS_TABLE, Fact, When
from laterank.model.tables import NAME, SCHEMAS, Rows

_MAX_REJECTED_CHARS = 1000
_DTYPES = {pa.int32().id: np.int32, pa.float64().id: np.float64}
_FACTS_SCHEMA = pa.schema({"job": NAME, "fact": pa.binary()})


@lru_cache(1024)
def _sole_name(name: str) -> pa.Array:
    return pa.array([name], pa.string())


class Names:
    """Texts, many of which are equal, from which Arrow columns are picked."""

    def __init__(self, values: Sequence[str | None]) -> None:
        distinct = dict.fromkeys(values)
        self._has_nulls = None in distinct
        known = [value for value in distinct if value is not None]
        self._dictionary, self._codes = None, None
        if known:
            self._dictionary = pa.array(known, pa.string()) if len(known) > 1 else _sole_name(known[0])
        if known and len(distinct) > 1:
            codes = {None: -1} | {value: code for code, value in enumerate(known)}
            self._codes = np.fromiter(map(codes.__getitem__, values), np.int32, len(values))

    def take(self, index: Array) -> pa.Array:
        """The column `values[index]`, with each distinct value once in its dictionary."""
        if self._dictionary is None:
            return pa.nulls(len(index), NAME)
        codes = np.zeros(len(index), np.int32) if self._codes is None else self._codes.take(index)
        buffers = _buffers(np.maximum(codes, 0), codes < 0) if self._has_nulls else _buffers(codes, None)
        return pa.DictionaryArray.from_buffers(NAME, len(index), buffers, self._dictionary)


def names(values: Sequence[str | None], index: Array) -> pa.Array:
    return Names(values).take(index)


def numbers(values: Array, kind: pa.DataType) -> pa.Array:
    """A column of numbers or times, in which NaN becomes NULL. A whole number drops its fraction."""
    dtype = _DTYPES.get(kind.id, np.int64)
    missing = np.isnan(values) if values.dtype.kind == "f" else None
    if missing is not None and dtype is not np.float64:
        values = np.where(missing, 0, values)
    return pa.Array.from_buffers(kind, len(values), _buffers(values.astype(dtype, copy=False), missing))


def _buffers(values: Array, missing: Array | None) -> list[pa.Buffer | None]:
    valid = None
    if missing is not None and np.count_nonzero(missing):
        valid = pa.py_buffer(~np.packbits(missing, bitorder="little"))
    return [valid, pa.py_buffer(np.ascontiguousarray(values))]


def table(schema: pa.Schema, columns: dict[str, Any]) -> pa.Table:
    """Columns are Arrow arrays, or numpy arrays; in a nullable one, ABSENT stands for NULL.

    One that is left out holds only NULLs.
    """
    arrays, count = [], len(next(iter(columns.values())))
    for field in schema:
        column = columns.get(field.name)
        if column is None:
            column = pa.nulls(count, field.type)
        elif isinstance(column, np.ndarray):
            missing = column == ABSENT if field.nullable else None
            if column.itemsize != field.type.byte_width:
                column = column.astype(np.int32)
            column = pa.Array.from_buffers(field.type, count, _buffers(column, missing))
        arrays.append(column)
    return pa.Table.from_arrays(arrays, schema=schema)


def table_of_rows(schema: pa.Schema, rows: list[dict[str, Any]]) -> pa.Table:
    """As `Table.from_pylist`, which costs twice as much for a few rows."""
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(schema)))


def when_of(origin: dict[str, Any]) -> When:
    file = xxhash.xxh3_64_intdigest(origin["path"].encode(errors="replace"))
    return When(origin["read_at"], origin.get("ts"), True, file, origin["offset"], origin["modified_at"])


class RareRows:
    """Events, topology, rejects and facts on hangs, which are few enough to be built one by one."""

    def __init__(self) -> None:
        self._rows: dict[str, list[dict[str, Any]]] = {"events": [], "topology": [], "rejects": []}
        self._facts: list[dict[str, Any]] = []

    def event(self, origin: dict[str, Any], kind: str, message: str, detail: dict[str, Any]) -> None:
        known = {key: value for key, value in detail.items() if value is not None}
        self._rows["events"].append(origin | {"kind": kind, "message": message, "detail": json.dumps(known)})

    def fact(self, origin: dict[str, Any], fact: Fact) -> None:
        self._facts.append({"job": origin["job"], "fact": msgspec.msgpack.encode(fact)})

    def edge(self, origin: dict[str, Any], kind: str, channel: int, rank: int, peer: int) -> None:
        self._rows["topology"].append(origin | {"kind": kind, "channel": channel, "rank": rank, "peer": peer})

    def reject(self, origin: dict[str, Any], reason: str, line: bytes | None) -> None:
        text = None if line is None else line[:_MAX_REJECTED_CHARS].decode(errors="replace")
        self._rows["rejects"].append(origin | {"reason": reason, "text": text})

    def tables(self) -> Rows:
        found = {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in self._rows.items() if rows}
        return found | (
            {FACTS_TABLE: pa.Table.from_pylist(self._facts, _FACTS_SCHEMA)} if self._facts else {}
        )
