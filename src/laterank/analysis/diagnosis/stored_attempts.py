"""Finds jobs in the store, with their attempts and incidents."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from laterank.analysis.stored_rows import (
    ATTEMPT_COLUMNS,
    EPOCH,
    LAST_ACTIVE,
    SINCE,
    UNTIL,
    StoredAttempt,
    StoredIncident,
    read_incidents,
    time_bounds,
)
from laterank.model.culprit import Culprit, narrowed_to
from laterank.model.errors import BadInput
from laterank.model.incidents import Incident
from laterank.model.verdicts import gravest_first
from laterank.model.wording import closest_first, listed, quoted
from laterank.store.client import Store
from laterank.store.culprit_rows import read_culprits

_LAST = datetime(2200, 1, 1, tzinfo=UTC)
_STALE_AFTER_S = 120.0


@dataclass(frozen=True)
class Span:
    since: datetime = EPOCH
    until: datetime = _LAST
    # Some of its windows are long, as rolled-up ones are.
    is_rolled: bool = False

    @classmethod
    def of(cls, since: datetime | None, until: datetime | None) -> "Span":
        since, until = (min(max(time, EPOCH), _LAST) for time in (since or EPOCH, until or _LAST))
        return cls(since, until)

    @property
    def parameters(self) -> dict[str, Any]:
        return time_bounds(self.since, self.until)

    @property
    def length_s(self) -> float:
        return (self.until - self.since).total_seconds()


ALWAYS = Span()


class Attempt(StoredAttempt):
    late_records: int
    # The gravest comes first.
    incidents: list[StoredIncident]
    # By incident, where other jobs say more than its own. The incidents above have been changed to match.
    culprits: dict[str, Culprit]

    @property
    def key(self) -> dict[str, Any]:
        return {"job": self.job, "attempt": self.attempt}

    @property
    def latest(self) -> datetime:
        return self.ended_at or self.updated_at

    def stale_s(self, now: datetime) -> float | None:
        """The age of its latest data, if nothing says what has become of it since."""
        was_seen_to_end = self.ended_at is not None and self.state != "unknown"
        if was_seen_to_end or self.state in ("hung", "failed") or not self.records:
            return None
        age_s = (now - self.updated_at).total_seconds()
        return age_s if age_s > (0 if self.state == "unknown" else _STALE_AFTER_S) else None


def find_attempts(store: Store, span: Span, jobs: Sequence[str] | None = None) -> list[Attempt]:
    """The attempts that ran within the span, oldest first."""
    of_job = "1" if jobs is None else "job IN {jobs:Array(String)}"
    parameters = span.parameters | {"jobs": list(jobs or ())}
    rows = store.rows(
        f"""SELECT {ATTEMPT_COLUMNS}, late_records FROM jobs
        WHERE {of_job} AND coalesce(started_at, updated_at) < {UNTIL}
            AND ({LAST_ACTIVE} >= {SINCE} OR (ended_at IS NULL AND verdict = 'stalled'))
        ORDER BY started_at, attempt""",
        parameters,
    )
    overlapping = f"onset_at < {UNTIL} AND (resolved_at IS NULL OR coalesce(ended_at, resolved_at) > {SINCE})"
    incidents = read_incidents(store, f"WHERE {of_job} AND {overlapping} ORDER BY onset_at", parameters)
    incidents.sort(key=lambda each: (gravest_first(each.verdict), -(each.gpu_hours_lost or 0)))
    culprits = read_culprits(store, incidents)
    by_attempt = defaultdict(list)
    for incident in incidents:
        culprit = culprits[incident.job].get(incident.id)
        by_attempt[incident.job, incident.attempt].append(narrowed_to(incident, culprit))
    attempts = [
        Attempt(**row, incidents=by_attempt[row["job"], row["attempt"]], culprits=culprits[row["job"]])
        for row in rows
    ]
    return [part for attempt in attempts if (part := part_within(attempt, span))]


def part_within(attempt: Attempt, span: Span) -> Attempt | None:
    """A copy with only the incidents, verdict and cost of the span. None if it did not run then."""
    still_hangs = attempt.ended_at is None and attempt.verdict == "stalled"
    if (attempt.started_at or attempt.updated_at) >= span.until or (
        attempt.latest < span.since and not still_hangs
    ):
        return None
    incidents = [
        each
        for each in attempt.incidents
        if each.onset_at < span.until and (each.resolved_at is None or each.lasted_until > span.since)
    ]
    part = attempt.model_copy(update={"incidents": incidents})
    if span.since > (attempt.started_at or _LAST) or span.until < attempt.latest:
        narrow(part, span)
    return part


def cost_within(incident: Incident, span: Span) -> float:
    """In GPU-hours. An incident's cost is taken to be spread evenly over its time."""
    whole = Span(incident.onset_at, incident.lasted_until)
    part = Span(max(whole.since, span.since), min(whole.until, span.until))
    share = max(part.length_s, 0) / whole.length_s if whole.length_s > 0 else 1
    return (incident.gpu_hours_lost or 0) * share


def narrow(attempt: Attempt, span: Span) -> None:
    """Replaces the attempt's verdict and cost with those of its part within the span."""
    if attempt.verdict == "insufficient_data":
        return
    attempt.verdict = attempt.incidents[0].verdict if attempt.incidents else "healthy"
    attempt.gpu_hours_lost = sum((cost_within(incident, span) for incident in attempt.incidents), 0.0)


def attempts_of(store: Store, job: str, span: Span = ALWAYS, attempt: str | None = None) -> list[Attempt]:
    found = find_attempts(store, span, [job])
    if chosen := [each for each in found if attempt in (None, each.attempt)]:
        return chosen
    if found:
        known = listed((quoted(each.attempt) for each in found), most=20)
        raise BadInput(f"job {quoted(job)} has no attempt {quoted(attempt or '')}. It has {known}.")
    latest_first = "SELECT job FROM jobs GROUP BY job ORDER BY max(updated_at) DESC"
    names = store.query(latest_first)["job"].to_pylist()
    if job in names:
        raise BadInput(
            f"job {quoted(job)} did not run in that time. Widen --since and --until, or leave them out."
        )
    if not names:
        raise BadInput(
            f"there is no job {quoted(job)}: the store holds none. Load one with `laterank run PATH`."
        )
    raise BadInput(f"there is no job {quoted(job)}. The store holds {closest_first(job, names, most=20)}.")
