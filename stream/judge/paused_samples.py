"""Measure: finds the samples that hold a pause, such as a checkpoint, and so do not show the job's pace."""

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge import constants
from laterank.stream.judge.quantiles import quantile


def without_pauses(wall_us: Array, ops: Array) -> Array:
    """Which samples hold no pause. Dump times make each one's length a little off, and a pause far off."""
    longer_us = wall_us - ops * quantile(wall_us / ops, constants.TYPICAL)
    steady: Array = longer_us <= np.maximum(constants.PAUSE_SHARE * wall_us, constants.PAUSE_US)
    return steady if (~steady).mean() <= constants.MOST_PAUSES else np.ones_like(steady)


def shared_pauses(wall_us: Array, ops: Array, late: Array, swing_us: float) -> Array:
    """Which hold a pause that the main suspect did not cause. `late` is [GPU, sample], in shares of time."""
    paused = ~without_pauses(wall_us, ops)
    if paused.any():
        late = late[(late @ wall_us).argmax()]
        longer_us = wall_us - ops * quantile(wall_us / ops, constants.TYPICAL)
        paused &= (late - quantile(late, constants.TYPICAL)) * wall_us < constants.PART_OF_WORST * longer_us
        # Samples that hold parts of steps differ in length anyway.
        paused &= longer_us > constants.PAUSE_SWINGS * swing_us
    return paused
