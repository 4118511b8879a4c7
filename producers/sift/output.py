"""What a sifter gives back, and the bookkeeping that keeps file offsets across the text left out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from laterank.frames import Kind


class Place(NamedTuple):
    """Where a line starts in its file."""

    offset: int
    line: int

    def later(self, index: int) -> "Place":
        """The place of a further message on the same line. Rows are keyed by offset, so each needs its own."""
        return Place(self.offset + index, self.line)


@dataclass(frozen=True)
class Piece:
    """The text and runs of a `laterank.frames.Chunk`."""

    kind: Kind
    text: bytes
    runs: list[tuple[int, int, int]]


@dataclass
class Sifted:
    pieces: list[Piece] = field(default_factory=list)
    # (offset, reason) for NCCL text that is damaged. It stays on the node: other text may be mixed in.
    refusals: list[tuple[int, str]] = field(default_factory=list)
    # Line feeds consumed.
    lines: int = 0
    last_ts_us: int | None = None
    writers: set[tuple[str, int]] = field(default_factory=set)


class _Draft:
    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self.runs: list[tuple[int, int, int]] = []
        self.size_bytes = 0
        self.next_place = (-1, -1)


class Collector:
    """Gathers one call's output into at most one piece of each kind."""

    def __init__(self) -> None:
        self.sifted = Sifted()
        self._drafts: dict[Kind, _Draft] = {"debug": _Draft(), "inspector": _Draft()}

    def keep(self, kind: Kind, text: bytes | memoryview, place: Place, lines: int = 1) -> None:
        draft = self._drafts[kind]
        offset, line = place
        if place != draft.next_place:
            draft.runs.append((draft.size_bytes, offset, line))
        draft.parts.append(text)
        draft.size_bytes += len(text)
        draft.next_place = (offset + len(text), line + lines)

    def refuse(self, place: Place, reason: str) -> None:
        self.sifted.refusals.append((place.offset, reason))

    def saw_time(self, ts_us: int) -> None:
        self.sifted.last_ts_us = max(ts_us, self.sifted.last_ts_us or 0)

    def close(self, lines: int) -> Sifted:
        self.sifted.lines = lines
        self.sifted.pieces = [
            Piece(kind, b"".join(draft.parts), draft.runs)
            for kind, draft in self._drafts.items()
            if draft.parts
        ]
        return self.sifted
