"""The queue from Faust's event loop to the thread that runs the stages, bounded in bytes."""

import threading
from collections import deque
from collections.abc import Callable

from laterank.transport.record import Record

# What a message costs besides its value, so that a flood of tiny ones is bounded too.
_OVERHEAD_BYTES = 1024

# Work for the stages' thread, such as saving the state before a rebalance.
Command = Callable[[], None]


class Inbox:
    def __init__(self, limit_bytes: int = 16 << 20) -> None:
        self._limit_bytes = limit_bytes
        self._size_bytes = 0
        self._items: deque[Record | Command] = deque()
        self._changed = threading.Condition()

    def offer(self, record: Record) -> bool:
        """False if there is no room now."""
        with self._changed:
            if self._size_bytes >= self._limit_bytes:
                return False
            self._size_bytes += len(record.value) + _OVERHEAD_BYTES
            self._items.append(record)
            self._changed.notify()
            return True

    def interrupt(self, command: Command) -> None:
        """Drops the waiting records, which a rebalance delivers again, so that the command is not delayed."""
        with self._changed:
            self._items = deque([*(item for item in self._items if not isinstance(item, Record)), command])
            self._size_bytes = 0
            self._changed.notify()

    def take(self, timeout_s: float) -> Record | Command | None:
        with self._changed:
            if not self._items and not self._changed.wait_for(lambda: self._items, timeout_s):
                return None
            item = self._items.popleft()
            if isinstance(item, Record):
                self._size_bytes -= len(item.value) + _OVERHEAD_BYTES
            return item
