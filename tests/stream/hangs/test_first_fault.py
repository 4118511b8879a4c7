"""Deaths and errors, from the job's output to the finding."""

import pytest

from tests.support.hangs import blamed, explained, init, timeout, timeouts, torchrun_entry, warning

WORLD = init(range(8))
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 2 has\n"
REMOTE = "torch.distributed.DistBackendError: NCCL error in: x.cpp:1, remote process exited\n"
PORT_DOWN = "NET/IB : mlx5_1:1 Got async event : port error"
CANCEL = "slurmstepd: error: *** JOB 7 ON gpu-01 CANCELLED AT 2026-03-02T10:15:01 DUE TO TIME LIMIT ***\n"


def retries_exhausted(rank, peer):
    text = f"NET/IB : Got completion from peer {peer}<1> with error 12, opcode 2, len 1, vendor err 129"
    return warning(rank, text)


@pytest.mark.parametrize(
    ("report", "cause", "culprits"),
    [
        (f"[rank6]: {OOM}", "gpu_memory", [6]),
        (OOM + torchrun_entry(6, 1), "gpu_memory", [6]),
        ("[rank6]: RuntimeError: HIP out of memory.\n", "gpu_memory", [6]),
        ("[rank6]: torch.AcceleratorError: CUDA error: device-side assert triggered\n", "cuda_error", [6]),
        (warning(6, "Cuda failure 214 'uncorrectable ECC error encountered'"), "gpu_hardware", [6]),
        ("[rank6]: KeyError: 'x'\n" + torchrun_entry(6, 1), "exception", [6]),
        (torchrun_entry(6, -11), "crash", [6]),
        (torchrun_entry(6, -15), "exit", [6]),
        ("ERROR:torch.x:failed (exitcode: -9) local_rank: 2 (pid: 4106) of binary: python\n", "killed", [6]),
        ("srun: error: gpu-02: task 6: Segmentation fault (core dumped)\n", "crash", [6]),
        ("srun: error: gpu-02: task 1: Killed\n", "killed", ["gpu-02"]),
        (torchrun_entry(6, -9) + "srun: error: gpu-02: task 1: Out Of Memory\n", "host_memory", [6]),
        (
            torchrun_entry(6, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7\n",
            "host_memory",
            [6],
        ),
        ("srun: error: Node failure on gpu-02\n", "node_failure", ["gpu-02"]),
        ("mpirun noticed that process rank 6 with PID 0 on node gpu-02 exited on signal 9\n", "killed", [6]),
        (
            "gpu-02: [ERROR] [launch.py:1:sigkill_handler] ['a'] exits with return code = -7\n",
            "crash",
            ["gpu-02"],
        ),
    ],
)
def test_a_death_comes_before_what_it_caused(report, cause, culprits):
    after_timeouts = timeouts(0, 1, 2, 3) + torchrun_entry(0, -6, time="2026-03-02_10:25:03")
    after_errors = f"[rank1]: {REMOTE}" + torchrun_entry(1, 1) + "srun: error: gpu-01: task 0: Aborted\n"
    for rest in ("", after_timeouts, after_errors):
        assert blamed(explained(WORLD + report + rest)) == ("failed", cause, culprits)


@pytest.mark.parametrize(
    "ending",
    [
        torchrun_entry(0, -6, time="2026-03-02_10:25:03"),
        "srun: error: gpu-01: tasks 0-3: Aborted (core dumped)\nsrun: error: gpu-02: task 4: Killed\n",
        "gpu-01: [ERROR] ['a'] exits with return code = -6\n",
        "[rank1]: RuntimeError: CUDA error: unspecified launch failure\n",
        warning(0, "socketProgress: Connection closed by remote peer gpu-02<1>"),
    ],
)
def test_what_follows_a_timeout_is_not_its_cause(ending):
    assert blamed(explained(WORLD + timeouts(0, 1, 2, 3, 4, 6, 7) + ending)) == ("stalled", "silent", [5])


def test_times_order_the_output_of_hosts_that_was_joined_end_to_end():
    log = WORLD + timeouts(0, 1, 2, 3) + torchrun_entry(6, 1)
    assert blamed(explained(log)) == ("failed", "exit", [6])


def test_torchrun_may_call_a_victim_the_root_cause():
    log = WORLD + f"[rank0]: {REMOTE}" + torchrun_entry(2, -9, root=False) + torchrun_entry(0, 1)
    assert blamed(explained(log)) == ("failed", "killed", [2])
    stopped = "Sending process 4102 closing signal SIGTERM\n"
    assert blamed(explained(stopped + log)) == ("failed", "collective_error", [])


@pytest.mark.parametrize(
    "log",
    [
        CANCEL + "[rank3]: RuntimeError: DataLoader worker is killed\nsrun: error: gpu-02: task 1: Killed\n",
        "srun: Job step aborted: Waiting up to 32 seconds\n[rank3]: RuntimeError: DataLoader\n" + CANCEL,
        "WARNING retrying with a smaller batch after: " + OOM,
        warning(4, PORT_DOWN),
        warning(1, "socketProgress: Connection closed by remote peer gpu-01<1>"),
        warning(1, "Cuda failure 4 'driver shutting down'"),
        "gpu-01:4101:1 [0] NCCL INFO comm 0xabc rank 1 nRanks 8 cudaDev 1 busId 2b000 - Destroy START\n"
        + warning(1, "socketProgress: Connection closed by remote peer gpu-02<1>"),
    ],
)
def test_what_a_job_survives_or_is_told_to_do_is_no_failure(log):
    assert explained(WORLD + log) is None


def test_a_fault_before_srun_aborts_the_step_still_counts():
    log = WORLD + f"[rank6]: {OOM}srun: Job step aborted: Waiting up to 32 seconds\n"
    assert blamed(explained(log)) == ("failed", "gpu_memory", [6])


def test_a_node_failure_without_a_name_says_where_to_find_it():
    found = explained(WORLD + CANCEL.replace("TIME LIMIT", "NODE FAILURE"))
    assert (found.summary, found.culprits) == ("A node went down, by Slurm's report.", [])
    assert "sinfo -R" in found.missing[0]


def test_a_printed_error_counts_once_the_input_has_ended():
    assert blamed(explained(OOM, ended=True)) == ("failed", "gpu_memory", [])


def test_an_error_of_every_rank_blames_none():
    found = explained(WORLD + "".join(f"[rank{rank}]: TypeError: x\n" for rank in range(8)))
    assert (found.summary, found.culprits) == ("Each of the 8 ranks raised an exception: TypeError.", [])


def test_only_hardware_and_the_network_page():
    reports = [f"[rank6]: {OOM}", torchrun_entry(6, -9), "srun: error: Node failure on gpu-02\n"]
    reports += [retries_exhausted(0, "192.0.2.2")]
    assert [explained(WORLD + report).pages for report in reports] == [False, False, True, True]


def test_completion_errors_point_to_the_host_that_they_share():
    world = init(range(12))
    mutual = retries_exhausted(0, "192.0.2.2") + retries_exhausted(4, "192.0.2.1")
    assert sorted(blamed(explained(world + mutual))[2]) == ["gpu-01", "gpu-02"]
    assert blamed(explained(world + mutual + retries_exhausted(8, "192.0.2.2")))[2] == ["gpu-02"]
    # A port of a host that no error names is one that the job does not use.
    assert blamed(explained(world + warning(8, PORT_DOWN) + mutual))[1] == "link_error"


def test_a_lost_port_explains_only_a_hang_that_nothing_else_does():
    everyone, down = timeouts(*range(8)), warning(4, PORT_DOWN)
    found = explained(WORLD + down + everyone)
    assert (blamed(found), found.port) == (("failed", "port_down", ["gpu-02"]), "mlx5_1:1")
    assert blamed(explained(WORLD + down + timeouts(*range(1, 8)))) == ("stalled", "silent", [0])
    back = warning(4, "NET/IB : mlx5_1:1 Got async event : port active")
    for harmless in (down + back, f"[2026-03-02 08:00:00] {down}"):
        assert blamed(explained(WORLD + harmless + everyone)) == ("stalled", "inside", [])


def test_only_the_last_run_in_a_restarted_jobs_output_counts():
    first = f"[rank2]: {OOM}" + torchrun_entry(2, 1) + timeouts(0, 3)
    second = "".join(timeout(rank, seq=40, time="302 12:00:00.1") for rank in (0, 2, 3))
    found = explained(first + second)
    assert blamed(found) == ("stalled", "silent", [1])
    assert "earlier run" in found.details[-1]


@pytest.mark.parametrize("prefix", ["[rank5]: ", ""], ids=["uncaught", "before PyTorch 2.2"])
def test_a_cancellation_excuses_only_the_errors_that_follow_it(prefix):
    error = prefix + REMOTE
    assert blamed(explained(WORLD + error + CANCEL, ended=True)) == ("failed", "collective_error", [])
    assert explained(WORLD + CANCEL + error, ended=True) is None
    # In files of their own, nothing tells which came first.
    assert explained(WORLD + error, CANCEL, ended=True) is None


def test_a_printed_error_of_the_rendezvous_may_have_been_retried():
    assert explained(WORLD + "torch.distributed.DistStoreError: wait timeout\n", ended=True) is None


def test_of_the_ranks_that_torchrun_found_dead_the_one_that_blames_no_peer_was_first():
    errors = "".join(f"[rank{rank}]: {REMOTE}" for rank in (0, 2, 3))
    table = "".join(torchrun_entry(rank, 1, root=rank == 0) for rank in (1, 2, 3, 0))
    assert blamed(explained(errors + table)) == ("failed", "exit", [1])
    stopped = "Sending process 4101 closing signal SIGTERM\n"
    assert blamed(explained(errors + stopped + table)) == ("failed", "collective_error", [])


def test_torchruns_table_alone_does_not_make_its_root_cause_the_culprit():
    root = torchrun_entry(0, 1)
    found = explained(torchrun_entry(1, 1, root=False) + root)
    assert blamed(found) == ("failed", "exit", []) and "stderr" in found.missing[0]
    for later in (torchrun_entry(1, -15, False), torchrun_entry(1, 1, False, "2026-03-02_10:15:09")):
        found = explained(later + root)
        assert blamed(found) == ("failed", "exit", [0]) and "has lost a peer" in found.missing[0]


def test_a_data_loader_that_runs_out_raises_an_exception():
    found = explained(f"[rank2]: StopIteration\n[rank0]: {REMOTE}")
    assert found.summary == "Rank 2 raised an exception: StopIteration."


def test_pytorchs_check_of_the_calls_names_the_minority():
    def call(rank):
        op = "ALLGATHER" if rank == 2 else "ALLREDUCE"
        return f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=5, OpType={op})"

    lines = [
        f"[rank{own}]: RuntimeError: Detected mismatch between collectives on ranks. {call(own)}, "
        f"but {call(other)}.\n"
        for own, other in ((0, 2), (2, 0), (1, 2), (3, 2))
    ]
    found = explained("".join(lines))
    assert blamed(found) == ("failed", "mismatch", [2])
    assert found.summary == "Rank 2 called AllGather 5, and the others AllReduce 5."
    assert blamed(explained("".join(lines[:2])))[2] == [0, 2]


def test_torchruns_tables_tell_two_runs_apart():
    first = f"[rank0]: {REMOTE}" + torchrun_entry(0, 1, root=False) + torchrun_entry(2, -9)
    second = "[rank1]: KeyError: 'x'\n" + "".join(
        torchrun_entry(rank, code, root=rank == 1, time="2026-03-02_12:00:00").replace("pid: 41", "pid: 52")
        for rank, code in ((0, -15), (1, 1))
    )
    for logs in ([first + second], [second, first]):
        found = explained(*logs)
        assert [(each.rank, each.pid) for each in found.culprits] == [(1, 5201)]
        assert "earlier run" in found.details[-1]
