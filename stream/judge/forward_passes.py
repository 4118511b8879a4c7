"""Measure: finds how many gradient buckets make a long step.

Buckets go out during the backward pass, so each forward pass leaves a gap between them. A pause leaves one
too. But a forward pass comes after the same number of buckets every time, and takes a good part of the step.
"""

import msgspec
import numpy as np

from laterank.stream.columns import Columns
from laterank.stream.judge import constants
from laterank.stream.judge.quantiles import quantile


class ForwardPasses(msgspec.Struct):
    """Follows one series. Its `launches` count a group of collectives once."""

    # The collectives in a step. 1 while each is taken for a step.
    ops_in_step: int = 1
    # The recent times from one collective to the next.
    spacings_us: list[float] = []
    # The least time that was seen between two dumps. A longer one is no dump interval.
    dumps_apart_us: int = constants.LONGEST_STEP_US
    # The first collective after the latest gap, and when it was written.
    began_ops: int = 0
    began_us: int = 0
    # How many launches came before each of the last gaps. 0 where a gap cannot have been a forward pass.
    counts: list[int] = []

    def add(self, rows: Columns, row: int, ops_so_far: int, launches_per_op: float) -> None:
        """Takes the series' row of one window."""
        ops, lap_us, first_us = (int(rows[name][row]) for name in ("lap_ops", "lap_us", "first_us"))
        self.began_us = self.began_us or first_us
        if ops <= 0:
            return
        usual_us = quantile(np.array(self.spacings_us or [lap_us]), constants.TYPICAL)
        self.spacings_us = [*self.spacings_us[1 - constants.HISTORY :], lap_us / ops]
        spread_us = int(rows["last_us"][row]) - first_us
        is_one_dump = spread_us < constants.WRITING_DUMP_US
        self.dumps_apart_us = min(self.dumps_apart_us, lap_us if is_one_dump else spread_us)
        # The time before the window's first record, less that of the collectives whose records were lost.
        gap_us = lap_us - spread_us - (ops - int(rows["ops"][row])) * usual_us
        launches = round((ops_so_far - ops - self.began_ops) * launches_per_op)
        if launches >= constants.BUCKETS.stop:
            self.ops_in_step, self.counts = 1, []
        if not _stands_out(gap_us, max(usual_us / launches_per_op, self.dumps_apart_us)):
            return
        step_us, self.began_ops, self.began_us = first_us - self.began_us, ops_so_far - ops, first_us
        fits = (
            launches in constants.BUCKETS
            and constants.LEAST_COUNTED_STEP_US <= step_us <= constants.LONGEST_STEP_US
            and gap_us >= constants.FORWARD_SHARE * step_us
            # After a slowdown, every spacing stands out from the usual one for a while.
            and _stands_out(gap_us, (step_us - gap_us) / (launches - 1))
        )
        self.counts = [*self.counts[-constants.FORWARD_REPEATS :], launches * fits]
        if fits and self.counts.count(launches) >= constants.FORWARD_REPEATS:
            self.ops_in_step = round(launches / launches_per_op)

    def may_yet_be_found(self, launches_since_gap: float) -> bool:
        """Whether the first gaps could all be forward passes, and the next one is not overdue."""
        return bool(
            0 < len(self.counts) <= constants.FORWARD_REPEATS
            and launches_since_gap <= constants.FORWARD_OVERDUE * self.counts[-1]
        )


def _stands_out(gap_us: float, spacing_us: float) -> bool:
    return gap_us >= max(constants.GAP_SPACINGS * spacing_us, spacing_us + constants.PAUSE_US)
