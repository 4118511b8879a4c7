"""The evidence against a GPU that has passed the test: since when it is late, and whether that is proven."""

from collections.abc import Callable

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge import constants
from laterank.stream.judge.cost import Assessment
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import OPS, WALL
from laterank.stream.judge.paused_samples import without_pauses
from laterank.stream.judge.scorer import BY_OWN_TIME, Scorer

# Scorer.assess for one layout and paging score.
Assessor = Callable[..., Assessment]


def fault_samples(scorer: Scorer, gpu: int) -> int:
    """The test's run, less any time at its start in which the GPU was late but did not slow the steps."""
    run, span = int(scorer.gpus["run"][gpu]), scorer.span_samples
    if not scorer.past.known or run <= span:
        return run
    cost = np.minimum(scorer.history[BY_OWN_TIME, gpu], scorer.lengthened())[-run:]
    slowing = cost >= constants.PART_OF_WORST * np.median(cost[-span:])
    return max(run - int(slowing.argmax()), span)


class Suspicion:
    """A GPU that the test has found late too often for chance, over the samples that showed it."""

    def __init__(self, layout: Layout, scorer: Scorer, gpu: int, assess: Assessor, page_score: float) -> None:
        self.layout, self.scorer, self.gpu, self.page_score = layout, scorer, gpu, page_score
        self.samples = fault_samples(scorer, gpu)
        self.run, self.trimmed = assess(self.samples), assess(self.samples, trimmed=True)
        # Longer steps prove a cost best against a past in which the GPU was not yet late.
        before = scorer.history[BY_OWN_TIME, gpu, : -self.samples]
        calm_samples = int((before < constants.PART_OF_WORST * self.run.excess[gpu]).sum())
        was_calm = calm_samples > constants.LEAST_PAST_SAMPLES
        self.has_sure_past = was_calm or len(scorer.past.ops) >= constants.SURE_PAST_SAMPLES
        self.has_gaps = bool(scorer.coverage()[gpu] < constants.WHOLE_WITH_LITTLE_LOSS)
        proof_scores = constants.PROOF_IN_DOUBT_SCORES if scorer.undecided or not was_calm else 1
        if self.has_gaps:
            proof_scores = constants.PROOF_WITH_GAPS_SCORES
        if not self.has_sure_past:
            proof_scores = constants.PROOF_IN_SHORT_PAST_SCORES
        measured = float(self.trimmed.measured[gpu])
        self.cost = measured + float(self.trimmed.inferred[gpu])
        self.is_proven = measured >= proof_scores * page_score and self._slows_the_steps(measured)

    def _slows_the_steps(self, measured: float) -> bool:
        """Whether the steps are long while it is late, and were short just before.

        Pauses, an earlier change of pace, and samples that hold parts of steps all lengthen the mean too.
        """
        scorer, excess = self.scorer, self.trimmed.excess[self.gpu]
        swing = scorer.past.swing_us / scorer.history[WALL, self.gpu].mean()
        is_noisy = swing > max(constants.SWING_PART * measured, constants.PARTS_SWING)
        # An excess that agrees with the lengthening is a second witness.
        if is_noisy and measured < constants.TIED * excess:
            return False
        periods_us, by_sample = scorer.sample_periods_us()[1:], scorer.history[BY_OWN_TIME, self.gpu, 1:]
        late = by_sample >= min(constants.PART_OF_WORST * excess, by_sample.max())
        # Within its run, the other GPUs of a slow host lengthen the samples in which this one is not late.
        calm = without_pauses(*(scorer.history[row, :, 1:].mean(axis=0) for row in (WALL, OPS))) & ~late
        calm_us = periods_us[: -self.samples][calm[: -self.samples]][-constants.LEAST_PAST_SAMPLES :]
        before_us = max(scorer.past.period_us, np.median(calm_us) if len(calm_us) else 0)
        late_us = np.median(periods_us[late][-self.samples :])
        return bool(1 - before_us / late_us >= constants.LATE_SAMPLES_PART * measured)

    def alike(self) -> Array:
        """The GPUs, this one among them, that cost about as much or more."""
        run = self.run
        return np.flatnonzero(run.score >= constants.PART_OF_WORST * run.score[self.gpu])
