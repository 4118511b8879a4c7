"""Against a stand-in for RAS on loopback, and through the stages. The clock is the test's."""

import json
import random
import socket
import threading
from contextlib import closing

import pytest

from laterank.formats.ras.reply_parser import parse_reply
from laterank.local.pipeline import Stages
from laterank.producers.health import ras_client
from laterank.producers.health.first_rank import has_first_rank
from laterank.producers.health.gpu_watch import SAMPLE_INTERVAL_S
from laterank.producers.health.ras_client import RasClient, is_own_address
from laterank.producers.health.ras_poller import RasPoller
from laterank.producers.health.ras_watch import INTERVAL_S, RasWatch
from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.stream.stage_options import StageOptions
from laterank.transport.frame_codec import decode_frame, encode_draft
from tests.support.hangs import host_of, init
from tests.support.nvml import IDLE, SPINNING, UNSUPPORTED, WORKING, Nvml
from tests.support.ras import as_json, as_text, data_parallel, serving
from tests.support.stages import Views
from tests.support.waiting import wait_until

HUNG = [900] * 5 + [899] + [900] * 2
VERSIONS = pytest.mark.parametrize("version", [(2, 24, 3), (2, 27, 7), (2, 28, 9)], ids=str)


class Watched:
    """An agent on the first host of a job that has no Inspector plugin, and the stages behind it."""

    def __init__(self, folder, server, **options):
        self.server, self.now_s, self.views = server, folder.stat().st_mtime, Views()
        # Samples are timed from the start, so that the time of day does not decide when they fall.
        self._elapsed_s = 0
        options = SourceOptions(**options)
        self.tailer = Tailer([folder], options, follow=True, clock=lambda: self.now_s)
        self.poller = RasPoller(RasClient(*server.server_address), options, self.tailer)
        self._stages = Stages(StageOptions(), following=True)

    def wait(self, seconds, counts=None, moving=False, gpus=None):
        for second in range(0, seconds, 2):
            self.now_s += 2
            self._elapsed_s += 2
            if gpus and (overdue_s := self._elapsed_s % SAMPLE_INTERVAL_S) < 2:
                nvml = Nvml([([100 + rank], *rates) for rank, rates in enumerate(gpus)])
                self.poller.sample(nvml, self.now_s - overdue_s)
            if second % INTERVAL_S == 0:
                if counts:
                    now = [count + moving * second for count in counts]
                    self.server.job.comms = data_parallel(now).comms
                self.poller.tick(self.now_s, round(self.now_s * 1e6), "192.0.2.1".__eq__)
            messages = [each for draft in self.poller.drafts(self.now_s) for each in encode_draft(draft)]
            frames = self.tailer.poll() + list(map(decode_frame, messages))
            self.views.add(self._stages.feed(frames, round(self.now_s * 1000)))


@pytest.fixture
def server():
    with serving(data_parallel(HUNG, per_host=8)) as server:
        yield server


@pytest.fixture
def watched(tmp_path, server):
    watched = Watched(tmp_path, server, job="llama", cluster="west")
    with closing(watched.tailer):
        yield watched


def write_logs(folder):
    for rank in range(8):
        prefix = f"gpu-01:{100 + rank}:1 [{rank}] NCCL INFO "
        init = (
            f"comm 0x10 rank {rank} nranks 8 cudaDev {rank} nvmlDev {rank} busId {rank + 1}b000 commId 0xc0"
        )
        lines = ["Bootstrap: Using eth0:192.0.2.1<0>", f"{init} - Init COMPLETE"]
        (folder / f"{rank}.log").write_text("".join(f"{prefix}{line}\n" for line in lines))


@VERSIONS
def test_a_hang_is_pinned_within_a_minute_without_any_file(watched, version):
    watched.server.job.version = version
    watched.wait(60, [800] * 7 + [801], moving=True)
    assert not watched.views["incidents"]
    watched.wait(50, HUNG)
    [page] = watched.views.pages()
    assert (page["verdict"], page["host"], page["pid"], page["cluster"]) == (
        "stalled",
        "192.0.2.1",
        105,
        "west",
    )
    evidence = json.loads(page["evidence"])
    assert (evidence["suspect_ranks"], evidence["kind"]) == ([5], "ras")
    assert [(job["job"], job["state"], job["gpus"]) for job in watched.views["jobs"]] == [
        ("llama", "hung", 8)
    ]


@VERSIONS
def test_debug_logs_name_the_job_the_host_and_the_gpu(tmp_path, server, version):
    server.job.version = version
    (folder := tmp_path / "nccl-inspector-77").mkdir()
    write_logs(folder)
    watched = Watched(tmp_path, server)
    with closing(watched.tailer):
        watched.wait(50)
    [page] = watched.views.pages()
    assert (page["job"], page["host"], page["pid"], page["gpu"]) == ("77", "gpu-01", 105, "0000:6b:00.0")
    assert len(watched.views["jobs"]) == 1


@VERSIONS
def test_a_hang_that_ends_is_resolved_and_the_next_is_paged_as_soon(watched, version):
    watched.server.job.version = version
    watched.wait(300, HUNG)
    watched.wait(20, [1000] * 8, moving=True)
    assert [job["state"] for job in watched.views["jobs"]] == ["running"]
    watched.wait(50, [count + 500 for count in HUNG])
    assert sorted(str(page["resolution"]) for page in watched.views.pages()) == ["None", "recovered"]


@pytest.mark.parametrize(
    "counts", [[900] * 8, [3] * 7 + [2]], ids=["all ranks pause", "one rank prepares the data at the start"]
)
def test_a_harmless_pause_does_not_page(watched, counts):
    watched.wait(400, counts)
    assert not watched.views["incidents"]


@VERSIONS
def test_equal_counts_that_stand_still_do_not_read_as_running(watched, version):
    watched.server.job.version = version
    watched.wait(140, [900] * 8)
    [job] = watched.views["jobs"]
    assert (job["state"], job["missing"][:11]) == ("unknown", "It may hang")
    watched.wait(30, [950] * 7 + [951], moving=True)
    assert [job["state"] for job in watched.views["jobs"]] == ["running"]


@VERSIONS
def test_rank_0_alone_is_named_at_once_and_pages_only_after_two_minutes(watched, version):
    watched.server.job.version = version
    watched.wait(110, [899] + [900] * 7)
    assert [(each["pid"], each["pages"]) for each in watched.views["incidents"]] == [(100, False)]
    watched.wait(20)
    assert [(each["pid"], each["pages"]) for each in watched.views["incidents"]] == [(100, True)]


def gpus_with(odd, others=SPINNING):
    return [odd.get(rank, others) for rank in range(8)]


@pytest.fixture
def logged(tmp_path, watched, monkeypatch):
    """The job has debug logs, and has been running."""
    write_logs(tmp_path)
    # The writers are invented, and must not count as gone.
    monkeypatch.setattr(watched.tailer.known_files.processes, "is_surely_gone", lambda *_: False)
    watched.wait(30, [800] * 8, moving=True, gpus=[WORKING] * 8)
    return watched


def named(watched):
    return [
        (json.loads(each["evidence"])["suspect_ranks"], each["pages"]) for each in watched.views["incidents"]
    ]


TIED = [900] * 5 + [899] * 2 + [900]
STAGES = [range(4), range(4, 8)]


@pytest.mark.parametrize(
    ("gpus", "suspects", "missing"),
    [
        (gpus_with({6: IDLE}), [6], None),
        (gpus_with({6: IDLE, 2: IDLE}), [6], None),
        (None, [5, 6], "reported on 0 of 8"),
        (gpus_with({6: IDLE, 2: UNSUPPORTED}), [5, 6], "reported on 7 of 8"),
        (gpus_with({}), [5, 6], "a kernel on every GPU"),
        (gpus_with({5: SPINNING}, IDLE), [5, 6], "most GPUs are idle"),
        (gpus_with({5: WORKING, 6: IDLE}), [5, 6], "some GPUs are working"),
    ],
    ids=["idle", "one waits on the CPU", "stale", "MIG", "stuck kernel", "gloo barrier", "evaluation"],
)
def test_the_gpus_break_a_tie_or_the_finding_says_why_not(logged, gpus, suspects, missing):
    logged.wait(50, TIED, gpus=gpus)
    assert named(logged) == [(suspects, True)]
    said = json.loads(logged.views["incidents"][0]["evidence"]).get("missing", [])
    assert [missing in each for each in said] == [True] * bool(missing)


@pytest.mark.parametrize(
    ("groups", "gpus", "warns"),
    [([range(8)], None, False), (STAGES, None, True), (STAGES, gpus_with({5: IDLE}), False)],
    ids=["one group", "stages", "stages and NVML"],
)
def test_a_lone_suspect_that_may_wait_for_another_stage_is_said_to(logged, groups, gpus, warns):
    for number, ranks in enumerate(groups):
        logged.server.job.comms[0xD0 + number] = [(rank, {"AllReduce": HUNG[rank]}) for rank in ranks]
    logged.wait(50, gpus=gpus)
    assert named(logged) == [([5], True)]
    assert ("wait for another stage" in logged.views["incidents"][0]["evidence"]) == warns


def test_a_rank_that_is_behind_and_spins_is_named_only_beside_the_idle_one(logged):
    logged.wait(50, HUNG, gpus=gpus_with({2: IDLE}))
    assert named(logged) == [([2, 5], True)]


def test_with_equal_counts_an_idle_gpu_is_named_within_a_minute_and_pages_after_two(logged):
    logged.wait(60, [900] * 8, gpus=gpus_with({3: IDLE}))
    assert named(logged) == [([3], False)]
    logged.wait(80, gpus=gpus_with({3: IDLE}))
    assert named(logged) == [([3], True)]
    logged.wait(60)
    assert [job["state"] for job in logged.views["jobs"]] == ["hung"]
    logged.wait(20, gpus=[WORKING] * 8)
    assert [each["resolution"] for each in logged.views["incidents"]] == ["recovered"]


def test_kernels_that_are_aborted_do_not_end_a_hang(logged):
    logged.wait(60, [900] * 8, gpus=gpus_with({3: IDLE}))
    logged.wait(8, gpus=gpus_with({3: IDLE}, (50, 0)))
    logged.wait(30, gpus=[IDLE] * 8)
    assert [job["state"] for job in logged.views["jobs"]] == ["hung"]
    assert [each["resolution"] for each in logged.views["incidents"]] == [None]


def test_with_equal_counts_rank_0_never_pages(logged):
    logged.wait(300, [900] * 8, gpus=gpus_with({0: IDLE}))
    assert named(logged) == [([0], False)]


def test_with_equal_counts_and_no_logs_any_process_may_be_rank_0(watched):
    watched.wait(200, [900] * 8, gpus=gpus_with({3: IDLE}))
    assert [(each["pid"], each["pages"]) for each in watched.views["incidents"]] == [(103, False)]


@pytest.mark.parametrize(
    "gpus",
    [[IDLE] * 8, gpus_with({0: WORKING}, IDLE), gpus_with({3: IDLE}, WORKING), gpus_with({3: WORKING})],
    ids=["checkpoint", "rank 0 evaluates", "uncounted work", "a stage works for long"],
)
def test_equal_counts_open_no_incident_unless_the_gpus_wait(logged, gpus):
    logged.wait(150, [900] * 8, gpus=gpus)
    assert not logged.views["incidents"]
    assert "NVML shows" in logged.views["jobs"][0]["missing"]


def test_an_idle_gpu_is_no_hang_while_the_counts_move(logged):
    logged.wait(100, [900] * 8, moving=True, gpus=gpus_with({3: IDLE}))
    assert not logged.views["incidents"]


def test_a_stage_that_compiles_before_the_first_step_is_no_hang(watched):
    watched.wait(200, [3] * 8, gpus=gpus_with({3: IDLE}))
    assert not watched.views["incidents"]


@pytest.mark.parametrize(("ranks", "questions"), [(range(4), 10), (range(4, 8), 1)])
def test_with_text_the_agent_of_the_first_rank_asks_every_time(tmp_path, monkeypatch, ranks, questions):
    monkeypatch.setattr(random.Random, "random", lambda _: 0.9)
    (tmp_path / "job.log").write_text(init(range(64), only=ranks))
    with serving(data_parallel([900] * 64, version=(2, 27, 7))) as server:
        watched = Watched(tmp_path, server, job="llama")
        watched.tailer.known_files.processes.hostname = host_of(ranks[0])
        # The writers are invented, and must not count as gone.
        monkeypatch.setattr(watched.tailer.known_files.processes, "is_surely_gone", lambda *_: False)
        with closing(watched.tailer):
            watched.tailer.poll()
            watched.wait(100)
    assert server.questions == questions


def test_the_first_of_a_small_group_is_not_taken_for_the_first_rank():
    tensor, data = init(range(4, 8), "0xa", only=[4]), init([0, 4], "0xb", only=[4])
    assert not has_first_rank([tensor.encode()], {("gpu-02", 4104)}, 8)
    assert not has_first_rank([(tensor + data).encode()], {("gpu-02", 4104)}, 8)
    first = (init(range(4), "0xa") + init([0, 4], "0xb")).encode()
    assert has_first_rank([first], {("gpu-01", 4100)}, 8)
    assert not has_first_rank([first], {("gpu-02", 4104)}, 8)


def test_a_process_that_stops_answering_is_the_suspect(watched):
    watched.server.job.unresponsive = {6}
    watched.wait(50, [900] * 8)
    assert [(page["verdict"], page["pid"]) for page in watched.views.pages()] == [("stalled", 106)]


@pytest.mark.parametrize(("counts", "state"), [(HUNG, "hung"), ([900] * 8, "unknown")])
def test_the_job_ends_when_its_port_closes(watched, monkeypatch, counts, state):
    watched.wait(140, counts)
    # Bound and not listening, the port refuses connections and stays the test's own.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(watched.poller._client, "_address", closed.getsockname())
        watched.wait(10)
    assert [page["resolution"] for page in watched.views.pages()] == ["job_ended"] * (state == "hung")
    assert [(job["state"], bool(job["ended_at"])) for job in watched.views["jobs"]] == [(state, True)]


def test_an_answer_that_does_not_come_holds_nothing_up(watched):
    watched.server.may_answer.clear()
    watched.poller.start(stop := threading.Event())
    wait_until(lambda: watched.server.questions)
    assert watched.poller.drafts(watched.now_s) == []
    watched.server.may_answer.set()
    wait_until(lambda: watched.poller.drafts(watched.now_s))
    stop.set()


def test_a_job_too_large_for_json_is_asked_for_text(server, monkeypatch):
    monkeypatch.setattr(ras_client, "MAX_REPLY_BYTES", len(as_json(server.job)) - 1)
    client = RasClient(*server.server_address)
    assert [client.ask().is_complete for _ in range(2)] == [False, False]
    assert server.questions == 3


@pytest.mark.parametrize(("render", "most"), [(as_json, 1.5), (as_text, 2.3)])
def test_the_agents_of_a_large_job_together_ask_about_as_often_as_one(render, most):
    hosts, ticks = 32, 360
    watches = [RasWatch(f"192.0.2.{host + 1}".__eq__, random.Random(host)) for host in range(hosts)]
    askers = []
    for tick in range(ticks):
        due = [host for host, watch in enumerate(watches) if watch.is_due(tick * INTERVAL_S)]
        status = parse_reply(render(data_parallel([tick + 1] + [tick] * (hosts - 1), per_host=1)))
        for host in due:
            watches[host].take(status, tick * INTERVAL_S, tick)
        askers += due if tick > 1 else []
    assert ticks * 0.9 < len(askers) < ticks * most
    assert (askers.count(0) == ticks - 2) == (render is as_json)


def test_only_this_machines_addresses_are_its_own():
    assert list(map(is_own_address, ["127.0.0.1", "2001:db8::1", "unknown"])) == [True, False, False]
