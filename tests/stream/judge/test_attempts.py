"""Which processes are compared with which."""

import pytest
from msgspec.structs import replace

from laterank.local.pipeline import Stages
from laterank.model.frames import Frame
from laterank.stream.judge.pipeline_stages import pipeline_stages
from laterank.stream.stage_options import StageOptions
from tests.support import hangs
from tests.support.stages import START_MS, Views, frame, judge_frames, record


def pair(comm, from_s, pids=(100, 101), seconds=12):
    return [
        record(rank, seq, from_s + seq / 4, 10_000, comm=comm, host="pod", pid=pid)
        for seq in range(seconds * 4)
        for rank, pid in enumerate(pids)
    ]


def test_parts_that_a_later_communicator_joins_become_one_attempt():
    lines = pair("0xa", 0, (1, 2)) + pair("0xb", 0, (3, 4)) + pair("0xc", 6, (1, 3), seconds=6)
    assert [
        (job["attempt"], job["gpus"], job["records"]) for job in judge_frames(frame("all", lines))["jobs"]
    ] == [("0xa", 4, 240)]


def test_a_requeue_that_reuses_host_names_and_pids_is_a_new_attempt():
    views = judge_frames(frame("all", pair("0xa", 0), 50), frame("all", pair("0xb", 100), file_id=2))
    assert [(job["attempt"], job["verdict"]) for job in views["jobs"]] == [
        ("0xa", "healthy"),
        ("0xb", "healthy"),
    ]


def test_a_new_communicator_in_the_same_file_is_not():
    views = judge_frames(frame("all", pair("0xa", 0), 50), frame("all", pair("0xb", 100)))
    assert [job["attempt"] for job in views["jobs"]] == ["0xa"]


def test_an_older_attempt_that_turns_up_later_is_still_judged():
    views = judge_frames(frame("all", pair("0xa", 500), 520), frame("all", pair("0xb", 0, (7, 8))))
    assert [(job["records"], job["late_records"]) for job in views["jobs"]] == [(96, 0), (96, 0)]


def both_ways(*pairs):
    return [("pp", *ends) for pair in pairs for ends in (pair, pair[::-1])]


@pytest.mark.parametrize(
    ("lanes", "stages"),
    [
        (both_ways((0, 1), (1, 2), (2, 3)), {10: 0, 11: 1, 13: 3}),
        (both_ways((0, 1), (1, 2), (2, 3), (3, 0)), {10: 0, 11: 1, 13: 3}),
        ([("pp", rank, (rank + 1) % 4) for rank in range(4)], {}),
        (both_ways((0, 1), (0, 2), (0, 3)), {}),
    ],
    ids=["pipeline", "interleaved", "ring attention", "star"],
)
def test_stages_follow_from_who_sends_to_whom_even_past_an_unseen_rank(lanes, stages):
    assert pipeline_stages(lanes, {("pp", 0): 10, ("pp", 1): 11, ("pp", 3): 13}) == stages


def logs(ranks, calls):
    """Two pairs, in a world that makes no call. Its id is the least, and so names the attempt of the logs."""
    text = "".join(
        hangs.init(range(4), "0xa", [rank])
        + hangs.init(range(rank // 2 * 2, rank // 2 * 2 + 2), f"0xb{rank // 2}", [rank])
        + hangs.calls(rank, calls, 2, f"0xb{rank // 2}")
        for rank in ranks
    )
    return [text]


def records(ranks, from_s, comm):
    place = {"host": "gpu-01", "comm": comm}
    return [
        record(at, seq, from_s + seq / 4, 10_000, pid=4100 + rank, **place)
        for seq in range(8)
        for at, rank in enumerate(ranks)
    ]


def attempts_after(*frames):
    """Each frame comes ten seconds after the one before."""
    stages, views = Stages(StageOptions()), Views()
    for number, each in enumerate(frames):
        for at_s in (0, 6):
            tick = each if not at_s else Frame(replace(each.header, chunks=[]), b"")
            views.add(stages.feed([tick], START_MS + (10 * number + at_s) * 1000))
    return [(job["attempt"], job["gpus"]) for job in views["jobs"]]


def test_the_row_of_the_logs_goes_though_the_records_come_a_part_at_a_time():
    frames = [
        frame("all", logs(range(4), 100), 0, kind="debug", file_id=2, caught_up=True),
        frame("all", records((0, 1), 1, "0xb0"), 10, caught_up=True),
        frame("all", records((2, 3), 11, "0xb1") + records((0, 2), 11, "0xc"), 20, caught_up=True),
    ]
    assert [name for name, _ in attempts_after(*frames[:2])] == ["0xb0", "log-0xa"]
    assert attempts_after(*frames) == [("0xb0", 4)]


@pytest.mark.parametrize("order", [1, -1], ids=["logs first", "records first"])
def test_logs_and_records_that_are_shipped_in_turn_are_one_attempt(order):
    frames = [
        frame("one", logs((0, 1), 3), kind="debug", file_id=2),
        frame("other", records((0, 1), 1, "0xb0")),
    ]
    assert attempts_after(*frames[::order]) == [("0xb0", 2)]
