"""A simulated job as decoded records, for feeding the stages without the text in between."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from laterank.formats.inspector.record_decoder import COLLECTIVES
from laterank.model.frames import END_US, Watermark
from laterank.model.tables import Rows
from laterank.producers.simulator.cluster import Cluster, Ints
from laterank.producers.simulator.engine import Engine
from laterank.producers.simulator.program import OPS
from laterank.producers.simulator.recorder import Columns, Recorder
from laterank.producers.simulator.spec import JobSpec
from laterank.producers.simulator.truth import Truth, find_truth


@dataclass(frozen=True)
class Batch:
    """The arguments of one call to `Stages.feed_decoded`, as one live tailer of all hosts would cause it."""

    # `collectives`, unless nothing was written.
    rows: Rows
    watermarks: list[Watermark]
    clock_ms: int


def ground_truth(spec: JobSpec) -> Truth:
    return find_truth(Engine(Cluster(spec)))


def batches(spec: JobSpec, *, job: str = "simulated", batch_s: float = 1.0) -> Iterator[Batch]:
    """One batch for every `batch_s` of the job, in order of time, and then one that ends it."""
    engine = Engine(Cluster(spec))
    recorder = Recorder(engine, spec.start_us, calls=False)
    tables = _Tables(engine, job)
    writers = [(process.host, process.pid) for process in engine.cluster.processes]
    slowest_clock_us = int(recorder.clock_us.min())
    clock_ms = 0
    for part in recorder.slices(batch_s):
        clock_ms = (spec.start_us + part.until_us) // 1000
        watermark = Watermark(
            job=job, event_us=slowest_clock_us + part.until_us, caught_up=True, alive=writers
        )
        yield Batch({"collectives": tables.of(part.records)} if part.records else {}, [watermark], clock_ms)
    yield Batch({}, [Watermark(job=job, event_us=END_US, exited=writers)], clock_ms)


def _names(values: list[str | None]) -> pa.Array:
    return pa.array(values, pa.string()).dictionary_encode()


def _hashes(texts: list[str]) -> pa.Array:
    return pa.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], pa.uint64())


class _Tables:
    def __init__(self, engine: Engine, job: str) -> None:
        self._program = engine.program
        cluster = engine.cluster
        members = cluster.members
        processes = [cluster.processes[member.gpu] for member in members]
        files = [f"{job}\0{process.host}\0{process.pid}" for process in processes]
        hosts = _names([process.host for process in processes])
        self._constants = {"job": job, "labels": "{}"}
        self._by_member = {
            "host": hosts,
            "node": hosts,
            "pid": pa.array([process.pid for process in processes], pa.int32()),
            "comm": _names([member.comm.id for member in members]),
            "comm_name": _names([member.comm.name for member in members]),
            "nranks": pa.array(cluster.nranks, pa.int32()),
            "nnodes": pa.array(cluster.nnodes, pa.int32()),
            "rank": pa.array(cluster.ranks, pa.int32()),
            "file_id": _hashes(files),
            "member": _hashes(
                [f"{file}\0{at.comm.id}\0{at.rank}" for file, at in zip(files, members, strict=True)]
            ),
        }

    def of(self, rows: Columns) -> pa.Table:
        program, record = self._program, rows["record"]
        member, peer = pa.array(program.member[record]), program.peer[record]
        columns = {name: values.take(member) for name, values in self._by_member.items()}
        zeros: Ints = np.zeros_like(record)
        columns |= {name: _coded(zeros, [value]) for name, value in self._constants.items()}
        columns |= {name: rows[name] for name in ("seq", "bytes", "exec_us", "ts")}
        columns |= {
            "op": _coded(program.op[record], list(OPS)),
            "timing": _coded(program.gpu_timed[record].astype(np.int64), ["collective_cpu", "kernel_gpu"]),
            "peer": pa.array(peer.astype(np.int32), mask=peer < 0),
            "sample": np.ones(len(record), np.float32),
        }
        if "started_us" in rows:
            unread = ~program.gpu_timed[record]
            columns["queue_us"] = pa.array(rows["started_us"] - rows["enqueued_us"], mask=unread)
            columns["span_us"] = pa.array(rows["exec_us"], mask=unread)
            columns["dump_delay_us"] = pa.array(
                rows["ts"] - rows["started_us"] - rows["exec_us"], mask=unread
            )
        arrays = [
            columns[field.name] if field.name in columns else pa.nulls(len(record), field.type)
            for field in COLLECTIVES
        ]
        return pa.Table.from_arrays(arrays, schema=COLLECTIVES)


def _coded(codes: Ints, names: list[str]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(codes.astype(np.int32), names, safe=False)
