"""Turns the outcomes of jobs into figures, each held against its target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.accuracy_trial import Gpu, Outcome, Ranking, rank_both, run_files

# Beyond this, a host's clock says too little about when the fault began.
_SYNCHRONISED_S = 0.1
# The real files: the GPU that was slowed on purpose, and the verdict where it is known.
_REAL: dict[str, tuple[Gpu | None, str | None]] = {
    "traces/slow-worker": (("node00", 7000), "late_rank"),
    "traces/heavy-last-stage": (None, "imbalance"),
    "inspector/two-ranks": (None, None),
    "inspector/lossy-sweep": (None, None),
    "inspector/three-jobs-one-folder": (None, None),
}


@dataclass(frozen=True)
class Figure:
    name: str
    ours: str
    plain: str = ""
    target: str = ""
    met: bool = True
    misses: list[Outcome] = field(default_factory=list)


def _percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _of(count: int, jobs: Sequence[Outcome]) -> str:
    return f"{count}/{len(jobs)} ({count / len(jobs):.1%})"


def _rate(name: str, jobs: Sequence[Outcome], holds: Callable[[Outcome], bool], percent: int = 0) -> Figure:
    misses = [job for job in jobs if not holds(job)]
    hits = len(jobs) - len(misses)
    target = f">= {percent}%" if percent else ""
    return Figure(name, _of(hits, jobs), "", target, 100 * hits >= percent * len(jobs), misses)


def _ranked(name: str, jobs: Sequence[Outcome], holds: Callable[[Ranking], bool], percent: int = 0) -> Figure:
    ours = _rate(name, jobs, lambda job: holds(job.ours), percent)
    plain = _of(sum(holds(job.plain) for job in jobs), jobs)
    return Figure(name, ours.ours, plain, ours.target, ours.met, ours.misses)


def _never(name: str, jobs: Sequence[Outcome], happened: Callable[[Outcome], object]) -> Figure:
    misses = [job for job in jobs if happened(job)]
    plain = _of(sum(bool(job.plain.blamed) for job in jobs), jobs)
    return Figure(name, _of(len(misses), jobs), plain, "0", not misses, misses)


def _delay(
    name: str, jobs: Sequence[Outcome], delay: Callable[[Outcome], float], most: float = 0
) -> list[Figure]:
    if not jobs:
        return []
    delays = [delay(job) for job in jobs]
    p90 = _percentile(delays, 0.9)
    shown = f"{_percentile(delays, 0.5):.1f}, {p90:.1f} ({len(jobs)} jobs)"
    if not most:
        return [Figure(f"{name}: median, p90", shown)]
    misses = [job for job in jobs if delay(job) > most]
    return [Figure(f"{name}: median, p90", shown, "", f"p90 <= {most}", p90 <= most, misses)]


def _errors(rankings: Sequence[Ranking]) -> str:
    sizes = [abs(error) for ranking in rankings for error in ranking.errors]
    return f"{_percentile(sizes, 0.5):.3f}, {_percentile(sizes, 0.9):.3f}"


def _late_figures(jobs: Sequence[Outcome], label: str, percent: int) -> list[Figure]:
    return [
        _ranked(f"{label}: a culprit comes first", jobs, lambda ranking: ranking.culprit_first, percent),
        _ranked(f"{label}: all culprits lead", jobs, lambda ranking: ranking.culprits_lead),
        _rate(f"{label}: a culprit is paged", jobs, lambda job: job.names_culprit),
        Figure(
            f"{label}: score's error: median, p90",
            _errors([job.ours for job in jobs]),
            _errors([job.plain for job in jobs]),
        ),
    ]


def _delay_figures(jobs: Sequence[Outcome]) -> list[Figure]:
    """A step counts as long as it takes with the fault, and a job that never pages as infinitely late."""
    timed = [job for job in jobs if job.truth.spec.skew_s <= _SYNCHRONISED_S]
    short = [job for job in timed if job.truth.faulty_step_s <= 1]
    long = [job for job in timed if job.truth.faulty_step_s > 1]
    skewed = [job for job in jobs if job.truth.spec.skew_s > _SYNCHRONISED_S and job.truth.faulty_step_s <= 1]
    return [
        *_delay("steps to 1 s: seconds to opened_at", short, lambda job: job.opened_s, 12),
        *_delay(
            "longer steps: steps to opened_at", long, lambda job: job.opened_s / job.truth.faulty_step_s, 10
        ),
        *_delay("steps to 1 s: seconds to the page", short, lambda job: job.emitted_s),
        *_delay("the same with skewed clocks", skewed, lambda job: job.emitted_s),
    ]


def simulated_figures(outcomes: Sequence[Outcome]) -> list[Figure]:
    def group(*names: str) -> list[Outcome]:
        return [job for job in outcomes if job.group in names]

    figures = []
    if late := group("late"):
        figures += _late_figures(late, "late GPU", 99) + _delay_figures(late)
    if lossy := group("lossy"):
        figures += _late_figures(lossy, "half lost", 95)
    for name, label in (("nic", "slow NIC"), ("fabric", "slow fabric"), ("stall", "stall")):
        if jobs := group(name):
            figures.append(
                _rate(f"{label}: right verdict", jobs, lambda job: job.verdict == job.truth.verdict, 95)
            )
            if name != "fabric":
                figures.append(_rate(f"{label}: culprit among suspects", jobs, lambda job: job.names_culprit))
    if faulty := group("late", "lossy", "nic", "fabric", "stall"):
        figures += [
            _never("fault jobs that page a victim", faulty, lambda job: job.ours.blamed),
            _rate(
                "fault jobs with no other page", faulty, lambda job: job.page_verdicts <= {job.truth.verdict}
            ),
        ]
    if harmless := group("harmless"):
        hours = sum(job.truth.spec.gpus * job.truth.spec.duration_s for job in harmless) / 3600
        name = f"harmless jobs that page ({hours:,.0f} GPU-hours)"
        figures.append(_never(name, harmless, lambda job: job.page_verdicts))
    return figures


def real_figures(data: Path) -> list[Figure]:
    figures = []
    for name, (culprit, verdict) in _REAL.items():
        results, wall_s = run_files(data / name)
        ours, plain = rank_both(results, {culprit: None} if culprit else {}, None, wall_s)
        if culprit:
            met = results.named() == {culprit} and ours.culprit_first
            shown = [f"{_place(ranking)}, {len(ranking.blamed)} innocent blamed" for ranking in (ours, plain)]
            target = "pages it alone"
        else:
            met = not results.pages
            shown = [f"{len({page['id'] for page in results.pages})} pages", f"{len(plain.blamed)} blamed"]
            target = f"{verdict}, no page" if verdict else "no page"
        met = met and verdict in (None, results.verdict)
        figures.append(Figure(name, f"{results.verdict}: {shown[0]}", shown[1], target, met))
    return figures


def _place(ranking: Ranking) -> str:
    return "culprit first" if ranking.culprit_first else "culprit not first"
