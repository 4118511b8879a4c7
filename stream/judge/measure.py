"""Measure: cuts each GPU's time into samples of whole steps.

Windows follow each host's clock, and end in the middle of a step. Cutting at a sequence number compares the
very same steps on all members of a communicator, however their clocks differ and whatever was lost.
"""

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, clip, no_ints
from laterank.stream.judge.constants import SAME_RATE
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.paused_samples import without_pauses
from laterank.stream.judge.quantiles import group_quantile
from laterank.stream.judge.steps import Steps

# The rows of a sample. OPS counts the collectives of the GPU's counter, and all others are microseconds.
# INSIDE is all time inside NCCL, of which COUNTER is in the counter and LANES in Send and Recv.
# LATE is how much later than the mean of its stage the GPU reached matched collectives. Of that, PAUSED came
# in single long delays and CARRIED in collectives that overlap computation. PAID is what of CARRIED dropped.
# JITTER is how much its lateness changed from one collective to the next.
# The last two are no times either: its Sends and Recvs in all-to-alls, and their bytes.
ROWS = 12
OPS, WALL, INSIDE, COUNTER, LANES, LATE, PAUSED, CARRIED, PAID, JITTER, EXCHANGES, EXCHANGED = range(ROWS)


def window_amounts(layout: Layout, steps: Steps, rows: Columns, lossy: bool) -> tuple[Array, Array]:
    """One window's amounts as [row, GPU], and those of its rows that belong to a counter."""
    series, facts = rows["series"], layout.of_series
    gpu, amounts = facts["gpu"][series], np.zeros((ROWS, len(layout.gpus)))
    # Gaps that all ranks share are operations too small to be recorded, unless a ring has overflowed.
    ops = rows["expected"] if lossy else rows["ops"] + rows["overwritten"]
    inside_us = rows["inside_us"] * ops / rows["ops"]
    counted = np.flatnonzero(series == steps.counter[gpu])
    amounts[OPS, gpu[counted]] = np.where(facts["p2p"][series], rows["ops"], rows["lap_ops"])[counted]
    amounts[WALL, gpu[counted]] = rows["lap_us"][counted]
    guessed_us = rows["lap_guessed_us"] * (lossy | (rows["overwritten"] > 0))
    amounts[INSIDE, gpu[counted]] = (rows["lap_inside_us"] + guessed_us)[counted]
    # A series' first record has no interval before it.
    in_interval = np.minimum(rows["lap_ops"] / np.maximum(rows["expected"], 1), 1)
    amounts[COUNTER, gpu[counted]] = (inside_us * in_interval * facts["synchronous"][series])[counted]
    amounts[LANES] = layout.per_gpu(series, inside_us * facts["p2p"][series])
    if layout.exchanges.any():
        for row, name in ((EXCHANGES, "ops"), (EXCHANGED, "bytes")):
            amounts[row] = layout.per_gpu(series, rows[name] * facts["exchange"][series])
    # Matching compares a rank with the mean of the others, and this with the mean of all.
    scale = ops / np.maximum(rows["matched"], 1) * (1 - 1 / facts["nranks"][series])
    scale *= ~layout.across_stages[series] * np.where(series == steps.counter[gpu], in_interval, 1)
    carried_scale = scale * steps.overlaps[series]
    for row, amounts_us in (
        (LATE, rows["behind_us"] * scale),
        (PAUSED, rows["pause_us"] * scale),
        (CARRIED, rows["behind_us"] * carried_scale),
        (JITTER, rows["jitter_us"] * scale),
        (PAID, rows["paid_us"] * carried_scale),
    ):
        amounts[row] = layout.per_gpu(series, amounts_us)
    return amounts, counted


class Totals(msgspec.Struct):
    """Each GPU's running totals, and their recent values at the collectives of its counter."""

    # [row, GPU], and [reading, row, GPU].
    now: Array = msgspec.field(default_factory=lambda: np.zeros((ROWS, 0)))
    readings: Array = msgspec.field(default_factory=lambda: np.zeros((1, ROWS, 0)))
    # The collective at which each GPU was last cut; -1 before its counter's first record.
    cut_at: Array = msgspec.field(default_factory=no_ints)

    def restart(self, moved: Array) -> None:
        added = len(moved) - len(self.cut_at)
        if added:
            # The new GPUs' clocks may be ahead, so their records begin with steps that the others have done.
            self.cut_at = np.minimum(self.cut_at, self.readings[0, OPS])
        self.now, self.readings, self.cut_at = (
            np.concatenate([each, np.zeros((*each.shape[:-1], added), each.dtype)], axis=-1)
            for each in (self.now, self.readings, self.cut_at)
        )
        self.cut_at = np.where(moved, -1, self.cut_at)

    def add(self, amounts: Array, gpus: Array, positions: Array, most_readings: int) -> None:
        """Adds one window. `gpus` are those whose counter ran in it, and has now reached `positions`."""
        first = positions - amounts[OPS, gpus]
        # A counter that ran backwards, or a window that was lost on the way, starts afresh too.
        fresh = (self.cut_at[gpus] < 0) | (self.now[OPS, gpus] != first) | (first > positions)
        if fresh.any():
            starting = gpus[fresh]
            self.now[OPS, starting] = self.cut_at[starting] = clip(first, 0, positions)[fresh]
            self.readings[:, :, starting] = self.now[:, starting]
        self.now += amounts
        if len(gpus):
            self.now[OPS, gpus] = positions
            reading = self.readings[-1].copy()
            reading[:, gpus] = self.now[:, gpus]
            self.readings = np.concatenate([self.readings[1 - most_readings :], reading[None]])

    def cut(self, cohort: Array, live: Array, least_ops: int, behind_share: float) -> Array | None:
        """The amounts since the last cut as [row, GPU], once every live cohort has got far enough.

        The first GPU's cohort must have run `least_ops` collectives, and the others one. `behind_share` of a
        cohort's members are not waited for, and make up for it in a later sample.
        """
        live = live & (self.cut_at >= 0)
        if not len(gpus := np.flatnonzero(live)):
            return None
        own_start, own_end = (
            np.maximum(self.cut_at, self.readings[0, OPS])[gpus],
            self.readings[-1, OPS, gpus],
        )
        start, end = (
            group_quantile(cohort[gpus], own_start, 1),
            group_quantile(cohort[gpus], own_end, behind_share),
        )
        least = np.where(cohort[gpus] == cohort[0], least_ops, 1)
        if (end - start < least).any():
            return None
        end = clip(end - (end - start) % least, own_start, own_end)
        amounts = np.zeros_like(self.now)
        amounts[:, gpus] = self._at(gpus, end) - self._at(gpus, own_start)
        self.cut_at[gpus] = end
        return amounts

    def drop_spent(self, live: Array) -> None:
        """Forgets the readings that lie before every live GPU's last cut."""
        spent = ((self.readings[1:, OPS] <= self.cut_at) | ~live | (self.cut_at < 0)).all(axis=1)
        self.readings = self.readings[int(spent.sum()) :]

    def _at(self, gpus: Array, position: Array) -> Array:
        after = clip((self.readings[:, OPS, gpus] < position).sum(axis=0), 1, len(self.readings) - 1)
        low, high = self.readings[after - 1, :, gpus].T, self.readings[after, :, gpus].T
        totals: Array = low + (high - low) * ((position - low[OPS]) / np.maximum(high[OPS] - low[OPS], 1))
        return totals


def shares_of(amounts: Array, cohort: Array) -> tuple[Array, Array]:
    """The amounts as shares of wall time, and each GPU's share of own time: that outside NCCL."""
    measured = amounts[WALL] > 0
    # The counter's collectives are the same ones for a whole cohort, so they get one period for all. All
    # other time is counted up to a dump, and gets the time between the GPU's own dumps.
    period_us = np.bincount(cohort, amounts[WALL]) / np.maximum(np.bincount(cohort, amounts[OPS]), 1)
    common_us = period_us[cohort] * amounts[OPS]
    shares = amounts / np.maximum(common_us, 1) * measured
    own = 1 - shares[COUNTER] - (amounts[INSIDE] - amounts[COUNTER]) / np.maximum(amounts[WALL], 1)
    return shares, np.where(measured, own, np.nan)


def exchange_bytes(amounts: Array) -> Array:
    """By GPU: the mean size of its Sends and Recvs in all-to-alls."""
    size_bytes: Array = amounts[EXCHANGED] / np.maximum(amounts[EXCHANGES], 1)
    return size_bytes


def periods_of(samples: Array) -> Array:
    """From [row, GPU, sample]: the mean time between the counters' collectives in each sample."""
    periods_us: Array = samples[WALL].sum(axis=0) / samples[OPS].sum(axis=0)
    return periods_us


def step_us_of(layout: Layout, steps: Steps, samples: Array) -> float:
    """From [row, GPU, sample], newest last: the length of a step without pauses."""
    # Stages may count their steps differently, and the rarest collective is nearest to a step.
    launches_per_op = steps.launches_per_op(layout)
    launches = samples[OPS, :, -1] * launches_per_op
    gpus = np.flatnonzero((launches > 0) & (launches <= SAME_RATE * launches[launches > 0].min()))
    wall_us, ops = (samples[row, gpus].mean(axis=0) for row in (WALL, OPS))
    wall_us, ops = wall_us[ops > 0], ops[ops > 0]
    steady = without_pauses(wall_us, ops)
    ops_in_step: int = max(steps.ops_in_step, round(1 / launches_per_op[gpus[0]]))
    return float(wall_us[steady].sum() / ops[steady].sum()) * ops_in_step


def own_by_sample(samples: Array, cohort: Array) -> Array:
    """From [row, GPU, sample]: shares of own time as [GPU, sample]. A GPU's mean fills its gaps."""
    count = samples.shape[2]
    cohorts = (cohort[:, None] * count + np.arange(count)).ravel()
    own = shares_of(samples.reshape(ROWS, -1), cohorts)[1].reshape(-1, count)
    known = ~np.isnan(own)
    usual = np.nansum(own, axis=1) / np.maximum(known.sum(axis=1), 1)
    return np.where(known, own, usual[:, None])
