"""`laterank diagnose PATH`, which needs no store."""

import json
import pickle
import subprocess

import pytest

from laterank.cli.main import main
from tests.support.fleet import LATERANK
from tests.support.hangs import dump, entry, init, timeouts


def diagnose(folder, *words):
    return subprocess.run([*LATERANK, "diagnose", *words], cwd=folder, capture_output=True, text=True)


def test_a_jobs_output_and_its_dumps_are_one_job_wherever_they_lie(tmp_path):
    (tmp_path / "slurm-7.out").write_text(init(range(4)))
    (tmp_path / "dumps").mkdir()
    for rank in range(4):
        data = dump([entry(1), entry(2, state="scheduled")][: 1 + (rank != 2)], {"0": range(4)})
        (tmp_path / "dumps" / f"trace_{rank}").write_bytes(pickle.dumps(data)[: -9 if rank == 3 else None])
    done = diagnose(tmp_path, "slurm-7.out", "dumps", "--json")
    found = json.loads(done.stdout)
    assert (found["job"], found["verdict"], found["log_in_to"]) == ("7", "stalled", "gpu-01")
    assert [(each["rank"], each["pid"]) for each in found["suspects"]] == [(2, 4102), (3, 4103)]
    assert "ssh gpu-01 nvidia-smi" in found["next_steps"][0]["commands"]
    assert "trace_3: the pickle is cut short" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dumps", "slurm-7.out"]


def test_dumps_in_which_nobody_waits_ask_for_the_jobs_output(tmp_path, capsys):
    for rank in range(2):
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump([entry(1)], {"0": range(3)})))
    assert main(["diagnose", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr().out
    assert "wait in 2 Flight Recorder dumps" in json.loads(printed)["summary"]
    assert "dumps show hangs, and not slowness" in printed and "Only debug logs" not in printed


def test_several_jobs_are_listed(tmp_path):
    (tmp_path / "slurm-1.out").write_text(timeouts(0, 2, 3))
    (tmp_path / "slurm-2.out").write_text("[rank5]: ValueError: x\n")
    rows = [line.split() for line in diagnose(tmp_path, ".").stdout.splitlines()[1:]]
    assert sorted((row[0], row[1], row[-1]) for row in rows) == [("1", "stalled", "1"), ("2", "failed", "5")]


def test_a_job_that_reached_its_time_limit_says_so_and_blames_nobody(tmp_path):
    (tmp_path / "slurm-7.out").write_text(
        init(range(4)) + "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"
        "[rank2]: RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated.\n"
        "slurmstepd: error: *** JOB 7 ON gpu-01 CANCELLED AT 2026-03-02T10:15:01 DUE TO TIME LIMIT ***\n"
    )
    found = json.loads(diagnose(tmp_path, "slurm-7.out", "--json").stdout)
    assert (found["verdict"], found["suspects"]) == ("insufficient_data", [])
    assert found["summary"].startswith("Slurm stopped it at its time limit. No hang or failure shows")


@pytest.mark.parametrize(
    ("output", "lines"),
    [
        (
            init(range(2)) + init(range(2)).replace("commId 0xabc - Init", "- Destroy"),
            ["train: insufficient_data. It ended in order: 2 ranks closed NCCL."],
        ),
        (
            init(range(12), only=range(8)) + "[rank5]: CUDA error: uncorrectable ECC error encountered\n",
            [
                "The input is from 8 of its 12 GPUs, on 2 hosts.",
                "  scontrol update NodeName=gpu-02 State=DRAIN 'Reason=laterank: gpu_hardware'",
                "  kubectl cordon gpu-02",
            ],
        ),
        (timeouts(0, 2, 3), ["At least 4 GPUs."]),
    ],
    ids=["finished", "a GPU's error in a part of the job", "unknown size"],
)
def test_a_loose_file_says_how_its_job_ended(tmp_path, capsys, monkeypatch, output, lines):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text(output)
    assert main(["diagnose", "train.log"]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert [line for line in lines if not any(each.startswith(line) for each in printed)] == []


def test_a_name_that_is_neither_a_path_nor_a_job_is_refused(tmp_path):
    done = diagnose(tmp_path, "slurm-9.out")
    assert done.returncode == 2 and "no file or folder" in done.stderr
