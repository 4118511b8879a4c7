"""Sums up closed windows of one job's records, for each series and for each size of transfer."""

import numpy as np

from laterank.formats.limits import LONGEST_PAUSE_US
from laterank.model.defaults import PAYLOAD_BYTES
from laterank.stream.columns import Array, Columns, Runs, changes, order_by, take
from laterank.stream.window.launches import CPU_TIMING_ERROR_US
from laterank.stream.window.nccl_time import SAME_PASS_US, overlap_us, p2p_inside_us, without_self_lanes
from laterank.stream.window.series import SeriesTable
from laterank.stream.window.transfer_times import fastest_transfers

# A larger jump in sequence numbers is a restarted counter or a damaged record, not that many losses.
_LARGEST_GAP = 1_000_000
# The size filter leaves short gaps. One that is longer than this is a ring that overflowed between dumps.
_OVERWRITTEN_GAP = 32


def with_all_columns(rows: Columns) -> Columns:
    """Fills in the columns of a window's rows that an earlier release did not save or send."""
    zeros = np.zeros_like(rows["window"])
    return (
        dict.fromkeys(("joined", "replays", "overwritten"), zeros)
        | dict.fromkeys(("exchange", "uneven"), zeros > 0)
        | rows
    )


def summarise(records: Columns, series_table: SeriesTable, window_us: int) -> tuple[Columns, Columns]:
    """Returns the rows by series and window, and the fastest transfers. Advances the series table's state.

    The records are in order of series and time, and have their `window`.
    """
    series, window, exec_us = records["series"], records["window"], records["exec_us"]
    cells = Runs(changes(series, window))
    runs = Runs(changes(series))
    before_seq = runs.previous(records["seq"], series_table.state["last_seq"][series[runs.starts]])
    replayed = records["seq"] == before_seq
    expected, inside_us, exchange = _expected_and_inside(records, series_table, before_seq)
    interval_totals = _running_totals(records, series_table, cells, expected, inside_us, window_us)

    sorted_us = exec_us[order_by(cells.numbers(), exec_us)]
    numbers, size = series[cells.starts], records["bytes"]
    rows = {
        "series": series_table.index.keys[numbers],
        "window": window[cells.starts],
        "ops": cells.sizes,
        "expected": cells.sum(expected),
        "bytes": cells.sum(size),
        "joined": cells.sum(records["joined"]),
        "exec_us": cells.sum(exec_us),
        "inside_us": cells.sum(inside_us),
        "p50_us": sorted_us[cells.starts + (cells.sizes - 1) // 2],
        "p99_us": sorted_us[cells.starts + (cells.sizes * 99 - 1) // 100],
        "first_us": records["ts"][cells.starts],
        "last_us": records["ts"][cells.lasts],
        "last_seq": records["seq"][cells.lasts],
        "replays": cells.sum(replayed),
        "overwritten": cells.sum((expected - 1) * (expected > _OVERWRITTEN_GAP)),
        "exchange": cells.max(exchange),
        "uneven": cells.max((size >= PAYLOAD_BYTES) & (size < cells.spread(cells.max(size)))),
    }

    # The `lap_` columns cover the interval from a series' last record in its previous window to its last in
    # this one. The prefix is part of the message format.
    state, by_series = series_table.state, Runs(changes(numbers))
    known, first_rows = numbers[by_series.starts], cells.starts[by_series.starts]
    new = state["lap_end_us"][known] < 0
    # A new series' first interval begins when its first dump ends.
    end_us = interval_totals["end_us"]
    first_rows = first_rows + cells.sum(end_us == cells.spread(end_us[cells.starts]))[by_series.starts] - 1
    for name, kept_as, totals in (
        ("lap_ops", "last_seq", records["seq"]),
        ("lap_us", "lap_end_us", interval_totals["end_us"]),
        ("lap_inside_us", "lap_inside_us", interval_totals["inside_us"]),
        ("lap_guessed_us", "lap_guessed_us", interval_totals["guessed_us"]),
    ):
        ends = totals[cells.lasts]
        rows[name] = ends - by_series.previous(ends, np.where(new, totals[first_rows], state[kept_as][known]))
        state[kept_as][known] = ends[by_series.lasts]
    # Graph replays advance a job, though they do not advance the sequence number.
    rows["lap_ops"] += rows["replays"]
    return rows, fastest_transfers(records, series_table, cells)


def _expected_and_inside(
    records: Columns, series_table: SeriesTable, before_seq: Array
) -> tuple[Array, Array, Array]:
    """For each record: itself plus the records lost just before it, its time inside NCCL, and whether its
    communicator is known to carry an all-to-all."""
    series, seq = records["series"], records["seq"]
    expected, exchange = _since(seq, before_seq), np.zeros(len(seq), bool)
    # The time field is that of the longest channel, which leaves out the wait for one that started late.
    late_channel = records["span_us"] > records["exec_us"] + CPU_TIMING_ERROR_US
    inside_us = np.where(late_channel, records["span_us"], records["exec_us"]) * ~records["joined"]
    rows = np.flatnonzero(series_table.facts["p2p"][series])
    if len(rows):
        counter = series_table.state["counter"][series[rows]]
        order = order_by(counter, records["window"][rows], seq[rows])
        rows = rows[order]
        p2p = take({name: records[name] for name in ("window", "seq", "ts", "exec_us", "peer")}, rows)
        p2p |= {name: series_table.facts[name][series[rows]] for name in ("receives", "rank", "nranks")}
        p2p["counter"] = counter[order]
        p2p["seq"], exchange[rows] = without_self_lanes(p2p, series_table.state)
        expected[rows] = _p2p_expected(p2p, series_table)
        inside_us[rows] = p2p_inside_us(p2p, series_table.state)
    return expected, inside_us, exchange


def _since(seq: Array, before: Array) -> Array:
    step = seq - before
    return np.where((before < 0) | (step < 1) | (step > _LARGEST_GAP), 1, step)


def _p2p_expected(p2p: Columns, series_table: SeriesTable) -> Array:
    """The slower records of a group may end in a later window, filling gaps already counted as lost."""
    members = Runs(changes(p2p["counter"], p2p["window"]))
    counter, last_seq = p2p["counter"][members.starts], p2p["seq"][members.lasts]
    counters, group_size = Runs(changes(counter)), 2 * series_table.facts["nranks"][counter]
    owners, furthest = counter[counters.starts], last_seq
    while True:
        before = counters.previous(furthest, series_table.state["counter_seq"][owners])
        carried = np.where((last_seq < before) & (before < last_seq + group_size), before, last_seq)
        if np.array_equal(carried, furthest):
            break
        furthest = carried
    series_table.state["counter_seq"][owners] = furthest[counters.lasts]
    ahead_by = members.spread(before) - p2p["seq"]
    straggling = (ahead_by > 0) & (ahead_by < members.spread(group_size))
    reached = np.where(straggling, members.spread(before), p2p["seq"])
    return np.where(straggling, 0, _since(p2p["seq"], members.previous(reached, before)))


def _running_totals(
    records: Columns,
    series_table: SeriesTable,
    cells: Runs,
    expected: Array,
    inside_us: Array,
    window_us: int,
) -> Columns:
    """For each record, at the end of its dump pass: the time, and its GPU's total time inside NCCL.

    `guessed_us` is what lost records would have added, had they been like their neighbours.
    """
    device = series_table.state["device"][records["series"]]
    order = order_by(device, records["ts"])
    timeline = take({"ts": records["ts"], "window": records["window"], "inside_us": inside_us}, order)
    device = device[order]
    devices = Runs(changes(device))
    new_window = changes(device, timeline["window"])
    passes = Runs(new_window | np.append(True, np.diff(timeline["ts"]) > SAME_PASS_US))
    net_us = np.empty_like(inside_us)
    net_us[order] = timeline["inside_us"] - overlap_us(timeline, Runs(new_window), passes, window_us)
    net_us *= net_us <= LONGEST_PAUSE_US  # It lasted through a suspension.
    guessed_us = (expected - 1) * cells.spread(cells.sum(net_us) // cells.sizes)

    known, pass_end = device[devices.starts], np.empty_like(order)
    pass_end[order] = passes.spread(passes.lasts)
    # A suspension is left out of the GPU's time.
    last_us = series_table.device_state["last_us"]
    saved_us = np.where(last_us[known] > 0, last_us[known], timeline["ts"][devices.starts])
    gap_us = timeline["ts"] - devices.previous(timeline["ts"], saved_us)
    last_us[known] = timeline["ts"][devices.lasts]
    gap_us *= gap_us > LONGEST_PAUSE_US
    totals = {}
    for name, amounts in (
        ("inside_us", net_us[order]),
        ("guessed_us", guessed_us[order]),
        ("paused_us", gap_us),
    ):
        running = np.cumsum(amounts)
        running += devices.spread(
            series_table.device_state[name][known] - (running - amounts)[devices.starts]
        )
        series_table.device_state[name][known] = running[devices.lasts]
        totals[name] = running[pass_end]
    totals["end_us"] = timeline["ts"][pass_end] - totals["paused_us"]
    closed_us = series_table.device_state["closed_us"]
    closed_us[known] = np.maximum(closed_us[known], timeline["window"][devices.lasts] + window_us)
    return totals
