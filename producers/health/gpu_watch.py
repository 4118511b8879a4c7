"""Follows whether each GPU of the node works, spins or idles, while RAS watches a job."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from laterank.model.gpu_reading import GpuState
from laterank.producers.health.gpus import Utilisation

# Four of these just exceed the default of --frozen-after-s.
SAMPLE_INTERVAL_S = 9.0
# Real work that fills a GPU also keeps its memory busy for far more of the time than this.
_LEAST_BUSY_PERCENT, _MOST_IDLE_PERCENT = 95, 2


class Held(NamedTuple):
    state: GpuState
    held_us: int
    has_worked: bool


class GpuWatch:
    def __init__(self, is_suspended: Callable[[int], bool]) -> None:
        self._is_suspended = is_suspended
        self._last: dict[int, Held] = {}
        self._sampled_s = 0.0

    def take(self, gpus: Sequence[Utilisation], now_s: float) -> dict[int, Held]:
        """By pid. `now_s` is a monotonic clock's time."""
        passed_us, self._sampled_s = round((now_s - self._sampled_s) * 1e6), now_s
        last, self._last = self._last, {}
        for pid, gpu in _owners(gpus).items():
            if self._is_suspended(pid):
                continue
            state, before = _state(gpu), last.get(pid)
            held_us = before.held_us + passed_us if before and before.state == state else 0
            has_worked = gpu.memory_percent > _MOST_IDLE_PERCENT or bool(before and before.has_worked)
            self._last[pid] = Held(state, held_us, has_worked)
        return self._last


def _state(gpu: Utilisation) -> GpuState:
    if gpu.kernel_percent <= _MOST_IDLE_PERCENT and gpu.memory_percent <= _MOST_IDLE_PERCENT:
        return "idle"
    spins = gpu.kernel_percent >= _LEAST_BUSY_PERCENT and gpu.memory_percent <= _MOST_IDLE_PERCENT
    return "spinning" if spins else "working"


def _owners(gpus: Sequence[Utilisation]) -> dict[int, Utilisation]:
    """The processes that each have one GPU to themselves. A shared GPU does not say whose kernel runs."""
    alone = {pid for gpu in gpus if len(gpu.pids) == 1 for pid in gpu.pids}
    # PyTorch's ranks often leave an unused context on the first GPU.
    users = [(gpu.pids if len(gpu.pids) == 1 else gpu.pids - alone, gpu) for gpu in gpus]
    uses = Counter(pid for pids, _ in users for pid in pids)
    return {pid: gpu for pids, gpu in users for pid in pids if len(pids) == 1 == uses[pid]}
