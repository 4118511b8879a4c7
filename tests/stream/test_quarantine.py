"""A stage that fails on one job's data sets that job aside, and no other job notices."""

import pytest

from laterank.local.pipeline import Stages
from laterank.model.frames import Frame
from laterank.stream.decode.decoder import Decoder
from laterank.stream.decode.stage import DecodeStage
from laterank.stream.judge.results import Results
from laterank.stream.judge.stage import JudgeStage
from laterank.stream.match.stage import MatchStage
from laterank.stream.stage_options import StageOptions
from laterank.stream.window.stage import WindowStage
from tests.support.stages import START_MS, Partitioned, Views, frame, record

SECONDS, BROKEN_SECONDS = 30, (24, 25)
TABLES = ("rank_windows", "scores", "incidents", "jobs")
PLACES = [
    (Decoder, "decode_job"),
    *((stage, "_process_job") for stage in (DecodeStage, WindowStage, MatchStage, JudgeStage)),
]


@pytest.fixture(autouse=True)
def no_job_is_set_aside():
    """Here they are."""


def second_of(job, rank, second, late_us):
    """One rank's frame. Rank 0 is late by `late_us` in each of ten steps."""
    lines = [
        record(rank, 10 * second + n, second + n / 10, 10_000 + late_us * (rank > 0), nranks=4)
        for n in range(10)
    ]
    made = frame(f"agent{rank}", lines, second + 1 if second + 1 < SECONDS else None)
    for part in (*made.header.chunks, *made.header.watermarks):
        part.job = job
    return Frame(made.header, made.text)


def play(monkeypatch, place=None, late_us=40_000, partitions=None):
    now = {"second": 0}
    if place:
        original = getattr(*place)

        def failing(self, job, *arguments):
            names = [job] if isinstance(job, str) else [source.chunks[0].job for source in job.sources]
            if "bad" in names and now["second"] in BROKEN_SECONDS:
                raise ZeroDivisionError("on purpose")
            return original(self, job, *arguments)

        monkeypatch.setattr(*place, failing)
    stages, fleet = Stages(StageOptions()), partitions and Partitioned(partitions, restart_share=0.05)
    views = fleet.views if fleet else Views()
    for now["second"] in range(SECONDS):
        clock_ms = START_MS + 1000 * (now["second"] + 1)
        frames = [
            [second_of(job, rank, now["second"], late_us) for job in ("bad", "good")] for rank in range(4)
        ]
        if fleet:
            fleet.tick(now["second"] + 1, {0: frames[0] + frames[1], 1: frames[2] + frames[3]})
        else:
            views.add(stages.feed([each for pair in frames for each in pair], clock_ms))
    return views


def of_job(views, job):
    return {name: [row for row in views[name] if row["job"] == job] for name in TABLES}


@pytest.fixture(scope="module")
def undisturbed():
    return of_job(play(None, partitions=2), "good")


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place[0].__name__)
def test_the_other_job_gets_the_rows_of_an_undisturbed_run(monkeypatch, place, undisturbed):
    views = play(monkeypatch, place, partitions=2)
    assert undisturbed["incidents"] and of_job(views, "good") == undisturbed

    (event,) = views.raw("events")
    assert (event["job"], event["kind"]) == ("bad", "set_aside") and "on purpose" in event["message"]
    bad = of_job(views, "bad")
    assert [(row["verdict"], row["missing"]) for row in bad["jobs"]] == [("late_rank", event["message"])]
    assert [row["resolution"] for row in bad["incidents"]] == ["no_data"]
    # Every record is stored, or its chunk is in `rejects`.
    stored = sum(row["job"] == "bad" for row in views.raw("collectives"))
    assert stored + 10 * len(views.raw("rejects")) == 4 * 10 * SECONDS


def test_a_job_that_was_healthy_until_then_is_not_called_healthy(monkeypatch):
    views = play(monkeypatch, (MatchStage, "_process_job"), late_us=0)
    assert {row["job"]: row["verdict"] for row in views["jobs"]} == {
        "bad": "insufficient_data",
        "good": "healthy",
    }


def test_the_name_is_watched_again_after_the_job_has_gone_quiet(monkeypatch):
    stages, views = Stages(StageOptions()), Views()
    with monkeypatch.context() as broken:
        broken.setattr(Decoder, "decode_job", lambda *_: 1 / 0)
        views.add(stages.feed([second_of("job", 0, 0, 0)], START_MS))
    assert [row["verdict"] for row in views["jobs"]] == ["insufficient_data"]
    for second in range(SECONDS):
        views.add(stages.feed([second_of("job", rank, second, 0) for rank in range(4)], START_MS + 301_000))
    assert "healthy" in [row["verdict"] for row in views["jobs"]]


def test_a_job_whose_rows_fit_no_table_is_set_aside_alone(monkeypatch, undisturbed):
    add_job = Results.add_job

    def overflowing(self, row):
        is_broken = row["job"] == "bad" and row["verdict"] == "late_rank" and not row["ended_at"]
        add_job(self, row | {"records": 2**70} if is_broken else row)

    monkeypatch.setattr(Results, "add_job", overflowing)
    views = play(monkeypatch)
    assert of_job(views, "good") == undisturbed
    assert [(row["job"], row["kind"]) for row in views.raw("events")] == [("bad", "set_aside")]
