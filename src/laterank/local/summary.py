"""The closing lines of `run`: each job's verdict, and its worst GPUs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from laterank.model.blind_spots import explained
from laterank.model.verdicts import gravest_first
from laterank.model.wording import columns, counted, duration, printable, shell, wrapped
from laterank.store.client import Store
from laterank.store.store_options import StoreOptions

_WORST_GPUS = 5
_MOST_INCIDENTS = 4
# With more jobs than this, only those with an incident get a table.
_FEW_JOBS = 3
# A query costs more than judging a small job does. A server gets fewer: the names are in its URL.
_JOBS_IN_A_URL, _JOBS_IN_A_QUERY = 200, 2000

_ATTEMPTS = """
SELECT job, verdict, gpus, nodes, records, late_records, coverage, gpu_hours_lost, missing, blind_spots,
       dateDiff('millisecond', started_at, updated_at) / 1000 AS seconds
FROM jobs WHERE job IN {jobs:Array(String)} ORDER BY started_at, attempt
"""
_INCIDENTS = """
SELECT job, verdict, summary, onset_at FROM stored_incidents FINAL WHERE job IN {jobs:Array(String)}
ORDER BY gpu_hours_lost DESC
"""
_WORST = """
SELECT job, host, pid, gpu, avgWeighted(score, watched_s) AS mean, max(score) AS peak,
       avgWeighted(coverage, watched_s) AS covered,
       sum(own_us) / 1e6 / sumIf(watched_s, own_us IS NOT NULL) AS own
FROM scores WHERE job IN {jobs:Array(String)} AND score IS NOT NULL
GROUP BY job, attempt, host, pid, slot, gpu ORDER BY mean DESC, host, pid LIMIT {most:UInt32} BY job
"""
_LOGS = """
SELECT job, sumIf(n, kind = 'call') AS calls, sumIf(n, kind = 'reject') AS rejects,
       groupUniqArrayIf(message, kind = 'setting') AS advice
FROM (
    SELECT job, 'call' AS kind, '' AS message, count() AS n FROM %s
    WHERE job IN {jobs:Array(String)} GROUP BY job
    UNION ALL SELECT job, 'reject', '', 1 FROM rejects WHERE job IN {jobs:Array(String)}
    UNION ALL SELECT job, 'setting', message, 1 FROM events
    WHERE job IN {jobs:Array(String)} AND kind = 'setting'
)
GROUP BY job
"""
_NO_LOGS = {"calls": 0, "rejects": 0, "advice": []}
_Rows = list[dict[str, Any]]


def describe_jobs(store: Store, jobs: Sequence[str], options: StoreOptions) -> str:
    attempts, incidents = (_by_job(store, query, jobs) for query in (_ATTEMPTS, _INCIDENTS))
    logs = _logs_by_job(store, jobs)
    worst = _by_job(store, _WORST, [job for job in jobs if incidents[job] or len(jobs) <= _FEW_JOBS])
    parts = [
        "\n".join(_describe(job, attempts[job], next(iter(logs[job]), _NO_LOGS), incidents[job], worst[job]))
        for job in jobs
    ]
    db = () if options.db_is_implied else ("--db", store.location)
    job = ("--", *jobs) if jobs[0].startswith("-") else jobs
    return "\n\n".join(
        [*parts, f"Next: {shell('laterank', 'diagnose', *db, *(job if len(jobs) == 1 else ()))}"]
    )


def _logs_by_job(store: Store, jobs: Sequence[str]) -> dict[str, _Rows]:
    """The view of calls takes eight times as long to count, as it looks for rows that were stored twice."""
    logs = _by_job(store, _LOGS % "stored_calls", jobs)
    are_all_new = sum(row["calls"] for rows in logs.values() for row in rows) == store.inserted_rows["calls"]
    return logs if are_all_new else _by_job(store, _LOGS % "calls", jobs)


def _by_job(store: Store, query: str, jobs: Sequence[str]) -> dict[str, _Rows]:
    found, step = defaultdict(list), _JOBS_IN_A_URL if "://" in store.name else _JOBS_IN_A_QUERY
    for start in range(0, len(jobs), step):
        for row in store.rows(query, {"jobs": list(jobs[start : start + step]), "most": _WORST_GPUS}):
            found[row["job"]].append(row)
    return found


def _describe(job: str, attempts: _Rows, logs: dict[str, Any], incidents: _Rows, worst: _Rows) -> list[str]:
    verdict = min((row["verdict"] for row in attempts), key=gravest_first, default="insufficient_data")
    incidents = sorted(incidents, key=lambda row: gravest_first(row["verdict"]))
    sentences = [
        f"{row['summary']} (From {row['onset_at']:%F %T} UTC.)" for row in incidents[:_MOST_INCIDENTS]
    ]
    if len(incidents) > _MOST_INCIDENTS:
        sentences.append(f"And {counted(len(incidents) - _MOST_INCIDENTS, 'more incident')}.")
    if verdict == "healthy":
        sentences.append("No GPU keeps its peers waiting, and no transfer has slowed.")
    limits = (text for row in attempts for text in [row["missing"], *explained(row["blind_spots"])] if text)
    sentences += dict.fromkeys(limits)
    sentences += [*sorted(logs["advice"])[:1], _what_was_read(attempts, logs)]
    lines = [f"{printable(job)}: {verdict}"]
    for sentence in sentences:
        lines += wrapped(sentence, "  ", "  ")
    return lines + _worst_gpus(worst)


def _what_was_read(attempts: list[dict[str, Any]], logs: dict[str, Any]) -> str:
    def total(column: str) -> Any:
        return sum(row[column] or 0 for row in attempts)

    amounts = [(total("records"), "Inspector record"), (logs["calls"], "logged call")]
    text = "Read " + (" and ".join(counted(*amount) for amount in amounts if amount[0]) or "no calls")
    if total("gpus"):
        text += f" from {counted(total('gpus'), 'GPU')}"
        hosts = f" on {counted(total('nodes'), 'host')}" if total("nodes") else ""
        text += f" in {len(attempts)} attempts" if len(attempts) > 1 else hosts
    if total("records"):
        coverage = sum(row["records"] * (row["coverage"] or 0) for row in attempts) / total("records")
        text += f", over {duration(total('seconds'))}, at {coverage:.0%} coverage"
    text += "."
    if total("late_records"):
        text += f" {counted(total('late_records'), 'record')} went unscored: too late, or implausible."
    if logs["rejects"]:
        text += f" {counted(logs['rejects'], 'line')} could not be read: see the view `rejects`."
    return text


def _worst_gpus(rows: list[dict[str, Any]]) -> list[str]:
    if not rows:
        return []
    table = [["host", "pid", "gpu", "mean score", "peak", "own time", "coverage"]]
    for row in rows:
        figures = f"{row['mean']:.3f}", f"{row['peak']:.3f}", f"{row['own']:.0%}", f"{row['covered']:.0%}"
        table.append([row["host"], str(row["pid"]), row["gpu"] or "-", *figures])
    return ["", *(f"  {line}" for line in columns(table, right=(1, 3, 4, 5, 6)))]
