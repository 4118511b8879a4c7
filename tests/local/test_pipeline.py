"""Which tables `run` stores when its buffer is full."""

import pytest

from laterank.local.pipeline import pop_due
from laterank.store.row_buffer import RowBuffer
from tests.support.store import table_of


@pytest.mark.parametrize(
    ("other", "records", "finished", "waited_s", "waits"),
    [
        ("scores", 100, False, 9, True),
        ("scores", 100, True, 0, False),
        ("scores", 1, False, 0, False),
        ("incidents", 100, False, 10, False),
        ("agents", 100, False, 10, False),
    ],
)
def test_small_tables_wait_for_ten_seconds_at_most(other, records, finished, waited_s, waits):
    buffer = RowBuffer()
    buffer.add({"collectives": table_of("collectives", *[{}] * records), other: table_of(other, {})})
    due = pop_due(buffer, finished, waited_s)
    assert set(due.sizes_bytes) == ({"collectives"} if waits else {"collectives", other})
    assert set(buffer.sizes_bytes) == ({other} if waits else set())
