"""Finds the GPUs of a stopped job that got least far, by the last records that they wrote."""

import numpy as np

from laterank.stream.columns import Array, distinct
from laterank.stream.judge.layout import Layout


def furthest_behind(layout: Layout, last_seq: Array) -> list[int]:
    """Empty if all got equally far.

    A pipeline is named as a whole: the stage with the fewest records is often one that waits for another.
    """
    facts, pipeline = layout.of_series, _pipelines(layout)
    alike = np.array([hash((each.op, each.nranks, each.nnodes)) for each in layout.series])
    alike = distinct(alike ^ layout.stage[facts["gpu"]])[1]
    # The stages of a pipeline make different numbers of transfers, even in a healthy job.
    as_many_as_peers = ~facts["p2p"] | facts["exchange"]
    # Lacking what peers in the same communicator have is the stronger sign.
    for like, is_compared in ((facts["channel"], as_many_as_peers), (alike, True)):
        furthest = np.zeros(len(like), np.int64)
        np.maximum.at(furthest, like, last_seq)
        lacking = (furthest[like] - last_seq) / (furthest[like] + 1) * is_compared
        lag = np.bincount(pipeline[facts["gpu"]], lacking)[pipeline]
        # Equal sums can differ in their last digits.
        is_last = np.isclose(lag, lag.max(), rtol=1e-9, atol=0)
        if not is_last.all():
            return list(np.flatnonzero(is_last).tolist())
    return []


def _pipelines(layout: Layout) -> Array:
    """For each GPU, the lowest one that a chain of Sends and Recvs joins it with, which may be itself."""
    (gpu, neighbour), lowest = layout.neighbours, np.arange(len(layout.gpus))
    while (lowest[gpu] != lowest[neighbour]).any():
        np.minimum.at(lowest, gpu, lowest[neighbour])
    return lowest
