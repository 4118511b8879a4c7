"""When windows close, and when they must not."""

import pytest

from laterank.model.batches import JobProgress
from laterank.model.frames import Frame, FrameHeader, Watermark
from laterank.stream.judge.aftermath import KEPT_MS
from laterank.stream.progress import slowest
from tests.support.stages import Partitioned, frame, record

YEAR_S = 365 * 86400


def second(rank, at_s, clock_s=0, **watermark):
    """What a live tailer sends for one second of a two-rank job in which rank 1 is late."""
    seqs = range(at_s * 4, at_s * 4 + 4)
    lines = [record(rank, seq, seq / 4 + clock_s, 10_000 if rank else 60_000) for seq in seqs]
    return [frame(f"agent{rank}", lines, at_s + 1 + clock_s, caught_up=True, **watermark)]


def run(fleet, seconds, ranks=(0, 1), **options):
    for at_s in seconds:
        fleet.tick(at_s + 1, {rank: second(rank, at_s) for rank in ranks}, **options)


def test_a_window_closes_as_soon_as_the_slowest_source_has_passed_it():
    fleet = Partitioned(2)
    run(fleet, range(8))
    assert fleet.views.closed_until_s() == 8
    run(fleet, range(8, 20), ranks=[0])
    assert fleet.views.closed_until_s() == 8


def test_consumer_lag_never_closes_a_window():
    fleet = Partitioned(2, source_timeout_s=5)
    run(fleet, range(8))
    run(fleet, range(8, 60), ranks=[0], lagging=[1])
    assert fleet.views.closed_until_s() == 8
    run(fleet, range(8, 60), ranks=[1], lagging=[0])
    assert fleet.views.closed_until_s() == 60
    assert {row["wait_us"] for row in fleet.views["rank_windows"] if row["rank"] == 0} == {400_000}


def test_a_silent_tailer_times_out_and_its_backlog_is_stored_and_counted():
    fleet = Partitioned(2, source_timeout_s=5)
    run(fleet, range(4))
    run(fleet, range(4, 30), ranks=[0])
    assert fleet.views.closed_until_s() >= 26
    assert fleet.views["jobs"][0]["verdict"] == "insufficient_data"
    finished = fleet.views["rank_windows"]

    fleet.tick(31, {0: second(0, 30), 1: [each for at_s in range(4, 31) for each in second(1, at_s)]})
    run(fleet, range(31, 34))
    assert [row for row in fleet.views["rank_windows"] if row in finished] == finished
    assert len(fleet.views.raw("collectives")) == 34 * 8
    assert fleet.views["jobs"][0]["late_records"] >= 22 * 4


def test_an_outage_of_kafka_is_no_tailers_silence():
    fleet = Partitioned(2, source_timeout_s=5)
    run(fleet, range(8))
    backlog = {rank: [each for at_s in range(8, 100) for each in second(rank, at_s)] for rank in (0, 1)}
    fleet.tick(100, {0: backlog[0]})
    fleet.tick(101, {1: backlog[1]})
    assert fleet.views.closed_until_s() == 100
    assert fleet.views["jobs"][0]["late_records"] == 0


def test_after_all_tailers_fell_silent_the_first_back_waits_for_the_other():
    fleet = Partitioned(2, source_timeout_s=5)
    run(fleet, range(8))
    run(fleet, range(8, 30), ranks=[])
    for rank in (0, 1):
        fleet.tick(31 + rank, {rank: [each for at_s in range(8, 30) for each in second(rank, at_s)]})
    for at_s in range(30, 40):
        fleet.tick(at_s + 3, {rank: second(rank, at_s) for rank in (0, 1)})
    assert fleet.views.closed_until_s() == 40
    assert fleet.views["jobs"][0]["late_records"] == 0


def test_ranks_that_were_never_heard_from_are_waited_for_but_not_for_ever():
    def whole_file(rank):
        return {rank: [frame(f"agent{rank}", [record(rank, seq, seq, 100 + rank) for seq in range(10)])]}

    patient, alone = Partitioned(2, source_timeout_s=20), Partitioned(2, source_timeout_s=20)
    for at_s in range(25):
        patient.tick(at_s, {0: whole_file(0), 15: whole_file(1)}.get(at_s))
        alone.tick(at_s, {0: whole_file(0)}.get(at_s))
    assert [row["wait_us"] for row in patient.views["rank_windows"]] == [0, 2] * 5
    assert [row["wait_us"] for row in alone.views["rank_windows"]] == [None] * 5
    assert "1 or more ranks" in alone.views["jobs"][0]["missing"]


@pytest.mark.parametrize("clock_s", [YEAR_S, -YEAR_S])
def test_a_clock_that_is_a_year_off_neither_closes_nor_holds_the_others_windows(clock_s):
    fleet, sizes = Partitioned(2), []
    for at_s in range(401):
        fleet.tick(at_s + 1, {0: second(0, at_s), 1: second(1, at_s, clock_s)})
        sizes += [fleet.state_bytes()] * (at_s % 10 == 0)
    own = [row for row in fleet.views["rank_windows"] if row["rank"] == 0]
    assert [row["ops"] for row in own] == [8] * 200
    assert not [page for page in fleet.views.pages() if page["host"] == "host0"]
    assert max(sizes[25:]) < 1.2 * max(sizes[:25])


@pytest.mark.parametrize("partitions", [1, 2])
def test_a_live_job_says_whose_clock_has_gone_ahead(partitions):
    fleet = Partitioned(partitions)
    for at_s in range(150):
        ahead = second(1, at_s, YEAR_S * (at_s >= 10))
        frames = {0: second(0, at_s), 1: ahead} if partitions > 1 else {0: second(0, at_s) + ahead}
        fleet.tick(at_s + 1, frames)
    assert [(row["host"], row["detail"]) for row in fleet.views.raw("events")] == [
        ("host1", '{"cause": "ahead"}')
    ]
    assert fleet.views["jobs"][0]["missing"].startswith("Records of host1 are not scored, because they are")


def test_a_lost_record_holds_a_live_window_only_for_the_dump_interval():
    fleet = Partitioned(2)
    run(fleet, range(7))
    fleet.tick(8, {0: second(0, 7), 1: [frame("agent1", [], 8, caught_up=True)]})
    assert fleet.views.closed_until_s() == 6
    run(fleet, [8])
    assert fleet.views.closed_until_s() == 8


def test_a_finished_job_leaves_no_state_behind():
    fleet = Partitioned(2, source_timeout_s=1)
    fleet.tick(0)
    empty_bytes = fleet.state_bytes()
    run(fleet, range(20))
    assert fleet.state_bytes() > 5 * empty_bytes
    fleet.tick(21, {rank: [frame(f"agent{rank}")] for rank in (0, 1)})
    run(fleet, range(22, 40), ranks=[])
    # For a while a launcher may still report how it ended. The judge's next batch after that drops it.
    later_s = 40 + KEPT_MS // 1000
    fleet.tick(later_s, {0: [frame("agent0")]})
    run(fleet, range(later_s + 1, later_s + 20), ranks=[])
    assert fleet.state_bytes() < empty_bytes + 200
    assert [row["resolution"] for row in fleet.views.pages()] == ["job_ended"]


@pytest.mark.parametrize("seed", range(6))
def test_a_job_known_from_its_debug_logs_loses_no_sums_when_its_backlog_comes(seed):
    fleet = Partitioned(3, seed=seed)
    for at_s in range(4):
        logs_only = FrameHeader(
            agent="agent0", read_at_us=0, watermarks=[Watermark(job="job", event_us=None)]
        )
        fleet.tick(at_s, {0: [Frame(logs_only, b"")]})
    fleet.tick(60, {0: [each for at_s in range(60) for rank in (0, 1) for each in second(rank, at_s)]})
    waits_us = [row["wait_us"] for row in fleet.views["rank_windows"] if row["rank"] == 0]
    assert waits_us == [400_000] * 30


def test_a_live_source_that_has_found_a_new_file_is_no_slow_clock():
    now_ms = 1_800_000_000_000
    sources = [JobProgress(now_ms * 1000, now_ms), JobProgress(0, now_ms - 500)]
    assert slowest(sources, now_ms).event_us == 0


def test_a_frame_from_before_the_first_record_closes_no_window_when_it_is_sent_again():
    fleet = Partitioned(2)
    run(fleet, range(7))
    logs_only = [Watermark(job="job", event_us=None)]
    resent = {
        n: [Frame(FrameHeader(agent=f"agent{n}", read_at_us=0, watermarks=logs_only), b"")] for n in (0, 1)
    }
    fleet.tick(7.5, resent)
    run(fleet, range(7, 12))
    assert {row["ops"] for row in fleet.views["rank_windows"]} == {8}
