"""An empty embedded store, and rows to put in it."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

from laterank.sinks.options import StoreOptions
from laterank.sinks.store import open_store
from laterank.tables import NAME, SCHEMAS, TIME

SOME_TIME = datetime(2026, 3, 2, 10, 0, tzinfo=UTC)


@pytest.fixture
def db(tmp_path):
    """The value of --db for the `store` fixture."""
    return str(tmp_path / "db")


@pytest.fixture
def store(db):
    """Commands that are given `db` reach it too, from this process or from another."""
    with open_store(StoreOptions(db=db), create=True, hold=True) as opened:
        yield opened


def _filler(field):
    if field.name in ("detail", "evidence"):
        return "{}"
    if pa.types.is_list(field.type):
        return []
    return {NAME: field.name, pa.string(): field.name, TIME: SOME_TIME, pa.bool_(): False}.get(field.type, 1)


def table_of(name, *rows):
    """Dicts as a table of SCHEMAS. A required column that a row leaves out gets a plain filler."""
    schema = SCHEMAS[name]
    unknown = {key for row in rows for key in row} - set(schema.names)
    assert not unknown, f"{name} has no column {unknown}"
    fillers = {field.name: _filler(field) for field in schema if not field.nullable}
    return pa.Table.from_pylist([fillers | row for row in rows], schema)


def put(store, name, *rows):
    store.insert(name, table_of(name, *rows))
