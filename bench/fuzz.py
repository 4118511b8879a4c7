"""Fuzzes the filters and the decoders: `python -m bench.fuzz --seconds 600 [FILE...]`.

Each case is a few lines, invented or taken from the files, that are then damaged. It must raise nothing,
and give the same rows in one piece, cut anywhere with a restart at each cut, and read by the line-by-line
parsers alone. Each also damages a job's Flight Recorder dumps, and gives all that was read to the reasoning
on hangs. A failure is written to a file, whose name has its seed; make it a test in
tests/stream/decode/test_any_input.py.
"""

import argparse
import json
import pickle
import random
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from laterank.formats.debug_log.fast_calls import CallReader
from laterank.formats.inspector.fast_records import ShapeReader
from laterank.formats.inspector.record_parser import MAX_SEQ
from laterank.formats.limits import MAX_BYTES, MAX_EXEC_US
from laterank.model.frames import Frame
from laterank.model.hang_facts import Fact
from laterank.stream.decode.decoder import Decoder
from laterank.stream.hangs.reasoning import explain
from tests.support import formats, hangs

_TOKENS = [
    *b'{ } [ ] " \\ : , . - 0 00 9 e f u x Z 0x (nil) null NaN 1e999 \\ud800 \\u0022 }} {"header":'.split(),
    *(
        b" ",
        b"\n",
        b"\r",
        b"\0",
        b"\xff",
        b"\xc3\xa4",
        b"\x1b[0m",
        b"[1,3]<stdout>:",
        b" NCCL INFO ",
        b" NCCL WARN ",
    ),
    *(
        b',"coll_sn":5',
        b',"p2p_peer":1',
        b',"pid":3',
        b',"coll_start_ts":1',
        b',"dump_timestamp_us":1772446501720000',
    ),
]
_DISAGREE = "the fast path and the line-by-line parser disagree"
NUMBERS = [
    0,
    1,
    3,
    4,
    10,
    99,
    2**20,
    2**31,
    MAX_BYTES,
    MAX_BYTES + 1,
    10**16,
    10**18,
    2**63,
    2**64 - 1,
    2**64,
    10**30,
]
VALUES = [
    None,
    True,
    -5,
    1.5,
    float("inf"),
    "",
    "x",
    "[9, 1, 1]",
    "[[",
    "\ud800",
    [],
    [[]],
    [["x"]],
    {},
    {"0": 1},
]
_LEADS = [
    *(
        b"[default0]:",
        b" 12: ",
        b"abc: ",
        b"(Worker pid=1) ",
        b"1772446501.720936 ",
        b"[2026-03-02 10:15:01.1]",
    ),
    *(b"2026-03-02T10:15:01.1Z stdout F ", b"2026-03-02T10:15:01Z stderr P ", b"2026-10-25 02:30:00+02:00 "),
]


def invented_lines() -> list[bytes]:
    split = "ncclCommSplit comm 0x7 rank 1 nranks 2 cudaDev 0 busId 1 parent 0x5500 color 1 key 0- Init START"
    verbose = formats.trace(formats.TS_US - 9, [(0, 0), (formats.TS_US - 8, formats.TS_US - 1)], "p2p")
    records = [
        formats.record(coll_algo="RING", coll_proto="LL128", coll_user_tag="12"),
        formats.record(coll_msg_size_bytes=2**64 - 7),
        formats.record(coll_msg_size_bytes=MAX_BYTES, coll_exec_time_us=MAX_EXEC_US, coll_sn=MAX_SEQ // 10),
        formats.record(kind="p2p", **verbose),
        {"coll_perf": formats.record()["coll_perf"]},
    ]
    return [
        *(formats.DEBUG_LOG + formats.INSPECTOR_LOG + formats.jsonl(*records)).splitlines(keepends=True),
        formats.call("Recv", comm="0x7", nranks=2, end=" task 0 globalrank 1"),
        formats.call(pid=7, host="cafe").replace(b"0x7f10a0000000", b"(nil)"),
        formats.info(split),
        formats.info("PROFILER/Plugin: init commName: a commHash: 77 nranks: 2 rank: 1"),
        formats.info("Trees [0] 1/-1/-1->0->-1"),
        formats.warn(
            "NET/IB : Got completion from peer 192.0.2.2<1> with error 12, opcode 2, len 1, vendor err 1"
        ),
        formats.warn("NET/IB : mlx5_1:1 Got async event : port error"),
        formats.jsonl({"log": formats.call().decode(), "time": "2026-03-02T10:15:01Z"}),
        formats.jsonl(formats.record()).replace(b",", b",\n").replace(b"{", b"{\n"),
    ]


def invented_reports() -> list[bytes]:
    """What PyTorch and launchers write when a job hangs or dies."""
    group = "PG ID 1 PG GUID 7(tp)"
    parts = [
        hangs.init(range(4)),
        hangs.init([1, 3], "0xb"),
        hangs.timeouts(0, 2),
        hangs.torchrun_entry(3, -9),
    ]
    parts += [hangs.timeout(1, group=group, group_rank=0), hangs.calls(1, 2, 4), hangs.calls(2, 1, 4)]
    return [text.encode() for text in (*parts, *(f"{line}\n" for _, line in hangs.REPORTS))]


def damage(line: bytes, other: bytes, rng: random.Random) -> bytes:
    at = rng.randrange(len(line) + 1)
    match rng.randrange(8):
        case 0:
            return line[:at] + rng.choice(_TOKENS) + line[at + rng.randrange(2) :]
        case 1:
            return line[:at] + line[at + rng.choice((1, 2, 20)) :]
        case 2:
            return line[:at] + other[rng.choice((0, at)) :]
        case 3:
            return rng.choice(_LEADS) + line
        case 4:
            return re.sub(
                rb"\d",
                lambda digit: b"%d" % rng.randrange(10) if rng.random() < 0.05 else digit[0],
                line,
            )
        case 5:
            return line[:at] + re.sub(rb"(?=[,}])", rng.choice(_TOKENS[-5:]), line[at:], count=1)
        case 6:
            return _change_number(line, lambda old: rng.choice((b"0", b"9")) + old[1:], rng)
        case _:
            return _change_number(line, lambda _: b"%d" % rng.choice(NUMBERS), rng)


def _change_number(line: bytes, change: Callable[[bytes], bytes], rng: random.Random) -> bytes:
    numbers = list(re.finditer(rb"\b\d+", line))
    if not numbers:
        return line
    number = rng.choice(numbers)
    return line[: number.start()] + change(number[0]) + line[number.end() :]


def case(seed: int, corpora: Sequence[Sequence[bytes]]) -> tuple[bytes, list[int]]:
    """A damaged log, and where to cut it. Intact copies are mixed in, so that the fast paths are taken."""
    rng = random.Random(seed)
    corpus, lines = rng.choice(corpora), []
    for _ in range(rng.randint(1, 12)):
        line = rng.choice(corpus)
        for _ in range(rng.randint(1, 6)):
            copy = line
            for _ in range(rng.choice((0, 0, 1, 1, 1, 3))):
                copy = damage(copy, rng.choice(corpus), rng)
            lines.append(copy)
    text = b"".join(lines)
    return text, sorted(rng.randint(0, len(text)) for _ in range(3))


def _read_line_by_line(frames: Sequence[Frame]) -> dict[str, Any]:
    def no_records(_: Any, block: Any) -> tuple[None, Any]:
        return None, block.scan(b"\n")[2] + block.base

    def no_calls(reader: Any, block: Any, _: Any) -> tuple[None, Any, Any]:
        starts = no_records(reader, block)[1]
        return None, starts, np.zeros(len(starts), bool)

    with (
        mock.patch.object(ShapeReader, "read", no_records),
        mock.patch.object(CallReader, "read", no_calls),
    ):
        return formats.as_lists(Decoder().decode(frames))


def check(text: bytes, cuts: Sequence[int]) -> None:
    whole = formats.read(text)
    assert whole == _read_line_by_line(formats.frames_of(text)), _DISAGREE
    # The plugin's own files are hardly checked by the agent, so more damage reaches the decoder.
    unchecked = [formats.frame_of(filtered) for filtered in formats.filter_parts([text], plugin_only=True)]
    assert formats.as_lists(Decoder().decode(unchecked)) == _read_line_by_line(unchecked), _DISAGREE
    decoder, batches = Decoder(), []
    for frame in formats.frames_of(*(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))):
        batches.append(decoder.decode([frame]))
        snapshot, decoder = decoder.snapshot(), Decoder()
        decoder.restore(snapshot)
    assert whole == formats.as_lists(*batches), "the rows depend on where the input is cut"
    for name in ("calls", "rejects"):
        assert len({row["offset"] for row in whole[name]}) == len(whole[name]), f"{name} share a key"
    check_reasoning(formats.facts_in(*batches))


def check_reasoning(facts: list[Fact]) -> None:
    for stalled in (False, True):
        found = explain(facts, stalled=stalled, ended=True)
        assert found.summary if found else not stalled, "a finding lacks its summary"


def check_dumps(seed: int) -> None:
    """Damages some of a job's Flight Recorder dumps, as data or as bytes. Each is read, or else refused."""
    rng, frames = random.Random(seed), []
    for rank in range(4):
        entries = [hangs.entry(1), hangs.entry(2, state="scheduled"), hangs.entry(1, "gloo:broadcast", "1")]
        entries.append(hangs.entry(0, "nccl:send 0->1", state="scheduled", is_p2p=True, p2p_seq_id=1))
        data = hangs.dump(rng.sample(entries, rng.randint(0, 4)), {"0": range(4), "1": [0, 2]})
        part = rng.choice([data, *data["entries"], *data["pg_config"].values(), *data["pg_status"].values()])
        if rng.random() < 0.4:
            part[rng.choice(list(part))] = rng.choice([*NUMBERS, *VALUES])
        saved = bytearray(rng.choice((pickle.dumps(data, rng.randint(2, 5)), json.dumps(data).encode())))
        for _ in range(rng.choice((0, 0, 1, 3))):
            at = rng.randrange(len(saved))
            saved[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        out = hangs.reduced(bytes(saved), f"trace_{rank}")
        assert len(out.pieces) + len(out.refusals) == 1, "a dump was dropped without a reason"
        frames.append(formats.frame_of(out, path=f"trace_{rank}"))
    check_reasoning(formats.facts_in(Decoder().decode(frames)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="uncompressed logs to take lines from")
    parser.add_argument("--seconds", type=float, default=600, help="CPU time to spend")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for failures")
    options = parser.parse_args()
    real = [path.read_bytes().splitlines(keepends=True) for path in options.files]
    corpora = [invented_lines(), invented_reports()] * max(len(real), 1) + [lines for lines in real if lines]
    cases = failures = 0
    while time.process_time() < options.seconds and failures < 10:
        seed, cases = options.seed + cases, cases + 1
        text, cuts = case(seed, corpora)
        try:
            check(text, cuts)
            check_dumps(seed)
        except Exception as error:
            failures += 1
            path = options.out / f"fuzz-{seed}.log"
            path.write_bytes(text)
            print(f"{path}, cut at {cuts}:", *traceback.format_exception(error, limit=-1))
    print(f"{cases} cases, {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
