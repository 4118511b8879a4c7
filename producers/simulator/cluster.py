"""Who takes part in a simulated job: its processes, and the communicators that join them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from laterank.producers.simulator.spec import JobSpec

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Purpose = Literal["world", "data", "replica", "tensor", "pipeline", "expert", "embedding"]
# Each use of randomness has a stream of its own, so that changing one option leaves the rest as it was.
Use = Literal["names", "culprit", "speeds", "step", "dumps", "loss", "disturbance", "polling", "layers"]


def random(spec: JobSpec, use: Use, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([int.from_bytes(use.encode()[:4]), step, spec.seed])


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    device: int

    @property
    def bus(self) -> int:
        return 0x1B + 0x0E * self.device

    @property
    def gpu(self) -> str:
        return f"0000:{self.bus:02x}:00.0"


@dataclass(frozen=True)
class Communicator:
    purpose: Purpose
    hash: int
    # By rank in the communicator: the rank in the job.
    gpus: list[int]
    nnodes: int
    name: str | None

    @property
    def id(self) -> str:
        """As Inspector writes it: the hash in hex, cut short."""
        return f"{self.hash:#x}"[:16]


@dataclass(frozen=True)
class Member:
    """One GPU as a rank of one communicator."""

    comm: Communicator
    rank: int
    gpu: int


class Cluster:
    """Ranks count through a tensor group, then the replicas, then the stages, as in Megatron."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.grid = np.arange(spec.gpus).reshape(spec.pipeline, spec.replicas, spec.tensor)
        self.host_of: Ints = np.arange(spec.gpus) // spec.gpus_per_host
        self.stage_of: Ints = np.arange(spec.gpus) // (spec.replicas * spec.tensor)
        self.replica_of: Ints = np.arange(spec.gpus) // spec.tensor % spec.replicas
        rng = random(spec, "names")
        first_pids = rng.integers(3_000, 60_000, spec.hosts).tolist()
        width = max(2, len(str(spec.hosts)))
        self.processes = [
            Process(f"sim-{host + 1:0{width}}", first_pids[host] + device, device)
            for host, device in (divmod(gpu, spec.gpus_per_host) for gpu in range(spec.gpus))
        ]
        self.members: list[Member] = []
        # By purpose and GPU: the index in `members`, or -1.
        self.member_of: dict[Purpose, Ints] = {}
        for purpose, groups in self._communicators().items():
            indexes = self.member_of[purpose] = np.full(spec.gpus, -1)
            indexes[groups.ravel()] = len(self.members) + np.arange(groups.size)
            for gpus in groups.tolist():
                nnodes = len({gpu // spec.gpus_per_host for gpu in gpus})
                name = purpose if spec.comm_names and spec.plugin.has_rings else None
                comm = Communicator(purpose, int.from_bytes(rng.bytes(8)), gpus, nnodes, name)
                self.members += [Member(comm, rank, gpu) for rank, gpu in enumerate(gpus)]
        self.ranks: Ints = np.array([member.rank for member in self.members])
        self.nranks: Ints = np.array([len(member.comm.gpus) for member in self.members])
        self.nnodes: Ints = np.array([member.comm.nnodes for member in self.members])

    def groups(self, purpose: Purpose, stages: tuple[int, ...]) -> Ints:
        """The GPUs of these stages, a row for each set that communicates for the purpose."""
        grid = self.grid[list(stages)]
        if purpose == "world":
            return grid.reshape(1, -1)
        if purpose == "tensor":
            return grid.reshape(-1, self.spec.tensor)
        if purpose in ("pipeline", "embedding"):
            return grid.reshape(len(stages), -1).T
        if purpose == "replica":
            shards = self.spec.shards
            by_shard = grid.reshape(len(stages), -1, shards * self.spec.tensor).transpose(0, 2, 1)
            return by_shard.reshape(-1, self.spec.replicas // shards)
        size = self.spec.experts if purpose == "expert" else self.spec.shards
        return grid.transpose(0, 2, 1).reshape(-1, size)

    def culprits(self) -> list[int]:
        spec = self.spec
        if not spec.has_culprit:
            return []
        named = spec.culprits or [int(random(spec, "culprit").integers(spec.gpus))]
        if spec.fault == "slow_host":
            return [int(gpu) for gpu in np.flatnonzero(np.isin(self.host_of, self.host_of[named]))]
        return sorted(set(named))

    def _communicators(self) -> dict[Purpose, Ints]:
        stages = tuple(range(self.spec.pipeline))
        purposes: list[Purpose] = ["world"] if self.spec.scalar_sync else []
        purposes += [] if self.spec.gradients == "none" else ["data", "replica"]
        purposes += ["tensor", "pipeline", "expert"]
        found = {purpose: self.groups(purpose, stages) for purpose in purposes}
        found["embedding"] = self.groups("embedding", tuple(sorted({0, stages[-1]})))
        return {purpose: groups for purpose, groups in found.items() if groups.shape[1] > 1}
