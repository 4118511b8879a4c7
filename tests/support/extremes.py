"""Extreme values in every field of every input, as the files and messages of many small jobs."""

import copy
import json
import pickle
import random
import re

import zstandard

from bench import fuzz
from laterank.formats.ras.reply_parser import BadReply, parse_reply
from laterank.model.frames import END_US, Frame, FrameHeader, HealthSample, Heartbeat, Watermark
from laterank.model.ras_report import RasReport
from laterank.transport.frame_codec import encode_frame
from tests.support import formats, hangs, ras
from tests.support.stages import START_US, record
from tests.support.tailing import as_document

NUMBERS = [
    0,
    1,
    2**20 - 1,
    2**20,
    2**31 - 1,
    2**31,
    2**40,
    4_102_444_799_000_000,
    2**62,
    2**63,
    2**64,
    10**30,
]
_VALUES = [
    *NUMBERS,
    -1,
    -(2**63),
    1e308,
    float("nan"),
    None,
    True,
    "",
    "x" * 255,
    "x" * 5000,
    "'\0\n",
    [],
    {},
]
_TRIES = 4


def _paths(document):
    keys = document if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield (key,)
        if isinstance(document[key], dict | list):
            yield from ((key, *rest) for rest in _paths(document[key]))


def _variants(document, rng, tries=_TRIES):
    """The document, with each of its fields replaced in turn."""
    for *parents, key in _paths(document):
        for value in rng.sample(_VALUES, tries):
            part = changed = copy.deepcopy(document)
            for parent in parents:
                part = part[parent]
            part[key] = value
            yield changed


def _with_other_numbers(line, rng):
    for number in re.finditer(rb"\d+", line):
        for value in rng.sample(NUMBERS, _TRIES):
            yield line[: number.start()] + b"%d" % value + line[number.end() :]


def _inspector(rng):
    """A job that runs, so that every stage meets the values among ordinary ones."""
    verbose = formats.trace(START_US, [(START_US + 1, START_US + 9)])
    lines, seq = [], 0
    for usual in (formats.record(**verbose), formats.record(kind="p2p"), formats.stats(3)):
        usual["header"] |= {"id": "0xc0", "rank": 0, "n_ranks": 2}
        usual["metadata"] |= {"hostname": "host0", "pid": 100, "dump_timestamp_us": 7}
        for changed in _variants(usual, rng, len(_VALUES) // 2):
            seq += 1
            text = formats.jsonl(changed).replace(b'_sn":7,', b'_sn":%d,' % (2 * seq + 1))
            lines += [record(rank, 2 * seq, seq / 50, 1000).encode() for rank in (0, 1)]
            lines.append(text.replace(b'_us":7,', b'_us":%d,' % (START_US + seq * 20_000 + 1)))
    return b"".join(lines)


def write_files(folder, seed):
    """Each folder inside is a job. Returns how many there are."""
    rng = random.Random(seed)
    files = {"inspector/host0-pid100.log": _inspector(rng)}
    files["mixed-output/out.log"] = _inspector(rng)
    usual = hangs.init(range(4)).encode() + hangs.timeouts(0, 2).encode()
    for kind, lines in (("debug", fuzz.invented_lines()), ("output", fuzz.invented_reports())):
        changed = [each for line in lines if b"{" not in line[:1] for each in _with_other_numbers(line, rng)]
        rng.shuffle(changed)
        files |= {f"{kind}-{part}/out.log": usual + b"".join(changed[part::4]) for part in range(4)}
    dump = hangs.dump([hangs.entry(1), hangs.entry(2, state="scheduled")], {"0": range(4)})
    for number, changed in enumerate(_variants(dump, rng, 2)):
        files[f"dumps-{number % 4}/trace_{number // 4}"] = pickle.dumps(changed)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return len({name.partition("/")[0] for name in files})


def _ras_reports(rng):
    job = ras.data_parallel([9, 9, 8], unresponsive={0})
    replies = [json.dumps(each).encode() for each in _variants(json.loads(ras.as_json(job)), rng, 1)]
    for reply in [ras.as_json(job), *replies, *_with_other_numbers(ras.as_text(job), rng)]:
        try:
            status = parse_reply(reply)
        except BadReply:
            continue
        places = {"comms": status.evidence(), "unresponsive": status.unresponsive}
        yield RasReport(asked_at_us=START_US, frozen_us=10**8, gpus=status.gpus, nodes=status.nodes, **places)


def messages(seed):
    """What RAS replies and a node's health become in an agent's frames, and those frames' own fields."""
    rng = random.Random(seed)
    reports = list(_ras_reports(rng))
    header = FrameHeader(
        agent="extreme",
        read_at_us=START_US,
        watermarks=[Watermark(job="ras", event_us=START_US, alive=[("a", 1)], ras=reports[0])],
        heartbeat=Heartbeat(node="a", version="1", lag_s=0, files=1, unreadable_files=0, lost_bytes=0),
        health=[HealthSample(device="mlx5_0:1", metric="symbol_error", value=1, text="ACTIVE")],
    )
    usual = as_document(header)
    documents = [
        usual | {"marks": [{"job": "ras", "event_us": None, "ras": each.model_dump(mode="json")}]}
        for each in reports[1:]
    ]
    documents += _variants({name: usual[name] for name in usual if name != "marks"}, rng, len(_VALUES))
    documents += (usual | {"marks": [each]} for each in _variants(usual["marks"][0], rng))
    magic = encode_frame(Frame(header, b""))[0][:2]
    for number, document in enumerate(documents):
        # Each report is judged as its own job ends.
        marks = [mark | {"job": f"ras-{number}"} for mark in document.get("marks", ())]
        document["marks"] = marks + [{"job": mark["job"], "event_us": END_US} for mark in marks]
        # Samples of one moment would replace each other in the store.
        text = json.dumps(document).encode().replace(b"symbol_error", b"error_%d" % number)
        yield magic + zstandard.compress(len(text).to_bytes(4, "little") + text)
