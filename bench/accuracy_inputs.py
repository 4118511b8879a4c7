"""Holds the reference inputs against the right answers that their README gives."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median

from bench.accuracy_trial import Gpu, Results, comes_first, mean_scores, run_files
from laterank.stream.stage_options import StageOptions

_MOST_SCORE_ERROR = 0.03
_MOST_OWN_SHARE_ERROR = 0.05


@dataclass(frozen=True)
class Answer:
    verdict: str | None = None
    culprit_pid: int | None = None
    # Where the pid alone does not name the GPU.
    culprit_host: str | None = None
    cost: float | None = None
    # The second at which the fault begins. 0 means that the job has no past, and None that it is not known.
    onset_s: float | None = None
    # The data cannot decide. Paging the culprit is right, and so is saying what is missing.
    may_abstain: bool = False
    # The share of wall time that a GPU spends outside NCCL.
    own_share: float | None = None


ANSWERS = {
    "traces/slow-worker": Answer("late_rank", 7000, "node00"),
    "traces/heavy-last-stage": Answer("imbalance"),
    "replays/uneven-sequences": Answer("imbalance"),
    "replays/all-to-all-only": Answer("late_rank", 7001, cost=0.33, onset_s=0),
    "replays/slow-gpu-in-heavy-stage": Answer("late_rank", 7007, cost=0.11, onset_s=93),
    "replays/late-cpu-running-ahead": Answer("late_rank", 7001, cost=0.17, onset_s=12),
    "replays/two-gpus-drifting": Answer(),
    "hard-jobs/pipeline-without-p2p": Answer(),
    "hard-jobs/pipeline-without-p2p-slow": Answer("late_rank", 46808, "sim-02", may_abstain=True),
    "hard-jobs/grouped-calls": Answer(),
    "hard-jobs/cuda-graphs": Answer("late_rank", 9711, "sim-01", cost=0.20),
    "hard-jobs/hybrid-sharding": Answer("late_rank", 9104, "g431", cost=0.18, onset_s=25),
    "hard-jobs/hybrid-sharding-late-loader": Answer("late_rank", 9100, "g196", cost=0.22, onset_s=25),
    "hard-jobs/singleton-comm-pages": Answer("healthy"),
    "hard-jobs/warmup-op-called-slower": Answer("healthy"),
    "hard-jobs/ring-overwrite-called-slower": Answer("healthy", own_share=0.68),
    "hard-jobs/late-channel": Answer(own_share=1 - 99 / 200),
    "inspector/two-ranks": Answer("healthy"),
    "inspector/lossy-sweep": Answer("healthy"),
    "inspector/three-jobs-one-folder": Answer("healthy"),
}


def check_input(data: Path, name: str) -> tuple[str, list[str]]:
    """What laterank says of the input, and each way in which that is wrong."""
    answer, results = ANSWERS[name], run_files(data / name)
    said = f"{results.verdict}, {len({page['id'] for page in results.pages})} paging"
    wrong = []
    if answer.own_share is not None:
        own_us = [us for values in results.by_gpu("own_us", None, None).values() for us in values]
        own_share = median(own_us or [0]) / StageOptions().window_us
        said += f", {own_share:.0%} own time"
        if abs(own_share - answer.own_share) > _MOST_OWN_SHARE_ERROR:
            wrong.append(f"expected own time of {answer.own_share:.0%}")
    if answer.may_abstain and not results.pages:
        if results.verdict == "healthy" or not any(row.get("blind_spots") for row in results.attempts):
            wrong.append("expected a blind spot")
        return said, wrong
    if answer.verdict not in (None, results.verdict):
        wrong.append(f"expected {answer.verdict}")
    if answer.verdict == "healthy" and results.incidents:
        wrong.append("expected no incident")
    if answer.culprit_pid is None:
        return said, wrong + ["expected no page"] * bool(results.pages)
    cost, mistakes = _check_culprit(answer, results)
    return said + cost, wrong + mistakes


def _check_culprit(answer: Answer, results: Results) -> tuple[str, list[str]]:
    since = min(row["started_at"] for row in results.attempts) + timedelta(seconds=answer.onset_s or 0)
    scores = mean_scores(results, since, None)
    culprits: set[Gpu] = {
        (host, pid)
        for host, pid in scores
        if pid == answer.culprit_pid and answer.culprit_host in (None, host)
    }
    wrong = []
    if not culprits or results.named() != culprits:
        wrong.append(
            f"expected a page for pid {answer.culprit_pid} alone, not {sorted(results.named(), key=str)[:3]}"
        )
    if not comes_first(scores, culprits):
        wrong.append("the culprit is not first")
    if answer.cost is None or not culprits:
        return "", wrong
    costs = dict.fromkeys(culprits, answer.cost)
    estimates = results.estimates(costs, since, None) + results.incident_estimates(costs)
    if answer.onset_s and any(at.error > _MOST_SCORE_ERROR for at in estimates):
        wrong.append(f"the score is off by more than {_MOST_SCORE_ERROR}")
    if not answer.onset_s and not all(at.bounds_hold for at in estimates):
        wrong.append("the bounds miss the cost")
    return "".join(f"; {at}" for at in estimates), wrong
