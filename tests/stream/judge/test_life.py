"""An attempt's life, from its records, its processes and its reports."""

import random
from datetime import UTC, datetime

import pytest

from laterank.formats.ras.reply_parser import parse_reply
from laterank.model.gpu_reading import GpuReading
from laterank.model.ras_report import RasReport
from laterank.producers.health.ras_watch import RasWatch
from tests.support.hangs import init
from tests.support.ras import as_json, as_text, data_parallel
from tests.support.stages import START_US, Partitioned, frame, judge_frames, record

PROCESSES = [(f"host{rank}", 100 + rank) for rank in range(4)]


def watchdog(rank, at_s):
    time = datetime.fromtimestamp(START_US / 1e6 + at_s, UTC)
    return (
        f"[rank{rank}]:[E{time.month}{time:%d %T}.000000000 ProcessGroupNCCL.cpp:685] [Rank {rank}] Watchdog "
        "caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, Timeout(ms)=10000) "
        "ran for 10021 milliseconds before timing out.\n"
    )


def second_of_work(at_s, ranks=4, comm="0xc0", writers=None):
    return [
        record(rank, seq, seq / 2, 10_000, nranks=ranks, comm=comm)
        for seq in (2 * at_s, 2 * at_s + 1)
        for rank in (range(ranks) if writers is None else writers)
    ]


class LiveJob:
    """One agent follows four ranks, a second at a time. The stages are restarted now and then."""

    def __init__(self, stall_after_s=20):
        self._fleet = Partitioned(1, restart_share=0.05, stall_after_s=stall_after_s, source_timeout_s=5)
        self.views, self.now_s = self._fleet.views, 0

    def work(self, seconds, seen=None, **work):
        for _ in range(seconds):
            self._tick(second_of_work(self.now_s, **work), seen)

    def wait_for_rank(self, slow, seconds):
        """A step takes twice as long, and the other ranks spend the difference waiting."""
        for seq in range(2 * self.now_s, 2 * self.now_s + seconds):
            times_us = [10_000 if rank == slow else 510_000 for rank in range(4)]
            self._tick(
                [record(rank, seq, self.now_s + 0.5, times_us[rank], nranks=4) for rank in range(4)], None
            )

    def idle(self, seconds, **seen):
        for _ in range(seconds):
            self._tick([], seen or None)

    def time_out(self):
        self.write([watchdog(rank, self.now_s) for rank in (0, 1, 3)])

    def write(self, lines):
        log = frame("agent", lines, self.now_s, kind="debug", file_id=self.now_s, caught_up=True)
        log.header.read_at_us = START_US + self.now_s * 10**6
        self._fleet.tick(self.now_s, {0: [log]})

    def end(self):
        self._fleet.tick(self.now_s, {0: [frame("agent")]})

    def _tick(self, lines, seen):
        self.now_s += 1
        seen = {"alive": PROCESSES} if seen is None else seen
        self._fleet.tick(self.now_s, {0: [frame("agent", lines, self.now_s, caught_up=True, **seen)]})

    @property
    def standing(self):
        [row] = self.views["jobs"]
        return row["state"], row["verdict"]

    def waits_s(self):
        pages = sorted(self.views.pages(), key=lambda page: page["onset_at"])
        return [round((page["opened_at"] - page["onset_at"]).total_seconds()) for page in pages]


@pytest.fixture
def job():
    job = LiveJob()
    job.work(30)
    assert job.standing == ("running", "healthy")
    return job


def test_a_job_whose_processes_exit_has_finished(job):
    job.idle(10, exited=PROCESSES)
    assert job.standing == ("finished", "healthy")


def test_a_job_that_ends_in_its_hang_stays_hung(job):
    job.idle(25)
    assert job.standing == ("hung", "stalled")
    # Aborted kernels are recorded, on all ranks but the one that never launched its own.
    job.work(1, writers=[0, 1, 3])
    job.idle(10, exited=PROCESSES)
    assert (job.standing, job.views.pages()[0]["resolution"]) == (("hung", "stalled"), "job_ended")


def test_a_watchdogs_stall_recovers_and_a_later_one_is_a_new_incident(job):
    job.idle(10)
    job.time_out()
    job.idle(7)
    assert job.standing == ("hung", "stalled")
    job.work(30)
    job.time_out()
    assert (job.standing, job.views.pages()[0]["resolution"]) == (("running", "healthy"), "recovered")
    job.idle(7)
    assert sorted(str(page["resolution"]) for page in job.views.pages()) == ["None", "recovered"]


def test_a_finished_log_shows_that_a_job_went_on_after_its_timeout():
    records = [line for at_s in (*range(30), *range(45, 75)) for line in second_of_work(at_s)]
    log = frame("agent", [watchdog(rank, 40) for rank in (0, 1, 3)], 0, kind="debug", file_id=2)
    log.header.read_at_us += 3600 * 10**6
    views = judge_frames(log, frame("agent", records))
    [page] = views.pages()
    assert (page["resolution"], page["resolved_at"].timestamp() - START_US / 1e6) == ("recovered", 45)
    assert [(row["state"], row["verdict"]) for row in views["jobs"]] == [("finished", "stalled")]


def test_a_suspended_job_does_not_page_and_its_silence_counts_from_its_return(job):
    for _ in range(2):
        job.idle(100, alive=PROCESSES, suspended=True)
        assert job.standing == ("unknown", "healthy")
        job.idle(10)
        job.work(10)
        assert (job.standing[0], job.views["incidents"]) == ("running", [])
    job.idle(25)
    assert job.waits_s() == [20]


def test_a_job_hangs_if_only_one_of_its_nodes_is_suspended(job):
    for _ in range(13):
        job.idle(1, alive=PROCESSES[:3])
        job.idle(1, alive=PROCESSES[3:], suspended=True)
    assert job.standing == ("hung", "stalled")


def test_a_pause_that_only_the_gpus_took_for_a_hang_still_counts_as_usual():
    job, watch = LiveJob(stall_after_s=60), RasWatch(lambda _: True, random.Random(0))
    for pause_s in (50, 70):
        job.work(30)
        status = parse_reply(as_json(data_parallel([job.now_s] * 4)))
        for held_s in range(0, pause_s, 10):
            gpus = [
                GpuReading(host=host, pid=pid, state=state, held_us=held_s * 10**6, has_worked=True)
                for (host, pid), state in zip(PROCESSES, ["spinning"] * 3 + ["idle"], strict=True)
            ]
            report = watch.take(status, job.now_s, START_US + job.now_s * 10**6)
            job.idle(1, alive=PROCESSES, ras=report, gpus=gpus)
            job.idle(9)
    assert [(each["pid"], each["pages"]) for each in job.views["incidents"]] == [(103, False)] * 2


@pytest.mark.parametrize(
    ("last_writers", "loses_records", "gpu_state", "named"),
    [
        ([0, 1, 3], False, None, [102]),
        ([0, 1, 3], False, "spinning", [102]),
        ([0, 1, 2, 3], False, None, []),
        ([0, 1, 3], True, None, []),
        ([0, 1, 3], False, "idle", []),
        ([0, 1, 3], False, "working", []),
    ],
    ids=["no NVML", "stuck kernel", "pause", "lost records", "idle GPUs", "work with no records"],
)
def test_with_equal_counts_a_rank_that_lacks_records_is_named_early(
    last_writers, loses_records, gpu_state, named
):
    job, watch = LiveJob(stall_after_s=60), RasWatch(lambda _: True, random.Random(0))
    for second in range(30):
        job.work(1, writers=[0, 1, 3] if loses_records and second % 5 == 2 else None)
    job.work(1, writers=last_writers)
    status = parse_reply(as_json(data_parallel([900] * 4)))
    for held_s in range(0, 70, 10):
        if held_s == 50:
            assert [(each["pid"], each["pages"]) for each in job.views["incidents"]] == [
                (pid, False) for pid in named
            ]
        gpus = [
            GpuReading(host=host, pid=pid, state=gpu_state, held_us=held_s * 10**6, has_worked=True)
            for host, pid in PROCESSES
            if gpu_state
        ]
        report = watch.take(status, job.now_s, START_US + job.now_s * 10**6)
        job.idle(1, alive=PROCESSES, ras=report, gpus=gpus)
        job.idle(9)
    assert [each["pages"] for each in job.views["incidents"]] == [True]


def test_one_long_stall_does_not_delay_the_next(job):
    job.idle(200)
    job.work(10)
    job.idle(25)
    assert job.waits_s() == [20, 20]


def test_a_pause_that_keeps_coming_stops_paging(job):
    for _ in range(4):
        job.idle(30)
        job.work(6)
    assert len(job.views.pages()) == 2


def test_a_paged_culprit_stays_the_verdict_when_the_records_stop(job):
    job.wait_for_rank(2, 40)
    assert job.standing == ("running", "late_rank")
    job.idle(30, alive=[])
    assert (job.standing, job.views.pages()[0]["resolution"]) == (("unknown", "late_rank"), "no_data")
    job.work(30)
    assert job.standing[0] == "running"


def test_a_job_that_shrinks_is_judged_by_the_gpus_that_are_left(job):
    seen = {"alive": PROCESSES[:2], "exited": PROCESSES[2:]}
    job.work(90, seen, ranks=2, comm="0xd0")
    assert job.standing == ("running", "healthy")
    job.idle(25, **seen)
    [page] = job.views.pages()
    assert (page["verdict"], page["suspects"], page["gpu_hours_per_hour"]) == ("stalled", [], 2)


def test_gpus_whose_records_stop_while_their_peers_go_on_are_still_asked_for(job):
    job.work(90, writers=[0, 1, 2])
    assert job.standing == ("running", "insufficient_data")
    assert job.views["jobs"][0]["missing"].startswith("1 of 4 GPUs have stopped reporting")


@pytest.mark.parametrize("ras_sees_movement", [False, True])
def test_silence_is_no_hang_while_ras_sees_the_job_move(job, ras_sees_movement):
    for _ in range(4):
        now_us = START_US + job.now_s * 10**6
        moved_after_us = now_us - 10**7 if ras_sees_movement else None
        report = RasReport(asked_at_us=now_us, gpus=4, nodes=4, moved_after_us=moved_after_us)
        job.idle(10, alive=PROCESSES, ras=report)
    assert bool(job.views.pages()) != ras_sees_movement


def killed(pid):
    return [f"E torch.x:failed (exitcode: -9) local_rank: 0 (pid: {pid}) of binary: python\n"]


@pytest.mark.parametrize("agent_is_done", [False, True])
@pytest.mark.parametrize("hung_s", [0, 25])
def test_a_report_after_the_end_belongs_to_the_attempt_that_ended(job, agent_is_done, hung_s):
    job.idle(hung_s)
    job.idle(10, exited=PROCESSES)
    if agent_is_done:
        job.end()
    before = job.views["incidents"]
    job.write(killed(102))
    job.idle(10, alive=[])
    assert job.standing == ("failed", "failed")
    [incident] = job.views["incidents"]
    assert (incident["host"], incident["pid"], incident["resolution"]) == ("host2", 102, "job_ended")
    kept = ("id", "pages", "gpu_hours_lost")
    assert [[each[name] for name in kept] for each in before] == [[incident[name] for name in kept]][:hung_s]


@pytest.mark.parametrize(("pid", "after_s"), [(999, 0), (102, 400)], ids=["another process", "much later"])
def test_a_report_of_the_next_run_does_not_change_the_attempt_that_ended(job, pid, after_s):
    job.idle(10, exited=PROCESSES)
    job.end()
    job.now_s += after_s
    job.write(killed(pid))
    job.idle(10, alive=[])
    assert [row["verdict"] for row in job.views["jobs"]] == ["healthy", "failed"]


def test_a_late_report_also_finds_an_attempt_that_has_only_logs():
    def log(text, file_id):
        return frame("agent", [text], kind="debug", file_id=file_id)

    views = judge_frames(log(init(range(8)), 1), log(killed(4106)[0], 2))
    assert [(row["attempt"], row["state"], row["gpus"]) for row in views["jobs"]] == [
        ("log-0xabc", "failed", 8)
    ]
    assert [(row["pid"], row["gpu"]) for row in views["incidents"]] == [(4106, "0000:3b:00.0")]


@pytest.mark.parametrize("render", [as_json, as_text])
@pytest.mark.parametrize("counts", [[900] * 4, [899, 900, 900, 900]], ids=["equal", "rank 0 is behind"])
def test_silent_records_page_while_ras_answers_though_no_agent_sees_the_processes(job, render, counts):
    watch = RasWatch(lambda _: True, random.Random(0))
    for _ in range(3):
        status = parse_reply(render(data_parallel(counts)))
        job.idle(10, ras=watch.take(status, job.now_s, START_US + job.now_s * 10**6))
    assert (job.standing, len(job.views.pages())) == (("hung", "stalled"), 1)
