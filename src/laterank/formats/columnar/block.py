"""The working memory of the fast paths. It is reused, because new pages cost more than the parsing."""

from functools import cache
from typing import Self

import numpy as np
from stringzilla import find, translate

from laterank.formats.columnar.buffers import Array

# Large enough that the work for each distinct head and shape is negligible.
BLOCK_BYTES = 4 * 1024 * 1024
# Passes over every byte go tile by tile, so that all but the first find it in the CPU's cache.
_TILE_BYTES = 128 * 1024
# Numbers are read through windows, which may reach this far beyond the text.
_MARGIN = 32
# One lookup in such a table is several times faster than numpy's comparisons.
_TO_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
_ZERO_OR_ONE = bytes.maketrans(b"23456789", b"1" * 8)


@cache
def _to_mask(letter: bytes) -> bytes:
    return bytes(byte in letter + b"\n" for byte in range(256))


class Block:
    def __init__(self) -> None:
        self._memory = np.zeros((2, 0), np.uint8)
        # A copy of whole lines between two margins, which a reader may write on.
        self.text: Array = self._memory[0]
        # The text with every digit made 0: equal for lines that differ only in their numbers' values.
        self.shape: Array = self._memory[1]
        # What to add to a position in the block to get the position in the whole text.
        self.base = 0

    def fill(self, parts: list[memoryview], base: int) -> Self:
        size = sum(map(len, parts)) + 2 * _MARGIN
        if size > self._memory.shape[1]:
            self._memory = np.zeros((2, size + size // 4), np.uint8)
        self.text, self.shape = self._memory[:, :size]
        target, start = self.text.data, _MARGIN
        for part in parts:
            target[start : start + len(part)] = part
            start += len(part)
        self.text[start:] = 0
        self.base = base - _MARGIN
        return self

    def scan(self, letter: bytes) -> tuple[Array, Array, Array]:
        """Makes `shape`, and finds every occurrence of this letter and of the line feed.

        Returns their positions, the index of each line feed among them, and the start of each line.
        """
        found, to_mask = [], _to_mask(letter)
        for start in range(0, len(self.text), _TILE_BYTES):
            text = self.text[start : start + _TILE_BYTES].data
            found.append(np.frombuffer(translate(text, to_mask), bool).nonzero()[0] + start)
            self.shape.data[start : start + len(text)] = translate(text, _TO_SHAPE)
        hits = np.concatenate(found)
        feeds = np.flatnonzero(self.text[hits] == ord("\n"))
        return hits, feeds, np.concatenate(([_MARGIN], hits[feeds[:-1]] + 1))

    def leading_zeros(self) -> Array:
        """Where a colon is followed by a 0 and another digit."""
        found = []
        for start in range(0, len(self.text), _TILE_BYTES):
            tile = translate(self.text[start : start + _TILE_BYTES + 2].data, _ZERO_OR_ONE)
            for wrong in (b":00", b":01"):
                at = -1
                while (at := find(tile, wrong, at + 1)) >= 0:
                    found.append(start + at)
        return np.array(found, np.intp)
