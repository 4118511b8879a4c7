"""The scripts of deploy/slurm, called directly. test_real_slurm.py has Slurm call them."""

import os
import stat
import subprocess

import pytest

from laterank.producers.identity.names import job_in_path
from tests.support.deploy import DEPLOY
from tests.support.slurm import install_scripts


def run(script, root, job, **variables):
    variables |= {"SLURM_JOB_ID": job, "SLURM_JOB_UID": str(os.getuid())}
    variables |= {"NCCL_LOG_ROOT": str(root), "NCCL_LOG_GROUP": str(os.getgid())}
    # Any exit but 0 would drain the node.
    return subprocess.run([DEPLOY / "slurm" / script], env=variables, capture_output=True, check=True).stderr


def folders(root):
    return sorted(path.name.removeprefix("nccl-inspector-") for path in root.glob("[!.]*/"))


def test_the_prolog_makes_a_private_folder_that_names_the_job(tmp_path):
    assert run("prolog", tmp_path / "nccl", "42") == b""
    [folder] = (tmp_path / "nccl").glob("*/")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o2750
    assert job_in_path(str(folder / "host-pid1.log"), None) == "42"


def test_the_epilog_removes_only_jobs_that_ended_long_ago(tmp_path):
    ended, requeued, running, just_ended = "1234"
    for job in (ended, requeued, running, just_ended):
        run("prolog", tmp_path, job)
    for job in (ended, requeued):
        run("epilog", tmp_path, job)
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    run("prolog", tmp_path, requeued)
    assert run("epilog", tmp_path, just_ended) == b""
    assert folders(tmp_path) == [requeued, running, just_ended]
    assert len(list(tmp_path.glob("*.labels"))) == 3


def test_each_part_of_a_heterogeneous_job_has_the_first_parts_folder_too(tmp_path):
    assert run("prolog", tmp_path, "43", SLURM_HET_JOB_ID="42") == b""
    assert run("epilog", tmp_path, "43", SLURM_HET_JOB_ID="42") == b""
    assert folders(tmp_path) == sorted(path.name for path in (tmp_path / ".ended").iterdir()) == ["42", "43"]


def test_a_failure_is_told_and_drains_no_node(tmp_path):
    (tmp_path / "file").touch()
    for script in ("prolog", "epilog"):
        assert b"laterank: could not" in run(script, tmp_path / "file", "1")
        assert b"laterank: could not" in run(script, tmp_path, "../1")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    root = folder / "logs of $USER's"
    for job in ("7", "8"):
        run("prolog", root, job)
    return install_scripts(folder, root)


@pytest.fixture(params=["dash", "bash --posix"])
def start_task(request, installed):
    """Does what Slurm does before a task, and returns the task's environment."""

    def start(environment, job="7", script=installed):
        environment = environment | {"SLURM_JOB_ID": job}
        command = [*f"/bin/{request.param}".split(), script]
        done = subprocess.run(command, env=environment | {"PATH": "/none"}, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        for line in done.stdout.splitlines():
            verb, _, rest = line.partition(" ")
            if verb == "unset":
                del environment[rest]
            else:
                assert verb == "export"
                environment.update([rest.split("=", 1)])
        return environment

    return start


def nccl(environment, prefix="NCCL_"):
    return {name: value for name, value in environment.items() if name.startswith(prefix)}


def test_a_step_gets_what_its_batch_script_got_and_a_job_that_it_submits_gets_its_own_folder(start_task):
    batch = start_task({})
    assert batch["NCCL_INSPECTOR_DUMP_DIR"].endswith("logs of $USER's/nccl-inspector-7")
    assert start_task(batch) == batch
    assert start_task(batch, job="8") == start_task({}, job="8") != batch


@pytest.mark.parametrize("set_at", ["submission", "batch script"])
@pytest.mark.parametrize(
    "own",
    [
        {"NCCL_PROFILER_PLUGIN": "none"},
        {"NCCL_INSPECTOR_DUMP_DIR": "/scratch/$(reboot)\nexport A=1"},
        {"NCCL_INSPECTOR_ENABLE": ""},
        {"NCCL_DEBUG": "INFO"},
        {"NCCL_DEBUG": "WARN"},
        {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL"},
    ],
    ids=" ".join,
)
def test_a_jobs_own_settings_stand(start_task, own, set_at):
    step = start_task(start_task(own) if set_at == "submission" else start_task({}) | own)
    usual = start_task({})
    assert nccl(step, "NCCL_DEBUG") == (nccl(own, "NCCL_DEBUG") or nccl(usual, "NCCL_DEBUG"))
    others = {name: value for name, value in nccl(usual).items() if "DEBUG" not in name}
    assert (others | own).items() <= step.items()


def test_a_job_that_evaluates_laterank_env_itself_keeps_all_of_it(start_task, installed):
    lines = installed.with_name("nccl.env").read_text().replace("JOB_ID", "7").splitlines()
    own = dict(line.split("=", 1) for line in lines)
    assert nccl(start_task(start_task({}) | own)) == own


@pytest.mark.parametrize(("job", "variables"), [("9", {}), ("7", {"LATERANK_OPT_OUT": "1"})])
def test_a_task_gets_nothing_without_its_folder_or_after_opting_out(start_task, job, variables):
    assert nccl(start_task(variables, job)) == {}
    assert nccl(start_task(start_task({}) | variables | {"NCCL_ALGO": "Ring"}, job)) == {"NCCL_ALGO": "Ring"}


@pytest.mark.parametrize("value", ["", "0", "false", "no"])
def test_declining_to_opt_out_leaves_the_settings_on(start_task, value):
    assert nccl(start_task({"LATERANK_OPT_OUT": value})) == nccl(start_task({})) != {}


def test_the_jobs_shell_options_do_not_stop_the_task_prolog(start_task):
    assert nccl(start_task({"SHELLOPTS": "errexit:nounset:noglob", "IFS": "="})) == nccl(start_task({}))


def test_settings_may_be_edited_or_missing(start_task, installed, tmp_path):
    script = tmp_path / "task-prolog"
    script.write_bytes(installed.read_bytes())
    assert nccl(start_task({}, script=script)) == {}
    text = installed.with_name("nccl.env").read_text()
    edited = text.replace("\n", "\n\n# NCCL_ALGO=Tree\nNCCL_$(false)=1\nPATH=/\n", 1).strip()
    script.with_name("nccl.env").write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert start_task({}, script=script) == start_task({})
