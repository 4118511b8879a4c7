"""Attribute: who was seen to be waited for, and whose delay was its own.

A victim's delay is spent inside NCCL, and a culprit's is not. So a culprit has more own time than the typical
member of every group that it belongs to. All values are shares of wall time, by GPU.
"""

from dataclasses import dataclass

import numpy as np

from laterank.stream.columns import Array, clip, nan_as_zero
from laterank.stream.judge import constants
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import CARRIED, LANES, LATE, PAID


@dataclass(frozen=True)
class Waiting:
    # How much later than a typical peer the GPU reached matched collectives.
    late: Array
    # The part of that which hid behind its peers' computation: probably, and at most.
    hidden: Array
    most_hidden: Array
    # How long others waited for it, in collectives or at the other end of its Sends and Recvs.
    waited_for: Array


def find_waiting(layout: Layout, shares: Array, once: Array | float = 0) -> Waiting:
    """`once` is 1 divided by the overlapping collectives in a GPU's step, or 0 if that is unknown."""
    late, carried, paid, held_up = (above_peers(layout, shares[row]) for row in (LATE, CARRIED, PAID, LANES))
    carried = np.maximum(carried, 0)
    # No bucket shows more than the lag at the end of the step, which is paid for even if no drop shows it.
    paid = clip(paid, carried * once, carried)
    # The nearer the peers come to never leaving NCCL, the less of the final delay shows as lateness.
    likely_paid = np.minimum(paid / np.maximum(1 - carried, constants.SATURATED), carried)
    # In an all-to-all the slow GPUs wait least, so the typical peer is counted from the other end.
    by_lanes = np.zeros(len(late))
    if layout.exchanges.any():
        by_lanes = above_peers(layout, -shares[LANES]) * layout.exchanges
    # A pipeline's stages always wait for each other, so each end of a lane is measured against its peers.
    # When the delay spreads to the peers' pipelines, the culprit is the one end that waits less than they do.
    gpu, neighbour = layout.neighbours
    np.maximum.at(by_lanes, gpu, held_up[neighbour] + np.maximum(-held_up[gpu], 0))
    # One that waits less there, and as much more in its collectives, has only a quicker pipeline than theirs.
    waited_for = np.maximum(late, by_lanes + np.minimum(late, 0))
    return Waiting(late, carried - likely_paid, carried - paid, waited_for)


def above_peers(layout: Layout, values: Array) -> Array:
    """Each GPU's value less that of a typical member of its widest group; 0 if it has no peer."""
    (widest, own), above = layout.groups.widest, np.zeros(len(values))
    if np.count_nonzero(values):
        values = values[widest.gpu]
        above[widest.gpu[own]] = (values - widest.typical(values))[own]
    return above


def find_excess(
    layout: Layout, own: Array, waiting: Waiting, grown: Array, lengthened: float, page_score: float
) -> tuple[Array, Array, Array]:
    """Each GPU's own time beyond its peers', as far as it was waited for. Then that less what overlap
    probably hides, and less all that it may hide.

    `grown` is the own time that it has gained since the past, and `lengthened` what the steps have.
    """
    whole = _Comparison(layout, own)
    likely, least = (
        _Comparison(layout, own - hidden) if hidden.any() else whole
        for hidden in (waiting.hidden, waiting.most_hidden)
    )
    # A slow host slows a group within it alike, so such a group counts only if one member stands out. That
    # member keeps the others waiting for at least as long as it costs the job. Without longer steps to tell
    # that cost, overlap may have inflated it, so it is trusted only so far.
    gpu, group, spans_hosts = layout.groups.gpu, layout.groups.group, layout.groups.spans_hosts
    seeming = np.minimum(least.lead(spans_hosts, 0), constants.TRUSTED_SCORES * page_score)
    needed = np.maximum(seeming, max(lengthened, page_score))[gpu] / 2
    counts = spans_hosts | (layout.host.max() == 0) | (np.minimum(likely.highest, whole.highest) >= needed)
    counts |= whole.highest >= np.maximum(needed, constants.INNER_PART * whole.lead(spans_hosts, 0)[gpu])

    # Nor does a group count whose members have all become slow. They do not wait for each other either.
    is_slower = (grown[gpu] >= lengthened / 2) & (lengthened >= constants.DOUBT_SCORES * page_score)
    all_slower = np.bincount(group, ~is_slower)[group] == 0
    counts &= ~all_slower
    # Where no peer waits for a GPU, the own time that it has gained stands in for that waiting.
    unseen = layout.lacks_peers | (np.bincount(gpu, all_slower & spans_hosts, len(own)) > 0)
    waited_for = np.maximum(constants.WAITED_FOR_MARGIN * waiting.waited_for, grown * unseen)
    excess = np.minimum(whole.lead(counts, grown * layout.lacks_peers), waited_for)
    return excess, np.minimum(likely.lead(counts, 0), excess), np.minimum(least.lead(counts, 0), excess)


class _Comparison:
    """Own time against the typical peer's, for each membership of `Layout.groups`."""

    def __init__(self, layout: Layout, own: Array) -> None:
        gpu, group = layout.groups.gpu, layout.groups.group
        self._gpu, self._count = gpu, len(own)
        own = own[gpu]
        self._above = nan_as_zero(own - layout.groups.typical(own))
        highest = np.zeros(len(gpu))
        np.maximum.at(highest, group, self._above)
        # The largest lead that any member of the group has.
        self.highest = highest[group]

    def lead(self, counts: Array, otherwise: Array | float) -> Array:
        """Each GPU's least lead in those memberships that count, or `otherwise` if none does."""
        lead = np.full(self._count, np.inf)
        np.minimum.at(lead, self._gpu[counts], self._above[counts])
        return np.where(np.isinf(lead), otherwise, lead)
