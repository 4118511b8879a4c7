"""Decide: one sequential test of whether a GPU is late too often for chance.

It is a CUSUM of log-likelihood ratios. A late sample adds log(q / p), where q is how often a faulty GPU is
late and p how often chance makes one of this job's GPUs as late. Any other sample takes a little away. So a
fault that comes and goes adds up, and a single pause does not.
"""

import math

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge import constants
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.steps import Steps

# Keeps the logarithms finite.
_LEAST_RATE = 1e-12


def threshold(gpus: int, sample_us: float) -> float:
    """A CUSUM with threshold h raises a false alarm no more than once in exp(h) samples."""
    return math.log(gpus * constants.FALSE_PAGE_EVERY_S * 1e6 / sample_us)


def chance_by_lot(layout: Layout, steps: Steps, ops: Array) -> Array:
    """Each GPU's chance of being the last of its peers in every step of a sample with so many `ops`."""
    launches = ops * steps.launches_per_op(layout)
    in_sample = launches / np.where(steps.overlaps[steps.counter], constants.ASSUMED_BUCKETS, 1)
    peers = np.maximum(layout.replicas, 2.0)
    chance: Array = peers ** -(1.0 if steps.ops_in_step > 1 else np.minimum(in_sample, constants.HISTORY))
    return chance


def weigh(
    lateness: Array, by_lot: Array, page_score: float, limit: float, least_samples: int
) -> tuple[Array, Array]:
    """Each GPU's sum as a multiple of the threshold, and how many samples, up to the newest, give that sum.

    `lateness` is [signal, GPU, sample], newest last.
    `by_lot` is each GPU's chance of being last all through a sample if the last one were drawn by lot.
    `limit` is the threshold, which no fewer than `least_samples` can reach.
    """
    # The test runs for two values of q: a lasting fault's, and a rare one's.
    shares = np.array([constants.FAULTY_SHARE, constants.RARE_FAULT_SHARE])[:, None]
    # As [q, GPU].
    best, samples = np.zeros((2, lateness.shape[1])), np.zeros((2, lateness.shape[1]), np.int64)
    counts = np.arange(1, lateness.shape[2] + 1)
    recency = np.exp((1 - counts) / (2 * least_samples))
    for signal in np.ascontiguousarray(lateness[:, :, ::-1]):
        for level in constants.LEVEL_SCORES:
            late = signal >= level * page_score
            gpus = (late.sum(axis=1) > 1).nonzero()[0]
            if not len(gpus):
                break
            rate, calm_samples, turn_samples = _chance(signal, late, recency, least_samples)
            # A rate of zero is only as sure as the calm has been long.
            chance = (by_lot[gpus] / (constants.PRIOR_CALM + 2 * calm_samples)).clip(rate, shares)
            gain = np.minimum(np.log(shares / chance) / turn_samples / limit, 1 / least_samples)
            loss = np.log((1 - shares) / (1 - chance)) / limit
            hits = late[gpus].cumsum(axis=1)
            sums = hits * gain[..., None] + (counts - hits) * loss[..., None]
            strength = sums.max(axis=2).round(6)
            if np.count_nonzero(stronger := strength > best.take(gpus, axis=1)):
                test, at = stronger.nonzero()
                best[test, gpus[at]] = strength[stronger]
                samples[test, gpus[at]] = sums[stronger].argmax(axis=1) + 1
    # A rare fault's run would reach back to any chance lateness before a lasting fault began.
    is_rare = (best[0] < 1) & (best[1] >= 1)
    return np.where(is_rare, best[1], best[0]), np.where(is_rare, samples[1], samples[0])


def _chance(signal: Array, late: Array, recency: Array, least_samples: int) -> tuple[float, int, float]:
    """From [GPU, sample], newest first: how often GPUs other than the suspects are late, for how many samples
    the main suspect was not, and how many samples one turn at being late lasts."""
    main = int((late @ recency).argmax())
    suspect_samples = int(np.count_nonzero(late[main]))
    calm_samples = late.shape[1] - suspect_samples
    # Errors of measurement grow with the suspect's lateness, so a far smaller one beside it is no chance.
    others = late & (signal >= constants.PART_OF_WORST * signal[main])
    others = others[(late & late[main]).sum(axis=1) < constants.TOGETHER_SHARE * suspect_samples]
    if not np.count_nonzero(others):
        return _LEAST_RATE, calm_samples, 1
    # A run that still goes on may be a fault of its own.
    ongoing = np.logical_and.accumulate(others, axis=1)
    ongoing &= ongoing[:, : least_samples - 1].all(axis=1, keepdims=True)
    ended = others & ~ongoing
    hits = int(np.count_nonzero(ended))
    rate = hits / max(others.size - int(np.count_nonzero(ongoing)), 1)
    turns = hits - int(np.count_nonzero(ended[:, 1:] & ended[:, :-1]))
    # One pause or one long step may fall into several samples, which are then one piece of evidence.
    return max(rate, _LEAST_RATE), calm_samples, max(hits / max(turns, 1) * (1 - rate), 1)
