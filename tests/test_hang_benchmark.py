"""A few of the hang benchmark's simulated jobs, so that it keeps running and its results keep holding."""

import pytest

from bench.accuracy_jobs import Job, scenario
from bench.hang_sources import SimulatedJob
from bench.hangs import LIVE_SOURCES, MOST_DELAY_S, RECORDS_ALONE, trial

JSON, TEXT, _, WITH_RECORDS, WITH_NVML, _, WITH_ALL, _ = LIVE_SOURCES


@pytest.mark.parametrize("seed", [1, 6, 24, 31, 32])
def test_a_simulated_hang_is_pinned_by_every_source(seed):
    outcomes = trial("stall", seed, [JSON, TEXT])
    assert [each.suspects for each in outcomes] == [outcomes[0].culprits] * 3 != [set()] * 3
    assert all(each.named_s <= MOST_DELAY_S for each in outcomes)
    assert all(each.paged_s <= (130 if each.culprits == {0} else MOST_DELAY_S) for each in outcomes)


def test_a_hang_in_an_all_to_all_is_unknown_to_ras_and_pinned_by_records_or_nvml():
    by_json, by_text, by_records, by_nvml, _ = trial("stall", 5, [JSON, TEXT, WITH_RECORDS, WITH_NVML])
    assert (by_nvml.suspects, by_nvml.named_s <= MOST_DELAY_S) == ({3}, True)
    assert by_json.standing == by_text.standing == ("unknown", "insufficient_data")
    assert (by_json.has_twin, by_records.suspects) == (True, {3})
    assert by_records.named_s <= MOST_DELAY_S < by_records.paged_s


@pytest.mark.parametrize(("seed", "suspects"), [(6, {0, 2}), (16, set()), (109, {2, 6, 10, 14})])
def test_records_name_a_whole_pipeline_or_nobody(seed, suspects):
    assert trial("stall", seed, [RECORDS_ALONE])[0].suspects == suspects


@pytest.mark.parametrize(
    ("seed", "culprit", "live", "by_dumps"), [(6, 2, {0, 2}, {0, 2}), (31, 3, set(), {0, 1, 2, 3})]
)
def test_a_gpu_that_is_stuck_in_a_kernel_gives_a_set_or_nobody(seed, culprit, live, by_dumps):
    outcomes = trial("stuck kernel", seed, [WITH_ALL])
    assert [(each.culprits, each.suspects) for each in outcomes] == [({culprit}, live), ({culprit}, by_dumps)]


def test_where_every_gpu_spins_a_stage_that_only_waits_is_not_named_alone():
    by_counts, by_nvml, _ = trial("stuck kernel", 7_000_025, [JSON, WITH_NVML])
    assert (by_nvml.culprits, by_counts.suspects, by_nvml.suspects) == ({0}, {12}, {0, 4, 8, 12})


def test_a_hang_that_ras_can_pin_has_no_twin():
    assert not SimulatedJob(scenario(Job("stall", "env", 1)).spec, True).has_twin(in_records=False)


@pytest.mark.parametrize("seed", [5, 6])
def test_a_simulated_job_that_pauses_and_finishes_does_not_page(seed):
    assert [each.named_s for each in trial("harmless", seed, [JSON, TEXT, WITH_NVML])] == [None] * 3
