"""Debug logs as rows of `calls`, `events` and `topology`.

The meaning of a call depends on its process's earlier INIT lines. So each process's calls are split into
segments at its other messages, and segments and messages are applied in the order of the log.
"""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from laterank.formats.columnar import buffers
from laterank.formats.columnar.arrow_rows import RareRows, names, table
from laterank.formats.columnar.buffers import Array
from laterank.formats.columnar.joined_text import Text
from laterank.formats.debug_log import line_parser, message_parser
from laterank.formats.debug_log.fast_calls import CallReader, Calls
from laterank.formats.debug_log.line_parser import WRITER, Site
from laterank.formats.debug_log.processes import Communicator, Process, remember
from laterank.formats.limits import ABSENT, BadLine
from laterank.formats.protocol import FormatDecoder
from laterank.model.errors import NewerFormat
from laterank.model.tables import SCHEMAS, Rows

# Processes by job, and then by HOST:PID.
_Jobs = dict[str, dict[str, Process]]
_STATE_FORMAT = 1
_MAX_PROCESSES_PER_JOB = 2**18
_SIGNED = ("position", "site", "ts", "count")
_UNSIGNED = ("opcount", "sendbuff", "recvbuff")
_UNBOUND = (
    "Some calls have no INIT line that names their communicator, so their rank is unknown. "
    "Set NCCL_DEBUG_SUBSYS=INIT,COLL, and NCCL_DEBUG_FILE with %h and %p."
)


class _Message(msgspec.Struct, frozen=True):
    position: int
    chunk: int
    writer: tuple[str, int]
    tid: int
    is_warning: bool
    text: bytes
    origin: dict[str, Any]


class LogDecoder(FormatDecoder):
    """A resent line gives no row and changes no state: its ordinal is lost, and its row was already sent."""

    def __init__(self) -> None:
        self._reader = CallReader()
        self._jobs: _Jobs = {}

    def decode(self, text: Text, rare: RareRows) -> Rows:
        parts, positions, taken = zip(*(self._reader.read(each, text) for each in text.blocks()), strict=True)
        starts, left = np.concatenate(positions), ~np.concatenate(taken)
        irregular, messages = _parse_one_by_one(text, starts[left], rare)
        calls = _merge([*filter(None, parts), irregular])
        columns = calls.columns
        chunks, offsets = text.chunks_at(starts), text.offsets_at(starts)
        left[np.searchsorted(starts, irregular.columns["position"])] = False
        columns |= {
            "chunk": chunks[~left],
            "offset": offsets[~left],
            "line": text.line_numbers(starts)[~left],
        }
        comms = _Binder(text, _stretches(text, chunks, offsets), calls, self._jobs, rare).bind(messages)
        if not (fresh := columns["ordinal"] >= 0).all():
            calls.columns = {name: column[fresh] for name, column in columns.items()}
        return {"calls": _calls_table(text, calls, comms)} if fresh.any() else {}

    def gpu_of(self, job: str, host: str, pid: int, comm: str, rank: int) -> str | None:
        process = self._jobs.get(job, {}).get(f"{host}:{pid}")
        return process.gpu_of(comm, rank) if process else None

    def forget(self, job: str) -> None:
        self._jobs.pop(job, None)

    def snapshot(self) -> bytes:
        return bytes([_STATE_FORMAT]) + msgspec.msgpack.encode(self._jobs)

    def restore(self, snapshot: bytes) -> None:
        if snapshot[0] != _STATE_FORMAT:
            raise NewerFormat(f"the decoder's saved state has format {snapshot[0]}: upgrade laterank")
        self._jobs = msgspec.msgpack.decode(snapshot[1:], type=_Jobs)


def _parse_one_by_one(text: Text, positions: Array, rare: RareRows) -> tuple[Calls, list[_Message]]:
    sites: dict[Site, int] = {}
    signed, unsigned, messages = [], [], []
    for position, chunk, offset, line in text.lines_at(positions):
        stamp, start = line_parser.find_stamp(line)
        ts = line_parser.stamp_us(stamp, text.chunks[chunk].time_zone)
        writer = WRITER.match(line, start)
        try:
            if writer and (call := line_parser.read_call(line, writer)):
                signed.append((position, sites.setdefault(call.site, len(sites)), ts, call.elements))
                unsigned.append((call.opcount, call.sendbuff, call.recvbuff))
                continue
            when = {"ts": None if ts == ABSENT else ts}
            if not writer:
                # What looks like a launcher's prefix here is PyTorch's, with the rank in the job.
                bare = line[stamp.end() if stamp else 0 :]
                origin = text.origin(chunk, offset, None) | when
                message_parser.read_bare(bare, origin, text.chunks[chunk].time_zone, rare)
                continue
            host, pid = line_parser.writer_of(writer)
            origin = text.origin(chunk, offset, host) | when | {"pid": pid}
            is_warning, body = writer["level"] == b"WARN", line[writer.end() :]
            messages.append(
                _Message(position, chunk, (host, pid), int(writer["tid"]), is_warning, body, origin)
            )
        except BadLine as error:
            rare.reject(text.origin(chunk, offset, writer and writer["host"].decode()), str(error), line)
    columns = dict(zip(_SIGNED, np.array(signed, np.int64).reshape(-1, len(_SIGNED)).T, strict=True))
    columns |= zip(_UNSIGNED, np.array(unsigned, np.uint64).reshape(-1, len(_UNSIGNED)).T, strict=True)
    return Calls(list(sites), columns), messages


def _merge(parts: list[Calls]) -> Calls:
    sites = buffers.recode([(part.sites, part.columns) for part in parts], "site")
    return Calls(sites, buffers.join_in_order([part.columns for part in parts]))


def _stretches(text: Text, chunks: Array, offsets: Array) -> list[int]:
    """A rising number for each chunk, which it shares with the one before if it goes on in the same file."""
    firsts = np.searchsorted(chunks, np.arange(len(text.chunks)))
    goes_on = np.minimum.reduceat(offsets, firsts)[1:] > np.maximum.reduceat(offsets, firsts)[:-1]
    same_file = [(one.job, one.file_id) == (other.job, other.file_id) for one, other in pairwise(text.chunks)]
    return [0, *np.cumsum(~(goes_on & np.array(same_file, bool))).tolist()]


class _Binder:
    """Gives the calls their communicators and ordinals."""

    def __init__(self, text: Text, stretches: list[int], calls: Calls, jobs: _Jobs, rare: RareRows) -> None:
        self._text, self._calls, self._jobs, self._rare = text, calls, jobs, rare
        self._stretches = stretches

    def bind(self, messages: list[_Message]) -> list[Communicator]:
        """Adds the columns `comm`, an index into the result, and `ordinal`, negative for a resent call."""
        columns, sites = self._calls.columns, self._calls.sites
        writers: dict[tuple[str, int], int] = {}
        counters: dict[tuple[str, int, str, int, int], int] = {}
        writer_of = np.array([writers.setdefault(site[:2], len(writers)) for site in sites], np.intp)
        counter_of = np.array([counters.setdefault(site[:5], len(counters)) for site in sites], np.intp)

        # A segment also ends with its stretch, so that a resent chunk is known whatever it is batched with.
        segment = np.array(self._stretches)[columns["chunk"]] + _messages_before(
            messages, writers, writer_of[columns["site"]], columns["position"]
        )
        group_of, groups = buffers.distinct_numbers(segment * len(counters) + counter_of[columns["site"]])
        order = np.argsort(group_of.astype(np.uint16) if len(groups) < 2**16 else group_of, kind="stable")
        bounds = np.concatenate(([0], np.cumsum(np.bincount(group_of, minlength=len(groups)))))
        firsts = order[bounds[:-1]]
        offsets = columns["offset"][order]

        comms, bases, resent = [], [], []
        waiting = messages[::-1]
        # The groups of a segment interleave, so all are measured against the offset at its start.
        applied: dict[tuple[int, str, int], int] = {}
        facts = [columns[name][firsts].tolist() for name in ("position", "chunk", "site", "offset")]
        facts += [offsets[bounds[1:] - 1].tolist(), bounds[:-1].tolist(), bounds[1:].tolist()]
        for position, chunk, site_index, first, last, low, high in zip(*facts, strict=True):
            while waiting and waiting[-1].position < position:
                self._apply(waiting.pop(), applied)
            site, source = sites[site_index], self._text.chunks[chunk]
            process = self._process(source.job, site.host, site.pid)
            latest = process.offsets.get(source.file_id, -1)
            old = applied.setdefault((self._stretches[chunk], site.host, site.pid), latest)
            skipped = int(np.searchsorted(offsets[low:high], old, "right")) if first <= old else 0
            resent.append(skipped)
            if skipped == high - low:
                comms.append(Communicator(0))
                bases.append(0)
                continue
            comm = process.caller(site.comm_ptr, site.nranks)
            comms.append(Communicator(comm.nranks, comm.rank, comm.id, comm.gpu, comm.device))
            bases.append(comm.calls.get(site.op, 0))
            comm.calls[site.op] = bases[-1] + high - low - skipped
            if last > latest:
                process.advance(source.file_id, last)
            if comm.rank is None and process.first_time("unbound") and site.rank == ABSENT:
                chunk, offset = (int(columns[name][order[low + skipped]]) for name in ("chunk", "offset"))
                origin = self._text.origin(chunk, offset, site.host) | {"pid": site.pid}
                self._rare.event(origin, "setting", _UNBOUND, {"NCCL_DEBUG_SUBSYS": "INIT,COLL"})
        while waiting:
            self._apply(waiting.pop(), applied)

        within = np.empty(len(order), np.int64)
        within[order] = np.arange(len(order))
        within -= (bounds[:-1] + np.array(resent, np.int64))[group_of]
        columns["ordinal"] = np.where(within < 0, -1, within + np.array(bases, np.int64)[group_of])
        columns["comm"] = group_of
        return comms

    def _process(self, job: str, host: str, pid: int) -> Process:
        known, key = self._jobs.setdefault(job, {}), f"{host}:{pid}"
        return known.get(key) or remember(known, key, Process(), _MAX_PROCESSES_PER_JOB)

    def _apply(self, message: _Message, applied: dict[tuple[int, str, int], int]) -> None:
        origin = message.origin
        process = self._process(origin["job"], *message.writer)
        latest = process.offsets.get(origin["file_id"], -1)
        if origin["offset"] <= applied.setdefault((self._stretches[message.chunk], *message.writer), latest):
            return
        process.advance(origin["file_id"], max(latest, origin["offset"]))
        parsed = message_parser.Message(process, message.tid, message.text, origin, self._rare)
        try:
            (message_parser.read_warning if message.is_warning else message_parser.read_info)(parsed)
        except BadLine as error:
            self._rare.reject(origin, str(error), message.text)


def _messages_before(
    messages: list[_Message], writers: dict[tuple[str, int], int], writer_of: Array, positions: Array
) -> Array:
    """For each call, a number that rises with every message of its writer."""
    if not messages:
        return np.zeros(len(positions), np.intp)
    keys = sorted(
        writers[message.writer] << 40 | message.position for message in messages if message.writer in writers
    )
    return np.asarray(np.searchsorted(np.array(keys, np.int64), writer_of << 40 | positions))


def _calls_table(text: Text, calls: Calls, comms: list[Communicator]) -> pa.Table:
    columns = calls.columns
    site_of, comm_of, chunk_of = columns["site"], columns["comm"], columns["chunk"]
    sites = dict(zip(Site._fields, zip(*calls.sites, strict=True), strict=True))
    numbers = {
        name: np.array(sites[name], np.uint64 if name == "comm_ptr" else np.int64)[site_of]
        for name in ("pid", "comm_ptr", "nranks", "datatype", "type_bytes", "peer", "rank")
    }
    ranks = np.array([ABSENT if comm.rank is None else comm.rank for comm in comms])[comm_of]
    return table(
        SCHEMAS["calls"],
        columns
        | numbers
        | text.place_columns(chunk_of, sites["host"], site_of)
        | {
            "path": text.name_column("path", chunk_of),
            "file_id": text.spread("file_id", np.uint64, chunk_of),
            "read_at": text.read_at_us(chunk_of),
            "op": names(sites["op"], site_of),
            "comm": names([comm.id for comm in comms], comm_of),
            "gpu": names([comm.gpu for comm in comms], comm_of),
            "device": np.array([ABSENT if comm.device is None else comm.device for comm in comms])[comm_of],
            "rank": np.where(ranks == ABSENT, numbers["rank"], ranks),
            "bytes": np.where(
                numbers["type_bytes"] == ABSENT, ABSENT, columns["count"] * numbers["type_bytes"]
            ),
        },
    )
