"""The output of the filters: the text that they keep, and where it was in the file."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """Where a line starts in its file."""

    offset: int
    line: int

    def later(self, index: int) -> "Place":
        """The place of a further message on the same line. It needs its own: offsets are the keys of rows."""
        return Place(self.offset + index, self.line)

    def after(self, size_bytes: int, lines: int = 1) -> "Place":
        return Place(self.offset + size_bytes, self.line + lines)


@dataclass
class Piece:
    """The text and runs of a `laterank.model.frames.Chunk`."""

    kind: str
    parts: list[bytes] = field(default_factory=list)
    runs: list[tuple[int, int, int]] = field(default_factory=list)
    size_bytes: int = 0
    lines: int = 0
    # Text that starts here continues the last run.
    next_place: tuple[int, int] = (-1, -1)

    @property
    def text(self) -> bytes:
        return b"".join(self.parts)


class Collector:
    """What the filters keep of some input: at most one piece for each format."""

    def __init__(self) -> None:
        self._by_kind: dict[str, Piece] = {}
        # (offset, reason) for NCCL text that is damaged. It stays on the node: other text may be mixed in.
        self.refusals: list[tuple[int, str]] = []
        # The line feeds in the input.
        self.lines = 0
        self.last_ts_us: int | None = None
        self.writers: set[tuple[str, int]] = set()
        # Some of them as they were written, which spares parsing each again for every few lines.
        self.writer_names: set[bytes] = set()

    @property
    def pieces(self) -> list[Piece]:
        return [self._by_kind[kind] for kind in sorted(self._by_kind)]

    def keep(self, kind: str, text: bytes, place: Place, lines: int = 1) -> None:
        piece = self._by_kind.get(kind) or self._by_kind.setdefault(kind, Piece(kind))
        if place != piece.next_place:
            piece.runs.append((piece.size_bytes, place.offset, place.line))
        piece.parts.append(text)
        piece.size_bytes += len(text)
        piece.lines += lines
        piece.next_place = (place.offset + len(text), place.line + lines)

    def refuse(self, place: Place, reason: str) -> None:
        self.refusals.append((place.offset, reason))

    def saw_time(self, ts_us: int) -> None:
        self.last_ts_us = ts_us
