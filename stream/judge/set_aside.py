"""The last rows of a job that was set aside: the reason, and an end to its attempts and incidents."""

import logging
from typing import Any

import pyarrow as pa

from laterank.model.tables import SCHEMAS, Rows
from laterank.model.verdicts import gravest_first
from laterank.stream.judge.job import Job
from laterank.stream.judge.results import Results, tables_of
from laterank.stream.quarantine import OVER_A_LIMIT
from laterank.stream.stage_options import StageOptions

log = logging.getLogger(__name__)


def closing_rows(name: str, job: Job | None, reason: str, clock_ms: int, options: StageOptions) -> Rows:
    message = f"The job was set aside and is not watched, because {reason}. " + (
        "If it is several jobs, give each its own name."
        if reason.startswith(OVER_A_LIMIT)
        else "This is a fault in laterank: please report it, with the log of the worker."
    )
    now_us, rows = clock_ms * 1000, _ended(job, options) if job else {}
    unknown = {"job": name, "attempt": "set-aside", "gpus": 0, "nodes": 0, "records": 0, "late_records": 0}
    unknown |= {"verdict": "insufficient_data", "updated_at": now_us, "ended_at": now_us, "version": 1}
    unknown["state"] = "unknown"
    attempts: list[dict[str, Any]] = rows["jobs"].to_pylist() if "jobs" in rows else [unknown]
    for attempt in attempts:
        attempt["missing"] = message
        # A fault that was found stands, but nobody can say that the rest of the job was healthy.
        if gravest_first(attempt["verdict"]) >= gravest_first("healthy"):
            attempt |= {"verdict": "insufficient_data", "gpu_hours_lost": None}
    event = {"job": name, "kind": "set_aside", "message": message, "detail": "{}", "read_at": now_us}
    event |= {"path": "", "file_id": 0, "offset": 0}
    return rows | {
        "jobs": pa.Table.from_pylist(attempts, SCHEMAS["jobs"]),
        "events": pa.Table.from_pylist([event], SCHEMAS["events"]),
    }


def _ended(job: Job, options: StageOptions) -> Rows:
    results = Results(options)
    try:
        for attempt in job.attempts.running:
            attempt.signal("abandon")
            results.add_attempt(attempt)
        return tables_of([results], options.window_us)
    except Exception:  # The failure may have left the job's state half changed.
        log.exception("the attempts of a job that was set aside could not be closed")
        return {}
