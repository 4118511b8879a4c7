"""One attempt's incidents: opening each once, keeping it current, and resolving it."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec

from laterank.formats.limits import END_TS_US
from laterank.model.incidents import Evidence, Incident, Resolution, Suspect
from laterank.model.verdicts import VERDICTS, Verdict, gravest_first
from laterank.stream.columns import key_of
from laterank.stream.job_facts import Place
from laterank.stream.judge.constants import SILENT_US

# An open incident's row is rewritten this often, in event time.
REFRESH_US = 10_000_000
MOST_SUSPECTS = 64
_MOST_SUSPENSIONS = 16
_HOUR_US = 3_600e6


@dataclass
class Finding:
    """What a detector has to say of one cause."""

    verdict: Verdict
    summary: str
    evidence: Evidence
    # The share of the job's wall time that is being lost.
    score: float
    onset_us: int
    suspects: list[Suspect] = field(default_factory=list)
    # The first suspect's place if its host is to blame, and whether its GPU is.
    place: Place | None = None
    names_gpu: bool = False
    # Set where the cause decides this, and not the verdict. Such a finding may also change its culprit.
    pages: bool | None = None
    # None where the score is exact.
    score_low: float | None = None
    score_high: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = (self.score if bound is None else bound for bound in (self.score_low, self.score_high))
        return min(low, self.score), max(high, self.score)


class OpenIncident(msgspec.Struct):
    """An open incident."""

    document: bytes
    verdict: Verdict
    score: float
    onset_us: int
    lost_gpu_us: float
    charged_us: int
    # When the fault was last seen.
    bad_us: int
    written_us: int
    # The GPUs that it blames, by their numbers in the layout.
    gpus: list[int] = []
    # The lower bound as a share of the score.
    certain_share: float = 1
    # The part of `lost_gpu_us` that was charged after `bad_us`. It counts only if the fault is seen again.
    unconfirmed_gpu_us: float = 0
    # Whether the fault was still there when it was last looked for.
    is_bad: bool = True

    @property
    def certain_score(self) -> float:
        return self.score * self.certain_share


@dataclass(frozen=True)
class Moment:
    """What an incident records about its attempt, at one event time."""

    job: str
    attempt: str
    now_us: int
    gpus: int
    coverage: float | None
    cluster: str | None
    labels: str | None


def _time(us: int) -> datetime:
    """A wrong clock or duration in a report may give a time that no date can hold."""
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=min(max(us, 0), END_TS_US))


def _culprit(finding: Finding) -> tuple[int | None, str | None]:
    return (finding.suspects[0].pid, finding.suspects[0].gpu) if finding.names_gpu else (None, None)


class IncidentTracker(msgspec.Struct):
    active: dict[str, OpenIncident] = msgspec.field(default_factory=dict, name="cases")
    gravest: Verdict = "insufficient_data"
    # The sum over all the attempt's incidents.
    lost_gpu_us: float = 0
    # Until when resolved incidents were charged.
    settled_us: int = 0
    # Changed incidents as JSON, until they are written.
    changed: list[bytes] = []
    # The start and end of the latest times in which the job did not run. Only a stall is charged for them.
    suspensions: list[tuple[int, int]] = []

    def add_suspension(self, start_us: int, end_us: int) -> None:
        self.suspensions = [*self.suspensions[1 - _MOST_SUSPENSIONS :], (start_us, end_us)]

    def running_us(self, since_us: int, until_us: int) -> int:
        """For how long the job ran between two times."""
        idle_us = sum(max(min(end, until_us) - max(start, since_us), 0) for start, end in self.suspensions)
        return max(until_us - since_us, 0) - idle_us

    def before_us(self, now_us: int, running_us: int) -> int:
        """The time since which the job has run for so long."""
        since_us = now_us - running_us
        for start_us, end_us in reversed(self.suspensions):
            if since_us < end_us <= now_us:
                since_us -= end_us - start_us
        return since_us

    def _chargeable_us(self, verdict: Verdict, since_us: int, until_us: int) -> int:
        return max(until_us - since_us, 0) if verdict == "stalled" else self.running_us(since_us, until_us)

    def reached(self, verdict: Verdict) -> None:
        self.gravest = min(self.gravest, verdict, key=gravest_first)

    def current(self) -> Verdict | None:
        return min((incident.verdict for incident in self.active.values()), key=gravest_first, default=None)

    def open(
        self,
        cause: str,
        finding: Finding,
        moment: Moment,
        gpus: list[int] | None = None,
        *,
        id_without_onset: bool = False,
    ) -> None:
        """The id depends only on the job, attempt, cause and onset, so a replay gives the same one."""
        now_us, onset_us = moment.now_us, min(finding.onset_us, moment.now_us)
        incident = Incident(
            job=moment.job,
            attempt=moment.attempt,
            id=f"{key_of(moment.job, moment.attempt, cause, 0 if id_without_onset else onset_us):016x}",
            verdict=finding.verdict,
            summary=finding.summary,
            pages=VERDICTS[finding.verdict].pages if finding.pages is None else finding.pages,
            onset_at=_time(onset_us),
            opened_at=_time(now_us),
            updated_at=_time(now_us),
        )
        incident.pid, incident.gpu = _culprit(finding)
        document = incident.model_dump_json().encode()
        self.charge(moment)
        # The time since the onset is charged now, less what other incidents have been charged for it.
        score = finding.bounds[0]
        lost_gpu_us = moment.gpus * score * self._chargeable_us(finding.verdict, onset_us, now_us)
        covered = [(other.certain_score, other.onset_us, now_us) for other in self.active.values()]
        overlaps_us = [
            min(other, score) * self._chargeable_us(finding.verdict, max(since_us, onset_us), until_us)
            for other, since_us, until_us in [*covered, (score, onset_us, min(self.settled_us, now_us))]
        ]
        lost_gpu_us -= moment.gpus * max(overlaps_us)
        self.active[cause] = OpenIncident(
            document,
            finding.verdict,
            finding.score,
            onset_us,
            lost_gpu_us,
            now_us,
            now_us,
            now_us,
            gpus or [],
        )
        self.lost_gpu_us += lost_gpu_us
        self.refresh(cause, finding, moment)

    def charge(self, moment: Moment) -> None:
        """Adds the GPU time that the open incidents have cost since the last call."""
        for incident in self.active.values():
            passed_us = self._chargeable_us(incident.verdict, incident.charged_us, moment.now_us)
            lost_gpu_us = self._charged_score(incident) * moment.gpus * passed_us
            incident.lost_gpu_us += lost_gpu_us
            self.lost_gpu_us += lost_gpu_us
            incident.charged_us = max(incident.charged_us, moment.now_us)
            # A stall lasts for as long as it is charged. Other faults must be seen again.
            if incident.verdict == "stalled":
                incident.bad_us = incident.charged_us
            else:
                incident.unconfirmed_gpu_us += lost_gpu_us

    def _charged_score(self, incident: OpenIncident) -> float:
        """Delays overlap, so the job loses what its costliest fault costs. The incidents share that."""
        scores = [each.certain_score for each in self.active.values()]
        return incident.certain_score * max(scores) / sum(scores) if incident.certain_score else 0.0

    def is_due(self, cause: str, now_us: int) -> bool:
        return now_us - self.active[cause].written_us >= REFRESH_US

    def refresh(self, cause: str, finding: Finding | None, moment: Moment) -> None:
        incident = self.active[cause]
        if finding is None:
            self._write(incident, moment)
            return
        incident.verdict, place, (low, high) = finding.verdict, finding.place, finding.bounds
        incident.certain_share = low / finding.score if finding.score else 1
        self.reached(finding.verdict)
        if finding.pages is not None:
            stored = Incident.model_validate_json(incident.document)
            # Once it has paged it stays so, because the page must be resolved.
            stored.pages |= finding.pages
            stored.pid, stored.gpu = _culprit(finding)
            incident.document = stored.model_dump_json().encode()
        self._write(
            incident,
            moment,
            verdict=finding.verdict,
            summary=finding.summary,
            evidence=finding.evidence,
            # Any of a slow link's suspects may be the culprit, and one left out would pass for cleared.
            suspects=finding.suspects[: None if finding.verdict == "slow_link" else MOST_SUSPECTS],
            host=place and place.host,
            node=place and place.node,
            cluster=place.cluster if place else moment.cluster,
            labels=json.loads((place.labels if place else moment.labels) or "{}"),
            score=finding.score,
            score_low=low,
            score_high=high,
            coverage=moment.coverage,
            gpu_hours_per_hour=self._charged_score(incident) * moment.gpus,
        )

    def follow(self, cause: str, score: float, still_bad: bool, moment: Moment, patience_us: float) -> bool:
        """Resolves an incident once it has been good for long enough. Returns whether to refresh it."""
        incident = self.active[cause]
        incident.score, incident.is_bad = score, still_bad
        if still_bad:
            incident.bad_us, incident.unconfirmed_gpu_us = moment.now_us, 0
        elif self.running_us(incident.bad_us, moment.now_us) >= patience_us:
            self.resolve(cause, "recovered", moment)
        return still_bad and self.is_due(cause, moment.now_us)

    def resolve(self, cause: str, resolution: Resolution, moment: Moment) -> None:
        incident = self.active.pop(cause)
        resolved_us = max(moment.now_us, incident.written_us)
        # A job's last seconds make no whole sample. A fault that was there just before has lasted to the end.
        if resolution == "job_ended" and incident.is_bad and 0 < moment.now_us - incident.bad_us <= SILENT_US:
            incident.bad_us, incident.unconfirmed_gpu_us = moment.now_us, 0
        self.lost_gpu_us -= incident.unconfirmed_gpu_us
        self.settled_us = max(self.settled_us, incident.bad_us)
        ended_at = _time(min(incident.bad_us, resolved_us))
        self._write(
            incident, moment, ended_at=ended_at, resolved_at=_time(resolved_us), resolution=resolution
        )

    def _write(self, incident: OpenIncident, moment: Moment, **changes: object) -> None:
        incident.written_us = max(incident.written_us, moment.now_us)
        changes |= {
            "updated_at": _time(incident.written_us),
            "gpu_hours_lost": (incident.lost_gpu_us - incident.unconfirmed_gpu_us) / _HOUR_US,
        }
        incident.document = (
            Incident.model_validate_json(incident.document)
            .model_copy(update=changes)
            .model_dump_json()
            .encode()
        )
        self.changed.append(incident.document)

    @property
    def gpu_hours_lost(self) -> float:
        return (self.lost_gpu_us - sum(each.unconfirmed_gpu_us for each in self.active.values())) / _HOUR_US
