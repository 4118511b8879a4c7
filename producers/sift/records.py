"""Picks out Inspector's records, and makes each one compact, self-contained line."""

import json
import re
from typing import Any

import xxhash

from laterank.producers.sift import limits
from laterank.producers.sift.output import Collector, Place
from laterank.producers.sift.wrappers import LAUNCHERS

# A line as the plugin writes it; the group is `HOST","pid":PID`. Only the outline is checked, with the
# "anything but one byte" loops that are the fastest in `re`. The decoder checks the rest.
_REGULAR = re.compile(
    rb'\{"header":\{"id":"[^{]*+(?<=\},"metadata":)'
    rb'\{"inspector_[^,]*+,[^,]*+,[^,]*+,[^,]*+,"hostname":"([^}]*+)'
    rb'\},"(?:coll_perf|p2p_perf|dump_stats)":\{[^{]*+'
    rb'(?:(?<=[\d"]\}\}\n)|(?<="event_trace_sn":)[^\n]*+(?<=\]\}\}\})\n)'
)
_REGULAR_LINES = re.compile(rb"(?m)^" + _REGULAR.pattern)
_WRITER = re.compile(rb'([^".]*+)[^"]*+","pid":(\d{1,10})')
_TS = re.compile(rb'"dump_timestamp_us":(\d{15,16})[,}]')
_OPERATION = re.compile(rb'"id":"([^"]*+)".*?"(?:coll|p2p)":"(\w++)".*?_sn":(\d++)')
_STATS_KEY = b',"dump_stats":'
_FIRST_KEY = rb'"(?:header|metadata|coll_perf|p2p_perf|dump_stats)"\s*+:'
_START = re.compile(rb"\{\s*+" + _FIRST_KEY)
# Names that no application's own JSON is likely to have, and the opening of a record cut short.
_TELLTALE = re.compile(
    rb'"(?:inspector_output_format_version|dump_timestamp_us|n_ranks":\s*+\d++,\s*+"nnodes'
    rb"|(?:coll|p2p)_(?:perf|sn|msg_size_bytes|exec_time_us|timing_source|algobw_gbs|busbw_gbs)"
    rb'|kernel_(?:start|stop|record)_(?:ts|sn))"|\{\s*+"header":\s*+\{\s*+"id":\s*+"0x'
)
_JSON_LINE = re.compile(rb'["{}\]]|\[\s*+$')
_DECODER = json.JSONDecoder()

_TORN = "the Inspector record is cut short or is not valid JSON"
_ORPHAN = "the Inspector record has no header, and no dump_stats line before it lends one"


class RecordSifter:
    def __init__(self, own_host: str | None, sample: float, state: dict[str, Any]) -> None:
        self._own_host = own_host
        self._sample = sample
        # The header and metadata of the last dump_stats line, as an object that is still open.
        self._heading: bytes = state.get("heading", "").encode("latin-1")
        self._indented = bytearray(state.get("indented", "").encode("latin-1"))
        self._depth: int = state.get("depth", 0)
        self._opened_at = Place(*state.get("opened_at", (0, 0)))

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"heading": self._heading.decode("latin-1")} if self._heading else {}
        if self._indented:
            state["indented"] = self._indented.decode("latin-1")
            state |= {"depth": self._depth, "opened_at": list(self._opened_at)}
        return state

    @property
    def idle(self) -> bool:
        return not self._indented

    def take_regular(self, block: bytes, place: Place, lines: int, out: Collector) -> bool:
        """Takes whole lines at once if all of them are as the plugin writes them."""
        found = _REGULAR_LINES.findall(block)
        if len(found) != lines or not block.isascii():
            return False
        if found.count(found[0]) != lines or (self._sample < 1 and lines > 1):
            for text in block.split(b"\n")[:-1]:
                self.take_regular(text + b"\n", place, 1, out)
                place = Place(place.offset + len(text) + 1, place.line + 1)
            return True
        writer = _WRITER.fullmatch(found[0])
        self._ship(block, (writer[1].decode(), int(writer[2])) if writer else None, place, lines, out)
        return True

    def take_line(self, text: bytes, place: Place, out: Collector) -> bool:
        """True if the line was Inspector's, or may have been."""
        body = text[LAUNCHERS.match(text).end() :].strip()  # type: ignore[union-attr]
        if self._indented and self._continue(body, text, out):
            return True
        if body in (b"{", b"[{") or (
            _START.match(body) and body.endswith(b"{") and not _TELLTALE.search(body)
        ):
            self._indented += body.lstrip(b"[")
            self._depth, self._opened_at = body.count(b"{"), place
            return True
        if not _TELLTALE.search(text) and b'"dump_stats"' not in text:
            return False
        if not self.take_regular(body + b"\n", place, 1, out):
            self._take_json(text, place, out)
        return True

    def finish(self, out: Collector) -> None:
        text = bytes(self._indented)
        self._indented.clear()
        if _TELLTALE.search(text) or b'"dump_stats"' in text:
            self._take_json(text, self._opened_at, out)

    def _continue(self, body: bytes, text: bytes, out: Collector) -> bool:
        """Adds a line to the indented object. False if the object broke off before it."""
        if not body:
            return True
        opens_another = body.startswith(b"{") and not self._indented.endswith((b"[", b"},", b":"))
        if opens_another or body.startswith(b'{"header"') or b" NCCL " in text or not _JSON_LINE.match(body):
            self.finish(out)
            return False
        self._indented += body
        depth = limits.depth_after(body, self._depth)
        if depth is None or depth <= 0 or len(self._indented) > limits.MAX_JOINED_BYTES:
            self.finish(out)
        else:
            self._depth = depth
        return True

    def _take_json(self, raw: bytes, place: Place, out: Collector) -> None:
        """Takes every record in the text, and leaves what stands between them."""
        if limits.nests_too_deep(raw):
            out.refuse(place, limits.TOO_DEEP)
            return
        # Latin-1 keeps positions equal in bytes and text.
        text = raw.decode("latin-1")
        starts = sorted({raw.find(b"{"), *(start.start() for start in _START.finditer(raw))} - {-1})
        done = index = 0
        for start in starts:
            if start < done:
                continue
            try:
                record, end = _DECODER.raw_decode(text, start)
            except ValueError:
                continue
            if not _is_record(record):
                continue
            if _TELLTALE.search(raw, done, start):
                out.refuse(place.later(index), _TORN)
                index += 1
            self._take_record(json.loads(raw[start:end].decode(errors="replace")), place.later(index), out)
            done, index = end, index + 1
        if _TELLTALE.search(raw, done):
            out.refuse(place.later(index), _TORN)

    def _take_record(self, record: dict[str, Any], place: Place, out: Collector) -> None:
        if "header" not in record and "metadata" not in record:
            if not self._heading:
                out.refuse(place, _ORPHAN)
                return
            try:
                record = json.loads(self._heading + b"}") | record
            except (ValueError, RecursionError):
                out.refuse(place, _ORPHAN)
                return
        ordered = {key: record[key] for key in ("header", "metadata") if key in record} | record
        line = json.dumps(ordered, separators=(",", ":")).encode() + b"\n"
        metadata = record.get("metadata")
        host, pid = (
            (metadata.get("hostname"), metadata.get("pid")) if isinstance(metadata, dict) else (None, None)
        )
        named = isinstance(host, str) and host.isprintable() and isinstance(pid, int)
        self._ship(line, (host.partition(".")[0], pid) if named else None, place, 1, out)  # type: ignore[union-attr,arg-type]

    def _ship(
        self, text: bytes, writer: tuple[str, int] | None, place: Place, lines: int, out: Collector
    ) -> None:
        """Keeps one writer's lines; when sampling, they come one at a time."""
        if (stats := text.rfind(_STATS_KEY)) >= 0:
            self._heading = text[text.rfind(b"\n", 0, stats) + 1 : stats]
        if writer and self._own_host not in (None, writer[0]):
            return
        if writer and 0 <= writer[1] <= limits.MAX_PID:
            out.sifted.writers.add(writer)
        if (ts_us := _last_ts_us(text)) is not None:
            out.saw_time(ts_us)
        if self._sample == 1 or self._is_sampled(text):
            out.keep("inspector", text, place, lines)

    def _is_sampled(self, line: bytes) -> bool:
        operation = _OPERATION.search(line)
        return not operation or xxhash.xxh3_64_intdigest(b" ".join(operation.groups())) < self._sample * 2**64


def _is_record(value: dict[str, Any]) -> bool:
    metadata = value.get("metadata")
    if isinstance(metadata, dict) and "inspector_output_format_version" in metadata:
        return True
    bodies = (("coll_perf", "coll_sn"), ("p2p_perf", "p2p_sn"), ("dump_stats", "coll_records"))
    return any(isinstance(value.get(kind), dict) and key in value[kind] for kind, key in bodies)


def _last_ts_us(text: bytes) -> int | None:
    """One writer's times rise, so the last believable one is the latest."""
    end = len(text)
    while (end := text.rfind(b'"dump_timestamp_us":', 0, end)) >= 0:
        found = _TS.match(text, end)
        if found and limits.FIRST_TS_US <= int(found[1]) < limits.END_TS_US:
            return int(found[1])
    return None
