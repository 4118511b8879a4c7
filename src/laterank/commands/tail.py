"""`laterank tail`: the node agent."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from laterank.kafka import KafkaOptions
from laterank.options import Action, Positional
from laterank.producers.options import SourceOptions
from laterank.service import ServiceOptions


class TailOptions(SourceOptions, KafkaOptions, ServiceOptions):
    """Follows NCCL debug logs and Inspector files, and publishes NCCL's lines to Kafka."""

    paths: Annotated[list[Path], Positional("PATH")] = Field(
        min_length=1, description="files, or folders to search; - is standard input"
    )
    state: Path = Field(description="a local folder that keeps the position in each file")
    once: bool = Field(False, description="ship what is there, and exit")
    health: bool = Field(True, description="while following, sample this node's NICs and GPUs")


def run(options: TailOptions) -> int:
    from laterank.producers.agent import run_agent

    return run_agent(options)


COMMAND = Action(TailOptions, run)
