"""A GPU that is slow from the start against hosts that drift apart, on made-up own time."""

import numpy as np
import pytest

from laterank.stream.judge import constants, drift


def own_time(gpus=16, samples=12):
    """GPU 0 leads all others by 0.4."""
    own = np.random.default_rng(1).normal(0.5, 0.01, (gpus, samples))
    own[0] += 0.4
    return own


def drifts(own):
    leads = drift.leads_of(own, 0)
    return drift.wandering(leads) > constants.WANDERING_PART, drift.built_up(leads)


@pytest.mark.parametrize("gpus", [2, 16, 2048])
def test_a_constant_lead_is_no_drift(gpus):
    assert drifts(own_time(gpus)) == (False, False)


def test_victims_at_other_levels_and_a_single_pause_are_no_drift():
    own = own_time()
    own[1:4] += 0.2
    own[7, 5] += 0.4
    assert drifts(own) == (False, False)


def test_a_peer_that_catches_up_for_a_while_is_drift():
    own = own_time()
    own[5, 4:8] += 0.2
    assert drifts(own) == (True, False)


def test_a_peer_that_was_level_at_first_is_drift():
    own = own_time()
    own[5, 0] += 0.3
    assert drifts(own) == (False, True)


@pytest.mark.parametrize(
    ("periods", "started_unevenly", "left_out"),
    [
        ([1, 1, 1, 3, 1, 1], False, 0),
        ([1, 1, 1, 3, 1, 1], True, 1),
        ([3, 1.5, 1, 1, 1, 1], False, 2),
        ([0.7, 0.7, 1, 1, 1, 1], False, 2),
        ([0.7] * 6 + [1] * 7, False, 4),
    ],
    ids=["a pause", "a late starter", "a warm-up", "an early fault", "a past"],
)
def test_only_the_first_samples_are_unsettled(periods, started_unevenly, left_out):
    settled = drift.settled(np.array(periods, float), started_unevenly)
    assert settled.tolist() == [at >= left_out for at in range(len(periods))]


def test_lateness_is_steady_through_a_pause_but_not_while_it_grows():
    assert drift.is_steady(np.array([0.2, 0.21, 0.9, 0.19, 0.2, 0.2]))
    assert not drift.is_steady(np.array([0.02, 0.06, 0.1, 0.14, 0.18, 0.22]))
