"""Slow links on simulated jobs: who is named, what it costs, and when it ends."""

import pytest

from laterank.producers.simulator.decoded import ground_truth
from laterank.producers.simulator.spec import JobSpec
from tests.support.stages import simulate

SLOW_NIC = {"fault": "slow_nic", "factor": 5, "onset_s": 20, "duration_s": 50, "transfer_share": 0.3}
PIPELINE = {"gpus": 16, "gpus_per_host": 4, "tensor": 4, "pipeline": 2, "microbatches": 2, "layers": 2}
RAILS = {"gpus": 16, "gpus_per_host": 4, "tensor": 4, "layers": 2}


def lost_gpu_hours(spec):
    lasted_s = spec.get("end_s", spec["duration_s"]) - spec["onset_s"]
    return ground_truth(JobSpec(**spec)).lost_share * lasted_s * spec["gpus"] / 3600


def test_two_slow_links_are_two_incidents_that_share_one_cost():
    spec = PIPELINE | SLOW_NIC | {"culprits": [1, 14]}
    views = simulate(**spec)
    culprits = [(at.host, at.pid) for at in ground_truth(JobSpec(**spec)).culprits]
    assert sorted((row["host"], row["pid"]) for row in views["incidents"]) == culprits
    in_sum = sum(row["gpu_hours_lost"] for row in views["incidents"])
    assert in_sum == pytest.approx(views["jobs"][0]["gpu_hours_lost"])
    assert in_sum == pytest.approx(lost_gpu_hours(spec), rel=0.15)


@pytest.mark.parametrize("extra", [{}, {"gradients": "overlap", "layers": 6}, {"grouped": 4}])
def test_a_slow_nic_is_one_incident_with_the_cost_that_the_steps_show(extra):
    spec = RAILS | SLOW_NIC | extra
    [incident] = simulate(**spec)["incidents"]
    assert incident["verdict"] == "slow_link"
    assert " in data runs at " in incident["summary"]
    assert incident["score"] == pytest.approx(ground_truth(JobSpec(**spec)).lost_share, abs=0.03)


def test_a_link_that_was_always_slow_has_only_an_upper_bound():
    spec = RAILS | SLOW_NIC | {"onset_s": 0, "gradients": "overlap"}
    [incident] = simulate(**spec)["incidents"]
    assert (incident["verdict"], len(incident["suspects"])) == ("slow_link", 4)
    assert incident["score_low"] == incident["gpu_hours_lost"] == 0
    assert incident["score_high"] >= ground_truth(JobSpec(**spec)).lost_share
    assert "costs up to" in incident["summary"]


def test_a_repaired_link_ends_when_it_was_repaired():
    spec = RAILS | SLOW_NIC | {"end_s": 50, "duration_s": 100}
    [incident] = simulate(**spec)["incidents"]
    assert incident["resolution"] == "recovered"
    assert (incident["ended_at"] - incident["onset_at"]).total_seconds() == pytest.approx(30, abs=3)
    assert incident["gpu_hours_lost"] == pytest.approx(lost_gpu_hours(spec), rel=0.15)


def test_a_group_is_stored_as_one_transfer_at_its_real_bandwidth():
    def busbw_gbs(**extra):
        return max(row["busbw_gbs"] for row in simulate(duration_s=4, **extra)["transfers"])

    assert busbw_gbs(grouped=4) == pytest.approx(busbw_gbs(), rel=0.02)


@pytest.mark.parametrize("cause", [{"fault": "all_slow"}, {"fault": "slow_cpu", "culprits": [9]}])
def test_waiting_in_an_interleaved_pipeline_is_no_slow_link(cause):
    layout = {"gpus": 16, "gpus_per_host": 4, "pipeline": 4, "chunks": 3, "microbatches": 8, "layers": 1}
    views = simulate(**layout, **cause, cpu_share=2.5, step_s=1, factor=2, onset_s=20, duration_s=45)
    assert {row["verdict"] for row in views.pages()} <= {"late_rank"}


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(
            {"gpus": 12, "gpus_per_host": 4, "grouped": 2, "step_s": 0.13, "disturbances": ["size_change"]},
            id="part of a group has the size that the whole had",
        ),
        pytest.param(
            {"gpus": 2, "gradients": "fsdp", "layers": 8, "grouped": 4, "nccl_version": "2.28"}
            | {"transfer_share": 0.08, "fault": "all_slow", "factor": 2, "onset_s": 20},
            id="the only record of a group was timed on the CPU",
        ),
    ],
)
def test_the_way_that_groups_are_recorded_is_no_slow_link(spec):
    assert not {row["verdict"] for row in simulate(**spec, duration_s=60).pages()} & {"slow_link", "fabric"}


def test_gpus_on_fast_links_are_not_late_beside_those_on_slow_ones():
    layout = {"gpus": 32, "tensor": 4, "pipeline": 2, "gradients": "overlap", "layers": 2, "microbatches": 2}
    views = simulate(**layout | SLOW_NIC, seed=24, step_s=0.87, culprits=[8, 17], spread=0.008)
    assert [row["verdict"] for row in views.pages()] == ["slow_link"] * 2


def test_a_slow_nic_that_only_a_pipelines_lanes_cross_is_found():
    layout = {"gpus": 16, "gpus_per_host": 4, "tensor": 2, "pipeline": 4, "microbatches": 16, "layers": 2}
    [page] = simulate(**layout | SLOW_NIC, step_s=0.9, culprits=[9], scalar_sync=True).pages()
    assert (page["verdict"], page["host"]) == ("slow_link", "sim-03")


def test_two_collectives_that_take_equally_long_by_chance_are_no_faster_transfer():
    spec = {"seed": 11000008, "gpus": 16, "gradients": "hybrid", "layers": 2, "layer_spread": 1}
    assert simulate(**spec, step_s=0.12, transfer_share=0.236, jitter=0.0134, duration_s=30).pages() == []


def test_clocks_that_differ_are_not_waited_for_once_every_host_has_shown_the_slow_link():
    spec = {"seed": 12000020, "gpus": 16, "tensor": 8, "layers": 2, "skew_s": 10, "end_s": 55}
    views = simulate(**spec | SLOW_NIC | {"duration_s": 70})
    assert [page["verdict"] for page in views.pages()] == ["slow_link"]
