"""From rows in the store to what `diagnose` and the named queries say."""

import pytest

from laterank.analysis.fleet.culprit_table import add_missing_culprits, update_culprits
from laterank.analysis.fleet.reviewer import Reviewer
from laterank.cli.main import main
from laterank.model.errors import Unavailable
from laterank.sinks.alerts.alert_options import AlertOptions
from laterank.sinks.alerts.notifier import Notifier
from laterank.sinks.nodes.repairs import add_repair
from laterank.store.named_queries import resolve_query
from tests.support.diagnosis import at, put_health
from tests.support.network_faults import GPUS, HOUR_S, gathered, put_network_job
from tests.support.receivers import Hook
from tests.support.store import put


def culprits(store):
    return {row["job"]: (row["kind"], row["name"]) for row in store.rows("SELECT * FROM culprits")}


def ask(store, name, *columns, **parameters):
    return [tuple(row[column] for column in columns) for row in store.rows(*resolve_query(name, parameters))]


def test_between_reviews_the_store_is_asked_only_after_an_incident_was_stored(store, monkeypatch):
    reviewer = Reviewer(store)
    reviewer.step(0)
    put_network_job(store, "first", "n1 n2 n3 n4", (45, 20))
    reviewer.step(2)
    assert culprits(store) == {"first": ("unknown", None)}
    monkeypatch.setattr(store, "query", lambda *_, **__: pytest.fail("nothing has changed"))
    reviewer.step(4)


def test_two_jobs_whose_slow_groups_share_one_host_name_it(store, diagnose):
    put_network_job(store, "first", "n1 n2 n3 n4", (45, 20))
    Reviewer(store).step(0)
    assert culprits(store) == {"first": ("unknown", None)}
    assert len(diagnose("first", "--json")["suspects"]) == 4
    put_network_job(
        store, "second", "n3 n5 n6", (45, 20), start_s=2 * HOUR_S, id="2", resolved_at=None, resolution=None
    )
    # The first page of a new incident does not wait for the next review.
    with Hook() as hook:
        notifier = Notifier(
            store, AlertOptions(webhook=[hook.url]), lambda: at(2 * HOUR_S), add_missing_culprits
        )
        notifier.watch()
        notifier.deliver(*notifier.receivers)
    (page,) = (body["annotations"] for body in hook.bodies if body["labels"]["job"] == "second")
    assert "on n3: the slow transfers of job first" in page["summary"]
    assert (page["suspects"], "kubectl cordon n3" in page["commands"]) == ("n3 pid 101", True)
    assert culprits(store) == dict.fromkeys(["first", "second"], ("nic", "n3"))
    found = diagnose("first", "--json")
    assert ([each["host"] for each in found["suspects"]], found["log_in_to"]) == (["n3"], "n3")
    assert f"NIC of GPU {GPUS[1]} on n3: the slow transfers of job second" in found["summary"]
    assert [each["role"] for each in diagnose("--host=n3", "--json")["jobs"]] == ["culprit"] * 2
    assert [each["role"] for each in diagnose("--host=n2", "--json")["jobs"]] == ["clear"]
    assert ask(store, "repeat-offenders", "node", "jobs", "gpus") == [("n3", 2, [GPUS[1]])]


def test_a_job_that_is_fast_on_the_other_suspects_names_the_last(store):
    no_ids = {"bus_ids": False}
    cases = {
        "named": ({}, {}),
        "named-without-bus-ids": (no_ids, no_ids),
        "last-week": ({}, {"start_s": -7 * 24 * HOUR_S}),
        "days-later": ({}, {"start_s": 30 * HOUR_S}),
        "after-recovery": ({"resolution": "recovered"}, {}),
        "after-a-repair": ({}, {}),
        "maybe-another-nic": (no_ids, no_ids | {"gbs": (45,)}),
        "larger-messages": ({"size": 2**20}, {}),
        "not-fast-enough": ({}, {"gbs": (45, 40)}),
    }
    with gathered(store) as rows:
        for name, (slow, fast) in cases.items():
            put_network_job(rows, name, f"{name}1 {name}2 {name}3", (45, 20), **slow)
            put_network_job(
                rows, f"{name} b", f"{name}1 {name}2", **{"gbs": (45, 45), "start_s": HOUR_S} | fast
            )
    add_repair(store, "after-a-repair1", at(600))
    update_culprits(store)
    assert {job: node for job, (_, node) in culprits(store).items()} == {
        name: f"{name}3" if name.startswith("named") else None for name in cases
    }


def test_node_health_decides_between_the_suspects(store):
    put_network_job(store, "slow", "n1 n2 n3", (45, 20))
    put_health(store, {(f"n{n}", "mlx5_1:1"): {"rate_gbps": 200 if n == 2 else 400} for n in (1, 2, 3)}, 10)
    update_culprits(store)
    (row,) = store.rows("SELECT * FROM culprits")
    assert (row["node"], row["firm"]) == ("n2", True)
    assert "mlx5_1:1 with link rate 200 Gb/s" in row["reason"]


def test_a_slow_leaf_is_named_and_none_of_its_hosts_is_blamed(store, db, diagnose, tmp_path, capsys):
    with gathered(store) as rows:
        for job, hosts, start_s in (("a", "n1 n5", 0), ("b", "n1 n7", HOUR_S), ("c", "n2 n3", HOUR_S)):
            put_network_job(rows, job, hosts, (20, 20), start_s=start_s)
        put_network_job(rows, "elsewhere", "n6 n8 x1", (45, 45), start_s=HOUR_S)
        put_network_job(rows, "once it was mended", "n3 n4 n5", (45, 45), start_s=3 * HOUR_S)
    (path := tmp_path / "topology.conf").write_text(
        "SwitchName=s1 Nodes=n[1-4]\nSwitchName=s2 Nodes=n[5-6]\nSwitchName=s3 Nodes=n[7-8]\n"
        "SwitchName=top Switches=s[1-3]\n",
        encoding="utf-16",
    )
    assert main(["topology", "add", str(path), "--db", db]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Imported 8 nodes. Switches and blocks: leaf 3, spine 1.",
        "No topology is known for x1, which ran jobs.",
    ]
    assert culprits(store) == dict.fromkeys("abc", ("switch", "s1"))
    found = diagnose("a", "--json")
    assert (found["suspects"], found["log_in_to"]) == ([], None)
    assert "It is the leaf switch s1" in found["summary"]
    assert any(each["answer"].startswith("The switch s1, and no host.") for each in found["answers"])
    assert ask(store, "repeat-offenders", "node", min_jobs=1) == []
    by_leaf = ask(store, "lateness-by-rack", "leaf", "rack", "slow_links", label="leaf")
    assert by_leaf == [("s1", "s1", 3), ("s2", "s2", 0), ("s3", "s3", 0), (None, None, 0)]
    assert store.query(*resolve_query("lateness-by-rack", {})).column_names.count("rack") == 1


def test_evidence_from_a_newer_worker_is_retried_and_stops_no_sink(store):
    put(store, "incidents", {"verdict": "slow_link", "evidence": '{"slow_transfers": [{"against": "new"}]}'})
    for step in (lambda: Reviewer(store).step(0), lambda: add_missing_culprits(store)):
        with pytest.raises(Unavailable, match="Upgrade laterank"):
            step()
