"""ClickHouse inside this process, on a folder that the caller has locked."""

import os
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import chdb
import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from laterank.errors import Unavailable
from laterank.sinks.backend import DATABASE, INSERT_SETTINGS, Query, client_parameters, explain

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
    <max_thread_pool_free_size>16</max_thread_pool_free_size>
    <merges_mutations_memory_usage_soft_limit>268435456</merges_mutations_memory_usage_soft_limit>
</clickhouse>"""
# Formats whose blocks may be laid end to end. Arrow streams are told apart again by their reader.
_BLOCKWISE = {"arrowstream", "csv", "tsv", "tabseparated", "jsoneachrow", "native", "rowbinary"}
_CHUNK_BYTES = 1 << 20
_IDLE_CLIENTS = 4

_Settings = tuple[tuple[str, str], ...]


@contextmanager
def _nameless_file(suffix_hint: str) -> Iterator[tuple[IO[bytes], str]]:
    """A file that vanishes with the process, however that ends, and the path at which the engine finds it."""
    in_memory = hasattr(os, "memfd_create")
    with os.fdopen(os.memfd_create(suffix_hint), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        yield file, f"/dev/fd/{file.fileno()}"


class Engine:
    database = DATABASE

    def __init__(self, path: str, name: str) -> None:
        """`path` is free of the characters that chDB's connection string gives a meaning."""
        self.name = name
        self._path = f"file:{path}"
        self._changed = threading.Condition()
        self._busy = 0
        self._closed = False
        # Settings stick to a client, and changing them costs more than a small query.
        self._idle: list[tuple[_Settings, Client]] = []
        config = f"{path}/engine.xml"
        with self._explained():
            with open(config, "w") as file:  # noqa: PTH123
                file.write(_CONFIG)
            # The engine lives as long as one connection does.
            self._anchor = chdb.connect(f"{self._path}?config-file={config}")
            self._anchor.query(f"CREATE DATABASE IF NOT EXISTS {DATABASE}")

    @contextmanager
    def _explained(self, *, inserting: bool = False) -> Iterator[None]:
        try:
            yield
        except (ClickHouseError, chdb.ChdbError, RuntimeError, OSError) as error:
            raise explain(str(error), self.name, inserting=inserting) from None

    @contextmanager
    def _in_use(self, *, inserting: bool = False) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise Unavailable(f"the store {self.name} was closed.")
            self._busy += 1
        try:
            with self._explained(inserting=inserting):
                yield
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    @contextmanager
    def _client(self, settings: dict[str, str], *, reusable: bool = True) -> Iterator[Client]:
        key = tuple(settings.items())
        with self._changed:
            found = next((entry for entry in self._idle if entry[0] == key), None)
            if found:
                self._idle.remove(found)
        client = found[1] if found else self._connect(settings)
        try:
            yield client
        finally:
            with self._changed:
                if reusable:
                    self._idle.append((key, client))
                else:
                    client.close()
                if len(self._idle) > _IDLE_CLIENTS:
                    self._idle.pop(0)[1].close()

    def _connect(self, settings: dict[str, str]) -> Client:
        return clickhouse_connect.get_client(
            interface="chdb", path=self._path, database=DATABASE, settings=settings
        )

    def run(self, query: Query) -> Generator[bytes, None, None]:
        settings = query.settings if query.write else query.settings | {"readonly": "2"}
        with self._in_use():
            if query.streaming and query.format and query.format.lower() in _BLOCKWISE:
                yield from self._blocks(query, settings)
                return
            with self._client(settings) as client:
                result = client.raw_query(query.sql, client_parameters(query), fmt=query.format)
        yield result

    def _blocks(self, query: Query, settings: dict[str, str]) -> Iterator[bytes]:
        # clickhouse-connect would collect an Arrow result whole.
        with chdb.connect(self._path) as connection:
            connection.query(f"USE {DATABASE}")
            for key, value in settings.items():
                connection.query(f"SET {key} = {{value:String}}", params={"value": value})
            with connection.send_query(query.sql, query.format, params=query.parameters) as blocks:
                for block in blocks:
                    yield block.bytes()

    def insert(self, table: str, columns: Sequence[str], arrow_stream: bytes) -> None:
        # The client's own insert goes through a named temporary file, which a kill would leave behind.
        with self._in_use(inserting=True), _nameless_file("insert") as (file, path):
            file.write(arrow_stream)
            file.seek(0)
            with self._client(INSERT_SETTINGS) as client:
                client.raw_query(
                    f"INSERT INTO {table} ({', '.join(columns)}) FROM INFILE '{path}' FORMAT ArrowStream"
                )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._busy, timeout=5)
            for _, client in self._idle:
                client.close()
            self._idle.clear()
            self._anchor.close()
