"""Workloads in which GPUs keep each other waiting by design, with and without a fault."""

import numpy as np
import pytest

from tests.support.workloads import Workload

SLOW = 5


def named(views):
    return [(page["host"], page["pid"]) for page in views.pages()]


def experts(hot_from_step=None, slow_from_step=None, slowness=1.3):
    job, tokens = Workload(), np.ones(8)
    for step in range(50):
        tokens[SLOW] *= 1.6 if step == hot_from_step else 1
        job.slowness[SLOW] *= slowness if step == slow_from_step else 1
        size_bytes = np.tile(tokens, (8, 1)) * 1e8
        job.compute(0.4)
        job.all_to_all(size_bytes)
        job.compute(0.4 * tokens)
        job.all_to_all(size_bytes.T)
        job.compute(0.02)
        job.all_reduce()
    return job.judged()


@pytest.mark.parametrize("step", [0, 25])
def test_a_gpu_whose_experts_get_more_tokens_is_an_imbalance(step):
    [incident] = experts(hot_from_step=step)["incidents"]
    assert (incident["verdict"], incident["pages"]) == ("imbalance", False)
    assert incident["summary"].startswith("The experts of host1 pid 105 get more tokens")
    assert incident["score"] == pytest.approx(0.24 / 1.07, abs=0.03)


@pytest.mark.parametrize(("hot_from_step", "slowness"), [(None, 1.3), (0, 1.15)])
def test_a_gpu_with_experts_that_slows_down_is_paged_whatever_its_tokens(hot_from_step, slowness):
    assert named(experts(hot_from_step, 25, slowness)) == [("host1", 105)]


def ring_attention(seed, slow_from_step=None):
    job = Workload(seed=seed)
    for step in range(40):
        job.slowness[SLOW] *= 1.3 if step == slow_from_step else 1
        for _ in range(48):
            job.pass_on_while_computing(0.02)
        job.all_reduce()
    return job.judged()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_slight_lag_that_each_hop_of_a_ring_shows_again_pages_nobody(seed):
    views = ring_attention(seed)
    assert (views.pages(), views["jobs"][0]["blind_spots"]) == ([], ["ring_overlap"])


def test_a_gpu_that_lengthens_the_steps_of_a_ring_is_paged():
    [page] = ring_attention(1, slow_from_step=22).pages()
    assert (page["pid"], page["score"]) == (105, pytest.approx(1 - 1 / 1.3, abs=0.03))


def with_interlude(interlude, at_steps, steps=90):
    """Tensor-parallel pairs. One GPU is slower by 40% from step 50 on."""
    job = Workload()
    for step in range(steps):
        job.slowness[SLOW] *= 1.4 if step == 50 else 1
        if step in at_steps:
            interlude(job)
        forward(job)
        forward(job)
        job.all_reduce()
    return job.judged()


def forward(job):
    for _ in range(3):
        job.compute(0.1)
        job.all_reduce(2)


def rank_0_saves(job):
    job.pause(5, 0)


def evaluate(job):
    for _ in range(50):
        forward(job)


@pytest.mark.parametrize("interlude", [lambda job: job.pause(4 * job.uneven(0.05)), rank_0_saves])
def test_a_pause_just_before_a_fault_does_not_delay_its_page(interlude):
    [page] = with_interlude(interlude, [48], steps=70).pages()
    assert page["pid"] == 105


@pytest.mark.parametrize("interlude", [rank_0_saves, evaluate])
def test_what_interrupts_the_steps_during_a_fault_does_not_change_its_cost(interlude):
    [page] = with_interlude(interlude, [68], steps=100).pages()
    for name in ("score", "score_low"):
        assert page[name] == pytest.approx(1 - 1 / 1.4, abs=0.03)


def test_a_checkpoint_that_each_host_writes_pages_nobody():
    job = Workload()
    for step in range(160):
        if step % 20 == 19:
            job.pause(4, [0, 4])
        job.compute(0.5)
        job.all_reduce()
    assert [incident["verdict"] for incident in job.judged()["incidents"]] == ["imbalance"]


@pytest.mark.parametrize("slow_from_step", [0, 40])
def test_a_slow_host_is_found_among_uneven_batches(slow_from_step):
    job = Workload(ranks=16, per_host=8)
    for step in range(80):
        job.slowness[8:] *= 1.4 if step == slow_from_step else 1
        job.compute(0.8 * job.uneven(0.12))
        job.all_reduce()
    assert {host for host, _ in named(job.judged())} == {"host1"}
