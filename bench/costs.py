"""What a process costs, as the kernel counts it: all its threads, in user and system mode."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import laterank


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    peak_mb: float
    output: str


def compile_package() -> None:
    """As pip does at install. Where Python may not write bytecode, a checkout compiles at every start."""
    package = Path(laterank.__file__).parent
    for folder in (package, *(package / name for name in ("producers", "stream", "sinks"))):
        compileall.compile_dir(folder, quiet=1)


def measure(module: str, *arguments: object) -> Cost:
    """Runs `python -m module` to its end."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        started_s, most_mb = time.monotonic(), 0.0
        process = subprocess.Popen(command, stdout=output)
        # The kernel's own figure for a child includes the memory of the parent that started it.
        while not (done := os.wait4(process.pid, os.WNOHANG))[0]:
            most_mb = max(most_mb, peak_mb(process.pid))
            time.sleep(0.01)
        wall_s = time.monotonic() - started_s
        process.returncode = os.waitstatus_to_exitcode(done[1])
        if process.returncode:
            sys.exit(f"{' '.join(command)} exited with {process.returncode}")
        output.seek(0)
        return Cost(done[2].ru_utime + done[2].ru_stime, wall_s, most_mb, output.read())


def median(costs: Iterable[Cost]) -> Cost:
    ordered = sorted(costs, key=lambda cost: cost.cpu_s)
    return ordered[len(ordered) // 2]


def cpu_s(pid: int) -> float:
    """Of a running process, so far."""
    # Linux's id for the CPU clock of a process. /proc counts in ticks, too coarse for an idle agent.
    return time.clock_gettime(~pid << 3 | 2)


def peak_mb(pid: int) -> float:
    """Of a process and its children together."""
    try:
        peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # A child has just ended.
        return 0.0
    return (int(peak[0]) * 1024 / 1e6 if peak else 0.0) + sum(peak_mb(int(child)) for child in children)
