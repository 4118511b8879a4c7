"""On a stand-in for NVML. test_ras_poller.py follows its readings through the stages."""

import pytest

from laterank.producers.health.gpu_watch import GpuWatch
from laterank.producers.health.gpus import read_utilisation
from tests.support.nvml import IDLE, SPINNING, WORKING, Nvml


@pytest.mark.parametrize(
    ("pids", "states"),
    [
        ([[1], [2]], {1: "idle", 2: "spinning"}),
        ([[1, 2], [2]], {1: "idle", 2: "spinning"}),
        ([[1, 9], [2]], {2: "spinning"}),
        ([[1], [1]], {}),
        ([[], [2]], {2: "spinning"}),
    ],
    ids=["one each", "a stray context", "shared", "a process with two GPUs", "unused"],
)
def test_a_gpu_speaks_only_for_a_process_that_has_it_to_itself(pids, states):
    gpus = read_utilisation(Nvml([(pids[0], *IDLE), (pids[1], *SPINNING)]))
    assert {pid: held.state for pid, held in GpuWatch(lambda _: False).take(gpus, 0).items()} == states


def test_a_state_is_held_until_it_changes_or_the_process_is_suspended():
    suspended, found = set(), []
    watch = GpuWatch(suspended.__contains__)
    for now_s, rates in enumerate([WORKING, SPINNING, SPINNING, (50, 0), IDLE, IDLE, IDLE]):
        suspended ^= {1} if now_s >= 5 else set()
        held = watch.take(read_utilisation(Nvml([([1], *rates)])), now_s).get(1)
        found.append(held and (held.state, held.held_us / 1e6))
    assert found == [
        ("working", 0),
        ("spinning", 0),
        ("spinning", 1),
        ("working", 0),
        ("idle", 0),
        None,
        ("idle", 0),
    ]
