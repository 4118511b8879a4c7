"""The working memory of the fast paths. It is reused, because new pages cost more than the parsing."""

from typing import Self

import numpy as np

from laterank.formats.columnar.buffers import Array

# Each block costs as much as a thousand lines do, but a larger one no longer stays in the CPU's cache.
BLOCK_BYTES = 3 * 1024 * 1024
# Passes over every byte go tile by tile, so that all but the first find it in the CPU's cache.
_TILE_BYTES = 128 * 1024
# Numbers are read through windows, which may reach this far beyond the text.
_MARGIN = 32


class Block:
    def __init__(self) -> None:
        self._memory = np.zeros(0, np.uint8)
        # A copy of whole lines between two margins, which a reader may write on.
        self.text: Array = self._memory
        # What to add to a position in the block to get the position in the whole text.
        self.base = 0

    def fill(self, parts: list[memoryview], base: int) -> Self:
        size = sum(map(len, parts)) + 2 * _MARGIN
        if size > len(self._memory):
            self._memory = np.zeros(size + size // 4, np.uint8)
        self.text = self._memory[:size]
        target, start = self.text.data, _MARGIN
        for part in parts:
            target[start : start + len(part)] = part
            start += len(part)
        self.text[start:] = 0
        self.base = base - _MARGIN
        return self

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
        hits = np.concatenate(found)
        feeds = np.flatnonzero(self.text.take(hits) == ord("\n"))
        return hits, feeds, np.concatenate(([_MARGIN], hits[feeds[:-1]] + 1))
