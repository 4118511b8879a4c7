from datetime import UTC, datetime, timedelta

import pytest

from laterank.analysis.baselines.catalog import save_runs
from laterank.analysis.inventory import save_list
from laterank.formats.nccl_tests.runs import Result, Run
from laterank.model.errors import Unavailable
from laterank.store.node_labels import save_labels
from laterank.store.retention import save_setting
from laterank.store.rollup import roll_up
from laterank.web.reader import Reader
from tests.support.store import SOME_TIME, age_windows, put
from tests.support.web import HOSTILE, add_job, api, fetch


@pytest.fixture
def store(emptied):
    return emptied


def jobs_of(url, **query):
    return [row["job"] for row in api(url, "fleet", **query)["jobs"]]


def test_an_empty_store_answers_with_nothing(url):
    fleet, traffic = api(url, "fleet"), api(url, "traffic")
    assert (fleet["jobs"], fleet["span"]["newest"], fleet["totals"]["gpu_hours_lost"]) == ([], None, None)
    assert (traffic["ops"], traffic["top_nodes"], traffic["processes"]) == ([], [], 0)


def test_fleet_lists_jobs_by_time_lost_under_its_filters(store, url):
    add_job(store, "fine", ["n1"], cluster="west")
    add_job(store, "Slow", ["n2", "n3"], slow=3, running=True, labels='{"rack":"r=1"}')
    add_job(store, "last-year", ["n1"], start=SOME_TIME - timedelta(days=365))

    fleet = api(url, "fleet")

    assert [row["job"] for row in fleet["jobs"]] == ["Slow", "fine", "last-year"]
    assert fleet["jobs"][0]["incident"]["host"] == fleet["incidents"][0]["host"] == "n3"
    assert fleet["totals"]["verdicts"] == {"healthy": 2, "late_rank": 1}
    assert [fleet["totals"][name] for name in ("running_gpus", "gpu_hours_lost", "paging_incidents")] == [
        4,
        1.5,
        1,
    ]
    assert jobs_of(url, last="1h") == ["Slow", "fine"]
    assert api(url, "fleet", last="1h")["totals"]["jobs_outside_range"] == 1
    assert jobs_of(url, until="2025-06-01", last="all") == ["last-year"]
    assert jobs_of(url, search="slo") == jobs_of(url, label="rack=r=1") == ["Slow"]
    assert jobs_of(url, cluster="west") == ["fine"]
    assert api(url, "fleet", cluster="west")["incidents"] == []


@pytest.mark.parametrize("hours", [2, 365 * 24])
def test_a_clock_that_is_ahead_does_not_move_the_range(store, url, hours):
    add_job(store, "right", ["n1"])
    add_job(store, "ahead", ["n2"], start=datetime.now(UTC) + timedelta(hours=hours))
    assert [node["node"] for node in api(url, "traffic")["top_nodes"]] == ["n1"]


def test_windows_from_before_a_jobs_start_do_not_stretch_its_page(store, url):
    add_job(store, "j", ["n1"])
    usual, early = api(url, "job", job="j")["span"], SOME_TIME - timedelta(days=3)
    times = {"window_start": early, "window_end": early + timedelta(seconds=2)}
    put(store, "job_windows", {"job": "j", "attempt": "a"} | times)
    assert api(url, "job", job="j")["span"] == usual


def test_agents_in_trouble_come_first(store, url):
    now = datetime.now(UTC)
    cases = {
        "fine": {},
        "done": {"state": "finished", "last_seen": SOME_TIME},
        "silent": {"last_seen": now - timedelta(hours=1)},
        "behind": {"lag_s": 300},
        "lost data": {"lost_bytes": 7},
    }
    sound = {"state": "running", "last_seen": now, "lost_bytes": 0, "unreadable_files": 0}
    put(store, "agents", *(sound | {"agent": name, "node": name} | case for name, case in cases.items()))

    fleet = api(url, "fleet")

    assert [agent["trouble"] for agent in fleet["agents"]] == ["behind", "lost data", "silent", None, None]
    assert (fleet["totals"]["agents"], fleet["totals"]["troubled_agents"]) == (4, 3)


def test_nodes_are_grouped_with_those_at_fault_and_the_blind_ones_first(store, url):
    add_job(store, "llm", ["n1", "n2"], slow=3, running=True, labels='{"rack":"r9","leaf":"l1"}')
    live = {"state": "running", "last_seen": datetime.now(UTC) + timedelta(hours=1)}
    agents = [("n3", "r2", live), ("n3", "r2", {}), ("n4", "r10", live), ("n5", "r10", {})]
    rows = ({"node": node, "labels": f'{{"rack":"{rack}"}}'} | state for node, rack, state in agents)
    put(store, "agents", *({"agent": str(n), "state": "silent"} | row for n, row in enumerate(rows)))

    save_list(store, "", "node", ["n6"], datetime.now(UTC))

    put(store, "node_labels", {"node": "n5", "labels": '{"leaf":"l2"}'})

    def groups(**query):
        found = api(url, "nodes", **query)["groups"]
        return [
            (each["value"], each["nodes"], each["names"]["at_fault"], each["names"]["blind"])
            for each in found
        ]

    assert groups() == [
        ("r9", 2, ["n2"], []),
        (None, 1, [], ["n6"]),
        ("r10", 2, [], ["n5"]),
        ("r2", 1, [], []),
    ]
    assert groups(group_by="leaf") == [("l1", 2, ["n2"], []), (None, 3, [], ["n6"]), ("l2", 1, [], ["n5"])]
    assert groups(label="rack=r2") == [("r2", 1, [], [])]


def test_the_label_filter_knows_an_imported_topology(store, url):
    add_job(store, "imported", ["n1.example.net", "n2"], running=True)
    add_job(store, "own", ["n3"], labels='{"leaf":"own"}')
    put(store, "agents", {"node": "n1.example.net", "state": "running", "cluster": "east"})
    save_labels(store, {"n1": {"leaf": "s1"}, "n3": {"leaf": "s1"}}, None, SOME_TIME)
    save_labels(store, {"n2": {"leaf": "s1"}}, "west", SOME_TIME)

    fleet, traffic = (api(url, name, label="leaf=s1") for name in ("fleet", "traffic"))

    assert [row["job"] for row in fleet["jobs"]] == ["imported"]
    assert [row["node"] for row in fleet["agents"] + traffic["top_nodes"]] == ["n1.example.net"] * 2
    (group,) = api(url, "nodes", label="leaf=s1", cluster="east")["groups"]
    assert (group["nodes"], group["names"]["blind"]) == (1, ["n1.example.net"])
    assert api(url, "host", host="n1.example.net")["labels"] == {"leaf": "s1"}


def test_traffic_counts_calls_only_where_a_job_has_no_records(store, url):
    add_job(store, "both", ["n1", "n2"], slow=3)
    call = {"host": "n1", "node": "n1", "op": "AllReduce", "bytes": 7, "ts": SOME_TIME}
    put(store, "calls", call | {"job": "both"}, call | {"job": "logs", "op": "Broadcast"})
    put(store, "events", {"job": "both", "host": "n1", "kind": "version", "detail": '{"version":"2.28.9"}'})

    traffic = api(url, "traffic")

    totals = {op["op"]: (op["calls"], op["bytes"], op["wait_share"]) for op in traffic["ops"]}
    assert totals == {"AllReduce": (160, 160_000, 3 / 16), "Broadcast": (1, 7, None)}
    assert traffic["ops"][0]["bytes_per_s"] == [8000] * 10
    assert [(node["node"], node["wait_share"]) for node in traffic["top_nodes"]] == [
        ("n1", 0.25),
        ("n2", 0.125),
    ]
    assert traffic["top_nodes"][1]["calls_per_s"] == {"AllReduce": [4] * 10}
    assert (traffic["processes"], traffic["versions"]) == (5, {"2.28.9": 1})
    assert api(url, "traffic", job="both", host="n1")["ops"][0]["calls"] == 80


def test_job_has_its_evidence(store, url):
    add_job(store, "llm", ["n10", "n2"], slow=0)
    results = tuple(Result(2**power, "float", False, 47.0) for power in range(25, 29))
    save_runs(store, [Run("burn-in", "path", ("n10", "n2"), "complete", "AllReduce", 4, results)], SOME_TIME)

    job = api(url, "job", job="llm")

    rows = job["heat_map"]["rows"]
    assert [(row["host"], row["pid"]) for row in rows] == [
        ("n2", 100),
        ("n2", 101),
        ("n10", 100),
        ("n10", 101),
    ]
    assert rows[2]["scores"] == [0] * 5 + [0.2] * 5
    assert job["attempt"]["incident"]["evidence"]["chain"][0]["host"] == "n10"
    assert job["timeline"]["wait_share"] == [0.1] * 10
    assert [(row["median_gbs"], row["baseline_gbs"]) for row in job["bandwidth"]] == [(20, 47), (5, None)]
    flows = [(flow["sender"], flow["receiver"], flow["bytes"]) for flow in job["matrix"]["flows"]]
    assert flows == [(0, 1, 500), (2, 3, 500), (3, 0, 500)]
    assert api(url, "job", job="llm", last="4s")["heat_map"]["rows"][2]["scores"] == [0.2] * 2


def test_a_job_opens_on_its_incident_and_has_its_whole_life(store, url):
    add_job(store, "llm", ["n1"], slow=0)
    end = SOME_TIME + timedelta(hours=5)
    window = {"window_start": end - timedelta(seconds=2), "window_end": end, "step_us": 400_000}
    put(store, "job_windows", {"job": "llm", "attempt": "a"} | window)

    job = api(url, "job", job="llm")

    assert job["heat_map"]["rows"][0]["peak_score"] == 0.2
    assert [step for step in job["life"]["step_us"] if step] == [500_000, 400_000]
    assert api(url, "job", job="llm", last="1h")["heat_map"]["rows"] == []


def test_a_step_longer_than_a_window_leaves_no_gaps(store, url):
    put(store, "jobs", {"job": "llm", "attempt": "a", "verdict": "healthy", "step_us": 3_000_000})
    for second in (0, 2, 6, 8):
        start = SOME_TIME + timedelta(seconds=second)
        window = {"window_start": start, "window_end": start + timedelta(seconds=2), "wait_share": 0.5}
        put(store, "job_windows", {"job": "llm", "attempt": "a"} | window)
    assert api(url, "job", job="llm")["timeline"]["wait_share"] == [0.5] * 3


def test_a_job_with_debug_logs_alone_has_its_matrix_and_hosts(store, url):
    put(store, "jobs", {"job": "logs", "verdict": "insufficient_data", "records": 0})
    send = {"job": "logs", "op": "Send", "comm": "0xc0", "bytes": 9}
    put(store, "calls", *(send | {"host": f"n{r}", "rank": r, "peer": 1 - r, "offset": r} for r in (0, 1)))
    matrix = api(url, "job", job="logs")["matrix"]
    assert [tuple(flow.values()) for flow in matrix["flows"]] == [(0, 1, 9, None), (1, 0, 9, None)]
    assert api(url, "traffic", job="logs")["undated_calls"] == 2
    assert api(url, "host", host="n1")["gpus"] == []


def test_one_slow_gpu_in_4096_shows_undiluted(store, url):
    add_job(store, "huge", [f"n{index}" for index in range(2048)], slow=3001, windows=2)

    job = api(url, "job", job="huge")

    heat_map = job["heat_map"]
    (band,) = [row for row in heat_map["rows"] if row["scores"] != [0, 0]]
    assert (len(heat_map["rows"]), band["scores"], band["host"]) == (64, [0, 0.2], "n1500")
    assert (heat_map["worst"][0]["host"], heat_map["worst"][0]["pid"]) == ("n1500", 101)
    assert (len(job["matrix"]["names"]), sum(flow["bytes"] for flow in job["matrix"]["flows"])) == (
        32,
        4095 * 100,
    )
    opened = api(url, "job", job="huge", first_gpu=band["first_gpu"], gpu_count=band["gpu_count"])["heat_map"]
    assert [row["first_gpu"] for row in opened["rows"] if row["peak_score"]] == [3001]


def test_host_has_its_gpus_health_and_past_incidents(store, url):
    add_job(store, "earlier", ["n1", "n2"], slow=2, start=SOME_TIME - timedelta(days=9))
    add_job(store, "later", ["n2"])
    errors = {"node": "n2", "device": "mlx5_0:1", "metric": "symbol_error"}
    put(
        store,
        "node_health",
        errors | {"value": 5},
        errors | {"value": 12, "ts": SOME_TIME + timedelta(seconds=9)},
    )

    host = api(url, "host", host="n2")

    assert [(gpu["job"], gpu["pid"]) for gpu in host["gpus"]] == [("later", 100), ("later", 101)]
    assert [incident["job"] for incident in host["incidents"]] == ["earlier"]
    assert [(reading["value"], reading["change"]) for reading in host["health"]] == [(12, 7)]
    assert api(url, "host", host="n1")["incidents"] == []
    put(store, "incidents", {"job": "cut off", "verdict": "failed", "suspects": [{"host": "192.0.2.2"}]})
    assert [incident["job"] for incident in api(url, "host", host="192.0.2.2")["incidents"]] == ["cut off"]


def test_a_jobs_own_error_comes_before_the_timeouts_of_all_its_ranks(store, url):
    add_job(store, "llm", ["n1"])
    lines = [("timeout", f"[Rank {rank}] timed out") for rank in range(30)]
    lines += [("address", f"OOB eth0:192.0.2.{host}") for host in range(30)] + [("error", "out of memory")]
    rows = (
        {"job": "llm", "offset": n, "kind": kind, "message": text} for n, (kind, text) in enumerate(lines)
    )
    put(store, "events", *rows)
    events = [(each["kind"], each["count"]) for each in api(url, "job", job="llm")["events"]]
    assert events == [("error", 1), ("timeout", 30), ("address", 30)]


def test_hostile_names_stay_values_in_sql(store, url):
    add_job(store, HOSTILE, [HOSTILE], slow=0, comm=HOSTILE, cluster=HOSTILE)
    add_job(store, "other", ["n1"])

    assert jobs_of(url, search=HOSTILE) == jobs_of(url, cluster=HOSTILE) == [HOSTILE]
    assert jobs_of(url, search="' OR 1=1 --") == jobs_of(url, search="%") == []
    assert api(url, "job", job=HOSTILE)["bandwidth"][0]["slowest_comm"] == HOSTILE
    assert [gpu["job"] for gpu in api(url, "host", host=HOSTILE)["gpus"]] == [HOSTILE] * 2


def test_a_wrong_request_is_told_what_is_wrong(store, url):
    add_job(store, "llm", ["n1"])
    for endpoint, query, status, words in [
        ("job", {}, 400, "job: Field required"),
        ("job", {"job": "lm"}, 404, "no job 'lm'"),
        ("job", {"job": "llm", "attempt": "z"}, 404, "no attempt 'z'"),
        ("job", {"job": "x" * 2000}, 400, "at most 1024"),
        ("host", {"host": "n9"}, 404, "no host 'n9'"),
        ("fleet", {"last": "soon"}, 400, "such as 90s"),
        ("fleet", {"since": "0001-01-01"}, 400, "between 1970 and 2200"),
        ("fleet", {"since": "2026-03-02", "until": "2026-03-01"}, 400, "before `until`"),
        ("fleet", {"label": "rack"}, 400, "KEY=VALUE"),
        ("fleet", {"rack": "r1"}, 400, "no such parameter"),
        ("jobs", {}, 404, "Choose from: fleet"),
    ]:
        answer = fetch(f"{url}/api/v1/{endpoint}", **query)
        assert (answer[0], words in answer[1]) == (status, True), answer
    for outside in ({"since": "2199-01-01"}, {"until": "1970-01-01", "last": "9999d"}):
        assert api(url, "job", job="llm", **outside)["heat_map"]["rows"] == []


def test_every_read_has_the_time_limit(store):
    with pytest.raises(Unavailable, match="took too long"):
        Reader(store, timeout_s=0.05).rows("SELECT sum(number) FROM numbers(1000000000000)")


@pytest.mark.parametrize(("kind", "left"), [("host", ["n2"]), ("switch", [])])
def test_every_page_blames_only_the_hosts_that_other_jobs_have_not_cleared(store, url, kind, left):
    add_job(store, "j", ["n1", "n2"], running=True)
    suspects = [{"host": name, "node": name} for name in ("n1", "n2")]
    incident = {"job": "j", "attempt": "a", "id": "link", "verdict": "slow_link", "pages": True}
    put(store, "incidents", incident | {"host": "n1", "node": "n1", "suspects": suspects, "evidence": "{}"})
    named = dict.fromkeys(("host", "node"), *left)
    put(store, "culprits", {"job": "j", "id": "link", "kind": kind, "hosts": left, "reason": "Why."} | named)

    for page in api(url, "fleet"), api(url, "job", job="j"):
        (shown,) = page["incidents"]
        assert [each["host"] for each in shown["suspects"]] == left and shown["summary"].endswith("Why.")
        assert shown["shared_part"] == (None if left else "one of several switches")
    assert [name for name in ("n1", "n2") if api(url, "host", host=name)["incidents"]] == left
    (group,) = api(url, "nodes")["groups"]
    assert (group["names"]["at_fault"], group["names"]["suspected"]) == (left, [])


def test_a_rolled_up_job_keeps_its_page_its_traffic_and_its_diagnosis(store, url):
    add_job(store, "old", ["n1", "n2"], windows=700, slow=2)
    # Without its incident, all of it is rolled up.
    store.execute("TRUNCATE TABLE stored_incidents")
    everything = {"job": "old", "last": "all"}

    def seen():
        job, traffic = api(url, "job", **everything), api(url, "traffic", **everything)
        means = [round(row["mean_score"], 6) for row in job["heat_map"]["rows"]]
        ops = [(each["op"], each["calls"], each["bytes"], each["wait_share"]) for each in traffic["ops"]]
        return job, (means, ops, job["bandwidth"], job["matrix"], api(url, "diagnosis", job="old"))

    before = seen()[1]
    age_windows(store, days=9)
    # The shared store was emptied of its settings too.
    store.execute(save_setting("keep_detail_days", 7))
    roll_up(store, wait=True)
    job, after = seen()
    assert after == before
    assert after[0] == [0, 0, 0.1, 0]
    assert (job["span"]["step_s"], None in job["heat_map"]["rows"][0]["scores"]) == (600, False)
    # A range within one rolled-up row still finds it.
    inside = api(url, "job", job="old", since="2026-03-02T10:12", until="2026-03-02T10:14")
    assert len(inside["heat_map"]["rows"]) == 4
