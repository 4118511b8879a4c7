"""Decodes regular Inspector records a block at a time, with no Python for each line.

A line has a head (header and metadata) and a body (the operation). With its timestamp blanked, the head
is the same for all records of one member of a communicator. With its digits blanked, the body has one of
few shapes, and a shape says where each number stands. Each distinct head and shape is validated once by
record_parser, so a line that has both differs from a valid one only in digits. Other lines go to that parser.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from laterank.formats import limits
from laterank.formats.columnar import buffers
from laterank.formats.columnar.block import Block
from laterank.formats.columnar.buffers import Array
from laterank.formats.columnar.cache import Cache
from laterank.formats.inspector.record_parser import Record, read_record
from laterank.formats.limits import ABSENT, MAX_BYTES, MAX_EXEC_US, BadLine

_TS_DIGITS = 16
# A time with fewer digits would have a leading zero.
_LEAST_TS_US = max(limits.FIRST_TS_US, 10 ** (_TS_DIGITS - 1))
# The widest shape sets the cost of every line beside it. NCCL has at most 64 channels.
_MAX_KERNELS = _MAX_PINNED = 128
# A verbose record has up to eight numbers for each kernel.
_MAX_NUMBERS = 8 * _MAX_KERNELS
_PAIRS = rb'"\w++":(?:"[^"\\]*+"|[\d.]++)(?:,"\w++":(?:"[^"\\]*+"|[\d.]++))*+'
_HEAD = re.compile(rb'\{"header":\{%s\},"metadata":\{%s\},"(coll|p2p)_perf":' % (_PAIRS, _PAIRS))
_TRACE = rb',"event_trace_%s":\{%s,"kernel_events":\[(?:\{%s\},?)*+\]\}'
_BODY = re.compile(
    rb"\{%s(?:%s%s)?(?:,%s)?\}\}\n"
    % (_PAIRS, _TRACE % (b"sn", _PAIRS, _PAIRS), _TRACE % (b"ts", _PAIRS, _PAIRS), _PAIRS)
)
_FREE_NUMBER = re.compile(rb'(?<=\w)":[\d.]++|_user_tag":"\d++"')
_LONG_NUMBER = re.compile(rb'(?<=":)\d\d')
_FIELD = re.compile(rb'"(?:coll|p2p)_(sn|msg_size_bytes|exec_time_us|peer|start_ts)":(\d++)')
_FIELDS = (b"sn", b"msg_size_bytes", b"exec_time_us", b"peer", b"start_ts")
_KERNEL = re.compile(rb'\{"channel_id":\d++,"kernel_start_ts":(\d{1,16}),"kernel_stop_ts":(\d{1,16}),')
_ANY_BODY = b'{"coll":"a","coll_sn":0,"coll_msg_size_bytes":0,"coll_exec_time_us":0}}'
_TS_KEY = b'"dump_timestamp_us":'
_BLANK_TS = b"1" * _TS_DIGITS


class Member(NamedTuple):
    host: str
    pid: int
    comm: str
    rank: int
    nranks: int
    nnodes: int
    comm_name: str | None
    # A hash of host, pid, comm and rank.
    digest: int

    @classmethod
    def of(cls, record: Record) -> "Member":
        header, metadata = record.header, record.metadata
        identity = metadata.host, metadata.pid, header.id, header.rank
        digest = xxhash.xxh3_64_intdigest("\0".join(map(str, identity)).encode())
        # The plugin writes this word for a communicator that has no name.
        name = None if header.comm_name == "unknown" else header.comm_name or None
        return cls(*identity, header.n_ranks, header.nnodes, name, digest)


class OpKind(NamedTuple):
    """The text fields of an operation."""

    op: str
    timing: str | None
    algo: str | None
    proto: str | None


class _Shape(NamedTuple):
    kind: OpKind
    # For each of _FIELDS, where it ends in the body and its count of digits.
    fields: tuple[int, ...]
    # The same for the start and stop of each kernel.
    kernels: tuple[int, ...]
    # Position and byte of the digits that are part of names, as in p2p and LL128.
    pinned: tuple[int, ...]
    # Where the numbers of several digits begin. JSON forbids a zero there, which a shape does not show.
    leading: tuple[int, ...]


@dataclass
class Operations:
    """Decoded records. The columns `member` and `kind` are indexes into the two lists."""

    members: list[Member]
    kinds: list[OpKind]
    # Also position, seq, bytes, exec_us and ts, and if any record has them, peer and the three delays.
    columns: dict[str, Array]


_NO_MEMBER = Member("", 0, "", 0, 0, 0, None, 0)
_NO_SHAPE = _Shape(OpKind("", None, None, None), (0,) * 2 * len(_FIELDS), (), (), ())


class ShapeReader:
    def __init__(self) -> None:
        self._ts_places: Cache[int] = Cache()
        self._members: Cache[Member] = Cache()
        self._shapes: Cache[_Shape] = Cache()

    def read(self, block: Block) -> tuple[Operations | None, Array]:
        """The regular records, and the positions of all other lines."""
        text = block.text
        braces = block.find_spaced(b"{")
        # A line that opens with no brace counts as part of the one before, whose shape is then invalid.
        firsts = np.append(np.flatnonzero(text.take(braces - 1) == ord("\n")), len(braces))
        # The braces of a record open the line, the header, the metadata and the body.
        lines = np.flatnonzero(firsts[1:] - firsts[:-1] >= 4)
        braces, first = np.append(braces, block.end), firsts[lines]
        starts, ends = braces[first], braces[firsts[lines + 1]]
        if not len(lines):
            return None, block.lines_outside(starts, ends)
        metadata, bodies = braces[first + 2], braces[first + 3]

        good = np.ones(len(lines), bool)
        ts = self._take_timestamps(text, metadata, bodies, good)
        member_of, heads = buffers.distinct(text, starts, bodies)
        members = [
            member or _NO_MEMBER
            for member in self._members.look_up(heads, lambda i: _validate_head(heads[i]))
        ]
        nranks = np.array([member.nranks for member in members])[member_of]

        shape_of, keys = buffers.distinct_shapes(text, bodies, ends)
        samples = buffers.first_of_each(shape_of, len(keys))
        validated = self._shapes.look_up(
            keys, lambda i: _validate_body(text[bodies[samples[i]] : ends[samples[i]]].tobytes())
        )
        shapes = [found or _NO_SHAPE for found in validated]
        good &= (nranks > 0) & np.array([found is not None for found in validated])[shape_of]
        _check_digits(text, bodies, shapes, shape_of, good)

        columns = _numbers(text, bodies, shapes, shape_of, ts, good)
        if "peer" in columns:
            good &= columns["peer"] < nranks
        columns |= {"position": starts + block.base, "member": member_of, "kind": shape_of, "ts": ts}
        if not good.all():
            columns = {name: column[good] for name, column in columns.items()}
            starts, ends = starts[good], ends[good]
        left = block.lines_outside(starts, ends)
        return Operations(members, [found.kind for found in shapes], columns), left

    def _take_timestamps(self, text: Array, starts: Array, ends: Array, good: Array) -> Array:
        """Reads the dump times, and blanks them in the text."""
        ts_ends = self._ts_ends(text, starts, ends)
        good &= ts_ends > starts
        ts = buffers.decimals(text, ts_ends, _TS_DIGITS).view(np.int64)
        good &= (ts >= _LEAST_TS_US) & (ts < limits.END_TS_US)
        buffers.windows(text, f"S{_TS_DIGITS}")[ts_ends[good] - _TS_DIGITS] = _BLANK_TS
        return ts

    def _ts_ends(self, text: Array, starts: Array, ends: Array) -> Array:
        """Where each line's dump time ends, or else where its metadata starts."""
        first = buffers.to_shape(text[starts[0] : ends[0]].tobytes())
        # Mostly all lines have the key and the time at the same place, between the same two characters.
        if (end := _ts_end(first)) and (ends - starts).min() > end:
            start = end - _TS_DIGITS - len(_TS_KEY) - 1
            pairs = buffers.windows(text, f"V{end + 1 - start}")[starts + start]
            if buffers.to_shape(pairs.tobytes()) == first[start : end + 1] * len(starts):
                return starts + end
        place_of, keys = buffers.distinct_shapes(text, starts, ends)
        found = self._ts_places.look_up(keys, lambda i: _ts_end(keys[i]))
        return np.asarray(starts + np.array([end or 0 for end in found])[place_of])


def _ts_end(metadata: bytes) -> int | None:
    found = re.search(rb"[{,]%s0{%d}[,}]" % (_TS_KEY, _TS_DIGITS), metadata)
    return found.end() - 1 if found and metadata.count(_TS_KEY) == 1 else None


def _parse_strictly(line: bytes) -> Record | None:
    try:
        record = read_record(line, strict=True)
    except BadLine:
        return None
    return record if isinstance(record, Record) else None


def _validate_head(head: bytes) -> Member | None:
    is_regular = head.count(_TS_KEY) == 1 and _HEAD.fullmatch(head)
    record = _parse_strictly(head + _ANY_BODY) if is_regular else None
    return Member.of(record) if record else None


_ANY_HEAD = (
    b'{"header":{"id":"a","rank":0,"n_ranks":%d,"nnodes":1},'
    b'"metadata":{"dump_timestamp_us":%s,"hostname":"a","pid":1},"coll_perf":' % (limits.MAX_RANKS, _BLANK_TS)
)


def _validate_body(body: bytes) -> _Shape | None:
    """None if the body is invalid, or valid but too unusual for the fast path."""
    record = _parse_strictly(_ANY_HEAD + body) if _BODY.fullmatch(body) else None
    if record is None:
        return None
    operation = record.operation
    found = list(_FIELD.finditer(body))
    spans = {field[1]: field.span(2) for field in found}
    kernels = list(_KERNEL.finditer(body))
    trace = operation.event_trace_ts
    # A name that stands twice, or out of its place, would be read differently by record_parser.
    plain, _, traced = body.partition(b'"event_trace_ts"')
    plain = plain.partition(b'"event_trace_sn"')[0]
    if (
        len(spans) != len(found)
        or b'"coll_peer"' in body
        or any((end > len(plain)) != (name == b"start_ts") for name, (_, end) in spans.items())
        or (b"start_ts" in spans) != bool(trace and trace.start_ts)
        or {len(trace.kernel_events) if trace else 0} != {len(kernels), len(_KERNEL.findall(traced))}
        or {body.count(b'"kernel_start_ts"'), body.count(b'"kernel_stop_ts"')} != {len(kernels)}
        or any(end - start > 18 for name, (start, end) in spans.items() if name != b"msg_size_bytes")
    ):
        return None
    fields = [spans.get(name, (0, 0)) for name in _FIELDS]
    times = [kernel.span(group) for kernel in kernels for group in (1, 2)]
    fixed = _FREE_NUMBER.sub(lambda number: b" " * len(number[0]), body)
    pinned = list(re.finditer(rb"\d", fixed))
    leading = tuple(number.start() for number in _LONG_NUMBER.finditer(body))
    if len(kernels) > _MAX_KERNELS or len(pinned) > _MAX_PINNED or len(leading) > _MAX_NUMBERS:
        return None
    return _Shape(
        OpKind(operation.op, operation.timing, operation.algo, operation.proto),
        tuple(value for start, end in fields for value in (end, end - start)),
        tuple(value for start, end in times for value in (end, end - start)),
        tuple(value for digit in pinned for value in (digit.start(), digit[0][0])),
        leading,
    )


def _padded(rows: list[tuple[int, ...]], filler: tuple[int, ...]) -> Array:
    """Rows of unequal length as one matrix, filled up with copies of `filler`."""
    width = max(map(len, rows))
    return np.array([row + filler * ((width - len(row)) // len(filler)) for row in rows], np.intp)


def _check_digits(text: Array, bodies: Array, shapes: list[_Shape], shape_of: Array, good: Array) -> None:
    leading = _padded([shape.leading for shape in shapes], (0,)).T.take(shape_of, axis=1)
    leading += bodies
    good &= (text.take(leading) != ord("0")).all(axis=0)
    if any(is_pinned := [bool(shape.pinned) for shape in shapes]):
        lines = np.flatnonzero(np.array(is_pinned)[shape_of])
        pins = _padded([shape.pinned for shape in shapes], (0, ord("{"))).T.take(shape_of[lines], axis=1)
        good[lines] &= (text.take(pins[::2] + bodies[lines]) == pins[1::2]).all(axis=0)


def _numbers(
    text: Array, bodies: Array, shapes: list[_Shape], shape_of: Array, ts: Array, good: Array
) -> dict[str, Any]:
    places = np.array([shape.fields for shape in shapes]).T

    def field(name: bytes) -> tuple[Array, Array, Array]:
        index = 2 * _FIELDS.index(name)
        ends, sizes = bodies + places[index].take(shape_of), places[index + 1].take(shape_of)
        return buffers.decimals(text, ends, sizes).view(np.int64), ends, sizes

    size, size_ends, size_digits = field(b"msg_size_bytes")
    if len(wide := np.flatnonzero(size_digits > 18)):
        # Only the wrapped size of uint8 is this long: a little under 2**64, so negative here.
        leading = buffers.decimals(text, size_ends[wide] - 16, size_digits[wide] - 16)
        size[wide] = -size[wide]
        good[wide] &= (size_digits[wide] == 20) & (leading == 2**64 // 10**16) & (size[wide] > 0)
    exec_us = field(b"exec_time_us")[0]
    good &= (size <= MAX_BYTES) & (exec_us <= MAX_EXEC_US)
    columns = {"seq": field(b"sn")[0], "bytes": size, "exec_us": exec_us}
    if places[2 * _FIELDS.index(b"peer")].any():
        peer, _, peer_digits = field(b"peer")
        columns["peer"] = np.where(peer_digits > 0, peer, ABSENT)

    if any(is_traced := [bool(shape.kernels) for shape in shapes]):
        traced = np.flatnonzero(np.array(is_traced)[shape_of])
        queue_us, span_us, dump_delay_us = np.full((3, len(bodies)), ABSENT)
        kernels = _padded([shape.kernels for shape in shapes], (0, 0)).T.take(shape_of[traced], axis=1)
        times = buffers.decimals(text, kernels[::2] + bodies[traced], kernels[1::2])
        # Subtracting one wraps the zeros of unread channels round, so that min() ignores them.
        start = ((times[::2] - np.uint64(1)).min(axis=0) + np.uint64(1)).view(np.int64)
        stop = times[1::2].max(axis=0).view(np.int64)
        enqueued = field(b"start_ts")[0][traced]
        queue_us[traced] = np.where((start > 0) & (enqueued > 0), start - enqueued, ABSENT)
        span_us[traced] = np.where((start > 0) & (stop > 0), stop - start, ABSENT)
        dump_delay_us[traced] = np.where(stop > 0, ts[traced] - stop, ABSENT)
        columns |= {"queue_us": queue_us, "span_us": span_us, "dump_delay_us": dump_delay_us}
    return columns
