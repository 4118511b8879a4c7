"""A quick subset of the accuracy benchmark, on its tuning seeds, and checks of the benchmark itself."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from bench.accuracy import describe
from bench.accuracy_figures import real_figures, simulated_figures
from bench.accuracy_jobs import GROUPS, as_flags, scenario
from bench.accuracy_trial import Outcome, Ranking, Results, rank_both, run_simulated
from laterank.commands.simulate import COMMAND
from laterank.options import parse_command

QUICK = {"late": 12, "lossy": 6, "nic": 3, "fabric": 3, "stall": 3, "harmless": 11}


@pytest.mark.parametrize("group", QUICK)
def test_simulated_jobs_meet_the_targets(group):
    outcomes = [run_simulated(group, seed) for seed in range(QUICK[group])]
    missed = [figure for figure in simulated_figures(outcomes) if not figure.met]
    wrong = {job.seed: describe(job, missed) for figure in missed for job in figure.misses}
    assert [figure.name for figure in missed] == [], "\n".join(wrong.values())


def test_real_traces_meet_the_targets(data):
    assert [(figure.name, figure.ours) for figure in real_figures(data) if not figure.met] == []


def test_the_harmless_jobs_are_long_and_many_enough():
    truths = [scenario("harmless", seed) for seed in range(GROUPS["harmless"])]
    assert not any(truth.pages for truth in truths)
    assert min(truth.spec.duration_s for truth in truths) >= 300
    assert sum(truth.spec.gpus for truth in truths) * 300 / 3600 >= 1000


@pytest.mark.parametrize("group", GROUPS)
def test_the_printed_flags_give_the_same_job(group):
    spec = scenario(group, 1).spec
    _, options = parse_command("simulate", COMMAND, ["folder", *as_flags(spec).split()], {})
    assert spec.model_dump().items() <= options.model_dump().items()


def test_ranking_takes_the_latest_version_and_gives_no_tie_to_the_culprit():
    onset = datetime(2026, 1, 1, tzinfo=UTC)
    results = Results()

    def score(pid, value, version=1, after_s=2):
        row = {"window_end": onset + timedelta(seconds=after_s), "host": "a", "pid": pid, "slot": 0}
        results.add({"scores": pa.Table.from_pylist([row | {"score": value, "version": version}])}, 0)
        return rank_both(results, {("a", 1): 0.25}, onset, 10)[0]

    score(2, 0.9, after_s=0)
    assert score(1, 0.5).culprit_first
    assert not score(2, 0.5).culprit_first
    assert score(2, 0.1, version=3).culprit_first
    assert score(2, 0.9, version=2) == Ranking(("a", 1), True, True, [], [0.25])


@pytest.mark.parametrize(
    ("group", "change", "figure"),
    [
        ("late", {"ours": Ranking(None, False, False, [], [0.0])}, "comes first"),
        ("late", {"ours": Ranking(None, True, True, [("a", 2)], [0.0])}, "page a victim"),
        ("late", {"opened_s": math.inf}, "to opened_at"),
        ("nic", {"verdict": "fabric"}, "right verdict"),
        ("harmless", {"page_verdicts": {"late_rank"}}, "harmless jobs that page"),
    ],
)
def test_a_wrong_answer_misses_its_target(group, change, figure):
    truth, ranking = scenario(group, 1), Ranking(None, True, True, [], [0.0])
    truth = truth.model_copy(update={"spec": truth.spec.model_copy(update={"skew_s": 0})})
    right = Outcome(group, 1, truth, 0, truth.verdict, set(), [], ranking, ranking, 1.0, 1.0, True)
    assert all(at.met for at in simulated_figures([right]))
    (missed,) = [at for at in simulated_figures([replace(right, **change)]) if not at.met]
    assert figure in missed.name
