"""Measure: tells a suspension, in which the whole job did not run, from the silences that its steps hold."""

import msgspec
import numpy as np

from laterank.formats.limits import LONGEST_PAUSE_US
from laterank.stream.columns import Array, Columns
from laterank.stream.judge import constants
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import OPS, WALL


class Silences(msgspec.Struct):
    # The latest long silence, and how often the first GPU's counter had run before it.
    latest_us: int = 0
    latest_at: int = 0
    # The start and end of the latest suspension.
    start_us: int = 0
    end_us: int = 0

    def note(self, rows: Columns, since_us: int, step_us: float, launches: int, knows_step: bool) -> bool:
        """Takes the first rows after the record at `since_us`. Returns whether they end a suspension."""
        until_us = int(rows["first_us"].min())
        silent_us = until_us - since_us
        if silent_us <= LONGEST_PAUSE_US:
            if silent_us <= max(constants.SILENT_STEPS * step_us, constants.SILENT_US):
                return False
            # One that comes again within a step's worth of gradient buckets may be the forward pass.
            is_habit = (
                launches - self.latest_at < constants.BUCKETS.stop
                and silent_us < constants.OVERDUE_GAPS * self.latest_us
            )
            self.latest_us, self.latest_at = silent_us, launches
            # If some ranks spent it inside NCCL, it was another's delay, such as a checkpoint.
            was_waiting = max(rows["exec_us"].max(), rows["late_us"].max()) > silent_us / 2
            if is_habit or was_waiting or not knows_step:
                return False
        self.start_us, self.end_us = since_us, until_us
        return True

    def without_suspension(self, layout: Layout, rows: Columns, counters: Array, samples: Array) -> Columns:
        """A counter's interval that holds a suspension gets the length that its collectives took before.

        `samples` are the recent ones, as [row, GPU, sample].
        """
        held = self._spanning(rows)
        if not len(held) or not len(held := held[np.isin(rows["series"][held], counters)]):
            return rows
        series, lap_us = rows["series"][held], rows["lap_us"].copy()
        recent = samples[:, layout.of_series["gpu"][series]].sum(axis=2)
        ops = np.where(layout.of_series["p2p"][series], rows["ops"][held], rows["lap_ops"][held])
        usual_us = ops * recent[WALL] / np.maximum(recent[OPS], 1)
        rest_us = lap_us[held] - (self.end_us - self.start_us)
        lap_us[held] = np.clip(
            np.where(usual_us > 0, usual_us, rest_us), rows["lap_inside_us"][held], lap_us[held]
        )
        return rows | {"lap_us": lap_us}

    def _spanning(self, rows: Columns) -> Array:
        """The rows whose interval holds the latest suspension. The window stage leaves out the longest."""
        holds = rows["lap_us"] >= self.end_us - self.start_us
        return np.flatnonzero(holds & (rows["last_us"] - rows["lap_us"] < self.end_us))
