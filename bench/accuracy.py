"""How often laterank names the right GPU, and how often it pages for nothing.

Runs seeded, simulated jobs through the stages, then the real traces, and exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.accuracy_figures import Figure, real_figures, simulated_figures
from bench.accuracy_jobs import FIRST_HELD_OUT_SEED, GROUPS, as_flags
from bench.accuracy_trial import Outcome, run_simulated


def _arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    add = parser.add_argument
    add("--tuning", action="store_true", help="use the seeds for tuning, not the held-out ones")
    add("--group", action="append", choices=[*GROUPS, "real"], help="only this group; may be repeated")
    add("--count", type=int, help="jobs in each group")
    add(
        "--seed", action="append", type=int, help="only this seed, shown even if it is right; may be repeated"
    )
    add("--processes", type=int, default=2, help="jobs at a time (default: 2)")
    add(
        "--data",
        type=Path,
        default=Path(__file__).resolve().parents[2] / "shared" / "data",
        help="real files",
    )
    options = parser.parse_args(arguments)
    if options.processes < 1 or (options.count is not None and options.count < 1):
        parser.error("--processes and --count must be at least 1")
    if any(seed < 0 for seed in options.seed or []):
        parser.error("--seed must not be negative")
    options.group = options.group or [*GROUPS, *([] if options.seed else ["real"])]
    if "real" in options.group and not (options.data / "traces").is_dir():
        parser.error(f"the real traces are not in {options.data}: give --data, or choose groups with --group")
    return options


def _run(jobs: list[tuple[str, int]], processes: int) -> list[Outcome]:
    outcomes = []
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        spread = pool.map if processes > 1 and len(jobs) > 1 else map
        for outcome in spread(run_simulated, *zip(*jobs, strict=True)):
            outcomes.append(outcome)
            if sys.stderr.isatty():
                print(f"{len(outcomes)}/{len(jobs)} jobs", end="\r", file=sys.stderr)
    return outcomes


def _print_table(title: str, figures: list[Figure]) -> None:
    rows = [("", "laterank", "who arrived last", "target", "")]
    rows += [(at.name, at.ours, at.plain, at.target, "" if at.met else "MISSED") for at in figures]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(title)
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()


def describe(job: Outcome, figures: Sequence[Figure]) -> str:
    missed = [figure.name for figure in figures if any(miss is job for miss in figure.misses)]
    truth = job.truth
    culprits = ", ".join(f"{at.host}:{at.pid}" for at in truth.culprits) or "nobody"
    lines = [
        f"--group {job.group} --seed {job.seed}: {'; '.join(missed) or 'right'}",
        f"true: {truth.verdict}, {culprits}, costing {truth.lost_share:.3f}",
        f"said: {job.verdict}, first {job.ours.first}, opened after {job.opened_s:.1f} s, "
        f"score errors {[round(error, 3) for error in job.ours.errors]}, victims {job.ours.blamed[:4]}",
        *(f"page: {summary}" for summary in job.page_summaries[:3]),
        f"laterank simulate DIR {as_flags(truth.spec)}",
    ]
    return "\n    ".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _arguments(arguments)
    first = 0 if options.tuning else FIRST_HELD_OUT_SEED
    jobs = [
        (group, seed)
        for group, count in GROUPS.items()
        if group in options.group
        for seed in options.seed or range(first, first + (options.count or count))
    ]
    figures = []
    if jobs:
        outcomes = _run(jobs, options.processes)
        figures = simulated_figures(outcomes)
        missed = {id(job) for figure in figures for job in figure.misses}
        for job in outcomes:
            if options.seed or id(job) in missed:
                print(describe(job, figures), end="\n\n")
        seeds = "chosen" if options.seed else "tuning" if options.tuning else "held-out"
        records = sum(job.records for job in outcomes)
        _print_table(f"Simulated: {len(jobs)} jobs on {seeds} seeds, {records:,} records", figures)
    if "real" in options.group:
        real = real_figures(options.data)
        _print_table("Real timings", real)
        figures += real
    return 0 if all(figure.met for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
