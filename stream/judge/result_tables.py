"""Turns the judge's rows into Arrow. Small attempts share a table, which costs as much as judging one."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from laterank.formats.columnar.arrow_rows import Names, numbers
from laterank.model.tables import SCHEMAS
from laterank.stream.columns import Array, Columns, concat
from laterank.stream.job_facts import Series

_OF_PLACE = ("host", "pid", "node", "cluster", "labels")
_OF_SERIES = ("slot", "gpu", "comm", "comm_name", "rank", "nranks", "nnodes", "op")
_NAMES = (*_OF_PLACE, *_OF_SERIES)
_values_of = attrgetter(*(f"place.{name}" for name in _OF_PLACE), *_OF_SERIES)
_NUMERIC = ("pid", "slot", "rank", "nranks", "nnodes")
# An attempt with more series has tables of its own, whose identity columns it makes only once.
_FEW_SERIES = 128
_FIELDS = {name: [(field.name, field.type) for field in schema] for name, schema in SCHEMAS.items()}


class Identities(dict[str, Array | Names]):
    """The columns that say which series a row is about. Each is made when it is first asked for."""

    def __init__(self, of_each: list[tuple[Any, ...]]) -> None:
        self.of_each = of_each

    @classmethod
    def of(cls, every: Sequence[Series]) -> "Identities":
        return cls(list(map(_values_of, every)))

    def __missing__(self, name: str) -> Array | Names:
        at = _NAMES.index(name.removeprefix("transfer_"))
        values = [each[at] for each in self.of_each]
        if name == "transfer_op":
            # A Send and its Recv are one transfer, whichever of the two names the row.
            values = ["Send" if op == "Recv" else op for op in values]
        return self.setdefault(name, np.array(values, np.int32) if name in _NUMERIC else Names(values))


class Piece(NamedTuple):
    """Some of one attempt's rows for a table."""

    job: str
    attempt: str
    identities: Identities
    # `series` picks each row's identity.
    rows: Columns


def table_of_pieces(name: str, pieces: Sequence[Piece], window_us: int) -> pa.Table:
    groups: list[list[Piece]] = []
    for are_small, run in groupby(pieces, lambda piece: len(piece.identities.of_each) <= _FEW_SERIES):
        alike = list(run)
        groups += [alike] if are_small else [[piece] for piece in alike]
    return pa.concat_tables(_table(name, group, window_us) for group in groups)


def _table(name: str, pieces: list[Piece], window_us: int) -> pa.Table:
    """NaN becomes NULL."""
    rows, identities = concat([piece.rows for piece in pieces]), pieces[0].identities
    piece_of = np.arange(len(pieces)).repeat([len(piece.rows["series"]) for piece in pieces])
    series = rows["series"]
    if len(pieces) > 1:
        each = [piece.identities.of_each for piece in pieces]
        identities = Identities(list(chain.from_iterable(each)))
        series = series + np.cumsum([0, *map(len, each)])[piece_of]
    columns = _COLUMNS[name](rows)
    if "window" in rows:
        columns |= {"window_start": rows["window"], "window_end": rows["window"] + window_us}
    arrays = []
    for column, kind in _FIELDS[name]:
        if column in ("job", "attempt"):
            arrays.append(Names([getattr(piece, column) for piece in pieces]).take(piece_of))
        elif column in columns:
            arrays.append(numbers(columns[column], kind))
        else:
            picked = identities["transfer_op" if (name, column) == ("transfers", "op") else column].take(
                series
            )
            arrays.append(pa.array(picked) if isinstance(picked, np.ndarray) else picked)
    return pa.Table.from_arrays(arrays, schema=SCHEMAS[name])


def _rank_windows(rows: Columns) -> Columns:
    matched = np.where(rows["matched"] > 0, 1, np.nan)
    return {name: rows[name] for name in ("ops", "bytes", "exec_us", "last_seq")} | {
        "exec_us_p50": rows["p50_us"],
        "exec_us_p99": rows["p99_us"],
        # The view derives it. Stored, it would take a third of all the windows' disk space.
        "busbw_gbs": np.full(len(matched), np.nan),
        "wait_us": rows["wait_us"] * matched,
        "late_us": rows["late_us"] * matched,
        "coverage": rows["ops"] / np.maximum(rows["expected"], rows["ops"]),
        "version": rows["ops"] + rows["matched"] + rows["complete"],
    }


def _transfers(rows: Columns) -> Columns:
    return {name: rows[name] for name in ("size_class", "total_bytes", "bytes", "exec_us")} | {
        "ops": rows["count"],
        "busbw_gbs": rows["bytes"] * rows["bus_factor"] / rows["exec_us"] / 1e3,
        "rank": np.where(rows["sender"] < 0, np.nan, rows["sender"]),
        "peer": np.where(rows["receiver"] < 0, np.nan, rows["receiver"]),
        "version": rows["count"] * rows["ends"],
    }


_COLUMNS: dict[str, Callable[[Columns], Columns]] = {
    "scores": dict,
    "members": dict,
    "rank_windows": _rank_windows,
    "transfers": _transfers,
}
