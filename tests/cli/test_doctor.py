"""`laterank env` and `laterank doctor`."""

import os
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from laterank.cli.doctor_checks import check_settings
from laterank.cli.main import main
from laterank.store.client import open_store
from laterank.store.store_options import StoreOptions
from tests.support import formats
from tests.support.store import put
from tests.support.tailing import START_US, call, calls, record, records


@pytest.fixture(autouse=True)
def plain_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("NCCL_", "SLURM_"))]:
        monkeypatch.delenv(name)


def doctor(capsys, *arguments):
    code = main(["doctor", *map(str, arguments)])
    return code, " ".join(capsys.readouterr().out.split())


def test_the_printed_settings_make_the_folder_and_satisfy_the_doctor(tmp_path, capsys):
    folder = tmp_path / "it's $(100%) odd"
    assert main(["env", "--dir", str(folder), "--calls"]) == 0
    script = capsys.readouterr().out + "env -0"
    output = subprocess.check_output(
        ["sh", "-c", script], env=os.environ | {"SLURM_JOB_ID": "4711"}, text=True
    )
    environ = dict(entry.split("=", 1) for entry in output.split("\0") if entry)
    assert environ["NCCL_INSPECTOR_DUMP_DIR"] == f"{folder}/nccl-inspector-4711"
    assert environ["NCCL_DEBUG_FILE"].endswith("(100%%) odd/nccl-inspector-4711/debug-%h-%p.log")
    assert "COLL" in environ["NCCL_DEBUG_SUBSYS"]
    assert [finding.level for finding in check_settings(environ)] == ["ok"]


def test_the_kubernetes_form_is_yaml_of_strings(capsys):
    assert main(["env", "--dir", "/logs", "--job", "llama", "--format", "kubernetes", "--no-debug-log"]) == 0
    settings = {entry["name"]: entry["value"] for entry in yaml.safe_load(capsys.readouterr().out)["env"]}
    assert (settings["NCCL_INSPECTOR_ENABLE"], settings["NCCL_INSPECTOR_DUMP_DIR"]) == (
        "1",
        "/logs/nccl-inspector-llama",
    )
    assert "NCCL_DEBUG" not in settings


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        ({"NCCL_INSPECTOR_ENABLE": "1"}, "MICROSECONDS must be above 0"),
        ({"NCCL_INSPECTOR_DUMP_DIR": "/nowhere"}, "does not exist"),
        ({"NCCL_DEBUG_FILE": "nccl.log"}, "%h and %p"),
        ({"NCCL_DEBUG_SUBSYS": "COLL"}, "leaves out INIT"),
        ({"NCCL_DEBUG_SUBSYS": "^INIT"}, "leaves out INIT"),
        ({"NCCL_INSPECTOR_ENABLE": "1"}, "Set NCCL_INSPECTOR_REQUIRE_KERNEL_TIMING=0"),
        ({"NCCL_INSPECTOR_ENABLE": "1"}, "Set NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES=0"),
        ({"NCCL_INSPECTOR_ENABLE_P2P": "0"}, "No Send or Recv"),
    ],
)
def test_a_wrong_setting_is_named(environ, cause):
    assert any(cause in finding.text for finding in check_settings(environ))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("train.log", b"loss 0.2\n", "No NCCL data"),
        ("gpu-a01-pid1.log", b"", "Inspector's file is empty"),
        ("nccl_inspector_metrics_GPU-1.prom", b"nccl_bus_bandwidth_gbs 1\n", "PROM_DUMP"),
        ("debug.log", calls(3), "no durations"),
        ("debug.log", calls(3), "NCCL_DEBUG_SUBSYS=INIT,COLL"),
        ("a.log", record(0) + record(9), "20% of each rank's collectives"),
        ("a.log", record(0, ts_us=2 * START_US), "in the future"),
    ],
    ids=range(7),
)
def test_empty_or_thin_data_is_explained(tmp_path, capsys, name, data, cause):
    (tmp_path / name).write_bytes(data)
    code, text = doctor(capsys, tmp_path)
    assert code == 1
    assert cause in text


def test_it_says_what_the_records_cannot_show(data, capsys):
    old, graphs = (
        doctor(capsys, data / name)[1] for name in ("inspector/two-ranks", "hard-jobs/cuda-graphs")
    )
    assert ("no Send or Recv" in old, "CUDA graphs" in old) == (True, False)
    assert ("no Send or Recv" in graphs, "CUDA graphs" in graphs) == (False, True)


def test_the_plugins_own_failure_and_a_stored_blind_spot_are_reported(tmp_path, capsys):
    (tmp_path / "debug.log").write_text(
        "gpu-a01:7:7 [0] NCCL INFO NCCL Inspector: failed to generate a dump dir; "
        "not starting internal dump thread.\n"
    )
    db = str(tmp_path / "db")
    assert main(["run", str(tmp_path / "debug.log"), "--db", db]) == 0
    assert "could not write to its dump folder" in capsys.readouterr().out
    with open_store(StoreOptions(db=db)) as store:
        put(store, "jobs", {"job": "llama", "updated_at": datetime.now(UTC), "blind_spots": ["send_recv"]})
    _, text = doctor(capsys, tmp_path / "debug.log", "--db", db)
    assert "could not write to its dump folder" in text
    assert "llama" in text.partition(": Its Send and Recv seem not to be recorded")[0][-10:]


def test_a_rank_that_wrote_no_records_is_pointed_out(tmp_path, capsys):
    (tmp_path / "a.log").write_bytes(records(3, pid=1))
    (tmp_path / "debug.log").write_bytes(call(1, pid=1) + call(1, pid=2))
    _, text = doctor(capsys, tmp_path)
    assert "Only 1 of the 2 ranks" in text
    assert "came from pid 2." in text


def test_good_real_files_have_no_fault(data, capsys):
    code, text = doctor(capsys, data / "inspector" / "two-ranks")
    assert code == 0
    assert "896 Inspector records and 577 logged calls in 3 files" in text


def test_kafka_without_topics_and_a_missing_store_are_faults(kafka, topic_prefix, capsys):
    code, text = doctor(capsys, "--kafka", kafka, "--topic-prefix", topic_prefix, "--db", "nowhere")
    assert code == 1
    assert f"There is no topic {topic_prefix}.raw" in text
    assert "no store at nowhere" in text


def test_a_silent_agent_in_the_store_is_a_fault(tmp_path, capsys):
    import pyarrow as pa

    from laterank.model.tables import SCHEMAS

    row = {"agent": "a", "node": "gpu-a01", "version": "1", "lag_s": 0.0, "state": "running", "files": 1}
    row |= {"unreadable_files": 2, "lost_bytes": 0, "last_seen": START_US, "updated_at": START_US}
    with open_store(StoreOptions(db=str(tmp_path / "db")), create=True) as store:
        store.insert("agents", pa.Table.from_pylist([row], SCHEMAS["agents"]))
    code, text = doctor(capsys, "--db", tmp_path / "db")
    assert code == 1
    assert "Nothing has been stored from the agent on gpu-a01" in text
    assert "cannot read 2 files" in text


def test_calls_without_init_lines_are_found_for_each_process(tmp_path, capsys):
    bound = formats.init() + formats.call() + formats.call(pid=8, end=" task 0 globalrank 1")
    (tmp_path / "debug.log").write_bytes(bound)
    assert "cannot be tied" not in doctor(capsys, tmp_path)[1]
    end = formats.info("comm 0x5500 rank 0 nranks 4 cudaDev 0 busId 26000 - Destroy COMPLETE", pid=9)
    (tmp_path / "debug.log").write_bytes(bound + formats.call(pid=9) * 3 + end)
    assert "3 calls of pid 9 cannot be tied to a rank" in doctor(capsys, tmp_path)[1]


def test_agents_that_finished_were_replaced_or_are_long_gone_are_no_fault(tmp_path, capsys):
    def agent(name, node, state, age_h, unreadable_files=2):
        seen = datetime.now(UTC) - timedelta(hours=age_h)
        row = {"agent": name, "node": node, "state": state, "unreadable_files": unreadable_files}
        return row | {"last_seen": seen, "updated_at": seen}

    with open_store(StoreOptions(db=str(tmp_path / "db")), create=True) as store:
        put(store, "jobs", *({"job": "j", "attempt": attempt} for attempt in "123"))
        put(
            store,
            "agents",
            agent("run", "laptop", "finished", 1),
            agent("replaced", "n1", "silent", 2),
            agent("current", "n1", "running", 0, unreadable_files=0),
            agent("retired", "n2", "silent", 25),
        )
    code, text = doctor(capsys, "--db", tmp_path / "db")
    assert "It holds 1 job, and knows 1 agent." in text
    assert "note No agent has reported from n2 for over a day." in text
    assert code == 0


def test_a_refused_password_is_told_before_a_broker_that_is_down(monkeypatch, capsys):
    from confluent_kafka import KafkaError, KafkaException, admin

    class Refused:
        def __init__(self, config):
            self.complain = config["error_cb"]

        def list_topics(self, timeout):
            raise KafkaException(KafkaError(KafkaError._TRANSPORT, "Failed to get metadata"))

        def poll(self, timeout):
            self.complain(KafkaError(KafkaError._TRANSPORT, "Connection refused"))
            self.complain(KafkaError(KafkaError._AUTHENTICATION, "SASL authentication error"))
            self.complain(KafkaError(KafkaError._TRANSPORT, "Connection refused"))
            self.complain(KafkaError(KafkaError._ALL_BROKERS_DOWN, "2/2 brokers are down"))

    monkeypatch.setattr(admin, "AdminClient", Refused)
    code, text = doctor(capsys, "--kafka", "127.0.0.1:1")
    assert code == 1
    assert "SASL authentication error. Check --kafka-sasl" in text


@pytest.mark.parametrize(("untimed", "code"), [(1, 0), (10, 1)])
def test_many_records_without_a_duration_are_a_fault(tmp_path, capsys, untimed, code):
    text = re.sub(rb'(_exec_time_us":)\d+', rb"\g<1>0", records(20), count=untimed)
    (tmp_path / "gpu-a01-pid7001.log").write_bytes(text)
    found, said = doctor(capsys, tmp_path)
    assert (found, "50% of the records have a duration of 0" in said) == (code, bool(code))
