"""`laterank inventory`: tells the store what the scheduler has, so that it can show what is not watched."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from laterank.model.errors import BadInput
from laterank.model.wording import counted, listed, printable
from laterank.runtime.settings import Action, Placeholder
from laterank.store.store_options import StoreOptions

_UNWATCHED = """
    SELECT name FROM unwatched WHERE ifNull(cluster, '') = {cluster:String} AND kind = {kind:String}
    ORDER BY name"""


class InventoryOptions(StoreOptions):
    """Store the scheduler's lists, to find nodes with no agent and jobs with no data."""

    nodes: Annotated[Path | None, Placeholder("FILE")] = Field(
        None, description="the nodes that should have an agent, one on each line"
    )
    jobs: Annotated[Path | None, Placeholder("FILE")] = Field(
        None,
        description="the running jobs, one on each line. One with no data is reported once it has been "
        "listed for 10 minutes",
    )
    cluster: str = Field("", description="the --cluster of these nodes' agents")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.nodes or self.jobs):
            raise ValueError("give a list, with --nodes or --jobs")
        if not self.cluster.isprintable():
            raise ValueError("--cluster must be printable UTF-8 text")
        return self


def run(options: InventoryOptions) -> int:
    from laterank.analysis.inventory import Kind, read_names, save_list
    from laterank.store.client import open_store

    paths: dict[Kind, Path | None] = {"node": options.nodes, "job": options.jobs}
    lists = {kind: read_names(path) for kind, path in paths.items() if path}
    # A scheduler that does not answer prints nothing, which would clear every alert.
    if lists.get("node") == [] and options.nodes != Path("/dev/null"):
        raise BadInput("the list of nodes is empty. If that is meant, give --nodes /dev/null.")
    with open_store(options) as store:
        for kind, names in lists.items():
            save_list(store, options.cluster, kind, names, datetime.now(UTC))
            rows = store.rows(_UNWATCHED, {"cluster": options.cluster, "kind": kind})
            unwatched = f": {printable(listed([row['name'] for row in rows], most=10))}" if rows else ""
            lacking = "agent" if kind == "node" else "data after 10 minutes on the list"
            print(f"{counted(len(names), kind)} listed, {len(rows):,} with no {lacking}{unwatched}.")
    return 0


COMMAND = Action(InventoryOptions, run)
