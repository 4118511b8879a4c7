"""A job's past: what its steps and GPUs were like before any of them was suspected of slowing it."""

import math

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, extend, nan_as_zero, no_ints
from laterank.stream.judge import constants
from laterank.stream.judge.paused_samples import without_pauses
from laterank.stream.judge.quantiles import typical_of


class Past(msgspec.Struct):
    # The wall time and collectives of each calm sample, as means over the GPUs.
    wall_us: list[float] = []
    ops: list[float] = []
    # By GPU: fading means. All but the bytes are shares of wall time.
    usual: Columns = {}
    # The mean time between collectives, and how far a sample's length usually is from what that gives.
    period_us: float = 0
    swing_us: float = 0
    # A fading mean of how long each sample's last GPU was waited for, as a share of wall time.
    waited: float = 0
    # The period, and each GPU's estimate, when the past first became known and the warm-up was over.
    first_period_us: float = 0
    first_estimate: Array = msgspec.field(default_factory=no_ints)

    @property
    def known(self) -> bool:
        return len(self.ops) >= constants.LEAST_PAST_SAMPLES

    def is_uneven(self) -> bool:
        """Whether its samples differ in pace, as when they hold parts of steps."""
        return self.swing_us * len(self.wall_us) > constants.PARTS_SWING * sum(self.wall_us)

    def holds_whole_steps(self, ops_in_step: int) -> bool:
        """Whether it has the right pace for steps of so many collectives. It must have taken no part of them
        for a pause, and span several of them unless its pace is even."""
        if not self.known:
            return False
        wall_us, ops = np.array(self.wall_us), np.array(self.ops)
        spans_steps = ops.sum() >= constants.LEAST_PAST_SAMPLES * ops_in_step
        return bool((spans_steps or not self.is_uneven()) and without_pauses(wall_us, ops).all())

    def learn(self, wall_us: float, ops: float, shares: Columns) -> None:
        self.wall_us = [*self.wall_us[1 - constants.PAST_SAMPLES :], wall_us]
        self.ops = [*self.ops[1 - constants.PAST_SAMPLES :], ops]
        # The oldest quarter may still hold some of the warm-up.
        all_us, all_ops = (np.array(each[len(each) // 4 :]) for each in (self.wall_us, self.ops))
        steady = without_pauses(all_us, all_ops)
        self.period_us = float(all_us[steady].sum() / all_ops[steady].sum())
        # A sample that ends in the middle of a step swings the next one the other way, so they are summed.
        block = np.ones(
            min(max(int(steady.sum()) // constants.LEAST_PAST_SAMPLES, 1), constants.SWING_SAMPLES)
        )
        off_us = np.convolve((all_us - all_ops * self.period_us)[steady], block, "valid")
        self.swing_us = float(np.abs(off_us).mean()) / math.sqrt(len(block))
        extend(self.usual, len(shares["own"]), dict.fromkeys(shares, 0.0))
        if steady[-1]:
            self.waited += float(
                (np.minimum(shares["estimate"], shares["late"]).max() - self.waited) / steady.sum()
            )
            for name, usual in self.usual.items():
                usual += nan_as_zero(shares[name] - usual) / steady.sum()
        was_warm_up = self.first_period_us > constants.WARM_UP_RATIO * self.period_us
        if len(self.ops) <= constants.LEAST_PAST_SAMPLES or was_warm_up:
            self.first_period_us, self.first_estimate = self.period_us, self.usual["estimate"].copy()

    def compare(self, own: Array, period_us: float, typical_share: float) -> tuple[float, Array]:
        """The share of the present steps by which they are longer than the work explains, and the share of
        own time that each GPU has gained beyond a typical one."""
        step_ratio, past_own = (
            period_us / self.period_us,
            np.maximum(self.usual["own"], constants.LEAST_OWN_SHARE),
        )
        # If a typical GPU computes for longer, the work has grown, and that is nobody's fault. If it seems to
        # compute for less, its waiting overlaps computation.
        work_ratio = max(typical_of(own / past_own, typical_share) * step_ratio, 1)
        grown = nan_as_zero(own - past_own * work_ratio / step_ratio)
        grown -= constants.UNEVEN_GROWTH * (work_ratio - 1) * past_own / step_ratio
        return max(1 - work_ratio / step_ratio, 0), grown

    def error(self, wall_us: float) -> float:
        """How far off the steps' lengthening over a span of this length may be."""
        sample_us = sum(self.wall_us) / len(self.wall_us)
        spread = math.sqrt(sample_us / wall_us + 1 / len(self.wall_us))
        return constants.ERROR_SWINGS * self.swing_us / sample_us * spread

    def cost(self) -> Array:
        """What each GPU seems to have cost already. Lateness that grew while the steps did not is free."""
        crept = max(1 - self.first_period_us / self.period_us, 0)
        cost: Array = np.minimum(self.usual["estimate"], np.maximum(self.first_estimate, 0) + crept)
        return cost
