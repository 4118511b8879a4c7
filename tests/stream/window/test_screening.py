"""No single record swamps a figure, and neither does a suspension or a clock that is set back."""

import json
from datetime import UTC, datetime
from unittest import mock

import pytest

from laterank.formats.limits import FREE_DAYS, MAX_RANKS
from laterank.producers.simulator.spec import JobSpec
from laterank.producers.simulator.write_files import write_job
from laterank.stream.window.clock_steps import ClockSteps
from tests.support import formats, hangs
from tests.support.stages import START_US, frame, judge_frames, record
from tests.support.written_job import follow, job_records, read_finished

DAY_US, YEAR_US = 86_400 * 10**6, 365 * 86_400 * 10**6
RANK_0_LATE, SECONDS, RECORDS = (80_000, 0, 0, 0), 20, 400
TIME, SEQ = ("metadata", "dump_timestamp_us"), ("coll_perf", "coll_sn")
DURATION, NRANKS = ("coll_perf", "coll_exec_time_us"), ("header", "n_ranks")
# The first, the last of a window and of a poll, and the very last.
FIRST, INSIDE, LAST = 0, 49, 99


def change(records, field, how):
    for _, each in records:
        each[field[0]][field[1]] = how(each[field[0]][field[1]])


def judged(by_rank):
    lines = [json.dumps(each, separators=(",", ":")) + "\n" for own in by_rank.values() for _, each in own]
    return judge_frames(frame("all", lines))


def figures(views):
    (job,) = views["jobs"]
    seconds = (job["updated_at"] - job["started_at"]).total_seconds()
    numbers = [seconds / SECONDS, job["coverage"], job["gpu_hours_lost"] * 3600 / SECONDS]
    return job["verdict"], job["gpus"], [page["host"] for page in views.pages()], numbers


def assert_alike(views, undisturbed):
    *names, numbers = figures(undisturbed)
    assert names == ["late_rank", 4, ["host0"]]
    assert figures(views) == (*names, pytest.approx(numbers, rel=0.15))


def causes(views):
    return [(row["host"], json.loads(row["detail"])["cause"]) for row in views.raw("events")]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    return {read: read(tmp_path_factory.mktemp("job"), by_rank) for read in (read_finished, follow)}


WRONG = {
    "2099": (TIME, lambda ts: ts + 73 * YEAR_US, "time", [FIRST, INSIDE, LAST]),
    "2001": (TIME, lambda ts: ts - 25 * YEAR_US, "time", [FIRST, INSIDE, LAST]),
    "a number far ahead": (SEQ, lambda seq: seq + 900_000, "seq", [INSIDE, LAST]),
    "a number a little ahead": (SEQ, lambda seq: seq + 500, "seq", [INSIDE]),
    "the number 0": (SEQ, lambda _: 0, "seq", [INSIDE]),
    "a duration of days": (DURATION, lambda _: 11 * DAY_US, "too_long", [FIRST, INSIDE]),
    "a terabyte": (("coll_perf", "coll_msg_size_bytes"), lambda _: 10**12, "too_short", [INSIDE]),
}


@pytest.mark.parametrize(("name", "at"), [(name, at) for name, each in WRONG.items() for at in each[3]])
def test_a_record_that_cannot_be_true_is_stored_counted_and_explained(name, at, undisturbed):
    (field, how, cause, _), by_rank = WRONG[name], job_records(SECONDS, RANK_0_LATE)
    change([by_rank[1][at]], field, how)
    views = judged(by_rank)
    assert_alike(views, undisturbed[read_finished])
    assert [(job["records"], job["late_records"]) for job in views["jobs"]] == [(RECORDS - 1, 1)]
    assert len(views.raw("collectives")) == RECORDS and causes(views) == [("host1", cause)]


@pytest.mark.parametrize("count", [2, 16])
def test_several_misdated_records_in_a_row_do_not_lengthen_the_job(count, undisturbed):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    change(by_rank[1][INSIDE : INSIDE + count], *WRONG["2099"][:2])
    views = judged(by_rank)
    assert figures(views)[3][0] == figures(undisturbed[read_finished])[3][0]
    assert [page["host"] for page in views.pages()] == ["host0"]
    assert views["jobs"][0]["late_records"] == count and causes(views) == [("host1", "time")]


@pytest.mark.parametrize(("field", "how"), [WRONG[name][:2] for name in ("2099", "a number far ahead")])
def test_in_a_live_job_such_a_record_waits_for_the_next(field, how, undisturbed, tmp_path):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    for records in by_rank.values():
        change([records[INSIDE]], field, how)
    views = follow(tmp_path, by_rank)
    assert_alike(views, undisturbed[follow])
    assert views["jobs"][0]["late_records"] == 4


@pytest.mark.parametrize(("at", "comm"), [(FIRST, "0xc0"), (5, "0xother")])
def test_one_record_cannot_make_the_job_larger(at, comm, undisturbed):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    by_rank[1][at][1]["header"] |= {"id": comm, "n_ranks": MAX_RANKS}
    assert_alike(judged(by_rank), undisturbed[read_finished])


@pytest.mark.parametrize("at", [FIRST, INSIDE, LAST])
@pytest.mark.parametrize(
    ("field", "value"),
    [(("metadata", "pid"), 7), (("metadata", "hostname"), "other"), (("header", "rank"), 0)],
)
def test_one_record_cannot_add_a_gpu(at, field, value, undisturbed):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    change([by_rank[1][at]], field, lambda _: value)
    views = judged(by_rank)
    assert_alike(views, undisturbed[read_finished])
    assert len(views["members"]) == 4 and views["jobs"][0]["late_records"] == 1
    assert [cause for _, cause in causes(views)] == ["stranger"]


@pytest.mark.parametrize(
    ("since", "step_us"), [(LAST, 540 * 10**6), (LAST - 1, 73 * YEAR_US), (80, 3600 * 10**6)]
)
def test_a_clock_that_is_set_forward_does_not_lengthen_the_job(since, step_us, tmp_path):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    change(by_rank[1][since:], TIME, lambda ts: ts + step_us)
    views = read_finished(tmp_path, by_rank)
    del by_rank[1][since:]
    assert_alike(views, judged(by_rank))
    assert views.closed_until_s() == SECONDS and views["jobs"][0]["late_records"] == LAST + 1 - since
    assert causes(views) == [("host1", "ahead")]


def test_nor_does_one_that_is_set_forward_long_before_the_end():
    by_rank = job_records(120)
    change(by_rank[1][50:], TIME, lambda ts: ts + 90 * 10**6)
    views = judged(by_rank)
    assert views.closed_until_s() < 132
    assert views["jobs"][0]["missing"].startswith("Records of host1 are not scored, because they are dated")


def test_a_file_whose_records_are_days_apart_is_like_a_missing_one(tmp_path):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    for day, each in enumerate(by_rank[1]):
        change([each], TIME, lambda ts, day=day: ts + day * DAY_US)
    views = read_finished(tmp_path / "with", by_rank)
    del by_rank[1]
    assert figures(views) == figures(read_finished(tmp_path / "without", by_rank))
    assert views.closed_until_s() == SECONDS and views["jobs"][0]["verdict"] == "late_rank"


@pytest.mark.parametrize("read", [read_finished, follow])
@pytest.mark.parametrize("apart_us", [DAY_US, -DAY_US])
def test_records_that_turn_days_apart_do_not_date_the_job(read, apart_us, tmp_path):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    for records in by_rank.values():
        for count, each in enumerate(records[-8:], 1):
            change([each], TIME, lambda ts, count=count: ts + count * apart_us)
    views = read(tmp_path, by_rank)
    assert views.closed_until_s() <= SECONDS and [page["host"] for page in views.pages()] == ["host0"]
    assert {cause for _, cause in causes(views)} == {"time"}


def test_a_job_with_an_hour_between_its_collectives_loses_only_the_last():
    lines = [record(rank, seq, 3600 * seq, 100) for rank in (0, 1) for seq in range(8)]
    assert judge_frames(frame("all", lines))["jobs"][0]["records"] == len(lines) - 2


@pytest.mark.parametrize(("late_s", "misdated"), [(0, 0), (700, 1)])
def test_a_series_that_begins_late_in_a_long_batch_is_checked_against_its_process(late_s, misdated):
    def lines(steps):
        return [record(rank, step, 10 * step, 5000) for step in steps for rank in (0, 1)]

    begins_late = record(0, 0, 791 + late_s, 5000, comm="0xd0", nranks=1)
    later = frame("a", [*lines(range(2, 80)), begins_late, *lines(range(80, 90))])
    with mock.patch.object(ClockSteps, "_follow", autospec=True, side_effect=ClockSteps._follow) as slow_path:
        views = judge_frames(frame("a", lines(range(2)), 10), later)
    assert causes(views) == [("host0", "time")] * misdated
    assert slow_path.call_count == misdated


@pytest.mark.parametrize("until", [25, None])
def test_a_clock_that_is_behind_from_the_start_does_not_lengthen_the_job(until):
    by_rank = job_records(SECONDS)
    change(by_rank[1][:until], TIME, lambda ts: ts - 8 * YEAR_US)
    (job,) = judged(by_rank)["jobs"]
    assert job["started_at"].timestamp() == START_US / 1e6
    assert until or job["missing"].startswith("Records of host1 are dated long before")


def test_a_clock_that_is_ahead_for_a_while_does_not_lengthen_the_job():
    by_rank = job_records(SECONDS, RANK_0_LATE)
    change(by_rank[1][30:60], TIME, lambda ts: ts + 3600 * 10**6)
    first, rest = (
        [json.dumps(each) + "\n" for own in by_rank.values() for _, each in own[part]]
        for part in (slice(25), slice(25, None))
    )
    views = judge_frames(frame("all", first, 5), frame("all", rest))
    assert views.closed_until_s() == SECONDS and [page["host"] for page in views.pages()] == ["host0"]


def with_clock_ahead(folder, host, ahead_us):
    by_file = {
        path: [(0, json.loads(line)) for line in path.read_text().splitlines()]
        for path in folder.rglob("*-pid*.log")
    }
    for path in folder.rglob(f"{host}-pid*.log"):
        change(by_file[path], TIME, lambda ts: ts + ahead_us)
    return by_file


def test_a_host_whose_clock_is_ahead_does_not_hide_a_late_gpu_elsewhere(tmp_path):
    spec = {"gpus": 16, "gpus_per_host": 4, "tensor": 4, "layers": 2, "duration_s": 20}
    write_job(JobSpec(**spec, fault="slow_gpu", culprits=[5], factor=1.8), tmp_path)
    views = judged(with_clock_ahead(tmp_path, "sim-04", 3 * DAY_US))
    assert [page["host"] for page in views.pages()] == ["sim-02"]


@pytest.mark.parametrize("start_ms", range(0, 1000, 250))
@pytest.mark.parametrize("layout", [{"pipeline": 2, "microbatches": 2}, {"step_s": 3}])
def test_such_a_host_is_found_whatever_its_first_window_holds(layout, start_ms, tmp_path):
    start = datetime(2026, 3, 2, microsecond=start_ms * 1000, tzinfo=UTC)
    spec = {"seed": 2, "gpus": 12, "gpus_per_host": 4, "tensor": 2, "layers": 2, "duration_s": 12}
    write_job(JobSpec(**spec | layout, gradients="zero", start=start), tmp_path)
    views = judged(with_clock_ahead(tmp_path, "sim-01", YEAR_US))
    (job,) = views["jobs"]
    assert (job["updated_at"] - start).total_seconds() < 20 and causes(views) == [("sim-01", "ahead")]


@pytest.mark.parametrize("log", ["", hangs.init(range(4))])
def test_a_job_of_which_nothing_could_be_timed_says_so(log):
    lines = [record(rank, seq, seq, 0) for rank in (0, 1) for seq in range(8)]
    logs = formats.frames_of(log.encode()) if log else []
    (job,) = judge_frames(frame("all", lines, 1), *logs, frame("all"), frame("agent"))["jobs"]
    assert job["missing"].startswith("Records of host0 and host1 are not scored, because their duration is 0")


def test_a_rank_that_dumps_its_last_records_only_after_a_suspension_loses_none():
    by_rank = job_records(40, RANK_0_LATE, (20, 3600))
    change(by_rank[1][98:100], TIME, lambda _: START_US + 3620 * 10**6)
    assert judged(by_rank)["jobs"][0]["late_records"] == 0


def test_a_first_number_far_behind_does_not_lower_the_coverage():
    by_rank = job_records(SECONDS)
    change(by_rank[1][:1], SEQ, lambda _: 0)
    assert judged(by_rank)["jobs"][0]["coverage"] == 1


def test_gaps_that_are_usual_for_a_series_lose_no_record():
    frames = [frame("all", [record(0, 5000 * n, n, 100, nranks=1)], n + 0.5) for n in range(12)]
    (job,) = judge_frames(*frames, frame("all"))["jobs"]
    assert (job["records"], job["late_records"]) == (12, 0)


def test_a_hosts_event_is_the_same_whichever_of_its_processes_comes_first():
    frames = [frame("all", [record(rank, seq, seq, 0, host="a") for seq in range(8)], 0) for rank in (0, 1)]
    one, other = (judge_frames(*order, frame("all")).raw("events") for order in (frames, frames[::-1]))
    assert one == other and [row["host"] for row in one] == ["a"]


def test_a_rank_that_could_not_be_timed_is_not_paged():
    by_rank = job_records(SECONDS)
    change(by_rank[1], DURATION, lambda _: 0)
    views = judged(by_rank)
    assert (views.pages(), views["jobs"][0]["verdict"]) == ([], "insufficient_data")
    assert causes(views) == [("host1", "too_short")]
    assert views["jobs"][0]["missing"].startswith(
        "Records of host1 are not scored, because their duration is 0"
    )


@pytest.mark.parametrize("at_s", [4, 20])
def test_a_suspended_job_is_not_charged_for_its_gap(at_s):
    usual, suspended = (judged(job_records(40, RANK_0_LATE, (at_s, gap_s))) for gap_s in (0, 8 * 3600))
    assert len(suspended.pages()) == 1 and suspended["jobs"][0]["late_records"] == 0
    lost = [views["jobs"][0]["gpu_hours_lost"] for views in (suspended, usual)]
    assert lost[0] == pytest.approx(lost[1], rel=0.2)


@pytest.mark.parametrize("read", [read_finished, follow])
@pytest.mark.parametrize(("ranks", "step_s"), [([1], 300), (range(4), 3600)])
def test_a_clock_that_is_set_back_does_not_blind_the_job(read, ranks, step_s, undisturbed, tmp_path):
    by_rank = job_records(SECONDS, RANK_0_LATE)
    for rank in ranks:
        change(by_rank[rank][25:], TIME, lambda ts: ts - step_s * 10**6)
    views = read(tmp_path, by_rank)
    assert_alike(views, undisturbed[read])
    assert views["jobs"][0]["late_records"] == 0
    assert sorted(causes(views)) == [(f"host{rank}", "clock") for rank in ranks]


def test_one_file_cannot_fill_the_store_with_days_but_a_long_job_is_read_whole():
    def days_and_rejects(days, records_a_day):
        times_us = (formats.TS_US - day * DAY_US + n for day in range(days) for n in range(records_a_day))
        text = formats.jsonl(*(formats.record(metadata={"dump_timestamp_us": ts}) for ts in times_us))
        rows = formats.read(text)
        assert len(rows["collectives"]) + len(rows["rejects"]) == days * records_a_day
        return len({row["ts"] // DAY_US for row in rows["collectives"]}), rows["rejects"]

    days, rejects = days_and_rejects(3000, 1)
    assert days < 80 and "too many days" in rejects[0]["reason"]
    assert days_and_rejects(3 * FREE_DAYS, 100) == (3 * FREE_DAYS, [])


def test_one_line_of_a_log_cannot_date_enlarge_or_lengthen_a_hang():
    def outcome(text):
        views = judge_frames(*formats.frames_of(text.encode()), frame("agent"))
        return [(job["gpus"], job["ended_at"]) for job in views["jobs"]], views["incidents"][0][
            "gpu_hours_lost"
        ]

    reports = hangs.timeouts(0, 1, 3)
    assert outcome(reports + hangs.timeout(MAX_RANKS - 1)) == outcome(reports)
    assert outcome(reports + hangs.timeout(1).replace("600021", "9" * 12)) == outcome(reports)
    call, misdated = (f"{at_s}.0 {hangs.calls(0, 1, 4)}" for at_s in (START_US // 10**6, 4_100_000_000))
    log = hangs.init(range(4)) + 3 * call
    assert outcome(log + misdated + reports) == outcome(log + reports)
