"""How much of a GPU's wall time each record accounts for, when operations ran side by side."""

import numpy as np

from laterank.stream.columns import Array, Columns, Runs, changes, clip, order_by, take

# Records written closer together than this belong to one pass of the dump thread.
SAME_PASS_US = 200
# Other traffic with lost records leaves room for self lanes this long about once in 3,000 times.
_PROVING_ROUNDS = 4


def without_self_lanes(p2p: Columns, state: Columns) -> tuple[Array, Array]:
    """The sequence numbers without those that are never written, and whether that pattern is certain.

    An all-to-all begins with a Send and a Recv to the rank itself. They take the first two of its 2n numbers,
    and the plugin writes neither. The rows are in order of `counter`, `window` and `seq`.
    """
    size, members = 2 * p2p["nranks"], Runs(changes(p2p["counter"], p2p["window"]))
    rounds, place = np.divmod(p2p["seq"] - 1, size)
    counter = p2p["counter"][members.starts]
    counters = Runs(changes(counter))

    def so_far(amounts: Array) -> Array:
        totals = np.cumsum(amounts)
        within: Array = totals - counters.spread((totals - amounts)[counters.starts])
        return within

    saved = state["self_lanes"][counter]
    refuted = (saved < 0) | (so_far(members.max(place < 2)) > 0)
    fitting = np.where(refuted, -1, saved + so_far(members.sizes))
    state["self_lanes"][counter[counters.starts]] = fitting[counters.lasts]
    fitting = members.spread(fitting)
    return p2p["seq"] - 2 * (rounds + 1) * (fitting > 0), fitting >= _PROVING_ROUNDS * size


def p2p_inside_us(p2p: Columns, state: Columns) -> Array:
    """Each record's time inside NCCL, counting Sends and Recvs that were launched as one group only once.

    A lane is one peer in one direction. The rows are in order of `counter`, `window` and `seq`. Updates the
    `state` of their counters.
    """
    exec_us, lane = p2p["exec_us"], p2p["peer"] * 2 + p2p["receives"]
    same_member = ~changes(p2p["counter"], p2p["window"])
    follows = same_member & (np.diff(p2p["seq"], prepend=0) == 1)
    together = follows & (np.abs(np.diff(p2p["ts"], prepend=0)) <= SAME_PASS_US) & changes(lane)
    together &= np.abs(np.diff(exec_us, prepend=0)) * 50 <= exec_us
    # Groups of equal duration may follow one another. A repeat of the first lane starts a new group.
    chains = Runs(~together)
    together &= lane != chains.spread(lane[chains.starts])
    inside_us = np.where(together, 0, exec_us)
    orphans = same_member & ~follows
    if orphans.any():
        # The previous record is missing, so it is unknown whether these led their group. Use the mean for
        # this direction.
        like = np.cumsum(~same_member) * 2 + p2p["receives"]
        known_us = np.bincount(like, exec_us * follows)
        leading = np.where(
            known_us > 0, np.bincount(like, inside_us * follows) / np.maximum(known_us, 1), 0.75
        )
        inside_us[orphans] = (exec_us * leading[like])[orphans]

    exchange = _is_exchange(p2p, state)
    if exchange.any():
        inside_us[exchange] = _exchange_inside_us(take(p2p | {"lane": lane}, exchange), state)
    return inside_us


def _is_exchange(p2p: Columns, state: Columns) -> Array:
    """Whether each record belongs to an all-to-all.

    This is remembered, because a later window may hold the records of one late peer only.
    """
    members, peer = Runs(changes(p2p["counter"], p2p["window"])), p2p["peer"]
    # A stage has two neighbours, so a third peer lies between the lowest and the highest.
    many = members.max(
        (peer > members.spread(members.min(peer))) & (peer < members.spread(members.max(peer)))
    )
    counter = p2p["counter"][members.starts]
    counters, seen = Runs(changes(counter)), np.cumsum(many)
    exchange = (seen > counters.spread((seen - many)[counters.starts])) | (state["exchanges"][counter] > 0)
    state["exchanges"][counter[counters.starts]] = exchange[counters.lasts]
    return members.spread(exchange)


def _exchange_inside_us(p2p: Columns, state: Columns) -> Array:
    """In an all-to-all every lane runs at once, so the one that takes longest stands for them all."""
    exec_us, members = p2p["exec_us"], Runs(changes(p2p["counter"], p2p["window"]))
    size = 2 * (p2p["nranks"] - 1 + members.spread(members.max(p2p["peer"] == p2p["rank"])))
    groups = Runs(changes(members.numbers(), (p2p["seq"] - 1) // size))
    whole = groups.spread(groups.sizes) == size
    counted = np.zeros(len(exec_us), bool)
    rows = np.arange(len(exec_us))
    counted[groups.max(rows * (exec_us == groups.spread(groups.max(exec_us))))] = True
    counted &= whole
    if not whole.all():
        # Of groups that lack records, the lane that takes longest in the window stands for the others.
        member = members.numbers()[~whole]
        order = order_by(member, p2p["lane"][~whole])
        rest, member = rows[~whole][order], member[order]
        lanes = Runs(changes(member, p2p["lane"][rest]))
        longest, member = np.zeros(len(lanes.starts), bool), member[lanes.starts]
        longest[order_by(member, lanes.sum(exec_us[rest]))[Runs(changes(member)).lasts]] = True
        counted[rest] = lanes.spread(longest)
    inside_us = np.zeros_like(exec_us)
    inside_us[counted] = _less_earlier_lanes(take(p2p, counted), state)
    return inside_us


def _less_earlier_lanes(counted: Columns, state: Columns) -> Array:
    """If a lane overlaps the one counted in the previous window, count only its extra duration."""
    exec_us, counters = counted["exec_us"], Runs(changes(counted["counter"]))
    owners = counted["counter"][counters.starts]
    before_at_us = counters.previous(counted["ts"], state["counted_at_us"][owners])
    before_us = counters.previous(exec_us, state["counted_us"][owners])
    state["counted_at_us"][owners] = counted["ts"][counters.lasts]
    state["counted_us"][owners] = exec_us[counters.lasts]
    beside = changes(counted["counter"], counted["window"])
    beside &= counted["ts"] - exec_us < before_at_us - before_us // 2
    inside_us: Array = exec_us - np.minimum(exec_us, before_us) * beside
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
    # Give each window its own range on one time axis, so that one running minimum serves them all.
    end_us = records["ts"] - records["window"] + windows.numbers() * (2 * window_us)
    start_us = end_us - np.minimum(inside_us, window_us)
    later_start_us = np.minimum.accumulate(start_us[::-1])[::-1]
    # Only later passes count: within a pass the order says nothing.
    next_pass_us = passes.spread(np.append(later_start_us[passes.starts[1:]], end_us[-1]))
    overlap: Array = clip(end_us - windows.spread(margin_us) - next_pass_us, 0, inside_us)
    return overlap
