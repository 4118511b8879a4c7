"""How much of a GPU's wall time each record accounts for, when operations ran side by side."""

import numpy as np

from laterank.stream.columns import Array, Columns, Runs, changes, order_by, take

# Records written closer together than this belong to one pass of the dump thread.
SAME_PASS_US = 200
# A pipeline stage has two neighbours. With more peers, a communicator carries an all-to-all.
MOST_NEIGHBOURS = 2


def p2p_inside_us(p2p: Columns) -> Array:
    """Counts Send and Recv records that were launched as one group once.

    The rows are in order of `counter` and `seq`.
    """
    exec_us, lane = p2p["exec_us"], p2p["peer"] * 2 + p2p["receives"]
    together = ~changes(p2p["counter"], p2p["window"])[1:] & (np.diff(p2p["seq"]) <= 3)
    together &= (np.abs(np.diff(p2p["ts"])) <= SAME_PASS_US) & (lane[1:] != lane[:-1])
    together &= np.abs(np.diff(exec_us)) * 50 <= exec_us[1:]
    inside_us = np.where(np.append(False, together), 0, exec_us)

    # In an all-to-all every lane runs at once, so the one that takes longest stands for them all.
    order = order_by(p2p["counter"], p2p["window"], lane)
    by_lane = take({name: p2p[name] for name in ("counter", "window", "peer", "exec_us")}, order)
    lanes = Runs(changes(by_lane["counter"], by_lane["window"], lane[order]))
    heads = take(by_lane, lanes.starts)
    members = Runs(changes(heads["counter"], heads["window"]))
    exchange = members.sum(changes(heads["counter"], heads["window"], heads["peer"])) > MOST_NEIGHBOURS
    if exchange.any():
        longest = np.zeros(len(lanes.starts), bool)
        longest[order_by(members.numbers(), lanes.sum(by_lane["exec_us"]))[members.lasts]] = True
        rows = lanes.spread(members.spread(exchange))
        inside_us[order[rows]] = (by_lane["exec_us"] * lanes.spread(longest))[rows]
    return inside_us


def overlap_us(records: Columns, windows: Runs, passes: Runs, window_us: int) -> Array:
    """The part of each record that a later-ending record of its GPU and window certainly covers.

    The rows are in order of GPU and time. A record is written up to one dump interval after its
    operation ends. The mean time between passes is at least that interval, and so a safe margin.
    """
    inside_us = records["inside_us"]
    margin_us = window_us // np.diff(
        np.searchsorted(passes.starts, np.append(windows.starts, len(inside_us)))
    )
    # Each window gets a stretch of its own on one axis, so that one running minimum serves them all.
    end_us = records["ts"] - records["window"] + windows.numbers() * (2 * window_us)
    start_us = end_us - np.minimum(inside_us, window_us)
    later_start_us = np.minimum.accumulate(start_us[::-1])[::-1]
    # Only later passes count: within a pass the order says nothing.
    next_pass_us = passes.spread(np.append(later_start_us[passes.starts[1:]], end_us[-1]))
    overlap: Array = np.clip(end_us - windows.spread(margin_us) - next_pass_us, 0, inside_us)
    return overlap
