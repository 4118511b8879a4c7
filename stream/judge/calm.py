"""What a job's steps are like while nobody is late, which bounds what anyone can have cost since."""

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, extend

_FADING = 0.9


class Calm(msgspec.Struct):
    # Fading sums over the calm points.
    gpus: Columns = {}
    # The largest excess before any discount: usually, and at the last point.
    usual_excess: float = 0
    last_excess: float = 0
    last_proven: float = 0

    def restart(self, moved: Array) -> None:
        extend(self.gpus, len(moved), {"wall_us": 0.0, "steps": 0.0})
        self.gpus["wall_us"][moved] = self.gpus["steps"][moved] = 0

    def lengthened(self, gpus: Array | int, step_us: Array | float) -> Array:
        """The share of such steps by which they are longer than calm ones; 0 if none were seen."""
        wall_us, steps = self.gpus["wall_us"][gpus], self.gpus["steps"][gpus]
        share: Array = (1 - wall_us / np.maximum(steps * step_us, 1e-9)) * (wall_us > 0)
        return share

    def proven(self, gpus: Array, excess: Array, step_us: Array) -> Array:
        """The excess that is new and has made the steps longer, and so cannot have been hidden."""
        excess = np.nan_to_num(excess)
        # All of it counts once it is well clear of the usual.
        new = np.minimum(2 * (excess - 1.5 * self.usual_excess), excess)
        proven: Array = np.minimum(new, self.lengthened(gpus, step_us))
        self.last_excess, self.last_proven = float(excess.max()), float(proven.max())
        return proven

    def learn(self, gpus: Array, wall_us: Array, steps: Array, page_score: float) -> None:
        """Takes the last point, at which no score stood out."""
        if self.last_proven < page_score:
            self.usual_excess += (self.last_excess - self.usual_excess) * (
                1 - _FADING if self.usual_excess else 1
            )
            for name, amounts in (("wall_us", wall_us), ("steps", steps)):
                self.gpus[name][gpus] = self.gpus[name][gpus] * _FADING + amounts
