"""What RAS, NVML and Flight Recorder would show of a simulated job, by its kernels' dependencies."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from laterank.producers.simulator.cluster import Cluster, Floats
from laterank.producers.simulator.engine import Clocks, Engine, Step
from laterank.producers.simulator.program import OPS, SEND
from laterank.producers.simulator.spec import JobSpec
from tests.support.hangs import dump, entry
from tests.support.nvml import Nvml
from tests.support.ras import RasJob

# The job is taken to have run for so many steps before the simulation begins.
_EARLIER_STEPS = 100
_TORCH_OPS = ("all_reduce", "_all_gather_base", "_reduce_scatter_base", "send", "recv")
# NVML averages over a second, which is looked at in so many places.
_SAMPLE_S = np.linspace(-1, 0, 20)
# For how much of its time a computing kernel keeps the memory busy. NCCL's kernels count as not at all.
_MEMORY_SHARE = 0.2


class _StopsAt(Engine):
    def __init__(self, cluster: Cluster, gpu: int, launched: int) -> None:
        super().__init__(cluster)
        self.culprits, self._launched = [gpu], launched

    def launched_before_stall(self, slots: int) -> int:
        return self._launched


class StuckKernel(Engine):
    """The culprit's CPU goes on launching, but the computation before one of its operations never ends."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        slots = np.flatnonzero(self.program.slot_gpu == self.culprits[0])
        self.slot = int(slots[super().launched_before_stall(len(slots))])

    def launched_before_stall(self, slots: int) -> int:
        return slots

    def run(self, number: int, before: Clocks, culprits: Sequence[int] | None) -> Step:
        usual_s = self._work_s[self.slot]
        self._work_s[self.slot] = np.inf if culprits else usual_s
        step = super().run(number, before, culprits)
        self._work_s[self.slot] = usual_s
        return step


class SimulatedJob:
    def __init__(self, spec: JobSpec, synchronous: bool, engine: Engine | None = None) -> None:
        """A synchronous CPU waits for each operation, as pipelines do. Otherwise it launches a step ahead."""
        self.engine = engine or Engine(Cluster(spec))
        self.cluster, self._program = self.engine.cluster, self.engine.program
        self._steps, self._synchronous = list(self.engine.steps()), synchronous
        self._launched_s = np.array([self._launches_s(step) for step in self._steps])

    def _launches_s(self, step: Step) -> Floats:
        return self._reached_s(step) if self._synchronous else step.enqueued_s

    def _reached_s(self, step: Step) -> Floats:
        """When each operation starts. One that is behind an endless computation only gets enqueued."""
        if not (step.faulty and isinstance(self.engine, StuckKernel)):
            return step.started_s
        return np.where(self._program.slot == self.engine.slot, step.enqueued_s, step.started_s)

    @property
    def stopped_s(self) -> float:
        """When the last operation ended, which in a hang is when the job came to a standstill."""
        return max(
            float(step.stopped_s.max(where=np.isfinite(step.stopped_s), initial=0)) for step in self._steps
        )

    def address(self, gpu: int) -> str:
        return "10.{}.{}.1".format(*divmod(int(self.cluster.host_of[gpu]), 256))

    def launches(self, at_s: float) -> Any:
        """By record of the program, how often it has been launched."""
        return (self._launched_s <= at_s).sum(axis=0) + _EARLIER_STEPS

    def has_twin(self, *, in_records: bool) -> bool:
        """Whether another rank's stop leaves the very same counts in RAS, and if asked, the same records.

        No reasoning can tell two such hangs apart. Each rank is tried at the first operation that it never
        finishes, in the step of the hang.
        """
        program, step = self._program, next(each for each in self._steps if each.faulty)
        for gpu in set(range(self.engine.spec.gpus)) - set(self.engine.culprits):
            own = program.gpu == gpu
            stuck = program.slot[own & ~np.isfinite(step.stopped_s)]
            launched = int(np.searchsorted(np.unique(program.slot[own]), stuck.min())) if len(stuck) else None
            # Had it stopped before a collective that it has launched, its count would differ.
            if launched is None or not program.is_p2p[program.slot == stuck.min()].all():
                continue
            twin = SimulatedJob(self.engine.spec, self._synchronous, _StopsAt(self.cluster, gpu, launched))
            if np.array_equal(twin._traces(in_records), self._traces(in_records)):
                return True
        return False

    def _traces(self, in_records: bool) -> Any:
        launched = np.isfinite(self._launched_s).sum(axis=0) * ~self._program.is_p2p
        return [launched, sum(np.isfinite(step.stopped_s) * in_records for step in self._steps)]

    def ras(self, launches: Any) -> RasJob:
        """RAS counts the launches of collectives. It counts no Send or Recv, and so no all-to-all."""
        program, members = self._program, self.cluster.members
        counts = np.zeros((len(members), len(OPS)), np.int64)
        np.add.at(counts, (program.member, program.op), launches)
        gpus = [(self.address(gpu), each.pid, each.device) for gpu, each in enumerate(self.cluster.processes)]
        # PyTorch's default group spans the job, even where it only serves a barrier at the start.
        comms = {1: [(gpu, {"AllReduce": 1}) for gpu in range(len(gpus))]}
        for member, own in zip(members, counts[:, :SEND].tolist(), strict=True):
            comms.setdefault(member.comm.hash, []).append((member.gpu, dict(zip(OPS, own, strict=False))))
        return RasJob(gpus, comms)

    def nvml(self, gpus: range, at_s: float) -> Nvml:
        """One node's NVML. A GPU is busy while it computes, or has a kernel of NCCL that has not ended.

        An endless computation leaves the memory alone, and so looks just like a kernel that waits.
        """
        rates = []
        for gpu in gpus:
            computes_from, starts, stops = (
                np.searchsorted(each, at_s + _SAMPLE_S) for each in self._spans[gpu]
            )
            computes = computes_from > starts
            kernel, memory = (computes | (starts > stops)).mean(), _MEMORY_SHARE * computes.mean()
            rates.append(([self.cluster.processes[gpu].pid], round(100 * kernel), round(100 * memory)))
        return Nvml(rates)

    @cached_property
    def _spans(self) -> list[list[Floats]]:
        """By GPU, each sorted: when the computation before each operation began, and its starts and stops."""
        started_s = np.array([self._reached_s(step) for step in self._steps])
        stopped_s = np.array([step.stopped_s for step in self._steps])
        times_s = started_s - self.engine._work_s[self._program.slot], started_s, stopped_s
        owns = (self._program.gpu == gpu for gpu in range(self.engine.spec.gpus))
        return [[np.sort(each[:, own], axis=None) for each in times_s] for own in owns]

    def flight_recorder(self, gpu: int) -> dict[str, Any]:
        """The rank's dump once nothing moves any more, from the step before the hang on."""
        program, members = self._program, self.cluster.members
        names = {
            comm: str(number + 1) for number, comm in enumerate(dict.fromkeys(at.comm.hash for at in members))
        }
        own = np.flatnonzero(program.gpu == gpu)
        slots = np.split(own, np.flatnonzero(np.diff(program.slot[own])) + 1)
        first = next(number for number, step in enumerate(self._steps) if step.faulty)
        numbers: Counter[str] = Counter()
        entries, groups = [], {}
        for step in self._steps[max(first - 1, 0) :]:
            for records in (each for each in slots if np.isfinite(self._launches_s(step)[each[0]])):
                member = members[program.member[records[0]]]
                group = names[member.comm.hash]
                groups[group] = member.comm.gpus
                numbers[group] += 1
                state = "completed" if np.isfinite(step.stopped_s[records]).all() else "scheduled"
                entries += self._entries(
                    records, member.comm.purpose, member.rank, group, numbers[group], state
                )
        return dump(entries, {"0": range(len(self.cluster.processes))} | groups)

    def _entries(self, records: Any, purpose: str, rank: int, group: str, seq: int, state: str) -> list[Any]:
        program = self._program
        if purpose != "pipeline":
            op = "all_to_all" if purpose == "expert" else _TORCH_OPS[program.op[records[0]]]
            return [entry(seq, f"nccl:{op}", group, state)]
        # As batch_isend_irecv leaves them: only the entry that closes the batch is ever marked as completed.
        lanes = [
            f"nccl:{_TORCH_OPS[op]} {rank}{'->' if op == SEND else '<-'}{peer}"
            for op, peer in zip(program.op[records].tolist(), program.peer[records].tolist(), strict=True)
        ]
        batch = [entry(0, name, group, "scheduled", p2p_seq_id=seq, is_p2p=True) for name in lanes]
        return [*batch, entry(0, "nccl:coalesced", group, state, p2p_seq_id=seq, is_p2p=True)]
