"""Classify: the policy on which late GPUs are named, and which of them are one cause."""

from collections.abc import Callable

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge import constants, drift
from laterank.stream.judge.experts import has_more_tokens
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import PAUSED, ROWS, WALL, own_by_sample, periods_of
from laterank.stream.judge.quantiles import group_quantile
from laterank.stream.judge.scorer import LOST
from laterank.stream.judge.suspicion import Suspicion


def _costs_little(case: Suspicion) -> bool:
    return case.cost < case.page_score


def _is_dwarfed(case: Suspicion) -> bool:
    return bool(case.run.score[case.gpu] < constants.PART_OF_WORST * case.run.score.max())


def _may_wait_for_host_mate(case: Suspicion) -> bool:
    return bool(_may_wait_on_host(case.layout, case.run.score, np.array([case.gpu]))[0])


def _may_wait_on_host(layout: Layout, score: Array, gpus: Array) -> Array:
    """For GPUs of one host. Without Send and Recv, waiting in an all-to-all there passes for own time."""
    worst = score[layout.host == layout.host[gpus[0]]].max()
    may_wait: Array = ~layout.sends[gpus] & (score[gpus] < constants.TIED * worst)
    return may_wait


def _may_be_in_first_step(case: Suspicion) -> bool:
    if case.has_sure_past and case.is_proven:
        # One slow step of a few buckets looks like that too.
        return case.scorer.steps.may_count_buckets(case.layout)
    return case.scorer.is_early(case.layout, case.gpu)


def _writes_checkpoints(case: Suspicion) -> bool:
    """Rank 0 pauses again and again by design. Any other GPU must have done so several times."""
    layout, scorer, gpu, span = case.layout, case.scorer, case.gpu, case.scorer.latest(case.samples)
    # Lateness is measured from a mean that includes the GPU itself, so one of two shows half of its pause.
    paused_us = span[PAUSED, gpu] / (1 - 1 / max(layout.replicas[gpu], 2))
    if layout.sends[gpu] and scorer.past.known:
        # Peers that wait out a pause in Send and Recv are on time for the collective that would show it.
        slowdown = periods_of(span) / scorer.past.period_us
        stood_still = slowdown > constants.PAUSE_SLOWDOWN
        paused_us = np.maximum(paused_us, span[WALL, gpu] * (1 - 1 / slowdown) * stood_still)
    pauses = int((paused_us > 0).sum())
    # In a job with long steps, every step's delay is a long one.
    if pauses >= constants.FAULTY_SHARE * len(paused_us):
        return False
    mostly = paused_us.sum() > constants.PART_OF_WORST * case.run.score[gpu] * span[WALL, gpu].sum()
    # Where every host writes its own part, the others pause while rank 0 does.
    beside_leader = span[PAUSED, layout.leads_its_peers].sum(axis=0) >= constants.PART_OF_WORST * paused_us
    is_writer = layout.leads_its_peers[gpu] or paused_us[beside_leader].sum() > paused_us.sum() / 2
    return bool(mostly and (pauses < scorer.span_samples or is_writer))


def _has_more_tokens(case: Suspicion) -> bool:
    """A GPU whose experts get more tokens than the others is late because it has more to do."""
    return has_more_tokens(case.layout, case.scorer, case.gpu, case.run, case.samples, case.page_score)


def _may_overlap_in_ring(case: Suspicion) -> bool:
    """Ring attention passes blocks on beside its computation, and each hop shows the same slight lag again.

    Only longer steps, or lateness in collectives, show that such a GPU costs time.
    """
    is_late = case.trimmed.waiting.late[case.gpu] >= constants.PART_OF_WORST * case.cost
    return case.layout.in_ring[case.gpu] and not (case.is_proven or is_late)


def _may_overlap_unseen(case: Suspicion) -> bool:
    """The single slot of old plugins can hide overlap, which makes a GPU that is 1% slower look very slow."""
    scorer, gpu = case.scorer, case.gpu
    unsure = not case.is_proven and case.has_gaps and not scorer.steps.shows_carry_over(case.layout, gpu)
    scorer.undecided |= unsure
    return unsure


def _may_drift(case: Suspicion) -> bool:
    """Concerns only a cost that longer steps do not prove. Drift, once seen, is remembered in the scorer."""
    scorer, gpu, excess = case.scorer, case.gpu, case.trimmed.excess
    if case.is_proven:
        return False
    scorer.suspect()
    settled = drift.settled(scorer.sample_periods_us(), scorer.steps.started_unevenly())
    if scorer.drifts or settled.sum() < constants.SAMPLES_IN_SPAN:
        return True
    own = own_by_sample(scorer.history[:ROWS, :, settled], scorer.steps.cohort)
    lost, peers, host = scorer.history[LOST][:, settled], case.layout.peers(gpu), case.layout.host
    alike = case.alike()
    if host.max() and is_whole_host(case.layout, alike[host[alike] == host[gpu]]):
        # Uneven batches blur a GPU's lead more than a host's, so from here on each host counts as one GPU.
        own, lost, excess = (drift.by_host(host, each) for each in (own, lost, excess))
        peers, gpu = np.unique(host[peers]), host[gpu]
    leads = drift.leads_of(own, gpu)
    wandering = drift.wandering(leads)
    # A fault that has just begun changes the leads too, but it does not keep the pace.
    scorer.drifts = bool(case.run.added[case.gpu] < case.page_score) and (
        wandering > constants.SURE_WANDERING_PART
        or drift.built_up(leads)
        or drift.peers_spread_out(excess[peers], excess[gpu])
    )
    scorer.undecided |= scorer.drifts
    return (
        scorer.drifts
        # A small cost is within what drift and the estimate's own error can give.
        or case.cost < constants.UNPROVEN_SCORES * case.page_score
        or wandering > constants.WANDERING_PART
        or not drift.is_steady(lost[gpu])
        # Where CPUs run ahead, the lag from the start-up stays for hundreds of steps, and shifts all waiting.
        or scorer.steps.started_last(case.layout, case.alike(), scorer.step_us)
    )


def _may_wait_unrecorded(case: Suspicion) -> bool:
    """A victim whose waiting went unrecorded looks as late as the GPU that it waited for."""
    if not case.scorer.losses.are_many():
        return False
    rivals = np.intersect1d(case.alike(), case.layout.partners(case.gpu))
    unsure = len(rivals) > 1 and not is_whole_host(case.layout, rivals)
    # A stage's ordinary waiting in a Recv passes for own time if the plugin dropped that record.
    unsure |= case.scorer.losses.of_lanes() and (not case.is_proven or _grew_with_the_work(case))
    case.scorer.undecided |= bool(unsure)
    return unsure


def _grew_with_the_work(case: Suspicion) -> bool:
    """Whether only its own past accuses it, and the steps have lengthened by far more than it costs."""
    lengthened = np.median(case.scorer.lengthened()[-case.samples :])
    return bool(case.layout.lacks_peers[case.gpu] and case.cost < constants.PART_OF_WORST * lengthened)


def _is_tied_to_other_hosts(case: Suspicion) -> bool:
    """Whole neighbouring hosts that are equally slow may wait for one GPU in an unrecorded all-to-all."""
    layout, score = case.layout, case.run.score
    if layout.sends[case.gpu]:
        return False
    of_host = group_quantile(layout.host, score, constants.TYPICAL)
    tied = np.abs(of_host - of_host[case.gpu]) <= constants.SAME_COST_PART * of_host[case.gpu]
    tied, hosts = np.flatnonzero(tied), np.bincount(layout.host[tied])
    unsure = bool(of_host[case.gpu] >= case.page_score and (hosts > 1).sum() > 1 and _are_neighbours(tied))
    case.scorer.undecided |= unsure
    return unsure


# A suspect pages unless one of these holds.
EXCUSES: tuple[Callable[[Suspicion], bool], ...] = (
    _costs_little,
    _is_dwarfed,
    _may_wait_for_host_mate,
    _may_be_in_first_step,
    _writes_checkpoints,
    _may_wait_unrecorded,
    _is_tied_to_other_hosts,
    _has_more_tokens,
    _may_overlap_in_ring,
    _may_overlap_unseen,
    _may_drift,
)


def excuse(case: Suspicion) -> str | None:
    return next((rule.__name__ for rule in EXCUSES if rule(case)), None)


def _are_neighbours(gpus: Array) -> bool:
    return len(gpus) > 1 and bool(np.ptp(gpus) == len(gpus) - 1)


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
        may_wait = case.scorer.losses.are_many() or _may_wait_on_host(layout, score, gpus).any()
        return [gpu, *gpus[gpus != gpu].tolist()], len(gpus) == 1 or not may_wait
    # Neighbouring ranks that are equally late may be waiting for one of them in an unrecorded all-to-all.
    tied = gpus[(score[gpus] >= constants.TIED * score[gpu]) & np.isin(gpus, layout.peers(gpu))]
    if _are_neighbours(tied) and not layout.exchanges[gpu]:
        return [gpu, *tied[tied != gpu].tolist()], False
    return [gpu], True
