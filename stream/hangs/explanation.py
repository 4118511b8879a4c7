"""What the reasoning concludes."""

from dataclasses import dataclass, field
from typing import Literal

from laterank.model.hang_causes import CAUSES, Cause
from laterank.model.hang_facts import When
from laterank.model.incidents import RankGroup
from laterank.stream.hangs.directory import Rank


@dataclass
class Explanation:
    verdict: Literal["failed", "stalled"]
    cause: Cause
    # One or two sentences, which name the culprits.
    summary: str
    # Equally suspect. Empty where the evidence picks out nobody.
    culprits: list[Rank] = field(default_factory=list)
    # Sentences on what the conclusion rests on.
    details: list[str] = field(default_factory=list)
    # Sentences on what the input lacks, and how to get it.
    missing: list[str] = field(default_factory=list)
    # The network port at fault, such as mlx5_1:1.
    port: str | None = None
    # Of the first fact that showed trouble.
    when: When | None = None
    timed_out: bool = False
    # The longest wait that a watchdog reported.
    waited_ms: int | None = None
    # As far as the facts show it.
    world_size: int = 0
    size_is_known: bool = False
    # So far it looks just like the first rank saving a checkpoint or evaluating alone.
    may_be_pause: bool = False
    # Only the GPUs' states show that the job has stopped.
    by_gpus: bool = False
    standings: list[RankGroup] = field(default_factory=list)

    @property
    def pages(self) -> bool:
        if self.verdict == "stalled":
            return not self.may_be_pause
        return self.cause in CAUSES and CAUSES[self.cause].is_hardware
