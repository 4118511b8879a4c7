"""From the fleet page to each kind of culprit, and the same story on every page."""

from datetime import timedelta

import pyarrow as pa
import pytest
from playwright.sync_api import expect

from laterank.model.tables import ALERT_SCHEMAS
from tests.support.browsing import add_incident, card, suspect
from tests.support.store import SOME_TIME, put
from tests.support.web import add_job, api

pytestmark = pytest.mark.usefixtures("stopped_clock")

POD = "pretrain-llama-70b-2026-03-02-worker-{}"
SLOW = {"comm": "0xc0", "op": "AllReduce", "bytes": 2**26, "nranks": 4, "hosts": ["nic1", "nic2"]}
SLOW |= {"busbw_gbs": 20, "expected_gbs": 40, "against": "past"}
CRASHED = {"who": "rank 3", "stood": "crashed", "is_suspect": True, "ranks": 1}
CRASHED |= {"hosts": ["crash2"], "host_count": 1}
# For each job: its headline, the card with its evidence and what that says, and a command to type.
STORIES = {
    "gpu": ("gpu2 GPU 0000:1b:00.0 kept the job waiting", "Blame chain", "kept 3 peers", "nvidia-smi -q"),
    "nic": ("Transfers through nic2 were slow", "Slow transfers", "nic2 GPU 0000:0b:00.0", "ibstat"),
    "hang": (
        "Collectives stopped, waiting for rank 3 on hang2",
        "Where the ranks stood",
        "hang2 pid 101 suspectfinished AllReduce 1 on 4 ranks",
        "dmesg",
    ),
    "crash": (
        "The job failed, starting with rank 3 on crash2",
        "Where the ranks stood",
        "rank 3 suspectcrashed1crash2The evidenceIt got signal 11.",
        "dmesg",
    ),
}


@pytest.fixture(scope="module")
def url(site):
    store, address = site
    for job in STORIES:
        add_job(store, job, [f"{job}1", f"{job}2"], slow=3 if job == "gpu" else None)
    add_incident(store, "nic", "slow_link", [suspect("nic2")], evidence={"slow_transfers": [SLOW]})
    hang, crash = (
        {"cause": "absent"},
        {"cause": "crash", "details": ["It got signal 11."], "standings": [CRASHED]},
    )
    add_incident(store, "hang", "stalled", [suspect("hang2", 1, rank=3)], evidence=hang)
    add_incident(store, "crash", "failed", [suspect("crash2", 1, rank=3)], evidence=crash, score=0)
    return address


def click(_page, link):
    link.click()


def tab_to(page, link):
    target = link.element_handle()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return page.keyboard.press("Enter")
    pytest.fail("the keyboard does not reach the link")


@pytest.mark.parametrize("follow", [click, tab_to])
def test_the_fleet_page_leads_to_each_culprit(url, page, leave_out, follow):
    leave_out("traffic", "nodes", *(["diagnosis"] if follow is tab_to else []))
    for job, (headline, title, evidence, command) in STORIES.items():
        page.goto(url)
        follow(page, card(page, "Jobs by time lost").get_by_role("link", name=job, exact=True))
        expect(page.locator("h1")).to_have_text(headline)
        expect(page.locator("h1 a")).to_have_attribute("href", f"host?host={job}2")
        expect(card(page, title)).to_contain_text(evidence)
        if follow is click:
            expect(card(page, "What to do next")).to_contain_text(f"ssh {job}2 {command}")
    follow(page, page.locator("h1 a"))
    expect(page.locator(".hero .badge")).to_have_text("Culprit before")


def test_a_host_answers_for_its_own_faults_alone(site, url, page):
    put(site[0], "agents", {"node": "idle", "state": "finished"})
    page.goto(f"{url}/host?host=gpu1")
    expect(card(page, "Jobs on this host")).to_contain_text("Not a suspect")
    expect(page.locator("main .bad")).to_have_count(0)
    drain = {"incident": "i", "job": "gpu", "node": "idle", "action": "slurm", "dry_run": True}
    drain |= {"state": "drained", "reason": "It is late.", "detail": "", "decided_at": SOME_TIME}
    repair = {"id": "r", "node": "idle", "comment": "New cable", "removed": False}
    for name, row in (
        ("drains", drain),
        ("repairs", repair | {"repaired_at": SOME_TIME + timedelta(hours=1)}),
    ):
        site[0].insert(name, pa.Table.from_pylist([row | {"version": 1}], ALERT_SCHEMAS[name]))
    page.goto(f"{url}/host?host=idle")
    expect(card(page, "Drains and repairs").locator(".badge")).to_have_text(["Repaired", "Would be drained"])
    expect(page.locator(".hero .badge")).to_have_text("Cannot tell")


def test_a_switch_and_ranks_without_a_host_are_named_too(site, url, page, leave_out):
    leave_out("traffic", "nodes", "diagnosis")
    for job in ("odd-leaf", "odd-dumps"):
        add_job(site[0], job, ["o1", "o2"], windows=1)
    add_incident(site[0], "odd-leaf", "slow_link", [suspect("o1")], id="link")
    put(site[0], "culprits", {"job": "odd-leaf", "id": "link", "kind": "switch", "name": "s1"})
    add_incident(site[0], "odd-dumps", "stalled", [{"host": None, "rank": rank} for rank in (12, 14)])
    page.goto(f"{url}/?search=odd-")
    jobs = card(page, "Jobs by time lost")
    expect(jobs.locator('[data-heading="Culprit"]')).to_have_text(["rank 12 and rank 14", "the switch s1"])
    jobs.get_by_role("link", name="odd-leaf").click()
    expect(page.locator("h1")).to_have_text("Transfers through the switch s1 were slow")


def test_a_slow_host_and_a_second_culprit_are_both_named_on_a_phone(site, url, page, leave_out):
    leave_out("traffic", "nodes")
    hosts = [POD.format(index) for index in range(3)]
    add_job(site[0], "two", hosts)
    add_incident(site[0], "two", "late_rank", [suspect(hosts[1], 0), suspect(hosts[1], 1)], gpu_hours_lost=2)
    add_incident(site[0], "two", "late_rank", [suspect(hosts[2], 0)])
    both = f"2 GPUs of {hosts[1]} and {hosts[2]} GPU 0000:0b:00.0"
    page.set_viewport_size({"width": 390, "height": 800})

    page.goto(f"{url}/?search=two")
    jobs = card(page, "Jobs by time lost")
    expect(jobs.get_by_text("Late rank")).to_be_in_viewport(ratio=1)
    expect(jobs).to_contain_text(both)
    jobs.get_by_role("link", name="two").click()

    expect(page.locator("h1")).to_have_text(f"{both} kept the job waiting")
    expect(card(page, "What to do next")).to_contain_text(f"ssh {hosts[1]} nvidia-smi -q -d")
    expect(card(page, "What to do next")).to_contain_text(f"ssh {hosts[2]} nvidia-smi -q -i 0000:0b:00.0")
    expect(card(page, "Diagnosis")).not_to_contain_text("Since")
    headline = api(url, "diagnosis", job="two")["summary"]
    assert f"Also at fault: {hosts[2]} GPU 0000:0b:00.0." in headline
    labels = card(page, "Who is late").locator(".start-cut")
    expect(labels).to_have_text([f"…worker-{index // 2}" for index in range(6)])
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_keys_and_clicks_open_a_band_and_only_the_culprits_label_is_dark(site, url, page, leave_out):
    leave_out("diagnosis")
    add_job(site[0], "wide", [f"n{index}" for index in range(64)], slow=33, windows=2)
    page.goto(f"{url}/job?job=wide")
    heat_map = page.get_by_role("group", name="Score by GPU and time")
    expect(heat_map.locator(".late bdi")).to_have_text(["n16"])

    tab_to(page, heat_map.get_by_role("link", name="the worst is n16 "))
    expect(card(page, "Who is late")).to_contain_text("2 of 128 GPUs")
    expect(heat_map.get_by_role("link").last).to_be_focused()
    page.keyboard.press("ArrowUp")
    expect(heat_map.get_by_role("link").first).to_be_focused()

    card(page, "Who is late").get_by_role("link", name="Show all").click()
    expect(heat_map.get_by_role("link")).to_have_count(64)
    heat_map.click(position={"x": 400, "y": 3})
    expect(heat_map.locator("bdi")).to_have_text(["n0", "n0"])


def test_the_op_menu_keeps_its_place_and_nodes_rank_by_waiting(site, url, page, leave_out):
    leave_out("nodes")
    add_job(site[0], "traffic", ["t1", "t2"], slow=0)
    window = {"job": "traffic", "host": "t1", "node": "t1", "window_end": SOME_TIME + timedelta(seconds=2)}
    put(site[0], "rank_windows", window | {"op": "Send"}, window | {"op": "Recv", "bytes": 2})
    add_job(site[0], "traffic-of-old", ["t3"], start=SOME_TIME - timedelta(days=9))
    page.goto(f"{url}/?search=traffic")
    expect(card(page, "Traffic")).to_contain_text("Only 1 of the 2 jobs")

    page.get_by_label("Op", exact=True).focus()
    for op in ("Recv", "Send"):
        page.keyboard.press("ArrowDown")
        expect(page).to_have_url(f"{url}/?search=traffic&op={op}")
    expect(card(page, "Top nodes").get_by_role("link")).to_have_text(["t1", "t2"])
    page.get_by_label("Rank nodes").select_option("waiting")
    expect(card(page, "Top nodes").get_by_role("link")).to_have_text(["t2", "t1"])
