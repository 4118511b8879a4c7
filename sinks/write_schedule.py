"""Decides when a sink writes. An insert costs as much as thousands of rows, so rows wait for more."""

import math

from laterank.model.tables import Rows

# Most of the rows, and nobody waits for them.
BULK_TABLES = frozenset({"collectives", "calls", "rank_windows", "transfers"})
_BULK_WAIT_S, _USUAL_WAIT_S = 8.0, 2.0


class WriteSchedule:
    def __init__(self) -> None:
        self._written_s = -math.inf
        # When to write all but the bulk tables; and all, at the latest and if no more rows come.
        self._small_at_s = self._all_at_s = self._lull_at_s = math.inf

    @property
    def next_s(self) -> float:
        return min(self._small_at_s, self._all_at_s, self._lull_at_s)

    def is_all_due(self, now_s: float) -> bool:
        return now_s >= min(self._all_at_s, self._lull_at_s)

    def add(self, rows: Rows, now_s: float) -> None:
        self._lull_at_s = now_s + _USUAL_WAIT_S
        self._all_at_s = min(self._all_at_s, now_s + _BULK_WAIT_S)
        # Whoever sees an incident, or a job's end, should also see the rows behind it.
        if "incidents" in rows or ("jobs" in rows and _has_ended_job(rows)):
            self._all_at_s = min(self._all_at_s, max(now_s + 0.05, self._written_s + 0.3))
        elif "scores" in rows or "jobs" in rows:
            self._small_at_s = min(self._small_at_s, max(now_s + 0.1, self._written_s + _USUAL_WAIT_S))
        elif rows.keys() - BULK_TABLES:
            self._small_at_s = min(self._small_at_s, now_s + _USUAL_WAIT_S)

    def wrote(self, now_s: float, *, everything: bool) -> None:
        self._written_s, self._small_at_s = now_s, math.inf
        if everything:
            self._all_at_s = self._lull_at_s = math.inf


def _has_ended_job(rows: Rows) -> bool:
    # `conform` leaves out a column that holds only NULLs.
    return "ended_at" in rows["jobs"].column_names
