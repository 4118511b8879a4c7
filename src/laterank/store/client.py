"""The store's client. It works alike on a ClickHouse server and on an embedded store's folder."""

import re
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from laterank.model.tables import ALERT_SCHEMAS, SCHEMAS, TIME
from laterank.store.arrow import conform, read_batches, to_dicts
from laterank.store.backend import READ_SETTINGS, Backend, Query
from laterank.store.final_windows import FinalWindows
from laterank.store.migrate import migrate
from laterank.store.retention import apply_retention
from laterank.store.rolled_tables import ROLLED_TABLES
from laterank.store.statements import bind, is_select, single_read
from laterank.store.store_options import StoreOptions

Parameters = Mapping[str, Any] | None
_SECONDS_TYPE = re.compile(r"((Nullable|LowCardinality)\()*DateTime\b")


class Store:
    """Thread-safe. A wrong query raises BadInput; a store that cannot answer now raises Unavailable."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._final = FinalWindows(self.query)
        # How many rows this object has written to each table.
        self.inserted_rows: Counter[str] = Counter()
        # The folder as it was given, or the URL without its secrets.
        self.name = backend.name
        # A value for --db that works from any working directory.
        self.location = self.name if "://" in self.name else str(Path(self.name).expanduser().absolute())

    def insert(self, table: str, rows: pa.Table) -> None:
        """Returns once the rows are on disk. Inserting them again changes nothing."""
        if rows.num_rows:
            rows = conform(rows, (SCHEMAS | ALERT_SCHEMAS)[table])
            rows = self._final.leave_out(table, rows) if table in ROLLED_TABLES else rows
        if rows.num_rows:
            self._backend.insert(f"stored_{table}", rows)
            self.inserted_rows[table] += rows.num_rows

    def query(self, sql: str, parameters: Parameters = None, *, timeout_s: float | None = None) -> pa.Table:
        settings = {"max_execution_time": str(timeout_s)} if timeout_s else {}
        result = b"".join(self.output(sql, "ArrowStream", parameters, settings, streaming=False))
        table = pa.ipc.open_stream(result).read_all()
        if pa.uint32() in table.schema.types and is_select(sql):
            # The engine writes a DateTime, as from toStartOfMinute(), as a bare count of seconds.
            described = self.query(f"DESCRIBE ({single_read(sql)}\n)", parameters, timeout_s=timeout_s)
            for at, kind in enumerate(described["type"].to_pylist()):
                if _SECONDS_TYPE.match(kind) and table.field(at).type == pa.uint32():
                    times = table[at].cast(pa.int64()).cast(pa.timestamp("s", "UTC")).cast(TIME)
                    table = table.set_column(at, table.field(at).name, times)
        return table

    def rows(
        self, sql: str, parameters: Parameters = None, *, timeout_s: float | None = None
    ) -> list[dict[str, Any]]:
        return to_dicts(self.query(sql, parameters, timeout_s=timeout_s))

    def batches(self, sql: str, parameters: Parameters = None) -> Iterator[pa.RecordBatch]:
        with closing(self.output(sql, "ArrowStream", parameters)) as chunks:
            yield from read_batches(chunks)

    def output(
        self,
        sql: str,
        output_format: str,
        parameters: Parameters = None,
        settings: Mapping[str, str] | None = None,
        *,
        streaming: bool = True,
    ) -> Generator[bytes, None, None]:
        """The result of a read-only query, in one of ClickHouse's formats."""
        sql = single_read(sql)
        bound = bind(sql, parameters or {})
        return self._backend.run(
            Query(sql, output_format, bound, {**READ_SETTINGS, **(settings or {})}, streaming=streaming)
        )

    def execute(self, statement: str, parameters: Parameters = None) -> bytes:
        """Runs one statement, which may change the store."""
        bound = bind(statement, parameters or {})
        return b"".join(self._backend.run(Query(statement, None, bound, READ_SETTINGS, write=True)))


@contextmanager
def open_store(options: StoreOptions, *, create: bool = False, hold: bool = False) -> Iterator[Store]:
    """`create` makes a missing store. With `hold`, this process serves the folder to other processes."""
    backend: Backend
    if options.db_is_server:
        from laterank.store.http_backend import Server

        backend = Server(options)
    else:
        from laterank.store.folder import Folder

        backend = Folder.open(options.db, create=create, hold=hold)
    with closing(backend):
        # A folder that opened is a store, even if the process that made it died before creating a table.
        migrate(backend, create=create or not options.db_is_server)
        apply_retention(backend, options)
        yield Store(backend)
