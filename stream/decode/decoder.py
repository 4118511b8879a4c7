"""Turns frames into rows. The rows do not depend on how the frames are batched."""

from collections.abc import Sequence

from laterank.frames import Frame, Kind
from laterank.stream.decode.columns import RareRows
from laterank.stream.decode.inspector import decode_inspector
from laterank.stream.decode.shapes import ShapeReader
from laterank.stream.decode.text import Source, Text
from laterank.tables import Rows


class Decoder:
    def __init__(self) -> None:
        self._shapes = ShapeReader()

    def decode(self, frames: Sequence[Frame]) -> Rows:
        rare = RareRows()
        sources: dict[Kind, list[Source]] = {"inspector": [], "debug": []}
        for frame in frames:
            header, start = frame.header, 0
            for chunk in header.chunks:
                end = start + chunk.size_bytes
                if frame.text[end - 1 : end] == b"\n" and end > start:
                    sources[chunk.kind].append(Source(chunk, header.read_at_us, frame.text, start, end))
                start = end
            for refusal in header.refusals:
                rare.reject(refusal.model_dump() | {"read_at": header.read_at_us}, refusal.reason, None)
        rows: Rows = {}
        if sources["inspector"] and (
            found := decode_inspector(Text(sources["inspector"]), self._shapes, rare)
        ):
            rows["collectives"] = found
        return rows | rare.tables()

    def gpu_of(self, job: str, host: str, pid: int, comm: str, rank: int) -> str | None:
        return None

    def forget(self, job: str) -> None:
        pass

    def snapshot(self) -> bytes:
        return b""

    def restore(self, snapshot: bytes) -> None:
        pass
