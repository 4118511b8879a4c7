"""Joins the reasoning on hangs to the judge: gathers each attempt's facts, and words its incident."""

from collections.abc import Collection, Iterable, Sequence

from laterank.model.hang_facts import Fact, Fault, Member, Operation, Standing, When, Who
from laterank.model.incidents import Evidence
from laterank.stream.hangs.chronology import time_near
from laterank.stream.hangs.dossier import Dossier, Run
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.job_facts import Place, Timeout
from laterank.stream.judge.incident_tracker import Finding, IncidentTracker, Moment
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.life import CAUSE, Life
from laterank.stream.judge.logged import Logged, Logs, Process

# A CPU runs ahead of its stuck GPU until CUDA's launch queue is full, which holds about so many kernels.
_LAUNCH_QUEUE_CALLS = 1024


def receive(facts: Iterable[Fact], dossier: Dossier, logs: dict[Process, Logged]) -> None:
    """Members are many, and every healthy job has them, so they are kept in the compact form of `logs`."""
    for fact in facts:
        if not isinstance(fact, Member):
            dossier.add(fact)
        elif fact.who.host and fact.who.pid is not None:
            place = Place(fact.who.host, fact.who.pid, fact.who.node, fact.cluster, fact.labels)
            logs.setdefault((place.host, place.pid), Logged(place)).add_member(fact)


def from_old_timeout(timeout: Timeout) -> Fact:
    when = When(timeout.read_at_us, timeout.ts_us)
    return Standing(Who(timeout.global_rank), when, "watchdog", waits=(Operation(),), timed_out=True)


def run_of(processes: Collection[Process], logs: Logs, started_us: int | None) -> Run:
    offsets: dict[int, int] = {}
    for process in processes:
        for file, offset in logs[process].first_offsets.items() if process in logs else ():
            offsets[file] = min(offset, offsets.get(file, offset))
    return Run(processes, started_us, offsets)


def with_logs(reports: Sequence[Fact], processes: Iterable[Process], logs: Logs) -> list[Fact]:
    """Adds what the debug logs say, and leaves out the warnings that their calls show to be survived."""
    own = {process: logs[process] for process in processes if process in logs}

    def is_survived(fact: Fact) -> bool:
        if not isinstance(fact, Fault) or fact.calls is None:
            return False
        logged = own.get((fact.who.host or "", fact.who.pid or 0))
        # A process that fails while it sets up makes no call at all.
        return logged is not None and logged.calls() > (fact.calls and fact.calls + _LAUNCH_QUEUE_CALLS)

    logged = [fact for each in own.values() for fact in each.facts()]
    return logged + [fact for fact in reports if not is_survived(fact)]


def whos_of(layout: Layout) -> list[Who]:
    return [Who(None, gpu.place.host, gpu.place.pid, gpu.gpu, gpu.place.node) for gpu in layout.gpus]


def members_of(layout: Layout, last_us: int) -> list[Fact]:
    whos, when = whos_of(layout), When(last_us)
    held = zip(layout.series, layout.of_series["gpu"].tolist(), strict=True)
    return [Member(whos[gpu], when, each.comm, each.rank, each.nranks) for each, gpu in held]


def finding_of(found: Explanation, places: Sequence[Place], onset_us: int, now_us: int) -> Finding:
    silent_s = (now_us - onset_us) / 1e6
    summary, kind = found.summary, "watchdog" if found.timed_out else None
    if found.by_gpus:
        summary, kind = f"No GPU has worked for {silent_s:.0f} s. {summary}", "ras"
    elif found.verdict == "stalled" and found.when is None:
        summary = f"The processes are alive, but no collective has finished for {silent_s:.0f} s. {summary}"
        kind = "silence"
    elif found.verdict == "stalled" and found.when and found.when.file is None and not found.timed_out:
        summary = f"NCCL's RAS shows that no collective has been launched for {silent_s:.0f} s. {summary}"
        kind = "ras"
    by_host = {place.host: place for place in places}
    suspects = [rank.as_suspect() for rank in found.culprits]
    for suspect in suspects:
        known = by_host.get(suspect.host or "")
        suspect.node = suspect.node or (known and known.node) or suspect.host
    host = suspects[0].host if len({suspect.host for suspect in suspects}) == 1 else None
    return Finding(
        verdict=found.verdict,
        summary=summary,
        evidence=Evidence(
            kind=kind,
            silent_s=(round(silent_s, 1) or None) if found.verdict == "stalled" else None,
            cause=found.cause,
            details=found.details,
            missing=found.missing,
            port=found.port,
            world_size=found.world_size if found.size_is_known else None,
            standings=found.standings,
        ),
        # A job that has failed holds no GPU.
        score=1.0 if found.verdict == "stalled" else 0.0,
        onset_us=onset_us,
        suspects=suspects,
        place=(by_host.get(host) or Place(host, 0, suspects[0].node, None, None)) if host else None,
        names_gpu=len(suspects) == 1,
        pages=found.pages,
    )


def report(
    life: Life, incidents: IncidentTracker, finding: Finding, moment: Moment, *, timeless: bool = False
) -> None:
    """Opens the attempt's incident, or rewrites it: later facts can change its culprits and its verdict."""
    life.take("death" if finding.verdict == "failed" else "hang", incidents, moment)
    if (incident := incidents.active.get(CAUSE)) is None:
        for other in incidents.active.values():
            other.score = 0
        incidents.open(CAUSE, finding, moment, id_without_onset=timeless)
        return
    if incidents.gravest == incident.verdict:
        incidents.gravest = finding.verdict
    incidents.charge(moment)
    incident.score = finding.score
    incidents.refresh(CAUSE, finding, moment)


def reported_us(found: Explanation, last_call_us: int | None, now_us: int) -> int:
    """When the trouble was reported, or failing that the last call, or when the report's file was written."""
    if found.when is None:
        return last_call_us or now_us
    written_us = time_near(found.when, last_call_us) if last_call_us else found.when.ts_us
    return written_us or last_call_us or found.when.modified_us or found.when.read_at_us
