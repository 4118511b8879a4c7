"""A message as it was read from Kafka. `doctor` reads some on GPU nodes, so this needs no library."""

from typing import NamedTuple


class Record(NamedTuple):
    topic: str
    partition: int
    offset: int
    append_ms: int
    value: bytes
    key: bytes | None = None
