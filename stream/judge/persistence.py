"""Decides whose high score is a lasting fault, and not luck, a pause or its turn to be slow."""

import math

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.pace import BEHIND, BEHIND_PEERS, EXCESS, HISTORY, OWN, WALL_US, Pace
from laterank.stream.judge.quantiles import TYPICAL, group_quantile, quantile

# A point counts as late from this part of the paging score on.
LATE_PART = 0.4
# Standard errors by which the mean must stand out. A fleet makes millions of such tests a day.
_SIGMAS = 6.0
# The chance, over all GPUs, that the job's ordinary spikes line up like this.
_CHANCE = 1e-5


def lasting(pace: Pace, layout: Layout, gpus: Array, page_score: float) -> dict[int, float]:
    """Those of the GPUs that are late for good, each with its score over the span that showed it."""
    found: dict[int, float] = {}
    points = pace.span_points
    # A faint fault in a noisy job shows only over a longer span.
    while points <= HISTORY and len(gpus := gpus[pace.points[gpus] >= points]):
        needed = math.ceil(points * (1 if points == pace.span_points else 0.8))
        recent = pace.history[EXCESS, gpus, -points:]
        often = gpus[((recent >= LATE_PART * page_score).sum(axis=1) >= needed)]
        if len(often):
            for gpu, score in _standing_out(pace, layout, often, points, page_score).items():
                if gpu not in found and not _could_be_chance(pace, gpu, points, needed):
                    found[gpu] = score
        points += max(2, points // 2)
    return found


def _standing_out(
    pace: Pace, layout: Layout, gpus: Array, points: int, page_score: float
) -> dict[int, float]:
    recent = np.sort(pace.history[EXCESS, gpus, -points:], axis=1)
    score = pace.saving(layout, gpus, pace.mean(EXCESS, points, gpus))
    # Without its largest point, so that one long pause cannot carry the rest.
    steady = recent[:, :-1].mean(axis=1)
    keep = (score >= page_score) & (pace.saving(layout, gpus, steady) >= 0.8 * page_score)
    if not keep.any():
        return {}
    scored = np.flatnonzero(pace.points >= points)
    usual = max(0.0, quantile(pace.mean(EXCESS, points, scored), TYPICAL)) if len(scored) > 2 else 0.0
    # The lowest point may hold the onset, which is no noise.
    scatter = np.maximum(recent[:, 1:].std(axis=1, ddof=1) * 0.5, _noise(pace))
    keep &= recent.mean(axis=1) - usual >= _SIGMAS * scatter / math.sqrt(points)
    keep &= score >= _SIGMAS * 0.75 * _spread_among_peers(pace, scored, points)

    # Where collectives were matched, they must tell the same story as the totals.
    facts, has_peers = layout.of_series, np.bincount(pace.anchors.group)[pace.anchors.group[gpus]] > 1
    if facts["p2p"].any() or layout.unseen_ranks:
        keep &= ~has_peers | (pace.mean(BEHIND_PEERS, points, gpus) > -0.5 * score)
    else:
        keep &= ~has_peers | (pace.mean(BEHIND, points, gpus) >= 0.4 * page_score)
    return dict(zip(gpus[keep].tolist(), score[keep].tolist(), strict=True))


def _noise(pace: Pace) -> float:
    """How much a typical GPU's excess moves from one point to the next, as a standard deviation."""
    some = slice(None, None, max(1, len(pace.points) // 256))
    moves = np.abs(np.diff(pace.history[EXCESS, some], axis=1))[pace.history[WALL_US, some, :-1] > 0]
    return quantile(moves, 0.5) / 0.954 if moves.size else 0.0


def _spread_among_peers(pace: Pace, gpus: Array, points: int) -> float:
    """The standard deviation of own time among peers, from their faster half, which holds no culprit."""
    if len(gpus) < 8:
        return 0.0
    own = pace.mean(OWN, points, gpus)
    return -quantile(own - group_quantile(pace.anchors.group[gpus], own, TYPICAL), 0.1) / 1.03


def _could_be_chance(pace: Pace, gpu: int, points: int, needed: int) -> bool:
    """Whether other GPUs are late by as much so often, or for so long, that this may be just its turn."""
    excess, filled = pace.history[EXCESS], pace.history[WALL_US] > 0
    level = 0.5 * quantile(excess[gpu, -points:], 0.4)
    late = excess >= level
    # Runs that still go on may be faults of their own.
    ongoing = np.logical_and.accumulate(late[:, ::-1], axis=1)[:, ::-1]
    ongoing[late[:, -points:].sum(axis=1) >= needed, -points:] = True
    ongoing[ongoing.sum(axis=1) < points - 1] = False
    passing = late & ~ongoing
    rate = passing.sum() / max(1, (filled & ~ongoing).sum())
    if len(excess) * math.comb(points, needed) * rate**needed > _CHANCE:
        return True
    passing[gpu] = False
    edges = np.flatnonzero(np.diff(np.pad(passing, ((0, 0), (1, 1))).ravel()))
    turns = np.sort(edges[1::2] - edges[::2])
    return len(turns) > 1 and int(late[gpu].sum()) < 2 * int(turns[-2])


def run_length_us(pace: Pace, gpu: int, page_score: float) -> int:
    """How long the GPU has been late: the stretch of points, up to the newest, that stands out most."""
    newest_first = pace.history[:, gpu, ::-1]
    level = max(LATE_PART * page_score, 0.3 * quantile(newest_first[EXCESS, : pace.span_points], 0.5))
    points = int(np.cumsum(newest_first[EXCESS] - level).argmax()) + 1
    return int(newest_first[WALL_US, :points].sum())
