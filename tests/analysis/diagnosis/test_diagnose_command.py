import json
import re
import subprocess

import pytest

from laterank.cli.main import main
from laterank.stream.job_facts import Place
from laterank.stream.window.screening import REASONS, event_row
from tests.support.diagnosis import HOSTS, at, late, put_health, put_job, rails
from tests.support.store import put


def test_the_list_is_by_cost_and_narrows_by_time(store, diagnose):
    put_job(store, "fine")
    put_job(store, "dear", start_s=100, incident=late("n1", gpu_hours_lost=8.0))
    put_job(store, "cheap", start_s=200, incident=late("n2", gpu_hours_lost=1.0))
    assert [line.split()[0] for line in diagnose().splitlines()] == ["JOB", "dear", "cheap", "fine"]
    assert "And 2 more" in diagnose("--limit", "1")
    jobs = diagnose("--json", "--since", at(130).isoformat(), "--until", "2026-03-02 11:03+01:00")
    assert [(job["job"], job["gpu_hours_lost"]) for job in jobs] == [("dear", 4.0)]
    assert jobs[0]["suspects"] == [
        {"host": "n1", "node": None, "pid": 100, "gpu": None, "score": 0.3, "rank": None}
    ]
    assert diagnose("--json", "--since", "1s") == []


def test_the_verdict_of_a_part_of_a_job(store, diagnose):
    put_job(store, "j", incident=late("n1", resolved_at=at(20), resolution="recovered"), ended_at=at(600))
    assert "when it recovered" in " ".join(diagnose("j").split())
    assert diagnose("j", "--json", "--since", at(30).isoformat())["verdict"] == "healthy"
    blind = diagnose("j", "--json", "--since", at(100).isoformat())
    assert (blind["verdict"], blind["coverage"]) == ("insufficient_data", None)


def test_a_job_that_fell_silent_is_healthy_only_until_then(store, diagnose):
    put_job(store, "j", ended_at=None)
    headline = " ".join(diagnose("j").partition("\n\n")[0].split())
    assert re.search(r"That is as of 2026-03-02 10:01:00 UTC, [\d,.]+ days ago", headline)
    assert re.search(r"healthy \([\d,.]+ days ago\)", diagnose())
    assert diagnose("j", "--json")["stale_s"] > 86_400
    put_job(store, "ended")
    assert diagnose("ended", "--json")["stale_s"] is None


def test_an_xid_that_was_sampled_just_after_the_job_ended_is_shown(store, diagnose):
    put_job(store, "j", incident=late("n1"))
    put_health(store, {("n1", "0000:1b:00.0"): {"xid_31": 1}}, -100)
    put_health(store, {("n1", "0000:1b:00.0"): {"xid_79": 1}}, 80)
    text = " ".join(diagnose("j").split())
    assert "n1 0000:1b:00.0: the kernel logged Xid 79 (the GPU has fallen off the bus)" in text
    assert "Xid 31" not in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lama"], "there is no job lama. The store holds llama and gpt."),
        (["gpt", "--against", "x' OR 1"], "The store holds"),
        (["gpt", "--against", "gpt"], "cannot be compared with itself"),
        (["gpt", "--attempt", "7"], "has no attempt 7. It has 1."),
        (["gpt", "--until", "0001-01-01"], "did not run in that time"),
        (["--since", "yesterday"], "--since: give a time such as"),
        (["--since", "1h", "--until", "2h"], "--since must come before --until"),
        (["--against", "gpt"], "need a JOB"),
        (["--host", "n7"], "no Inspector records from n7. It knows n1, n2, n3 and n4."),
    ],
)
def test_wrong_calls(store, diagnose, words, message):
    put_job(store, "gpt", start_s=100)
    put_job(store, "llama")
    assert message in diagnose(*words, code=2)


def test_attempts_are_judged_alone_and_the_gravest_speaks(store, diagnose):
    put_job(store, "j", incident=late("n2"))
    put_job(store, "j", rails((10, 10), ["m1", "m2", "m3", "m4"]), attempt="2", start_s=100)
    put(store, "events", {"job": "j", "kind": "warning", "host": "m1", "pid": 100, "message": "port error"})
    found = diagnose("j", "--json")
    assert (found["verdict"], found["attempt"], found["comparison"]) == ("late_rank", "1", None)
    assert found["notes"] == [
        "Its 2 attempts were each judged alone, and none is graver than this one, 1. "
        "`laterank diagnose JOB --attempt` shows 2 (healthy)."
    ]
    assert "1 NCCL warning on m1, such as: port error" in diagnose("j", "--attempt", "2")
    asked = diagnose("j", "--against", "j", "--json")
    assert (asked["verdict"], asked["attempt"], asked["comparison"]["attempt"]) == ("fabric", "2", "1")


def test_node_health_names_the_gpu_and_how_it_differs(store, diagnose):
    put_job(store, "j", incident=late("n2", 101))
    usual = {"name": "H100", "sm_clock_mhz": 1980, "temperature_c": 60, "throttle": "sw_power_cap"}
    gpus = {(host, f"0000:1{n}:00.0"): usual | {"pids": f"10{n}"} for host in HOSTS for n in (0, 1)}
    gpus["n2", "0000:11:00.0"] |= {"sm_clock_mhz": 1200, "temperature_c": 88, "throttle": "hw_thermal"}
    gpus["n2", "0000:12:00.0"] = usual | {"sm_clock_mhz": 345, "pids": ""}
    put_health(store, gpus, 30)
    put_health(store, {("n2", "0000:11:00.0"): usual}, 90)
    found = diagnose("j", "--json")
    assert found["suspects"][0]["gpu"] == "0000:11:00.0"
    assert found["answers"][2]["details"] == [
        "n2 0000:11:00.0: clock 1,200 MHz, where its peers have 1,980 MHz.",
        "n2 0000:11:00.0: temperature 88 C, where its peers have 60 C.",
        "n2 0000:11:00.0: throttling hw_thermal, where its peers have sw_power_cap.",
    ]


@pytest.mark.parametrize(
    ("incident", "finding", "command"),
    [
        (late("n2", evidence=json.dumps({"kind": "cpu"})), "late_cpu", "ssh n2 top -b -n 1"),
        (late("n2", verdict="stalled", resolved_at=None), "stall", "ssh n2 py-spy dump --pid 100"),
    ],
)
def test_other_leaves(store, diagnose, incident, finding, command):
    put_job(store, "j", incident=incident, ended_at=None)
    assert diagnose("j", "--json")["finding"] == finding
    assert f"  {command}\n" in diagnose("j")


def test_slower_gpus_need_the_same_workload(store, diagnose):
    put_job(store, "then", start_s=-1000)
    put_job(store, "slower", step_s=2.0, own_s=1.7)
    put_job(store, "larger", step_s=2.0, own_s=1.7, size=2**30)
    assert diagnose("slower", "--against", "then", "--json")["finding"] == "all_gpus_slower"
    assert diagnose("larger", "--against", "then", "--json")["finding"] == "none"
    assert "different messages" in diagnose("larger", "--against", "then")


def test_steps_of_different_lengths_are_compared_by_volume(store, diagnose):
    put_job(store, "then", start_s=-1000)
    put_job(store, "now")
    store.execute(
        "ALTER TABLE stored_job_windows UPDATE step_us = 4e6 WHERE job = 'now' SETTINGS mutations_sync = 1"
    )
    comparison = diagnose("now", "--against", "then", "--json")["comparison"]
    assert comparison["unit"] == "8 GiB moved"
    assert comparison["now"] == pytest.approx(comparison["earlier"])


@pytest.mark.parametrize("name", ["a b'; touch $HOME", "-oOption=x", "red\x1b[31m\nline", "né"])
def test_names_stay_text(store, diagnose, capsys, name):
    job = f"j{name}"
    put_job(store, job, rails(hosts=[name, "n2"]), incident=late(name))
    for text in (diagnose(job), diagnose(), diagnose(f"--host={name}")):
        assert all(line.isprintable() for line in text.split("\n"))
    login, history = (step["commands"][0] for step in diagnose(job, "--json")["next_steps"])

    def words(command):
        echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True)
        return echoed.stdout.decode().split("\0")[:-1]

    start = ["ssh", "--", name] if name.startswith("-") else ["ssh", name]
    assert words(login)[: len(start) + 1] == [*start, "nvidia-smi"]
    assert main(words(history)[1:]) == 0
    assert "at fault in 1 of 1 job" in " ".join(capsys.readouterr().out.split())


def test_a_hosts_record_and_its_repair(store, diagnose):
    put_job(store, "one", incident=late("n2"))
    put_job(store, "two", start_s=100, incident=late("n2"))
    put_job(store, "blind", start_s=200, verdict="insufficient_data")
    put_job(store, "three", start_s=300, incident=late("n1"))
    for seconds, watts in ((0, 400), (90, 400), (170, 700)):
        put_health(store, {("n2", "0000:10:00.0"): {"power_limit_w": watts}}, seconds)
    history = diagnose("--host", "n2.example.net", "--json")
    assert [visit["role"] for visit in history["jobs"]] == ["culprit", "culprit", "unknown", "clear"]
    assert history["summary"] == "It was at fault in 2 of 4 jobs, last in two. It kept pace in 1 job since."
    assert history["changes"] == ["2026-03-02 10:02:50  0000:10:00.0: power cap went from 400 to 700 W."]

    def helped(seconds, *more):
        return diagnose("--host", "n2", "--json", "--repaired-at", at(seconds).isoformat(), *more)[
            "repair_helped"
        ]

    assert [helped(80), helped(170), helped(170, "--until", at(280).isoformat())] == [False, True, None]


def test_a_stall_without_a_suspect_has_next_steps(store, diagnose):
    put_job(store, "j", incident={"verdict": "stalled", "suspects": []})
    found = diagnose("j", "--json")
    assert found["log_in_to"] is None
    [step] = found["next_steps"]
    assert (
        "TORCH_NCCL_DUMP_ON_TIMEOUT=1" in step["commands"][0]
        and step["commands"][-1] == "laterank env --calls"
    )
    assert "10:00:00 UTC with records over 60 s," in diagnose("j")


def test_a_side_of_a_repair_without_jobs_has_no_tally(store, diagnose):
    put_job(store, "j", incident=late("n2"))
    summary = diagnose("--host", "n2", "--json", "--repaired-at", at(100).isoformat())["summary"]
    assert summary.endswith("Before it, the host was at fault in 1 of 1 job; after it, in no job.")


@pytest.mark.parametrize(
    ("times", "helped"),
    [
        ({"ended_at": at(24), "resolved_at": at(54)}, True),
        ({"ended_at": at(40), "resolved_at": at(60)}, False),
        ({"updated_at": at(22), "resolved_at": None, "resolution": None}, None),
    ],
)
def test_a_repair_in_a_running_job_is_judged_by_when_the_fault_ended(store, diagnose, times, helped):
    put_job(store, "j", incident=late("n2", resolution="recovered") | times)
    assert diagnose("--host", "n2", "--json", "--repaired-at", at(20).isoformat())["repair_helped"] is helped


def test_it_gives_the_faults_own_end_its_bounds_and_the_blind_spots(store, diagnose):
    incident = late("n2", resolution="recovered", ended_at=at(30), score_low=0.04, score_high=0.4)
    put_job(store, "j", incident=incident, blind_spots=["send_recv", "from_a_later_release"])
    found = diagnose("j", "--json")
    notes = " ".join(found["notes"])
    assert found["blind_spots"] == ["send_recv", "from_a_later_release"]
    for words in (
        "10:00:30, when it recovered",
        "costs 4 to 40%",
        "REQUIRE_KERNEL_TIMING=0",
        "later_release",
    ):
        assert words in notes


def test_the_last_answer_has_the_onset_and_the_chain(store, diagnose):
    wait = {"comm": "1c0", "op": "AllReduce", "host": "n1", "pid": 100, "rank": 0, "waiters": 3}
    evidence = json.dumps({"chain": [wait | {"wait_share": 0.3}]})
    put_job(store, "j", incident=late("n1", evidence=evidence))
    last = diagnose("j", "--json")["answers"][-1]
    assert (last["answer"], last["details"]) == (
        "Since 2026-03-02 10:00:00 UTC.",
        ["n1 pid 100 holds up 3 peers in AllReduce on 1c0, for 30% of the time."],
    )


def test_a_node_that_shipped_late_is_mentioned_and_its_absence_does_not_pass_for_transfers(store, diagnose):
    put_job(store, "whole", incident=late("n2"))
    put_job(store, "partial", incident=late("n2"), blind_spots=["missing_ranks"], late_records=1760)
    whole, partial = (" ".join(diagnose(job).split()) for job in ("whole", "partial"))
    assert "30% transfers, 0% waiting" in whole and "too late" not in whole
    assert "70% own time, 30% transfers and waiting, which missing ranks blur" in partial
    assert "1,760 records that came too late" in partial


@pytest.mark.parametrize(
    ("cause", "command"), [("too_short", "exec_us = 0"), ("ahead", "ssh n2 timedatectl")]
)
def test_a_host_whose_records_are_not_believed_gets_advice_that_fits(store, diagnose, cause, command):
    missing = f"Records of n2 are not scored, because {REASONS[cause]}."
    facts = {"blind_spots": ["missing_ranks"], "late_records": 10**6, "missing": missing}
    put_job(store, "j", verdict="insufficient_data", **facts)
    put(store, "events", event_row("j", Place("n2", 100, None, None, "{}"), cause, 0))
    text = " ".join(diagnose("j").split())
    assert text.count(REASONS[cause]) == 1 and command in text
    assert "running agent" not in text and "laterank env" not in text


@pytest.mark.parametrize(("blind_spot", "is_mendable"), [("lost_records", True), ("drifting_hosts", False)])
def test_settings_are_advised_only_where_they_would_help(store, diagnose, blind_spot, is_mendable):
    put_job(store, "j", verdict="insufficient_data", blind_spots=[blind_spot], step_us=1_000_000)
    command = diagnose("j").splitlines()[-1].strip()
    assert (command == "laterank env", command.endswith("--against=GOOD_JOB j")) == (
        is_mendable,
        not is_mendable,
    )
