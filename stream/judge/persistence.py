"""Decides whose high score is a lasting fault, and not luck, a pause or its turn to be slow."""

import math
from functools import cached_property

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.pace import BEHIND, BEHIND_PEERS, EXCESS, HISTORY, OWN, STEPS, WALL_US, Pace
from laterank.stream.judge.quantiles import TYPICAL, group_quantile, quantile
from laterank.stream.judge.rhythm import LONGEST_STEP_US

# A point counts as late from this part of the paging score on.
_LATE_PART = 0.4
# Standard deviations by which a score must stand out. A fleet makes millions of such tests a day.
_SIGMAS = 5.5
# The chance, over all GPUs, that the job's ordinary spikes line up like this.
_CHANCE = 1e-5
# A delay may come at one spot of a step that spans several points: then blocks of points are tested.
_BLOCK_POINTS = (2, 3, 4)
# Periods of an anchor, and how often it may run in one step that is longer than a span.
_QUICK_US, _SLOW_US = 200_000, 2_000_000
_LAYERS_IN_STEP, _BUCKETS_IN_STEP = 100, 9
# A score under this many times the threshold must last this many times as long.
_CLEAR_SCORES, _FAINT_SPANS = 1.4, 3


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
        recent = self._in_blocks(gpus)[0][:, -self._blocks :]
        often = (recent >= _LATE_PART * page_score).sum(axis=1) >= self._needed
        often &= recent.mean(axis=1) >= page_score * 0.8
        if not often.any():
            return {}
        gpus, recent = gpus[often], np.sort(recent[often], axis=1)
        excess = pace.mean(EXCESS, self._points, gpus)
        savings = pace.saving(self._layout, self._points, page_score)
        score = savings[gpus]
        # Without its largest block, so that one long pause cannot carry the rest.
        steady = recent[:, :-1].mean(axis=1) * score / np.maximum(excess, 1e-9)
        long = self._points >= min(_FAINT_SPANS * pace.score_points(), HISTORY * 3 // 4)
        least = page_score * (1 if long else _CLEAR_SCORES**2 if pace.loses_many() else _CLEAR_SCORES)
        keep = (score >= least) & (steady >= 0.8 * page_score)
        if pace.loses_many():
            # A victim whose waiting went unrecorded looks as late as the GPU that it waited for.
            keep &= score >= pace.anchors.worst_partner(self._layout, savings)[gpus]
        if keep.any():
            keep &= self._stands_out(excess, recent) & self._is_waited_for(gpus, score)
        return {
            gpu: value
            for gpu, value in zip(gpus[keep].tolist(), score[keep].tolist(), strict=True)
            if not self._could_be_chance(gpu) and not self._may_be_one_step(gpu)
        }

    def _in_blocks(self, gpus: Array | slice) -> tuple[Array, Array]:
        """The excess in each block of the whole history, and whether the block has any points."""
        excess, wall_us = self._pace.history[EXCESS, gpus], self._pace.history[WALL_US, gpus]
        if self._block_points > 1:
            shape = -1, HISTORY // self._block_points, self._block_points
            excess, wall_us = (
                rows[:, HISTORY % self._block_points :].reshape(shape) for rows in (excess, wall_us)
            )
            excess, wall_us = (excess * wall_us).sum(axis=2), wall_us.sum(axis=2)
            excess = excess / np.maximum(wall_us, 1)
        return excess, wall_us > 0

    def _stands_out(self, excess: Array, recent: Array) -> Array:
        pace = self._pace
        scored = np.flatnonzero(pace.points >= self._points)
        usual = max(0.0, quantile(pace.mean(EXCESS, self._points, scored), TYPICAL)) if len(scored) > 2 else 0
        if len(scored) >= 8:
            # The spread of own time among peers, taken from their faster half, which holds no culprit.
            own = pace.mean(OWN, self._points, scored)
            noise = -quantile(own - group_quantile(pace.anchors.group[scored], own, TYPICAL), 0.1) / 1.03
            # Among a few, that is a rough guess.
            noise = max(noise, self._noise_in_time * min(1, 16 / len(scored)))
        else:
            noise = self._noise_in_time
        # The lowest block may hold the onset, which is no noise.
        own_noise = recent[:, 1:].std(axis=1, ddof=1) / math.sqrt(self._blocks)
        stands_out: Array = excess - usual >= _SIGMAS * np.maximum(noise, own_noise / 2)
        return stands_out

    @cached_property
    def _noise_in_time(self) -> float:
        """The standard error of a span's mean, from how much a typical GPU moves from block to block."""
        excess, filled = self._in_blocks(slice(None, None, max(1, len(self._pace.points) // 256)))
        moves = np.abs(np.diff(excess, axis=1))[filled[:, :-1]]
        return quantile(moves, 0.5) / 0.954 / math.sqrt(self._blocks) if moves.size else 0.0

    def _is_waited_for(self, gpus: Array, score: Array) -> Array:
        """A GPU that mostly waits for its peers only seems late, as their waits were counted twice."""
        group = self._pace.anchors.group
        agrees = self._pace.mean(BEHIND_PEERS, self._points, gpus) > -0.5 * score
        if self._pace.loses_many():
            # Own time then rests on guesses, so the collectives that were matched must bear it out.
            behind = np.sort(self._pace.history[BEHIND, gpus, -self._points :], axis=1)
            elsewhere = self._pace.mean(BEHIND, self._points, gpus) - self._pace.mean(
                BEHIND_PEERS, self._points, gpus
            )
            agrees &= (behind[:, :-1].mean(axis=1) >= 0.2 * score) & (elsewhere > -0.05 * score)
        waited_for: Array = agrees | (np.bincount(group)[group[gpus]] < 2)
        return waited_for

    def _could_be_chance(self, gpu: int) -> bool:
        """Whether other GPUs are late by as much so often, or for so long, that this may be just its turn."""
        (excess, filled), blocks = self._in_blocks(slice(None)), self._blocks
        late = excess >= 0.6 * quantile(excess[gpu, -blocks:], 0.4)
        # Runs that still go on may be faults of their own.
        ongoing = np.logical_and.accumulate(late[:, ::-1], axis=1)[:, ::-1]
        ongoing[ongoing.sum(axis=1) < 3] = False
        ongoing[late[:, -blocks:].sum(axis=1) >= self._needed, -blocks:] = True
        ongoing[gpu] = True
        passing = late & ~ongoing
        rate = passing.sum() / max(1, (filled & ~ongoing).sum())
        hits = int(late[gpu, -blocks:].sum())
        if len(excess) * math.comb(blocks, hits) * rate**hits > _CHANCE:
            return True
        edges = np.flatnonzero(np.diff(np.pad(passing, ((0, 0), (1, 1))).ravel()))
        longest_turn = int((edges[1::2] - edges[::2]).max(initial=0))
        return longest_turn >= 3 and int(late[gpu].sum()) < min(2.5 * longest_turn, late.shape[1])

    def _is_early(self, gpu: int) -> bool:
        """Whether a job with a slow anchor may still be in its first steps."""
        pace, facts = self._pace, self._layout.of_series
        anchor, channels = pace.anchors.series[gpu], pace.anchors.channels
        channel = facts["channel"][anchor]
        scatters = facts["channel"][facts["scatters"] & (facts["comm"] == facts["comm"][anchor])]
        if facts["gathers"][anchor] and not len(scatters):
            return bool(channels["ops"][channel] < _LAYERS_IN_STEP)
        if pace.anchors.shard_layers(self._layout)[gpu]:
            # The first gradients came after a forward pass, which is a third of a step.
            started_us = channels["first_us"].min()
            return bool(pace.cut_us - started_us < 8 * (channels["first_us"][scatters[0]] - started_us))
        return bool(pace.step_us > _SLOW_US and channels["ops"][channel] < _BUCKETS_IN_STEP)

    def _may_be_one_step(self, gpu: int) -> bool:
        """Whether the span may lie within one long backward pass, whose gradients go out in buckets.

        Lateness then climbs from bucket to bucket, until the peers never leave NCCL.
        """
        pace, layout = self._pace, self._layout
        if pace.rhythm.step_us:
            return False
        anchor, span = layout.series[pace.anchors.series[gpu]], pace.history[:, gpu, -self._points :]
        young = pace.points[gpu] * span[WALL_US].mean() < LONGEST_STEP_US
        from_start = young and pace.calm.gpus["wall_us"][gpu] < 3 * pace.history[WALL_US, gpu].max()
        if from_start and layout.stage[gpu] >= 0 and not _has_shown_its_step(pace, layout, gpu):
            return True
        if from_start and pace.step_us > _QUICK_US and self._is_early(gpu):
            return True
        late_us = span[BEHIND_PEERS] * span[WALL_US] / span[STEPS]
        climbs = late_us[1:] > 1.05 * np.maximum(late_us[:-1], 0)
        saturated = (span[OWN] - span[BEHIND_PEERS] < 0.1)[1:] & (anchor.op == "AllReduce")
        over = span[EXCESS, 1:] < _LATE_PART * self._page_score
        few_buckets = span[STEPS].mean() <= 8 and span[WALL_US].sum() < LONGEST_STEP_US
        return bool(few_buckets and (climbs | saturated | over).all() and self._points < HISTORY // 2)


def _has_shown_its_step(pace: Pace, layout: Layout, gpu: int) -> bool:
    """Whether a pipeline has twice run a collective that joins stages or hosts, as at a step's end."""
    facts = layout.of_series
    ops, own = pace.anchors.channels["ops"][facts["channel"]], facts["gpu"] == gpu
    enders = layout.across_stages
    # Sharded layers join hosts in every microbatch, and a few slow ones would fill the span.
    if pace.step_us < _QUICK_US or not pace.anchors.shard_layers(layout)[gpu]:
        enders = enders | (facts["synchronous"] & (facts["nnodes"] > 1))
    return bool(ops[enders & own if (enders & own).any() else enders].max(initial=0) >= 2)


def run_length_us(pace: Pace, gpu: int, page_score: float) -> int:
    """How long the GPU has been late: the stretch of points, up to the newest, that stands out most."""
    newest_first = pace.history[:, gpu, ::-1]
    level = max(_LATE_PART * page_score, 0.3 * quantile(newest_first[EXCESS, : pace.span_points], 0.5))
    points = int(np.cumsum(newest_first[EXCESS] - level).argmax()) + 1
    return int(newest_first[WALL_US, :points].sum())
