"""The right answer for a simulated job, with the fault's cost measured by running without it."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import Literal

from pydantic import BaseModel

from laterank.model.defaults import PAGE_SCORE
from laterank.model.verdicts import VERDICTS, Verdict
from laterank.producers.simulator.engine import Clocks, Engine, Step
from laterank.producers.simulator.recorder import recorded
from laterank.producers.simulator.spec import JobSpec

_UNEVEN = {"checkpoints", "rank0_checkpoints", "uneven_batches", "rotating_laggard", "heavy_stage"}
_LATE = ("slow_gpu", "slow_host", "late_cpu", "slow_cpu")
_COMPARED_STEPS = 40
_COMPARED_RECORDS = 2_000_000


class Culprit(BaseModel):
    rank: int
    host: str
    pid: int
    gpu: str
    # The share of wall time lost were it the only slow one, which is what the score estimates.
    lost_share: float | None


class Truth(BaseModel):
    format: Literal[1] = 1
    simulated: Literal[True] = True
    verdict: Verdict
    pages: bool
    culprits: list[Culprit]
    # When the first step with the fault began, by a clock without skew. None if no step had it.
    onset_at: datetime | None
    # The share of wall time that the fault costs while it lasts, with the gaps between its bursts.
    lost_share: float
    # How long a step takes meanwhile. None without a fault, and in a stall.
    faulty_step_s: float | None
    spec: JobSpec

    def starting(self, start: datetime) -> "Truth":
        onset_at = self.onset_at and self.onset_at + (start - self.spec.start)
        spec = self.spec.model_copy(update={"start": start})
        return self.model_copy(update={"onset_at": onset_at, "spec": spec})


def find_truth(engine: Engine) -> Truth:
    spec = engine.spec
    steps = engine.steps()
    first = None if spec.fault == "none" else next((step for step in steps if step.faulty), None)
    culprits = engine.culprits if first else []
    lost_share, faulty_step_s = (1.0 if first else 0.0), None
    shares: dict[int, float] = {}
    if first and spec.fault != "stall":
        limit = min(_COMPARED_STEPS, 1 + _COMPARED_RECORDS // len(engine.program.slot))
        count = 1 + sum(step.faulty for step in islice(steps, limit))
        healthy_s = _elapsed_s(engine, first, count, None)
        faulty_s = _elapsed_s(engine, first, count, culprits)
        burst_share = _burst_share(engine, first) if spec.burst_s else 1.0
        lost_share, faulty_step_s = burst_share * (1 - healthy_s / faulty_s), faulty_s / count
        if spec.fault in _LATE:
            for gpu in culprits:
                alone_s = _elapsed_s(engine, first, count, [gpu]) if len(culprits) > 1 else faulty_s
                shares[gpu] = burst_share * (1 - healthy_s / alone_s)
    verdict = _verdict(engine, lost_share) if first else None
    verdict = verdict or ("imbalance" if _UNEVEN & set(spec.disturbances) else "healthy")
    if not recorded(engine.program).any():
        verdict = "insufficient_data"
    processes = [engine.cluster.processes[gpu] for gpu in culprits]
    return Truth(
        verdict=verdict,
        pages=VERDICTS[verdict].pages,
        culprits=[
            Culprit(rank=rank, host=at.host, pid=at.pid, gpu=at.gpu, lost_share=shares.get(rank))
            for rank, at in zip(culprits, processes, strict=True)
        ],
        onset_at=spec.start + timedelta(seconds=first.began_s) if first else None,
        lost_share=lost_share,
        faulty_step_s=faulty_step_s,
        spec=spec,
    )


def _burst_share(engine: Engine, first: Step) -> float:
    """The share of time in faulty steps, from the first on. A step that begins in a burst outlasts it."""
    faulty_s = all_s = 0.0
    for step in islice(engine.steps(), first.number, None):
        if step.began_s >= (engine.spec.end_s or math.inf):
            break
        length_s = float(step.after.gpu_s.min()) - step.began_s
        faulty_s, all_s = faulty_s + length_s * step.faulty, all_s + length_s
    return faulty_s / all_s


def _elapsed_s(engine: Engine, first: Step, count: int, culprits: Sequence[int] | None) -> float:
    now_s = first.after.gpu_s.max()
    clocks = Clocks(first.after.gpu_s - now_s, first.after.cpu_s - now_s)
    for number in range(first.number, first.number + count):
        clocks = engine.run(number, clocks, culprits).after
    return float(clocks.gpu_s.max())


def _verdict(engine: Engine, lost_share: float) -> Verdict | None:
    fault = engine.spec.fault
    if fault == "stall":
        return "stalled"
    if fault in ("slow_nic", "slow_fabric"):
        # Where every transfer between hosts crosses the slow NIC, nothing tells it from the fabric.
        return "slow_link" if (engine.program.between_hosts & ~engine.slowed).any() else "fabric"
    return "late_rank" if fault in _LATE and lost_share >= PAGE_SCORE else None
