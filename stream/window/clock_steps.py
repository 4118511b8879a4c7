"""Keeps each process's time running forwards, though a record may be misdated or a clock be set back.

A time that jumps is believed only if the process's next record follows it, and none of the few that have
arrived behind that one goes back.
"""

from collections import defaultdict
from collections.abc import Collection

import msgspec
import numpy as np

from laterank.formats.limits import LEAST_CLOCK_STEP_US, LONGEST_PAUSE_US, MAX_FIRST_EXEC_US
from laterank.stream.columns import Array, Columns, Runs, changes
from laterank.stream.window.series import SeriesTable

Process = tuple[str, int]
KEEP, WAIT, MISDATED = range(3)
# A file that has had no record for this much longer than another no longer sets its agent's watermark.
_IDLE_MS = 30_000
# A longer run of records that are dated far ahead is taken for a clock that was wrong.
_LONGEST_MISDATED_RUN = 16


class ClockSteps(msgspec.Struct):
    # What is added to the times of each process whose clock was set back.
    shifts_us: dict[Process, int] = {}
    # While there are any, by file: when its latest record arrived, and its shift.
    files: dict[int, tuple[int, int]] = {}

    def correct(
        self, records: Columns, table: SeriesTable, now_us: int
    ) -> tuple[Array, list[tuple[int, int]]]:
        """Takes records in order of series and `arrival`, and shifts their `ts`.

        Returns each record's fate, and a series and the length for each step back.
        """
        series, state = records["series"], table.state
        if self.shifts_us:
            shifts_us = np.array([self.shifts_us.get(each.process, 0) for each in table.series])
            records["ts"] = records["ts"] + shifts_us[series]
        ts, runs = records["ts"], Runs(changes(series))
        known = series[runs.starts]
        # A new series is held against the job's latest record, or against the present before there is one.
        latest_us = int(state["high_us"].max())
        start_us = latest_us if latest_us >= 0 else np.minimum(ts[runs.starts], now_us)
        step_us = ts - runs.previous(
            ts, np.where(state["high_us"][known] < 0, start_us, state["high_us"][known])
        )
        jumps = (step_us > LONGEST_PAUSE_US) | (step_us < -LEAST_CLOCK_STEP_US)
        fates, steps = np.full(len(ts), KEEP, np.int8), list[tuple[int, int]]()
        if not jumps.any():
            return fates, steps
        # Resent records go back in time too, and a new series may begin a little before the latest record.
        is_new = records["seq"] > runs.previous(records["seq"], state["high_seq"][known])
        is_new[runs.starts] &= (state["high_us"][known] >= 0) | (step_us[runs.starts] < -LONGEST_PAUSE_US)
        suspects = {table.series[n].process for n in np.unique(series[jumps & (is_new | (step_us > 0))])}
        numbers: dict[Process, list[int]] = defaultdict(list)
        for number, each in enumerate(table.series if suspects else ()):
            if each.process in suspects:
                numbers[each.process].append(number)
        for process, own in numbers.items():
            starts, ends = series.searchsorted(own), series.searchsorted(own, "right")
            sizes = ends - starts
            rows = np.arange(sizes.sum()) + (ends - sizes.cumsum()).repeat(sizes)
            rows = rows[np.argsort(records["arrival"][rows])]
            # In a long batch a series may only seem to jump, because its process was busy with others.
            if not _runs_steadily(int(state["high_us"][own].max()), ts[rows]):
                steps += self._follow(process, own, rows, records, fates, table, now_us)
        return fates, steps

    def _follow(
        self,
        process: Process,
        own: list[int],
        rows: Array,
        records: Columns,
        fates: Array,
        table: SeriesTable,
        now_us: int,
    ) -> list[tuple[int, int]]:
        """Goes through one process's records, whose series are `own`, in the order of its file."""
        high_seq, high_us = (dict(zip(own, table.state[k][own].tolist(), strict=True)) for k in _HIGHEST)
        series, seqs, times_us = (records[name][rows].tolist() for name in ("series", "seq", "ts"))
        last_us, closed_us, added_us, steps = max(high_us.values()), table.closed_us(), 0, []
        for at, row in enumerate(rows.tolist()):
            number, ts = series[at], times_us[at] + added_us
            next_us = times_us[at + 1] + added_us if at + 1 < len(rows) else None
            if next_us is not None and 0 <= last_us < ts - LONGEST_PAUSE_US:
                following = range(at + 1, min(at + 1 + _LONGEST_MISDATED_RUN, len(rows)))
                new_us = [times_us[n] + added_us for n in following if seqs[n] > high_seq[series[n]]]
                next_us = min([next_us, *new_us])
            shift_us = self.shifts_us.get(process, 0)
            is_back = seqs[at] > high_seq[number] and ts < high_us[number] - LEAST_CLOCK_STEP_US
            is_doubted = ts > now_us + LONGEST_PAUSE_US or (at > 0 and fates[rows[at - 1]] == MISDATED)
            fates[row] = _fate(ts, next_us, last_us, is_back, is_doubted)
            if fates[row] != KEEP:
                records["ts"][row] = ts - shift_us
                continue
            step_us = 0
            if is_back and 0 < closed_us <= ts and last_us > closed_us + LONGEST_PAUSE_US:
                # It was far ahead of the job's other hosts, and has been set right.
                table.state["high_us"][own] = last_us = ts - 1
                high_us = dict.fromkeys(own, last_us)
            elif is_back:
                step_us = last_us + 1 - ts
                steps.append((number, step_us))
            elif ts - last_us > LONGEST_PAUSE_US and abs(ts - last_us - shift_us) < LONGEST_PAUSE_US:
                step_us = -min(shift_us, ts - last_us)  # It has been set forward again.
            if step_us:
                self.shifts_us[process], added_us = shift_us + step_us, added_us + step_us
            records["ts"][row] = ts = ts + step_us
            last_us, high_us[number] = max(last_us, ts), max(high_us[number], ts)
            high_seq[number] = max(high_seq[number], seqs[at])
        return steps

    def note_arrivals(self, series: Array, table: SeriesTable, elapsed_ms: int) -> None:
        if self.shifts_us:
            arrived = [table.series[number] for number in np.unique(series).tolist()]
            for each in arrived if self.files else table.series:
                self.files[each.file_id] = elapsed_ms, self.shifts_us.get(each.process, 0)

    def shift_us(self, file_ids: Collection[int]) -> int:
        """What may be added to the watermark of an agent that reads these files."""
        files = [self.files[file_id] for file_id in file_ids if file_id in self.files]
        newest_ms = max((arrived_ms for arrived_ms, _ in files), default=0)
        return min((us for arrived_ms, us in files if newest_ms - arrived_ms < _IDLE_MS), default=0)


_HIGHEST = ("high_seq", "high_us")


def _runs_steadily(last_us: int, times_us: Array) -> bool:
    gaps_us = np.diff(times_us, prepend=last_us)
    return last_us >= 0 and 0 <= gaps_us.min() <= gaps_us.max() <= LONGEST_PAUSE_US


def _fate(ts: int, next_us: int | None, last_us: int, is_back: bool, is_doubted: bool) -> int:
    is_first = last_us < 0
    if not (is_first or is_back) and ts - last_us <= LONGEST_PAUSE_US:
        return KEEP
    if next_us is None:
        # A job may take long to start, and a process's first record should not have to wait.
        return KEEP if is_first and not is_doubted else WAIT
    is_followed = -LONGEST_PAUSE_US <= next_us - ts <= MAX_FIRST_EXEC_US
    return KEEP if is_followed and (is_first or abs(next_us - ts) <= abs(next_us - last_us)) else MISDATED
