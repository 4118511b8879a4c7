"""What decode and window tell the judge about a job besides its columns of numbers."""

import msgspec
import pyarrow as pa

from laterank.model.hang_facts import Fact

# No rank finishes these before the last one has arrived, so a rank's time in them includes its waiting.
SYNCHRONOUS_OPS = frozenset({"AllReduce", "AllGather", "ReduceScatter"})
P2P_OPS = frozenset({"Send", "Recv"})
# The kind of table that carries JobFacts. It is part of the message format.
JOB_FACTS = "notes"


class Place(msgspec.Struct, frozen=True, array_like=True):
    host: str
    pid: int
    node: str | None
    cluster: str | None
    labels: str | None


class Series(msgspec.Struct, array_like=True):
    """One rank's records of one op in one communicator."""

    key: int
    place: Place
    comm: str
    comm_name: str | None
    rank: int
    nranks: int
    nnodes: int
    op: str
    file_id: int
    sample: float
    # Tells apart the ranks that share a process. Set when the series' first window closes.
    slot: int = -1
    gpu: str | None = None

    @property
    def process(self) -> tuple[str, int]:
        return self.place.host, self.place.pid


class LivenessReport(msgspec.Struct, array_like=True):
    """What an agent saw of its processes when its watermark stood at `event_us`: 0 without records."""

    event_us: int
    alive: list[tuple[str, int]]
    exited: list[tuple[str, int]]
    # All of `alive` are stopped.
    suspended: bool = False


class LogSummary(msgspec.Struct, array_like=True):
    """A process in a debug log, with the calls that it has made so far of one op in one communicator."""

    place: Place
    comm: str | None = None
    rank: int | None = None
    nranks: int | None = None
    gpu: str | None = None
    op: str | None = None
    calls: int = 0
    first_us: int | None = None
    last_us: int | None = None


class Timeout(msgspec.Struct, array_like=True):
    """A line of PyTorch's watchdog, as state formats 1 and 2 and their workers' messages hold it."""

    ts_us: int | None
    read_at_us: int
    global_rank: int | None
    last_enqueued: int | None


class JobFacts(msgspec.Struct, omit_defaults=True):
    series: list[Series] = []
    liveness_reports: list[LivenessReport] = msgspec.field(default_factory=list, name="pulses")
    log_summaries: list[LogSummary] = msgspec.field(default_factory=list, name="sightings")
    timeouts: list[Timeout] = []
    late_records: int = 0
    # Processes with records that were not believed, each with the cause.
    unscored: list[tuple[tuple[str, int], str]] = []
    hang_facts: list[Fact] = []
    # Each a laterank.model.ras_report.RasReport, as JSON.
    ras_reports: list[bytes] = []
    # Each a laterank.model.gpu_reading.GpuReading, as JSON.
    gpu_readings: list[bytes] = []

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))

    def to_arrow(self) -> pa.Table:
        return pa.table({JOB_FACTS: pa.array([msgspec.msgpack.encode(self)], pa.binary())})

    @staticmethod
    def from_arrow(table: pa.Table) -> "list[JobFacts]":
        return [msgspec.msgpack.decode(value, type=JobFacts) for value in table[JOB_FACTS].to_pylist()]
