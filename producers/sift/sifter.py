"""Lets NCCL's text through and nothing else, telling the kind of each line from its content.

GPU nodes import this package, so it stays free of numpy and pyarrow. The output does not depend on
where the input is cut into calls, or on a restart from `state()` between two of them.
"""

from typing import Any

from laterank.producers.sift.output import Collector, Piece, Place, Sifted
from laterank.producers.sift.records import RecordSifter
from laterank.producers.sift.wrappers import Unwrapped, Unwrapper

__all__ = ["Piece", "Sifted", "Sifter"]

# One odd line sends its whole block down the slow path, and a block should stay in the CPU's cache.
_BLOCK_BYTES = 64 * 1024


class Sifter:
    def __init__(
        self, *, own_host: str | None = None, sample: float = 1.0, state: dict[str, Any] | None = None
    ) -> None:
        state = state or {}
        own_host = own_host.partition(".")[0] if own_host else None
        self._unwrapper = Unwrapper(state.get("fragments", {}))
        self._records = RecordSifter(own_host, sample, state.get("records", {}))

    def state(self) -> dict[str, Any]:
        return {"fragments": self._unwrapper.state(), "records": self._records.state()}

    def feed(self, data: bytes, offset: int, line: int) -> Sifted:
        out = Collector()
        start = lines = 0
        while start < len(data):
            end = data.find(b"\n", start + _BLOCK_BYTES) + 1 or len(data)
            block = data[start:end]
            count = len(block) - len(block.replace(b"\n", b""))
            place = Place(offset + start, line + lines)
            if not (
                count
                and block.endswith(b"\n")
                and self._records.idle
                and self._records.take_regular(block, place, count, out)
            ):
                for text in block.removesuffix(b"\n").split(b"\n"):
                    if unwrapped := self._unwrapper.unwrap(text.rstrip(b"\r")):
                        self._take(unwrapped, place, out)
                    place = Place(place.offset + len(text) + 1, place.line + 1)
            start, lines = end, lines + count
        return out.close(lines)

    def finish(self) -> Sifted:
        out = Collector()
        self._records.finish(out)
        return out.close(0)

    def _take(self, line: Unwrapped, place: Place, out: Collector) -> None:
        self._records.take_line(line.text, place, out)
