"""Tells a GPU that has been slow from the start from hosts that merely drift apart.

Where the CPUs set the pace and run ahead of their GPUs, the host that is furthest behind makes all others
wait inside NCCL, at no cost. Without a past, only the course of the lateness tells the two apart. A slow GPU
has the same lead in own time over every other GPU from its first step on. Drift builds up, and wanders.
"""

import math

import numpy as np

from laterank.stream.columns import Array, clip
from laterank.stream.judge import constants
from laterank.stream.judge.quantiles import quantile


def settled(periods_us: Array, started_unevenly: bool) -> Array:
    """Which samples have the job's settled pace. That leaves out the slow ones of its warm-up, and the few
    quick ones before a fault that began too early for the job to have a past."""
    pace = periods_us / np.median(periods_us)
    quicker = (pace < 1 / constants.WARM_UP_RATIO) & (np.arange(len(pace)) <= constants.LEAST_PAST_SAMPLES)
    unsettled = quicker | (pace > constants.WARM_UP_RATIO)
    unsettled[0] |= started_unevenly
    return ~np.logical_and.accumulate(unsettled)


def is_steady(lost: Array) -> bool:
    """By sample: whether the mean is many standard errors above zero."""
    # A pause, its own or a peer's, adds to the scatter, but does not make the rest less steady.
    median = quantile(lost, 0.5)
    lost = clip(lost, -median, 2 * median)
    error = lost.std(ddof=1) / math.sqrt(min(len(lost), constants.STEADY_SAMPLES))
    return bool(lost.mean() > constants.STEADY_ERRORS * error)


def leads_of(own: Array, gpu: int) -> Array:
    """From own time as [GPU, sample]: its lead over each other GPU, in multiples of its usual lead."""
    leads: Array = own[gpu] - np.delete(own, gpu, axis=0)
    leads /= max(quantile(leads, 1 - constants.TYPICAL), constants.LEAST_OWN_SHARE)
    return leads


def wandering(leads: Array) -> float:
    """The size of the changes in a lead that last from one sample to the next. Noise does not last."""
    changes = leads - leads.mean(axis=1, keepdims=True)
    return math.sqrt(max((changes[:, 1:] * changes[:, :-1]).mean(axis=1).max(), 0))


def built_up(leads: Array) -> bool:
    """Whether some lead was at first less than later, beyond the noise."""
    noise = math.sqrt((np.diff(leads[:, 1:]) ** 2).mean() / 2)
    # The more GPUs there are, the further off one of them is by chance.
    by_chance = constants.BUILT_UP_ERRORS * noise * math.sqrt(2 * math.log(len(leads) + 1))
    growth = np.median(leads[:, 1:], axis=1) - leads[:, 0]
    return bool(growth.max() > max(by_chance, constants.BUILT_UP_PART))


def peers_spread_out(of_peers: Array, excess: float) -> bool:
    """Whether the peers' excesses fill the range up to the suspect's, while a slow GPU stands apart."""
    between = (of_peers > constants.BETWEEN_PART * excess) & (of_peers < constants.TIED * excess)
    return bool(between.sum() >= min(2, len(of_peers) / 4))


def by_host(host: Array, values: Array) -> Array:
    """Each host's mean, from values by GPU."""
    sums = np.zeros((host.max() + 1, *values.shape[1:]))
    np.add.at(sums, host, values)
    means: Array = (sums.T / np.bincount(host)).T
    return means
