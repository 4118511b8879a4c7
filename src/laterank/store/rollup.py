"""Rolls up the windows that are older than `--keep-detail-days`, except around incidents.

1. One insert writes a series' rolled-up row, and hides each of its windows. It is a single part, which
   ClickHouse stores whole or not at all, so the views never show both, or neither.
2. The hidden windows are deleted.
3. On a later day, when none of them is left, the rows that hid them are deleted.

The rows alone say which step is due, and each step can be repeated. So any number of processes may do this at
once, and die at any point. `final_windows` keeps replays away from the windows in question.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from laterank.store.client import Store
from laterank.store.retention import DETAIL_DAYS, save_setting, setting
from laterank.store.rolled_tables import BUCKET, HIDDEN, ROLLED, ROLLED_TABLES

# Each insert is held in memory whole, at about 300 bytes a row.
_INSERT_ROWS = 500_000
# ClickHouse takes 128 KiB for a parameter over HTTP.
_PARAMETER_BYTES = 100_000
_DONE_UNTIL = "rolled_until_s"
_PLAN = f"""SELECT toInt64(toStartOfDay(now())) - 86400 * nullIf({DETAIL_DAYS}, 0) AS cutoff_s,
    {setting(_DONE_UNTIL)} AS done_s"""
# Full detail stays for at least 15 minutes on each side of an incident's onset, opening and end.
_AROUND_INCIDENTS = """
SELECT job, toStartOfTenMinutes(edge + toIntervalSecond(shift_s)) FROM stored_incidents FINAL
ARRAY JOIN [onset_at, opened_at, ifNull(ended_at, updated_at), ifNull(resolved_at, updated_at)] AS edge
ARRAY JOIN [-900, -300, 300, 900] AS shift_s"""
_IS_OLD = "stored_at < toDateTime({cutoff_s:Int64}, 'UTC')"
_ANY_OLD = " UNION ALL ".join(
    f"(SELECT 1 FROM stored_{name} WHERE {_IS_OLD} LIMIT 1)" for name in ROLLED_TABLES
)


class _Bucket(NamedTuple):
    """Ten minutes of one job."""

    job: str
    start_s: int
    # Hidden or not. With none, only the rows that hid them are left.
    windows: int


def _among(parameter: str) -> str:
    return f"(job, {BUCKET}) IN {{{parameter}:Array(Tuple(String, DateTime('UTC')))}}"


def _keys(buckets: Sequence[_Bucket]) -> list[tuple[str, int]]:
    return [(each.job, each.start_s) for each in buckets]


def roll_up(
    store: Store, stop: threading.Event | None = None, *, quorum: str = "0", wait: bool = False
) -> None:
    """Costs one small query, except for the first call of a day. With `wait`, the deleting is awaited too."""
    [plan] = store.rows(_PLAN)
    if (cutoff_s := plan["cutoff_s"]) in (None, plan["done_s"]):
        return
    # A new store has none, which costs far less to find out than what is due.
    for table in ROLLED_TABLES if store.rows(_ANY_OLD, {"cutoff_s": cutoff_s}) else ():
        for batch in _batches(_due(store, table, cutoff_s), _PARAMETER_BYTES, _parameter_bytes):
            filled = [each for each in batch if each.windows]
            for part in _batches(filled, _INSERT_ROWS, lambda each: each.windows):
                shares = -(-sum(each.windows for each in part) // _INSERT_ROWS)
                for share in range(shares):
                    if stop and stop.is_set():
                        return
                    parameters = {"buckets": _keys(part), "cutoff_s": cutoff_s}
                    store.execute(_insertion(table, quorum), parameters | {"share": share, "shares": shares})
            store.execute(
                f"""ALTER TABLE stored_{table} DELETE
                WHERE (version < {ROLLED} AND {_IS_OLD} AND {_among("filled")})
                    OR (version = {HIDDEN} AND {_among("emptied")})
                SETTINGS mutations_sync = {int(wait)}""",
                {
                    "cutoff_s": cutoff_s,
                    "filled": _keys(filled),
                    "emptied": _keys([each for each in batch if not each.windows]),
                },
            )
    store.execute(save_setting(_DONE_UNTIL, cutoff_s))


def _due(store: Store, table: str, cutoff_s: int) -> list[_Bucket]:
    """A bucket waits until all its rows are old, by their own time and by when they were stored."""
    rows = store.rows(
        f"""SELECT job, toInt64({BUCKET}) AS start_s, countIf(version < {ROLLED}) AS windows
        FROM stored_{table}
        WHERE window_start < toDateTime({{cutoff_s:Int64}}, 'UTC')
            AND (version < {ROLLED} OR version = {HIDDEN})
            AND (job, {BUCKET}) NOT IN ({_AROUND_INCIDENTS})
        GROUP BY job, start_s HAVING min({_IS_OLD}) ORDER BY start_s, job""",
        {"cutoff_s": cutoff_s},
    )
    return [_Bucket(**row) for row in rows]


def _parameter_bytes(bucket: _Bucket) -> int:
    return len(ascii(bucket.job)) + 16


def _batches(
    buckets: Sequence[_Bucket], limit: int, size_of: Callable[[_Bucket], int]
) -> Iterator[list[_Bucket]]:
    batch, size = list[_Bucket](), 0
    for bucket in buckets:
        if batch and size + size_of(bucket) > limit:
            yield batch
            batch, size = [], 0
        batch.append(bucket)
        size += size_of(bucket)
    if batch:
        yield batch


def _insertion(name: str, quorum: str) -> str:
    table = ROLLED_TABLES[name]
    apart, merged = table.kept_apart(name), table.merged | {"window_end": "max(t.window_end)"}
    # The retention counts on from when the windows were stored.
    merged |= {"stored_at": "max(t.stored_at)"}
    groups = [*apart, BUCKET, *(f"{column} IS NULL" for column in table.sometimes_unknown)]
    return f"""
    INSERT INTO stored_{name} ({", ".join([*apart, *merged])}, window_start, version)
    SELECT {", ".join([*apart, *(f"all_{column}" for column in merged)])},
        start, if(start = first_start, {ROLLED} + watched_us, {HIDDEN})
    FROM (
        SELECT {", ".join([*apart, *(f"{sql} AS all_{column}" for column, sql in merged.items())])},
            groupArray(window_start) AS starts, min(window_start) AS first_start,
            sum(dateDiff('microsecond', window_start, window_end)) AS watched_us
        FROM stored_{name} AS t FINAL
        WHERE {_among("buckets")} AND version < {ROLLED} AND {_IS_OLD}
            AND cityHash64({", ".join(f"ifNull(toString({each}), '')" for each in table.series)})
                % {{shares:UInt32}} = {{share:UInt32}}
        GROUP BY {", ".join(groups)}
    ) ARRAY JOIN starts AS start
    -- The first three make it one part.
    SETTINGS min_insert_block_size_rows = {2**40}, min_insert_block_size_bytes = {2**40},
        max_insert_threads = 1, async_insert = 0, insert_deduplicate = 0, insert_quorum = '{quorum}'"""
