"""Finds how long each transfer takes without the waiting: its shortest time in a window, on any rank."""

import numpy as np

from laterank.stream.columns import Columns, Runs, changes, dense_ranks, grouped, order_by, take
from laterank.stream.window.series import SeriesTable

# If fewer of a window's collectives last as long as the one before, that is chance. Taken for a group, two of
# them would pass for one transfer at twice the true speed.
_GROUPED_SHARE = 0.2


def fastest_transfers(records: Columns, series_table: SeriesTable, cells: Runs) -> Columns:
    """The shortest time for each path and size. A path is a communicator's op, or a sender and receiver."""
    rows = {name: records[name] for name in ("peer", "exec_us", "bytes")} | {"cell": cells.numbers()}
    cell_series = records["series"][cells.starts]
    is_p2p = series_table.facts["p2p"][cell_series]
    # A collective that was timed on the CPU may read far too short, and the shortest of many ranks' would.
    usable = (records["exec_us"] > 0) & ~(records["cpu_timed"] & cells.spread(~is_p2p))
    # The collectives of a group share one duration, so together they are one transfer.
    if (joined := records["joined"]).any():
        joined = joined & cells.spread(cells.sum(joined) >= _GROUPED_SHARE * cells.sizes)
    if joined.any():
        opens_launch = ~joined
        opens_launch[cells.starts] = True
        launches = Runs(opens_launch)
        rows = take(rows, launches.starts) | {"bytes": launches.sum(records["bytes"])}
        usable = (usable & ~joined)[launches.starts]
    rows = take(rows, usable)
    if not len(rows["cell"]):
        return {}
    rows["size_class"] = (np.log2(np.maximum(rows["bytes"], 1)) * 4).astype(np.int64)  # In quarter octaves.
    p2p = is_p2p.take(rows["cell"])
    # Sends vary in size from one to the next, so their classes are wider.
    np.bitwise_and(rows["size_class"], ~3, out=rows["size_class"], where=p2p)
    rows["peer"] = np.where(p2p, rows["peer"], -1)
    rows = take(rows, order_by(*(rows[name] for name in ("cell", "size_class", "peer", "exec_us"))))
    runs = Runs(changes(rows["cell"], rows["size_class"], rows["peer"]))
    cell, peer = rows["cell"][runs.starts], rows["peer"][runs.starts]
    series = cell_series[cell]
    facts = take(series_table.facts, series)
    # Most lanes are timed on the CPU, and now and then read far too short. One end of a lane arrives last
    # at least half of the time, so its lower quartile still holds no waiting.
    shortest = runs.starts + facts["p2p"] * (runs.sizes // 4)
    fastest = {
        "path": np.where(facts["p2p"], facts["comm"], facts["channel"]),
        "sender": np.where(facts["p2p"], np.where(facts["receives"], peer, facts["rank"]), -1),
        "receiver": np.where(facts["p2p"], np.where(facts["receives"], facts["rank"], peer), -1),
        "size_class": rows["size_class"][runs.starts],
        "window": records["window"][cells.starts[cell]],
        "series": series_table.index.keys[series],
        "ends": np.ones(len(series), np.int64),
        "count": runs.sizes,
        "total_bytes": runs.sum(rows["bytes"]),
        "exec_us": rows["exec_us"][shortest],
        "bytes": rows["bytes"][shortest],
    }
    return merge_fastest(fastest)


def merge_fastest(fastest: Columns) -> Columns:
    """Joins the ranks' views of each transfer. Merging in any order or grouping gives the same rows."""
    ranked = fastest | {"path_order": dense_ranks(fastest["path"])}
    rows, runs = grouped(ranked, "window", "path_order", "sender", "receiver", "size_class")
    exec_us = runs.min(rows["exec_us"])
    return (
        take(
            {name: rows[name] for name in ("path", "sender", "receiver", "size_class", "window")}, runs.starts
        )
        | {"series": runs.min(rows["series"]), "ends": runs.sum(rows["ends"])}
        | {"count": runs.max(rows["count"]), "total_bytes": runs.max(rows["total_bytes"])}
        | {"exec_us": exec_us, "bytes": runs.max(rows["bytes"] * (rows["exec_us"] == runs.spread(exec_us)))}
    )
