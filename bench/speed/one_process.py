"""The yardstick and `laterank run` on files. Each figure is of a whole process, start-up included."""

import json
import tempfile
from pathlib import Path

from bench import costs
from bench.live import JOB_PATTERN, JOB_REGEX
from bench.speed import inputs
from bench.speed.figures import Figures
from bench.speed.inputs import Files
from laterank.store.client import open_store
from laterank.store.store_options import StoreOptions

_ON_DISK = """SELECT sum(bytes_on_disk) AS bytes FROM system.parts
    WHERE active AND database = currentDatabase() AND startsWith(table, 'stored_')"""


def yardstick(files: Files) -> costs.Cost:
    with tempfile.TemporaryDirectory() as db:
        cost = costs.measure("bench.speed.yardstick", files.folder, db)
    assert int(cost.output) == files.records, f"the yardstick loaded {cost.output} of {files.records} records"
    return cost


def run(files: Files, view: str = "collectives") -> tuple[costs.Cost, int]:
    """With the size of all that was stored."""
    with tempfile.TemporaryDirectory() as folder:
        cost = costs.measure("laterank", "run", files.folder, JOB_PATTERN, f"--db={folder}/db")
        with open_store(StoreOptions(db=f"{folder}/db")) as store:
            stored = store.rows(f"SELECT count() AS n FROM {view}")[0]["n"]
            assert stored == files.records, f"run stored {stored} of {files.records} records"
            return cost, store.rows(_ON_DISK)[0]["bytes"]


def _set_yardstick(figures: Figures, plain: Files, loading: costs.Cost) -> None:
    figures.yardstick_per_s = plain.records / loading.cpu_s
    figures.rate("yardstick: ClickHouse loads the files", plain.records, loading.cpu_s)


def renew_yardstick(figures: Figures, plain: Files) -> None:
    """The machine's speed may have changed since the last one."""
    _set_yardstick(figures, plain, costs.median(yardstick(plain) for _ in range(3)))


def compare_plain(figures: Figures, plain: Files, rounds: int) -> costs.Cost:
    """Sets the yardstick. It takes turns with `run`, so that a noisy machine slows both alike."""
    turns = [(yardstick(plain), *run(plain)) for _ in range(rounds)]
    loading, running = (costs.median(turn[at] for turn in turns) for at in (0, 1))
    _set_yardstick(figures, plain, loading)
    figures.rate("run, Inspector records", plain.records, running.cpu_s, 0.6)
    figures.at_least("  cores in use", running.cpu_s / running.wall_s, 1.3)
    figures.at_most("  bytes on disk for a record, all tables", turns[0][2] / plain.records, 8)
    return running


def show_stages(figures: Figures, plain: Files) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = "bench.speed.stages", plain.folder, f"{folder}/db", JOB_REGEX
        output = costs.measure("bench.speed.tuned", *arguments).output
    for stage, cpu_s in json.loads(output).items():
        figures.rate(f"  {stage} ({cpu_s:.2f} s)", plain.records, cpu_s)


def compare_debug_logs(figures: Figures, folder: Path, plain: Files, rounds: int) -> None:
    debug = inputs.write(folder / "debug", inputs.mix(round(1.1 * plain.records), "debug"))
    logs = {"run, call lines of debug logs": debug} | {
        f"  merged, behind {name}'s prefix": inputs.write_wrapped(folder / f"debug-{name}", debug, name)
        for name in inputs.WRAPPERS
    }
    turns = [(yardstick(plain), *(run(files, "calls")[0] for files in logs.values())) for _ in range(rounds)]
    loading, *runs = map(costs.median, zip(*turns, strict=True))
    _set_yardstick(figures, plain, loading)
    for label, cost in zip(logs, runs, strict=True):
        figures.rate(label, debug.records, cost.cpu_s, 0.7)


def compare_verbose(
    figures: Figures, folder: Path, plain: Files, plain_cost: costs.Cost, rounds: int
) -> None:
    # A verbose record is about twice as long.
    verbose = inputs.write(folder / "verbose", inputs.mix(plain.records // 2, "verbose"))
    cost = costs.median(run(verbose)[0] for _ in range(rounds))
    ratio = (verbose.size_bytes / cost.cpu_s) / (plain.size_bytes / plain_cost.cpu_s)
    figures.at_least("run, verbose over plain, in bytes per CPU-second", ratio, 1)


def compare_sizes(figures: Figures, folder: Path, records: int) -> None:
    def cost(name: str, share: float, gpus: int) -> costs.Cost:
        layout = inputs.THREE_D | {"gpus": gpus, "fault": "slow_gpu"}
        return run(inputs.write(folder / name, {"job": inputs.job(share * records, layout)}))[0]

    small, longer, wider = cost("small", 0.4, 256), cost("longer", 4, 256), cost("wider", 4, 2560)
    figures.at_most("CPU for ten times the records", longer.cpu_s / small.cpu_s, 11)
    figures.at_most("CPU for ten times the GPUs", wider.cpu_s / small.cpu_s, 11)
    for name, each in (("the small job", small), ("ten times as long", longer), ("as wide", wider)):
        figures.at_most(f"  peak GB, {name}", each.peak_mb / 1e3, 1.5)


def time_tiny_jobs(figures: Figures, folder: Path) -> None:
    tiny = inputs.write(folder / "tiny", inputs.tiny_jobs(2000))
    label = f"CPU ms for each of {tiny.jobs:,} jobs of {tiny.records // tiny.jobs} records"
    figures.at_most(label, run(tiny)[0].cpu_s / tiny.jobs * 1e3, 10)


def time_new_communicators(figures: Figures, folder: Path) -> None:
    """Less the cost of a single step, so that the start-up does not flatter the ratio."""
    one_s, short_s, long_s = (
        run(inputs.write_new_communicators(folder / f"new-comms-{steps}", steps))[0].cpu_s
        for steps in (1, 1000, 10_000)
    )
    ratio = (long_s - one_s) / (short_s - one_s)
    figures.at_most("CPU for ten times the steps, a new communicator in each", ratio, 11)


def time_help(figures: Figures) -> None:
    wall_s = sorted(costs.measure("laterank", "--help").wall_s for _ in range(5))[2]
    figures.at_most("seconds for laterank --help", wall_s, 0.3)
