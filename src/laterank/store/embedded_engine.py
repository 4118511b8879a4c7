"""ClickHouse inside this process, on a folder that the caller has locked."""

import os
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlencode

import chdb
import pyarrow as pa

from laterank.model.errors import Unavailable
from laterank.store.arrow import join_streams, write_stream
from laterank.store.backend import DATABASE, INSERT_SETTINGS, Query, explain
from laterank.store.statements import is_select

# The defaults suit a server that has a machine to itself.
_CONFIG = """<clickhouse>
    <mark_cache_size>33554432</mark_cache_size>
    <index_mark_cache_size>0</index_mark_cache_size>
    <uncompressed_cache_size>0</uncompressed_cache_size>
    <query_condition_cache_size>0</query_condition_cache_size>
    <compiled_expression_cache_size>0</compiled_expression_cache_size>
    <background_pool_size>2</background_pool_size>
    <background_merges_mutations_concurrency_ratio>16</background_merges_mutations_concurrency_ratio>
    <background_schedule_pool_size>4</background_schedule_pool_size>
    <!-- An insert wakes its table's merges. Without these, every table also looks again and again. -->
    <background_processing_pool_thread_sleep_seconds_if_nothing_to_do>
        5
    </background_processing_pool_thread_sleep_seconds_if_nothing_to_do>
    <background_streaming_processing_pool_thread_sleep_seconds_if_nothing_to_do>
        5
    </background_streaming_processing_pool_thread_sleep_seconds_if_nothing_to_do>
    <max_parts_cleaning_thread_pool_size>2</max_parts_cleaning_thread_pool_size>
    <memory_worker_period_ms>1000</memory_worker_period_ms>
    <max_thread_pool_free_size>16</max_thread_pool_free_size>
    <merges_mutations_memory_usage_soft_limit>268435456</merges_mutations_memory_usage_soft_limit>
    <merge_tree><min_level_for_wide_part>1</min_level_for_wide_part></merge_tree>
</clickhouse>"""
# Formats whose blocks can be concatenated. Arrow's need `join_streams` for that.
_BLOCKWISE = {"arrowstream", "csv", "tsv", "tabseparated", "jsoneachrow", "native", "rowbinary"}
_CHUNK_BYTES = 1 << 20
# The engine joins an insert's batches into one part. Small ones spare both sides a copy of all the rows.
_INSERT_BATCH_ROWS = 32_768


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("insert"), "w+b")
    return tempfile.TemporaryFile()


class Engine:
    database = DATABASE

    def __init__(self, path: str, name: str) -> None:
        """`path` must hold no character that is special in chDB's connection string."""
        self.name = name
        self._path = path
        self._changed = threading.Condition()
        self._busy = 0
        self._closed = False
        # By table, so that a small insert does not shrink the file of a large one.
        self._idle_writers: dict[str, list[tuple[Any, IO[bytes]]]] = {}
        self._idle_connections: list[Any] = []
        config = Path(path, "engine.xml")
        with self._in_use(internal=True):
            if not config.exists() or config.read_text() != _CONFIG:
                config.write_text(_CONFIG)
            # The engine lives for as long as one connection does.
            self._keepalive = chdb.connect(f"file:{path}?config-file={config}")
            self._keepalive.query(f"CREATE DATABASE IF NOT EXISTS {DATABASE}")

    @contextmanager
    def _in_use(self, *, internal: bool = False) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise Unavailable(f"the store {self.name} was closed.")
            self._busy += 1
        try:
            yield
        except (chdb.ChdbError, RuntimeError, OSError) as error:
            raise explain(str(error), self.name, internal=internal) from None
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def _connect(self, settings: dict[str, str]) -> Any:
        """Not clickhouse-connect, which collects a result whole and takes longer to start than a query."""
        return chdb.connect(f"file:{self._path}?{urlencode(settings | {'database': DATABASE})}")

    @contextmanager
    def _connection(self, settings: dict[str, str]) -> Iterator[Any]:
        """Settings stick to a connection, so only one without any is used again, as by a migration."""
        if settings:
            with self._connect(settings) as connection:
                yield connection
            return
        with self._changed:
            connection = self._idle_connections.pop() if self._idle_connections else self._connect({})
        try:
            yield connection
        finally:
            self._idle_connections.append(connection)

    def run(self, query: Query) -> Generator[bytes, None, None]:
        settings = query.settings if query.write else query.settings | {"readonly": "2"}
        output_format = query.format or "TSV"
        with self._in_use(), self._connection(settings) as connection:
            if not query.streaming:
                yield connection.query(query.sql, output_format, params=query.parameters).bytes()
            elif output_format.lower() in _BLOCKWISE and is_select(query.sql):
                with connection.send_query(query.sql, output_format, params=query.parameters) as blocks:
                    chunks = (block.bytes() for block in blocks)
                    yield from join_streams(chunks) if output_format.lower() == "arrowstream" else chunks
            else:
                yield from self._spooled(connection, query)

    def _spooled(self, connection: Any, query: Query) -> Iterator[bytes]:
        """A format with a header or a footer cannot be streamed, so it waits on disk and not in memory."""
        with tempfile.TemporaryFile(dir=self._path) as file:
            sql = f"{query.sql}\nINTO OUTFILE '/dev/fd/{file.fileno()}' APPEND FORMAT {query.format}"
            try:
                connection.query(sql, params=query.parameters)
            except (chdb.ChdbError, RuntimeError) as error:
                if "SYNTAX_ERROR" in str(error):  # Fail again, so that the error quotes only the user's SQL.
                    connection.query(query.sql, "Null", params=query.parameters)
                raise
            file.seek(0)
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    def insert(self, table: str, rows: pa.Table) -> None:
        """Not chDB's `send_insert`, which reports no error when the table refuses the rows."""
        with self._in_use(internal=True):
            with self._changed:
                # A named temporary file would be left behind by a kill. Ours is reused, since allocating
                # new pages costs more than copying the rows.
                idle = self._idle_writers.setdefault(table, [])
                writer, file = idle.pop() if idle else (None, _memory_file())
            try:
                file.seek(0)
                write_stream(rows, file, _INSERT_BATCH_ROWS)
                file.truncate()
                file.seek(0)
                writer = writer or self._connect(INSERT_SETTINGS)
                target = f"{table} ({', '.join(rows.schema.names)})"
                writer.query(f"INSERT INTO {target} FROM INFILE '/dev/fd/{file.fileno()}' FORMAT ArrowStream")
            finally:
                idle.append((writer, file))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if self._busy:
                self._keepalive.query("KILL QUERY WHERE query_kind = 'Select'")
                self._changed.wait_for(lambda: not self._busy, timeout=2)
            for idle in list(self._idle_writers.values()):
                while idle:
                    for part in filter(None, idle.pop()):
                        part.close()
            while self._idle_connections:
                self._idle_connections.pop().close()
            self._keepalive.close()
