"""Which tables `run` stores when its buffer is full."""

import pytest

from laterank.local.pipeline import pop_due
from laterank.store.row_buffer import RowBuffer
from tests.support.store import table_of


@pytest.mark.parametrize(
    ("other", "records", "finished", "waits"),
    [
        ("scores", 100, False, True),
        ("scores", 100, True, False),
        ("scores", 1, False, False),
        ("incidents", 100, False, False),
        ("agents", 100, False, False),
    ],
)
def test_small_tables_wait_only_while_nobody_needs_them(other, records, finished, waits):
    buffer = RowBuffer()
    buffer.add({"collectives": table_of("collectives", *[{}] * records), other: table_of(other, {})})
    due = pop_due(buffer, finished)
    assert set(due.sizes_bytes) == ({"collectives"} if waits else {"collectives", other})
    assert set(buffer.sizes_bytes) == ({other} if waits else set())
