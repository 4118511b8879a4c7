"""What each pipeline stage computes and launches in one step, in the order in which it does so."""

from dataclasses import dataclass
from typing import Literal

from laterank.producers.simulator.cluster import Purpose, random
from laterank.producers.simulator.spec import JobSpec

# What the compute stream waits for after a launch: that kernel, the communicator's previous one, or nothing.
Wait = Literal["own", "previous", "none"]

# Work counts in forward passes of one layer.
_BACKWARD = 2.0
_OPTIMIZER_SHARE = 0.04


@dataclass(frozen=True)
class Launch:
    purpose: Purpose
    # A collective, or "Send" for a group of Send and Recv.
    op: str
    # The pipeline stages that take part.
    stages: tuple[int, ...]
    # The computation since the previous launch.
    work: float
    # The transfer is sized to take `transfer_share` of this much work. 0 means a 4-byte message.
    volume: float
    wait: Wait
    # In a pipeline: each Send or Recv of the group, with the stage at its other end.
    lanes: tuple[tuple[str, int], ...] = ()


class _Stage:
    def __init__(self, spec: JobSpec, stage: int) -> None:
        self.spec, self.stage = spec, stage
        self.launches: list[Launch] = []
        self.step_work = (1 + _BACKWARD) * spec.layers * spec.chunks * spec.microbatches
        self.gradients = spec.gradients if spec.replicas > 1 else None
        self.sharded = self.gradients in ("fsdp", "hybrid")
        # By layer, against the mean. They are drawn apart, as an embedding has many weights and little work.
        shares = random(spec, "layers").lognormal(0, spec.layer_spread, (2, spec.layers))
        self.layer_work, self.layer_size = (shares / shares.mean(axis=1, keepdims=True)).tolist()
        # The optimizer's update for the step before. ZeRO does it between its two collectives.
        self.work = 0.0 if self.gradients == "zero" else _OPTIMIZER_SHARE * self.step_work

    def launch(
        self, purpose: Purpose, op: str, volume: float, wait: Wait = "own", stages: tuple[int, ...] = ()
    ) -> None:
        self.launches.append(Launch(purpose, op, stages or (self.stage,), self.work, volume, wait))
        self.work = 0.0

    def launch_lanes(self, stages: tuple[int, ...], lanes: list[tuple[str, int]]) -> None:
        volume = 0.3 * self.spec.layers
        self.launches.append(Launch("pipeline", "Send", stages, self.work, volume, "own", tuple(lanes)))
        self.work = 0.0

    def exchange(self, ops: str, direction: int) -> None:
        other = self.stage + direction
        if 0 <= other < self.spec.pipeline:
            pair = (min(self.stage, other), max(self.stage, other))
            self.launch_lanes(pair, [(op, other) for op in ops.split()])

    def layer(self, work: float) -> None:
        if self.spec.experts > 1:
            for _ in ("dispatch", "combine"):
                self.work += 0.4 * work
                self.launch("expert", "Send", 0.7)
            work *= 0.2
        self.work += work
        if self.spec.tensor > 1:
            self.launch("tensor", "AllReduce", 1.0)

    def gather(self, layer: int, wait: Wait) -> None:
        if self.sharded:
            self.launch("data", "AllGather", 2.0 * self.layer_size[layer], wait)

    def forward(self) -> None:
        layers = self.spec.layers
        self.gather(0, "none")
        for layer in range(layers):
            # Fetches the next layer while this one runs. With one layer there is nothing to prefetch.
            self.gather((layer + 1) % layers, "previous" if layers > 1 else "own")
            self.layer(self.layer_work[layer])

    def backward(self, *, last_microbatch: bool) -> None:
        layers = self.spec.layers
        for layer in reversed(range(layers)):
            if layer > 0:
                self.gather(layer - 1, "previous" if layer == layers - 1 else "none")
            self.layer(_BACKWARD * self.layer_work[layer])
            size = self.layer_size[layer]
            if self.sharded:
                self.launch("data", "ReduceScatter", 4.0 * size, "previous" if layer else "own")
            if last_microbatch and self.gradients in ("overlap", "hybrid"):
                purpose: Purpose = "replica" if self.sharded else "data"
                volume = size * self.step_work / layers / self.spec.chunks
                self.launch(purpose, "AllReduce", volume, "none" if layer else "own")

    def one_forward_one_backward(self) -> None:
        ahead = min(self.spec.pipeline - self.stage - 1, self.spec.microbatches)
        steady = self.spec.microbatches - ahead
        for _ in range(ahead):
            self.exchange("Recv", -1)
            self.forward()
            self.exchange("Send", +1)
        if steady:
            self.exchange("Recv", -1)
        for left in reversed(range(steady)):
            self.forward()
            self.exchange("Send Recv", +1)
            self.backward(last_microbatch=not (left or ahead))
            self.exchange("Send Recv" if left else "Send", -1)
        for left in reversed(range(ahead)):
            self.exchange("Recv", +1)
            self.backward(last_microbatch=not left)
            self.exchange("Send", -1)

    def synchronise(self) -> None:
        last = self.spec.pipeline - 1
        if self.gradients == "blocking":
            self.launch("data", "AllReduce", self.step_work)
        if self.gradients == "zero":
            self.launch("data", "ReduceScatter", self.step_work * 2 / 3)
        if last and self.stage in (0, last):
            self.launch("embedding", "AllReduce", self.spec.layers, stages=(0, last))
        if self.spec.scalar_sync:
            self.launch("world", "AllReduce", 0.0, stages=tuple(range(last + 1)))
        if self.gradients == "zero":
            self.work += _OPTIMIZER_SHARE * self.step_work
            self.launch("data", "AllGather", self.step_work / 3)


def _interleave(spec: JobSpec, stages: list[_Stage]) -> None:
    """Megatron's interleaved 1F1B schedule.

    In each tick a stage runs at most one forward and one backward pass of a chunk. It then launches its
    Send and Recv with both neighbours as one group. The last stage's next neighbour is the first.
    """
    size, passes = spec.pipeline, spec.microbatches * spec.chunks
    first_backward_tick = (spec.chunks + 1) * size - 2
    for tick in range(first_backward_tick + passes):
        sends = []
        for number, stage in enumerate(stages):
            forward, backward = tick - number, tick - first_backward_tick + number
            if 0 <= forward < passes:
                stage.forward()
                # The model's last chunk has nobody to send its output to, and its first none for gradients.
                if number < size - 1 or forward // size % spec.chunks < spec.chunks - 1:
                    sends.append((number, (number + 1) % size))
            if 0 <= backward < passes:
                in_last_round = backward >= passes - size * spec.chunks
                stage.backward(last_microbatch=in_last_round and backward % size == size - 1)
                if number > 0 or backward // size % spec.chunks < spec.chunks - 1:
                    sends.append((number, (number - 1) % size))
        # Of two stages, each is both neighbours of the other. NCCL runs a second Send to one peer afterwards.
        _launch_together(stages, list(dict.fromkeys(sends)))
        _launch_together(stages, [pair for place, pair in enumerate(sends) if pair in sends[:place]])


def _launch_together(stages: list[_Stage], sends: list[tuple[int, int]]) -> None:
    taking_part = tuple(sorted({number for pair in sends for number in pair}))
    for number in taking_part:
        lanes = [("Send", receiver) for sender, receiver in sends if sender == number]
        lanes += [("Recv", sender) for sender, receiver in sends if receiver == number]
        stages[number].launch_lanes(taking_part, lanes)


def nominal_work(spec: JobSpec) -> float:
    """About how much work lies on a step's critical path, with the pipeline's bubble."""
    return (1 + _BACKWARD) * spec.layers * (spec.microbatches * spec.chunks + spec.pipeline - 1)


def ordered_launches(spec: JobSpec) -> list[list[Launch]]:
    """The step's launches in dependency order. Stages that share a kernel share an inner list."""
    stages = [_Stage(spec, number) for number in range(spec.pipeline)]
    if spec.chunks > 1:
        _interleave(spec, stages)
    for stage in stages:
        if spec.chunks == 1:
            stage.one_forward_one_backward()
        stage.synchronise()
    queues = [stage.launches[::-1] for stage in stages]

    def is_ready(launch: Launch) -> bool:
        heads = [queues[stage][-1] for stage in launch.stages]
        return all((head.purpose, head.stages) == (launch.purpose, launch.stages) for head in heads)

    ordered: list[list[Launch]] = []
    while any(queues):
        before = len(ordered)
        for queue in queues:
            while queue and is_ready(queue[-1]):
                ordered.append([queues[stage].pop() for stage in queue[-1].stages])
        assert len(ordered) > before, "the schedule deadlocks"
    return ordered
