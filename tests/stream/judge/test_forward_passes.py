"""Counting a long step's buckets from the times at which they were written."""

from itertools import accumulate, groupby

import numpy as np
import pytest

from laterank.stream.judge.forward_passes import ForwardPasses

WINDOW_S = 2


def after(spacings_s, dump_every_s=1, recorded_every=1):
    """Takes the time from each collective to the next."""
    dumped_s = [-(-at // dump_every_s) * dump_every_s for at in accumulate(spacings_s, initial=100)]
    records = list(enumerate(dumped_s))[::recorded_every]
    forward, (before, before_s) = ForwardPasses(), records[0]
    for _, window in groupby(records[1:], lambda record: record[1] // WINDOW_S):
        window = list(window)
        (_, first_s), (last, last_s) = window[0], window[-1]
        times_s = {"first_us": first_s, "last_us": last_s, "lap_us": last_s - before_s}
        row = {name: at * 1e6 for name, at in times_s.items()} | {
            "ops": len(window),
            "lap_ops": last - before,
        }
        forward.add({name: np.array([value]) for name, value in row.items()}, 0, last, 1.0)
        before, before_s = last, last_s
    return forward


@pytest.mark.parametrize("step", [[16, 8], [17, 6, 6], [8, *[0.7] * 11], [6, 0.1, 0.1, 0.6]])
def test_buckets_are_counted_by_the_gap_that_recurs(step):
    assert after(step * 8).ops_in_step == len(step)


def test_a_pause_does_not_change_the_count():
    assert after([6, 2] * 5 + [30, 2] + [6, 2]).ops_in_step == 2


def test_collectives_whose_records_were_lost_are_counted():
    assert after(([10] + [0.5] * 23) * 6, recorded_every=4).ops_in_step == 24


@pytest.mark.parametrize(
    ("spacings_s", "dump_every_s"),
    [
        pytest.param([3.3] * 20 + [5.6] * 20, 1, id="a slowdown"),
        pytest.param(([2] * 19 + [12]) * 5, 1, id="checkpoints"),
        pytest.param([2.5] * 40, 1, id="steps between the dumps"),
        pytest.param([0.25] * 200, 5, id="rare dumps"),
    ],
)
def test_other_gaps_make_no_step(spacings_s, dump_every_s):
    assert after(spacings_s, dump_every_s).ops_in_step == 1


def test_after_a_first_gap_the_next_is_awaited_until_it_is_overdue():
    forward = after([1] * 11 + [9] + [1] * 3)
    assert forward.ops_in_step == 1
    assert (forward.may_yet_be_found(11), forward.may_yet_be_found(30)) == (True, False)
