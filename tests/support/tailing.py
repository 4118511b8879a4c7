"""A folder of generated logs, a clock that tests move by hand, and a record of what a tailer shipped."""

import json
import os
import re

import msgspec
import pytest

from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.transport.frame_codec import decode_frame, encode_frame

START_US = 1_772_445_600_000_000


def record(seq, *, ts_us=None, host="gpu-a01", pid=7001, rank=0, op="AllReduce", size=1024):
    """An Inspector line. Its time is `seq` seconds after START_US unless given."""
    fields = {
        "header": {"id": "0x1a2b3c4d5e6f70", "rank": rank, "n_ranks": 2, "nnodes": 1},
        "metadata": {
            "inspector_output_format_version": "v4.0",
            "git_rev": "",
            "rec_mechanism": "nccl_profiler_interface",
            "dump_timestamp_us": START_US + seq * 10**6 if ts_us is None else ts_us,
            "hostname": host,
            "pid": pid,
        },
        "coll_perf": {
            "coll": op,
            "coll_sn": seq,
            "coll_msg_size_bytes": size,
            "coll_exec_time_us": 100,
            "coll_timing_source": "kernel_gpu",
            "coll_algobw_gbs": 0.01024,
            "coll_busbw_gbs": 0.01024,
        },
    }
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def records(count, first=0, **fields):
    return b"".join(record(seq, **fields) for seq in range(first, first + count))


def call(number, *, host="gpu-a01", pid=7001, comm=0x5500, op="AllReduce"):
    return (
        f"{host}:{pid}:{pid} [0] NCCL INFO {op}: opCount {number:x} sendbuff 0x7f00 recvbuff 0x7f00 "
        f"count 256 datatype 7 op 0 root 0 comm {comm:#x} [nranks=2] stream 0x5600\n"
    ).encode()


def calls(count, first=0, **fields):
    return b"".join(call(number, **fields) for number in range(first, first + count))


def essence(line):
    """Without the end of a call, which carries nothing and need not be shipped."""
    return re.sub(rb" stream 0x\w+", b"", line)


def placed_lines(frame):
    """Each line of the frame as (chunk, offset, line number, text)."""
    end = 0
    for chunk in frame.header.chunks:
        text, end = frame.text[end : end + chunk.size_bytes], end + chunk.size_bytes
        stops = [run[0] for run in chunk.runs[1:]] + [len(text)]
        for (position, offset, number), stop in zip(chunk.runs, stops, strict=True):
            for line in text[position:stop].splitlines(keepends=True):
                yield chunk, offset, number, line
                offset, number = offset + len(line), number + 1


class Shipped:
    def __init__(self):
        self.frames = []

    def add(self, frames):
        self.frames += [decode_frame(message) for frame in frames for message in encode_frame(frame)]

    @property
    def text(self):
        return b"".join(frame.text for frame in self.frames)

    @property
    def chunks(self):
        return [chunk for frame in self.frames for chunk in frame.header.chunks]

    @property
    def refusals(self):
        return [refusal for frame in self.frames for refusal in frame.header.refusals]

    @property
    def rows(self):
        """As the store would keep them: by identity, with a resent line in place of the earlier one."""
        placed = (line for frame in self.frames for line in placed_lines(frame))
        return {(chunk.file_id, offset): (number, essence(text)) for chunk, offset, number, text in placed}

    @property
    def heartbeat(self):
        return [frame.header.heartbeat for frame in self.frames if frame.header.heartbeat][-1]

    def watermarks(self, job="job"):
        return [
            watermark
            for frame in self.frames
            for watermark in frame.header.watermarks
            if watermark.job == job
        ]


def read_once(*paths, poll_bytes=8 << 20, state=None, **options):
    tailer = Tailer(paths, SourceOptions(**options), follow=False, poll_bytes=poll_bytes, state=state)
    shipped = Shipped()
    while not tailer.finished:
        shipped.add(tailer.poll())
    tailer.close()
    shipped.tailer = tailer
    return shipped


class Node(Shipped):
    """Follows the folder `job`. Files get their times from the node's clock."""

    def __init__(self, root):
        super().__init__()
        self.folder = root / "job"
        self.folder.mkdir()
        self.now_s = root.stat().st_mtime
        self.tailer = None

    def start(self, *paths, state=None, poll_bytes=8 << 20, **options):
        self.close()
        self.tailer = Tailer(
            paths or [self.folder],
            SourceOptions(**options),
            follow=True,
            state=state or {},
            poll_bytes=poll_bytes,
            clock=lambda: self.now_s,
        )

    def saved(self):
        return json.loads(json.dumps(self.tailer.state()))

    def write(self, name, data, mode="ab"):
        path = self.folder / name
        with path.open(mode) as file:
            file.write(data)
        self.touch(path)
        return path

    def touch(self, *paths):
        self.now_s += 1e-6
        for path in (*paths, self.folder):
            os.utime(path, (self.now_s, self.now_s))

    def poll(self, after_s=0.5):
        self.now_s += after_s
        if self.tailer is None:
            self.start()
        self.add(self.tailer.poll())

    def drain(self, after_s=0.5):
        self.poll(after_s)
        while not self.tailer.idle:
            self.poll(0)

    def close(self):
        if self.tailer:
            self.tailer.close()


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    node.close()


def as_document(value):
    """A frame's header as JSON's types, with the fields that have their defaults too."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        return {each.encode_name: as_document(getattr(value, each.name)) for each in fields}
    if isinstance(value, list | tuple):
        return [as_document(each) for each in value]
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else value
