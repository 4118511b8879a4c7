"""The scripts of deploy/slurm under a real Slurm. The jobs stand in for NCCL, and write one record each."""

import contextlib
import socket
import stat

import pytest

from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.store.client import open_store
from laterank.store.store_options import StoreOptions
from tests.support.fleet import laterank, select
from tests.support.tailing import record
from tests.support.waiting import wait_until

HOST = socket.gethostname().partition(".")[0]
SHOW = "sh -c 'env | grep ^NCCL_ || true'"


def write_record(path):
    """A shell command that writes one Inspector record in its own name."""
    line = record(0, host=HOST, pid=123456789).decode().strip().replace("123456789", "'$$'")
    return f"echo '{line}' > {path}"


def settings_in(output):
    return dict(line.split("=", 1) for line in output.splitlines())


@pytest.fixture(scope="module")
def jobs(slurm):
    """All are submitted at once, since each waits a second or two for the scheduler."""
    plugin = slurm.work / "plugin"
    plugin.write_text("umask 077\n" + write_record(f'"$NCCL_INSPECTOR_DUMP_DIR/{HOST}-pid$$.log"'))
    return {
        "unchanged": slurm.submit(f"srun sh {plugin}\nsrun -n1 {SHOW}", "--account=vision", "--ntasks=2"),
        "opts out": slurm.submit(f"{SHOW}\nsrun {SHOW}", "--export=ALL,LATERANK_OPT_OUT=1"),
        "opts out in its script": slurm.submit(f"export LATERANK_OPT_OUT=1\nsrun {SHOW}"),
        "wants its own log": slurm.submit(f"export NCCL_DEBUG=INFO\nsrun {SHOW}"),
    }


def test_an_unchanged_job_gets_the_settings_and_its_records_are_stored_under_its_id_user_and_account(
    slurm,
    jobs,
    tmp_path,
):
    job = jobs["unchanged"]
    given = settings_in(slurm.output(job))
    wanted = settings_in(laterank("env", "--dir", slurm.root, "--job", job, "--format", "env"))
    assert {name: value.replace("/./", "/") for name, value in given.items()} == wanted | {
        "NCCL_DEBUG": "Info"
    }
    files = list((slurm.root / f"nccl-inspector-{job}").iterdir())
    assert [stat.S_IMODE(path.stat().st_mode) & 0o067 for path in files] == [0o060] * 2

    # The processes have gone by now, so the labels can only have come from the prolog.
    laterank("run", slurm.root, "--db", tmp_path / "db")
    rows = select(tmp_path / "db", "SELECT job, labels FROM collectives")
    assert rows == [{"job": job, "labels": {"user": slurm.user.pw_name, "account": "vision"}}] * 2
    assert (slurm.root / ".ended" / job).exists()


@pytest.mark.parametrize("name", ["opts out", "opts out in its script"])
def test_a_job_can_opt_out(slurm, jobs, name):
    assert slurm.output(jobs[name]) == ""


def test_a_job_that_asks_for_nccls_log_gets_it_in_its_output(slurm, jobs):
    given = settings_in(slurm.output(jobs["wants its own log"]))
    assert {name: value for name, value in given.items() if "DEBUG" in name} == {"NCCL_DEBUG": "INFO"}
    assert given["NCCL_INSPECTOR_ENABLE"] == "1"


def test_a_file_outside_the_jobs_folder_is_given_to_its_job_with_no_help_from_cgroups(slurm):
    path, release = slurm.work / "elsewhere.log", slurm.work / "release"
    job = slurm.submit(f"{write_record(path)}\nuntil [ -e {release} ]; do sleep 0.1; done")
    wait_until(lambda: path.exists() and path.stat().st_size, slurm.logs)
    with contextlib.closing(Tailer([path], SourceOptions(), follow=False)) as tailer:
        [frame] = tailer.poll()
    release.touch()
    assert [chunk.job for chunk in frame.header.chunks] == [job]


def test_the_inventory_lists_the_gpu_nodes_and_the_running_jobs_of_several_gpus(slurm, tmp_path):
    with open_store(StoreOptions(db=str(tmp_path / "db")), create=True):
        pass
    several, *others = [slurm.submit("sleep 100", *flags) for flags in (["--gpus=2"], ["--gres=gpu:1"], [])]
    waiting = slurm.submit("true", "--gpus=4")
    running = ["squeue", "--noheader", "--states=running", "--format=%A"]
    wait_until(lambda: {several, *others} <= set(slurm.call(*running).split()), slurm.logs)
    said = slurm.call(slurm.folder / "scripts/inventory", "--db", tmp_path / "db")
    slurm.call("scancel", waiting, several, *others)
    assert said.splitlines() == [
        "1 node listed, 1 with no agent: gpu-a01.",
        "1 job listed, 0 with no data after 10 minutes on the list.",
    ]
    listed = select(tmp_path / "db", "SELECT names FROM stored_inventory WHERE kind = 'job'")
    assert listed == [{"names": [several]}]


def test_a_job_runs_and_no_node_is_drained_when_the_folder_cannot_be_made(slurm, jobs):
    wait_until(lambda: slurm.node_state() == "idle", slurm.logs)
    moved = slurm.root.rename(slurm.folder / "moved")
    slurm.root.touch()
    try:
        assert slurm.output(slurm.submit(f"srun {SHOW}")) == ""
        assert slurm.node_state() == "idle"
    finally:
        slurm.root.unlink()
        moved.rename(slurm.root)
