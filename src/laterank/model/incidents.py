"""An incident: one verdict on a job, with its suspects and evidence."""

import json
from datetime import datetime
from itertools import zip_longest
from typing import Any, Literal, Self

import pydantic_core
from pydantic import BaseModel

from laterank.model.verdicts import Verdict

Resolution = Literal["recovered", "job_ended", "no_data"]
# The column `suspects` needs a host and has no rank. So this key of `evidence` lists the rank of each of its
# entries, followed by those of the suspects whose host is unknown.
_RANKS = "suspect_ranks"


class Suspect(BaseModel):
    # None where the evidence gives only a rank.
    host: str | None
    node: str | None = None
    # None where the whole host is suspected.
    pid: int | None = None
    gpu: str | None = None
    score: float | None = None
    # The rank in the whole job, where it is known.
    rank: int | None = None


def suspect_name(suspect: Suspect) -> str:
    """Such as "gpu-02 pid 4105 (GPU 0000:2b:00.0)", after "rank 5 on" where that is known."""
    place = [suspect.node or suspect.host, None if suspect.pid is None else f"pid {suspect.pid}"]
    where = " ".join(filter(None, [*place, suspect.gpu and f"(GPU {suspect.gpu})"]))
    if suspect.rank is None:
        return where or "a process"
    return f"rank {suspect.rank} on {where}" if where else f"rank {suspect.rank}"


class Wait(BaseModel):
    """One step in the chain of who waited for whom, which starts at the culprit."""

    comm: str
    op: str
    # The member that the others waited for. Past the first step, it is itself a victim.
    host: str
    pid: int
    rank: int
    waiters: int
    # The share of wall time that a typical waiter lost here.
    wait_share: float


class SlowTransfer(BaseModel):
    comm: str
    op: str
    bytes: int
    nranks: int
    hosts: list[str]
    busbw_gbs: float
    expected_gbs: float
    against: Literal["siblings", "past", "baseline"]


class RankGroup(BaseModel):
    """The ranks of a stopped job that stood in the same place."""

    # Such as "ranks 0 to 3" and "waited in AllReduce 9, and timed out".
    who: str
    stood: str
    is_suspect: bool = False
    # 0 for a whole host.
    ranks: int
    # The first few of them.
    hosts: list[str]
    host_count: int
    # From the job's first dated report of trouble to the group's first.
    after_s: int | None = None


class Evidence(BaseModel):
    """What a verdict rests on. A field that does not apply to the verdict is left out."""

    # late_rank: gpu, cpu (the CPU or data loader, from verbose records) or unknown.
    # imbalance: heavy_stage, hot_experts, rotating or checkpoints. stalled: silence or watchdog.
    kind: str | None = None
    step_us: int | None = None
    span_s: float | None = None
    # Shares of wall time spent outside NCCL.
    own_share: float | None = None
    peer_own_share: float | None = None
    chain: list[Wait] = []
    slow_transfers: list[SlowTransfer] = []
    healthy_comms: int | None = None
    silent_s: float | None = None
    # failed and stalled: a key of laterank.model.hang_causes.CAUSES, the sentences that support it, those
    # that say what the input lacks, and the network port at fault.
    cause: str | None = None
    details: list[str] = []
    missing: list[str] = []
    port: str | None = None
    # failed and stalled: how many ranks the job has, which may be more than the input is from.
    world_size: int | None = None
    standings: list[RankGroup] = []

    @property
    def is_against_baselines(self) -> bool:
        return any(slow.against == "baseline" for slow in self.slow_transfers)


class Incident(BaseModel):
    job: str
    attempt: str
    id: str
    verdict: Verdict
    # One plain sentence, with its figures.
    summary: str
    # Worst first.
    suspects: list[Suspect] = []
    evidence: Evidence = Evidence()
    pages: bool
    # The culprit, as far as it is known: a slow fabric has no host. A slow host has its worst GPU's pid.
    host: str | None = None
    node: str | None = None
    cluster: str | None = None
    labels: dict[str, str] = {}
    pid: int | None = None
    gpu: str | None = None
    score: float | None = None
    # The true cost lies between these. GPU-hours are counted at the lower one.
    score_low: float | None = None
    score_high: float | None = None
    coverage: float | None = None
    # Incidents that overlap in time share the cost of the costliest, so that they can be added up.
    gpu_hours_lost: float | None = None
    gpu_hours_per_hour: float | None = None
    onset_at: datetime
    opened_at: datetime
    # The event time of the latest evidence.
    updated_at: datetime
    resolved_at: datetime | None = None
    resolution: Resolution | None = None
    # When the fault was last seen. It is set on resolving, which waits for some time of good evidence.
    ended_at: datetime | None = None

    @property
    def lasted_until(self) -> datetime:
        """As far as is known. Incidents that an earlier release resolved have no `ended_at`."""
        return self.ended_at or self.resolved_at or self.updated_at

    def as_row(self) -> dict[str, Any]:
        """The incident as a row of the `incidents` table, without the `version` column."""
        evidence = self.evidence.model_dump(mode="json", exclude_defaults=True)
        placed = [suspect for suspect in self.suspects if suspect.host]
        ranks = [each.rank for each in placed + [suspect for suspect in self.suspects if not suspect.host]]
        if any(rank is not None for rank in ranks):
            evidence[_RANKS] = ranks
        return self.model_dump() | {
            "suspects": [suspect.model_dump(exclude={"rank"}) for suspect in placed],
            "evidence": pydantic_core.to_json(evidence, inf_nan_mode="null").decode(),
            "labels": json.dumps(self.labels, sort_keys=True),
        }

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        evidence = json.loads(row["evidence"] or "{}")
        pairs = zip_longest(row["suspects"], evidence.pop(_RANKS, []))
        suspects = [(suspect or {"host": None}) | {"rank": rank} for suspect, rank in pairs]
        return cls(**row | {"evidence": evidence, "suspects": suspects})
