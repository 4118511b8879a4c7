"""The working memory of the fast paths. It is reused, because new pages cost more than the parsing."""

import re
from typing import Self

import numpy as np

from laterank.formats.columnar.buffers import Array

# Each block costs as much as a thousand lines do, but a larger one no longer stays in the CPU's cache.
BLOCK_BYTES = 3 * 1024 * 1024
# Passes over every byte go tile by tile, so that all but the first find it in the CPU's cache.
_TILE_BYTES = 128 * 1024
# Numbers are read through windows, which may reach this far beyond the text.
_MARGIN = 32
_LINE = re.compile(rb".*\n")
_LOWEST_BIT = np.array([(bits & -bits).bit_length() - 1 for bits in range(256)])


class Block:
    def __init__(self) -> None:
        self._memory = np.zeros(0, np.uint8)
        # A copy of whole lines between two margins, which a reader may write on.
        self.text: Array = self._memory
        # What to add to a position in the block to get the position in the whole text.
        self.base = 0

    @property
    def end(self) -> int:
        """The position after the last line."""
        return len(self.text) - _MARGIN

    def fill(self, parts: list[memoryview], base: int) -> Self:
        size = sum(map(len, parts)) + 2 * _MARGIN
        if size > len(self._memory):
            self._memory = np.zeros(size + size // 4, np.uint8)
        self.text = self._memory[:size]
        target, start = self.text.data, _MARGIN
        for part in parts:
            target[start : start + len(part)] = part
            start += len(part)
        # Like every other line, the first follows a line feed.
        self.text[_MARGIN - 1], self.text[start:] = ord("\n"), 0
        self.base = base - _MARGIN
        return self

    def find_spaced(self, letter: bytes) -> Array:
        """The positions of a letter. One that follows another by less than eight bytes may be left out.

        Searching eight bytes at a time, and for no line feeds, is quicker than `scan`.
        """
        tiles = (self.text[start : start + _TILE_BYTES] for start in range(0, len(self.text), _TILE_BYTES))
        bits = np.concatenate([np.packbits(tile == ord(letter), bitorder="little") for tile in tiles])
        eights = (bits != 0).nonzero()[0]
        positions: Array = eights * 8 + _LOWEST_BIT.take(bits.take(eights))
        return positions

    def lines_outside(self, starts: Array, ends: Array) -> Array:
        """Where all other lines than these start, in the whole text."""
        gap_starts, gap_ends = np.append(_MARGIN, ends), np.append(starts, self.end)
        gaps = np.array([gap_starts, gap_ends])[:, gap_starts < gap_ends].T.tolist()
        found = [line.start() for start, end in gaps for line in _LINE.finditer(self.text.data, start, end)]
        return np.array(found, np.int64) + self.base

    def scan(self, letter: bytes) -> tuple[Array, Array, Array]:
        """Finds every occurrence of this letter and of the line feed.

        Returns their positions, the index of each line feed among them, and the start of each line.
        """
        found = []
        for start in range(0, len(self.text), _TILE_BYTES):
            tile = self.text[start : start + _TILE_BYTES]
            is_hit = tile == ord(letter)
            is_hit |= tile == ord("\n")
            found.append(is_hit.nonzero()[0] + start)
        hits = np.concatenate(found)[1:]
        feeds = np.flatnonzero(self.text.take(hits) == ord("\n"))
        return hits, feeds, np.concatenate(([_MARGIN], hits[feeds[:-1]] + 1))
