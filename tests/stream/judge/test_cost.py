"""How much a late GPU costs, with a past and without."""

import numpy as np
import pytest

from laterank.stream.judge.cost import assess, attribute, job_pace
from laterank.stream.judge.past import Past
from tests.support.layouts import layout_of, sample_of

FOUR = layout_of([[0, 1, 2, 3]])
CALM = sample_of([0.1] * 4)
LATE = {"inside": [0.1, 0.7, 0.7, 0.7], "LATE": [0.6, 0, 0, 0]}


def assessed(sample, past):
    return assess(FOUR, attribute(FOUR, np.zeros(4, int), sample, past, 0.05), past, 0.05)


def past_of(*samples):
    past = Past()
    for sample in samples:
        found = assessed(sample, past)
        shares = {"own": found.own, "late": found.waiting.late, "excess": found.excess}
        past.learn(*job_pace(sample), shares | {"estimate": found.estimate})
    return past


def test_with_a_past_the_cost_is_the_lengthening_of_the_steps():
    found = assessed(sample_of(ops=8, **LATE), past_of(*[CALM] * 6))
    assert (found.low[0], found.score[0], found.high[0]) == pytest.approx((0.2, 0.2, 0.2))
    assert not found.score[1:].any()


def test_waiting_that_has_not_lengthened_the_steps_is_free():
    assert assessed(sample_of(**LATE), past_of(*[CALM] * 6)).score[0] == 0


def test_more_work_for_everyone_is_not_put_down_to_a_gpu_that_is_a_little_late():
    sample = sample_of([0.1, 0.16, 0.16, 0.16], ops=5, LATE=[0.06, 0, 0, 0])
    assert assessed(sample, past_of(*[sample_of([0.16] * 4)] * 6)).score[0] == pytest.approx(0)


def test_a_pause_in_the_past_does_not_hide_a_fault():
    past = past_of(CALM, CALM, CALM, sample_of([0.1] * 4, ops=1), CALM, CALM)
    assert assessed(sample_of(ops=8, **LATE), past).score[0] == pytest.approx(0.2)


def test_without_a_past_much_waiting_gives_wide_bounds():
    found = assessed(sample_of(**LATE), Past())
    assert (found.low[0], found.high[0], found.measured[0]) == pytest.approx((0.15, 0.6, 0))


def test_a_gpu_that_was_always_slow_keeps_its_cost():
    sample = sample_of([0.1, 0.3, 0.3, 0.3], LATE=[0.2, 0, 0, 0])
    found = assessed(sample, past_of(*[sample] * 6))
    assert (found.score[0], found.measured[0]) == pytest.approx((0.2, 0))


def test_a_gpu_that_slows_too_gradually_to_be_seen_against_the_recent_past_has_its_cost():
    def slowed_by(share):
        inside = [0.1, *[0.1 + share] * 3]
        return sample_of(inside, ops=10 * (1 - share), LATE=[share, 0, 0, 0])

    past = past_of(*map(slowed_by, np.linspace(0, 0.2, 200)))
    assert assessed(slowed_by(0.2), past).score[0] == pytest.approx(0.2, abs=0.03)
