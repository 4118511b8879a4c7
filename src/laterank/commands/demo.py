"""`laterank demo`: a simulated job with a slow GPU, put through `run`."""

import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import Field

from laterank.commands import run as run_command
from laterank.options import Action
from laterank.sinks.options import StoreOptions
from laterank.web.options import ServeOptions

_JOB = "simulated-demo"


class DemoOptions(StoreOptions, ServeOptions):
    """Simulates a training job with one slow GPU, and lets laterank find it."""

    serve: bool = Field(False, description="serve the dashboard afterwards, until stopped")


def run(options: DemoOptions) -> int:
    from laterank.producers.simulator.files import write_job
    from laterank.producers.simulator.spec import DEMO

    # It ends now, so that dashboards show it.
    start = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=DEMO.duration_s)
    spec = DEMO.model_copy(update={"start": start})
    with tempfile.TemporaryDirectory(prefix="laterank-demo-") as folder:
        culprit = write_job(spec, Path(folder)).truth.culprits[0]
        print(
            f"This job is simulated: {spec.gpus} GPUs for {spec.duration_s:.0f} s, with {culprit.host} "
            f"pid {culprit.pid} slowed after {spec.onset_s:.0f} s. laterank sees only its NCCL files.\n"
        )
        given = options.model_dump(exclude_unset=True)
        return run_command.run(
            run_command.RunOptions(paths=[Path(folder)], job=_unused_name(options), **given)
        )


def _unused_name(options: DemoOptions) -> str:
    """An earlier demo in the store has the same communicators, and must not be mistaken for this one."""
    from laterank.sinks.store import open_store

    with open_store(options, create=True) as store:
        rows = store.rows("SELECT DISTINCT job FROM jobs WHERE startsWith(job, {job:String})", {"job": _JOB})
    return f"{_JOB}-{len(rows) + 1}" if rows else _JOB


COMMAND = Action(DemoOptions, run)
