"""What a job's records cannot show, by the names that `jobs.blind_spots` lists, and what mends each."""

from collections.abc import Iterable
from typing import Literal

BlindSpot = Literal[
    "send_recv",
    "unseen_waiting",
    "missing_ranks",
    "lost_records",
    "graph_replays",
    "drifting_hosts",
    "no_peers",
    "ring_overlap",
]

# No setting of the plugin mends these.
BEYOND_SETTINGS = {"graph_replays", "drifting_hosts", "no_peers", "ring_overlap"}

CHECK_AGENTS = "Check that each node's files are collected, by a running agent."
BLIND_SPOTS: dict[str, str] = {
    "send_recv": (
        "Its Send and Recv seem not to be recorded, so waiting in a pipeline or an all-to-all looks like "
        "computation. Use the plugin of NCCL 2.30 or later, with NCCL_INSPECTOR_REQUIRE_KERNEL_TIMING=0."
    ),
    "unseen_waiting": (
        "Its steps have lengthened. Either the work has grown, or its GPUs wait for a slow one in an "
        "all-to-all that is not recorded. Use the plugin of NCCL 2.30 or later, with "
        "NCCL_INSPECTOR_REQUIRE_KERNEL_TIMING=0."
    ),
    "missing_ranks": (
        "Some ranks have no scored records, or theirs stop early, so a fault there could hide, and waiting "
        "for them counts as transfer time. " + CHECK_AGENTS
    ),
    "lost_records": (
        "The plugin lost many of its records, so a small fault could hide. Use the settings of `laterank env "
        "--nccl-version VERSION`: larger rings and no filters from NCCL 2.30 on, and frequent dumps before."
    ),
    "graph_replays": (
        "It replays CUDA graphs, whose collectives share a sequence number, so a lost record goes unnoticed. "
        "No setting mends that; the ring sizes of `laterank env` make a loss unlikely."
    ),
    "drifting_hosts": (
        "Its GPUs keep each other waiting by changing amounts while the steps keep their pace, as when CPUs "
        "run ahead. So only a GPU that lengthens the steps is paged. For one that was slow from the start, "
        "use `laterank diagnose --against`."
    ),
    "no_peers": (
        "Some GPUs have no peer that does the same work, so one that was slow from the start looks like an "
        "uneven workload. No setting mends that; compare with a good run by `laterank diagnose --against`."
    ),
    "ring_overlap": (
        "Its GPUs wait for each other in a ring of Send and Recv, as in ring attention. That runs beside the "
        "computation and may cost nothing, so only a GPU that lengthens the steps is paged. For one that was "
        "slow from the start, use `laterank diagnose --against`."
    ),
}


def explained(names: Iterable[str]) -> list[str]:
    """A newer worker may have stored a name that this release does not know."""
    return [BLIND_SPOTS.get(name, f"Its records have the blind spot {name}.") for name in names]
