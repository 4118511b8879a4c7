"""Splits a stream of bytes into whole lines, the same wherever the reads happen to end.

Offsets count the text with one line feed for each line end and without a byte-order mark. For a file as
NCCL writes it they are byte offsets, and a copy saved with CRLF or as UTF-16 keeps them.
"""

import codecs
import re
from dataclasses import dataclass

MAX_LINE_BYTES = 256 << 10
_BREAK = re.compile(rb"\r+\n?|\n|\0")
_RETURNS = re.compile(rb"\r+\n?")
_NOT_NUL = re.compile(rb"[^\0]")


@dataclass(frozen=True)
class Lines:
    offset: int
    text: bytes
    # A hole replaced the end of the last line, so its line feed was added here.
    torn: bool = False


@dataclass(frozen=True)
class Overlong:
    offset: int
    size_bytes: int
    start: bytes


@dataclass(frozen=True)
class Hole:
    """NUL bytes, which NFS and outside truncation leave in place of text."""

    offset: int
    size_bytes: int


Span = Lines | Overlong | Hole


class LineSplitter:
    def __init__(self, taken_bytes: int = 0, offset: int = 0) -> None:
        # Where the unfinished line starts, in the stream and as an offset. Reading can resume there.
        self.taken_bytes = taken_bytes
        self.offset = offset
        # The unfinished line. Past the limit only its start is kept, and the rest is counted.
        self._line = b""
        self._dropped_bytes = 0
        # A run of carriage returns is one line end, with or without the line feed that may yet follow.
        self._returns = 0

    def unfinished(self) -> Lines | Overlong | None:
        """What the last line would be if the stream ended here."""
        return self._as_span(torn=False) if self._line else None

    def feed(self, data: bytes) -> list[Span]:
        spans: list[Span] = []
        position = 0
        while position < len(data):
            if data[position] == 0 and not self._returns:
                position = self._skip_hole(data, position, spans)
            elif self._line or self._returns or (not self.taken_bytes and data[0] == codecs.BOM_UTF8[0]):
                position = self._extend_line(data, position, spans)
            else:
                hole = data.find(b"\0", position)
                end = _end_of_short_lines(data, position, hole if hole >= 0 else len(data))
                if end > position:
                    self._take_lines(data, position, end, spans)
                    position = end
                else:
                    position = self._extend_line(data, position, spans)
        return spans

    def _take_lines(self, data: bytes, start: int, end: int, spans: list[Span]) -> None:
        raw = data if end - start == len(data) else memoryview(data)[start:end]
        text = _RETURNS.sub(b"\n", raw) if data.find(b"\r", start, end) >= 0 else raw
        spans.append(Lines(self.offset, bytes(text)))
        self.taken_bytes += len(raw)
        self.offset += len(text)

    def _extend_line(self, data: bytes, position: int, spans: list[Span]) -> int:
        if self._returns and data[position] not in b"\r\n":
            self._end_line(spans, torn=False)
            return position
        stop = len(data)
        for ending in (b"\n", b"\r", b"\0"):  # Far quicker over a huge line than a search for all three.
            found = data.find(ending, position, stop)
            stop = found if found >= 0 else stop
        kept = data[position : min(stop, position + MAX_LINE_BYTES + 1 - len(self._line))]
        self._line += kept
        self._dropped_bytes += stop - position - len(kept)
        match = _BREAK.match(data, stop)
        if not match or match[0] == b"\0":
            return stop
        self._returns += len(match[0])
        if match[0].endswith(b"\n") or match.end() < len(data):
            self._end_line(spans, torn=False)
        return match.end()

    def _skip_hole(self, data: bytes, position: int, spans: list[Span]) -> int:
        if self._line:
            self._end_line(spans, torn=True)
        if data[-1] == 0 and data.count(0, position) == len(data) - position:
            end = len(data)
        else:
            end = next(_NOT_NUL.finditer(data, position)).start()
        spans.append(Hole(self.offset, end - position))
        self.taken_bytes += end - position
        self.offset += end - position
        return end

    def _as_span(self, torn: bool) -> Lines | Overlong:
        line = self._line if self.taken_bytes else self._line.removeprefix(codecs.BOM_UTF8)
        if len(self._line) > MAX_LINE_BYTES:
            return Overlong(self.offset, len(line) + self._dropped_bytes, line)
        return Lines(self.offset, line + b"\n", torn)

    def _end_line(self, spans: list[Span], torn: bool) -> None:
        span = self._as_span(torn)
        spans.append(span)
        self.offset += (len(span.text) if isinstance(span, Lines) else span.size_bytes + 1) - torn
        self.taken_bytes += len(self._line) + self._dropped_bytes + self._returns
        self._line, self._dropped_bytes, self._returns = b"", 0, 0


def _end_of_short_lines(data: bytes, start: int, stop: int) -> int:
    """The end of the whole lines from `start`, up to the first that may be past the limit."""
    while end := data.rfind(b"\n", start, min(stop, start + MAX_LINE_BYTES + 1)) + 1:
        start = end
    return start
