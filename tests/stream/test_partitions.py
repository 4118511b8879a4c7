"""However the work is split, ordered and interrupted, the rows are those of one undisturbed process."""

from contextlib import closing
from unittest import mock

import pytest

from laterank.local.pipeline import Stages
from laterank.producers.simulator.spec import JobSpec
from laterank.producers.simulator.write_files import write_job
from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.stream.match.collectives import Collectives
from laterank.stream.stage_options import StageOptions
from tests.support.stages import START_MS, Partitioned, Views, frame, judge_frames, record

JOBS = {
    "pipeline": {"gpus": 16, "tensor": 2, "pipeline": 2, "microbatches": 4, "gradients": "zero"},
    "lossy and skewed": {"gpus": 16, "gradients": "overlap", "layers": 6, "loss": 0.3, "skew_s": 5},
    "experts": {"gpus": 16, "experts": 4, "layers": 1, "verbose": True, "dump_every_s": 0.5},
}


def frames_of(paths, poll_bytes):
    with closing(Tailer(paths, SourceOptions(job="job"), follow=False, poll_bytes=poll_bytes)) as tailer:
        while not tailer.finished:
            yield tailer.poll()


@pytest.mark.parametrize("layout", JOBS)
def test_three_partitions_with_restarts_give_the_rows_of_one(layout, tmp_path):
    spec = JobSpec(
        **JOBS[layout], gpus_per_host=4, duration_s=40, fault="slow_gpu", onset_s=14, debug_log="init"
    )
    write_job(spec, tmp_path)
    whole = judge_frames(*(each for frames in frames_of([tmp_path], 8 << 20) for each in frames))

    fleet = Partitioned(3, seed=1, restart_share=0.3)
    hosts = [list(frames_of(sorted(tmp_path.glob(f"*sim-0{n}*")), 40_000 * n)) for n in range(1, 5)]
    for turn in range(max(map(len, hosts)) + 8):
        polled = [frames[turn] if turn < len(frames) else [] for frames in hosts]
        fleet.tick(turn / 2, {0: polled[0] + polled[3], 1: polled[1], 2: polled[2]})

    assert len(whole.pages()) == 1
    for view in ("rank_windows", "scores", "transfers", "incidents", "jobs", "members"):
        assert fleet.views[view] == whole[view], view


def test_a_window_waits_for_a_peers_record_without_lining_up_the_others_twice():
    def lines(rank, seqs):
        # Rank 1 writes each record 0.3 s later, and so its fourth in the next window.
        return [record(rank, seq, 0.4 + 0.5 * seq + 0.3 * rank, 1000 + 500 * rank) for seq in seqs]

    stages, views = Stages(StageOptions()), Views()
    with mock.patch("laterank.stream.match.stage.Collectives", wraps=Collectives) as lining_up:
        views.add(stages.feed([frame("all", lines(0, range(4)) + lines(1, range(3)), 2.1)], START_MS))
        assert (lining_up.call_count, views["rank_windows"]) == (0, [])
        views.add(stages.feed([frame("all", lines(1, [3]))], START_MS))
    assert [row["late_us"] for row in views["rank_windows"] if row["rank"] == 0] == [4 * 500]
