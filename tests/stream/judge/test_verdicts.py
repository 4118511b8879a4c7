"""Each verdict, its evidence and the life of its incident, on simulated jobs."""

import json
from itertools import pairwise

import pytest

from laterank.producers.simulator.decoded import ground_truth
from laterank.producers.simulator.spec import JobSpec
from laterank.stream.stage_options import StageOptions
from tests.support.stages import frame, judge_frames, record, simulate

SLOW_GPU = {"fault": "slow_gpu", "factor": 1.5, "onset_s": 20, "duration_s": 50}
THREE_D = {"gpus": 32, "tensor": 4, "pipeline": 2, "microbatches": 4, "layers": 2}


def culprits(spec):
    return [(each.host, each.pid) for each in ground_truth(JobSpec(**spec)).culprits]


def evidence(incident):
    return json.loads(incident["evidence"])


def test_the_score_can_be_checked_by_hand():
    # Steps of 250 ms, in which three ranks wait 50 ms for the fourth.
    lines = [
        record(rank, seq, seq / 4, 10_000 if rank == 2 else 60_000, nranks=4)
        for seq in range(80)
        for rank in range(4)
    ]
    views = judge_frames(frame("all", lines))
    last = {row["host"]: (row["score"], row["own_us"]) for row in views["scores"]}
    assert last.pop("host2") == pytest.approx((0.2, 1_920_000), rel=1e-3)
    assert all(value == pytest.approx((0, 1_520_000), rel=1e-3) for value in last.values())
    [page] = views.pages()
    assert (page["opened_at"] - page["onset_at"]).total_seconds() == pytest.approx(8, abs=0.3)
    assert page["gpu_hours_per_hour"] == pytest.approx(0.8, rel=1e-3)
    assert views["jobs"][0]["gpu_hours_lost"] == pytest.approx(0.8 * 20 / 3600, rel=0.03)


def test_the_chain_leads_from_the_culprit_through_its_victims():
    spec = THREE_D | SLOW_GPU | {"culprits": [21]}
    [page] = simulate(**spec).pages()
    first, *later = evidence(page)["chain"]
    assert [(page["host"], page["pid"])] == [(first["host"], first["pid"])] == culprits(spec)
    assert any(step["pid"] != page["pid"] for step in later)


def test_two_slow_gpus_each_keep_their_full_score_and_get_an_incident():
    spec = SLOW_GPU | {"culprits": [1, 6]}
    pages = simulate(**spec).pages()
    assert sorted((page["host"], page["pid"]) for page in pages) == sorted(culprits(spec))
    true_share = ground_truth(JobSpec(**spec)).culprits[0].lost_share
    assert [page["score"] for page in pages] == pytest.approx([true_share] * 2, abs=0.03)


@pytest.mark.parametrize(
    "layout", [{"gpus": 16}, {"gpus": 32, "tensor": 8}, {"gpus": 16, "pipeline": 2, "microbatches": 4}]
)
def test_a_slow_host_is_one_incident(layout):
    spec = layout | SLOW_GPU | {"fault": "slow_host", "factor": 1.8, "onset_s": 24}
    [page] = simulate(**spec).pages()
    assert sorted((each["host"], each["pid"]) for each in page["suspects"]) == sorted(culprits(spec))


@pytest.mark.parametrize(
    ("fault", "verbose", "kind"),
    [("slow_gpu", True, "gpu"), ("late_cpu", True, "cpu"), ("late_cpu", False, "unknown")],
)
def test_verbose_records_tell_a_late_cpu_from_a_slow_gpu(fault, verbose, kind):
    [page] = simulate(**SLOW_GPU | {"fault": fault, "verbose": verbose}).pages()
    assert evidence(page)["kind"] == kind


def test_an_incident_resolves_once_after_recovery_and_keeps_its_evidence():
    views = simulate(**SLOW_GPU | {"end_s": 50, "duration_s": 120})
    [page] = views.pages()
    assert page["resolution"] == "recovered"
    assert 80 <= (page["resolved_at"] - views["jobs"][0]["started_at"]).total_seconds() <= 92
    assert (page["ended_at"] - page["onset_at"]).total_seconds() == pytest.approx(30, abs=3)
    assert page["score"] > 0.2
    assert [row["verdict"] for row in views["incidents"]] == [views["jobs"][0]["verdict"]] == ["late_rank"]


def test_thresholds_are_settings():
    assert not simulate(StageOptions(page_score=0.5), **SLOW_GPU).pages()
    [page] = simulate(StageOptions(page_after_s=20), **SLOW_GPU).pages()
    assert (page["opened_at"] - page["onset_at"]).total_seconds() >= 16


@pytest.mark.parametrize("window", [0.5, 5])
def test_other_window_lengths_find_the_same_culprit(window):
    [page] = simulate(StageOptions(window=window), **SLOW_GPU).pages()
    assert [(page["host"], page["pid"])] == culprits(SLOW_GPU)


def test_a_slow_nic_is_narrowed_to_the_gpu_that_the_slow_transfers_share():
    spec = (
        THREE_D
        | SLOW_GPU
        | {"gpus": 64, "tensor": 8, "fault": "slow_nic", "factor": 4, "transfer_share": 0.3}
    )
    [page] = simulate(**spec).pages()
    assert page["verdict"] == "slow_link"
    assert [(page["host"], page["pid"])] == culprits(spec)
    slow = evidence(page)["slow_transfers"][0]
    assert slow["busbw_gbs"] == pytest.approx(slow["expected_gbs"] / 4, rel=0.15)


def test_a_slow_nic_that_cannot_be_narrowed_lists_its_suspects():
    spec = SLOW_GPU | {"gpus": 32, "tensor": 8, "fault": "slow_nic", "factor": 4}
    [page] = simulate(**spec).pages()
    assert (page["verdict"], page["host"], len(page["suspects"])) == ("slow_link", None, 4)
    assert culprits(spec)[0] in [(each["host"], each["pid"]) for each in page["suspects"]]


def test_a_slow_fabric_blames_no_host():
    [page] = simulate(**THREE_D | SLOW_GPU | {"fault": "slow_fabric", "factor": 3}).pages()
    assert (page["verdict"], page["host"], page["suspects"]) == ("fabric", None, [])


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        (THREE_D | {"disturbances": ["heavy_stage"], "unevenness": 0.25}, "heavy_stage"),
        ({"disturbances": ["rotating_laggard"], "unevenness": 0.25, "step_s": 1}, "rotating"),
        ({"disturbances": ["rank0_checkpoints"], "pause_s": 15, "pause_every_s": 40}, "checkpoints"),
    ],
)
def test_imbalance_says_which_kind_and_pages_nobody(spec, kind):
    views = simulate(**spec, duration_s=100)
    assert {(row["verdict"], evidence(row)["kind"], row["pages"]) for row in views["incidents"]} == {
        ("imbalance", kind, False)
    }


@pytest.mark.parametrize(
    ("spec", "advice"), [({"loss": 0.9}, "dump interval"), ({"duration_s": 3}, "for longer")]
)
def test_never_healthy_while_blind(spec, advice):
    [job] = simulate(**spec)["jobs"]
    assert job["verdict"] == "insufficient_data"
    assert advice in job["missing"]


@pytest.mark.parametrize(("every_steps", "pause_s"), [(10, 2), (20, 2), (400, 30)])
def test_rank_0s_checkpoints_are_one_imbalance_that_names_it_however_often_they_come(every_steps, pause_s):
    pauses = {"disturbances": ["rank0_checkpoints"], "pause_every_s": every_steps / 2, "pause_s": pause_s}
    [incident] = simulate(batch_s=20, duration_s=max(100, 2 * every_steps), **pauses)["incidents"]
    assert (incident["verdict"], evidence(incident)["kind"]) == ("imbalance", "checkpoints")
    assert "for sim-01 pid" in incident["summary"]


def test_a_fault_that_keeps_coming_back_pages_three_times_and_never_for_the_same_time():
    bursts = {"factor": 2.5, "burst_s": 9, "burst_every_s": 45, "end_s": 270, "duration_s": 340}
    pages = sorted(simulate(**SLOW_GPU | bursts, gpus=4).pages(), key=lambda page: page["opened_at"])
    assert [page["resolution"] for page in pages] == ["recovered"] * 3
    assert all(later["onset_at"] > earlier["ended_at"] for earlier, later in pairwise(pages))
    # The last holds four bursts.
    assert (pages[-1]["ended_at"] - pages[-1]["onset_at"]).total_seconds() == pytest.approx(144, abs=4)
    assert pages[-1]["gpu_hours_lost"] == pytest.approx(4 * pages[0]["gpu_hours_lost"], rel=0.25)


@pytest.mark.parametrize(
    ("fault", "verdict", "blind_spots"),
    [("slow_gpu", "insufficient_data", ["unseen_waiting"]), ("all_slow", "healthy", [])],
)
def test_longer_steps_in_an_unrecorded_all_to_all_are_healthy_only_if_nobody_is_late(
    fault, verdict, blind_spots
):
    spec = SLOW_GPU | {"fault": fault, "duration_s": 90, "step_s": 0.6, "jitter": 0.01}
    views = simulate(**spec, gpus=4, experts=4, layers=2, nccl_version="2.28")
    [job] = views["jobs"]
    assert (job["verdict"], list(job["blind_spots"]), views.pages()) == (verdict, blind_spots, [])


def test_a_send_between_two_ranks_at_the_start_is_no_sign_of_lost_records():
    lines = [
        record(rank, 0, 0, 500, nranks=8, op=op, peer=1 - rank) for rank, op in enumerate(["Send", "Recv"])
    ]
    lines += [record(rank, seq, seq / 4, 10_000, nranks=8) for seq in range(120) for rank in range(8)]
    [job] = judge_frames(frame("all", lines))["jobs"]
    assert (job["verdict"], "lost_records" in job["blind_spots"]) == ("healthy", False)


def test_two_hosts_that_an_unrecorded_all_to_all_ties_are_not_named():
    views = simulate(**SLOW_GPU, gpus=32, experts=16, layers=2, culprits=[11], nccl_version="2.28")
    assert ([job["verdict"] for job in views["jobs"]], views.pages()) == (["insufficient_data"], [])


@pytest.mark.parametrize("dump_every_s", [7, 10, 30])
def test_a_gpu_between_two_rare_dumps_has_not_stopped_reporting(dump_every_s):
    options = StageOptions(dump_interval_s=dump_every_s)
    views = simulate(options, gpus=16, step_s=1, duration_s=10 * dump_every_s, dump_every_s=dump_every_s)
    assert [(job["verdict"], job["blind_spots"]) for job in views["jobs"]] == [("healthy", [])]
    assert not any("stopped reporting" in (row["missing"] or "") for row in views.raw("jobs"))
