"""A quick subset of the accuracy benchmark, on its tuning seeds, and checks of the benchmark itself."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import pyarrow as pa
import pytest

from bench.accuracy import describe, misses_of
from bench.accuracy_figures import FIGURES
from bench.accuracy_inputs import ANSWERS, check_input
from bench.accuracy_jobs import COUNTS, RECORDINGS, Job, as_flags, scenario
from bench.accuracy_trial import Estimate, Outcome, Results, comes_first, mean_scores, run_simulated
from laterank.cli.commands.simulate import COMMAND
from laterank.cli.option_sources import parse_command
from laterank.producers.simulator.decoded import ground_truth
from laterank.producers.simulator.spec import JobSpec

# Jobs with `env`'s settings. Each other kind of recording that the group has adds one.
QUICK = {"late": 12, "bursts": 3, "nic": 3, "two-nics": 2, "fabric": 2, "stall": 1, "harmless": 11}
SECONDS_TO_OPEN = "steps to 1 s: seconds to open, p50, p90"
HARD = {
    "a checkpoint and the steps after it": "--seed 4097 --duration-s 341 --step-s 1.41 --gpus 64 "
    "--gpus-per-host 4 --gradients overlap --layers 12 --transfer-share 0.144 --scalar-sync "
    "--spread 0.00328 --jitter 0.0205 --disturbances rank0_checkpoints --pause-s 9.51 --pause-every-s 79",
    "all GPUs slow down, and few baselines are steady": "--seed 5530 --duration-s 334 --step-s 5.06 "
    "--gpus 16 --pipeline 4 --layers 1 --microbatches 8 --transfer-share 0.123 --scalar-sync "
    "--spread 0.00692 --jitter 0.0366 --disturbances rotating_laggard --disturbances size_change "
    "--unevenness 0.0626 --loss 0.05",
    "two stages without peers are late in turn": "--seed 7553 --duration-s 357 --step-s 1.79 --gpus 2 "
    "--pipeline 2 --gradients zero --layers 2 --microbatches 2 --transfer-share 0.0872 --spread 0.00736 "
    "--jitter 0.0459 --disturbances rotating_laggard --unevenness 0.133 --dump-every-s 0.001 --loss 0.05",
    "pipelines before their first gradients": "--seed 7566 --duration-s 1064 --step-s 53.2 --gpus 256 "
    "--pipeline 8 --layers 1 --microbatches 32 --transfer-share 0.104 --spread 0.00662 --jitter 0.00628 "
    "--fault all_slow --factor 1.81 --onset-s 354 --disturbances checkpoints --pause-s 42.7 "
    "--pause-every-s 426 --dump-every-s 0.1",
    "one of two GPUs is late several times by chance": "--seed 7643 --duration-s 335 --step-s 0.115 "
    "--gpus 2 --tensor 2 --layers 8 --transfer-share 0.0569 --scalar-sync --spread 0.00207 "
    "--jitter 0.00596 --fault all_slow --factor 1.18 --onset-s 111 --disturbances garbage_collection "
    "--disturbances rotating_laggard --unevenness 0.185 --dump-every-s 0.1",
    "a few pauses on one of two GPUs": "--seed 7973 --duration-s 312 --step-s 0.153 --gpus 2 "
    "--gradients overlap --layers 2 --transfer-share 0.206 --spread 0.00661 --jitter 0.0102 "
    "--fault all_slow --factor 1.29 --onset-s 104 --disturbances garbage_collection",
    "overlap just after a long checkpoint": "--seed 2000003 --duration-s 356 --step-s 0.12 --gpus 2 "
    "--gradients overlap --transfer-share 0.0799 --spread 0.00552 --jitter 0.0311 "
    "--disturbances rank0_checkpoints --pause-s 16.8 --pause-every-s 121 --dump-every-s 0.5 --skew-s 5.81",
    "a long forward pass between gradients": "--seed 4734 --duration-s 969 --step-s 32.3 --gpus 24 "
    "--tensor 8 --gradients overlap --layers 8 --transfer-share 0.101 --scalar-sync --spread 0.00213 "
    "--jitter 0.00993 --fault slow_gpu --factor 1.32",
    "buckets of one long first step": "--seed 5457 --duration-s 827 --step-s 19 --gpus 4 "
    "--gradients overlap --layers 8 --transfer-share 0.183 --spread 0.00291 --jitter 0.0293 "
    "--fault slow_gpu --factor 1.66 --onset-s 256.6 --dump-every-s 0.1",
    "a burst of buckets ends each long step, and no overlap shows": "--seed 6000031 --duration-s 400 "
    "--step-s 17.4 --gpus 2048 --gradients overlap --microbatches 2 --transfer-share 0.177 --spread 0.00205 "
    "--jitter 0.0229 --fault slow_gpu --factor 1.27 --onset-s 220",
    "a slightly late GPU in a long first step": "--seed 7056 --duration-s 1291 --step-s 28.2 --gpus 128 "
    "--tensor 2 --layers 12 --transfer-share 0.0951 --scalar-sync --spread 0.0023 --jitter 0.013 "
    "--fault slow_gpu --factor 1.31 --onset-s 445.1 --disturbances warm_up",
    "a pipeline that is late from its start": "--seed 7132 --duration-s 47 --step-s 1.57 --gpus 32 "
    "--tensor 4 --pipeline 2 --layers 2 --microbatches 8 --transfer-share 0.129 --scalar-sync "
    "--spread 0.00228 --jitter 0.0189 --fault slow_gpu --factor 1.34 --disturbances warm_up "
    "--dump-every-s 0.5",
    "victims that seem to be late in turn": "--seed 7200 --duration-s 62 --step-s 0.989 --tensor 2 "
    "--pipeline 2 --layers 2 --microbatches 2 --transfer-share 0.0735 --spread 0.00244 --jitter 0.0188 "
    "--fault slow_gpu --factor 1.22 --onset-s 27.2",
    "a lost record that makes a link look slow": "--seed 5136 --duration-s 2081 --step-s 45.6 --gpus 32 "
    "--tensor 2 --layers 8 --transfer-share 0.17 --spread 0.00278 --jitter 0.00671 --fault slow_gpu "
    "--culprits 11 --culprits 20 --culprits 30 --factor 1.54 --onset-s 713 --skew-s 2.82 --loss 0.5",
}


def spec_of(flags):
    _, options = parse_command("simulate", COMMAND, ["folder", *flags.split()], {})
    return JobSpec.model_validate(options.model_dump(include=set(JobSpec.model_fields)))


def missed(outcomes):
    return [figure.name for figure in FIGURES if not figure.judged(outcomes).met]


@cache
def quick_outcomes(group):
    jobs = [Job(group, "env", seed) for seed in range(QUICK[group])]
    jobs += [
        Job(group, kind, 0) for kind, count in zip(RECORDINGS[1:], COUNTS[group][1:], strict=True) if count
    ]
    return [run_simulated(job) for job in jobs]


@pytest.mark.parametrize("group", QUICK)
def test_simulated_jobs_meet_the_targets(group):
    outcomes = quick_outcomes(group)
    misses = misses_of(outcomes)
    assert [name for name in missed(outcomes) if (group, name) != ("late", SECONDS_TO_OPEN)] == [], "\n".join(
        describe(at, misses[at.job]) for at in outcomes if at.job in misses
    )


@pytest.mark.xfail(
    strict=True,
    reason="several GPUs that are slow from the start take 14 s or more",
)
def test_late_gpus_are_paged_within_12_seconds():
    assert SECONDS_TO_OPEN not in missed(quick_outcomes("late"))


@pytest.mark.parametrize("name", HARD)
def test_a_hard_job_pages_for_its_culprit_alone(name):
    truth = ground_truth(spec_of(f"{HARD[name]} --min-size-bytes 8192 --no-comm-names"))
    job = run_simulated(Job(name, "defaults", truth.spec.seed), truth)
    assert job.page_verdicts == ({"late_rank"} if truth.pages else set()), describe(job)
    assert (job.innocents_paged, job.culprit_first) == ([], truth.pages), describe(job)


MISLEADING = {
    "collectives that pass for a group by chance, then grow": Job("harmless", "grouped", 93),
    "a rival came out of the start-up last": Job("harmless", "env", 121),
    "lateness grows while the steps do not": Job("harmless", "defaults", 64),
    "a past of three samples, in which it was already late": Job("harmless", "old", 55),
    "lost records and skewed clocks make transfers look slow": Job("harmless", "lossy", 42),
    "a host-mate waits in an unrecorded all-to-all": Job("late", "old", 17),
    "most records are lost": Job("late", "old-slow", 13),
    "peers wait out rank 0's checkpoints in an all-to-all": Job("harmless", "env", 5_000_264),
    "one record of each group is kept, and all GPUs slow down": Job("harmless", "old", 5_000_051),
    "a pipeline without Send and Recv, whose ends are few of its GPUs": Job("harmless", "old", 5_000_063),
    "gaps in the records, and longer sequences": Job("harmless", "old-slow", 5_000_014),
    "gaps in the records, and a host that is behind at first": Job("harmless", "old-slow", 5_000_037),
    "half the records are lost, and the steps keep their pace": Job("harmless", "lossy", 5_000_007),
    "the delay spreads to every interleaved pipeline": Job("late", "env", 5_000_093),
    "a pair that meets too often to be a pipeline's ends": Job("late", "env", 5_000_103),
    "the fault makes the steps long enough to be counted": Job("late", "env", 6_000_056),
    "long steps in an all-to-all, which are no checkpoints": Job("late", "env", 6_000_059),
    "the work of stages without peers grows unevenly": Job("harmless", "env", 6_000_420),
    "a stage waits in Recvs that the plugin drops": Job("harmless", "defaults", 6_000_021),
    "half of an all-to-all is slow from the start": Job("late", "graphs", 8_000_008),
    "a slow host, on some of whose rails overlap shows": Job("late", "defaults", 5_000_001),
    "hosts whose clocks are ahead end the job alone": Job("late", "defaults", 5_000_018),
    "checkpoints lengthen the mean step while a host has drifted": Job("harmless", "env", 101_931),
    "the steps grow longer before a host falls behind": Job("harmless", "env", 104_775),
    "a host's lead builds up in the first steps": Job("harmless", "env", 9_000_425),
    "overlap inflates a GPU that is 1% slower": Job("harmless", "grouped", 9_000_067),
    "a pipeline without Send and Recv has two replicas": Job("harmless", "old", 9_000_093),
    "grouped gradients outnumber the tensor collectives": Job("bursts", "grouped", 9_000_001),
    "some GPUs have lost all their Sends and Recvs": Job("late", "defaults", 400_219),
    "a fault in a job whose hosts have drifted all along": Job("late", "env", 400_738),
    "longer sequences, and a GPU that overlap makes look slow": Job("harmless", "env", 10_000_100),
    "checkpoints and short pauses on one of two GPUs": Job("harmless", "env", 10_000_127),
    "a pipeline's ReduceScatters are all overwritten": Job("harmless", "old-slow", 10_000_028),
    "a long warm-up hides the culprit at first": Job("late", "env", 210_541),
    "a host's GPUs look alike while most records are lost": Job("late", "old-slow", 400_269),
    "each long step has two buckets": Job("late", "env", 5_000_024),
    "two replicas send buckets, and the first is slow from the start": Job("late", "env", 201_092),
    "the tensor collectives of a host whose clock is ahead seem rare": Job("late", "env", 400_635),
    "rare dumps look like long steps": Job("late", "defaults", 400_410),
    "a pipeline that is quicker than its peers' waits less in Recv": Job("late", "grouped", 200_150),
}
UNDECIDED = {
    "overlap seems to hide all of the lateness": Job("late", "graphs", 5_000_001),
    "the ends of a pipeline seem to overlap by chance": Job("late", "old", 5_000_027),
    "a fault changes which end of a pipeline is late": Job("late", "defaults", 400_835),
    "the job ends in a lull between bursts": Job("bursts", "env", 9_000_008),
}


@pytest.fixture
def like_layers(monkeypatch):
    """These seeds show what their names say only in a model whose layers are alike."""
    monkeypatch.setattr("bench.accuracy_jobs.LAYER_SPREADS", (0,))


@pytest.mark.parametrize("name", MISLEADING)
def test_misleading_records_page_no_innocent(name, like_layers):
    job = run_simulated(MISLEADING[name])
    assert job.page_verdicts == ({"late_rank"} if job.truth.pages else set()), describe(job)
    assert job.innocents_paged == [], describe(job)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job("harmless", "defaults", 13_000_072), id="some replicas show their overlap first"),
        pytest.param(
            Job("nic", "grouped", 13_000_003), id="a slow link makes GPUs late until it is repaired"
        ),
        pytest.param(
            Job("harmless", "defaults", 12_000_062), id="waiting in dropped Recvs grows with the work"
        ),
        pytest.param(Job("harmless", "env", 104_775), id="the steps grow longer before a host falls behind"),
    ],
)
def test_nor_do_these_whose_layers_may_differ(job):
    outcome = run_simulated(job)
    assert outcome.innocents_paged == [], describe(outcome)


def test_great_lateness_raises_a_doubt_where_lost_records_leave_too_few_samples():
    job = run_simulated(Job("late", "old-slow", 12_000_009))
    assert (job.verdict, job.page_verdicts) == ("insufficient_data", set()), describe(job)


@pytest.mark.parametrize("name", UNDECIDED)
def test_a_costly_fault_that_cannot_be_named_is_not_called_healthy(name, like_layers):
    job = run_simulated(UNDECIDED[name])
    assert (job.verdict, job.page_verdicts) == ("insufficient_data", set()), describe(job)


def test_an_incident_leaves_out_the_lateness_before_and_after_its_fault(like_layers):
    early, repaired = (run_simulated(Job("late", "env", seed)) for seed in (400_747, 400_550))
    assert missed([early, repaired]) == []


@pytest.mark.parametrize("name", ANSWERS)
def test_a_reference_input_gets_its_right_answer(data, name):
    said, wrong = check_input(data, name)
    assert wrong == [], said


def test_every_reference_input_has_an_answer(data):
    folders = {
        f"{kind}/{path.name}"
        for kind in ("traces", "replays", "hard-jobs")
        for path in (data / kind).iterdir()
    }
    assert folders - set(ANSWERS) == {"hard-jobs/hang-then-requeue"}


def test_there_are_a_thousand_harmless_jobs_and_none_deserves_a_page():
    assert sum(COUNTS["harmless"]) == 1000
    assert not any(scenario(Job("harmless", kind, seed)).pages for kind in RECORDINGS for seed in range(4))


@pytest.mark.parametrize("group", COUNTS)
def test_the_printed_flags_give_the_same_job(group):
    spec = scenario(Job(group, "env", 1)).spec
    assert spec_of(as_flags(spec)) == spec


def test_ranking_takes_the_latest_version_and_gives_no_tie_to_the_culprit():
    onset = datetime(2026, 1, 1, tzinfo=UTC)
    results = Results()

    def culprit_is_first_after(pid, value, version=1, after_s=2):
        row = {"window_end": onset + timedelta(seconds=after_s), "host": "a", "pid": pid, "slot": 0}
        results.add({"scores": pa.Table.from_pylist([row | {"score": value, "version": version}])})
        return comes_first(mean_scores(results, onset, None), {("a", 1)})

    culprit_is_first_after(2, 0.9, after_s=0)
    assert culprit_is_first_after(1, 0.5)
    assert not culprit_is_first_after(2, 0.5)
    assert culprit_is_first_after(2, 0.1, version=3)
    assert culprit_is_first_after(2, 0.9, version=2)


@pytest.mark.parametrize(
    ("group", "recording", "onset_s", "change", "figure"),
    [
        ("late", "env", 9, {"culprit_first": False}, "comes first"),
        ("late", "old", 9, {"innocents_paged": [("a", 2)]}, "an innocent is paged"),
        ("late", "env", 9, {"opened_s": math.inf}, "late GPU: paged"),
        ("late", "env", 9, {"opened_s": 13}, "seconds to open"),
        ("late", "old", 9, {"opened_s": math.inf, "verdict": "healthy"}, "cannot tell"),
        ("late", "env", 9, {"scores": [Estimate(0.2, 0.24, 0.1, 0.3)]}, "score's error"),
        ("late", "env", 0, {"scores": [Estimate(0.2, 0.24, 0.22, 0.3)]}, "the bounds hold"),
        ("late", "env", 0, {"scores": [Estimate(0.2, 0.2, math.nan, math.nan)]}, "the bounds hold"),
        ("late", "env", 9, {"incidents": [{"pages": True, "gpu_hours_lost": 1}]}, "GPU-hours claimed"),
        ("two-nics", "env", 9, {"paged_apart": 1}, "an incident for each"),
        ("harmless", "old", 9, {"page_verdicts": {"late_rank"}}, "harmless jobs that page"),
    ],
)
def test_a_wrong_answer_misses_its_target(group, recording, onset_s, change, figure):
    truth = ground_truth(JobSpec(fault="slow_gpu", onset_s=onset_s, duration_s=10))
    right = Outcome(
        Job(group, recording, 0),
        truth,
        records=0,
        cpu_s=0,
        verdict="late_rank",
        admits_blindness=True,
        incidents=[],
        page_verdicts=set(),
        innocents_paged=[],
        culprit_first=True,
        opened_s=1,
        paged_apart=2,
        scores=[Estimate(0.2, 0.21, 0.1, 0.3)],
        incident_scores=[],
        last_arriver_first=True,
        last_arriver_blames_innocent=False,
    )
    assert missed([right]) == []
    [name] = missed([replace(right, **change)])
    assert figure in name
