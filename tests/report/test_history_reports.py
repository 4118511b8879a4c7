import html
import json
import re

import pytest

from laterank.cli.main import main
from laterank.sinks.nodes.repairs import add_repair
from tests.support.diagnosis import at, late, put_health, put_job
from tests.support.store import put

GPU = "0000:1b:00.0"


def rows_under(page, title):
    (section,) = re.findall(f"<h2>{title}</h2>(.*?)</section>", page, re.DOTALL)
    rows = (
        re.findall("<td>(.*?)</td>", row, re.DOTALL) for row in re.findall("<tr>.*?</tr>", section, re.DOTALL)
    )
    return [[html.unescape(cell) for cell in row if "bar" not in cell] for row in rows if row]


@pytest.fixture
def report(db, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*words, code=0):
        assert main(["report", "--db", db, *words]) == code
        captured = capsys.readouterr()
        return captured.err if code else (tmp_path / captured.out.split()[-1]).read_text()

    return call


def test_the_fleet_and_a_host(store, report):
    def owner(user):
        return {"labels": json.dumps({"user": user, "account": "research"}), "gpus": 600}

    # Each job is 10 GPU-hours long. Half of the first lies before the period.
    put_job(store, "a", incident=late("n1", gpu_hours_lost=4.0, gpu=GPU), **owner("ada"))
    put_job(store, "<b>", start_s=100, incident=late("n1", gpu_hours_lost=3.0, gpu=GPU), **owner("<i>bo"))
    put_job(store, "c", start_s=200, incident=late("n1", gpu_hours_lost=1.0, gpu=GPU), **owner("ada"))
    second = {"job": "c", "attempt": "1", "id": "2", "verdict": "imbalance", "gpu_hours_lost": 1.0}
    put(store, "incidents", second | {"onset_at": at(200), "updated_at": at(260)})
    unseen = {"job": "d", "verdict": "insufficient_data", "started_at": at(300), "updated_at": at(360)}
    put(store, "jobs", unseen | {"gpus": 600})
    add_repair(store, "n1", at(180), "Reseated <it>.")
    clocks = {
        (f"n{n}", GPU): {"sm_clock_mhz": 900 if n == 1 else 1980, "serial": f"165{n}"} for n in (1, 2, 3)
    }
    put_health(store, clocks, 210)
    put_health(store, {("n1", GPU): {"serial": "new"}}, 9000)

    fleet = report("--since=2026-03-02T10:00:30")
    assert "4 jobs lost 6 of 35 GPU-hours." in fleet
    # The two incidents of `c` overlap, so they share its one GPU-hour.
    by_cause = [(row[0], row[3]) for row in rows_under(fleet, "GPU-hours lost by cause")]
    assert by_cause == [("Late rank", "5.5"), ("Uneven workload", "0.5")]
    assert rows_under(fleet, "GPU-hours lost by user") == [
        ["ada", "2", "15", "3", "20.0%"],
        ["<i>bo", "1", "10", "3", "30.0%"],
        ["(no user)", "1", "10", "0", "0.0%"],
    ]
    assert rows_under(fleet, "GPU-hours lost by account")[0] == ["research", "3", "25", "6", "24.0%"]
    assert rows_under(fleet, "Repeat offenders")[0][:3] == ["n1", "2", "4"]
    assert rows_under(fleet, "Repairs")[0][:3] == ["n1", "2026-03-02 10:03:00", "no"]
    assert "The records allow no verdict on 1 job, with 10 GPU-hours" in fleet

    logged = {"job": "c", "host": "n1", "ts": at(210)}
    put(store, "events", logged | {"kind": "address"}, logged | {"kind": "warning", "offset": 1})
    host = report("--host=n1")
    assert [row[0] for row in rows_under(host, "Errors and warnings")] == ["warning"]
    assert re.search("Before: .* 7 GPU-hours lost .*After: .* 1 GPU-hours", rows_under(host, "Repairs")[0][3])
    assert "with serial number 1651" in host
    assert rows_under(host, "Hardware, as last read")[0][2] == "new"
    assert "clock 900 MHz, where its peers have 1,980 MHz" in host
    assert [(row[0], row[-1]) for row in rows_under(host, "Its jobs, the latest first")] == [
        (job, "at fault") for job in ("c", "<b>", "a")
    ]
    assert not re.search(r"\bada\b|research", host)
    assert not re.search("<(b|i|it)>", fleet + host)
    assert "No incident names this host" in report("--host=n2")

    assert "The latest ran until 2026-03-02 10:06:00" in report("--since=2026-03-03", code=2)
    assert "It knows n1" in report("--host=m1", code=2)
    assert "take no JOB or PATH" in report("a", "--since=7d", code=2)
    assert "--out is required" in report("a", code=2)
