"""The simulated files that are measured: jobs of several layouts and sizes, at about 100 operations a
second for each GPU.
"""

import heapq
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from laterank.producers.simulator.spec import JobSpec
from laterank.producers.simulator.write_files import write_job
from tests.support.stages import step_with_new_communicator

RECORDS_PER_GPU_S = 100

THREE_D = {"tensor": 4, "pipeline": 2, "gradients": "zero", "layers": 4, "microbatches": 4}
# Each job's share of the records, and its layout.
MIX: dict[str, tuple[float, dict[str, Any]]] = {
    "pretrain": (0.38, THREE_D | {"gpus": 128, "fault": "slow_gpu"}),
    "sharded": (0.24, {"gpus": 64, "gradients": "fsdp", "layers": 17, "disturbances": ["uneven_batches"]}),
    "experts": (0.18, {"gpus": 32, "experts": 4, "layers": 2, "gradients": "zero"}),
    "tensor": (0.09, {"gpus": 16, "tensor": 8, "gradients": "overlap", "layers": 17}),
    "finetune": (0.11, {"gpus": 8, "gradients": "overlap", "layers": 50}),
}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "verbose": {"verbose": True},
    "debug": {"inspector": False, "debug_log": "timed_calls"},
}
# Among a wrapped log's lines, one in so many is the application's.
_LINES_PER_PRINT = 200


@dataclass(frozen=True)
class Files:
    folder: Path
    # Inspector records, or call lines if there are none.
    records: int

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*.log"))

    @property
    def jobs(self) -> int:
        return len(list(self.folder.glob("jobs/*")))

    def inspector_paths(self) -> list[Path]:
        return sorted(self.folder.glob("jobs/*/*-pid*.log"))


def job(records: float, layout: Mapping[str, Any]) -> JobSpec:
    """A job that runs for as long as it takes to write about so many records."""
    return JobSpec(**layout, duration_s=records / layout["gpus"] / RECORDS_PER_GPU_S)


def mix(records: int, kind: str) -> dict[str, JobSpec]:
    # A pipeline's ends and a slow GPU write less than the rate.
    return {
        name: job(1.28 * share * records, layout | KINDS[kind] | {"seed": seed})
        for seed, (name, (share, layout)) in enumerate(MIX.items())
    }


def fleet(records: int) -> dict[str, JobSpec]:
    """256 nodes of eight GPUs, which write a third as often, so that two cores keep up in real time."""
    slower = {"step_s": 1.2, "duration_s": 1.2 * records / 2048 / (RECORDS_PER_GPU_S / 3)}
    sizes = {"pretrain": 1024, "sharded": 512, "experts": 256, "tensor": 128, "finetune": 128}
    return {
        name: JobSpec(**MIX[name][1] | slower | {"gpus": gpus, "seed": gpus, "debug_log": "none"})
        for name, gpus in sizes.items()
    }


def tiny_jobs(count: int) -> dict[str, JobSpec]:
    """Like tests of a node: two GPUs that do about twenty collectives in two seconds."""
    tiny = {"gpus": 2, "duration_s": 2, "step_s": 0.1, "layers": 1, "debug_log": "none"}
    return {f"tiny-{seed}": JobSpec(**tiny, seed=seed) for seed in range(count)}


def write_new_communicators(folder: Path, steps: int) -> Files:
    """A job of eight GPUs that makes a communicator in every step."""
    lines = [line for step in range(steps) for line in step_with_new_communicator(step, ranks=8)]
    (job := folder / "jobs" / "job").mkdir(parents=True, exist_ok=True)
    (job / "all.log").write_text("".join(lines))
    return Files(folder, len(lines))


def _in_docker(line: str, host: str, pid: str) -> str:
    time = datetime.fromtimestamp(float(line[:17]), UTC).isoformat("T", "microseconds")[:26]
    # Like docker, it leaves out a fraction's last zeros.
    entry = {"log": line, "stream": "stdout", "time": f"{time}{pid[-3:]}".rstrip("0").rstrip(".") + "Z"}
    return json.dumps(entry, separators=(",", ":")) + "\n"


def _behind_ray(line: str, host: str, pid: str) -> str:
    return f"\x1b[36m(RayTrainWorker pid={pid}, ip=10.0.0.{int(host[4:])})\x1b[0m {line}"


# Each takes a line, its host and its pid.
WRAPPERS: dict[str, Callable[[str, str, str], str]] = {
    "Docker": _in_docker,
    "Ray": _behind_ray,
    "pdsh": lambda line, host, pid: f"{host}: {line}",
}


def _timed_lines(path: Path, wrapper: str) -> Iterator[tuple[str, str]]:
    host, _, pid = path.stem.removeprefix("nccl-debug-").rpartition("-")
    with path.open() as file:
        for number, line in enumerate(file):
            yield line[:17], WRAPPERS[wrapper](line, host, pid)
            if number % _LINES_PER_PRINT == 0:
                yield line[:17], WRAPPERS[wrapper](f"{line[:17]} step {number}, loss 2.5\n", host, pid)


def write_wrapped(folder: Path, logs: Files, wrapper: str) -> Files:
    """The same debug logs merged by time: one file for each node under Docker, and else for each job."""
    manifest = (logs.folder / "written.json").read_text()
    if not (folder / "written.json").exists() or (folder / "written.json").read_text() != manifest:
        shutil.rmtree(folder, ignore_errors=True)
        sources = defaultdict(list)
        for path in sorted(logs.folder.glob("jobs/*/*.log")):
            name = path.stem.rpartition("-")[0].removeprefix("nccl-debug-") if wrapper == "Docker" else "all"
            sources[folder / "jobs" / path.parent.name / f"{name}.log"].append(_timed_lines(path, wrapper))
        for path, lines in sources.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w") as file:
                file.writelines(line for _, line in heapq.merge(*lines, key=lambda timed: timed[0]))
        (folder / "written.json").write_text(manifest)
    return Files(folder, logs.records)


def write(folder: Path, jobs: Mapping[str, JobSpec]) -> Files:
    """Keeps what the folder holds, if it was written for the same jobs."""
    manifest = folder / "written.json"
    wanted = {name: spec.model_dump(mode="json") for name, spec in jobs.items()}
    if not manifest.exists() or json.loads(manifest.read_text())["jobs"] != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        written = [write_job(spec, folder / "jobs" / name) for name, spec in jobs.items()]
        manifest.write_text(
            json.dumps({"jobs": wanted, "records": sum(w.records or w.calls for w in written)})
        )
    return Files(folder, json.loads(manifest.read_text())["records"])
