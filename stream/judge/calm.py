"""What a job's steps are like while nobody is late, which bounds what anyone can have cost since."""

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, extend, length

_FADING = 0.9
# The last is how far each point's length was from what its steps usually take.
_SUMS = {"wall_us": 0.0, "steps": 0.0, "points": 0.0, "swing_us": 0.0}


class Calm(msgspec.Struct):
    # Fading sums over the calm points.
    gpus: Columns = {}
    # The largest excess before any discount: usually, and at the last point.
    usual_excess: float = 0
    last_excess: float = 0
    last_proven: float = 0

    def __post_init__(self) -> None:
        # A saved state may lack columns.
        extend(self.gpus, length(self.gpus), _SUMS)

    def restart(self, moved: Array) -> None:
        extend(self.gpus, len(moved), _SUMS)
        for sums in self.gpus.values():
            sums[moved] = 0

    def lengthened(self, gpus: Array | int, step_us: Array | float) -> Array:
        """The share of such steps by which they are longer than calm ones; 0 if none were seen."""
        wall_us, steps = self.gpus["wall_us"][gpus], self.gpus["steps"][gpus]
        share: Array = (1 - wall_us / np.maximum(steps * step_us, 1e-9)) * (wall_us > 0)
        return share

    def proven(self, gpus: Array, excess: Array, wall_us: Array, steps: Array) -> Array:
        """The excess that is new and has made the steps longer, and so cannot have been hidden.

        `wall_us` and `steps` are of the last few points, as [GPU, point].
        """
        excess = np.nan_to_num(excess)
        # All of it counts once it is well clear of the usual.
        new = np.minimum(2 * (excess - 1.5 * self.usual_excess), excess)
        # A point that ends within a step swings the next one the other way, so several are surer than one.
        wall_us, steps = (np.cumsum(each[:, ::-1], axis=1) for each in (wall_us, steps))
        swing_us = self.gpus["swing_us"][gpus] / np.maximum(self.gpus["points"][gpus], 1)
        lengthened = self.lengthened(gpus[:, None], wall_us / steps) - swing_us[:, None] / wall_us
        proven: Array = np.minimum(new, lengthened.max(axis=1))
        self.last_excess, self.last_proven = float(excess.max()), float(proven.max())
        return proven

    def learn(self, gpus: Array, wall_us: Array, steps: Array, page_score: float) -> None:
        """Takes the last point, at which no score stood out."""
        if self.last_proven < page_score:
            self.usual_excess += (self.last_excess - self.usual_excess) * (
                1 - _FADING if self.usual_excess else 1
            )
            swing_us = np.abs(self.lengthened(gpus, wall_us / steps)) * wall_us
            for name, amounts in zip(_SUMS, (wall_us, steps, 1, swing_us), strict=True):
                self.gpus[name][gpus] = self.gpus[name][gpus] * _FADING + amounts
