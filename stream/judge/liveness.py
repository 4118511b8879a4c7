"""Which of an attempt's GPUs still take part: by their records, and by what the agents see of processes."""

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, extend
from laterank.stream.job_facts import LivenessReport
from laterank.stream.judge.layout import Layout

# An agent's watermark trails its files a little, so the last record may lie past the watermark at an exit.
_LAST_WRITE_US = 3_000_000


class Liveness(msgspec.Struct):
    # By GPU: its agent's watermark when it was last seen alive, and whether it has exited since.
    gpus: Columns = {}
    last_exit_us: int = 0
    # By series: the times of its first and its latest record.
    series: Columns = {}
    # The GPUs whose processes are suspended, and the latest time at which all were.
    suspended: set[int] = set()
    suspended_us: int = 0

    def observe(self, layout: Layout, rows: Columns) -> None:
        if len(self.gpus.get("exited", ())) < len(layout.gpus):
            extend(self.gpus, len(layout.gpus), {"alive_us": 0, "exited": False})
        if len(self.series.get("last_us", ())) < len(layout.series):
            extend(self.series, len(layout.series), {"first_us": int(rows["first_us"].min()), "last_us": 0})
        self.series["last_us"][rows["series"]] = rows["last_us"]

    def add(self, layout: Layout, report: LivenessReport) -> None:
        for processes, exited in ((report.alive, False), (report.exited, True)):
            gpus = [gpu for process in processes for gpu in layout.processes.get(process, ())]
            if exited and not self.gpus["exited"][gpus].all():
                self.last_exit_us = max(self.last_exit_us, report.event_us)
            self.gpus["exited"][gpus] = exited
            if not exited:
                self.gpus["alive_us"][gpus] = report.event_us
            if report.suspended and not exited:
                self.suspended.update(gpus)
            else:
                self.suspended.difference_update(gpus)
        if self.is_suspended:
            self.suspended_us = max(self.suspended_us, report.event_us)

    @property
    def is_suspended(self) -> bool:
        """Whether all that agents see alive are. If only one node's are, the others hang."""
        if not self.suspended:
            return False
        return self.suspended.issuperset(np.flatnonzero((self.gpus["alive_us"] > 0) & ~self.gpus["exited"]))

    def recorded_us(self, layout: Layout) -> Array:
        """By GPU, the time of its latest record."""
        return self._latest_us(layout, "gpu")

    def absent_us(self, layout: Layout) -> Array:
        """By GPU, how much shorter its records last than the longest. Clocks that differ do not matter."""
        span_us = self.recorded_us(layout) + _most(layout.of_series["gpu"], -self.series["first_us"])
        return np.asarray(span_us.max() - span_us)

    def fell_silent(self, layout: Layout) -> Array:
        """By GPU, whether its records stopped before the others' did."""
        recorded_us = self.recorded_us(layout)
        return np.asarray(recorded_us + _LAST_WRITE_US < recorded_us.max())

    def comm_spans_us(self, layout: Layout) -> tuple[Array, Array]:
        """By communicator, the times of its first and its latest record."""
        return -_most(layout.of_series["comm"], -self.series["first_us"]), self._latest_us(layout, "comm")

    def departed(self, layout: Layout) -> Array:
        """By GPU, whether the job has shrunk and gone on without it.

        Such a GPU has written nothing since a former peer began a new communicator, and neither has any
        communicator that it was in. Those of a GPU whose agent has died are still used by the others.
        """
        facts = layout.of_series
        if len(self.series.get("last_us", ())) < len(layout.series):
            return np.zeros(len(layout.gpus), bool)
        comm_begun_us, comm_used_us = (times_us[facts["comm"]] for times_us in self.comm_spans_us(layout))
        # For each series: when the latest communicator of any member of its own communicator began.
        newest_us = _most(facts["comm"], _most(facts["gpu"], comm_begun_us)[facts["gpu"]])[facts["comm"]]
        # Its own last records may be dumped a moment after the new communicator's first.
        used_us = _most(facts["gpu"], comm_used_us)
        replaced = _most(facts["gpu"], newest_us) > _most(facts["gpu"], comm_begun_us)
        replaced &= used_us < _most(facts["gpu"], newest_us) + _LAST_WRITE_US
        return np.asarray(replaced & (used_us + _LAST_WRITE_US < self.series["last_us"].max()))

    def exited_before(self, layout: Layout, watermark_us: int) -> bool:
        """Whether all processes are gone, and their last records have been judged."""
        exited = self.gpus["exited"]
        if not exited.any() or watermark_us <= self.last_exit_us + _LAST_WRITE_US:
            return False
        return bool((exited | self.departed(layout)).all())

    def lived_until(self, layout: Layout, time_us: int) -> bool:
        """Whether the job was alive at that time, by every agent that has reported on its processes.

        If an agent stopped reporting before then, or most processes have exited, the answer is no.
        """
        present = ~self.departed(layout)
        alive_us, exited = self.gpus["alive_us"][present], self.gpus["exited"][present]
        lived = (alive_us >= time_us) & ~exited
        reported = (alive_us > 0) | exited
        return bool(lived.any() and (lived | exited)[reported].all() and lived.sum() >= exited.sum())

    def _latest_us(self, layout: Layout, by: str) -> Array:
        return _most(layout.of_series[by], self.series["last_us"])


def _most(groups: Array, values: Array) -> Array:
    most = np.full(groups.max() + 1, np.iinfo(np.int64).min)
    np.maximum.at(most, groups, values)
    return most
