"""Lets NCCL's text through and nothing else, telling the kind of each line from its content.

GPU nodes import this package, so it stays free of numpy and pyarrow. The rows that come of the output
do not depend on where the input is cut into calls, or on a restart from `state()` between two of them.
"""

import re
from io import BytesIO
from typing import Any

from laterank.producers.sift.debug import DebugSifter
from laterank.producers.sift.limits import MAX_JOINED_BYTES
from laterank.producers.sift.output import Collector, Piece, Place, Sifted
from laterank.producers.sift.records import RecordSifter, has_telltale
from laterank.producers.sift.wrappers import Unwrapped, Unwrapper

__all__ = ["Piece", "Sifted", "Sifter"]

# One odd line sends its whole block down the slow path, and a block should stay in the CPU's cache.
_BLOCK_BYTES = 64 * 1024
_MAY_BE_DEBUG = re.compile(rb"CCL|nranks=|opCount|watchdog|enqueued")
_OVERLONG = f"the container's fragments join to a line of more than {MAX_JOINED_BYTES} bytes"


class Sifter:
    """For one file, from its first line on."""

    def __init__(
        self, *, own_host: str | None = None, sample: float = 1.0, state: dict[str, Any] | None = None
    ) -> None:
        state = state or {}
        own_host = own_host.partition(".")[0] if own_host else None
        self._unwrapper = Unwrapper(state.get("fragments", {}))
        self._records = RecordSifter(own_host, sample, state.get("records", {}))
        self._debug = DebugSifter(own_host, state.get("debug", {}))

    def state(self) -> dict[str, Any]:
        parts = {
            "fragments": self._unwrapper.state(),
            "records": self._records.state(),
            "debug": self._debug.state(),
        }
        return {name: part for name, part in parts.items() if any(part.values())}

    def feed(self, data: bytes, offset: int, line: int) -> Sifted:
        """Takes whole lines; only the last line of a file may lack its line feed."""
        out = Collector()
        start = lines = 0
        while start < len(data):
            end = data.find(b"\n", start + _BLOCK_BYTES) + 1 or len(data)
            block = data[start:end]
            # Several times faster than `count`, which does not use memchr.
            count = len(block) - len(block.replace(b"\n", b""))
            place = Place(offset + start, line + lines)
            if not self._take_regular(block, place, count, out):
                self._take_each(block, place, out)
            start, lines = end, lines + count
        return out.close(lines)

    def finish(self) -> Sifted:
        """Gives up waiting for the rest of anything."""
        out = Collector()
        for line in self._unwrapper.finish():
            self._take(line, out)
        self._records.finish(out)
        self._debug.finish(out)
        return out.close(0)

    def _take_regular(self, block: bytes, place: Place, lines: int, out: Collector) -> bool:
        if not (block.endswith(b"\n") and self._records.idle and self._unwrapper.idle):
            return False
        if block.startswith(b'{"header"'):
            return self._records.take_regular(block, place, lines, out)
        return b"[nranks=" in block[:512] and self._debug.take_regular(block, place, lines, out)

    def _take_each(self, block: bytes, place: Place, out: Collector) -> None:
        offset, number = place
        for text in BytesIO(block):
            place = Place(offset, number)
            if not self._take_regular(text, place, 1, out) and (
                line := self._unwrapper.unwrap(text.rstrip(b"\r\n"), place)
            ):
                self._take(line, out)
            offset, number = offset + len(text), number + 1

    def _take(self, line: Unwrapped, out: Collector) -> None:
        if line.overlong:
            if b" NCCL " in line.text or has_telltale(line.text):
                out.refuse(line.place, _OVERLONG)
            return
        taken = self._records.take_line(line.text, line.place, out)
        if _MAY_BE_DEBUG.search(line.text):
            self._debug.take_line(line.text, line.time, line.place.later(taken), out)
