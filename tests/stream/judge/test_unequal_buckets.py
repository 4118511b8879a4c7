"""Jobs whose layers differ in work and whose gradient buckets differ in size."""

from itertools import cycle, islice

import pytest

from laterank.stream.judge.size_cycle import SizeCycle
from tests.support.ddp import SLOW_RANK, ddp_job
from tests.support.stages import record, simulate

MB = 1 << 20


def cycle_after(sizes_mb, window_ops):
    found, sizes, ops = SizeCycle(), iter(sizes_mb), cycle(window_ops)
    while window := [round(size * MB) for size in islice(sizes, next(ops))]:
        found.add(len(window), sum(window), len({size for size in window if size >= MB}) > 1)
    return found


@pytest.mark.parametrize("window_ops", [[1], [1, 2, 2], [3, 5, 4, 1]])
@pytest.mark.parametrize("step", [[1, 26, 27, 25, 26, 27, 140], [30] * 12 + [200], [9, 40] * 5 + [77]])
def test_the_cycle_is_the_buckets_of_one_step(step, window_ops):
    barriers = [0.001] * 9
    assert cycle_after(barriers + step * 14, window_ops).ops == len(step)


def test_a_collective_of_a_checkpoint_does_not_change_the_cycle():
    assert cycle_after([5, 9, 20] * 8 + [0.001] + [5, 9, 20] * 8, [1, 2]).ops == 3


def test_nor_does_one_in_a_job_whose_windows_hold_several_steps():
    step = [25, 28, 31, 34]
    assert cycle_after(step * 150 + [0.001] * 2 + step * 300, [19, 18, 20, 19, 18]).ops == 4


def test_a_cycle_that_the_windows_only_hint_at_is_not_sure():
    found = cycle_after(([20, 20, 30] * 4 + [48]) * 40, [17, 9])
    assert (found.ops < 13, found.sure_ops) == (True, 26)


def test_a_lag_that_no_bucket_shows_to_drop_is_not_called_healthy():
    spec = {"seed": 12000129, "gpus": 16, "gradients": "overlap", "layers": 8, "layer_spread": 0.2}
    spec |= {"step_s": 0.608, "transfer_share": 0.07, "jitter": 0.012, "duration_s": 45}
    assert simulate(**spec)["jobs"][0]["verdict"] == "healthy"
    assert simulate(**spec, fault="slow_gpu", factor=1.21)["jobs"][0]["verdict"] != "healthy"


def test_equal_sizes_that_change_once_are_no_buckets():
    found = cycle_after([20] * 30 + [60] * 30, [2, 3])
    assert (found.ops, found.has_buckets) == (1, False)


def test_a_lasting_fault_in_long_steps_is_paged_with_its_cost():
    views = ddp_job(30, 30, slower=1.3, slow_steps=range(16, 30))
    [page] = views.pages()
    assert (page["pid"], page["score"]) == (100 + SLOW_RANK, pytest.approx(1 - 1 / 1.3, abs=0.03))


@pytest.mark.parametrize(("step_s", "microbatches"), [(1, 1), (1, 4), (10, 4), (40, 1)])
def test_a_gpu_that_is_slower_by_a_percent_and_for_one_step_is_healthy(step_s, microbatches):
    views = ddp_job(step_s, 40, microbatches=microbatches, slower=1.5, slow_steps=[20])
    assert ([job["verdict"] for job in views["jobs"]], views.pages()) == (["healthy"], [])


@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_a_lag_that_every_queued_bucket_shows_again_is_counted_once(microbatches):
    slight, grave = (
        ddp_job(1, 30, microbatches=microbatches, slower=slower, slow_steps=range(30))
        for slower in (1.015, 1.25)
    )
    [page] = grave.pages()
    assert (slight.pages(), page["pid"]) == ([], 100 + SLOW_RANK)
    assert page["score"] == pytest.approx(1 - 1 / 1.25 / 1.015, abs=0.08)


def test_a_long_step_is_reported_whole():
    [job] = ddp_job(30, 12)["jobs"]
    assert job["step_us"] == pytest.approx(27.5e6, rel=0.05)


@pytest.mark.parametrize("senders", [2, 8])
@pytest.mark.parametrize("at_step", [2, 55])
def test_one_exchange_between_pairs_makes_no_pipeline(senders, at_step):
    def exchange(step, at_s):
        ranks = range(senders if step == at_step else 0)
        return [record(r, 0, at_s, 900, nranks=8, op=("Send", "Recv")[r % 2], peer=r ^ 1) for r in ranks]

    views = ddp_job(1, 90, slower=1.4, slow_steps=range(40, 90), after_step=exchange)
    [page] = views.pages()
    assert (page["pid"], page["resolution"]) == (100 + SLOW_RANK, "job_ended")
    assert list(views["jobs"][0]["blind_spots"]) == []


def test_waiting_in_the_few_records_of_an_old_plugin_is_no_slow_fabric():
    views = ddp_job(2, 150, slower=1.3, slow_steps=range(70, 150), single_slot=True, dump_every_s=5)
    assert ([job["verdict"] for job in views["jobs"]], views.pages()) == (["insufficient_data"], [])


def test_longer_steps_of_gpus_that_something_unrecorded_lines_up_are_not_healthy():
    [job] = ddp_job(1, 70, slower=1.4, slow_steps=range(40, 70), lined_up=True)["jobs"]
    assert (job["verdict"], list(job["blind_spots"])) == ("insufficient_data", ["unseen_waiting"])


def test_two_ranks_that_exchange_in_every_step_make_no_pipeline_of_the_job():
    def exchange(step, at_s):
        return [record(r, step, at_s, 900, nranks=8, op=("Send", "Recv")[r], peer=r ^ 1) for r in (0, 1)]

    [page] = ddp_job(1, 70, slower=1.4, slow_steps=range(40, 70), after_step=exchange).pages()
    assert page["pid"] == 100 + SLOW_RANK
