"""Several processes on one embedded store."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from laterank.model.defaults import STORE_MARKER
from laterank.model.errors import BadInput, NewerFormat, Unavailable
from laterank.store.client import open_store
from laterank.store.relay import SOCKET_NAME
from laterank.store.store_options import StoreOptions
from tests.support.store import holder, put, table_of
from tests.support.waiting import wait_until


def start_sql(db, query):
    command = [sys.executable, "-m", "laterank", "sql", "--db", str(db), "--format", "TSV", query]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def count(store, view):
    return store.rows(f"SELECT count() AS n FROM {view}")[0]["n"]


@pytest.mark.parametrize("name", ["plain", "a?b=c&d %41 'q' {x}* é#\n", "long-" * 40, ":memory:"])
def test_another_process_is_answered_whatever_the_folder_is_called(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with open_store(StoreOptions(db=name), create=True, hold=True) as store:
        put(store, "jobs", {"job": "j"})
        assert start_sql(tmp_path / name, "SELECT job FROM jobs").communicate() == ("j\n", "")
        assert stat.S_IMODE((tmp_path / name / SOCKET_NAME).stat().st_mode) == 0o600
    assert [path.name for path in tmp_path.iterdir()] == [name]
    moved = (tmp_path / name).rename(tmp_path / "moved")
    with open_store(StoreOptions(db=str(moved))) as store:
        assert count(store, "jobs") == 1


@pytest.mark.parametrize("hold", [False, True])
def test_a_short_command_is_waited_for(db, hold):
    def use():
        with open_store(StoreOptions(db=db), hold=hold) as store:
            return count(store, "jobs")

    with ThreadPoolExecutor(1) as pool:
        with holder(db, hold=False):
            waiter = pool.submit(use)
            assert not wait([waiter], timeout=0.3).done
        assert waiter.result() == 0


def test_processes_that_start_at_once_make_one_store(db):
    def start(_):
        with holder(db) as process:
            pass
        return process.returncode

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(start, range(3))) == [0, 0, 0]


@pytest.mark.parametrize("killed", [False, True])
def test_whoever_is_left_takes_over(db, killed):
    with holder(db) as first, open_store(StoreOptions(db=db), hold=True) as store:
        put(store, "jobs", {"job": "through the socket"})
        first.kill() if killed else first.stdin.close()
        put(store, "jobs", {"job": "afterwards"})
        first.wait()
        assert count(store, "jobs") == 2
        assert start_sql(db, "SELECT count() FROM jobs").communicate() == ("2\n", "")


def test_a_result_that_was_cut_short_is_an_error(db):
    with holder(db) as process, open_store(StoreOptions(db=db)) as store:
        batches = store.batches("SELECT number FROM system.numbers")
        next(batches)
        process.kill()
        with pytest.raises(Unavailable, match="ended during the query"):
            list(batches)


def test_an_interrupted_query_stops_in_the_holder(store, db):
    def running():
        return count(store, "system.processes WHERE query LIKE '%sleepEach' || 'Row%'")

    endless = "SELECT sum(sleepEachRow(0.01)) FROM system.numbers SETTINGS max_block_size = 1"
    client = start_sql(db, endless)
    wait_until(running, "the query to start")
    client.send_signal(signal.SIGINT)
    assert client.communicate() == ("", "")
    wait_until(lambda: not running(), "the query to stop")


_WRITER = """
import itertools, sys
from laterank.store.store_options import StoreOptions
from laterank.store.client import open_store
from tests.support.store import put
with open_store(StoreOptions(db=sys.argv[1]), create=True) as store:
    for n in itertools.count(1):
        put(store, "rejects", {"offset": n})
        print(n, flush=True)
"""


def test_a_kill_loses_no_acknowledged_insert_and_leaves_no_file(db, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(
        [sys.executable, "-c", _WRITER, db], stdout=subprocess.PIPE, env=environment
    ) as writer:
        while int(writer.stdout.readline()) < 20:
            pass
        writer.kill()
        acknowledged = 20 + len(writer.stdout.readlines())
    with open_store(StoreOptions(db=db)) as store:
        assert count(store, f"rejects WHERE offset <= {acknowledged}") == acknowledged
        unsynced = (
            "system.tables WHERE name LIKE 'stored%' AND engine_full NOT LIKE '%fsync_after_insert = 1%'"
        )
        assert count(store, unsynced) == 0
    assert not list(temporary.iterdir())


def test_too_many_parts_is_worth_a_retry(store):
    store.execute("ALTER TABLE stored_jobs MODIFY SETTING parts_to_throw_insert = 2")
    store.execute("SYSTEM STOP MERGES stored_jobs")
    put(store, "jobs", {"job": "a"})
    put(store, "jobs", {"job": "b"})
    with pytest.raises(Unavailable, match="TOO_MANY_PARTS"):
        put(store, "jobs", {"job": "c"})


def test_a_newer_folder_is_refused_untouched(db):
    with open_store(StoreOptions(db=db), create=True):
        pass
    Path(db, STORE_MARKER).write_text("999\n")

    def listing():
        return {path: path.lstat().st_mtime_ns for path in Path(db).rglob("*")}

    before = listing()
    with pytest.raises(NewerFormat, match="Upgrade"), open_store(StoreOptions(db=db), create=True):
        pass
    assert listing() == before


def test_what_is_not_a_store_is_left_alone(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "file").touch()
    for name, create, message in [
        ("missing", False, "there is no store"),
        ("file", True, "is a file"),
        ("file/below", True, "cannot use"),
        (".", True, "already holds 'tmp'"),
    ]:
        with (
            pytest.raises(BadInput, match=message),
            open_store(StoreOptions(db=str(tmp_path / name)), create=create),
        ):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "tmp"]


def test_a_large_insert_keeps_each_rows_names_and_makes_one_part(store):
    # The engine reads it in several batches, whose dictionaries differ.
    pieces = [
        table_of(
            "collectives", *({"host": f"h{(piece + n) % 7}", "pid": (piece + n) % 7} for n in range(3))
        ).take(np.arange(30_000) % 3)
        for piece in range(4)
    ]
    store.insert("collectives", pa.concat_tables(pieces))
    assert store.rows(
        "SELECT count() AS n, countIf(host = concat('h', pid)) AS right, uniqExact(_part) AS parts "
        "FROM stored_collectives"
    ) == [{"n": 120_000, "right": 120_000, "parts": 1}]
