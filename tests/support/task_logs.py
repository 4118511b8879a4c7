"""The tasks on logs that are plain lists, and the fixture that pins the formats of messages and state.

`python -m tests.support.task_logs` writes the fixture of the current format version. Once a version has been
released, leave its file alone: every later release must still open it.
"""

import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import msgspec

from laterank.producers.simulator.spec import JobSpec
from laterank.producers.simulator.write_files import write_job
from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.stream import snapshots
from laterank.stream.stage_options import StageOptions
from laterank.stream.worker.state import latest_snapshot
from laterank.stream.worker.tasks import new_task
from laterank.transport.assembler import Assembler
from laterank.transport.frame_codec import encode_frame
from laterank.transport.record import Record
from laterank.transport.topics import Topics
from laterank.transport.worker_messages import (
    FORMAT_VERSION,
    STAGES,
    TICK,
    decode_rows,
    read_fragment,
)
from tests.support.data import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "kafka"
LATEST_FIXTURE = FIXTURES / f"messages-{FORMAT_VERSION}-state-{snapshots.FORMAT}.msgpack"
TOPICS = Topics("raw", "match", "judge", "results", "state", "dead", partitions=1)
SLOW_JOB = JobSpec(gpus=4, duration_s=40, fault="slow_gpu", culprits=[2], onset_s=2)


class Recording(msgspec.Struct):
    """A simulated job's messages, and the state from a moment at which its incident was open."""

    # Append times and values, by topic. Only `raw` goes on past the state.
    logs: dict[str, list[tuple[int, bytes]]]
    state: list[bytes]
    incident_id: str


def frames_of_job(folder, job="simulated", poll_bytes=8 << 10):
    """A backlog as an agent would send it, in many small messages."""
    options = SourceOptions(job=job, node="sim-01")
    values = []
    with closing(Tailer([folder], options, follow=False, name=job, poll_bytes=poll_bytes)) as tailer:
        while not tailer.finished:
            values += [value for frame in tailer.poll() for value in encode_frame(frame)]
    return values


def raw_log(folder, poll_bytes=8 << 10):
    """The frames between ticks, with enough ticks at both ends for the stages to stop waiting."""
    values = [value for frame in frames_of_job(folder, poll_bytes=poll_bytes) for value in (frame, TICK)]
    values = [*values[:2], *[TICK] * 30, *values[2:], *[TICK] * 30]
    return [(1_800_000_000_000 + 200 * number, value) for number, value in enumerate(values)]


class Logs:
    """One partition of every topic, with the three tasks on it."""

    def __init__(self, logs=(), state=()):
        self.logs = defaultdict(list, {topic: list(log) for topic, log in dict(logs).items()})
        self.restart(state)

    def restart(self, state):
        self.tasks = [new_task(stage, 0, TOPICS, StageOptions()) for stage in STAGES]
        fragments = dict(enumerate(map(read_fragment, state)))
        for task in self.tasks:
            if snapshot := latest_snapshot(fragments, task.name):
                task.restore(*snapshot)

    def snapshot(self):
        return [value for task in self.tasks for value in task.snapshot()]

    def run(self, raw_until=None):
        for task in self.tasks:
            log = self.logs[task.topic][: raw_until if task.name == "decode" else None]
            for offset in range(task.next_offset, len(log)):
                record = Record(task.topic, 0, offset, *log[offset])
                if (output := task.take(record)) is not None:
                    for topic, _, value in task.outgoing(record, output):
                        self.logs[topic].append((record.append_ms, value))
        return self

    def rows(self, table):
        assembler, rows = Assembler(), []
        for offset, (_, value) in enumerate(self.logs["results"]):
            tables = assembler.add(read_fragment(value), offset, decode_rows) or {}
            rows += tables[table].to_pylist() if table in tables else []
        return rows


def record_fixture():
    with tempfile.TemporaryDirectory() as name:
        write_job(SLOW_JOB, Path(name))
        logs = Logs({"raw": raw_log(Path(name))})
    for until in range(len(logs.logs["raw"])):
        if incidents := logs.run(until).rows("incidents"):
            assert incidents[-1]["resolved_at"] is None, "the state must hold an open incident"
            return Recording(dict(logs.logs), logs.snapshot(), incidents[-1]["id"])
    raise AssertionError("the slow GPU opened no incident")


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True, exist_ok=True)
    size_bytes = LATEST_FIXTURE.write_bytes(msgspec.msgpack.encode(record_fixture()))
    print(f"wrote {size_bytes:,} bytes to {LATEST_FIXTURE}")
