"""What the stages take and give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa

from laterank.model.frames import Draft, Frame
from laterank.model.tables import Rows


class JobProgress(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far one partition has got with one job."""

    # No rows before this event time will follow. See laterank.stream.progress for its special values.
    event_us: int
    # The pipeline time at which every source had last been read to its end.
    caught_up_ms: int | None = None
    # Every source that has not ended is silent.
    all_silent: bool = msgspec.field(default=False, name="blind")
    # For communicators with newly seen ranks: how many are new, and how many there should be.
    new_ranks: dict[str, tuple[int, int]] = {}
    # Why the job is no longer processed, if so. See laterank.stream.quarantine.
    set_aside: str | None = None


class Progress(msgspec.Struct, frozen=True):
    # Pipeline time: when the input that the sender has reached was appended to Kafka.
    clock_ms: int
    # A job that is not mentioned keeps its last progress.
    jobs: dict[str, JobProgress] = {}


@dataclass(frozen=True)
class Frames:
    """The decode stage's input. Without frames, it still lets time pass."""

    # Each frame, with the pipeline time at which it was appended to Kafka.
    appended: Sequence[tuple[int, Frame | Draft]]
    clock_ms: int
    # By job: rows that never were text, such as the simulator's.
    decoded: dict[str, Rows] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """From one partition of a stage to one partition of the next. Must arrive once, and in order."""

    sender: int
    progress: Progress
    tables: Rows = field(default_factory=dict)


@dataclass
class Output:
    # For the store, by the names of laterank.model.tables.SCHEMAS.
    rows: Rows = field(default_factory=dict)
    # For the next stage, by its partition.
    forward: dict[int, Batch] = field(default_factory=dict)


def table_name(kind: str, job: str) -> str:
    """Names a table in a batch. Each holds one job's rows, so no row has to carry the job."""
    return f"{kind}/{job}"


def tables_by_job(batch: Batch) -> dict[str, Rows]:
    """The tables of each job that the batch mentions, by their kind."""
    jobs: dict[str, Rows] = {job: {} for job in batch.progress.jobs}
    for name, table in batch.tables.items():
        kind, _, job = name.partition("/")
        jobs.setdefault(job, {})[kind] = table
    return jobs


def join_rows(parts: Iterable[Rows]) -> Rows:
    tables: dict[str, list[pa.Table]] = {}
    for part in parts:
        for name, table in part.items():
            tables.setdefault(name, []).append(table)
    return {name: pa.concat_tables(each) if len(each) > 1 else each[0] for name, each in tables.items()}


def to_streams(tables: Rows) -> dict[str, pa.Buffer]:
    """Each table in Arrow's IPC format, for another process."""
    streams = {}
    for name, table in tables.items():
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
        streams[name] = buffer.getvalue()
    return streams


def from_streams(streams: Mapping[str, bytes | pa.Buffer]) -> Rows:
    return {name: pa.ipc.open_stream(stream).read_all() for name, stream in streams.items()}
