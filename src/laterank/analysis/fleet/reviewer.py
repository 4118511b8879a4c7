"""Concludes what needs the whole store, which the stages do not have: baselines and other jobs.

It reads only stored rows and event times, so several sinks may do it at once, and again after a crash.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from laterank.analysis.baselines.catalog import load_runs
from laterank.analysis.diagnosis.stored_attempts import Span
from laterank.analysis.fleet.culprit_table import add_missing_culprits, update_culprits, waiting_for_upgrade
from laterank.analysis.fleet.faults import MEMORY
from laterank.sinks.background import repeat, start_thread
from laterank.store.client import Store

_POLL_S, _REVIEW_S = 2.0, 30.0
# How far back a new process looks for jobs that the one before it may have left unreviewed.
_FIRST_LOOK_BACK_S = 86_400
# An insert becomes visible some time after its rows got their `stored_at`.
_INSERT_S = 10
_SPAN_OF_JOBS = """
SELECT min(coalesce(started_at, updated_at)) AS since, max(updated_at) AS until
FROM stored_jobs WHERE job IN {jobs:Array(String)} HAVING count() > 0
"""
_CHANGED = """
SELECT groupUniqArray(job) AS jobs, min(updated_at) AS since, max(updated_at) AS until
FROM stored_jobs WHERE stored_at >= now() - toIntervalSecond({age_s:UInt32}) HAVING count() > 0
"""


def review_jobs(store: Store, jobs: Sequence[str]) -> None:
    """For jobs that were just stored whole."""
    if load_runs(store):
        # Imported late, because it brings in the whole diagnosis.
        from laterank.analysis.fleet.baseline_incidents import BaselineJudge

        BaselineJudge(store).review(jobs)
    for row in store.rows(_SPAN_OF_JOBS, {"jobs": list(jobs)}):
        update_culprits(store, Span(**row))


class Reviewer:
    """For a service. It reviews the jobs that have changed since it last looked."""

    def __init__(self, store: Store) -> None:
        # Imported late, as in `review_jobs`.
        from laterank.analysis.fleet.baseline_incidents import BaselineJudge

        self._store, self._baselines = store, BaselineJudge(store)
        self._reviewed_s: float | None = None
        self._seen_incidents = 0

    @waiting_for_upgrade()
    def step(self, now_s: float) -> None:
        age_s = _FIRST_LOOK_BACK_S if self._reviewed_s is None else now_s - self._reviewed_s
        if age_s >= _REVIEW_S:
            for row in self._store.rows(_CHANGED, {"age_s": round(age_s + _INSERT_S)}):
                self._baselines.review(row["jobs"])
                # A backlog may have brought many hours of a job at once.
                update_culprits(self._store, Span(row["since"] - MEMORY / 4, row["until"]))
            self._reviewed_s = now_s
        # Every process sees to the incidents that it stores. Those of one that died wait for a review.
        incidents = self._store.inserted_rows["incidents"]
        if incidents != self._seen_incidents or age_s >= _REVIEW_S:
            add_missing_culprits(self._store)
            self._seen_incidents = incidents


@contextmanager
def reviewing(store: Store) -> Iterator[None]:
    """Reviews in the background while the context is open."""
    reviewer, stop = Reviewer(store), threading.Event()
    thread = start_thread(
        repeat, lambda: reviewer.step(time.monotonic()), _POLL_S, stop, "the review across jobs"
    )
    try:
        yield
    finally:
        stop.set()
        # A store that hangs must not hold up the exit.
        thread.join(1)
