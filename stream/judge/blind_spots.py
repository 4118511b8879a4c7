"""Finds what a job's records cannot show, so that its verdict can say so instead of `healthy`."""

from collections.abc import Sequence

import numpy as np

from laterank.model.blind_spots import BlindSpot
from laterank.stream.judge import constants
from laterank.stream.judge.attempt_state import AttemptState
from laterank.stream.judge.scorer import BY_MATCHING
from laterank.stream.stage_options import StageOptions


def find_blind_spots(
    attempt: AttemptState, siblings: Sequence[AttemptState], options: StageOptions
) -> list[BlindSpot]:
    """`siblings` are the job's other attempts that run at the same time."""
    layout, scorer = attempt.layout, attempt.scorer
    # A fault changes who is late, so while the steps are longer than at first, the first finding stands.
    if not scorer.past.known or (attempt.pairs_stages and not scorer.is_slower_than_at_first()):
        attempt.pairs_stages = _pairs_stages(attempt, options)
    like_a_stage = attempt.pairs_stages or any(_in_lock_step(attempt, other) for other in siblings)
    # Unrecorded waiting passes for own time, of which a benchmark of NCCL itself has none.
    may_hide_lanes = not (layout.sends.any() or (scorer.gpus["own"] < constants.QUEUED_OWN_SHARE).all())
    lacks_ranks = bool(layout.unseen_ranks or attempt.absent_gpus)
    # An absent rank leaves every collective incomplete, though the plugin may have lost nothing.
    has_gaps = not lacks_ranks or scorer.coverage().mean() < constants.WHOLE_WITH_LITTLE_LOSS
    found: dict[BlindSpot, bool] = {
        "send_recv": may_hide_lanes and like_a_stage,
        "unseen_waiting": may_hide_lanes and _slowed_by_unseen_waiting(attempt, options),
        "missing_ranks": lacks_ranks,
        "lost_records": scorer.losses.are_many() and has_gaps,
        "graph_replays": bool(scorer.steps.series["replays"].any()),
        "drifting_hosts": scorer.drifts,
        "no_peers": bool(layout.lacks_peers.any()),
        "ring_overlap": scorer.has_suspect and not attempt.incidents.active and bool(layout.in_ring.any()),
    }
    return [name for name, holds in found.items() if holds]


def _pairs_stages(attempt: AttemptState, options: StageOptions) -> bool:
    """Whether the attempt looks like the first and last stage of a pipeline.

    The two exchange the gradients of their shared embedding in pairs. The first stage ends its step last, so
    rank 0 is late in every pair from the start. So it is in a job of two replicas whose first is slow.
    """
    facts, steps = attempt.layout.of_series, attempt.scorer.steps
    # One collective in each step can seem to overlap by chance, so only certain overlap undoes a finding.
    overlaps = steps.channels["overlapped"][facts["channel"]] if attempt.pairs_stages else steps.overlaps
    # Replicas that shard or overlap their gradients, or send them in buckets, are no pair of stages.
    replicas = np.bincount(facts["comm"], facts["gathers"] | facts["scatters"] | overlaps) > 0
    replicas[facts["comm"][steps.counter[0]]] |= steps.ops_in_step > 1
    pairs = (facts["nranks"] == 2) & ~replicas[facts["comm"]]
    # Nor are two GPUs that meet more often than a pipeline can finish a step.
    launches = steps.series["ops"] * steps.launch_shares()[facts["channel"]]
    pairs &= launches * constants.SHORTEST_PIPELINE_STEP_US <= steps.age_us() + options.window_us
    # Nor is hybrid sharding, which gathers each layer twice, and sends each shard on to the other replica.
    gathered, scattered = (
        np.bincount(facts["gpu"], launches * facts[name])[facts["gpu"]] for name in ("gathers", "scatters")
    )
    as_often = np.maximum(launches, scattered) <= constants.SAME_RATE * np.minimum(launches, scattered)
    pairs &= ~(as_often & (gathered > constants.SAME_RATE * scattered))
    late = steps.series["behind_us"] > constants.RESOLVED_SCORES * options.page_score * steps.age_us()
    # With two replicas every GPU is in a pair, and those of the first and last stage are in one more.
    # All pairs count, since some replicas show their overlap sooner than others.
    counts = np.bincount(facts["gpu"], facts["nranks"] == 2)
    ends = counts == counts.max()
    firsts = int(ends[np.unique(facts["gpu"][pairs & late & (facts["rank"] == 0)])].sum())
    return firsts > 0 and 2 * firsts >= constants.WHOLE_HOST_SHARE * int(ends.sum())


def _slowed_by_unseen_waiting(attempt: AttemptState, options: StageOptions) -> bool:
    """Whether the steps have lengthened, and one GPU has become late by far too little to explain that, or
    the GPUs always arrive so nearly together that something must line them up.

    An unrecorded all-to-all in each layer takes up nearly all the waiting for a slow GPU. Every GPU then
    seems to compute for longer, and only the slow one's last layer shows as lateness.
    """
    scorer, span = attempt.scorer, attempt.scorer.span_samples
    if not scorer.past.known:
        attempt.unexplained_period_us = 0
        return False
    period_us = scorer.recent_period_us()
    if attempt.unexplained_period_us:
        # The past soon takes on the longer steps, so the doubt lasts until they are shorter again.
        if period_us <= attempt.unexplained_period_us:
            attempt.unexplained_period_us = 0
        return attempt.unexplained_period_us > 0
    lengthened = 1 - scorer.past.period_us / period_us
    if lengthened < constants.DOUBT_SCORES * options.page_score:
        return False
    late = float(scorer.history[BY_MATCHING, :, -span:].min(axis=1).max())
    least = max(constants.UNUSUAL_LATENESS * scorer.past.waited, constants.FAINT_SCORES * options.page_score)
    # No waiting at all means that none was measured.
    are_lined_up = 0 < scorer.past.waited < constants.LINED_UP_SHARE
    is_explained = attempt.incidents.active or scorer.latest_excess() >= constants.PART_OF_WORST * lengthened
    if (late >= least or are_lined_up) and not is_explained:
        attempt.unexplained_period_us = (scorer.past.period_us + period_us) / 2
    return attempt.unexplained_period_us > 0


def _in_lock_step(attempt: AttemptState, other: AttemptState) -> bool:
    """Without Send and Recv, nothing joins a pipeline's stages. But they keep the same pace."""
    slower, faster = sorted(each.scorer.steps.ops_per_us() for each in (attempt, other))
    return other.pairs_stages or faster <= constants.LOCK_STEP_RATIO * slower
