"""The sequential test, on made-up lateness."""

import numpy as np
import pytest

from laterank.stream.judge import decide


def strength(lateness, steps_in_sample=4):
    gpus = len(lateness)
    by_lot = np.full(gpus, float(gpus) ** -steps_in_sample)
    return decide.weigh(lateness[None], by_lot, 0.05, decide.threshold(gpus, 2e6), 4)


def one_late(pattern, gpus=8):
    lateness = np.zeros((gpus, len(pattern)))
    lateness[3] = [0.2 * (sign == "x") for sign in pattern]
    return lateness


@pytest.mark.parametrize(
    ("pattern", "reached"),
    [
        ("..........xxxx", True),
        ("...........xxx", False),
        ("..xxx.......xxx.......xxx", True),
        ("..x.....x.....x.....x.....x.....x", True),
        ("..x.........x.........x.........x.........x", False),
    ],
    ids=["lasting", "too short", "5 s in every 20", "2 s in every 12", "single pauses"],
)
def test_what_adds_up(pattern, reached):
    assert (strength(one_late(pattern))[0] >= 1).tolist() == [reached and gpu == 3 for gpu in range(8)]


def test_the_run_begins_at_the_onset():
    assert strength(one_late("x" + "." * 20 + "xxxxxx"))[1][3] == 6


def test_a_fault_needs_longer_where_others_take_turns():
    lateness = np.zeros((8, 40))
    lateness[np.arange(30) % 8, np.arange(30)] = 0.2
    lateness[3, 30:] = 0.2
    assert strength(lateness[:, :34], 1)[0][3] < 1 <= strength(lateness, 1)[0][3]


def test_victims_that_are_late_with_the_culprit_do_not_pass_for_chance():
    lateness = np.zeros((8, 14))
    lateness[:4, -4:] = 0.2
    assert strength(lateness)[0][0] >= 1


def test_errors_of_measurement_beside_a_far_later_gpu_do_not_pass_for_chance():
    lateness = 4 * one_late("..xx...xx...xx...xx")
    for gpu, sample in zip([0, 1, 2, 4, 5, 6, 7, 0], np.flatnonzero(lateness[3]), strict=True):
        lateness[gpu, sample] = 0.3
    assert strength(lateness)[0][3] == strength(4 * one_late("..xx...xx...xx...xx"))[0][3]


@pytest.mark.parametrize("gpus", [2, 8, 64])
def test_laggards_drawn_by_lot_do_not_reach_the_threshold(gpus):
    last = np.random.default_rng(gpus).integers(gpus, size=400)
    lateness = 0.2 * (last == np.arange(gpus)[:, None])
    assert max(strength(lateness[:, max(end - 48, 0) : end], 1)[0].max() for end in range(2, 400)) < 1


def test_the_threshold_grows_with_the_number_of_tests_in_the_budget():
    assert decide.threshold(16_384, 2e6) - decide.threshold(8, 2e6) == pytest.approx(np.log(2048))
