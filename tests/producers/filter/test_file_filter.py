import json
import re
import subprocess
import sys
from unittest import mock

import pytest

from laterank.formats.debug_log.line_filter import DebugLogFilter
from laterank.formats.limits import MAX_JOINED_BYTES
from laterank.producers.filter.file_filter import FileFilter
from laterank.stream.decode.decoder import Decoder
from tests.support.formats import (
    DEBUG_LOG,
    INSPECTOR_LOG,
    TIMEOUT,
    TS_US,
    as_lists,
    call,
    content,
    filter_parts,
    frame_of,
    info,
    init,
    jsonl,
    read,
    record,
    shipped,
    warn,
)

LOG = DEBUG_LOG + INSPECTOR_LOG + json.dumps(record(coll_sn=9), indent=1).encode() + b"\n" + call() * 3
TIME = "2026-03-02T10:15:01.720936123Z"


def prefixed(prefix):
    return lambda text: b"".join(prefix + line for line in text.splitlines(keepends=True))


def fragments(line, size):
    return [line[start : start + size] for start in range(0, len(line), size)]


def cri(text, size=10_000):
    return b"".join(
        TIME.encode() + (b" stdout F " + part if part.endswith(b"\n") else b" stdout P " + part + b"\n")
        for line in text.splitlines(keepends=True)
        for part in fragments(line, size)
    )


def docker(text, size=10_000):
    parts = [part for line in text.decode().splitlines(keepends=True) for part in fragments(line, size)]
    return jsonl(*({"log": part, "stream": "stdout", "time": TIME} for part in parts))


def untimed(rows):
    return content(rows) | {
        name: [row | {"ts": None} for row in content(rows)[name]] for name in ("calls", "events")
    }


WRAPPERS = {
    "torchrun": prefixed(b"[default0]:"),
    "torchrun with a role": prefixed(b"[trainer3]:"),
    "mpirun": prefixed(b"[1,3]<stdout>:"),
    "mpirun mid-line": lambda text: text.replace(b"count 1", b"count 1[1,3]<stdout>:").replace(
        b"CL ", b"C[3]<stdout>:L "
    ),
    "ray": prefixed(b"\x1b[36m(Worker pid=123, ip=10.0.0.5)\x1b[0m "),
    "srun": prefixed(b"  3: "),
    "pdsh": prefixed(b"gpu-a01: "),
    "kubectl --timestamps": prefixed(TIME.encode() + b" "),
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "no final newline": lambda text: text[:-1],
    "cri": cri,
    "cri fragments": lambda text: cri(text, 37),
    "docker": docker,
    "docker fragments": lambda text: docker(text, 37),
    "stacked": lambda text: cri(prefixed(b" 3: \x1b[1m[default0]:\x1b[0m")(text), 90),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrapped_log_gives_the_clean_logs_rows(wrap):
    clean = read(LOG)
    assert [len(clean[name]) for name in ("calls", "collectives", "rejects")] == [6, 4, 0]
    wrapped = read(wrap(LOG))
    # Ray's and pdsh's prefixes say which process a line of the watchdog is from.
    for rows in (wrapped, clean):
        for row in rows["events"]:
            if row["kind"] == "timeout":
                row |= {
                    "host": None,
                    "node": None,
                    "pid": None,
                    "message": row["message"].partition("[rank")[2],
                }
                row["detail"] = json.loads(row["detail"]) | {"address": None}
    assert untimed(wrapped) == untimed(clean)


@pytest.mark.parametrize("wrap", [cri, docker, WRAPPERS["stacked"], WRAPPERS["kubectl --timestamps"]])
def test_a_containers_timestamp_is_used(wrap):
    rows = read(wrap(DEBUG_LOG))
    assert {row["ts"] for row in rows["calls"] + rows["events"]} == {TS_US}


def test_fragments_of_two_streams_interleave():
    out, err = (
        cri(call(), 60).splitlines(True),
        cri(TIMEOUT, 90).replace(b"stdout", b"stderr").splitlines(True),
    )
    rows = read(b"".join(a + b for a, b in zip(out, err, strict=True)))
    assert (len(rows["calls"]), rows["events"][-1]["kind"], rows["rejects"]) == (1, "timeout", [])


def test_endless_fragments_are_refused_in_bounded_memory():
    file_filter, text = FileFilter(), cri(call()[:-1] + b"x" * 3 * MAX_JOINED_BYTES + b"\n" + call())
    cut = text.rindex(b"\n", 0, len(text) - 30_000) + 1
    file_filter.feed(text[:cut], 0, 1)
    assert len(json.dumps(file_filter.state())) < MAX_JOINED_BYTES + 1000
    rest = file_filter.feed(text[cut:], cut, 1)
    assert (len(rest.refusals), rest.pieces[0].text.count(b"\n")) == (1, 1)


@pytest.mark.parametrize(
    "before_bytes", [MAX_JOINED_BYTES + 5000, 2 * MAX_JOINED_BYTES, *range(599_960, 600_000, 8)]
)
def test_a_call_deep_in_too_many_fragments_is_refused_but_other_text_is_not(before_bytes):
    def refusals(middle):
        line = b"x" * before_bytes + middle + b"x" * MAX_JOINED_BYTES + b"\n"
        return len(FileFilter().feed(cri(line, 10_000), 0, 1).refusals)

    assert (refusals(b" " + call()[:-1]), refusals(b" loss ")) == (1, 0)


def test_lines_that_ray_merged_are_reported():
    rows = read(b"(Worker pid=1) " + call(end=" [repeated 7x across cluster]"))
    assert (len(rows["calls"]), ["RAY_DEDUP_LOGS=0" in row["reason"] for row in rows["rejects"]]) == (
        1,
        [True],
    )


SECRETS = [
    b"SECRET",
    b"loss 0.5 SECRET",
    b" SECRET 1",
    b'{"SECRET":{"a":1}}',
    b"[SECRET] ",
    b"SECRET: ",
    b"\xffSECRET",
]


@pytest.mark.parametrize("secret", SECRETS)
def test_application_output_stays_on_the_node(secret):
    lines = LOG.splitlines(keepends=True)
    for index, line in enumerate(lines[1:], 1):
        for mixed in (secret + line, line[:-1] + secret + b"\n", secret + b"\n" + line):
            assert b"SECRET" not in shipped(b"".join([*lines[:index], mixed, *lines[index + 1 :]])), mixed


@pytest.mark.parametrize(
    "text",
    [
        b'{"header":{"id":"0x1"},"metadata":{"hostname":"a","pid":1},"SECRET":{"a":1}}\n',
        json.dumps({"header": {"SECRET": 1}}, indent=2).encode(),
        jsonl({"SECRET": 1, "seen": record()}),
        info("a message of a later version SECRET"),
        b"[2026-03-02 10:15:01] SECRET said NCCL INFO to nobody\n",
        b"step 5 SECRET" + call() + call(),
        cri(b"SECRET\n", 3) + docker(b"SECRET\n", 3),
        b"".join(jsonl(record())[:cut] + b"SECRET\n" for cut in range(0, 400, 7)),
        b"".join(call()[:cut] + b" SECRET\n" for cut in range(170)),
    ],
)
def test_lookalikes_stay_on_the_node(text):
    assert b"SECRET" not in shipped(text)


def test_glued_text_costs_no_call():
    text = (
        b"size 64 sum"
        + call()
        + b"\r 50%|#####"
        + call()[:-1]
        + b" done\n"
        + call()
        + b"[2026-03-02 10:15:01] ok"
        + call()
    )
    assert [(row["host"], row["ordinal"], row["ts"]) for row in read(text)["calls"]] == [
        ("gpu-a01", n, None) for n in range(4)
    ]


def test_hosts_whose_names_end_alike_stay_apart():
    hosts = ["node1", "node11", "gpunode1", "e1"]
    rows = read(b"".join(call(host=host, pid=pid) for pid, host in enumerate(hosts)) * 3)["calls"]
    assert sorted(row["host"] for row in rows) == sorted(hosts * 3)


def test_containers_share_a_pid():
    hosts = [f"worker-{n}" for n in (1, 2, 11)]
    assert [
        row["host"] for row in read(b"".join(call(host=host, pid=7) for host in hosts) * 3)["calls"]
    ] == hosts * 3


def test_an_unknown_prefix_or_a_full_name_delays_few_lines_and_no_warning():
    for line in (b"my launcher | " + call(), call(host="gpu-a01.example.net")):
        assert FileFilter().feed(line * 8, 0, 1).pieces[0].text.count(b"gpu-a01:4711") == 8
    assert FileFilter().feed(prefixed(b"my launcher | ")(warn("no")), 0, 1).pieces


def test_own_host():
    other = LOG.replace(b"gpu-a01", b"gpu-b01")
    mine = filter_parts([other + LOG + other.replace(TIMEOUT, b"")], own_host="gpu-a01.example.net")
    rows = as_lists(Decoder().decode([frame_of(filtered) for filtered in mine]))
    assert content(rows) == content(read(LOG))
    assert mine[0].writers == {("gpu-a01", 4711)}


def test_sampling_keeps_the_same_collectives_on_every_rank():
    def kept(rank, indent):
        records = [record(header={"rank": rank}, metadata={"pid": rank}, coll_sn=seq) for seq in range(1000)]
        text = (
            b"".join(json.dumps(each, indent=1).encode() + b"\n" for each in records)
            if indent
            else jsonl(*records)
        )
        return [json.loads(line)["coll_perf"]["coll_sn"] for line in shipped(text, sample=0.25).splitlines()]

    assert kept(0, indent=False) == kept(1, indent=True)
    assert 200 < len(kept(0, indent=False)) < 300


def test_progress_ignores_an_absurd_timestamp():
    times = (TS_US, TS_US + 5, 9 * 10**15)
    filtered = FileFilter().feed(
        jsonl(*(record(metadata={"dump_timestamp_us": ts}) for ts in times)) + b"x\n", 0, 1
    )
    assert (filtered.last_ts_us, filtered.lines, filtered.writers) == (TS_US + 5, 4, {("gpu-a01", 4711)})


@pytest.mark.parametrize(
    "text", [jsonl(record(), record(kind="p2p")), prefixed(b"[default0]:")(call() * 2), cri(call() * 2)]
)
def test_regular_data_passes_as_it_is(text):
    file_filter = FileFilter()
    file_filter.feed(text, 0, 1)
    data = text * 500
    (piece,) = file_filter.feed(data, len(text), 3).pieces
    assert (piece.text, piece.runs) == (data, [(0, len(text), 3)])


FAST_WRAPPERS = {name: WRAPPERS[name] for name in ("torchrun", "srun", "pdsh", "ray", "cri", "docker")} | {
    "pdsh with a name like a number": prefixed(b"a01: "),
    "ray with the user's word": prefixed(b"(SECRET pid=5) "),
    "ray in a pod": lambda text: cri(WRAPPERS["ray"](text)),
    "torchrun in docker": lambda text: docker(WRAPPERS["torchrun"](text)),
}


@pytest.mark.parametrize("own_host", [None, "gpu-a01"])
@pytest.mark.parametrize("stamp", [b"", b"1772446501.25 "])
@pytest.mark.parametrize("wrap", FAST_WRAPPERS.values(), ids=FAST_WRAPPERS)
def test_calls_behind_a_prefix_are_taken_at_once_and_give_the_same_rows(wrap, stamp, own_host, monkeypatch):
    step = call() + call("Send", pid=12) + info("4096 Bytes -> Algo 1 proto 2") + call(host="b2", pid=7)
    text = wrap(prefixed(stamp)(init() + (step * 10 + b"SECRET 0.5\n") * 3))

    def rows():
        filtered = filter_parts([text], own_host=own_host)
        assert not any(b"SECRET" in piece.text for each in filtered for piece in each.pieces)
        return as_lists(Decoder().decode(list(map(frame_of, filtered)))), filtered[0].writers

    take_line = DebugLogFilter.take_line
    with mock.patch.object(DebugLogFilter, "take_line", autospec=True, side_effect=take_line) as one_by_one:
        fast = rows()
    # Only until each process is known, which takes 9 lines where the prefix names another host.
    assert one_by_one.call_count < 25
    monkeypatch.setattr(DebugLogFilter, "label_lines", lambda *_: ())
    assert fast == rows()
    assert len(fast[0]["calls"]) == (60 if own_host else 90)


def test_nodes_need_no_heavy_library():
    code = "import sys, laterank.producers.filter.file_filter; print({'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    "rest",
    [
        b'"inspector_output_format_version"',
        b'"dump_timestamp_us"',
        b'"n_ranks":8,"nnodes"',
        b'"coll_sn"',
        b'"p2p_busbw_gbs"',
        b'"kernel_stop_ts"',
    ],
)
def test_the_rest_of_a_torn_record_is_refused_among_lines_that_are_skipped(rest):
    other = b'  "loss": 2.5,\n' * 3
    refusals = FileFilter().feed(other + rest + b":1\n" + other, 0, 1).refusals
    assert [offset for offset, _ in refusals] == [len(other)]


_GLUED = [
    "",
    " ",
    "\x1b[0m",
    "[1,2]<stdout>:",
    " [repeated 3x across cluster]",
    "SECRET",
    ' {"a": 1}',
    TIMEOUT.decode().strip(),
]


@pytest.mark.parametrize("stamp", [b"", b"1772446500.123456_"])
@pytest.mark.parametrize("own_host", [None, "a1", "b2"])
def test_the_shortcut_for_init_lines_gives_what_the_long_way_does(data, stamp, own_host, monkeypatch):
    real = b"".join(path.read_bytes() for path in sorted((data / "debug").rglob("*.log")))
    bodies = {re.sub(rb"[\da-f]+", b"0", body): body for body in re.findall(rb"NCCL INFO (.*)", real)}
    messages = [body.decode(errors="replace") + glued for body in bodies.values() for glued in _GLUED]
    text = prefixed(stamp)(
        b"".join(info(each, host=host, pid=pid) for each in messages for host, pid in (("a1", 1), ("b2", 2)))
    )

    def filtered():
        spy = mock.patch.object(
            DebugLogFilter, "take_line", autospec=True, side_effect=DebugLogFilter.take_line
        )
        with spy as long_way:
            out = FileFilter(own_host=own_host).feed(text, 0, 1)
        return (out.pieces, out.refusals, out.writers, out.lines), long_way.call_count

    fast, fast_calls = filtered()
    monkeypatch.setattr(DebugLogFilter, "_take_lone", lambda *_: False)
    slow, slow_calls = filtered()
    assert fast == slow
    assert slow_calls - fast_calls > len(bodies)
