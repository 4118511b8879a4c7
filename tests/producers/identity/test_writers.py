"""Containers, Slurm and pid reuse, on a stand-in for /proc. test_watermarks.py has a real process."""

import os
import shutil
import signal
import subprocess

import pytest

from laterank.producers.identity.process_table import ProcessTable, Source
from laterank.producers.identity.writers import Writers

NOW_S = UPTIME_S = 10_000


class Proc:
    def __init__(self, root):
        self.root = root
        (root / "uptime").write_text(f"{UPTIME_S} 1\n")
        self.add(1)
        self.table = ProcessTable(None, root, "gpu-a01.example.net", root / "pods", root / "cgroups")

    def add(
        self, pid, *, started_s=0, inner=None, state="S", flags=0, thread="cuda0001", group=None, **files
    ):
        folder = self.root / str(pid)
        (folder / "task" / "9").mkdir(parents=True, exist_ok=True)
        (folder / "task" / "9" / "comm").write_text(f"{thread}\n")
        fields = [state, *"00000", flags, *"0" * 12, started_s * os.sysconf("SC_CLK_TCK")]
        (folder / "stat").write_text(f"{pid} (python) (3) {' '.join(map(str, fields))}\n")
        ids = f"Tgid:\t{group or pid}\nUid:\t0\t0\nNSpid:\t{pid}\t{inner or ''}"
        (folder / "status").write_text(f"Name:\tpython\n{ids}\n")
        for name, text in files.items():
            (folder / name).write_text(text)

    def liveness(self, writer, pod_uid=None):
        self.writers = Writers(self.table)
        self.writer_state = self.writers.saw(writer, NOW_S - 100, NOW_S, Source(pod_uid=pod_uid))
        self.writers.check(NOW_S)
        return self.writer_state.liveness


@pytest.fixture
def proc(tmp_path):
    return Proc(tmp_path)


def test_a_pid_that_was_taken_after_the_last_write_is_not_the_writer(proc):
    proc.add(50, started_s=NOW_S - 20)
    assert proc.liveness(("gpu-a01", 50)) == "unseen"


@pytest.mark.parametrize("change", [{"state": "Z"}, {"started_s": NOW_S}], ids=["zombie", "reused"])
def test_a_writer_that_was_seen_has_exited_when_its_pid_names_no_longer_that_process(proc, change):
    proc.add(50)
    assert proc.liveness(("gpu-a01", 50)) == "alive"
    proc.add(50, **change)
    proc.writers.check(NOW_S + 1)
    assert proc.writers.having("exited") == [("gpu-a01", 50)]


def test_a_real_process_is_suspended_from_sigstop_to_sigcont():
    table = ProcessTable(None)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        was_suspended = table.is_suspended(child.pid)
        child.send_signal(signal.SIGCONT)
        os.waitpid(child.pid, os.WCONTINUED)
        assert (was_suspended, table.is_suspended(child.pid)) == (True, False)


@pytest.mark.parametrize(
    ("cgroup", "file", "thawed", "frozen"),
    [
        ("0::/job_7\n", "job_7/cgroup.events", "populated 1\nfrozen 0\n", "populated 1\nfrozen 1\n"),
        ("5:cpu:/\n4:freezer:/job_7\n", "freezer/job_7/freezer.state", "THAWED\n", "FROZEN\n"),
    ],
    ids=["v2", "v1"],
)
def test_writers_are_suspended_when_all_are_stopped_or_frozen(proc, cgroup, file, thawed, frozen):
    proc.add(50, state="T")
    proc.add(51, cgroup=cgroup)
    proc.liveness(("gpu-a01", 50))
    proc.writers.saw(("gpu-a01", 51), NOW_S - 100, NOW_S, Source())
    (path := proc.root / "cgroups" / file).parent.mkdir(parents=True)
    path.write_text(thawed)
    assert not proc.writers.are_suspended()
    path.write_text(frozen)
    assert proc.writers.are_suspended()


def test_a_missing_writer_has_exited_only_if_every_process_is_in_sight(proc):
    assert proc.liveness(("gpu-a01", 50)) == "unseen"
    (proc.root / "self" / "ns").mkdir(parents=True)
    (proc.root / "self" / "ns" / "pid").symlink_to("pid:[4026531836]")
    assert proc.liveness(("gpu-a01", 50)) == "exited"
    assert proc.liveness(("gpu-b01", 50)) == "unseen"
    shutil.rmtree(proc.root / "1")
    assert proc.liveness(("gpu-a01", 50)) == "unseen"


def test_containers_that_share_a_pid_are_told_apart_by_pod_or_host_name(proc):
    proc.add(500, inner=7, cgroup="0::/kubepods-podaa_bb.slice\n", environ="HOSTNAME=job-0\0")
    proc.add(600, inner=7, cgroup="0::/kubepods-podcc_dd.slice\n", environ="A=1\0HOSTNAME=job-1\0")
    assert (proc.liveness(("any", 7), "aa-bb"), proc.writer_state.process.pid) == ("alive", 500)
    assert (proc.liveness(("job-1", 7)), proc.writer_state.process.pid) == ("alive", 600)
    assert proc.liveness(("job-2", 7)) == "unseen"
    # With the node's own name, either could be the writer.
    assert proc.liveness(("gpu-a01", 7)) == "unseen"


@pytest.mark.parametrize("pod", ["llama-0", "llama-0-x7k2p"], ids=["Kubeflow", "JobSet"])
def test_a_pod_is_found_by_its_log_folder_without_its_environment(proc, pod):
    for folder in (f"team_{pod}_aa-bb", "team_llama-1_cc-dd"):
        (proc.root / "pods" / folder).mkdir(parents=True)
    proc.add(500, inner=7, cgroup="0::/../../kubepods-podaa_bb.slice/trainer\n")
    proc.add(501, inner=7, cgroup="0::/../../kubepods-podaa_bb.slice/sidecar\n", thread="envoy")
    proc.add(600, inner=7, cgroup="0::/../../kubepods-podcc_dd.slice/trainer\n")
    assert (proc.liveness(("llama-0", 7)), proc.writer_state.process.pid) == ("alive", 500)
    assert proc.liveness(("llama-2", 7)) == "unseen"


@pytest.mark.parametrize("other", [{"thread": "sshd"}, {"group": 49}], ids=["a daemon", "a thread"])
def test_another_holder_of_the_pid_is_not_the_writer(proc, other):
    proc.add(50, **other)
    assert proc.liveness(("gpu-a01", 50)) == "unseen"


def test_an_older_process_does_not_succeed_a_writer_that_has_exited(proc):
    proc.add(500, inner=7, started_s=50, environ="HOSTNAME=gpu-a01\0")
    proc.add(7)
    assert proc.liveness(("gpu-a01", 7)) == "alive"
    shutil.rmtree(proc.root / "500")
    proc.writers.check(NOW_S + 1)
    assert proc.writer_state.liveness == "exited"


@pytest.mark.parametrize(("is_local", "liveness"), [(True, "alive"), (False, "unseen")])
def test_a_growing_file_on_this_machines_disk_shows_its_only_possible_writer(proc, is_local, liveness):
    proc.add(500, inner=7, thread="python")
    writers, source = Writers(proc.table), Source(is_local=is_local)
    assert writers.saw(("container", 7), NOW_S - 2, NOW_S - 2, source).liveness == "unseen"
    assert writers.saw(("container", 7), NOW_S, NOW_S, source).liveness == liveness


def test_a_kernel_thread_is_not_taken_for_a_container_with_the_nodes_name(proc):
    proc.add(7, flags=0x200040)
    proc.add(500, inner=7)
    assert (proc.liveness(("gpu-a01", 7)), proc.writer_state.process.pid) == ("alive", 500)


def test_a_process_gives_its_user_account_and_library(proc):
    maps = "7f00-7f10 r-xp 0 08:01 5   /opt/my nccl/libnccl.so.2.28.9\n"
    proc.add(50, environ="TOKEN=secret\0SLURM_JOB_ACCOUNT=physics\0", maps=maps)
    proc.liveness(("gpu-a01", 50))
    assert proc.table.owner(proc.writer_state.process).labels == {"user": "root", "account": "physics"}
    assert proc.table.library(proc.writer_state.process) == "/opt/my nccl/libnccl.so.2.28.9"
