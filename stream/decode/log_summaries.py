"""Summarises a job's debug-log rows for the judge: which ranks exist, and how far each has got."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laterank.formats.limits import MAX_CALL_GAP_US
from laterank.model.hang_facts import Fact
from laterank.stream.columns import values_of
from laterank.stream.job_facts import LogSummary, Place

_PLACE = ["host", "pid", "node", "cluster", "labels"]
_MEMBER = ["comm", "rank", "nranks", "gpu", "op"]
_FROM_NCCL = pa.array(["version", "address", "transport", "socket_fallback", "gdr_off", "warning", "setting"])
_FACT = msgspec.msgpack.Decoder(Fact)


def _believable_times(calls: pa.Table) -> pa.Array:
    """NULL for a time that is far from both its neighbours, so that one line cannot date its job."""
    ts = calls["ts"].cast(pa.int64()).fill_null(0).to_numpy()
    unknown = ts == 0
    timed = np.flatnonzero(~unknown)
    far = np.abs(np.diff(ts[timed])) > MAX_CALL_GAP_US
    if len(timed) > 2 and far.any():
        # The first and the last line have one neighbour, which counts only if it agrees with its own.
        unknown[timed] = np.append(far[0] & ~far[1], far) & np.append(far, far[-1] & ~far[-2])
    return pa.array(ts, mask=unknown)


def from_calls(calls: pa.Table) -> list[LogSummary]:
    calls = calls.select([*_PLACE, *_MEMBER, "ordinal"]).append_column("ts", _believable_times(calls))
    # The highest ordinal, unlike a count, is the same however often a line is sent.
    totals = (
        calls.unify_dictionaries()
        .group_by([*_PLACE, *_MEMBER], use_threads=False)
        .aggregate([("ordinal", "max"), ("ts", "min"), ("ts", "max")])
    )
    names = [*_PLACE, *_MEMBER, "ordinal_max", "ts_min", "ts_max"]
    rows = zip(*(values_of(totals[name]) for name in names), strict=True)
    return [
        LogSummary(Place(*place), comm, rank, nranks, gpu, op, (ordinal or 0) + 1, first_us, last_us)
        for *place, comm, rank, nranks, gpu, op, ordinal, first_us, last_us in rows
    ]


def from_events(events: pa.Table) -> list[LogSummary]:
    """The processes that have written NCCL's own lines."""
    kinds = events["kind"].cast(pa.string())
    logged = events.select(_PLACE).filter(pc.is_in(kinds, _FROM_NCCL))
    rows = dict.fromkeys(zip(*map(values_of, logged.columns), strict=True))
    places = [Place(*row) for row in rows if row[0] and row[1] is not None]
    return [LogSummary(place) for place in places]


def hang_facts(table: pa.Table) -> list[Fact]:
    return list(map(_FACT.decode, table["fact"].to_pylist()))
