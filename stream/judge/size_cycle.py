"""Measure: finds whether a series sends gradient buckets, and how many make a step, from their sizes.

A model's buckets differ in size, and go out in the same order in every step. So any run of one step's worth
of them adds up to the very same bytes, wherever it begins.
"""

import math

import msgspec

from laterank.model.defaults import PAYLOAD_BYTES
from laterank.stream.judge import constants

_DIFFERED = -1


class SizeCycle(msgspec.Struct):
    # The collectives in a cycle. 1 while none is known.
    ops: int = 1
    # A run of this many is sure to hold whole cycles. Windows in short steps may show no shorter one.
    sure_ops: int = 0
    # Whether the cycle has held for so long that a checkpoint's collectives could only spoil it.
    is_settled: bool = False
    # The cycle that fits so far, and until when it must: for one more turn.
    candidate: int | None = None
    proven_at_ops: int = 0
    # The windows since the first with a payload, how many of them had unlike sizes, and the last mean size.
    windows: int = 0
    uneven_windows: int = 0
    mean_bytes: float = 0
    # The collectives and bytes so far, at the ends of the recent windows since one was last skipped.
    totals: list[tuple[int, int]] = []
    # By the collectives between two such ends: their bytes, and how often they were seen.
    runs: dict[int, tuple[int, int]] = {}

    @property
    def has_buckets(self) -> bool:
        return self.ops > 1 or 2 * self.uneven_windows >= self.windows > 0

    def add(self, ops: int, size_bytes: int, is_uneven: bool) -> None:
        """Takes one window's records. `is_uneven` tells whether their payloads differ in size."""
        before_bytes, mean_bytes = self.mean_bytes, size_bytes / ops
        if mean_bytes >= PAYLOAD_BYTES:
            self.mean_bytes = mean_bytes
        # The start-up has barriers, and DDP's first step other buckets than the later ones.
        if not before_bytes:
            self.totals = [(0, 0)]
            return
        self.windows += 1
        self.uneven_windows += is_uneven or self.mean_bytes != before_bytes
        if self.windows <= constants.CYCLE_WINDOWS and not self.is_settled:
            self._add_runs(self.totals[-1][0] + ops, self.totals[-1][1] + size_bytes)
        else:
            self.totals, self.runs = [], {}

    def skip(self) -> None:
        """For a window that lacks records, or has groups, whose members differ in size anyway."""
        self.totals, self.candidate = [(0, 0)], None

    def _add_runs(self, all_ops: int, all_bytes: int) -> None:
        self.totals = [each for each in self.totals if all_ops - each[0] < constants.BUCKETS.stop]
        for start_ops, start_bytes in self.totals:
            run_ops, run_bytes = all_ops - start_ops, all_bytes - start_bytes
            known_bytes, times = self.runs.get(run_ops, (run_bytes, 0))
            self.runs[run_ops] = (run_bytes, times + 1) if run_bytes == known_bytes else (_DIFFERED, 0)
        self.totals.append((all_ops, all_bytes))
        cycle, sure_ops = self._shortest_cycle(all_ops, all_bytes)
        if cycle != self.candidate:
            self.candidate, self.proven_at_ops = cycle, all_ops + (cycle or 0)
        # Just after a change, such as a checkpoint's collective, some wrong cycle is not yet disproved.
        if cycle and all_ops >= self.proven_at_ops:
            self.ops, self.sure_ops = cycle, sure_ops
            self.is_settled = cycle == sure_ops > 1 and all_ops >= self.proven_at_ops + constants.BUCKETS.stop

    def _shortest_cycle(self, all_ops: int, all_bytes: int) -> tuple[int | None, int]:
        """The shortest cycle that fits, and the multiple of it that is sure.

        Runs that always have the same bytes are whole cycles, and runs that do not are none.
        """
        even, uneven = [], []
        for run_ops, (run_bytes, times) in self.runs.items():
            # Equal layers repeat too, but do not account for the bytes of the whole model.
            if not times or abs(all_bytes * run_ops - run_bytes * all_ops) > run_bytes * (run_ops - 1):
                uneven.append(run_ops)
            elif times >= constants.CYCLE_REPEATS:
                even.append(run_ops)
        lengths = range(1 + self.has_buckets, max(even, default=0) + 1)
        divisors = (ops for ops in lengths if any(each % ops == 0 for each in even))
        cycle = next((ops for ops in divisors if all(each % ops for each in uneven)), None)
        return cycle, math.gcd(*(each for each in even if cycle and each % cycle == 0))

    def may_yet_be_found(self) -> bool:
        return self.has_buckets and self.ops == 1 and self.windows < constants.CYCLE_WINDOWS
