"""Cutting running totals into samples of the same steps."""

import numpy as np
import pytest

from laterank.stream.judge.measure import COUNTER, INSIDE, OPS, ROWS, WALL, Totals, shares_of
from laterank.stream.judge.steps import Steps

COHORT, LIVE = np.zeros(2, int), np.ones(2, bool)


def totals_after(*windows):
    """Each window has both GPUs' positions. Every collective takes 100 ms, and 30 ms of that inside NCCL."""
    totals, before = Totals(), np.zeros(2)
    totals.restart(LIVE)
    for positions in map(np.array, windows):
        amounts = np.zeros((ROWS, 2))
        amounts[[OPS, WALL, INSIDE]] = np.outer([1, 100_000, 30_000], positions - before)
        totals.add(amounts, np.arange(2), positions, 16)
        before = positions
    return totals


def test_a_host_whose_clock_is_ahead_is_cut_at_the_same_collective():
    totals = totals_after((20, 5), (40, 25))
    assert totals.cut(COHORT, LIVE, 1, 0)[[OPS, INSIDE]].tolist() == [[25, 25], [750_000, 750_000]]
    assert totals.cut(COHORT, LIVE, 1, 0) is None


def test_a_gpu_that_is_heard_of_late_is_compared_over_the_steps_that_the_others_did_before():
    totals, live = totals_after((20, 20), (40, 40)), np.ones(3, bool)
    totals.cut(COHORT, LIVE, 1, 0)
    totals.restart(np.array([False, False, True]))
    amounts = np.zeros((ROWS, 3))
    amounts[[OPS, WALL]] = [[20], [2_000_000]]
    totals.add(amounts, np.arange(3), np.array([60, 60, 20]), 16)
    assert totals.cut(np.zeros(3, int), live, 1, 0)[OPS].tolist() == [20, 20, 20]


def test_a_sample_holds_whole_steps():
    assert totals_after((6, 6)).cut(COHORT, LIVE, 8, 0) is None
    assert totals_after((6, 6), (19, 19)).cut(COHORT, LIVE, 8, 0)[OPS].tolist() == [16, 16]


def test_a_gpu_that_has_stopped_holds_nobody_back():
    sample = totals_after((20, 5), (40, 5)).cut(COHORT, np.array([True, False]), 1, 0)
    assert sample[OPS].tolist() == [40, 0]
    assert shares_of(sample, COHORT)[1] == pytest.approx([0.7, np.nan], nan_ok=True)


def test_the_moments_of_the_dumps_do_not_change_own_time():
    sample = np.zeros((ROWS, 2))
    sample[OPS], sample[WALL], sample[[INSIDE, COUNTER]] = 3, [2e6, 3e6], 500_000
    assert shares_of(sample, COHORT)[1] == pytest.approx([0.8, 0.8])


def test_saved_steps_that_do_not_say_when_each_series_began_take_all_to_have_begun_together():
    assert Steps(series={"windows": np.array([7, 3])}).series["windows_before"].tolist() == [0, 0]
