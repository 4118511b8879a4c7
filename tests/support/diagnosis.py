"""Jobs written straight into the window views, and `laterank diagnose` to ask about them."""

import json
from datetime import timedelta

import pytest

from laterank.analysis.baselines.catalog import save_runs
from laterank.cli.main import main
from laterank.formats.nccl_tests.runs import Result, Run
from laterank.model.tables import SCHEMAS
from laterank.store.client import open_store
from laterank.store.store_options import StoreOptions
from tests.support.store import SOME_TIME, put

HOSTS = ["n1", "n2", "n3", "n4"]
SIZE = 2**28


def at(seconds):
    return SOME_TIME + timedelta(seconds=seconds)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return str(tmp_path_factory.mktemp("diagnosis") / "db")


@pytest.fixture(scope="module")
def module_store(db):
    with open_store(StoreOptions(db=db), create=True, hold=True) as opened:
        yield opened


@pytest.fixture
def store(module_store):
    """Emptying a store is much quicker than making one."""
    filled = "SELECT name FROM system.tables WHERE database = currentDatabase() AND total_rows > 0"
    for row in module_store.rows(filled):
        if row["name"].removeprefix("stored_") in SCHEMAS:
            module_store.execute(f"TRUNCATE TABLE {row['name']}")
    return module_store


@pytest.fixture
def diagnose(db, capsys):
    """Gives the object with --json, the text without, and the message where the exit code is 2."""

    def call(*words, code=0):
        assert main(["diagnose", "--db", db, *words]) == code
        captured = capsys.readouterr()
        return captured.err if code else json.loads(captured.out) if "--json" in words else captured.out

    return call


def rails(gbs=(45, 45), hosts=HOSTS):
    """One communicator across the hosts for each of their GPUs, as (bandwidth, members)."""
    return [(rate, [(host, 100 + rail) for host in hosts]) for rail, rate in enumerate(gbs)]


def put_job(store, job, comms=None, *, start_s=0, step_s=1.0, own_s=0.7, size=SIZE, incident=None, **facts):
    """A minute in windows of ten seconds, with four AllReduces in each step of each communicator."""
    comms = comms or rails()
    key = {"job": job, "attempt": facts.pop("attempt", "1")}
    gpus = sorted({member for _, members in comms for member in members})
    spans = [
        key | {"window_start": at(start_s + s), "window_end": at(start_s + s + 10)} for s in range(0, 60, 10)
    ]
    seats, transfers, ops = [], [], round(40 / step_s)
    for index, (gbs, members) in enumerate(comms):
        comm = {"comm": f"{key['attempt']}c{index}", "nranks": len(members), "nnodes": len(dict(members))}
        seats += [
            key | comm | {"host": h, "pid": p, "rank": r, "slot": 0} for r, (h, p) in enumerate(members)
        ]
        figures = {
            "op": "AllReduce",
            "bytes": size,
            "size_class": size.bit_length(),
            "busbw_gbs": gbs,
            "ops": ops,
        }
        figures |= {"total_bytes": ops * size, "exec_us": round(1.5 * size / gbs / 1e3)}
        transfers += [span | comm | figures for span in spans]
    own = own_s / step_s
    shares = {"step_us": round(step_s * 1e6), "own_share": own, "transfer_share": 1 - own, "wait_share": 0.0}
    put(store, "members", *seats)
    put(store, "transfers", *transfers)
    put(store, "job_windows", *(span | shares for span in spans))
    scored = {"slot": 0, "score": 0.0, "own_us": round(own * 1e7)}
    put(store, "scores", *(span | scored | {"host": h, "pid": p} for span in spans for h, p in gpus))
    row = key | {"verdict": "healthy", "coverage": 1.0, "gpu_hours_lost": 0.0, "updated_at": at(start_s + 60)}
    if incident:
        times = {"onset_at": at(start_s), "resolved_at": at(start_s + 60), "resolution": "job_ended"}
        incident = row | times | {"id": key["attempt"], "pages": True, "summary": "It is slow."} | incident
        put(store, "incidents", incident)
        row |= {name: incident[name] for name in ("verdict", "gpu_hours_lost")}
    extent = {
        "gpus": len(gpus),
        "nodes": len(dict(gpus)),
        "started_at": at(start_s),
        "ended_at": at(start_s + 60),
    }
    put(store, "jobs", row | extent | {"late_records": 0} | facts)


def late(host, pid=100, gpu_hours_lost=1.0, **more):
    culprit = {"host": host, "pid": pid, "score": 0.3}
    return culprit | {"verdict": "late_rank", "suspects": [culprit], "gpu_hours_lost": gpu_hours_lost} | more


def put_baseline(store, hosts, busbw_gbs, *, each=1, op="AllReduce"):
    results = tuple(Result(2**power, "float", False, busbw_gbs) for power in range(20, 34))
    run = Run(
        f"{hosts}{busbw_gbs}{op}", "burn-in.log", tuple(hosts), "complete", op, each * len(hosts), results
    )
    save_runs(store, [run], SOME_TIME)


def put_health(store, readings, seconds):
    """`readings` maps (node, device) to metrics."""
    rows = [
        {
            "node": node,
            "device": device,
            "metric": metric,
            "text" if isinstance(value, str) else "value": value,
        }
        for (node, device), metrics in readings.items()
        for metric, value in metrics.items()
    ]
    put(store, "node_health", *(row | {"ts": at(seconds)} for row in rows))
