import json
from functools import partial

import pytest

from laterank.formats.limits import MAX_NESTING, MAX_RANKS
from laterank.model.frames import Chunk, Frame, FrameHeader
from laterank.model.tables import SCHEMAS
from laterank.producers.filter.file_filter import FileFilter
from laterank.stream.decode.decoder import Decoder
from tests.support.formats import (
    TS_US,
    as_lists,
    content,
    details,
    frames_of,
    jsonl,
    read,
    record,
    stats,
    trace,
)


@pytest.fixture(autouse=True, params=[False, True], ids=["shared file", "plugin's file"])
def either_file(request, monkeypatch):
    """From the plugin's own file, records reach the decoder unchecked and with their unknown keys."""
    monkeypatch.setattr("tests.support.formats.FileFilter", partial(FileFilter, plugin_only=request.param))


def only(*records):
    rows = read(jsonl(*records))
    assert not rows["rejects"]
    (row,) = rows["collectives"]
    return row


def test_row_of_a_record():
    frames = frames_of(jsonl(record()), node="node7", cluster="east", labels={"b": "2", "a": "1"}, sample=0.5)
    tables = Decoder().decode(frames)
    assert (
        tables["collectives"].drop_columns(["span_us", "member", "file_id", "sample"]).schema
        == SCHEMAS["collectives"]
    )
    (row,) = as_lists(tables)["collectives"]
    assert {name: value for name, value in row.items() if value is not None and name != "member"} == {
        **{"job": "job", "host": "gpu-a01", "pid": 4711, "node": "node7", "cluster": "east"},
        **{"labels": '{"a": "1", "b": "2"}', "comm": "0xabc123def45678", "comm_name": "dp", "rank": 2},
        **{"nranks": 4, "nnodes": 2, "op": "AllReduce", "seq": 7, "bytes": 4096, "exec_us": 230, "ts": TS_US},
        **{"timing": "kernel_gpu", "file_id": 1, "sample": 0.5},
    }


def test_host_stands_in_for_an_unknown_node():
    frames = frames_of(jsonl(record())) + frames_of(jsonl(record()), node="node7")
    assert [row["node"] for row in as_lists(Decoder().decode(frames))["collectives"]] == ["gpu-a01", "node7"]


def test_member_tells_apart_job_host_pid_comm_and_rank_only():
    others = [
        {"header": {"id": "0x1"}},
        {"header": {"rank": 1}},
        {"metadata": {"pid": 1}},
        {"metadata": {"hostname": "b"}},
    ]
    rows = read(jsonl(record(), *(record(**other) for other in others)))["collectives"]
    rows += read(jsonl(record()), job="another")["collectives"]
    assert len({row["member"] for row in rows}) == 6
    assert only(record(kind="p2p", metadata={"hostname": "gpu-a01"}))["member"] == rows[0]["member"]


def test_wrapped_size_of_uint8():
    assert only(record(coll_msg_size_bytes=2**64 - 1000))["bytes"] == 1000


def test_zero_timestamps_of_unread_channels_are_ignored():
    row = only(record(**trace(TS_US - 900, [(0, 0), (TS_US - 700, TS_US - 50), (TS_US - 800, TS_US - 60)])))
    assert (row["queue_us"], row["span_us"], row["dump_delay_us"]) == (100, 750, 50)
    row = only(record(**trace(TS_US - 900, [(0, 0)])))
    assert (row["queue_us"], row["span_us"], row["dump_delay_us"]) == (None, None, None)


def test_later_generations_are_told_by_their_keys():
    newer = record(
        metadata={"inspector_output_format_version": "v9", "more": [1]},
        coll_algo="RING",
        coll_proto="LL128",
        coll_user_tag="12",
        unheard_of={"a": None},
    )
    unknown = {"header": newer["header"], "metadata": newer["metadata"], "proxy_trace": {"steps": []}}
    row = only(newer, unknown, {"proxy_trace": {"steps": []}})
    assert (row["algo"], row["proto"]) == ("RING", "LL128")


def test_digits_in_names_are_kept():
    rows = read(jsonl(record(coll_proto="LL128"), record(coll_proto="LL256")))["collectives"]
    assert [row["proto"] for row in rows] == ["LL128", "LL256"]


def test_optional_fields():
    bare = record()
    del bare["header"]["comm_name"], bare["coll_perf"]["coll_timing_source"]
    assert (only(bare)["comm_name"], only(bare)["timing"]) == (None, None)


@pytest.mark.parametrize("name", ['a"b\\', "{x}: 1,2", "größe", "dp\n'; DROP TABLE"])
def test_a_communicators_name_is_free_text(name):
    text = json.dumps(record(header={"comm_name": name}), separators=(",", ":"), ensure_ascii=False)
    assert read(text.encode() + b"\n")["collectives"][0]["comm_name"] == name


def test_reported_losses_become_events():
    (lost,) = details(read(jsonl(stats(0), stats(12))), "dropped")
    assert (lost["records"], lost["comm"], lost["rank"]) == (12, "0xabc123def45678", 2)


def test_lines_inherit_their_header_across_a_restart():
    headless = jsonl({"coll_perf": record()["coll_perf"]})
    rows = read(
        headless, jsonl(stats(header={"rank": 1})), headless, jsonl(stats(header={"rank": 3})), headless
    )
    assert [row["rank"] for row in rows["collectives"]] == [1, 3]
    assert [(row["offset"], "no header" in row["reason"]) for row in rows["rejects"]] == [(0, True)]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda records: "\n".join(json.dumps(each, indent=2) for each in records),
        lambda records: "\r\n".join(json.dumps(each, indent="\t").replace("\n", "\r\n") for each in records),
        lambda records: json.dumps(records, indent=4),
        lambda records: json.dumps(records),
        lambda records: jsonl(*json.loads(json.dumps(records), parse_int=float)).decode(),
        lambda records: jsonl(*json.loads(json.dumps(records), parse_int=str)).decode(),
        lambda records: "\n".join(json.dumps(each, sort_keys=True) for each in records),
        lambda records: "".join(json.dumps(each, separators=(",", ":")) for each in records),
    ],
)
def test_json_as_tools_rewrite_it(rewrite):
    records = [
        record(),
        record(kind="p2p", **trace(TS_US - 9, [(TS_US - 8, TS_US - 1)] * 2, "p2p")),
        stats(1),
    ]
    assert content(read(rewrite(records).encode())) == content(read(jsonl(*records)))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (record(header={"rank": 4}), "rank 4 is not among 4 ranks"),
        (record(header={"rank": -1}), "header.rank"),
        (record(header={"n_ranks": MAX_RANKS + 1}), "header.n_ranks"),
        (record(metadata={"pid": 2**31}), "metadata.pid"),
        (record(metadata={"dump_timestamp_us": 0}), "metadata.dump_timestamp_us"),
        (record(metadata={"dump_timestamp_us": 9 * 10**15}), "metadata.dump_timestamp_us"),
        (record(kind="p2p", p2p_peer=4), "peer 4 is not among 4 ranks"),
        (record(coll_sn=2**63), "coll_sn"),
        (record(coll_sn="seven"), "coll_sn"),
        (record(coll_exec_time_us=2**64 - 5), "coll_exec_time_us"),
        (record(coll_exec_time_us=1.5), "coll_exec_time_us"),
        (record(coll_msg_size_bytes=2**63), "coll_msg_size_bytes"),
        (record(coll_msg_size_bytes=2**64), "coll_msg_size_bytes"),
        (record(coll_msg_size_bytes=float(2**64 - 10**6)), "coll_msg_size_bytes"),
        (record(coll=None), "coll_perf.coll"),
        (record(deep=json.loads("[" * MAX_NESTING + "]" * MAX_NESTING)), "nests deeper"),
    ],
)
def test_a_bad_record_is_explained_and_the_rest_is_read(bad, cause):
    rows = read(jsonl(record(), bad, record(coll_sn=8)))
    assert [row["seq"] for row in rows["collectives"]] == [7, 8]
    (reject,) = rows["rejects"]
    assert cause in reject["reason"]
    assert reject["offset"] == len(jsonl(record()))


@pytest.mark.parametrize("shift", ["", "x"])
@pytest.mark.parametrize(
    ("right", "wrong"), [(b":230", b":030"), (b":4096", b":0096"), (b":%d" % TS_US, b":0999999999999999")]
)
def test_a_leading_zero_is_refused_beside_a_line_of_the_same_shape(right, wrong, shift):
    line = jsonl(record(coll="AllReduce" + shift))
    rows = read(line + line.replace(right, wrong) + line)
    assert (len(rows["collectives"]), len(rows["rejects"])) == (2, 1)


def test_a_record_torn_at_any_byte_is_rejected_and_its_neighbour_is_read():
    line = jsonl(record())
    for cut in range(len(b'{"header":{"id":"0x'), len(line) - 1):
        for glue in (b"", b"\n"):
            rows = read(line[:cut] + glue + jsonl(record(coll_sn=8)))
            assert ([row["seq"] for row in rows["collectives"]], len(rows["rejects"])) == ([8], 1), cut


def test_endless_nesting_is_refused():
    for text in (
        b'{"header":{"id":"0x1","a":' + b"[" * 500_000,
        b'{\n"header": {"id": "0x1",\n' + b'"a": {\n' * 50_000,
    ):
        assert "nests deeper" in read(text)["rejects"][0]["reason"]


@pytest.mark.parametrize("shift", range(8))
@pytest.mark.parametrize("odd", [b"no brace\n", b"{{{{{\n", b"x{\n", b"one\ntwo\n", b"{\n"])
def test_an_odd_line_that_an_agent_ships_is_rejected_and_costs_no_neighbour(odd, shift):
    """The fast path finds lines by their braces, eight bytes at a time."""
    first, second = (jsonl(record(header={"comm_name": "a" * shift}, coll_sn=seq)) for seq in (1, 2))
    text = odd + first + odd + second + odd
    chunk = Chunk(kind="inspector", job="j", path="p", file_id=1, runs=[(0, 0, 1)], size_bytes=len(text))
    rows = Decoder().decode([Frame(FrameHeader(agent="a", read_at_us=TS_US, chunks=[chunk]), text)])
    assert rows["collectives"]["seq"].to_pylist() == [1, 2]
    assert rows["rejects"]["text"].to_pylist() == odd.decode().splitlines() * 3
