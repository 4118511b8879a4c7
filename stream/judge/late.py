"""The `late_rank` verdict: one incident for a slow GPU, or for a host whose GPUs are slow together."""

from functools import cache, partial

import msgspec
import numpy as np

from laterank.model.incidents import Evidence, Suspect
from laterank.model.wording import cost_range
from laterank.stream.columns import Array, clip
from laterank.stream.judge import classify, constants
from laterank.stream.judge.attempt_state import AttemptState
from laterank.stream.judge.cost import Assessment
from laterank.stream.judge.detector import Detector, Event, WindowClosed
from laterank.stream.judge.incident_tracker import Finding
from laterank.stream.judge.relapses import Relapses
from laterank.stream.judge.scorer import BY_MATCHING, BY_OWN_TIME
from laterank.stream.judge.suspicion import Suspicion, fault_samples
from laterank.stream.stage_options import StageOptions

_CAUSES = {
    "cpu": " Its CPU or data loader launches late.",
    "gpu": " Its GPU is slow: the CPU launches on time.",
}
# Begins the cause of an incident that names a host, as it cannot tell which of some GPUs there is slow.
_ONE_OF = "late-host"


class LateRanks(Detector):
    # By the first GPU of each incident so far.
    relapses: dict[int, Relapses] = msgspec.field(default_factory=dict)

    def review(self, attempt: AttemptState, event: Event, options: StageOptions) -> None:
        if isinstance(event, WindowClosed) and event.sampled:
            blamed = _follow_incidents(attempt, self.relapses, options)
            if "send_recv" not in attempt.blind_spots:
                _open_incidents(attempt, blamed, self.relapses, options)
            if blamed.any():
                # The incident now tells of the fault, and no doubt should outlast it.
                attempt.scorer.suspected_us = 0


def _follow_incidents(attempt: AttemptState, relapses: dict[int, Relapses], options: StageOptions) -> Array:
    """Returns which GPUs they blame."""
    scorer, incidents, moment = attempt.scorer, attempt.incidents, attempt.moment(attempt.closed_us)
    score = scorer.gpus["score"]
    blamed = np.zeros(len(score), bool)
    for cause, incident in list(incidents.active.items()):
        if incident.verdict != "late_rank":
            continue
        gpus = incident.gpus
        blamed[gpus] = True
        if np.isnan(score[gpus]).all():
            if not scorer.live(moment.now_us - round(options.stall_after_s * 1e6), options)[gpus].any():
                incidents.resolve(cause, "no_data", moment)
            continue
        worst = float(np.nanmax(score[gpus]))
        # The score trails the fault by a span, so the last sample says when the fault has ended.
        latest = float(scorer.history[BY_MATCHING : BY_OWN_TIME + 1, gpus, -1].max())
        # Once it has ended, it takes the whole paging score to begin again.
        least = options.page_score * (constants.RESOLVED_SCORES if incident.is_bad else 1)
        still_bad = worst >= least and latest >= max(least, constants.LASTING_PART * worst)
        earlier = relapses.setdefault(gpus[0], Relapses())
        patience_us = earlier.patience_us(scorer.resolve_after_us(options))
        if incidents.follow(cause, worst, still_bad, moment, patience_us):
            # While the GPU recovers, keep the evidence of the fault instead of the falling score.
            # The fault began within its first sample, which therefore shows too little.
            samples = max(fault_samples(scorer, gpus[0]) - 1, scorer.span_samples)
            run, finding = scorer.assess(attempt.layout, samples, options.page_score), None
            if min(worst, run.score[gpus].max()) >= options.page_score and latest >= worst / 2:
                finding = _finding(attempt, gpus, run, samples, not cause.startswith(_ONE_OF))
            incidents.refresh(cause, finding, moment)
        elif cause not in incidents.active:
            earlier.ended_us = incident.bad_us
            scorer.forget_lateness(gpus)
    return blamed


def _open_incidents(
    attempt: AttemptState, blamed: Array, relapses: dict[int, Relapses], options: StageOptions
) -> None:
    scorer, layout, state = attempt.scorer, attempt.layout, attempt.scorer.gpus
    # A GPU whose own transfers are fast has that much more own time than its peers on a slow link.
    links = [
        each.score for each in attempt.incidents.active.values() if each.verdict in ("slow_link", "fabric")
    ]
    suspects = np.flatnonzero(
        (state["strength"] >= 1)
        & ~blamed
        & (state["score"] > max([attempt.slow_transfer_share, *links]))
        & (state["score"] >= constants.RESOLVED_SCORES * options.page_score)
    )
    assess = cache(partial(scorer.assess, layout, page_score=options.page_score))
    for gpu in suspects[np.argsort(-state["score"][suspects], kind="stable")][
        : constants.MOST_TRIED
    ].tolist():
        case = Suspicion(layout, scorer, gpu, assess, options.page_score)
        if blamed[gpu] or classify.excuse(case):
            continue
        gpus, names_gpus = classify.same_cause(case)
        sharing = [each for each in attempt.incidents.active.values() if not set(each.gpus).isdisjoint(gpus)]
        gpus = [each for each in gpus if not blamed[each]]
        blamed[gpus] = True
        if case.is_proven and scorer.undecided:
            # What they seemed to cost before this fault may have been drift.
            scorer.past.first_estimate[gpus] = 0
        if sharing:
            # More GPUs of a slow host have turned out late: add them to the open incident.
            sharing[0].gpus += gpus
        else:
            named = layout.gpus[gpu]
            cause = f"{'late' if names_gpus else _ONE_OF}/{named.place.host}/{named.place.pid}/{named.slot}"
            finding = _finding(attempt, gpus, case.run, case.samples, names_gpus)
            relapses.setdefault(gpus[0], Relapses()).begin(finding.onset_us)
            attempt.incidents.open(cause, finding, attempt.moment(attempt.closed_us), gpus)


def _finding(
    attempt: AttemptState, gpus: list[int], run: Assessment, samples: int, names_gpus: bool
) -> Finding:
    layout, scorer, first = attempt.layout, attempt.scorer, gpus[0]
    named, worst = layout.gpus[first], gpus[int(run.score[gpus].argmax())]
    score, low, high = (float(each[worst]) for each in (run.score, run.low, run.high))
    own, span_us = float(clip(run.own[first], 0, 1)), scorer.span_us(first, samples)
    # A cost that the steps' lengthening gives is known to a few points, and needs no range.
    cost = f"{score:.0%}" if run.added[worst] >= run.inferred[worst] else cost_range(low, high)
    kind = attempt.activity.cause_of_delay(layout, gpus)
    who = f"{len(gpus)} GPUs of {named.place.host} keep" if len(gpus) > 1 else f"{layout.name(first)} keeps"
    ranked = [first, *sorted(gpus[1:], key=lambda gpu: -run.score[gpu])]
    suspects = [layout.suspect(gpu, float(run.score[gpu])) for gpu in ranked]
    if not names_gpus:
        pids = ", ".join(str(layout.gpus[gpu].place.pid) for gpu in sorted(gpus))
        who = f"At least one GPU of {named.place.host} (pids {pids}) keeps"
        suspects = [Suspect(host=named.place.host, node=named.place.node, score=score)]
    return Finding(
        verdict="late_rank",
        summary=f"{who} the job waiting for {cost} of the time.{_CAUSES.get(kind, '')}",
        evidence=Evidence(
            kind=kind,
            step_us=round(scorer.step_us),
            span_s=round(span_us / 1e6, 1),
            own_share=round(own, 4),
            peer_own_share=round(max(own - float(run.excess[first]), 0), 4),
            chain=attempt.activity.chain(layout, first),
        ),
        score=score,
        score_low=low,
        score_high=high,
        onset_us=attempt.incidents.before_us(attempt.closed_us, round(span_us)),
        suspects=suspects,
        place=named.place,
        names_gpu=names_gpus,
    )
