"""The simulated timings obey what is known of real collectives, and the ground truth matches them."""

from collections import Counter, defaultdict
from itertools import pairwise
from statistics import mean, median
from typing import get_args

import numpy as np
import pytest

from laterank.model.frames import END_US
from laterank.producers.simulator.cluster import Cluster
from laterank.producers.simulator.decoded import batches, ground_truth
from laterank.producers.simulator.engine import Engine
from laterank.producers.simulator.program import OPS
from laterank.producers.simulator.spec import DEMO, Disturbance, JobSpec

LAYOUTS = {
    "two": {"gpus": 2},
    "overlap": {"gradients": "overlap"},
    "fsdp": {"gradients": "fsdp", "gpus": 16},
    "unlike-layers": {"gradients": "fsdp", "layer_spread": 1},
    "fsdp-one-layer": {"gradients": "fsdp", "layers": 1},
    "tensor": {"gpus": 16, "tensor": 4, "gradients": "zero"},
    "short-pipeline": {"gpus": 4, "pipeline": 4, "microbatches": 2},
    "3d": {"gpus": 16, "tensor": 2, "pipeline": 4, "microbatches": 6, "layers": 1, "scalar_sync": True},
    "experts": {"experts": 4, "gpus_per_host": 2, "layers": 1},
    "hybrid": {"gpus_per_host": 4, "gradients": "hybrid", "microbatches": 2},
    "interleaved": {"pipeline": 4, "chunks": 2, "microbatches": 4, "layers": 1, "gradients": "overlap"},
    "two-interleaved": {"gpus": 2, "pipeline": 2, "chunks": 3, "microbatches": 2, "layers": 1},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def records(spec, batch_s=1.0):
    rows = []
    for batch in batches(spec, batch_s=batch_s):
        for table in batch.rows.values():
            rows += table.set_column(
                table.column_names.index("ts"), "ts", table["ts"].cast("int64")
            ).to_pylist()
    return rows


def collectives(rows):
    found = defaultdict(list)
    for row in rows:
        if row["peer"] is None:
            found[row["comm"], row["op"], row["seq"]].append(row)
    return list(found.values())


def steps(spec):
    return list(Engine(Cluster(spec)).steps())


def stop_us(row):
    return row["ts"] - row["dump_delay_us"]


@every_layout
def test_ranks_finish_together_and_not_before_the_last_arrives(layout):
    spec = JobSpec(duration_s=2, verbose=True, fault="slow_gpu", require_kernel_timing=True, **layout)
    rows = records(spec)
    assert min(row["queue_us"] for row in rows) >= 0
    assert min(row["dump_delay_us"] for row in rows) >= 0
    for group in collectives(rows):
        assert sorted(row["rank"] for row in group) == list(range(group[0]["nranks"]))
        assert len({row["bytes"] for row in group}) == 1
        stops = [stop_us(row) for row in group]
        assert min(stops) > max(stop_us(row) - row["exec_us"] for row in group)
        assert max(stops) - min(stops) <= 2 + 0.01 * min(row["exec_us"] for row in group)


@every_layout
def test_a_step_takes_as_long_as_asked(layout):
    for step_s in (0.05, 60):
        run = steps(JobSpec(step_s=step_s, duration_s=10 * step_s, **layout))
        assert (run[-1].began_s - run[1].began_s) / (len(run) - 2) == pytest.approx(step_s, rel=0.06)


@pytest.mark.parametrize("name", ["short-pipeline", "3d", "interleaved", "two-interleaved", "experts"])
def test_no_lane_ends_before_its_other_end_began(name):
    engine = Engine(Cluster(JobSpec(fault="slow_gpu", **LAYOUTS[name])))
    program, step = engine.program, next(engine.steps())
    lanes = defaultdict(list)
    for record in np.flatnonzero(program.is_p2p):
        member = engine.cluster.members[program.member[record]]
        op, ends = OPS[program.op[record]], (member.rank, program.peer[record])
        lanes[op, member.comm.id, ends if op == "Send" else ends[::-1]].append(record)
    assert lanes
    for _, comm, route in list(lanes):
        sends, receives = lanes["Send", comm, route], lanes["Recv", comm, route]
        assert program.bytes[sends].tolist() == program.bytes[receives].tolist()
        assert (step.stopped_s[sends] > step.started_s[receives]).all()
        assert (step.stopped_s[receives] > step.started_s[sends]).all()


@pytest.mark.parametrize(("chunks", "bubble"), [(1, 3 / 11), (2, 3 / 19), (4, 3 / 35)])
def test_a_pipeline_has_the_textbook_bubble(chunks, bubble):
    spec = JobSpec(
        gpus=4, pipeline=4, chunks=chunks, microbatches=8, transfer_share=0.001, jitter=0, spread=0
    )
    engine = Engine(Cluster(spec))
    step, program = next(engine.steps()), engine.program
    waiting_s = np.maximum.reduceat(step.stopped_s - step.started_s, program.first_record)
    assert waiting_s[program.slot_gpu == 0].sum() / step.after.gpu_s[0] == pytest.approx(bubble, abs=0.02)


@pytest.mark.parametrize(("layer_spread", "least", "most"), [(0, 1, 1), (0.5, 7, 8)])
def test_unlike_layers_give_buckets_whose_sizes_and_spacings_repeat_in_each_step(layer_spread, least, most):
    spec = JobSpec(gradients="overlap", layers=8, layer_spread=layer_spread, jitter=0, duration_s=1)
    sizes = [row["bytes"] for row in records(spec) if row["rank"] == 0]
    assert sizes[:8] == sizes[8:16] and least <= len(set(sizes)) <= most
    engine = Engine(Cluster(spec))
    spacings_s = np.diff(next(engine.steps()).enqueued_s[engine.program.gpu == 0])
    assert least <= len(set(spacings_s.round(6))) <= most


def test_where_cpus_run_ahead_the_records_do_not_show_what_the_slowest_costs():
    """This limits every judge: see "What it cannot see" in docs/score.md."""
    spec = JobSpec(gradients="fsdp", layers=8, cpu_share=2, run_ahead=True, jitter=0.005, spread=0)

    def run(slowest, others):
        engine = Engine(Cluster(spec))
        engine._cpu_slowness = np.where(np.arange(spec.gpus) == 3, slowest, others)
        settled = list(engine.steps())[10:50]
        times_us = np.round([np.array([step.started_s, step.stopped_s]) * 1e6 for step in settled])
        return times_us, settled[-1].began_s - settled[0].began_s

    (slight_us, lasted_s), (grave_us, _) = run(1, 0.99), run(1, 0.7)
    assert np.array_equal(slight_us, grave_us)
    costs = [1 - run(others, others)[1] / lasted_s for others in (0.99, 0.7)]
    assert costs == pytest.approx([0.01, 0.3], abs=0.005)


def test_two_sends_to_one_peer_do_not_run_at_once():
    engine = Engine(Cluster(JobSpec(**LAYOUTS["two-interleaved"])))
    program, step = engine.program, next(engine.steps())
    sends = (program.gpu == 0) & (program.op == OPS.index("Send"))
    assert (step.started_s[sends][1:] >= step.stopped_s[sends][:-1]).all()


def test_hybrid_sharding_gathers_within_hosts_and_reduces_across_them_once_a_step():
    rows = records(JobSpec(gpus=12, gpus_per_host=4, gradients="hybrid", microbatches=3, duration_s=0.1))
    seen = Counter((row["op"], row["nranks"], row["nnodes"]) for row in rows)
    assert seen == {
        ("AllGather", 4, 1): 12 * 24,
        ("ReduceScatter", 4, 1): 12 * 12,
        ("AllReduce", 3, 3): 12 * 4,
    }


@pytest.mark.parametrize(
    ("fault", "cpu_share", "cost"),
    [("slow_gpu", 0.2, 0.3), ("slow_cpu", 0.2, 0), ("slow_gpu", 2, 0), ("slow_cpu", 2, 0.3)],
)
def test_only_the_part_that_sets_the_pace_costs_time(fault, cpu_share, cost):
    truth = ground_truth(JobSpec(fault=fault, cpu_share=cpu_share, gradients="overlap"))
    assert truth.lost_share == pytest.approx(cost, abs=0.04)


def test_a_cpu_that_runs_ahead_hides_late_data():
    late = JobSpec(fault="late_cpu", onset_s=5)
    assert ground_truth(late).lost_share > 0.3
    assert ground_truth(late.model_copy(update={"run_ahead": True})).lost_share < 0.01


@pytest.mark.parametrize("factor", [2, 4.5], ids=["short steps", "steps that outlast the burst"])
def test_a_fault_in_bursts_costs_what_the_steps_lost(factor):
    spec = JobSpec(fault="slow_gpu", factor=factor, burst_s=5, burst_every_s=20, duration_s=200)
    run = steps(spec)
    assert {step.began_s % 20 < 5 for step in run if step.faulty} == {True}
    healthy = steps(JobSpec(duration_s=200))
    assert ground_truth(spec).lost_share == pytest.approx(1 - len(run) / len(healthy), abs=0.015)


def test_the_slow_gpu_has_the_shortest_time_and_its_victims_are_late_elsewhere():
    spec = JobSpec(tensor=2, fault="slow_gpu", culprits=[2], duration_s=3)
    pids = [process.pid for process in Cluster(spec).processes]
    late = defaultdict(Counter)
    for group in collectives(records(spec)):
        fastest = min(group, key=lambda row: row["exec_us"])
        if max(row["exec_us"] for row in group) > 2 * fastest["exec_us"]:
            late[fastest["comm_name"]][pids.index(fastest["pid"])] += 1
    assert late["tensor"].most_common(1)[0][0] == 2
    assert set(late["data"]) == {2, 3}


def test_overlap_hides_a_slow_fabric():
    def cost(gradients):
        return ground_truth(JobSpec(gpus=16, layers=8, gradients=gradients, fault="slow_fabric", factor=2))

    assert cost("overlap").lost_share < cost("blocking").lost_share / 4


@every_layout
@pytest.mark.parametrize("fault", ["slow_gpu", "late_cpu", "all_slow"])
def test_the_true_share_is_what_the_steps_show(layout, fault):
    spec = JobSpec(fault=fault, factor=2, onset_s=5, end_s=15, duration_s=20, **layout)
    lengths = defaultdict(list)
    run = steps(spec)
    for step, following in pairwise(run):
        lengths[step.faulty].append(following.began_s - step.began_s)
    truth = ground_truth(spec)
    assert truth.lost_share == pytest.approx(1 - median(lengths[False]) / median(lengths[True]), abs=0.02)
    assert truth.lost_share > 0.1
    assert 5 <= (truth.onset_at - spec.start).total_seconds() < 5.6
    assert not run[-1].faulty
    assert truth.pages == (fault != "all_slow")


def test_each_of_two_slow_gpus_keeps_its_full_share():
    truth = ground_truth(JobSpec(fault="slow_gpu", culprits=[1, 6]))
    assert [at.lost_share for at in truth.culprits] == pytest.approx([truth.lost_share] * 2, abs=0.02)


def test_a_slow_host_is_all_of_its_gpus():
    truth = ground_truth(JobSpec(gpus_per_host=4, fault="slow_host", culprits=[5]))
    assert [(at.rank, at.host) for at in truth.culprits] == [(rank, "sim-02") for rank in range(4, 8)]


@pytest.mark.parametrize(("fault", "enqueued_late"), [("late_cpu", True), ("slow_gpu", False)])
def test_verbose_records_tell_a_late_cpu_from_a_slow_gpu(fault, enqueued_late):
    spec = JobSpec(gpus=2, fault=fault, culprits=[1], verbose=True, duration_s=2)
    peer, culprit = sorted(collectives(records(spec))[1], key=lambda row: row["rank"])
    lateness_us = peer["exec_us"] - culprit["exec_us"]
    assert lateness_us > 150_000
    assert (culprit["queue_us"] - peer["queue_us"] < lateness_us / 2) == enqueued_late


def test_a_slow_nic_slows_only_the_transfers_that_cross_it():
    def transfers(**fault):
        fastest = defaultdict(list)
        for group in collectives(records(JobSpec(gpus=16, tensor=4, duration_s=2, **fault))):
            fastest[group[0]["comm"]].append(min(row["exec_us"] for row in group))
        return {comm: median(times) for comm, times in fastest.items()}

    healthy, slow = transfers(), transfers(fault="slow_nic", factor=3)
    assert sorted(round(slow[comm] / healthy[comm]) for comm in healthy) == [1] * 7 + [3]
    assert ground_truth(JobSpec(gpus=16, tensor=4, fault="slow_nic")).verdict == "slow_link"
    assert ground_truth(JobSpec(gpus=16, fault="slow_nic")).verdict == "fabric"


@every_layout
def test_a_stall_is_silence_from_live_processes(layout):
    spec = JobSpec(fault="stall", onset_s=2, duration_s=10, **layout)
    *live, end = batches(spec)
    assert [bool(batch.rows) for batch in live[:2] + live[4:]] == [True] * 2 + [False] * 6
    assert len(live[-1].watermarks[0].alive) == spec.gpus
    assert end.watermarks[0].event_us == END_US


@pytest.mark.parametrize("name", get_args(Disturbance))
def test_a_disturbance_costs_time_and_deserves_no_page(name):
    calm = JobSpec(gpus=16, pipeline=2, microbatches=2, duration_s=30, pause_every_s=10)
    disturbed = calm.model_copy(update={"disturbances": [name]})
    assert len(steps(disturbed)) < len(steps(calm))
    assert not ground_truth(disturbed).pages


def test_watermarks_hold_under_skew_and_batching_changes_nothing():
    spec = JobSpec(gpus_per_host=2, gradients="fsdp", skew_s=5, loss=0.2, duration_s=5, dump_every_s=0.7)
    watermark_us = 0
    for batch in batches(spec, batch_s=0.3):
        if batch.rows:
            assert batch.rows["collectives"]["ts"].cast("int64").to_numpy().min() >= watermark_us
        watermark_us = batch.watermarks[0].event_us
    rows = records(spec, 0.3)
    assert rows == records(spec, 100)
    for pid in {row["pid"] for row in rows}:
        times = [row["ts"] for row in rows if row["pid"] == pid]
        assert times == sorted(times)
    firsts = {row["host"]: row["ts"] for row in reversed(rows)}.values()
    assert max(firsts) - min(firsts) > 2e6


def test_lost_records_are_a_share_of_the_same_job():
    whole = JobSpec(gradients="fsdp", duration_s=10)

    def kept(spec):
        return {(row["member"], row["op"], row["seq"], row["exec_us"]) for row in records(spec)}

    everything, half = kept(whole), kept(whole.model_copy(update={"loss": 0.5}))
    assert half < everything
    assert len(half) / len(everything) == pytest.approx(0.5, abs=0.04)


def test_gpus_differ_a_little_and_lastingly():
    times = defaultdict(list)
    for row in records(JobSpec(spread=0.05, jitter=0)):
        times[row["rank"]].append(row["exec_us"])
    assert all(max(own[1:]) < 1.01 * min(own[1:]) for own in times.values())
    assert max(map(mean, times.values())) > 1.2 * min(map(mean, times.values()))


def test_one_communicator_of_16384_ranks():
    tables = [
        batch.rows["collectives"] for batch in batches(JobSpec(gpus=16_384, duration_s=0.1)) if batch.rows
    ]
    ranks = np.concatenate([table["rank"].to_numpy() for table in tables])
    assert sorted(ranks.tolist()) == list(range(16_384))
    assert tables[0]["nnodes"][0].as_py() == 2048


def test_the_demo_is_small_and_has_one_culprit():
    assert sum(len(table) for batch in batches(DEMO) for table in batch.rows.values()) < 150_000
    truth = ground_truth(DEMO)
    assert (truth.verdict, len(truth.culprits)) == ("late_rank", 1)
