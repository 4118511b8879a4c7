"""What incidents are charged, in GPU-seconds on a job of 10 GPUs."""

import pytest

from laterank.model.incidents import Evidence, Incident, Suspect
from laterank.stream.judge.incident_tracker import Finding, IncidentTracker, Moment


def at(seconds):
    return Moment("job", "attempt", seconds * 10**6, 10, 1.0, None, None)


def run(faults, until_s, **bounds):
    """`faults` maps a cause to its score, onset and the seconds at which it is seen. Opening takes 8 s."""
    tracker = IncidentTracker()
    for now_s in range(until_s + 1):
        tracker.charge(at(now_s))
        for cause, (score, onset_s, seen_s) in faults.items():
            if now_s == onset_s + 8:
                finding = Finding("late_rank", cause, Evidence(), score, onset_s * 10**6, **bounds)
                tracker.open(cause, finding, at(now_s))
            elif cause in tracker.active:
                tracker.follow(cause, score, now_s in seen_s, at(now_s), 30e6)
    for cause in list(tracker.active):
        tracker.resolve(cause, "job_ended", at(until_s))
    latest = {each.summary: each for each in map(Incident.model_validate_json, tracker.changed)}
    assert sum(each.gpu_hours_lost for each in latest.values()) == pytest.approx(tracker.gpu_hours_lost)
    return latest, tracker.gpu_hours_lost * 3600


def test_a_fault_ends_and_stops_costing_when_it_was_last_seen():
    incidents, lost = run({"a": (0.2, 10, range(41))}, 100)
    incident = incidents["a"]
    assert (incident.ended_at.timestamp(), incident.resolved_at.timestamp()) == (40, 70)
    assert lost == pytest.approx(0.2 * 10 * 30)


def test_the_gaps_of_a_fault_that_comes_back_are_charged():
    assert run({"a": (0.1, 0, [20, 40, 60])}, 100)[1] == pytest.approx(0.1 * 10 * 60)


@pytest.mark.parametrize(("second_onset_s", "lost"), [(0, 300), (50, 250), (92, 208)])
def test_faults_that_overlap_cost_what_the_costliest_does(second_onset_s, lost):
    faults = {"a": (0.2, 0, range(101)), "b": (0.3, second_onset_s, range(101))}
    assert run(faults, 100)[1] == pytest.approx(lost)


def test_only_the_lower_bound_is_charged():
    incidents, lost = run({"a": (0.2, 0, range(101))}, 100, score_low=0.05, score_high=0.4)
    assert (incidents["a"].score_low, incidents["a"].score_high) == (0.05, 0.4)
    assert (lost, incidents["a"].gpu_hours_per_hour) == pytest.approx((50, 0.5))


@pytest.mark.parametrize(("verdict", "kept"), [("slow_link", 512), ("stalled", 64)])
def test_a_slow_link_keeps_all_its_candidates(verdict, kept):
    tracker, suspects = IncidentTracker(), [Suspect(host=f"n{number}") for number in range(512)]
    tracker.open("cause", Finding(verdict, "", Evidence(), 0.2, 0, suspects), at(1))
    assert Incident.model_validate_json(tracker.changed[-1]).suspects == suspects[:kept]


@pytest.mark.parametrize(
    ("still_bad", "end_s", "ended_s"),
    [(True, 14, 14), (False, 14, 10), (True, 60, 12)],
    ids=["seen just before the end", "gone before the end", "not seen for long"],
)
def test_a_fault_lasts_to_the_jobs_end_only_if_it_was_just_seen(still_bad, end_s, ended_s):
    tracker = IncidentTracker()
    tracker.open("cause", Finding("late_rank", "late", Evidence(), 0.5, onset_us=0), at(10))
    tracker.charge(at(12))
    tracker.follow("cause", 0.5, still_bad, at(12), patience_us=30e6)
    tracker.charge(at(end_s))
    tracker.resolve("cause", "job_ended", at(end_s))
    incident = Incident.model_validate_json(tracker.changed[-1])
    assert incident.ended_at.timestamp() == ended_s
    assert incident.gpu_hours_lost == pytest.approx(10 * 0.5 * ended_s / 3600)
