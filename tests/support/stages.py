"""Drives the stages without Kafka or a store, and reads their rows as the views would show them."""

import json
import random
from collections import defaultdict, deque

from laterank.local.pipeline import Stages
from laterank.model.batches import Frames
from laterank.model.frames import END_US, Chunk, Frame, FrameHeader, Watermark
from laterank.producers.simulator.decoded import batches
from laterank.producers.simulator.spec import JobSpec
from laterank.stream.decode_and_window import DecodeAndWindow
from laterank.stream.judge.stage import JudgeStage
from laterank.stream.match.stage import MatchStage
from laterank.stream.stage_options import StageOptions

START_US = 1_772_446_500_000_000
START_MS = START_US // 1000

_KEYS = {
    "rank_windows": ("job", "window_start", "host", "pid", "comm", "rank", "op"),
    "scores": ("job", "window_start", "host", "pid", "slot"),
    "transfers": ("job", "window_start", "comm", "op", "size_class", "rank", "peer"),
    "incidents": ("job", "id"),
    "jobs": ("job", "attempt"),
    "members": ("job", "comm", "rank", "host", "pid"),
}


class Views:
    def __init__(self):
        self._tables = defaultdict(list)

    def add(self, rows):
        for name, table in rows.items():
            self._tables[name].append(table)

    def raw(self, name):
        return [row for table in self._tables[name] for row in table.to_pylist()]

    def __getitem__(self, name):
        latest = {}
        for row in sorted(self.raw(name), key=lambda row: row["version"]):
            latest[tuple(row[column] for column in _KEYS[name])] = row
        shown = [
            row
            for _, row in sorted(latest.items(), key=lambda pair: [(part is None, part) for part in pair[0]])
        ]
        return [
            {k: v for k, v in row.items() if k != "version"} for row in shown if not row.get("merged_into")
        ]

    def pages(self):
        return [row for row in self["incidents"] if row["pages"]]

    def closed_until_s(self):
        ends = [row["window_end"].timestamp() for row in self.raw("rank_windows")]
        return max(ends, default=START_US / 1e6) - START_US / 1e6


def record(
    rank, seq, at_s, exec_us, *, nranks=2, comm="0xc0", op="AllReduce", host=None, pid=None, peer=None
):
    """One line of Inspector's, `at_s` seconds into the job."""
    kind = "coll" if peer is None else "p2p"
    perf = {kind: op, f"{kind}_sn": seq, f"{kind}_msg_size_bytes": 1 << 24, f"{kind}_exec_time_us": exec_us}
    metadata = {
        "dump_timestamp_us": START_US + round(at_s * 1e6),
        "hostname": host or f"host{rank}",
        "pid": pid or 100 + rank,
    }
    header = {"id": comm, "rank": rank, "n_ranks": nranks, "nnodes": nranks}
    document = {
        "header": header,
        "metadata": metadata,
        f"{kind}_perf": perf | ({} if peer is None else {"p2p_peer": peer}),
    }
    return json.dumps(document, separators=(",", ":")) + "\n"


def frame(agent, lines=(), until_s=None, *, job="job", file_id=1, kind="inspector", **watermark):
    """`until_s` is the tailer's watermark. Without it, this is the tailer's last frame."""
    text = "".join(lines).encode()
    chunk = Chunk(kind=kind, job=job, path=agent, file_id=file_id, runs=[(0, 0, 1)], size_bytes=len(text))
    event_us = END_US if until_s is None else START_US + round(until_s * 1e6)
    watermarks = [Watermark(job=job, event_us=event_us, **watermark)]
    return Frame(
        FrameHeader(agent=agent, read_at_us=START_US, chunks=[chunk] if text else [], watermarks=watermarks),
        text,
    )


def judge_frames(*frames, **options):
    stages, views = Stages(StageOptions(**options)), Views()
    for each in frames:
        views.add(stages.feed([each], START_MS))
    return views


def simulate(options=None, batch_s=4, **spec):
    stages, views = Stages(options or StageOptions()), Views()
    for batch in batches(JobSpec(**spec), batch_s=batch_s):
        views.add(stages.feed_decoded(batch.rows, batch.watermarks, batch.clock_ms))
    return views


class Partitioned:
    """Several partitions of each stage. Batches keep their order on each link, and nothing else does."""

    def __init__(self, partitions, seed=0, restart_share=0.0, **options):
        self._count, self._options = partitions, StageOptions(**options)
        self._random, self._restart_share = random.Random(seed), restart_share
        self._stages = {
            (kind, number): kind(number, partitions, self._options)
            for kind in (DecodeAndWindow, MatchStage, JudgeStage)
            for number in range(partitions)
        }
        self._links = defaultdict(deque)
        self.views = Views()

    def tick(self, at_s, frames_by_partition=None, lagging=()):
        """Time passes on every raw partition but those whose consumer is lagging."""
        clock_ms = START_MS + round(at_s * 1000)
        for number in set(range(self._count)) - set(lagging):
            frames = [(clock_ms, each) for each in (frames_by_partition or {}).get(number, ())]
            self._call(DecodeAndWindow, number, Frames(frames, clock_ms))
        while waiting := [link for link, queue in self._links.items() if queue]:
            link = self._random.choice(waiting)
            self._call(*link[:2], self._links[link].popleft())

    def state_bytes(self):
        return sum(len(stage.snapshot()) for stage in self._stages.values())

    def judged_jobs(self):
        """Those of which a judge holds state."""
        return [job for number in range(self._count) for job in self._stages[JudgeStage, number]._state.jobs]

    def _call(self, kind, number, batch):
        if self._random.random() < self._restart_share:
            snapshot = self._stages[kind, number].snapshot()
            self._stages[kind, number] = kind(number, self._count, self._options)
            self._stages[kind, number].restore(snapshot)
        output = self._stages[kind, number].process(batch)
        self.views.add(output.rows)
        onward = MatchStage if kind is DecodeAndWindow else JudgeStage
        for destination, batch in output.forward.items():
            self._links[onward, destination, number].append(batch)


def step_with_new_communicator(step, ranks=4, step_s=0.25, late_us=0):
    """The lines of one step of a job that makes a communicator in each. Rank 1 is late in the lasting one."""
    at_s = step * step_s
    return [
        line
        for rank in range(ranks)
        for line in (
            record(rank, step, at_s, 10_000 + late_us * (rank != 1), nranks=ranks),
            record(rank, 0, at_s + 0.01, 5_000, nranks=ranks, comm=f"0xd{step:x}"),
        )
    ]
