"""The accuracy benchmark's simulated jobs. A group, a kind of recording and a seed decide all about one."""

import math
import random
from typing import Any, NamedTuple

from laterank.producers.simulator.decoded import ground_truth
from laterank.producers.simulator.spec import JobSpec
from laterank.producers.simulator.truth import Truth

# Seeds below this are for tuning. Reported figures come from the seeds from here on.
FIRST_HELD_OUT_SEED = 14_000_000
# The first three have the settings that `laterank env` gives NCCL 2.30. `_recording` defines each.
RECORDINGS = ("env", "grouped", "graphs", "defaults", "old", "old-slow", "lossy")
WITH_ENV = RECORDINGS[:3]
# How many jobs each group has, for each kind of recording.
COUNTS = {
    "late": (150, 30, 30, 30, 30, 20, 20),
    "bursts": (30, 5, 5, 0, 5, 0, 0),
    "nic": (24, 4, 4, 4, 4, 0, 4),
    "two-nics": (16, 0, 0, 0, 0, 0, 0),
    "fabric": (14, 2, 2, 2, 2, 0, 2),
    "stall": (10, 2, 2, 2, 2, 2, 0),
    "harmless": (500, 100, 80, 100, 100, 60, 60),
}
LINK_GROUPS = ("nic", "two-nics", "fabric")

# Sizes go by turns, so that any run of seeds has them all. Most are small, as large ones are costly.
_GPUS = (16, 8, 32, 2, 64, 16, 4, 32, 8, 8, 16, 32, 16, 128, 4, 24, 8, 16, 2, 12, 48, 16, 8)
_LARGE_EVERY, _LARGE_GPUS = 97, (512, 2048)
# A transformer's layers are alike, and those of most other models are not.
LAYER_SPREADS = (0, 0.2, 0, 0.5, 0, 1, 0.3)
_SHARDING = ("blocking", "overlap", "zero", "fsdp")
_LAYOUTS = (*_SHARDING, "hybrid", "accumulation", "tensor", "pipeline", "3d", "interleaved", "expert")
_LAYOUTS_WITH_ALL_TO_ALL = (*_LAYOUTS, "all-to-all")
# In these, some communicators between hosts avoid any one NIC.
_LAYOUTS_WITH_RAILS = ("hybrid", "tensor", "pipeline", "3d")
_LATE_FAULTS = ("slow_gpu",) * 4 + ("several", "slow_host", "late_cpu", "in_heavy_stage")
_BACKGROUND = ("warm_up", "garbage_collection", "uneven_batches", "heavy_stage")
_PAUSES = ("checkpoints", "rank0_checkpoints", "evaluation")
_HARMLESS = (*_BACKGROUND, *_PAUSES, "rotating_laggard", "size_change", "all_slow", "none")
_LEAST_COST = 0.10
_DRAWS = 30

Options = dict[str, Any]


class Job(NamedTuple):
    group: str
    recording: str
    seed: int


def scenario(job: Job) -> Truth:
    """The job, as the `spec` of its ground truth."""
    rng = random.Random(" ".join(map(str, job)))
    layouts = _LAYOUTS_WITH_ALL_TO_ALL if job.recording in WITH_ENV else _LAYOUTS
    layouts = {"nic": _LAYOUTS_WITH_RAILS, "two-nics": ("hybrid", "tensor", "3d"), "fabric": _LAYOUTS}.get(
        job.group, layouts
    )
    while True:
        # These outlast the draws that do not fit, or the simplest jobs would crowd out the others.
        layout, cpu_bound = rng.choice(layouts), job.group not in LINK_GROUPS and rng.random() < 0.15
        steps_s = (0.1, 1) if rng.random() < 0.85 or job.group == "bursts" else (1, 30)
        fault = rng.choice(_LATE_FAULTS)
        for _ in range(_DRAWS):
            options = _common(rng, job, _between(rng, *steps_s))
            options |= _layout(rng, layout, options) | _recording(rng, job.recording)
            if cpu_bound:
                options |= {"cpu_share": _between(rng, 0.9, 3), "run_ahead": rng.random() < 0.6}
            harmless = job.group == "harmless"
            if truth := _harmless(rng, options) if harmless else _faulty(rng, job.group, fault, options):
                return truth


def as_flags(spec: JobSpec) -> str:
    """What `laterank simulate` needs to write this job's files."""
    flags = []
    for name, value in spec.model_dump(exclude_defaults=True).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag} {item}" for item in (value if isinstance(value, list) else [value])]
    return " ".join(flags)


def _between(rng: random.Random, low: float, high: float) -> float:
    """Even on a logarithmic scale, to three digits."""
    return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.3g}")


def _common(rng: random.Random, job: Job, step_s: float) -> Options:
    gpus = _GPUS[job.seed % len(_GPUS)]
    if job.seed % _LARGE_EVERY == _LARGE_EVERY - 1:
        gpus = _LARGE_GPUS[job.group != "harmless"]
    return {
        "seed": job.seed,
        "gpus": max(gpus, {"nic": 16, "fabric": 16, "two-nics": 32}.get(job.group, 2)),
        "gpus_per_host": rng.choice((8, 8, 4)),
        "step_s": step_s,
        "layers": rng.choice((2, 3, 4, 8, 12)),
        "layer_spread": LAYER_SPREADS[job.seed % len(LAYER_SPREADS)],
        "transfer_share": _between(rng, 0.05, 0.35),
        "scalar_sync": rng.random() < 0.3,
        "run_ahead": rng.random() < 0.15,
        "spread": _between(rng, 0.002, 0.008),
        "jitter": _between(rng, 0.005, 0.05),
        "skew_s": _between(rng, 0.5, 20) if rng.random() < 0.15 else 0.005,
        "verbose": rng.random() < 0.2,
        "network_channels": rng.choice((2, 4, 8, 16)),
        # Few jobs name their communicators, so the names must give nothing away.
        "comm_names": False,
    }


def _layout(rng: random.Random, layout: str, common: Options) -> Options:
    options: Options = {"gradients": layout if layout in (*_SHARDING, "hybrid") else rng.choice(_SHARDING)}
    if layout == "accumulation":
        options |= {"microbatches": rng.choice((2, 4, 8)), "layers": rng.choice((2, 4))}
    if layout in ("tensor", "3d") or (layout == "interleaved" and rng.random() < 0.5):
        options["tensor"] = min(rng.choice((2, 4, 8)), common["gpus_per_host"])
    if layout in ("pipeline", "3d", "interleaved"):
        stages = rng.choice((2, 4, 4, 8))
        options |= {"pipeline": stages, "microbatches": stages * rng.choice((1, 2, 4))}
        options |= {
            "layers": rng.choice((1, 2, 4)),
            "chunks": rng.choice((2, 3)) if layout == "interleaved" else 1,
        }
    if layout == "expert":
        options |= {"experts": rng.choice((2, 4, 8, 16)), "layers": rng.choice((1, 2, 4))}
    if layout == "all-to-all":
        options |= {"experts": common["gpus"], "gradients": "none", "layers": rng.choice((1, 2))}
    return options


def _recording(rng: random.Random, recording: str) -> Options:
    if recording == "grouped":
        return {"grouped": rng.choice((2, 3, 4, 8))}
    if recording == "graphs":
        return {"cuda_graphs": True}
    if recording == "defaults":
        filters = {"min_size_bytes": 8192, "require_kernel_timing": True, "ring_size": 1024}
        return filters | {"dump_every_s": rng.choice((0.001, 0.1, 1, 5)), "grouped": rng.choice((1, 1, 4))}
    if recording == "old":
        return {"nccl_version": "2.28", "grouped": rng.choice((1, 1, 4))}
    if recording == "old-slow":
        return {"nccl_version": "2.29.7", "dump_every_s": rng.choice((0.1, 1))}
    if recording == "lossy":
        return rng.choice(({"loss": 0.5}, {"loss": 0.05}, {"ring_size": rng.choice((8, 32))}))
    return {}


def _within_budget(options: Options, busy_s: float) -> JobSpec | None:
    """None for a job that is too costly to simulate, or whose parts do not fit together."""
    try:
        spec = JobSpec(**options)
    except ValueError:
        return None
    of_gpu = spec.records_in_gpu_step * busy_s / spec.step_s
    return spec if of_gpu <= 10_000 and of_gpu * spec.gpus <= 150_000 + 200 * spec.gpus else None


def _harmless(rng: random.Random, options: Options) -> Truth | None:
    kinds = {_HARMLESS[options["seed"] % len(_HARMLESS)], *rng.sample(_HARMLESS, rng.choice((0, 0, 1, 2)))}
    step_s, long = options["step_s"], options["seed"] % 10 == 0
    pause_every_s = round(max(rng.uniform(60, 140) if long else rng.uniform(25, 45), 8 * step_s))
    pause_s = _between(rng, 2, pause_every_s / 3)
    # Long enough for two pauses and what follows them, as a pause that recurs is the harder case.
    duration_s = 2.5 * pause_every_s + 2 * pause_s if kinds & set(_PAUSES) else 300 if long else 70
    options |= {"duration_s": round(max(duration_s, 20 * step_s)), "unevenness": _between(rng, 0.05, 0.25)}
    options |= {"disturbances": sorted(kinds - {"all_slow", "none"})}
    options |= {"pause_s": pause_s, "pause_every_s": pause_every_s}
    if "heavy_stage" in kinds and "pipeline" not in options:
        return None
    if "all_slow" in kinds:
        options |= {
            "fault": "all_slow",
            "factor": _between(rng, 1.1, 2),
            "onset_s": options["duration_s"] // 3,
        }
    spec = _within_budget(options, options["duration_s"])
    return spec and ground_truth(spec)


def _late_fault(rng: random.Random, fault: str, options: Options) -> Options:
    gpus, factor = options["gpus"], _between(rng, 1.1, 2)
    if "cpu_share" in options:
        return {"fault": rng.choice(("slow_cpu", "late_cpu")), "factor": factor}
    if fault == "several":
        culprits = sorted(rng.sample(range(gpus), min(rng.choice((2, 3)), gpus // 2)))
        return {"fault": "slow_gpu", "factor": factor, "culprits": culprits}
    if fault == "in_heavy_stage" and options.get("pipeline", gpus) < gpus:
        culprit = gpus - 1 - rng.randrange(gpus // options["pipeline"])
        return {"fault": "slow_gpu", "factor": factor, "culprits": [culprit], "disturbances": ["heavy_stage"]}
    has_hosts = gpus > options["gpus_per_host"]
    return {
        "fault": fault if fault == "late_cpu" or (fault == "slow_host" and has_hosts) else "slow_gpu",
        "factor": factor,
    }


def _faulty(rng: random.Random, group: str, fault: str, options: Options) -> Truth | None:
    gpus, step_s = options["gpus"], options["step_s"]
    # Transfers that were slow from the start show only against sibling communicators.
    has_siblings = "tensor" in options and gpus // options.get("pipeline", 1) > options["gpus_per_host"]
    from_start = (group == "late" or (group == "nic" and has_siblings)) and rng.random() < 0.3
    onset_s = 0 if from_start else round(max(rng.uniform(20, 30), rng.uniform(12, 18) * step_s), 1)
    lasting_s = max(35, 30 * step_s)
    options |= {"onset_s": onset_s, "unevenness": _between(rng, 0.05, 0.15)}
    options["disturbances"] = [rng.choice(_BACKGROUND)] if rng.random() < 0.3 else []
    if group == "late":
        options |= _late_fault(rng, fault, options)
    elif group == "bursts":
        every_s = rng.choice((10, 20, 20, 30))
        options |= _late_fault(rng, rng.choice(("slow_gpu", "late_cpu")), options)
        options |= {
            "factor": _between(rng, 1.5, 4),
            "burst_s": every_s / rng.choice((2, 4)),
            "burst_every_s": every_s,
        }
        # Rank 0 is the one that writes checkpoints, so a fault there is easily taken for them.
        options["culprits"] = [0] if rng.random() < 0.4 else []
        lasting_s = 4 * every_s
    elif group == "stall":
        options["fault"], lasting_s = "stall", max(180, 12 * step_s)
    else:
        options |= {
            "fault": "slow_fabric" if group == "fabric" else "slow_nic",
            "factor": _between(rng, 2, 8),
        }
    if group == "two-nics":
        # On different hosts and different rails, so that no communicator passes through both.
        hosts, rails = (
            rng.sample(range(gpus // options["gpus_per_host"]), 2),
            rng.sample(range(options.get("tensor", 4)), 2),
        )
        options["culprits"] = [
            host * options["gpus_per_host"] + rail for host, rail in zip(hosts, rails, strict=True)
        ]
    options["duration_s"] = round(onset_s + lasting_s)
    if group in ("late", "nic") and not from_start and rng.random() < 0.2:
        # The fault is repaired, and the job runs on until the incident has resolved.
        options |= {
            "end_s": options["duration_s"],
            "duration_s": options["duration_s"] + round(1.3 * lasting_s),
        }
    spec = _within_budget(options, onset_s if group == "stall" else options["duration_s"])
    if not spec:
        return None
    truth = ground_truth(spec)
    costs = [at.lost_share for at in truth.culprits if at.lost_share is not None] or [truth.lost_share]
    # A slow NIC that every transfer between hosts crosses cannot be told from a slow fabric.
    decidable = spec.fault != "slow_nic" or truth.verdict == "slow_link"
    return truth if min(costs) >= _LEAST_COST and decidable else None
