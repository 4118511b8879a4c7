"""Inspector's records as rows of `collectives`."""

import msgspec
import numpy as np
import pyarrow as pa

from laterank.formats.columnar import buffers
from laterank.formats.columnar.arrow_rows import RareRows, names, table
from laterank.formats.columnar.buffers import Array
from laterank.formats.columnar.joined_text import Text
from laterank.formats.inspector.day_limit import TOO_MANY_DAYS, DayLimit
from laterank.formats.inspector.fast_records import Member, Operations, OpKind, ShapeReader
from laterank.formats.inspector.record_parser import Stats, read_record
from laterank.formats.limits import ABSENT, BadLine
from laterank.formats.protocol import FormatDecoder
from laterank.model.tables import SCHEMAS, Rows

# The last four are for the later stages, and are not stored.
COLLECTIVES = pa.schema(
    [
        *SCHEMAS["collectives"],
        # Verbose records only: from the first channel's start to the last one's stop.
        pa.field("span_us", pa.int64()),
        pa.field("member", pa.uint64(), nullable=False),
        pa.field("file_id", pa.uint64(), nullable=False),
        pa.field("sample", pa.float32(), nullable=False),
    ]
)
_COLUMNS = (
    "position",
    "member",
    "kind",
    "seq",
    "bytes",
    "exec_us",
    "peer",
    "ts",
    "queue_us",
    "span_us",
    "dump_delay_us",
)


class RecordDecoder(FormatDecoder):
    """A resent record gives its row again."""

    is_repeatable = True

    def __init__(self) -> None:
        self._reader = ShapeReader()
        self._day_limit = DayLimit()

    def decode(self, text: Text, rare: RareRows) -> Rows:
        read = [self._reader.read(block) for block in text.blocks()]
        irregular = _parse_one_by_one(text, np.concatenate([left for _, left in read]), rare)
        parts = [*(regular for regular, _ in read if regular), irregular]
        merged = _joined(parts)
        if len(merged.columns["position"]):
            self._reject_extra_days(text, merged, rare)
        return {"collectives": _collectives(text, merged)} if len(merged.columns["position"]) else {}

    def _reject_extra_days(self, text: Text, found: Operations, rare: RareRows) -> None:
        refused = self._day_limit.refused(text, found.columns["position"], found.columns["ts"])
        if refused.any():
            for _, chunk, offset, line in text.lines_at(found.columns["position"][refused]):
                rare.reject(text.origin(chunk, offset, None), TOO_MANY_DAYS, line)
            found.columns = {name: column[~refused] for name, column in found.columns.items()}

    def forget(self, job: str) -> None:
        self._day_limit.days.pop(job, None)

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(self._day_limit) if self._day_limit.days else b""

    def restore(self, snapshot: bytes) -> None:
        self._day_limit = msgspec.msgpack.decode(snapshot, type=DayLimit)


def _joined(parts: list[Operations]) -> Operations:
    members: list[Member] = []
    kinds: list[OpKind] = []
    for part in parts:
        part.columns["member"] += len(members)
        part.columns["kind"] += len(kinds)
        members += part.members
        kinds += part.kinds
    return Operations(members, kinds, buffers.join_in_order([part.columns for part in parts]))


def _parse_one_by_one(text: Text, positions: Array, rare: RareRows) -> Operations:
    members: dict[Member, int] = {}
    kinds: dict[OpKind, int] = {}
    rows = []
    for position, chunk, offset, line in text.lines_at(positions):
        try:
            record = read_record(line)
        except BadLine as error:
            rare.reject(text.origin(chunk, offset, None), str(error), line)
            continue
        if isinstance(record, Stats):
            _report_losses(record, text, chunk, offset, rare)
        elif record:
            found = record.operation
            ts = record.metadata.dump_timestamp_us
            member = members.setdefault(Member.of(record), len(members))
            kind = kinds.setdefault(OpKind(found.op, found.timing, found.algo, found.proto), len(kinds))
            peer = ABSENT if found.peer is None else found.peer
            delays_us = found.delays_us(ts)
            rows.append((position, member, kind, found.seq, found.size, found.exec_us, peer, ts, *delays_us))
    columns = np.array(rows, np.int64).reshape(-1, len(_COLUMNS)).T
    return Operations(list(members), list(kinds), dict(zip(_COLUMNS, columns, strict=True)))


def _report_losses(notice: Stats, text: Text, chunk: int, offset: int, rare: RareRows) -> None:
    stats, metadata = notice.dump_stats, notice.metadata
    if lost := stats.coll_dropped_since_last_dump + stats.p2p_dropped_since_last_dump:
        rare.event(
            text.origin(chunk, offset, metadata.host)
            | {"pid": metadata.pid, "ts": metadata.dump_timestamp_us},
            "dropped",
            f"Inspector dropped {lost} records since its last dump. Shorten "
            "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS or raise NCCL_INSPECTOR_DUMP_COLL_RING_SIZE.",
            {"comm": notice.header.id, "rank": notice.header.rank, "records": lost} | stats.model_dump(),
        )


def _collectives(text: Text, found: Operations) -> pa.Table:
    member_of, kind_of = found.columns["member"], found.columns["kind"]
    chunk_of = text.chunks_at(found.columns["position"])
    hosts, pids, comms, ranks, nranks, nnodes, comm_names, digests = zip(*found.members, strict=True)
    numbers = {"pid": pids, "rank": ranks, "nranks": nranks, "nnodes": nnodes}
    return table(
        COLLECTIVES,
        found.columns
        | text.place_columns(chunk_of, hosts, member_of)
        | {name: np.array(values, np.int32)[member_of] for name, values in numbers.items()}
        | {name: names(values, kind_of) for name, *values in zip(OpKind._fields, *found.kinds, strict=True)}
        | {
            "comm": names(comms, member_of),
            "comm_name": names(comm_names, member_of),
            "member": np.array(digests, np.uint64)[member_of] ^ text.job_hashes(chunk_of),
            "file_id": text.spread("file_id", np.uint64, chunk_of),
            "sample": text.spread("sample", np.float32, chunk_of),
        },
    )
