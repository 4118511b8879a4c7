"""What a record costs laterank, beside what it costs ClickHouse to load the same simulated files.

Run it on an idle machine with 12 GB of free disk. It exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import costs
from bench.speed import inputs, one_process, services
from bench.speed.figures import Figures
from bench.speed.traffic import Traffic
from tests.support.kafka import LocalKafka

_PARTS = ("stages", "debug", "verbose", "sizes", "jobs", "communicators", "kafka", "live", "follow")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    add = parser.add_argument
    add("--records", type=int, default=2_000_000, help="about how many (default: 2000000)")
    add("--rounds", type=int, default=3, help="of the yardstick and `run`; the median counts (default: 3)")
    add("--part", action="append", choices=_PARTS, help="only this, after `run`; may be repeated")
    add("--files", type=Path, help="a folder that keeps the simulated files for the next time")
    arguments = parser.parse_args()
    if arguments.records < 100_000 or arguments.rounds < 1:
        parser.error("--records must be at least 100000, and --rounds at least 1")
    return arguments


def _measure(arguments: argparse.Namespace, scratch: Path, figures: Figures) -> None:
    parts, folder = arguments.part or _PARTS, (arguments.files or scratch).resolve()
    plain = inputs.write(folder / "plain", inputs.mix(arguments.records, "plain"))
    print(f"{plain.records:,} simulated records of {plain.jobs} jobs, {plain.size_bytes / 1e6:,.0f} MB")
    plain_cost = one_process.compare_plain(figures, plain, arguments.rounds)
    if "stages" in parts:
        one_process.show_stages(figures, plain)
    if "verbose" in parts:
        one_process.compare_verbose(figures, folder, plain, plain_cost, arguments.rounds)
    if "debug" in parts:
        one_process.compare_debug_logs(figures, folder, plain, arguments.rounds)
    if "sizes" in parts:
        one_process.compare_sizes(figures, folder, arguments.records)
    if "jobs" in parts:
        one_process.time_tiny_jobs(figures, folder)
    if "communicators" in parts:
        one_process.time_new_communicators(figures, folder)
    one_process.time_help(figures)
    if "kafka" in parts:
        one_process.renew_yardstick(figures, plain)
        with LocalKafka(scratch / "kafka") as broker:
            services.per_record(figures, broker, scratch / "per-record", plain)
            services.backlog(figures, broker, scratch / "backlog", plain)
    if "live" in parts or "follow" in parts:
        files = inputs.write(folder / "live", inputs.fleet(arguments.records))
        traffic = Traffic(files)
        nodes, seconds = len(traffic.nodes), len(traffic.seconds)
        print(f"{nodes} nodes each send about {files.records // nodes // seconds} records a second")
        one_process.renew_yardstick(figures, plain)
        if "live" in parts:
            with LocalKafka(scratch / "live-broker") as broker:
                services.live(figures, broker, scratch / "live-kafka", traffic, files.jobs)
        if "follow" in parts:
            services.live_in_one_process(figures, scratch / "live-run", traffic)


def main() -> int:
    arguments, figures = _arguments(), Figures()
    costs.compile_package()
    with tempfile.TemporaryDirectory(prefix="laterank-bench-") as scratch:
        _measure(arguments, Path(scratch), figures)
    return int(bool(figures.missed))


if __name__ == "__main__":
    sys.exit(main())
