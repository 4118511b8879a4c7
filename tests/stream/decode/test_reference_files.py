"""The answers of the reference data's README."""

import gzip
import json
import re
from collections import Counter

import pytest

from tests.support.formats import details, read

INTACT = re.compile(
    rb":\d+:\d+ \[\d+\] (?:\w+, \d+ )?NCCL INFO \w+: opCount [0-9a-f]+ sendbuff (?:0x[0-9a-f]+|\(nil\))"
    rb" recvbuff (?:0x[0-9a-f]+|\(nil\)) count \d+ datatype \d+ op \d+ root \d+ comm 0x[0-9a-f]+"
    rb" \[nranks=\d+\] stream (?:0x[0-9a-f]+|\(nil\))$"
)


@pytest.mark.parametrize(
    ("name", "intact", "intact_bytes", "torn_but_whole", "hosts"),
    [
        ("inspector/two-ranks/nccl_trace.log", 577, 349_502_963_712, 0, {"host1"}),
        ("debug/one-process-two-gpus.log", 990, 1_545_433_251_840, 0, {"mew0"}),
        ("debug/four-hosts-glued.txt", 608, 845_824, 0, {f"oneflow-{n}" for n in range(25, 29)}),
        ("debug/two-hosts-patched-prefix", 4753, 52_075_811_616, 3, {"gdr114", "gdr116"}),
        ("debug/send-recv-torn.log", 7981, 1_611_134_976, 1330, {"host1"}),
        ("debug/pytorch-rdma.log", 345, None, 3, {"mocr4pcc02u30"}),
        ("debug/pytorch-tcp.log", 301, None, 0, {"mocr4pcc02u16"}),
    ],
)
def test_debug_log(data, name, intact, intact_bytes, torn_but_whole, hosts):
    text = (data / name).read_bytes()
    calls = read(text)["calls"]
    last_of_line = {row["line"]: row for row in sorted(calls, key=lambda row: row["offset"])}
    found = [last_of_line[number] for number, line in enumerate(text.split(b"\n"), 1) if INTACT.search(line)]
    assert len(found) == intact
    assert intact_bytes in (None, sum(row["bytes"] for row in found))
    assert len(calls) == len({row["offset"] for row in calls}) == intact + torn_but_whole
    assert {row["host"] for row in calls} == hosts


def test_torn_calls_are_rejected(data):
    assert len(read((data / "debug/send-recv-torn.log").read_bytes())["rejects"]) >= 2379 - 1330


def test_rank_follows_the_communicator_not_the_device(data):
    calls = read((data / "debug/one-process-two-gpus.log").read_bytes())["calls"]
    assert Counter((row["rank"], row["gpu"]) for row in calls) == {
        (0, "0000:17:00.0"): 495,
        (1, "0000:65:00.0"): 495,
    }


def test_network_faults(data):
    rdma, tcp = (read((data / f"debug/pytorch-{name}.log").read_bytes()) for name in ("rdma", "tcp"))
    assert {"evidence": "link"} in details(rdma, "gdr_off")
    assert {"evidence": "link"} in details(tcp, "socket_fallback")
    assert not details(rdma, "socket_fallback") + details(tcp, "gdr_off")


def test_both_sources_name_one_communicator(data):
    rows = read(b"".join(path.read_bytes() for path in sorted((data / "inspector/two-ranks").iterdir())))
    assert len(rows["collectives"]) == 896
    assert {row["comm"] for row in rows["collectives"] + rows["calls"]} - {None} == {"0xec4ad54506d878"}


def expected_row(line):
    whole = json.loads(line)
    kind = "coll" if "coll_perf" in whole else "p2p"
    header, metadata, body = whole["header"], whole["metadata"], whole[f"{kind}_perf"]
    size = body[f"{kind}_msg_size_bytes"]
    kernels = body.get("event_trace_ts", {}).get("kernel_events", [])
    seen = [kernel for kernel in kernels if kernel["kernel_start_ts"]]
    return {
        "host": metadata["hostname"].split(".")[0],
        "pid": metadata["pid"],
        "ts": metadata["dump_timestamp_us"],
        "comm": header["id"],
        "rank": header["rank"],
        "nranks": header["n_ranks"],
        "nnodes": header["nnodes"],
        "op": body[kind],
        "seq": body[f"{kind}_sn"],
        "peer": body.get("p2p_peer"),
        "bytes": min(size, 2**64 - size),
        "exec_us": body[f"{kind}_exec_time_us"],
        "timing": body[f"{kind}_timing_source"],
        "queue_us": min(
            (k["kernel_start_ts"] - body["event_trace_ts"][f"{kind}_start_ts"] for k in seen), default=None
        ),
        "dump_delay_us": min(
            (metadata["dump_timestamp_us"] - k["kernel_stop_ts"] for k in seen), default=None
        ),
    }


@pytest.mark.parametrize(
    "pattern", ["plugin-output/*/*", "inspector/lossy-sweep/*", "traces/heavy-last-stage/*"]
)
def test_every_number_of_every_record(data, pattern):
    paths = sorted(data.glob(pattern))
    assert paths
    for path in paths:
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows, expected = read(text), [expected_row(line) for line in text.splitlines()]
        assert [{name: row[name] for name in expected[0]} for row in rows["collectives"]] == expected, path
        assert not rows["rejects"]
