"""Offers each line of a file to the formats' filters, and lets through only what they keep.

The rows that come of the output do not depend on where the input is split into calls, or on a restart from
`state()` between two calls.
"""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

from stringzilla import contains, count

from laterank.formats import prefixes
from laterank.formats.filtered import Collector, Place
from laterank.formats.limits import MAX_JOINED_BYTES
from laterank.formats.protocol import FILTER_BLOCK_BYTES, FilterOptions, LineFilter
from laterank.formats.registry import FORMATS

_OVERLONG = f"the container's fragments join to a line of more than {MAX_JOINED_BYTES} bytes"


class FileFilter:
    """For one file, from its first line on. The options are the fields of FilterOptions."""

    def __init__(
        self, *, state: dict[str, Any] | None = None, own_host: str | None = None, **options: Any
    ) -> None:
        state = state or {}
        self.options = FilterOptions(own_host.partition(".")[0] if own_host else None, **options)
        messages = [format.message_pattern for format in FORMATS if format.message_pattern]
        self._unwrapper = prefixes.Unwrapper(state.get("fragments", {}), messages)
        self._filters = {
            format: line_filter
            for format in FORMATS
            if (
                line_filter := format.line_filter(
                    self.options, state.get(format.checkpoint_key or format.name, {})
                )
            )
        }
        self._markers = {*prefixes.MARKERS, *(marker for each in FORMATS for marker in each.line_markers)}
        # No record or container line is half read, so whole blocks may be taken or skipped.
        self._idle = self._unwrapper.idle and all(each.idle for each in self._filters.values())

    def recognises(self, text: bytes) -> bool:
        return any(format.recognises(text) for format in self._filters)

    def state(self) -> dict[str, Any]:
        parts = {"fragments": self._unwrapper.state()}
        parts |= {
            format.checkpoint_key or format.name: each.state() for format, each in self._filters.items()
        }
        return {name: part for name, part in parts.items() if any(part.values())}

    def feed(self, data: bytes, offset: int, line: int) -> Collector:
        """Takes whole lines; only the last line of a file may lack its line feed."""
        out = Collector()
        start = 0
        while start < len(data):
            end = data.find(b"\n", start + FILTER_BLOCK_BYTES) + 1 or len(data)
            block, place = data[start:end], Place(offset + start, line + out.lines)
            out.lines += self._take_block(block, place, out) or self._take_mixed(block, place, out)
            start = end
        return out

    def finish(self) -> Collector:
        """Stops waiting for the rest of any line or record."""
        out = Collector()
        for line in self._unwrapper.finish():
            self._take_line(line, out)
        for line_filter in self._filters.values():
            line_filter.finish(out)
        return out

    def _take_block(self, block: bytes, place: Place, out: Collector) -> int:
        if self._idle:
            for line_filter in self._filters.values():
                if lines := line_filter.take_block(block, place, out):
                    return lines
        return 0

    def _take_mixed(self, block: bytes, place: Place, out: Collector) -> int:
        """Returns the count of line feeds."""
        for owner in self._filters.values():
            if labels := owner.label_lines(block):
                self._take_labelled(owner, block, labels, place, out)
                return len(labels) - (not block.endswith(b"\n"))
        markers = [marker for marker in self._markers if contains(block, marker)]
        if markers or not self._idle:
            for text in BytesIO(block):
                may_matter = not self._idle or any(marker in text for marker in markers)
                place = self._take_one(text, place, out) if may_matter else place.after(len(text))
        feeds: int = count(block, b"\n")
        return feeds

    def _take_labelled(
        self, owner: LineFilter, block: bytes, labels: Sequence[object], first: Place, out: Collector
    ) -> None:
        """A line that `owner` leaves goes the long way, and the rest are then offered again."""
        place, labels, run_end = first, [*labels, None], 0
        while (start := place.offset - first.offset) < len(block):
            line, before = place.line - first.line, place
            if labels[line] and self._idle:
                run_end = run_end if line < run_end else labels.index(None, line)
                place = owner.take_labelled(block, start, labels[line:run_end], place, out)
            if place == before:
                place = self._take_one(block[start : block.find(b"\n", start) + 1 or None], place, out)

    def _take_one(self, text: bytes, place: Place, out: Collector) -> Place:
        """Takes a line the long way, and returns the place after it."""
        if not self._take_block(text, place, out):
            line = self._unwrapper.unwrap(text.rstrip(b"\r\n"), place)
            self._idle = line is not None and self._take_line(line, out) and self._unwrapper.idle
        return place.after(len(text))

    def _take_line(self, line: prefixes.Unwrapped, out: Collector) -> bool:
        """Returns whether every filter is idle afterwards."""
        if line.overlong:
            if any(each.message_pattern and each.message_pattern.search(line.text) for each in self._filters):
                out.refuse(line.place, _OVERLONG)
            return all(each.idle for each in self._filters.values())
        text, used, idle = line.text, 0, True
        for format, line_filter in self._filters.items():
            # A plain loop, because any() is slower and this runs for every line.
            for marker in format.line_markers:
                if contains(text, marker):
                    break
            else:
                if self._idle or line_filter.idle:
                    continue
            used += line_filter.take_line(line, line.place.later(used) if used else line.place, out)
            idle &= line_filter.idle
        return idle
