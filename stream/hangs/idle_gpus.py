"""Tells by their GPUs which ranks wait in NCCL, and which have stopped launching.

RAS counts no Send or Recv, so a transfer that never happens looks alike from both ends. But the end that
waits has a kernel spinning on its GPU, and the end that never came has none.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from laterank.model.hang_facts import GpuUse
from laterank.model.wording import counted
from laterank.stream.hangs.directory import Directory, Rank
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.rank_names import names, sentence

_MAY_WAIT_FOR_STAGE = (
    "RAS counts no Send or Recv, so if this job is a pipeline, a suspect may only wait for another stage."
)
_MAY_WAIT_ON_CPU = (
    "An idle rank may itself wait on the CPU, as in gloo, for one that is stuck in a kernel. "
    "Its stack shows whether it does."
)


def why_undecided(uses: Sequence[GpuUse], gpus: int) -> str | None:
    """None if a few GPUs idle, and all the others spin."""
    if not uses or len(uses) != gpus:
        return (
            f"NVML would show which GPUs wait, but it has reported on {len(uses)} of {counted(gpus, 'GPU')}. "
            "That takes an agent with --ras on every node, and a whole GPU for each process."
        )
    states = Counter(use.state for use in uses)
    # One sample can fall between two kernels.
    if states["working"] or not all(use.held_us for use in uses):
        return "NVML shows that some GPUs are working, or just were."
    if not states["idle"]:
        return "NVML shows a kernel on every GPU, and not which of them only wait."
    if states["idle"] > states["spinning"]:
        return "NVML shows that most GPUs are idle, as they are in a pause, or when ranks wait on the CPU."
    return None


def with_idle_gpus(
    found: Explanation, uses: Sequence[GpuUse], directory: Directory, uneven: Collection[str]
) -> Explanation:
    """`found` is what the counters say, and `uneven` the communicators in which RAS's counts differ."""
    if reason := why_undecided(uses, directory.size):
        has_subgroups = any(1 < size < directory.size for size in directory.comm_sizes.values())
        if found.cause == "absent" and has_subgroups:
            found.missing.append(f"{_MAY_WAIT_FOR_STAGE} {reason}")
            if uneven and sum(use.state == "spinning" for use in uses) == directory.size:
                found.summary += " Every GPU has a kernel, so the stuck one may be in another stage."
                found.culprits = _with_other_stages(found.culprits, directory, uneven)
        elif len(found.culprits) != 1:
            found.missing.append(reason)
        return found
    idle = [rank for use in uses if use.state == "idle" and (rank := directory.find(use.who))]
    spinning = counted(len(uses) - len(idle), "GPU")
    evidence = f"NVML shows no kernel for {names(idle, brief=True)}, and one spinning on {spinning}."
    details = [evidence, *found.details]
    # A rank that waits on the CPU is idle too, so the counters still choose among the idle ones.
    culprits = [rank for rank in found.culprits if rank in idle]
    if found.culprits and len(culprits) == len(found.culprits):
        found.details = details
        return found
    details.append(_MAY_WAIT_ON_CPU)
    summary = sentence(f"{names(culprits or idle)} stopped launching kernels while the other GPUs wait")
    if culprits or not found.culprits:
        return Explanation("stalled", "absent", summary, culprits or idle, details)
    # A rank that is stuck in a kernel of its own spins too, so those that the counters name stay suspects.
    behind = names(found.culprits, brief=True)
    summary += f" The counters point to {behind} instead, which may only wait in a Send or Recv."
    return Explanation("stalled", "absent", summary, idle + found.culprits, details)


def _with_other_stages(behind: list[Rank], directory: Directory, uneven: Collection[str]) -> list[Rank]:
    """Any smaller group whose counts are equal may be a pipeline. Nobody, if that makes most of the job."""
    groups = [
        set(members.values())
        for comm, members in directory.comms.items()
        if comm not in uneven and 1 < directory.comm_sizes[comm] < directory.size
    ]
    ranks = {rank for group in groups if not group.isdisjoint(behind) for rank in group}
    return list(ranks.union(behind)) if 0 < 2 * len(ranks) <= directory.size else []
