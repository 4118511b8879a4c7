"""Picks out Inspector's records, and makes each one compact, self-contained line."""

import json
import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import xxhash
from stringzilla import count

from laterank.formats import limits
from laterank.formats.filtered import Collector, Place
from laterank.formats.inspector import allowed_fields
from laterank.formats.prefixes import LAUNCHERS, Unwrapped, unnamed
from laterank.formats.protocol import FilterOptions, LineFilter

_OPENING = b'{"header":{"id":"0x'
_BETWEEN_RECORDS = b"}}\n" + _OPENING
_VERBOSE_END = b"}]}}}\n"
_WRITER = re.compile(rb',"hostname":"([^".\\\0-\x1f\x7f-\xff]*+)[ !#-\[\]-~]*+","pid":(\d{1,10})\},"')
_TS = re.compile(rb'"dump_timestamp_us":"?(\d{15,16})(?!\d)')
# The communicator, the op and the sequence number.
_IDENTITY = [
    re.compile(part) for part in (rb'"id":"[^"]*+"', rb'"(?:coll|p2p)":"\w++"', rb'"(?:coll|p2p)_sn":\d++')
]
_STATS_KEY = b',"dump_stats":'
_START = re.compile(rb'\{\s*+"(?:header|metadata|coll_perf|p2p_perf|dump_stats)"\s*+:')
# Names that no application's own JSON is likely to have, and the opening of a record cut short.
INSPECTOR_KEY = re.compile(
    rb'"(?:(?:inspector_output_format_version|dump_timestamp_us|n_ranks":\s*+\d++,\s*+"nnodes'
    rb"|(?:coll|p2p)_(?:perf|sn|msg_size_bytes|exec_time_us|timing_source|algobw_gbs|busbw_gbs|records)"
    rb'|kernel_(?:start|stop|record)_(?:ts|sn))"|header":\s*+\{\s*+"id":\s*+"0x)'
)
# Every match of it holds one of these.
KEY_MARKERS = (b"{", b'"inspector_', b'"dump_timestamp', b'"n_ranks', b'"coll_', b'"p2p_', b'"kernel_')
# The word in the middle is pdsh's host.
_LAUNCHERS = re.compile(rb"\A%s(?:[\w.-]++: )?+%s" % (LAUNCHERS, unnamed(LAUNCHERS)))
_JSON_LINE = re.compile(rb'["{}\]\d]|\[\s*+$')
_DECODER = json.JSONDecoder()
# Each failed attempt to parse a record may read the whole line, so the attempts are limited.
_MAX_TRIES = 64
# Each record names its own writer, so in a larger block only the first and last are compared.
_CHECKED_LINES = 256

_TORN = "the Inspector record is cut short or is not valid JSON"
_NO_HEADER = "the Inspector record has no header, and no dump_stats line before it lends one"


def _regular_lines(block: bytes) -> int:
    """How many lines there are, if each has the outline of one record. The decoder checks the rest.

    This would let foreign text inside a record through, so it is only for files that the plugin alone writes.
    """
    if not (block.startswith(_OPENING) and block.isascii()):
        return 0
    # StringZilla counts with vector instructions, several times faster than `bytes` does.
    lines: int = count(block, b"\n")
    # JSON that is glued to a record brings more braces, and another ending.
    if not block.endswith(_VERBOSE_END) and count(block, b"{") == 4 * lines:
        regular = block.endswith(b"}}\n") and count(block, _BETWEEN_RECORDS) == lines - 1
    else:
        regular = count(block, _OPENING) == lines and all(
            line.startswith(_OPENING) and (line.endswith(_VERBOSE_END) or _is_plain(line))
            for line in BytesIO(block)
        )
    return lines * regular


def _is_plain(line: bytes) -> bool:
    return line.endswith(b"}}\n") and line.count(b"{") == 4


class RecordFilter(LineFilter):
    def __init__(self, options: FilterOptions, state: dict[str, Any]) -> None:
        self._own_host, self._sample, self._plugin_only = options
        # The header and metadata of the last dump_stats line, as an object that is still open.
        self._heading: bytes = state.get("heading", "").encode()
        self._indented = bytearray(state.get("indented", "").encode("latin-1"))
        self._depth: int = state.get("depth", 0)
        self._opened_at = Place(*state.get("opened_at", (0, 0)))
        self._previous_us: int | None = None

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"heading": self._heading.decode()} if self._heading else {}
        if self._indented:
            state["indented"] = self._indented.decode("latin-1")
            state |= {"depth": self._depth, "opened_at": list(self._opened_at)}
        return state

    @property
    def idle(self) -> bool:
        return not self._indented

    def take_block(self, block: bytes, place: Place, out: Collector) -> int:
        """Takes whole lines at once if all are as one process's plugin writes them. Returns how many."""
        writer = _WRITER.search(block, 0, block.find(b"\n")) if block.startswith(_OPENING) else None
        if not writer:
            return 0
        lines = _regular_lines(block) if self._plugin_only else count(block, b"\n")
        if self._plugin_only and self._own_host is None and lines > _CHECKED_LINES:
            alike = block.find(writer[0], block.rfind(b"\n", 0, -1)) >= 0
        else:
            alike = lines > 0 and count(block, writer[0]) == lines
        # Validating the fields costs the most, so it comes last.
        if not (alike and (self._plugin_only or allowed_fields.all_intact(block))):
            return 0
        self._ship(block, writer[1].decode(), int(writer[2]), place, lines, out)
        return lines

    def take_line(self, line: Unwrapped, place: Place, out: Collector) -> int:
        text = line.text
        body = _LAUNCHERS.sub(b"", text, count=1).strip()
        if self._indented and self._continue(body, out):
            return 0
        if body in (b"{", b"[{") or (
            body.endswith(b"{") and _START.match(body) and not INSPECTOR_KEY.search(body)
        ):
            self._indented += body.lstrip(b"[")
            self._depth, self._opened_at = body.count(b"{"), place
            return 0
        if not INSPECTOR_KEY.search(text):
            return 0
        return 1 if self.take_block(body + b"\n", place, out) else self._take_json(text, place, out)

    def finish(self, out: Collector) -> None:
        text = bytes(self._indented)
        self._indented.clear()
        if INSPECTOR_KEY.search(text):
            self._take_json(text, self._opened_at, out)

    def _continue(self, body: bytes, out: Collector) -> bool:
        """Adds a line to the indented object. False if the object broke off before it."""
        if not body:
            return True
        opens_another = body.startswith(b"{") and not self._indented.endswith((b"[", b"},", b":"))
        foreign = self._indented == b"{" and not _START.match(b"{" + body)
        other_text = body.startswith(b'{"header"') or b" NCCL " in body or not _JSON_LINE.match(body)
        if opens_another or foreign or other_text:
            self.finish(out)
            return False
        self._indented += body
        depth = limits.depth_after(body, self._depth)
        if depth is None or depth <= 0 or len(self._indented) > limits.MAX_JOINED_BYTES:
            self.finish(out)
        else:
            self._depth = depth
        return True

    def _take_json(self, raw: bytes, place: Place, out: Collector) -> int:
        """Takes every record in the text, and leaves what stands between them."""
        if limits.nests_too_deep(raw):
            out.refuse(place, limits.TOO_DEEP)
            return 1
        # Latin-1 keeps positions equal in bytes and text.
        text = raw.decode("latin-1")
        done = index = failures = 0
        for start in sorted({raw.find(b"{"), *(start.start() for start in _START.finditer(raw))} - {-1}):
            if start < done or failures > _MAX_TRIES:
                continue
            found = _record_at(text, start)
            if found is None:
                failures += 1
                continue
            if INSPECTOR_KEY.search(raw, done, start):
                out.refuse(place.later(index), _TORN)
                index += 1
            self._take_record(found[0], place.later(index), out)
            done, index = found[1], index + 1
        if INSPECTOR_KEY.search(raw, done):
            out.refuse(place.later(index), _TORN)
            index += 1
        return index

    def _take_record(self, record: dict[str, Any], place: Place, out: Collector) -> None:
        if "header" not in record and "metadata" not in record:
            earlier = _record_at(self._heading.decode() + "}", 0)
            if earlier is None:
                out.refuse(place, _NO_HEADER)
                return
            record = earlier[0] | record
        ordered = {key: record[key] for key in ("header", "metadata") if key in record} | record
        name, pid = _writer_of(record)
        host = name and name.partition(".")[0]
        try:
            if name and not name.isprintable():
                raise allowed_fields.ForeignText(f"metadata.hostname: {limits.UNPRINTABLE_HOST}")
            known = ordered if self._plugin_only else allowed_fields.known_part(ordered)
        except allowed_fields.ForeignText as error:
            if "dump_stats" in record:
                # The operations that follow must not take an earlier communicator's header.
                self._heading = b""
            out.refuse(place, str(error))
            return
        self._ship(json.dumps(known, separators=(",", ":")).encode() + b"\n", host, pid, place, 1, out)

    def _ship(
        self, text: bytes, host: str | None, pid: int | None, place: Place, lines: int, out: Collector
    ) -> None:
        # Version 4.0 writes no dump_stats, which saves a pass over most data.
        since = text.rfind(b"\n", 0, -1) + 1 if b'"v4.0"' in text[:256] else 0
        if (stats := text.rfind(_STATS_KEY, since)) >= 0:
            self._heading = text[text.rfind(b"\n", 0, stats) + 1 : stats]
        if host is not None and self._own_host not in (None, host):
            return
        if host is not None and pid is not None and pid <= limits.MAX_PID:
            out.writers.add((host, pid))
        self._note_time(text, out)
        if self._sample == 1:
            out.keep("inspector", text, place, lines)
            return
        offset = place.offset
        for number, line in enumerate(BytesIO(text), place.line):
            if _sampling_hash(line) < self._sample:
                out.keep("inspector", line, Place(offset, number))
            offset += len(line)

    def _note_time(self, text: bytes, out: Collector) -> None:
        """One misdated record must not move the watermark, so a jump ahead counts from its second record."""
        times_us = _times_from_the_end(text)
        if (last_us := next(times_us, None)) is None:
            return
        before_us, self._previous_us = next(times_us, self._previous_us) or last_us, last_us
        out.saw_time(before_us if last_us - before_us > limits.LONGEST_PAUSE_US else last_us)


def _writer_of(record: dict[str, Any]) -> tuple[str | None, int | None]:
    if not isinstance(metadata := record.get("metadata"), dict):
        return None, None
    name, pid = metadata.get("hostname"), str(metadata.get("pid")).removesuffix(".0")
    return name if isinstance(name, str) else None, int(pid) if pid.isdecimal() and len(pid) <= 10 else None


def _sampling_hash(line: bytes) -> float:
    """From 0 to 1, and equal on all ranks of a collective. 0 for a record with no operation."""
    parts = [found[0] for pattern in _IDENTITY if (found := pattern.search(line))]
    return xxhash.xxh3_64_intdigest(b"".join(parts)) / 2**64 if len(parts) == 3 else 0.0


def _record_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    """The record that starts here and its end. The text is bytes read as Latin-1."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if not text.isascii():
            value = json.loads(text[start:end].encode("latin-1").decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return (value, end) if _is_record(value) else None


def _is_record(value: dict[str, Any]) -> bool:
    parts = {name: part for name, part in value.items() if isinstance(part, dict)}
    if "coll_sn" in parts.get("coll_perf", ()) or "p2p_sn" in parts.get("p2p_perf", ()):
        return True
    # An application may well write such metadata, so it does not count alone.
    stamped = parts.get("metadata", {}).keys() & {"inspector_output_format_version", "dump_timestamp_us"}
    return bool(stamped and ("n_ranks" in parts.get("header", ()) or parts.keys() & allowed_fields.BODIES))


def _times_from_the_end(text: bytes) -> Iterator[int]:
    end = len(text)
    while (end := text.rfind(b'"dump_timestamp_us":', 0, end)) >= 0:
        found = _TS.match(text, end)
        if found and limits.FIRST_TS_US <= int(found[1]) < limits.END_TS_US:
            yield int(found[1])
