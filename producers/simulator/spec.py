"""What to simulate. Free of numpy, so that `laterank simulate --help` stays quick."""

import math
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from laterank.formats.inspector.plugin_versions import NcclVersion, Plugin
from laterank.formats.limits import END_TS_US

Fault = Literal[
    "none", "slow_gpu", "slow_host", "late_cpu", "slow_cpu", "slow_nic", "slow_fabric", "stall", "all_slow"
]
Disturbance = Literal[
    "warm_up",
    "checkpoints",
    "rank0_checkpoints",
    "evaluation",
    "garbage_collection",
    "uneven_batches",
    "rotating_laggard",
    "heavy_stage",
    "size_change",
]

_WITHOUT_CULPRIT = ("none", "slow_fabric", "all_slow")
_MAX_SECONDS = 30 * 86_400
_MAX_RECORDS_IN_STEP = 8_000_000
_MAX_RECORDS_IN_GPU_STEP = 20_000


class JobSpec(BaseModel):
    """A simulated job. Equal specs give equal files."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    seed: int = Field(0, ge=0, description="decides every random choice")
    duration_s: float = Field(30.0, gt=0, le=_MAX_SECONDS, description="seconds after which no step begins")
    step_s: float = Field(0.5, ge=0.005, le=600, description="seconds in an undisturbed step")
    start: AwareDatetime = Field(
        datetime(2026, 3, 2, 10, 15, tzinfo=UTC), description="when the job starts, unless in real time"
    )

    gpus: int = Field(8, ge=2, le=16_384, description="GPUs in all, one process each")
    gpus_per_host: int = Field(8, ge=1, le=16, description="GPUs in a host, each with a NIC of its own")
    tensor: int = Field(1, ge=1, description="GPUs in a tensor-parallel group")
    pipeline: int = Field(1, ge=1, le=64, description="stages of a 1F1B pipeline")
    chunks: int = Field(
        1, ge=1, le=16, description="model chunks in a stage; 2 or more interleave the pipeline"
    )
    experts: int = Field(1, ge=1, description="data-parallel replicas that exchange tokens all-to-all")
    gradients: Literal["blocking", "overlap", "zero", "fsdp", "hybrid", "none"] = Field(
        "blocking", description="how the data-parallel replicas synchronise"
    )
    grouped: int = Field(1, ge=1, le=64, description="launch each gradient collective as a group of so many")
    layers: int = Field(4, ge=1, le=1024, description="layers in a stage, or in each of its chunks")
    layer_spread: float = Field(
        0.0, ge=0, le=2, description="deviation of the layers' work, and apart from that of their sizes"
    )
    microbatches: int = Field(1, ge=1, le=1024, description="microbatches whose gradients a step adds up")
    transfer_share: float = Field(
        0.15, gt=0, le=0.5, description="sets message sizes: transfer time against compute time"
    )
    scalar_sync: bool = Field(False, description="end each step with a 4-byte AllReduce of all ranks")
    cpu_share: float = Field(
        0.2, gt=0, le=10, description="time to enqueue work against time to run it; above 1 the CPU limits"
    )
    run_ahead: bool = Field(False, description="the CPU starts a step before its GPU has ended the last")
    cuda_graphs: bool = Field(False, description="capture the fourth step in a CUDA graph, and replay it")
    spread: float = Field(0.005, ge=0, le=0.1, description="deviation of the GPUs' lasting speeds")
    jitter: float = Field(0.02, ge=0, le=0.2, description="deviation of each computation and transfer")

    fault: Fault = Field("none", description="what goes wrong")
    culprits: list[int] = Field(
        [], max_length=64, description="a GPU at fault, by its rank in the job; by default the seed picks one"
    )
    factor: float = Field(1.5, gt=1, le=1000, description="how many times longer the faulty part takes")
    onset_s: float = Field(0.0, ge=0, description="the fault hits the steps that begin from this second")
    end_s: float | None = Field(None, description="the second at which the fault ends")
    burst_s: float | None = Field(None, gt=0, description="make the fault come in bursts of so many seconds")
    burst_every_s: float = Field(20.0, gt=0, description="seconds from the start of one burst to the next")

    disturbances: list[Disturbance] = Field([], description="something harmless; see docs/simulator.md")
    unevenness: float = Field(0.15, gt=0, le=1, description="size of uneven batches, laggards, a heavy stage")
    pause_s: float = Field(5.0, gt=0, le=3600, description="seconds of a checkpoint or an evaluation")
    pause_every_s: float = Field(20.0, gt=0, le=_MAX_SECONDS, description="seconds of steps between pauses")

    nccl_version: NcclVersion = Field(
        "2.30", description="the release whose Inspector plugin records the job"
    )
    dump_every_s: float | None = Field(
        None, ge=0.0001, le=600, description="seconds between dumps (default: as `laterank env` sets it)"
    )
    ring_size: int | None = Field(
        None, ge=1, description="records that a ring holds between dumps (default: as `laterank env` sets it)"
    )
    min_size_bytes: int = Field(
        0, ge=0, le=16_384, description="smaller messages are not recorded; the plugin's own default is 8192"
    )
    require_kernel_timing: bool = Field(
        False, description="drop the records that the plugin timed on the CPU, as it does by default"
    )
    network_channels: int = Field(
        8, ge=2, le=64, description="channels for Send and Recv between hosts: a power of two"
    )
    skew_s: float = Field(0.0, ge=0, le=86_400, description="seconds by which a host's clock may be off")
    loss: float = Field(0.0, ge=0, lt=1, description="the share of records that are never written")
    verbose: bool = Field(False, description="write Inspector's verbose records")
    comm_names: bool = Field(True, description="name each communicator after its purpose")
    inspector: bool = Field(True, description="write Inspector files")
    debug_log: Literal["none", "init", "calls", "timed_calls"] = Field(
        "init", description="what NCCL's debug logs hold"
    )

    @property
    def replicas(self) -> int:
        return self.gpus // (self.tensor * self.pipeline)

    @property
    def shards(self) -> int:
        """The replicas that share one copy of the model. Hybrid sharding keeps them within a host."""
        in_host = self.gpus_per_host // self.tensor
        return in_host if self.gradients == "hybrid" else self.replicas

    @property
    def plugin(self) -> Plugin:
        return Plugin(self.nccl_version)

    @property
    def dump_interval_s(self) -> float:
        return self.dump_every_s or self.plugin.best_interval_s

    def is_faulty_at(self, time_s: float) -> bool:
        if self.fault == "none" or not self.onset_s <= time_s < (self.end_s or math.inf):
            return False
        return self.burst_s is None or (time_s - self.onset_s) % self.burst_every_s < self.burst_s

    @property
    def hosts(self) -> int:
        return -(-self.gpus // self.gpus_per_host)

    @property
    def start_us(self) -> int:
        return round(self.start.timestamp() * 1e6)

    @property
    def has_culprit(self) -> bool:
        return self.fault not in _WITHOUT_CULPRIT

    @property
    def records_in_gpu_step(self) -> int:
        """At most."""
        sharded = self.gradients in ("fsdp", "hybrid")
        in_layer = 2 * (self.tensor > 1) + 8 * (self.experts - 1) + 3 * sharded * self.grouped
        buckets = self.layers * self.chunks
        gradients = {"blocking": 1, "overlap": buckets, "zero": 2, "hybrid": buckets}.get(self.gradients, 0)
        piped = self.pipeline > 1
        in_microbatch = self.chunks * (self.layers * in_layer + 4 * piped)
        return self.microbatches * in_microbatch + gradients * self.grouped + piped

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.gpus % (self.tensor * self.pipeline):
            raise ValueError(f"gpus must be a multiple of tensor x pipeline, {self.tensor * self.pipeline}")
        if self.replicas % self.experts:
            raise ValueError(f"experts must divide the number of data-parallel replicas, {self.replicas}")
        if self.chunks > 1 and (self.pipeline == 1 or self.microbatches % self.pipeline):
            raise ValueError("chunks need a pipeline, and microbatches that are a multiple of its stages")
        if self.gradients == "hybrid" and (
            not 1 < self.shards < self.replicas or self.replicas % self.shards
        ):
            raise ValueError(
                "hybrid sharding needs two or more replicas in a host, and two or more whole hosts in a stage"
            )
        if self.gradients == "none" and self.experts != self.replicas:
            raise ValueError(f"without gradients only experts join the replicas: set it to {self.replicas}")
        if self.network_channels.bit_count() != 1:
            raise ValueError("network_channels must be a power of two")
        per_gpu = self.records_in_gpu_step
        if per_gpu > _MAX_RECORDS_IN_GPU_STEP or per_gpu * self.gpus > _MAX_RECORDS_IN_STEP:
            raise ValueError(
                f"a step would hold over {_MAX_RECORDS_IN_STEP:,} records, or {_MAX_RECORDS_IN_GPU_STEP:,} "
                "of one GPU: use fewer layers, microbatches or experts"
            )
        if "heavy_stage" in self.disturbances and self.pipeline == 1:
            raise ValueError("heavy_stage needs a pipeline of 2 or more stages")
        if not self.inspector and self.debug_log == "none":
            raise ValueError("nothing would be written: keep Inspector files or debug logs")
        latest_us = self.start_us + (self.duration_s + self.step_s + self.skew_s) * 1e6
        if self.start.year < 2002 or latest_us >= END_TS_US:
            raise ValueError("start must put the whole job in the years 2002 to 2099, or it cannot be read")
        return self

    @model_validator(mode="after")
    def _check_fault(self) -> Self:
        if self.culprits and self.fault in _WITHOUT_CULPRIT:
            raise ValueError(f"the fault {self.fault!r} has no culprits: choose another, such as slow_gpu")
        if any(not 0 <= culprit < self.gpus for culprit in self.culprits):
            raise ValueError(f"culprits must be ranks from 0 to {self.gpus - 1}")
        if self.fault in ("slow_nic", "slow_fabric", "slow_host") and self.hosts == 1:
            raise ValueError(f"{self.fault} needs two hosts or more: add GPUs, or put fewer in a host")
        if self.fault != "none" and self.onset_s >= self.duration_s:
            raise ValueError("the fault's onset must come before the job's duration is over")
        if self.end_s is not None and self.end_s <= self.onset_s:
            raise ValueError("the fault's end must come after its onset")
        if self.burst_s and (self.fault in ("none", "stall") or self.burst_s >= self.burst_every_s):
            raise ValueError("bursts need a fault other than a stall, and must end before the next begins")
        return self


DEMO = JobSpec(
    seed=7,
    duration_s=60,
    gpus=32,
    tensor=4,
    pipeline=2,
    gradients="zero",
    layers=2,
    microbatches=4,
    fault="slow_gpu",
    culprits=[21],
    onset_s=20,
)
