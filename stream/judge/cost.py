"""How much a late GPU costs. With a past, that is how much longer the steps have become.

Without one there are only bounds. Waiting that overlaps computation is free, so a GPU's excess of own time is
the upper bound, and the lateness that was seen to be paid for is the lower.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from laterank.stream.columns import Array, clip, nan_as_zero
from laterank.stream.judge import constants
from laterank.stream.judge.attribute import Waiting, find_excess, find_waiting
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import JITTER, OPS, WALL, shares_of
from laterank.stream.judge.past import Past
from laterank.stream.judge.quantiles import group_quantile, typical_of


@dataclass(frozen=True)
class Attribution:
    """Whose delay one span of samples shows. By GPU, in shares of wall time."""

    own: Array
    waiting: Waiting
    # Its own time beyond its peers', as far as it was waited for. Then that less what overlap probably hides,
    # and less all that it may hide.
    excess: Array
    estimate: Array
    least: Array
    # How much its lateness changes from one collective to the next.
    jitter: Array
    # Of the whole job: the span's length, and by how much its steps are longer than the past's.
    wall_us: float
    lengthened: float


@dataclass(frozen=True)
class Assessment(Attribution):
    """The same, with what each GPU costs."""

    # What it costs the job: the best estimate and its bounds.
    score: Array
    low: Array
    high: Array
    # How much it has lengthened the steps, how much of that is sure, and what it seems to have always cost.
    added: Array
    measured: Array
    inferred: Array


def job_pace(amounts: Array) -> tuple[float, float]:
    """The wall time and the collectives of a span, as means over the GPUs that it measured."""
    measured = amounts[WALL] > 0
    count = np.count_nonzero(measured)
    return float(amounts[WALL][measured].sum() / count), float(amounts[OPS][measured].sum() / count)


def attribute(
    layout: Layout, cohort: Array, amounts: Array, past: Past, page_score: float, once: Array | float = 0
) -> Attribution:
    """`once` is as for `find_waiting`."""
    shares, own = shares_of(amounts, cohort)
    waiting, lengthened, grown = find_waiting(layout, shares, once), 0.0, np.zeros(len(own))
    wall_us, ops = job_pace(amounts)
    if past.known:
        lengthened, grown = past.compare(own, wall_us / ops, layout.typical_share)
    excesses = find_excess(layout, own, waiting, grown, lengthened, page_score)
    return Attribution(own, waiting, *excesses, shares[JITTER], wall_us, lengthened)


def assess(layout: Layout, found: Attribution, past: Past, page_score: float) -> Assessment:
    own, excess, estimate, lengthened = found.own, found.excess, found.estimate, found.lengthened
    priced = partial(Assessment, **vars(found))
    high = clip(excess, 0, 1)
    score, low = clip(_less_slack(layout, own, np.array([estimate, found.least])), 0, 1)
    # Even healthy peers wait for whichever is last by chance, and a repair does not save that.
    by_chance = typical_of(found.jitter) * math.sqrt(2 * math.log(len(own)))
    sure = np.where(
        high > constants.SATURATED,
        constants.SURE_IF_SATURATED,
        np.where(layout.sends, constants.SURE_IN_LANES, 1),
    )
    low = np.maximum(low - by_chance, 0) * sure
    # Without peers, a GPU that has always been slow cannot be told from one that has more work.
    unexplained = np.zeros(len(own))
    if layout.lacks_peers.any():
        unexplained = nan_as_zero(clip(own - np.nanmin(own), 0, 1)) * layout.lacks_peers
    if not past.known:
        high, nothing = np.maximum(high, unexplained), np.zeros(len(own))
        return priced(score=score, low=low, high=high, added=nothing, measured=nothing, inferred=score)

    # What a GPU already cost in the past has not made the steps longer since.
    old = clip(past.cost(), 0, score)
    old *= old >= constants.RESOLVED_SCORES * page_score
    risen = clip(excess - np.maximum(past.usual["excess"], 0), 0, 1)
    # Of several culprits, the worst sets the pace.
    part = risen / max(float(risen.max()), page_score)
    error = past.error(found.wall_us)
    new, new_low, new_high = (
        np.minimum(max(lengthened + margin, 0) * part, high) for margin in (0, -error, error)
    )
    # Where the job's noise makes the lengthening unsure, an estimate that agrees with it gains weight.
    gap = np.minimum(score, high) - new
    agreement = error**2 / np.maximum(error**2 + gap**2, 1e-12) * (new >= page_score)
    # A repair does not save the job's usual wait for the last GPU: about half of that GPU's lead.
    score = np.minimum(np.maximum(new + np.maximum(gap - past.waited / 2, 0) * agreement, old), high)
    low = np.minimum(np.maximum(new_low, np.minimum(low, old)), score)
    high = clip(new_high + past.usual["excess"], score, high)
    high = np.where(new < page_score, np.maximum(high, unexplained), high)
    # An estimate far above the threshold is a second witness, so the steps need only have lengthened at all.
    measured = np.where(
        ((new_low > 0) | (agreement >= constants.AGREEING)) & (estimate >= 2 * page_score), new, new_low
    )
    return priced(
        score=score, low=low, high=high, added=new, measured=np.minimum(measured, risen), inferred=old
    )


def stage_own(layout: Layout, own: Array) -> Array:
    """For each GPU, the share of own time that its pipeline stage needs."""
    return group_quantile(layout.stage, clip(own, 0, 1), constants.STAGE_QUANTILE)


def _less_slack(layout: Layout, own: Array, excess: Array) -> Array:
    if layout.stage.max() < 1:
        return excess
    needed = stage_own(layout, own)
    slack = nan_as_zero(np.nanmax(needed) - needed)
    cost: Array = excess - clip(excess, 0, slack) * (1 - constants.COST_WITHIN_SLACK)
    return cost
