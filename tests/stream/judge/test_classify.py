"""Who is named, on simulated jobs that are easily misjudged."""

import pytest

from laterank.producers.simulator.decoded import ground_truth
from laterank.producers.simulator.spec import JobSpec
from tests.support.stages import simulate

SLOW_GPU = {"fault": "slow_gpu", "factor": 1.6, "onset_s": 20, "duration_s": 40}
PIPELINE = {"gpus": 16, "gpus_per_host": 4, "pipeline": 4, "microbatches": 4, "layers": 1}


def named(views):
    return [(page["host"], page["pid"]) for page in views.pages()]


def culprits(spec):
    return [(each.host, each.pid) for each in ground_truth(JobSpec(**spec)).culprits]


def test_rank_0_is_paged_for_a_slowdown_that_comes_and_goes():
    spec = SLOW_GPU | {"culprits": [0], "factor": 2, "burst_s": 5, "duration_s": 90}
    views = simulate(**spec)
    assert named(views) == culprits(spec)
    assert [row["verdict"] for row in views["incidents"]] == ["late_rank"]


@pytest.mark.parametrize("fault", [{"duration_s": 30}, SLOW_GPU])
def test_a_pipeline_without_send_and_recv_names_nobody_and_is_not_healthy(fault):
    views = simulate(nccl_version="2.28", **PIPELINE, **fault)
    assert views["incidents"] == []
    assert {(job["verdict"], "send_recv" in job["blind_spots"]) for job in views["jobs"]} == {
        ("insufficient_data", True)
    }


def test_gpus_tied_by_an_unrecorded_all_to_all_are_paged_as_their_host():
    spec = SLOW_GPU | {"gpus": 16, "experts": 4, "layers": 1, "nccl_version": "2.28"}
    [(host, _)] = culprits(spec)
    assert named(simulate(**spec)) == [(host, None)]


def test_cpus_that_run_ahead_and_drift_apart_page_nobody():
    assert simulate(gpus=16, cpu_share=2, run_ahead=True, step_s=0.2, duration_s=60).pages() == []


def test_without_a_past_the_page_gives_bounds_that_hold_the_cost():
    spec = {"fault": "slow_gpu", "factor": 1.3, "gradients": "overlap", "layers": 12, "duration_s": 24}
    [page] = simulate(**spec).pages()
    assert page["score_low"] <= ground_truth(JobSpec(**spec)).lost_share <= page["score_high"]
    assert f"{page['score_low'] * 100:.0f} to {page['score_high']:.0%} of the time" in page["summary"]


@pytest.mark.parametrize("onset_s", [3, 5, 8])
def test_a_fault_that_begins_before_the_job_has_a_past_is_paged(onset_s):
    spec = {"gpus": 16, "tensor": 4, "gradients": "zero", "fault": "slow_gpu", "onset_s": onset_s}
    assert named(simulate(**spec, duration_s=24)) == culprits(spec)


def test_hybrid_sharding_over_two_hosts_is_not_taken_for_a_pipeline():
    spec = {"gpus_per_host": 4, "gradients": "hybrid", "fault": "late_cpu", "culprits": [1], "factor": 1.5}
    views = simulate(**spec, duration_s=30)
    assert (named(views), views["jobs"][0]["blind_spots"]) == (culprits(spec), [])


def test_two_slow_gpus_that_are_each_others_only_replica_are_both_paged():
    spec = SLOW_GPU | {"gpus": 16, "tensor": 8, "gradients": "zero", "culprits": [2, 10]}
    assert sorted(named(simulate(**spec))) == culprits(spec)


@pytest.mark.parametrize("skew_s", [0, 15], ids=["one clock", "other hosts end the job alone"])
def test_a_small_cost_from_the_start_is_neither_paged_nor_called_healthy(skew_s):
    views = simulate(seed=5, gpus=32, fault="slow_gpu", factor=1.09, step_s=0.2, duration_s=40, skew_s=skew_s)
    assert (views.pages(), views["jobs"][0]["verdict"]) == ([], "insufficient_data")


def test_the_single_slot_hides_overlap_so_lateness_from_the_start_proves_nothing():
    job = {"gpus": 2, "gradients": "fsdp", "layers": 8, "grouped": 4, "transfer_share": 0.08}
    views = simulate(**job, nccl_version="2.28", duration_s=24)
    assert (views.pages(), views["jobs"][0]["verdict"]) == ([], "insufficient_data")


def test_a_slow_host_that_has_most_of_the_gpus_is_named():
    spec = {"gpus": 12, "fault": "slow_host", "culprits": [0], "factor": 1.4, "step_s": 0.2, "duration_s": 20}
    assert {host for host, _ in named(simulate(**spec))} == {host for host, _ in culprits(spec)}


def test_a_gpu_without_peers_that_was_always_slow_is_not_called_healthy():
    spec = {"gpus": 2, "pipeline": 2, "microbatches": 4, "culprits": [0], "factor": 1.18, "duration_s": 30}
    views = simulate(fault="slow_gpu", **spec)
    [job] = views["jobs"]
    assert (views.pages(), job["verdict"]) == ([], "insufficient_data")
    assert "no peer" in job["missing"]
    assert [job["verdict"] for job in simulate(**spec | {"culprits": []})["jobs"]] == ["healthy"]


def test_a_slow_host_that_has_most_of_the_gpus_is_not_taken_for_more_work():
    spec = {
        "gpus": 12,
        "fault": "slow_host",
        "culprits": [0],
        "factor": 1.15,
        "onset_s": 20,
        "duration_s": 36,
    }
    [page] = simulate(step_s=0.2, **spec).pages()
    assert (page["host"], page["score"]) == ("sim-01", pytest.approx(0.12, abs=0.02))


def test_host_mates_that_may_only_wait_for_a_slower_gpu_are_no_suspects():
    spec = {"seed": 10000009, "gpus": 16, "experts": 8, "gradients": "fsdp", "grouped": 4, "layers": 1}
    spec |= {"layer_spread": 1, "cpu_share": 2.6, "transfer_share": 0.06, "require_kernel_timing": True}
    spec |= SLOW_GPU | {"fault": "slow_cpu"}
    [page] = simulate(**spec).pages()
    [(host, _)] = culprits(spec)
    assert [(each["host"], each["pid"]) for each in page["suspects"]] == [(host, None)]
