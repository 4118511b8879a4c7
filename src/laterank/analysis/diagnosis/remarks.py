"""What else the reader should know: what the logs say, other incidents, and the limits of the data."""

from collections import defaultdict
from collections.abc import Sequence

from laterank.analysis.diagnosis.case import Case
from laterank.analysis.diagnosis.ending import cancellation, headline_ending
from laterank.analysis.diagnosis.facts import Event
from laterank.model.blind_spots import CHECK_AGENTS, explained
from laterank.model.wording import cost_range, counted, listed, moment

_LOW_COVERAGE = 0.8
_WIDE_BOUNDS = 0.03
_MAX_QUOTED_CHARS = 160
_GRAVITIES: dict[str | None, int] = {"fatal": 0, "warning": 1, "harmless": 2}


def notes(case: Case, cases: Sequence[Case]) -> list[str]:
    return [*_from_logs(case, cases), *_other_causes(case), *_limits(case, cases)]


def _nodes(events: Sequence[Event]) -> str:
    nodes = sorted({node for event in events if (node := event.node or event.host)})
    return listed(nodes, most=3) if nodes else ""


def _where(events: Sequence[Event]) -> str:
    return f" on {nodes}" if (nodes := _nodes(events)) else ""


def _quote(event: Event) -> str:
    text = " ".join(event.message.split())
    return text if len(text) <= _MAX_QUOTED_CHARS else f"{text[:_MAX_QUOTED_CHARS]}..."


def _from_logs(case: Case, cases: Sequence[Case]) -> list[str]:
    facts, found = case.facts, []
    if events := facts.on_sockets:
        effect = "NCCL uses TCP, not RDMA, which is several times slower"
        found.append(f"It runs on sockets{_where(events)}: {effect}.")
    elif events := facts.without_gpudirect:
        effect = "every transfer between hosts goes through host memory"
        found.append(f"GPUDirect RDMA is off{_where(events)}: {effect}.")
    if len(facts.versions) > 1:
        found.append(f"Its hosts run different NCCL versions: {listed(facts.versions)}.")
    found += _warnings(case)
    if events := facts.logged("diagnostic"):
        found.append(f"NCCL's own checks report: {_quote(events[0])}")
    found += _ending(case, cases)
    found += _implausible(case)
    return found + list(dict.fromkeys(map(_quote, facts.logged("setting"))))[:2]


def _implausible(case: Case) -> list[str]:
    """One note for each cause, unless the answer has given it already."""
    by_cause: dict[str, list[Event]] = defaultdict(list)
    for event in case.facts.logged("implausible"):
        by_cause[event.detail["cause"]].append(event)
    said = case.attempt.missing or ""
    return [
        f"On {_nodes(events)}: {_quote(events[0])}"
        for events in by_cause.values()
        if not said.endswith(events[0].message.rpartition(", because ")[2])
    ]


def _ending(case: Case, cases: Sequence[Case]) -> list[str]:
    """What the output says of the job's end, beyond the headline."""
    found = []
    if (cancelled := cancellation(case)) and not headline_ending(case, cases):
        found.append(f"In one of its attempts: {cancelled}" if len(cases) > 1 else cancelled)
    if not case.cause.has_stopped and (errors := case.facts.logged("error")):
        found.append(f"Its output has an error that did not visibly end it: {_quote(errors[0])}")
    return found


def _warnings(case: Case) -> list[str]:
    """Quotes the gravest warning, and of those one from a suspect's host."""
    if not (events := case.facts.logged("warning")):
        return []
    shown = min(
        events,
        key=lambda event: (
            _GRAVITIES.get(event.detail.get("gravity"), 1),
            event.host not in case.cause.hosts,
        ),
    )
    hosts = {event.detail.get("address"): event.host for event in case.facts.logged("address")}
    peer = hosts.get(shown.detail["peer"]) if "peer" in shown.detail else None
    total = counted(sum(event.count for event in events), "NCCL warning")
    harmless = ", all known to be harmless" if shown.detail.get("gravity") == "harmless" else ""
    which = f" ({shown.detail['peer']} is {peer}.)" if peer else ""
    return [f"{total}{_where(events)}{harmless}, such as: {_quote(shown)}{which}"]


def _other_causes(case: Case) -> list[str]:
    others = [incident for incident in case.attempt.incidents if incident is not case.cause.incident]
    found = [f"Also {each.verdict} from {moment(each.onset_at)}: {each.summary}" for each in others[:2]]
    if len(others) > 2:
        found.append(f"The view `incidents` has {len(others) - 2} more.")
    if case.comparison and case.comparison.all_gpus_slower and case.cause.finding != "all_gpus_slower":
        found.append("Besides, every GPU computes more slowly than in the earlier job.")
    if case.cause.rating:
        found.append(f"This verdict rests on {case.cause.basis}. It opened no incident, and paged nobody.")
    return found


def _limits(case: Case, cases: Sequence[Case]) -> list[str]:
    attempt, incident, found = case.attempt, case.cause.incident, []
    if incident and incident.resolved_at and incident.resolution != "job_ended":
        ending = "it recovered" if incident.resolution == "recovered" else "its records stopped"
        period = f"from {moment(incident.onset_at)} to {moment(incident.lasted_until)}"
        found.append(f"That was {period}, when {ending}.")
    if incident and (high := incident.score_high) and high - (low := incident.score_low or 0) >= _WIDE_BOUNDS:
        found.append(
            f"Some waiting may have run beside computation, so the fault costs {cost_range(low, high)} "
            "of the time. The GPU-hours count only the part that is certain."
        )
    spots = [text for text in explained(attempt.blind_spots) if text != attempt.missing]
    # Records that were not believed did arrive, so their agents work.
    found += [text.removesuffix(f" {CHECK_AGENTS}") for text in spots] if case.facts.unbelieved else spots
    if attempt.late_records:
        unscored = f"Its figures leave out {counted(attempt.late_records, 'record')} that came too late"
        again = "To have it judged as a whole, run `laterank diagnose` on the files of all its nodes."
        is_implausible = case.facts.logged("implausible")
        found.append(f"{unscored} or cannot be true." if is_implausible else f"{unscored}. {again}")
    timed = case.cause.verdict != "insufficient_data" and not case.cause.has_stopped
    if timed and (attempt.coverage or 1) < _LOW_COVERAGE and "lost_records" not in attempt.blind_spots:
        found.append(f"Only {attempt.coverage:.0%} of its records were seen, so a small fault could hide.")
    if len(cases) > 1:
        others = [f"{each.attempt.attempt} ({each.fault.verdict})" for each in cases if each is not case]
        found.append(
            f"Its {len(cases)} attempts were each judged alone, and none is graver than this one, "
            f"{attempt.attempt}. `laterank diagnose JOB --attempt` shows {listed(others, 'or', most=4)}."
        )
    return found
