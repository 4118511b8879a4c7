"""What logs, dumps and agents say about a job that hung or died, in one form whatever the source.

Facts travel from decode to the judge and are part of its saved state, so add fields only at the end.
"""

from typing import Literal

import msgspec

from laterank.model.gpu_reading import GpuState
from laterank.model.hang_causes import FaultCause

# PyTorch's name for the group of all ranks. Its groups are "pg:NAME", and NCCL's have their `comm` id.
DEFAULT_GROUP = "pg:0"
# The table in which a decoder returns facts. It is not stored.
FACTS_TABLE = "hang_facts"


class _Frozen(msgspec.Struct, frozen=True, array_like=True):
    pass


class Who(_Frozen, frozen=True):
    """As much as the source knows of a process. The reasoning ties the parts together."""

    # The rank in the whole job.
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    gpu: str | None = None
    node: str | None = None
    # The index among its host's ranks.
    local_rank: int | None = None
    # Slurm's task number, which is the rank only where each GPU has its own task.
    task: int | None = None


class When(_Frozen, frozen=True):
    read_at_us: int
    ts_us: int | None = None
    # PyTorch writes no year, so `ts_us` has that of `modified_us` or `read_at_us`, or the one before.
    year_known: bool = True
    # A hash of the file's path. Its `file_id` would not do, because that changes as the file grows.
    file: int | None = None
    offset: int = 0
    # When the file was last written to, if that was long before it was read.
    modified_us: int | None = None


class Position(_Frozen, frozen=True):
    """How far a rank has got in one group. Collectives count from 1."""

    group: str
    enqueued: int
    completed: int | None = None
    # Set where the source counts each op apart.
    op: str | None = None


class Operation(_Frozen, frozen=True):
    """One call of one rank. What the source does not tell is None."""

    group: str | None = None
    seq: int | None = None
    op: str | None = None
    # Set only where all members must pass the same.
    elements: int | None = None
    dtype: str | None = None
    # Of a Send or Recv: the other end's rank in the group.
    peer: int | None = None
    # Whether its kernel has started, where the job records that.
    started: bool | None = None


class Member(_Frozen, frozen=True, tag="member"):
    """A process holds a rank of a NCCL communicator."""

    who: Who
    when: When
    comm: str | None
    rank: int | None
    nranks: int | None
    cluster: str | None = None
    labels: str | None = None


class Address(_Frozen, frozen=True, tag="address"):
    who: Who
    when: When
    address: str


class Group(_Frozen, frozen=True, tag="group"):
    """The global ranks of a PyTorch group in its own order, as the arguments of `range`s."""

    name: str
    label: str | None
    ranges: tuple[tuple[int, int, int], ...]


class Standing(_Frozen, frozen=True, tag="standing"):
    """Where one rank stands. A later one from the same dump, RAS or call log replaces it."""

    who: Who
    when: When
    source: Literal["dump", "watchdog", "ras", "calls"]
    positions: tuple[Position, ...] = ()
    # Its oldest unfinished operation. Several are the Sends and Recvs of one batch.
    waits: tuple[Operation, ...] = ()
    # The source would show any unfinished operation, so without `waits` the rank is outside NCCL.
    complete: bool = False
    # Its latest collectives in each group, for finding mismatches. The very latest comes last.
    recent: tuple[Operation, ...] = ()
    # Its rank in the group that it waits in.
    group_rank: int | None = None
    timed_out: bool = False
    waited_ms: int | None = None
    # Another rank's line told this, and none of its own need be in the input.
    hearsay: bool = False


class Fault(_Frozen, frozen=True, tag="fault"):
    who: Who
    when: When
    cause: FaultCause
    # A few words of a known shape, such as "signal 11" or "port mlx5_1:1".
    detail: str | None = None
    # The host or address at the other end.
    peer: str | None = None
    # printed: an error that the program may have caught. warned: NCCL's warning, which a job may outlive.
    # fatal: it ends the process. first: and the launcher saw it end before the others on its host.
    certainty: Literal["printed", "warned", "fatal", "first"] = "fatal"
    # How many NCCL calls the process had logged by then.
    calls: int | None = None


class Lag(_Frozen, frozen=True, tag="lag"):
    """Something else has picked out a rank: PyTorch's desync report, or a count of Inspector's records."""

    who: Who
    when: When
    source: Literal["desync", "records"]
    # The desync report gives ranks within the group that timed out.
    group_rank: int | None = None
    # The collective that it has not joined, or has joined and not finished.
    seq: int | None = None
    joined: bool = False


class Gap(_Frozen, frozen=True, tag="gap"):
    """Lines were lost before laterank read them, so a rank's silence proves nothing."""

    who: Who
    when: When
    reason: Literal["ray_dedup"]
    lines: int


class GpuUse(_Frozen, frozen=True, tag="gpu_use"):
    """What NVML shows of a rank's GPU. The fields are those of a GpuReading."""

    who: Who
    when: When
    state: GpuState
    held_us: int
    has_worked: bool


Fact = Member | Address | Group | Standing | Fault | Lag | Gap | GpuUse
