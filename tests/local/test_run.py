"""`laterank run` and `demo`, as their user runs them."""

import csv
import signal
import subprocess
import sys

import pytest

from laterank.cli.main import main
from tests.support.formats import call, init
from tests.support.notifier import Service
from tests.support.receivers import Hook
from tests.support.stages import record
from tests.support.waiting import wait_until


@pytest.fixture
def run(store, db, capsys):
    def call(*arguments):
        assert main(["run", *map(str, arguments), "--db", db]) == 0
        return capsys.readouterr().out

    return call


def values(store, sql):
    return [tuple(row.values()) for row in store.rows(sql)]


def test_real_inspector_files_give_their_counts_and_nobody_is_late(run, store, data):
    out = run(data / "inspector")
    collectives = "SELECT job, count() n, max(nranks) size FROM collectives GROUP BY job, comm, op, seq"
    assert values(
        store,
        f"SELECT job, sum(n), count(), countIf(n = size) FROM ({collectives}) GROUP BY job ORDER BY job",
    ) == [
        ("lossy-sweep", 7593, 2163, 1678),
        ("three-jobs-one-folder", 3584, 1344, 1344),
        ("two-ranks", 896, 448, 448),
    ]
    assert values(store, "SELECT count(), sum(bytes) FROM calls") == [(577, 349_502_963_712)]
    assert values(
        store, "SELECT job, count(), groupUniqArray(verdict) FROM jobs GROUP BY job ORDER BY job"
    ) == [
        ("lossy-sweep", 1, ["healthy"]),
        ("three-jobs-one-folder", 3, ["healthy"]),
        ("two-ranks", 1, ["healthy"]),
    ]
    [(coverage,)] = values(store, "SELECT coverage FROM jobs WHERE job = 'lossy-sweep'")
    assert coverage == pytest.approx(7593 / (4 * (2163 + 189)), abs=0.001)
    assert values(store, "SELECT count() FROM incidents") == [(0,)]
    assert values(store, "SELECT max(score) < 0.05 FROM scores") == [(1,)]
    assert "two-ranks: healthy" in out


def test_calls_are_counted_once_when_they_are_read_twice(run, tmp_path):
    for pid, calls in ((1, 3), (2, 4)):
        (tmp_path / f"{pid}.log").write_bytes(init(pid=pid) + call(pid=pid) * calls)
    (tmp_path / "copy.log").write_bytes((tmp_path / "1.log").read_bytes())
    assert "Read 7 logged calls" in run(*tmp_path.glob("*.log"), "--job=twice")
    assert "Read 7 logged calls" in run(tmp_path / "2.log", "--job=twice")


def test_bandwidth_agrees_with_nvidias_exporter(run, store, data):
    run(data / "inspector/two-ranks")
    ours = {
        seq: rest
        for seq, *rest in values(store, "SELECT seq, avg(busbw_gbs), count() FROM collectives GROUP BY seq")
    }
    theirs = [
        row
        for path in (data / "expected/two-ranks-exporter").iterdir()
        for row in csv.DictReader(path.open())
    ]
    assert len(theirs) == len(ours) == 448
    for row in theirs:
        assert ours[int(row["coll_sn"])] == pytest.approx(
            [float(row["mean_coll_busbw_gbs"]), int(row["log_count"])], abs=2e-6
        )


@pytest.mark.parametrize("name", ["2.30.7-plain", "2.30.7-verbose", "2.28.9-plain", "2.28.9-verbose"])
def test_the_plugins_late_rank_has_the_highest_score(run, store, data, name):
    run(data / "plugin-output" / name)
    late = values(store, "SELECT DISTINCT host, pid FROM collectives WHERE rank = 2")
    assert values(store, "SELECT host, pid FROM scores WHERE score > 0.05 GROUP BY host, pid") == late


def test_real_traces_page_for_the_slow_worker_alone_and_a_second_run_adds_nothing(run, store, data):
    out = run(data / "traces")
    assert values(store, "SELECT job, verdict, host, pid FROM incidents WHERE pages") == [
        ("slow-worker", "late_rank", "node00", 7000)
    ]
    assert values(store, "SELECT verdict FROM jobs ORDER BY job") == [("imbalance",), ("late_rank",)]
    worst = values(
        store, "SELECT pid, avg(score) s FROM scores WHERE job = 'slow-worker' GROUP BY pid ORDER BY s DESC"
    )
    # By its authors' analysis, it nearly doubles the step.
    assert worst[0] == (7000, pytest.approx(0.48, abs=0.03))
    assert worst[1][1] < 0.02
    assert "node00 pid 7000 keeps the job waiting" in out

    def contents():
        views = ("collectives", "rank_windows", "scores", "incidents", "jobs")
        return [
            values(store, f"SELECT count(), sum(cityHash64(toString(tuple(*)))) FROM {view}")
            for view in views
        ]

    before = contents()
    run(data / "traces")
    run(data / "traces/slow-worker/node00-pid7004.log.gz")
    assert [counts[0][0] for counts in contents()[:4]] == [counts[0][0] for counts in before[:4]]
    assert contents()[:4] == before[:4]


def test_a_bad_line_is_rejected_and_the_rest_is_read(run, store, tmp_path):
    lines = [record(0, seq, seq, 100) for seq in range(3)]
    (tmp_path / "rank.log").write_text(lines[0] + lines[1][:90] + "\n" + lines[2])
    out = run(tmp_path / "rank.log")
    assert values(store, "SELECT seq FROM collectives ORDER BY seq") == [(0,), (2,)]
    assert values(store, "SELECT offset FROM rejects") == [(len(lines[0]),)]
    assert "1 line could not be read" in " ".join(out.split())


@pytest.mark.parametrize(("folder", "cause"), [("absent", "No such file"), ("logs", "no NCCL")])
def test_nothing_to_read_gives_one_message_and_leaves_no_store(tmp_path, capsys, folder, cause):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/train.log").write_text("loss 0.3\n")
    assert main(["run", str(tmp_path / folder), "--db", str(tmp_path / "db")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "db").exists()


def test_follow_scores_a_growing_file_answers_sql_and_stops_on_sigterm(tmp_path):
    def laterank(*arguments):
        return [sys.executable, "-m", "laterank", *arguments, "--db", str(tmp_path / "db")]

    def ask(sql):
        return subprocess.run(
            laterank("sql", sql, "--format", "TSV"), capture_output=True, text=True
        ).stdout.strip()

    def append(seqs):
        with (tmp_path / "logs/ranks.log").open("a") as file:
            file.writelines(
                record(rank, seq, seq / 4, 60_000 - 50_000 * rank) for seq in seqs for rank in (0, 1)
            )

    (tmp_path / "logs").mkdir()
    with subprocess.Popen(
        laterank("run", str(tmp_path / "logs"), "--follow"), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            append(range(16))
            wait_until(lambda: ask("SELECT sum(ops) FROM rank_windows") == "32", "the first windows")
            append(range(16, 80))
            wait_until(lambda: ask("SELECT sum(ops) FROM rank_windows") == "160", "the last window")
            wait_until(lambda: ask("SELECT host FROM incidents") == "host1", "the incident")
        finally:
            process.send_signal(signal.SIGTERM)
        assert "host1 pid 101 keeps the job waiting" in process.stdout.read()
    assert process.returncode == 0


def test_the_demo_says_that_it_is_simulated_and_finds_its_culprit_every_time(store, db, capsys):
    for job in ("simulated-demo", "simulated-demo-2"):
        assert main(["demo", "--db", db]) == 0
        [(host, pid)] = values(store, f"SELECT host, pid FROM incidents WHERE job = '{job}'")
        first_line = capsys.readouterr().out.splitlines()[0]
        assert "simulated" in first_line
        assert f"{host} pid {pid} slowed" in first_line
    with Hook() as hook:
        assert Service(store, webhook=[hook.url]).step() == []
        assert hook.bodies == []
    assert values(store, "SELECT pages, silenced FROM incidents") == [(True, True)] * 2


@pytest.mark.parametrize(
    ("variable", "flags", "named"),
    [
        ("", [], False),
        ("elsewhere", [], False),
        ("elsewhere", ["--db", "./laterank-data"], True),
    ],
)
def test_the_next_command_finds_the_same_store(tmp_path, monkeypatch, capsys, variable, flags, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATERANK_DB", variable)
    (tmp_path / "rank.log").write_text(record(0, 0, 0, 100))
    assert main(["run", "rank.log", "--job", "j", *flags]) == 0
    db = f"--db {tmp_path / 'laterank-data'} " if named else ""
    assert capsys.readouterr().out.splitlines()[-1] == f"Next: laterank diagnose {db}j"
