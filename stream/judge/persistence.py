"""Decides whose high score is a lasting fault, and not luck, a pause or its turn to be slow."""

import math

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge.anchors import LONGEST_STEP_US
from laterank.stream.judge.first_steps import may_be_starting
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.noise import Noise, in_blocks
from laterank.stream.judge.pace import BEHIND, BEHIND_PEERS, EXCESS, HISTORY, OWN, STEPS, WALL_US, Pace
from laterank.stream.judge.quantiles import quantile
from laterank.stream.judge.victims import may_be_victims

# A point counts as late from this part of the paging score on.
_LATE_PART = 0.4
# A delay may come at one spot of a step that spans several points: then blocks of points are tested.
_BLOCK_POINTS = (2, 3, 4)
# A score under this many times the threshold must last this many times as long.
_CLEAR_SCORES, _FAINT_SPANS = 1.4, 3
# Two or three GPUs show too little of their job's noise.
_FEW_GPUS_MARGIN = 1.15


def lasting(pace: Pace, layout: Layout, gpus: Array, page_score: float) -> dict[int, float]:
    """Those of the GPUs that are late for good, each with its score over the span that showed it."""
    late_points = (pace.history[EXCESS, gpus] >= _LATE_PART * page_score).sum(axis=1)
    gpus = gpus[(late_points >= pace.span_points) & (pace.gpus["score"][gpus] >= page_score / 2)]
    found: dict[int, float] = {}
    if len(gpus):
        for blocks, block_points in _spans(min(pace.span_points + 2 * pace.loses_many(), HISTORY)):
            found = _Span(pace, layout, blocks, block_points, page_score).late_ones(gpus) | found
    return found


def _spans(shortest: int) -> list[tuple[int, int]]:
    """As (blocks, points in a block). A faint fault in a noisy job shows only over a longer span."""
    spans, blocks = [], shortest
    while blocks <= HISTORY:
        spans.append((blocks, 1))
        blocks += max(1, blocks // 3)
    return spans + [(shortest + 2, size) for size in _BLOCK_POINTS if (shortest + 2) * size <= HISTORY]


class _Span:
    def __init__(self, pace: Pace, layout: Layout, blocks: int, block_points: int, page_score: float) -> None:
        self._pace, self._layout, self._page_score = pace, layout, page_score
        self._blocks, self._block_points, self._points = blocks, block_points, blocks * block_points
        self._needed = blocks if block_points > 1 else max(pace.span_points, math.ceil(blocks * 0.8))

    def late_ones(self, gpus: Array) -> dict[int, float]:
        pace, page_score = self._pace, self._page_score
        gpus = gpus[pace.points[gpus] >= self._points]
        if self._block_points > 1:
            # Rank 0 is late now and then by design: it writes the checkpoints and the logs.
            gpus = gpus[[self._layout.series[anchor].rank != 0 for anchor in pace.anchors.series[gpus]]]
        excess, wall_us = pace.history[EXCESS, gpus], pace.history[WALL_US, gpus]
        recent = in_blocks(excess, wall_us, self._block_points)[:, -self._blocks :]
        often = (recent >= _LATE_PART * page_score).sum(axis=1) >= self._needed
        often &= recent.mean(axis=1) >= page_score * 0.8
        if not often.any():
            return {}
        gpus, recent = gpus[often], np.sort(recent[often], axis=1)
        excess = pace.mean(EXCESS, self._points, gpus)
        savings = pace.saving(self._layout, self._points, page_score)
        score = savings[gpus]
        # Without its largest blocks, so that a few pauses cannot carry the rest.
        steady = recent[:, : -max(1, self._blocks // 6)].mean(axis=1) * score / np.maximum(excess, 1e-9)
        long = self._points >= min(_FAINT_SPANS * pace.score_points(), HISTORY * 3 // 4)
        least = page_score * _CLEAR_SCORES ** ((not long) + pace.loses_many())
        least *= _FEW_GPUS_MARGIN if len(pace.points) < 4 else 1
        keep = (score >= least) & (steady >= 0.8 * page_score)
        # Nor can a pause and its fading wake.
        keep &= recent[:, self._blocks * 2 // 5] >= 0.25 * excess
        # Without any peer, only longer steps tell a slow GPU from one of a few that take turns.
        wall_us, steps = pace.history[WALL_US:, gpus, -self._points :].sum(axis=2)
        keep &= ~pace.anchors.alone()[gpus] | (pace.calm.lengthened(gpus, wall_us / steps) >= 0.4 * score)
        if keep.any():
            keep &= ~may_be_victims(pace, self._layout, gpus, self._points, savings)
        matched = (pace.mean(BEHIND, self._points, gpus) >= 0.8 * excess) & (not pace.loses_many())
        # Against its own past, a GPU's excess stands in for the waiting and so is no second witness.
        matched &= ~pace.lacks_peers(self._layout)[gpus] | (
            pace.mean(BEHIND_PEERS, self._points, gpus) >= 0.5 * excess
        )
        noise = {each: Noise(pace, self._blocks, self._block_points, each) for each in set(matched[keep])}
        return {
            int(gpus[at]): float(score[at])
            for at in np.flatnonzero(keep)
            if not noise[matched[at]].explains(gpus[at], self._needed)
            and not may_be_starting(pace, self._layout, gpus[at])
            and not self._may_be_one_step(gpus[at])
        }

    def _may_be_one_step(self, gpu: int) -> bool:
        """Whether the span may lie within one long backward pass, whose gradients go out in buckets.

        Lateness then climbs from bucket to bucket, until the peers never leave NCCL.
        """
        pace, layout = self._pace, self._layout
        if pace.rhythm.step_us:
            return False
        anchor, span = layout.series[pace.anchors.series[gpu]], pace.history[:, gpu, -self._points :]
        late_us = span[BEHIND_PEERS] * span[WALL_US] / span[STEPS]
        climbs = late_us[1:] > 1.05 * np.maximum(late_us[:-1], 0)
        saturated = (span[OWN] - span[BEHIND_PEERS] < 0.1)[1:] & (anchor.op == "AllReduce")
        over = span[EXCESS, 1:] < _LATE_PART * self._page_score
        few_buckets = span[STEPS].mean() <= 8 and span[WALL_US].sum() < LONGEST_STEP_US
        return bool(few_buckets and (climbs | saturated | over).all() and self._points < HISTORY // 2)


def run_length_us(pace: Pace, gpu: int, page_score: float) -> int:
    """How long the GPU has been late: the stretch of points, up to the newest, that stands out most."""
    newest_first = pace.history[:, gpu, ::-1]
    level = max(_LATE_PART * page_score, 0.3 * quantile(newest_first[EXCESS, : pace.span_points], 0.5))
    points = int(np.cumsum(newest_first[EXCESS] - level).argmax()) + 1
    return int(newest_first[WALL_US, :points].sum())
