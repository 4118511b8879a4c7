"""`laterank run`: the whole pipeline in one process."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from laterank.options import Action, Positional
from laterank.service import ServiceOptions
from laterank.sinks.options import AlertOptions, StoreOptions
from laterank.stream.settings import PipelineOptions
from laterank.web.options import ServeOptions


class RunOptions(PipelineOptions, StoreOptions, AlertOptions, ServeOptions, ServiceOptions):
    """Scores NCCL debug logs and Inspector files in one process, and prints each job's verdict."""

    paths: Annotated[list[Path], Positional("PATH")] = Field(
        description="files or folders to read; - is standard input"
    )
    follow: bool = Field(False, description="keep reading as the files grow, until stopped")
    serve: bool = Field(False, description="serve the dashboard too, until stopped")


def run(options: RunOptions) -> int:
    from laterank.running import follow_files, read_files

    (follow_files if options.follow else read_files)(options)
    return 0


COMMAND = Action(RunOptions, run)
