from datetime import UTC, datetime

import pytest

from laterank.formats.debug_log.processes import MAX_COMMS_PER_PROCESS
from laterank.model.errors import NewerFormat
from laterank.stream.decode.decoder import Decoder
from tests.support.formats import DEBUG_LOG, as_lists, call, details, frames_of, info, init, read

CORE = "comm 0x5500 rank 2 nranks 4 cudaDev 1"
SHORT_ID = "0x9f3c5a7e12b4d6"


def calls(*lines, **fields):
    rows = read(b"".join(lines), **fields)
    assert not rows["rejects"]
    return rows["calls"]


def column(name, *lines, **fields):
    return [row[name] for row in calls(*lines, **fields)]


def test_row_of_a_call():
    text = b"hello\n" + init() + call("Send", root=3)
    (row,) = calls(text)
    assert {name: value for name, value in row.items() if value is not None and name != "read_at"} == {
        **{"job": "job", "host": "gpu-a01", "node": "gpu-a01", "labels": "{}", "pid": 4711, "path": "log"},
        **{"file_id": 1, "offset": text.rindex(b"gpu-a01"), "line": 4, "op": "Send", "opcount": 0x1F},
        **{"count": 1024, "datatype": 7, "bytes": 4096, "nranks": 4, "comm_ptr": 0x5500, "peer": 3},
        **{"sendbuff": 0x7F10A0000000, "recvbuff": 0x7F10B0000000, "ordinal": 0, "device": 0},
        **{"comm": SHORT_ID, "rank": 2, "gpu": "0000:1b:00.0"},
    }


def test_size_of_every_datatype():
    sizes = column("bytes", *(call("AllGather", count=3, datatype=number) for number in range(13)))
    assert sizes == [3, 3, 12, 12, 24, 24, 6, 12, 24, 6, 3, 3, None]


def test_only_a_point_to_point_root_is_a_peer():
    ops = ("Recv", "PutSignal", "Broadcast", "WaitSignal")
    assert column("peer", *(call(op, root=1) for op in ops)) == [1, 1, None, None]


def test_nil_pointers_and_call_traces():
    trace = b"gpu-a01:4711:4711 NCCL CALL ncclAllReduce(7f,7f,1,7,0,0,0x5500,0x66)\n"
    nil = call().replace(b"0x7f10a0000000", b"(nil)").replace(b"0x66", b"(nil)")
    assert column("sendbuff", nil, trace, nil, nil) == [0, 0, 0]


def test_rccl():
    rows = calls(
        *[call(end=" task 0 globalrank 3")] * 3,
        call(end=" task 0 globalrank 1").replace(b" count", b" acc (nil) count"),
        call("mscclFuncAllToAll", end=" devRedOp 0 isPtr 0 scaler 3f80"),
        call("mscclpp_ncclAllGather"),
    )
    assert [(row["op"], row["rank"]) for row in rows] == [
        *[("AllReduce", 3)] * 3,
        *[("AllReduce", 1), ("AlltoAll", None), ("AllGather", None)],
    ]


@pytest.mark.parametrize(
    ("message", "comm", "gpu"),
    [
        (f"{CORE} nvmlDev 1 - Init COMPLETE", None, None),
        (f"{CORE} busId 1b000 - Init COMPLETE", None, "0000:1b:00.0"),
        (f"{CORE} busId 100000 commId 0x9f3c5a7e12b4d6e8 - Init COMPLETE", SHORT_ID, "0001:00:00.0"),
        (
            f"{CORE} nvmlDev 1 busId c6001 commId 0x123456789abcdef - Init START",
            "0x123456789abcde",
            "0000:c6:00.1",
        ),
        (
            f"[Rank 2] ncclCommInitRankScalable {CORE} nvmlDev 1 busId 8000 commId 0x12 - Init START",
            "0x12",
            "0000:08:00.0",
        ),
        (
            f"{CORE} busId 8000 commId 0x12 localSize 8 used 64 bytes on core 3 - Init COMPLETE",
            "0x12",
            "0000:08:00.0",
        ),
        ("comm 0x5500 rank 2 nRanks 4 nNodes 1 localRanks 4 localRank 2 MNNVL 0", None, None),
    ],
)
def test_init_lines_of_every_version(message, comm, gpu):
    (row,) = calls(info(message), call())
    assert (row["rank"], row["comm"], row["gpu"]) == (2, comm, gpu)


def split(pointer, words, between=b"", **writer):
    core = (
        f"ncclCommSplit comm {pointer} rank 1 nranks 2 cudaDev 0 nvmlDev 0 busId 1b000 parent 0x5500 {words}"
    )
    start, complete = info(f"{core}- Init START", **writer), info(f"{core} - Init COMPLETE", **writer)
    return start + between + complete + call(comm=pointer, nranks=2, **writer)


@pytest.mark.parametrize(
    "words",
    [
        "color {color} key {key} commId 0x77{color}",
        "color {color} key {key}",
        "splitCount {n} color {color} key {key}",
    ],
)
def test_split_communicators_are_equal_on_their_ranks_and_differ_otherwise(words):
    def ids(pid, color):
        splits = (split(f"0x{pid}0{n}", words.format(n=n, color=color, key=pid), pid=pid) for n in (1, 2))
        return column("comm", init(pid=pid), *splits)

    assert ids(1, color=5) == ids(2, color=5)
    assert len({*ids(1, color=5), *ids(3, color=6), SHORT_ID, None}) == 6


def test_profiler_line_links_a_split_to_inspector_by_thread():
    profiler = "PROFILER/Plugin: init commName: tp group commHash: {} nranks: 2 rank: 1"
    between = info(profiler.format(5), tid=9) + info(profiler.format(0x123456789ABCDEF0))
    assert column("comm", init(), split("0x77", "childCount 1 color 0 key 0", between)) == [
        "0x123456789abcde"
    ]


def test_a_reused_pointer_starts_a_new_communicator():
    destroy = info(f"{CORE} busId 1b000 - Destroy COMPLETE")
    rows = calls(init(), call(), call(), init(rank=0, id="0x2"), call(), destroy, call())
    assert [(row["comm"], row["rank"], row["ordinal"]) for row in rows] == [
        *[(SHORT_ID, 2, 0), (SHORT_ID, 2, 1), ("0x2", 0, 0), (None, None, 0)]
    ]


def test_a_call_of_another_size_does_not_take_the_pointers_rank():
    assert column("rank", init(), call(), call(nranks=8), call()) == [2, None, 2]


def test_ordinals_count_by_process_communicator_and_op():
    lines = [call(), call("AllGather"), call(pid=1), call(comm="0x1"), call(count=5, tid=3)]
    assert column("ordinal", *lines, *lines) == [0, 0, 0, 0, 1, 2, 1, 1, 1, 3]


def test_without_init_lines_the_user_is_told_once_what_to_set():
    rows = read(call() * 3 + call(comm="0x1"))
    assert [row["rank"] for row in rows["calls"]] == [None] * 4
    assert details(rows, "setting") == [{"NCCL_DEBUG_SUBSYS": "INIT,COLL"}]
    assert not details(read(init() + call()), "setting")


@pytest.mark.parametrize(
    ("stamp", "utc"),
    [
        ("[2026-03-02 10:15:01] ", "01:15:01"),
        ("[2026-03-02 10:15:01.123]", "01:15:01.123"),
        ("[2026-03-02_10:15:01.123456789]_", "01:15:01.123456"),
        ("2026/03/02 10:15:01,5", "01:15:01.5"),
        ("[2026-03-02 10:15:01 JST] ", "01:15:01"),
        ("2026-03-02T10:15:01.25-0130 ", "11:45:01.25"),
        ("2026-03-02T10:15:01Z", "10:15:01"),
        ("1772446501.720936 ", "10:15:01.720936"),
        ("[1772446501]", "10:15:01"),
        ("1772446501.7209369+09:00_", "10:15:01.720936"),
        ("0946684799.5 ", None),
        ("4102444800.5 ", None),
        ("2026-03-02T10:15:01.5Z stdout F [default0]:", "10:15:01.5"),
        ("2026-03-02T10:15:09.5Z stdout F [2026-03-02 10:15:01] ", "01:15:01"),
        ("[10:15:01] ", None),
        ("[2026-13-02 10:15:01] ", None),
        ("[0000-03-02 10:15:01] ", None),
    ],
)
def test_timestamps(stamp, utc):
    expected = utc and round(
        datetime.fromisoformat(f"2026-03-02 {utc}").replace(tzinfo=UTC).timestamp() * 1e6
    )
    rows = calls(*[stamp.encode() + call()] * 4, time_zone="Asia/Tokyo")
    assert [(row["host"], row["ts"]) for row in rows] == [("gpu-a01", expected)] * 4


def test_dates_and_seconds_since_1970_may_stand_in_one_file():
    rows = calls(*[stamp + call() for stamp in (b"1772446501.5 ", b"[2026-03-02 10:15:02.5] ", b"")] * 3)
    assert [row["ts"] for row in rows] == [1_772_446_501_500_000, 1_772_446_502_500_000, None] * 3


@pytest.mark.parametrize("host", ["1234567890ab", "Zeus", "UTC1", "c001", "10-0-0-7"])
def test_a_host_is_not_taken_for_part_of_a_timestamp(host):
    lines = [lead + call(host=host) for lead in (b"", b"1772446501.7 ", f"{host}: ".encode())]
    assert column("host", *lines * 3) == [host] * 9


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (call(nranks=0), "nranks"),
        (call(nranks=2**31), "nranks"),
        (call(count=2**64 - 1), "elements"),
        (call("Send", root=4), "peer 4"),
        (call(end=" task 0 globalrank 4"), "rank 4"),
        (call(pid=2**31), "cut short"),
        (info("comm 0x1 rank 4 nranks 4 cudaDev 0 busId 1b000 - Init COMPLETE"), "rank 4 of 4"),
        (info("Ring 00 : 1 -> 2 -> 999999999"), "rank 999999999"),
    ],
)
def test_absurd_values_are_rejected_and_the_rest_is_read(bad, cause):
    rows = read(call() * 2 + bad + call())
    assert len(rows["calls"]) == 3
    assert [(row["offset"], cause in row["reason"]) for row in rows["rejects"]] == [(2 * len(call()), True)]


def test_a_call_torn_at_any_byte_is_never_guessed():
    line, whole = call(count=1234, nranks=16), call(nranks=16).index(b" stream")
    for cut in range(line.index(b"AllReduce"), len(line)):
        rows = read(call(pid=1) * 2 + line[:cut] + call(pid=1))
        torn = [(row["count"], row["nranks"]) for row in rows["calls"] if row["pid"] == 4711]
        assert (torn, len(rows["rejects"])) == (([(1234, 16)], 0) if cut >= whole else ([], 1)), cut
        assert [row["host"] for row in rows["calls"] if row["pid"] == 1] == ["gpu-a01"] * 3


def test_a_binding_outlives_a_rotated_file_but_not_its_job():
    decoder = Decoder()
    decoder.decode(frames_of(init()))
    assert as_lists(decoder.decode(frames_of(call(), file_id=2)))["calls"][0]["rank"] == 2
    assert as_lists(decoder.decode(frames_of(call(), job="other")))["calls"][0]["rank"] is None
    decoder.forget("job")
    assert as_lists(decoder.decode(frames_of(call(), file_id=3)))["calls"][0]["rank"] is None


def test_gpu_of():
    decoder = Decoder()
    decoder.decode(frames_of(init() + init("0x2", rank=3, bus="2c000") + init(pid=1)))
    assert decoder.gpu_of("job", "gpu-a01", 4711, SHORT_ID, 3) == "0000:2c:00.0"
    assert decoder.gpu_of("job", "gpu-a01", 4711, "0x7", 0) is None
    assert decoder.gpu_of("job", "gpu-a01", 1, "0x7", 0) == "0000:1b:00.0"
    assert decoder.gpu_of("job", "gpu-a01", 2, SHORT_ID, 2) is None


def test_resent_lines_change_nothing_however_they_are_cut():
    first, second = DEBUG_LOG + call() * 3, call() * 2
    expected = read(first + second)
    for cut in range(0, len(first + second), 97):
        frames = frames_of(first) + frames_of((first + second)[:cut], (first + second)[cut:])
        rows = as_lists(Decoder().decode(frames))
        assert (rows["calls"], rows["topology"]) == (expected["calls"], expected["topology"])


def test_state_is_bounded_for_a_process_that_makes_communicators_forever():
    def make(numbers):
        return b"".join(init(f"0x1{n:05x}", id=f"0x1{n:05x}") + call(comm=f"0x2{n:05x}") for n in numbers)

    decoder, sizes = Decoder(), []
    limit = MAX_COMMS_PER_PROCESS
    for frame in frames_of(make(range(limit)), make(range(limit, limit + 500)))[:2]:
        decoder.decode([frame])
        sizes.append(len(decoder.snapshot()))
    assert sizes[1] == sizes[0]


def test_state_of_a_later_release_is_refused():
    with pytest.raises(NewerFormat):
        Decoder().restore(b"\x02" + Decoder().snapshot()[1:])
