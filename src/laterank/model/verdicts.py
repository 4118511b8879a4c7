"""The table of verdicts. To add one, add its name and its row here, and write a detector that returns it."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal[
    "failed", "stalled", "fabric", "slow_link", "late_rank", "imbalance", "healthy", "insufficient_data"
]
# The cause that `diagnose` reports. It has specific advice for each one except `other`.
Finding = Literal[
    "failure",
    "stall",
    "slow_fabric",
    "slow_link",
    "slow_gpu",
    "late_cpu",
    "all_gpus_slower",
    "uneven_workload",
    "other",
    "none",
    "unknown",
]


@dataclass(frozen=True)
class VerdictInfo:
    # For a badge or a heading.
    label: str
    # One sentence, used when there is no incident to quote.
    summary: str
    # Picks its colour in the dashboard and in reports.
    tone: Literal["bad", "warn", "good", "neutral"]
    finding: Finding = "other"
    pages: bool = False


# The gravest comes first.
VERDICTS: dict[Verdict, VerdictInfo] = {
    # Its incident pages if hardware or the network is the cause.
    "failed": VerdictInfo("Failed", "A process died, and took the job with it.", "bad", "failure"),
    "stalled": VerdictInfo("Stalled", "Its collectives stopped.", "bad", "stall", pages=True),
    "fabric": VerdictInfo(
        "Slow fabric", "Transfers between hosts are slow throughout.", "bad", "slow_fabric", pages=True
    ),
    "slow_link": VerdictInfo(
        "Slow link", "Transfers are slow in some communicators.", "bad", "slow_link", pages=True
    ),
    "late_rank": VerdictInfo("Late rank", "A GPU keeps its peers waiting.", "bad", "slow_gpu", pages=True),
    "imbalance": VerdictInfo("Uneven workload", "The workload is uneven.", "warn", "uneven_workload"),
    "healthy": VerdictInfo("Healthy", "No GPU or link holds the others up.", "good", "none"),
    "insufficient_data": VerdictInfo(
        "Cannot tell", "The records do not show whether it is slow.", "neutral", "unknown"
    ),
}


# The job has made no progress, so its timings explain nothing.
STOPPED: tuple[Verdict, ...] = ("failed", "stalled")


def gravest_first(verdict: Verdict) -> int:
    """A sort key."""
    return list(VERDICTS).index(verdict)
