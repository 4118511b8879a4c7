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
    same_member = ~changes(p2p["counter"], p2p["window"])
    follows = same_member & (np.diff(p2p["seq"], prepend=0) == 1)
    together = follows & (np.abs(np.diff(p2p["ts"], prepend=0)) <= SAME_PASS_US) & changes(lane)
    together &= np.abs(np.diff(exec_us, prepend=0)) * 50 <= exec_us
    # Groups of equal length may follow one another. Each has the first one's lane once.
    chains = Runs(~together)
    together &= lane != chains.spread(lane[chains.starts])
    inside_us = np.where(together, 0, exec_us)
    orphans = same_member & ~follows
    if orphans.any():
        # Whether these led their group was lost with the record before. They count as their like do.
        like = np.cumsum(~same_member) * 2 + p2p["receives"]
        known_us = np.bincount(like, exec_us * follows)
        leading = np.where(
            known_us > 0, np.bincount(like, inside_us * follows) / np.maximum(known_us, 1), 0.75
        )
        inside_us[orphans] = (exec_us * leading[like])[orphans]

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
