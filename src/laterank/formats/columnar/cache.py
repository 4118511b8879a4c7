"""Remembers the result of validating a text, so that each distinct text is parsed only once."""

from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")
_MAX_BYTES = 96 * 1024 * 1024
_ENTRY_BYTES = 400
# What is not asked for in one to two times this many look-ups is dropped. Each is for a block of lines.
_LOOK_UPS_KEPT = 256


class Cache(Generic[_T]):
    """Forgets the texts of ended jobs, and all of them when it is full. That changes no result."""

    def __init__(self) -> None:
        self._recent: dict[bytes, _T] = {}
        self._older: dict[bytes, _T] = {}
        self._size_bytes = self._look_ups = 0

    def look_up(self, keys: list[bytes], validate: Callable[[int], _T | None]) -> list[_T | None]:
        """`validate` is called with the index of each key that is not known."""
        if self._look_ups >= _LOOK_UPS_KEPT or self._size_bytes > _MAX_BYTES:
            self._older = {} if self._size_bytes > _MAX_BYTES else self._recent
            self._recent, self._size_bytes, self._look_ups = {}, 0, 0
        self._look_ups += 1
        found = list(map(self._recent.get, keys))
        if all(found):
            return found
        for index in [index for index, value in enumerate(found) if value is None]:
            key = keys[index]
            if (value := self._older.pop(key) if key in self._older else validate(index)) is not None:
                found[index] = self._recent[key] = value
                self._size_bytes += len(key) + _ENTRY_BYTES
        return found
