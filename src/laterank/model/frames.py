"""The frame: what a tailer hands to the decode stage, through Kafka or in one process.

GPU nodes import this module, so it stays free of numpy and pyarrow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct, field

from laterank.model.gpu_reading import GpuReading
from laterank.model.ras_report import RasReport

# A watermark beyond every timestamp: the tailer has nothing more for the job.
END_US = 2**62
# A larger number would fit neither the store nor the workers' messages, so its frame becomes a dead letter.
_Long = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Unsigned = Annotated[int, Meta(ge=0)]
# A position, offset or line number, with room to add to it in 64 bits.
_Place = Annotated[int, Meta(ge=0, lt=2**62)]


class _Part(Struct, omit_defaults=True, gc=False):
    """A part of a frame's header. A worker reads thousands a second, which is slower with pydantic."""


class FileOrigin(_Part, kw_only=True):
    """The file that some text comes from."""

    job: str
    path: str
    # 64 bits, derived from the content: equal for a copy or a gzip, different for a rewritten file.
    file_id: _Unsigned
    # The machine to drain. None where the tailer cannot know: the host named in the data is used instead.
    node: str | None = None
    cluster: str | None = None
    labels: dict[str, str] = {}
    # When the file was last written to, if that was long before it was read.
    modified_at_us: Annotated[int, Meta(ge=0, lt=END_US)] | None = None

    def __post_init__(self) -> None:
        if self.file_id >= 2**64:
            raise ValueError("file_id has more than 64 bits")


class Chunk(FileOrigin, kw_only=True):
    """Whole lines of one format from one file: valid UTF-8, each ending in one line feed."""

    # The name of the format.
    kind: str
    # (position in the text, offset in the file, line number from 1) at the start of the text,
    # and again wherever it resumes after something was left out.
    runs: list[tuple[_Place, _Place, _Place]]
    size_bytes: _Unsigned
    # The share of collectives that the tailer keeps.
    sample: Annotated[float, Meta(gt=0, le=1)] = 1.0
    # The IANA zone of timestamps that carry none.
    time_zone: str = "UTC"


class Refusal(FileOrigin, kw_only=True):
    """NCCL text that the tailer could not ship, such as an overlong line. Becomes a row of `rejects`."""

    offset: _Unsigned
    reason: str


class Watermark(_Part, kw_only=True):
    """How far one tailer has got with one job."""

    job: str
    # Every Inspector record before this time, by the writers' clocks, is in this frame or an earlier
    # one. It goes back when an older file turns up. None while the job has only debug logs here.
    event_us: _Long | None
    # Every file of the job was read to its end in this pass, and is still being followed.
    caught_up: bool = False
    # Writers as (host, pid), sent every few seconds. One that cannot be found in /proc is in neither list.
    alive: list[tuple[str, _Long]] = []
    exited: list[tuple[str, _Long]] = []
    # All of `alive` are stopped, as by Slurm's suspend or SIGSTOP.
    suspended: bool = False
    # What NCCL's RAS has just answered.
    ras: RasReport | None = None
    # What NVML has just shown of the job's GPUs on this node.
    gpus: list[GpuReading] = []


class Heartbeat(_Part, kw_only=True):
    """Becomes the tailer's row of `agents`."""

    node: str
    version: str
    lag_s: float
    files: _Long
    unreadable_files: _Long
    lost_bytes: _Long
    # The tailer has read all that it was given, and its silence from now on is not a fault.
    finished: bool = False
    cluster: str | None = None
    labels: dict[str, str] = {}


class HealthSample(_Part, kw_only=True):
    """One reading from a NIC port or a GPU. Needs a heartbeat in the same frame, which names the node."""

    device: str
    metric: str
    value: float | None = None
    text: str | None = None


class FrameHeader(_Part, kw_only=True):
    # Names one tailer across its restarts, and picks its Kafka partition.
    agent: str
    read_at_us: _Long
    chunks: list[Chunk] = []
    refusals: list[Refusal] = []
    # A job that is not mentioned keeps its last watermark. END_US retires it.
    watermarks: list[Watermark] = field(default_factory=list, name="marks")
    heartbeat: Heartbeat | None = None
    health: list[HealthSample] = []


@dataclass(frozen=True)
class Frame:
    header: FrameHeader
    # The chunks' text, end to end and in their order.
    text: bytes

    def spans(self) -> Iterator[tuple[Chunk, int, int]]:
        """Each chunk, with the start and end of its text."""
        end = 0
        for chunk in self.header.chunks:
            start, end = end, end + chunk.size_bytes
            yield chunk, start, end


@dataclass(frozen=True)
class Draft:
    """A frame whose text is still in pieces. Joining them would take a tenth of an agent's time."""

    header: FrameHeader
    # A tailer gives one for each chunk, which is what the decode stage takes.
    texts: list[bytes]

    def joined(self) -> Frame:
        return Frame(self.header, b"".join(self.texts))
