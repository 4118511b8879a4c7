"""Classify: the policy on which late GPUs are named, and which of them are one cause."""

from collections.abc import Callable

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge import constants, drift
from laterank.stream.judge.cost import Assessment
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import PAUSED, WALL
from laterank.stream.judge.scorer import BY_OWN_TIME, LOST, Scorer

# Scorer.assess for one layout and paging score.
Assessor = Callable[..., Assessment]


class Suspicion:
    """A GPU that the test has found late too often for chance, over the samples that showed it."""

    def __init__(self, layout: Layout, scorer: Scorer, gpu: int, assess: Assessor, page_score: float) -> None:
        self.layout, self.scorer, self.gpu, self.page_score = layout, scorer, gpu, page_score
        self.samples, recent = int(scorer.gpus["run"][gpu]), scorer.span_samples
        # A GPU may have been a little late for long before its fault began.
        lasting = scorer.history[LOST, gpu, -recent:].min() >= constants.LEVEL_SCORES[0] * page_score
        if lasting and assess(recent).added[gpu] > max(2 * assess(self.samples).added[gpu], page_score):
            self.samples = recent
        self.run, self.trimmed = assess(self.samples), assess(self.samples, trimmed=True)
        # Longer steps prove a cost best against a past in which the GPU was not yet late.
        before = scorer.history[BY_OWN_TIME, gpu, : -self.samples]
        calm_samples = int((before < constants.PART_OF_WORST * self.run.excess[gpu]).sum())
        self.was_calm = calm_samples > constants.LEAST_PAST_SAMPLES
        self.has_gaps = bool(scorer.coverage()[gpu] < constants.WHOLE_WITH_LITTLE_LOSS)
        proof_scores = constants.PROOF_IN_DOUBT_SCORES if scorer.undecided else 1
        if self.has_gaps:
            proof_scores = constants.PROOF_WITH_GAPS_SCORES
        if not self.was_calm:
            proof_scores = constants.PROOF_IN_SHORT_PAST_SCORES
        self.is_proven = bool(self.trimmed.measured[gpu] >= proof_scores * page_score)

    def alike(self) -> Array:
        """The GPUs, this one among them, that cost about as much or more."""
        run = self.run
        return np.flatnonzero(run.score >= constants.PART_OF_WORST * run.score[self.gpu])


def _costs_little(case: Suspicion) -> bool:
    return bool(case.trimmed.measured[case.gpu] + case.trimmed.inferred[case.gpu] < case.page_score)


def _is_dwarfed(case: Suspicion) -> bool:
    return bool(case.run.score[case.gpu] < constants.PART_OF_WORST * case.run.score.max())


def _may_wait_for_host_mate(case: Suspicion) -> bool:
    """Without Send and Recv, waiting in an all-to-all within the host passes for own time."""
    layout, score = case.layout, case.run.score
    worst = score[layout.host == layout.host[case.gpu]].max()
    return not layout.sends[case.gpu] and bool(score[case.gpu] < constants.TIED * worst)


def _waits_itself(case: Suspicion) -> bool:
    """Delay inherited in a Recv makes a GPU late in each gradient bucket, which counts it many times."""
    return bool(case.run.waiting.held_up[case.gpu] > constants.PART_OF_WORST * case.run.score[case.gpu])


def _may_be_in_first_step(case: Suspicion) -> bool:
    return not case.was_calm and case.scorer.is_early(case.layout, case.gpu)


def _writes_checkpoints(case: Suspicion) -> bool:
    """Rank 0 pauses again and again by design. Any other GPU must have done so several times."""
    scorer, gpu = case.scorer, case.gpu
    span = scorer.history[:, gpu, -case.samples :]
    paused_us = span[PAUSED]
    if case.layout.sends[gpu] and scorer.past.known:
        # Peers that wait out a pause in Send and Recv are on time for the collective that would show it.
        slowdown = scorer.sample_periods_us()[-case.samples :] / scorer.past.period_us
        stood_still = slowdown > constants.PAUSE_SLOWDOWN
        paused_us = np.maximum(paused_us, span[WALL] * (1 - 1 / slowdown) * stood_still)
    pauses = int((paused_us > 0).sum())
    # In a job with long steps, every step's delay is a long one.
    if pauses >= constants.FAULTY_SHARE * case.samples:
        return False
    mostly = paused_us.sum() > constants.PART_OF_WORST * case.run.score[gpu] * scorer.span_us(
        gpu, case.samples
    )
    return bool(mostly and (pauses < scorer.span_samples or case.layout.leads_its_peers[gpu]))


def _may_overlap_unseen(case: Suspicion) -> bool:
    """The single slot of old plugins can hide overlap, which makes a GPU that is 1% slower look very slow."""
    scorer, gpu = case.scorer, case.gpu
    unsure = not case.is_proven and case.has_gaps and not scorer.steps.shows_carry_over(case.layout, gpu)
    scorer.undecided |= unsure
    return unsure


def _may_be_miscounted(case: Suspicion) -> bool:
    """Lost records are filled in by guesses, so a cost that longer steps do not prove must last longer."""
    strength = case.scorer.gpus["strength"][case.gpu]
    return case.has_gaps and not case.is_proven and bool(strength < constants.STRENGTH_WITH_GAPS)


def _may_drift(case: Suspicion) -> bool:
    """Concerns only a cost that longer steps do not prove. Drift, once seen, is remembered in the scorer."""
    scorer, layout, gpu, excess = case.scorer, case.layout, case.gpu, case.trimmed.excess
    if case.is_proven:
        return False
    lost = scorer.history[LOST]
    if len(recent := scorer.history[BY_OWN_TIME, gpu, -scorer.since_restart :]) > 1:
        scorer.drifts |= drift.grew_for_free(recent, scorer.sample_periods_us()[-len(recent) :])
    # Where CPUs run ahead, the lag from the start-up stays for hundreds of steps, and shifts all waiting.
    if not drift.is_steady(lost[[gpu]])[0] or scorer.steps.started_last(layout, case.alike(), scorer.step_us):
        return True
    scorer.drifts |= drift.others_wander(lost, gpu) or drift.peers_spread_out(
        excess[layout.peers(gpu)], excess[gpu]
    )
    scorer.undecided |= scorer.drifts
    return scorer.drifts


def _may_wait_unrecorded(case: Suspicion) -> bool:
    """A victim whose waiting went unrecorded looks as late as the GPU that it waited for."""
    if not case.scorer.guesses():
        return False
    rivals = np.intersect1d(case.alike(), case.layout.partners(case.gpu))
    unsure = len(rivals) > 1 and not is_whole_host(case.layout, rivals)
    # A stage's ordinary waiting in a Recv passes for own time if the plugin dropped that record.
    unsure |= case.scorer.loses_lanes() and not case.is_proven
    case.scorer.undecided |= unsure
    return unsure


# A suspect pages unless one of these holds.
EXCUSES: tuple[Callable[[Suspicion], bool], ...] = (
    _costs_little,
    _is_dwarfed,
    _may_wait_for_host_mate,
    _waits_itself,
    _may_be_in_first_step,
    _writes_checkpoints,
    _may_wait_unrecorded,
    _may_overlap_unseen,
    _may_drift,
    _may_be_miscounted,
)


def excuse(case: Suspicion) -> str | None:
    return next((rule.__name__ for rule in EXCUSES if rule(case)), None)


def is_whole_host(layout: Layout, gpus: Array) -> bool:
    host = layout.host[gpus[0]]
    on_host = int((layout.host == host).sum())
    return bool((layout.host[gpus] == host).all()) and len(gpus) >= constants.WHOLE_HOST_SHARE * on_host


def same_cause(case: Suspicion) -> tuple[list[int], bool]:
    """The GPUs of one incident, the suspect first, and whether each of them is known to be slow itself."""
    layout, gpu, score = case.layout, case.gpu, case.run.score
    if case.scorer.coverage()[gpu] < constants.COVERAGE_TO_NAME_GPU * layout.sample:
        mates = np.flatnonzero(layout.host == layout.host[gpu])
        return [gpu, *mates[mates != gpu].tolist()], len(mates) == 1
    gpus = case.alike()
    gpus = gpus[layout.host[gpus] == layout.host[gpu]]
    if is_whole_host(layout, gpus):
        return [gpu, *gpus[gpus != gpu].tolist()], True
    # Neighbouring ranks that are equally late may be waiting for one of them in an unrecorded all-to-all.
    tied = gpus[(score[gpus] >= constants.TIED * score[gpu]) & np.isin(gpus, layout.peers(gpu))]
    if len(tied) > 1 and np.ptp(tied) == len(tied) - 1 and not layout.exchanges[gpu]:
        return [gpu, *tied[tied != gpu].tolist()], False
    return [gpu], True
