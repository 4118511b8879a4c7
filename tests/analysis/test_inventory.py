"""The scheduler's lists, and the view `unwatched`."""

from datetime import UTC, datetime, timedelta

import pytest

from laterank.analysis.inventory import MAX_LIST_BYTES, read_names, save_list
from laterank.cli.main import main
from laterank.model.errors import BadInput
from laterank.store.client import open_store
from laterank.store.store_options import StoreOptions
from laterank.web.server import serving
from tests.support.store import put
from tests.support.web import LOOPBACK, api, fetch


def ago(minutes):
    return datetime.now(UTC) - timedelta(minutes=minutes)


def agent(node, *, silent_minutes=0, state="running", cluster="east"):
    seen = {"last_seen": ago(silent_minutes), "updated_at": ago(silent_minutes)}
    return {"agent": node, "node": node, "state": state, "cluster": cluster} | seen


def unwatched(store):
    return {(row["kind"], row["cluster"], row["name"]) for row in store.rows("SELECT * FROM unwatched")}


def test_a_listed_node_is_unwatched_unless_its_own_agent_reports(store):
    watched = {"a": "a", "b.example.net": "b", "c": "c.example.net", "10.0.0.1": "10.0.0.1"}
    put(store, "agents", *map(agent, watched.values()), agent("silent", silent_minutes=6))
    put(store, "agents", agent("once", state="finished"), agent("elsewhere", cluster="west"))
    missing = ["never", "silent", "once", "elsewhere", "10.0.0.2"]
    save_list(store, "east", "node", [*watched, *missing, "retired"], ago(5))
    save_list(store, "east", "node", [*watched, *missing], ago(0))
    save_list(store, "", "node", ["elsewhere", "nowhere"], ago(0))
    assert unwatched(store) == {("node", "east", name) for name in missing} | {("node", None, "nowhere")}


def test_a_job_is_unwatched_once_it_has_run_for_ten_minutes_without_data(store):
    put(store, "jobs", {"job": "seen", "cluster": "east"}, {"job": "blind", "cluster": "west"})
    save_list(store, "east", "job", ["seen", "blind", "ended"], ago(20))
    assert unwatched(store) == set()
    save_list(store, "east", "job", ["seen", "blind", "starting"], ago(9))
    save_list(store, "east", "job", ["seen", "blind", "starting"], ago(0))
    assert unwatched(store) == {("job", "east", "blind")}


def test_an_old_list_of_jobs_is_reported_in_place_of_its_jobs_until_it_is_cleared(store):
    for minutes in (60, 31):
        save_list(store, "", "job", ["7"], ago(minutes))
    assert unwatched(store) == {("stale_list", None, "jobs")}
    save_list(store, "", "job", [], ago(30.5))
    assert unwatched(store) == set()


def test_the_doctor_names_what_is_unwatched(tmp_path, capsys):
    db = str(tmp_path / "db")
    with open_store(StoreOptions(db=db), create=True) as store:
        save_list(store, "", "node", ["n1", "n2"], ago(0))
        for minutes in (20, 0):
            save_list(store, "", "job", ["7"], ago(minutes))
    assert main(["doctor", "--db", db]) == 1
    said = " ".join(capsys.readouterr().out.split())
    assert "fault The scheduler lists n1 and n2," in said and "note The scheduler runs job 7," in said


def test_the_api_and_the_metrics_count_all_that_is_unwatched(store):
    save_list(store, "east", "node", [f"n{number}" for number in range(150)], ago(0))
    with serving(store, LOOPBACK) as url:
        fleet = api(url, "fleet")
        assert (fleet["totals"]["unwatched"], len(fleet["unwatched"])) == (150, 100)
        assert api(url, "fleet", cluster="west")["unwatched"] == []
        assert 'laterank_unwatched{cluster="east",kind="node"} 150' in fetch(f"{url}/metrics")[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_is_read_as_sinfo_kubectl_or_an_editor_wrote_it(tmp_path, encoding):
    (tmp_path / "list").write_text("node/b\r\n a \r\n\r\nb", encoding=encoding)
    assert read_names(tmp_path / "list") == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\ngpu-[01-04]\n", "line 2 of .* is not a single name"),
        (b"NAME   STATUS\n", "line 1 of"),
        (b"caf\xe9\n", "not text"),
        (b"a\n" * MAX_LIST_BYTES, "over the limit"),
    ],
    ids=range(4),
)
def test_anything_else_is_refused(tmp_path, data, cause):
    (tmp_path / "list").write_bytes(data)
    with pytest.raises(BadInput, match=cause):
        read_names(tmp_path / "list")


def test_a_scheduler_that_printed_no_nodes_does_not_clear_the_list(tmp_path, capsys):
    (tmp_path / "empty").touch()
    assert main(["inventory", "--nodes", str(tmp_path / "empty")]) == 2
    assert "the list of nodes is empty" in capsys.readouterr().err


def test_the_command_says_why_a_new_job_is_not_reported_yet(tmp_path, capsys):
    (tmp_path / "jobs").write_text("blind\nstarting\n")
    with open_store(StoreOptions(db=str(tmp_path / "db")), create=True) as store:
        save_list(store, "", "job", ["blind"], ago(10))
    assert main(["inventory", "--jobs", str(tmp_path / "jobs"), "--db", str(tmp_path / "db")]) == 0
    assert capsys.readouterr().out == "2 jobs listed, 1 with no data after 10 minutes on the list: blind.\n"
