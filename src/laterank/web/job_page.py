"""The job page's data: one attempt's verdict, and its evidence."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from laterank.analysis.description import behind_verdict, describe
from laterank.analysis.diagnosis.diagnose_job import diagnose_job
from laterank.analysis.diagnosis.result import Diagnosis
from laterank.analysis.stored_rows import (
    ATTEMPT_COLUMNS,
    EPOCH,
    LAST_ACTIVE,
    OF_ATTEMPT,
    NarrowedIncident,
    StoredAttempt,
    in_span,
    microseconds,
    read_narrowed_incidents,
)
from laterank.model.verdicts import gravest_first
from laterank.web import listings
from laterank.web.bodies import Bandwidth, Job, Life, Timeline
from laterank.web.heat_map import heat_map, read_scores
from laterank.web.matrix import fold, read_matrix
from laterank.web.reader import NotFound, Reader
from laterank.web.request_params import AttemptQuery, JobQuery, RangeQuery, Span, column_of
from laterank.web.traffic import CALL_EXTENT

# Long enough to show the recovery.
_AFTER_INCIDENT = timedelta(minutes=10)
_ALL = RangeQuery(last="all")
# A host whose clock is behind has windows from before the attempt's start.
_WINDOW_TIMES = f"""SELECT min(window_start) AS began, max(window_end) AS ended FROM job_windows
    WHERE {OF_ATTEMPT} AND toUnixTimestamp64Micro(window_end) > {{started_us:Int64}} GROUP BY job"""
_CALL_TIMES = f"SELECT {CALL_EXTENT} FROM calls WHERE job = {{job:String}} GROUP BY job"
_INCIDENTS = f"WHERE {OF_ATTEMPT} ORDER BY {listings.GRAVEST_FIRST} LIMIT 100"
_TIMELINE = f"""{column_of("window_start")} AS place
    FROM job_windows WHERE {OF_ATTEMPT} AND {in_span("window_start")} GROUP BY place"""
# The sizes that move the most bytes, since those set the step time.
_MOST_SIZES = 8
_BANDWIDTH = f"""
    SELECT op, toInt64(median(size)) AS bytes, nranks, nnodes, count() AS comms, median(gbs) AS median_gbs,
        min(gbs) AS slowest_gbs, argMin(comm, gbs) AS slowest_comm
    FROM (
        SELECT op, size_class, nranks, nnodes, comm, max(bytes) AS size, median(busbw_gbs) AS gbs,
            sum(total_bytes) AS moved
        FROM transfers WHERE {OF_ATTEMPT} AND nranks > 1 AND {in_span("window_start")} GROUP BY ALL)
    GROUP BY op, size_class, nranks, nnodes ORDER BY sum(moved) DESC, op, size_class
    LIMIT {_MOST_SIZES}"""


def job(reader: Reader, query: JobQuery) -> Job:
    chosen, attempts = _attempts(reader, query)
    parameters: dict[str, Any] = {"job": query.job, "attempt": chosen["attempt"]}
    parameters["started_us"] = microseconds(chosen["started_at"] or EPOCH)
    has_records = any(attempt["records"] for attempt in attempts)
    incidents = read_narrowed_incidents(reader, _INCIDENTS, parameters)
    attempt = listings.with_incident(chosen, incidents)
    extent = reader.extent(_WINDOW_TIMES if has_records else _CALL_TIMES, parameters)
    whole = reader.columns(_ALL, extent, query.job, attempt.step_us)
    life = _timeline(reader, parameters | whole.parameters(), whole)
    shown = _on_incident(query, attempt.incident, whole)
    is_whole = extent.bounds(shown) == extent.bounds(_ALL)
    span = whole if is_whole else reader.columns(shown, extent, query.job, attempt.step_us)
    parameters |= span.parameters()
    bandwidth = _bandwidth(reader, parameters)
    # The matrix is slow to plan, and most jobs have no Send.
    may_send = not has_records or len(bandwidth) == _MOST_SIZES or any(row.op == "Send" for row in bandwidth)
    return Job(
        span=span,
        attempt=attempt,
        attempts=[StoredAttempt(**row) for row in attempts],
        incidents=incidents,
        description=describe(reader, behind_verdict(attempt.verdict, incidents)),
        life=Life(span=whole, step_us=life.step_us),
        heat_map=heat_map(
            read_scores(reader, OF_ATTEMPT, parameters, span), query.first_gpu, query.gpu_count
        ),
        timeline=life if is_whole else _timeline(reader, parameters, span),
        bandwidth=bandwidth,
        matrix=read_matrix(reader, parameters, has_records=has_records) if may_send else fold([]),
        events=listings.events(reader, "job = {job:String}", parameters),
    )


def _on_incident(query: RangeQuery, incident: NarrowedIncident | None, whole: Span) -> RangeQuery:
    """Without a range, shows the hour that ends soon after the incident, or else the latest."""
    if query.has_range or not incident or not incident.resolved_at:
        return query
    until = incident.resolved_at + _AFTER_INCIDENT
    return RangeQuery(until=until) if whole.since < until < whole.until else query


def diagnosis(reader: Reader, query: AttemptQuery) -> Diagnosis:
    chosen, _ = _attempts(reader, query)
    flags = ["--db", reader.location]
    return diagnose_job(reader, query.job, attempt=chosen["attempt"], store_flags=flags, now=reader.now())


def _attempts(reader: Reader, query: AttemptQuery) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the attempt to show and all attempts. The default is the running one, or else the gravest."""
    attempts = reader.rows(
        f"""SELECT {ATTEMPT_COLUMNS} FROM jobs WHERE job = {{job:String}}
        ORDER BY attempt != {{attempt:String}}, {LAST_ACTIVE} DESC, gpus DESC, attempt LIMIT 100""",
        {"job": query.job, "attempt": query.attempt},
    )
    if not attempts:
        raise NotFound(f"There is no job {query.job!r} in this store. The fleet page lists the known ones.")
    if not query.attempt:
        chosen = min(attempts, key=lambda row: (row["ended_at"] is not None, gravest_first(row["verdict"])))
        return chosen, attempts
    if attempts[0]["attempt"] != query.attempt:
        raise NotFound(f"Job {query.job!r} has no attempt {query.attempt!r}. Leave the attempt out.")
    return attempts[0], attempts


def _timeline(reader: Reader, parameters: Mapping[str, Any], span: Span) -> Timeline:
    means = ", ".join(f"{span.mean(name)} AS mean_{name}" for name in Timeline.model_fields)
    rows = {row["place"]: row for row in reader.rows(f"SELECT {means}, {_TIMELINE}", parameters)}
    columns = [rows.get(place, {}) for place in range(span.columns)]
    return Timeline(**{name: [row.get(f"mean_{name}") for row in columns] for name in Timeline.model_fields})


def _bandwidth(reader: Reader, parameters: Mapping[str, Any]) -> list[Bandwidth]:
    reference, rows = reader.reference(), reader.rows(_BANDWIDTH, parameters)
    for row in rows:
        expected = reference.expected(row["op"], row["nranks"], row["nnodes"], row["bytes"])
        row["baseline_gbs"] = expected and expected.busbw_gbs
    return [Bandwidth(**row) for row in rows]
