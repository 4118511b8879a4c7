"""`laterank sink` on a real Kafka, fed rows directly."""

import random

import pyarrow as pa
from confluent_kafka import TopicPartition

from laterank.sinks.write_schedule import WriteSchedule
from laterank.transport.worker_messages import Stamp, encode_rows, split_payload
from tests.support.clickhouse import Front
from tests.support.fleet import select
from tests.support.kafka import read_topic
from tests.support.store import table_of
from tests.support.waiting import free_port


def payload(offset, size_bytes=1):
    text = random.Random(offset).randbytes(size_bytes).hex()
    rows = {"rejects": table_of("rejects", {"offset": offset, "text": text})}
    return split_payload(Stamp("decode", 0, offset), encode_rows(rows))


def stored(fleet):
    return [row["offset"] for row in select(fleet.db, "SELECT offset FROM rejects ORDER BY offset")]


def committed(fleet):
    return fleet.committed("sink", fleet.topics.results)[0]


def test_raw_rows_wait_for_company_and_incidents_do_not():
    def next_write(rows, written_s=90):
        schedule = WriteSchedule()
        schedule.wrote(written_s, everything=True)
        schedule.add(rows, 100)
        return schedule.next_s, schedule.is_all_due(schedule.next_s)

    assert (
        next_write({"incidents": None}) == next_write({"jobs": pa.table({"ended_at": [1]})}) == (100.05, True)
    )
    assert next_write({"scores": None}) == next_write({"jobs": pa.table({"job": ["a"]})}) == (100.1, False)
    assert next_write({"scores": None}, written_s=99.5) == (101.5, False)
    assert next_write({"collectives": None}) == (102, True)


def test_raw_rows_that_keep_coming_are_written_every_eight_seconds():
    schedule, writes = WriteSchedule(), []
    for now_s in range(20):
        if now_s >= schedule.next_s:
            schedule.wrote(now_s, everything=(everything := schedule.is_all_due(now_s)))
            writes += [now_s] * everything
        schedule.add({"collectives": None, "scores": None}, now_s)
    assert writes == [8, 16]


def test_nothing_is_committed_while_the_store_is_full_and_all_arrives_afterwards(fleet, tmp_path):
    with Front(tmp_path / "server") as server:
        fleet.db = f"{server.url}/laterank"
        sink = fleet.sink().wait_ready()
        server.fault("full")
        fleet.produce(fleet.topics.results, 0, payload(1))
        sink.wait_for(lambda: sink.metric("laterank_errors_total") >= 3, "three attempts")
        fleet.produce(fleet.topics.results, 0, payload(2))
        assert sink.get("/readyz")[0] == 503 and sink.metric("laterank_lag_seconds") > 0
        assert sink.log.count("WARNING") == 1
        assert sink.terminate() == 0
        assert committed(fleet) == 0
        server.fault(None)
        sink.start()
        sink.wait_for(lambda: committed(fleet) == 2, "the commit")
        assert stored(fleet) == [1, 2]


def test_a_kill_between_the_fragments_of_a_large_row_loses_nothing(fleet):
    results, large = fleet.topics.results, payload(2, size_bytes=2_000_000)
    fleet.produce(results, 0, [*payload(1), large[0]])
    sink = fleet.sink()
    sink.wait_for(lambda: committed(fleet), "the first commit")
    sink.kill()
    assert committed(fleet) == 1
    fleet.produce(results, 0, large[1:])
    sink.start()
    sink.wait_for(lambda: committed(fleet) == 1 + len(large), "the second commit")
    assert stored(fleet) == [1, 2]


def test_bad_rows_become_dead_letters_and_a_newer_format_stops_the_sink(fleet, kafka):
    wrong = [{"nowhere": pa.table({"a": [1]})}, {"scores": pa.table({"job": ["lacks the rest"]})}]
    bad = [b"poison", *(split_payload(Stamp("judge", 0, 5), encode_rows(rows))[0] for rows in wrong)]
    fleet.produce(fleet.topics.results, 0, [*bad, *payload(1), b"P\x00lr\x04", *payload(2)])
    sink = fleet.sink()
    assert sink.process.wait(90) == 1
    assert "offset 4 of" in sink.log and "newer release" in sink.log and "Traceback" not in sink.log
    assert (stored(fleet), committed(fleet)) == ([1], 4)
    assert [letter.value() for letter in read_topic(kafka, fleet.topics.dead)] == bad


def test_results_that_retention_has_eaten_are_said_loudly(fleet):
    fleet.produce(fleet.topics.results, 0, [*payload(1), *payload(2)])
    (deletion,) = fleet.admin.delete_records([TopicPartition(fleet.topics.results, 0, 1)]).values()
    deletion.result()
    sink = fleet.sink()
    sink.wait_for(lambda: committed(fleet) == 2, "the commit")
    assert "DATA LOST: Kafka deleted 1 unread" in sink.log and stored(fleet) == [2]


def test_an_unreachable_store_is_said_once_and_the_sink_keeps_trying(fleet):
    fleet.db = f"http://127.0.0.1:{free_port()}/laterank"
    sink = fleet.sink()
    sink.wait_for(lambda: sink.metric("laterank_errors_total") >= 3, "three attempts")
    assert sink.terminate() == 0
    (line,) = sink.log.splitlines()
    assert "cannot reach the store" in line and "--db" in line
