"""The `imbalance` verdict: time is lost to the shape of the workload, and no machine is to blame."""

import numpy as np

from laterank.model.incidents import Evidence
from laterank.stream.columns import Array, nan_as_zero
from laterank.stream.judge import constants
from laterank.stream.judge.attempt_state import AttemptState
from laterank.stream.judge.cost import stage_own
from laterank.stream.judge.detector import Detector, Event, WindowClosed
from laterank.stream.judge.experts import has_more_tokens
from laterank.stream.judge.incident_tracker import Finding
from laterank.stream.judge.measure import PAUSED, WALL
from laterank.stream.judge.quantiles import quantile
from laterank.stream.judge.scorer import LOST
from laterank.stream.judge.suspicion import fault_samples
from laterank.stream.stage_options import StageOptions

_CAUSE = "imbalance"


class Imbalance(Detector):
    # For how many samples one stage has been heavy, and the longest pause of the checkpoints found.
    heavy_samples: int = 0
    pause_us: float = 0
    # The samples since a link was last slow, which makes the waiting uneven too.
    usable_samples: int = 0

    def review(self, attempt: AttemptState, event: Event, options: StageOptions) -> None:
        if not (isinstance(event, WindowClosed) and event.sampled):
            return
        incidents, moment = attempt.incidents, attempt.moment(attempt.closed_us)
        is_open = _CAUSE in incidents.active
        level = options.page_score * (constants.RESOLVED_SCORES if is_open else 1)
        if incidents.current() in ("slow_link", "fabric"):
            self.heavy_samples = self.usable_samples = 0
        if attempt.transfers_slow and not is_open:
            return
        self.usable_samples += 1
        finding = (
            self._heavy_stage(attempt, level)
            or _hot_experts(attempt, level, options.page_score)
            or self._taking_turns(attempt, level)
        )
        if is_open:
            # Keep the incident open between checkpoints, for as long as they cost enough on average.
            patience_us = max(attempt.scorer.resolve_after_us(options), self.pause_us / level)
            if incidents.follow(_CAUSE, finding.score if finding else 0, bool(finding), moment, patience_us):
                incidents.refresh(_CAUSE, finding, moment)
        elif (
            finding
            and incidents.current() is None
            and not attempt.missing
            and not attempt.scorer.is_early(attempt.layout, 0)
        ):
            incidents.open(_CAUSE, finding, moment)

    def _heavy_stage(self, attempt: AttemptState, level: float) -> Finding | None:
        layout, scorer = attempt.layout, attempt.scorer
        last = int(layout.stage.max())
        if last < 1:
            return None
        own = nan_as_zero(stage_own(layout, scorer.gpus["own"]))
        # A middle stage finishes early, and may wait in a collective that is too small to be recorded.
        first = own[np.abs(layout.stage).argmin()]
        unseen = (
            constants.BACKWARD_SHARE
            * (1 - first)
            * np.maximum(layout.stage, 0)
            / last
            * (layout.stage < last)
        )
        own = np.maximum(own - unseen, np.minimum(own, first))
        by_stage, heaviest = own[np.unique(layout.stage, return_index=True)[1]], int(own.argmax())
        # Evenly spread, every stage would have the mean.
        saving = float(by_stage.max() - by_stage.mean())
        self.heavy_samples = self.heavy_samples + 1 if saving >= level * constants.IMBALANCE_SCORES else 0
        # A fault that has just begun is given time to be named as one.
        if self.heavy_samples < 2 * scorer.span_samples:
            return None
        lighter = quantile(by_stage, constants.TYPICAL)
        return Finding(
            verdict="imbalance",
            summary=f"Pipeline stage {layout.stage[heaviest]} (of 0 to {last}) computes for "
            f"{own[heaviest]:.0%} of the time and the others for {lighter:.0%}. That costs {saving:.0%}.",
            evidence=Evidence(
                kind="heavy_stage",
                step_us=round(scorer.step_us),
                own_share=round(float(own[heaviest]), 4),
                peer_own_share=round(lighter, 4),
            ),
            score=saving,
            onset_us=attempt.closed_us - round(scorer.span_us(heaviest, self.heavy_samples)),
        )

    def _taking_turns(self, attempt: AttemptState, level: float) -> Finding | None:
        layout, scorer = attempt.layout, attempt.scorer
        count = min(scorer.samples, self.usable_samples)
        if count < constants.IMBALANCE_SAMPLES:
            return None
        # The first sample holds the start-up, when every rank is late for reasons of its own.
        history = scorer.history[:, :, 1 - count :]
        gpu, sample = history[LOST].argmax(axis=0), np.arange(count - 1)
        lost, wall_us, paused_us = (history[row, gpu, sample] for row in (LOST, WALL, PAUSED))

        def share_of(lost_us: Array) -> float:
            return float(lost_us.sum() / max(wall_us.sum(), 1))

        # Most jobs lose too little in any case, which spares them the medians.
        if share_of(np.maximum(lost, 0) * wall_us) < level * constants.IMBALANCE_SCORES:
            return None
        # A GPU that is always a little slow is no matter of workload: only what changes counts.
        steady = np.maximum(np.median(history[LOST, gpu], axis=1), 0)
        lost_us, late = np.maximum(lost - steady, 0) * wall_us, lost >= level
        pauses = paused_us > lost_us / 2
        # Nor is a slowdown that stays with one host or GPU: that is a fault, or the beginning of one.
        place = layout.host[gpu] if layout.host.max() else gpu
        stays = late[1:] & late[:-1] & (place[1:] == place[:-1])
        runs = np.convolve(stays[1:] & stays[:-1], np.ones(3)) > 0
        lost_us[runs] = 0
        share = share_of(lost_us)
        if share < level * constants.IMBALANCE_SCORES:
            return None
        by_gpu_us = np.bincount(gpu, lost_us)
        worst, mostly_one = int(by_gpu_us.argmax()), by_gpu_us.max() > lost_us.sum() / 2
        if lost_us[pauses].sum() > lost_us.sum() / 2 and late.mean() < constants.FAULTY_SHARE:
            kind, self.pause_us = "checkpoints", float(lost_us.max())
            who = layout.name(worst) if mostly_one else "one GPU or another"
            what = (
                f"The job pauses for up to {round(self.pause_us / 1e6, 1):g} s for {who}, as for a checkpoint"
            )
        elif (
            late.mean() >= 1 - constants.FAULTY_SHARE
            and by_gpu_us.max() < constants.ALONE_SHARE * lost_us.sum()
        ):
            kind = "rotating"
            what = f"{len(set(gpu[late]))} GPUs take turns at being last, as with uneven batches"
        else:
            return None
        return Finding(
            verdict="imbalance",
            summary=f"{what}. That costs {share:.0%} of the time.",
            evidence=Evidence(
                kind=kind, step_us=round(scorer.step_us), span_s=round(float(wall_us.sum()) / 1e6, 1)
            ),
            score=share,
            onset_us=attempt.closed_us - int(wall_us[int(np.argmax(lost_us > level * wall_us)) :].sum()),
        )


def _hot_experts(attempt: AttemptState, level: float, page_score: float) -> Finding | None:
    layout, scorer = attempt.layout, attempt.scorer
    if not layout.exchanges.any():
        return None
    late = nan_as_zero(scorer.gpus["score"]) * (scorer.gpus["strength"] >= 1)
    if late[gpu := int(late.argmax())] < level * constants.IMBALANCE_SCORES:
        return None
    samples = fault_samples(scorer, gpu)
    run = scorer.assess(layout, samples, page_score)
    if not has_more_tokens(layout, scorer, gpu, run, samples, page_score):
        return None
    score = float(run.score[gpu])
    return Finding(
        verdict="imbalance",
        summary=f"The experts of {layout.name(gpu)} get more tokens than the others, by the sizes of its "
        f"all-to-alls. That costs {score:.0%} of the time.",
        evidence=Evidence(kind="hot_experts", step_us=round(scorer.step_us)),
        score=score,
        score_low=float(run.low[gpu]),
        score_high=float(run.high[gpu]),
        onset_us=attempt.closed_us - round(scorer.span_us(gpu, samples)),
    )
