"""Columnar building blocks for the stages: tables as dicts of numpy arrays, sorting and grouping."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

Array = np.ndarray
Columns = dict[str, Array]

# Up to this many rows, the plain way is done before the faster one has been set up.
_FEW_ROWS = 128
_FEW_VALUES = 4


def key_of(*parts: object) -> int:
    """A stable 63-bit identity, equal in every process and release."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode()) >> 1


def no_ints() -> Array:
    return np.zeros(0, np.int64)


def length(columns: Columns) -> int:
    return len(next(iter(columns.values()))) if columns else 0


def take(columns: Columns, rows: Array | slice) -> Columns:
    if isinstance(rows, np.ndarray) and rows.dtype == bool:
        if np.count_nonzero(rows) == len(rows):
            return dict(columns)
        rows = rows.nonzero()[0]
    if isinstance(rows, np.ndarray) and len(rows) > _FEW_ROWS:
        return {name: column.take(rows, 0) for name, column in columns.items()}
    return {name: column[rows] for name, column in columns.items()}


def concat(parts: Sequence[Columns]) -> Columns:
    if len(parts) <= 1:
        return dict(parts[0]) if parts else {}
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def to_arrow(columns: Columns) -> pa.Table:
    return pa.table(columns)


def from_arrow(table: pa.Table) -> Columns:
    return {name: column.to_numpy() for name, column in zip(table.schema.names, table.columns, strict=True)}


def values_of(column: pa.ChunkedArray) -> list[Any]:
    if not pa.types.is_dictionary(column.type):
        return list(column.to_pylist())
    # Many times quicker than `to_pylist`. Equal strings share one object, which matters with many series.
    encoded = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    names = encoded.dictionary.to_pylist()
    return [None if code is None else names[code] for code in encoded.indices.to_pylist()]


def values_at(column: pa.ChunkedArray, rows: Array) -> list[Any]:
    if len(rows) <= _FEW_VALUES:
        return [column[row].as_py() for row in rows.tolist()]
    return values_of(column.take(rows))


def distinct(keys: Array) -> tuple[Array, Array]:
    """The distinct keys in order of appearance, and each row's place among them."""
    if len(keys) <= _FEW_ROWS:
        places: dict[int, int] = {}
        codes = [places.setdefault(key, len(places)) for key in keys.tolist()]
        return np.array(list(places), keys.dtype), np.array(codes, np.int64)
    if np.count_nonzero(first := changes(keys)) < len(keys) // 4:
        runs = Runs(first)
        found, places_of_runs = distinct(keys[runs.starts])
        return found, runs.spread(places_of_runs)
    encoded = pa.array(keys).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.int64)


def order_by(*keys: Array) -> Array:
    """The stable order of rows by integer keys, the first key being the most significant."""
    count = len(keys[0])
    if count <= _FEW_ROWS:
        return np.lexsort(keys[::-1])
    lows = [int(key.min()) for key in keys]
    widths = [(int(key.max()) - low).bit_length() for key, low in zip(keys, lows, strict=True)]
    if sum(widths) > 63:
        return np.lexsort(keys[::-1])
    packed = np.zeros(count, np.int64)
    for key, low, width in zip(keys, lows, widths, strict=True):
        if width:
            packed <<= width
            packed |= key.astype(np.int64, copy=False) - low
    row_bits = count.bit_length()
    if sum(widths) + row_bits > 63:
        return np.argsort(packed, kind="stable")
    # Sorting values with the row number in their low bits is several times faster than argsort.
    packed <<= row_bits
    packed |= np.arange(count)
    # The stable sort merges runs, and rows often come in long ones: one for each file.
    has_long_runs = np.count_nonzero(packed[1:] < packed[:-1]) < count // 4
    packed.sort(kind="stable" if has_long_runs else "quicksort")
    packed &= (1 << row_bits) - 1
    return packed


def changes(*keys: Array) -> Array:
    """True for each row that starts a run of equal keys."""
    first = np.empty(len(keys[0]), bool)
    first[:1] = True
    later = np.not_equal(keys[0][1:], keys[0][:-1], out=first[1:])
    for key in keys[1:]:
        later |= key[1:] != key[:-1]
    return first


class Runs:
    """Runs of neighbouring rows, given the row that starts each."""

    def __init__(self, first: Array) -> None:
        self.starts = first.nonzero()[0]
        ends = np.empty_like(self.starts)
        ends[:-1], ends[-1:] = self.starts[1:], len(first)
        self.lasts, self.sizes = ends - 1, ends - self.starts

    def spread(self, values: Array) -> Array:
        """Gives each row its run's value."""
        return values.repeat(self.sizes)

    def numbers(self) -> Array:
        return self.spread(np.arange(len(self.starts)))

    def sum(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts, dtype=np.int64 if values.dtype == bool else None)

    def min(self, values: Array) -> Array:
        return np.minimum.reduceat(values, self.starts)

    def max(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self.starts)

    def previous(self, values: Array, before: Array) -> Array:
        """Each row's predecessor within its run, and `before` for the first."""
        shifted = np.empty_like(values)
        shifted[1:] = values[:-1]
        shifted[self.starts] = before
        return shifted


def grouped(columns: Columns, *names: str) -> tuple[Columns, Runs]:
    """Sorts by the named columns, and finds the runs in which they are equal."""
    ordered = take(columns, order_by(*(columns[name] for name in names)))
    return ordered, Runs(changes(*(ordered[name] for name in names)))


class Index(msgspec.Struct):
    """Numbers 64-bit keys from 0, in the order in which they were added."""

    keys: Array = msgspec.field(default_factory=no_ints)
    order: Array = msgspec.field(default_factory=no_ints)

    def find(self, keys: Array) -> Array:
        """Each key's number, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        places = np.minimum(np.searchsorted(self.keys, keys, sorter=self.order), len(self.keys) - 1)
        numbers = self.order[places]
        return np.where(self.keys[numbers] == keys, numbers, -1)

    def add(self, keys: Array) -> None:
        self.keys = np.concatenate([self.keys, keys])
        self.order = np.argsort(self.keys, kind="stable")


def nan_as_zero(values: Array) -> Array:
    """Several times quicker on short arrays than numpy's `nan_to_num`."""
    return np.where(np.isnan(values), 0, values)


def clip(values: Array, low: Array | float, high: Array | float) -> Array:
    """Several times quicker on short arrays than numpy's `clip`."""
    clipped: Array = np.minimum(np.maximum(values, low), high)
    return clipped


def dense_ranks(keys: Array) -> Array:
    """Each row's place among the distinct keys in rising order."""
    order, ranks = keys.argsort(), np.empty(len(keys), np.int64)
    ranks[order] = changes(keys[order]).cumsum() - 1
    return ranks


def extend(columns: Columns, count: int, fills: dict[str, float]) -> None:
    """Lengthens per-item state to `count` items, each new one starting at its column's fill value."""
    for name, fill in fills.items():
        old = columns.get(name)
        added = np.array(fill).repeat(count if old is None else count - len(old))
        columns[name] = added if len(added) == count else np.concatenate([old, added])


class _Part(msgspec.Struct):
    first_us: int
    last_us: int
    rows: Columns


class Backlog(msgspec.Struct):
    """Rows that wait for their window to close, in order of arrival."""

    time: str
    parts: list[_Part] = []

    def add(self, rows: Columns) -> None:
        if length(rows):
            self.parts.append(_Part(int(rows[self.time].min()), int(rows[self.time].max()), rows))

    def __len__(self) -> int:
        return sum(length(part.rows) for part in self.parts)

    def first_us(self) -> int | None:
        return min((part.first_us for part in self.parts), default=None)

    def last_us(self) -> int | None:
        return max((part.last_us for part in self.parts), default=None)

    def pop_before(self, cut_us: int) -> Columns:
        return self._pop(
            lambda part: part.first_us < cut_us and (part.last_us < cut_us or part.rows[self.time] < cut_us)
        )

    def pop_where(self, chosen: Callable[[Columns], Array]) -> Columns:
        return self._pop(lambda part: chosen(part.rows))

    def _pop(self, chosen: Callable[[_Part], Array | bool]) -> Columns:
        parts, self.parts, popped = self.parts, [], []
        for part in parts:
            mask = chosen(part)
            if mask is False or not (mask is True or mask.any()):
                self.parts.append(part)
            elif mask is True or mask.all():
                popped.append(part.rows)
            else:
                popped.append(take(part.rows, mask))
                self.add(take(part.rows, ~mask))
        return concat(popped)
