"""The private and undocumented members of Faust that the worker relies on. None of this needs a broker."""

import ast
import asyncio
import inspect

import aiokafka
import faust
import pytest
from aiokafka.client import ConnectionGroup
from aiokafka.conn import AIOKafkaConnection
from aiokafka.structs import BrokerMetadata, ConsumerRecord
from faust.exceptions import ConsumerNotStarted
from faust.transport.drivers import aiokafka as stock
from faust.types import TP

from laterank.stream.worker import app as app_module
from laterank.stream.worker import driver
from laterank.stream.worker.worker_options import StreamOptions
from tests.support.task_logs import TOPICS
from tests.support.waiting import free_port

TESTED_HERE = {
    "_client",
    "_create_directories",
    "_create_worker_consumer",
    "_ensure_consumer",
    "_get_conn",
    "_new_consumer_thread",
    "_request_timeout",
    "_thread",
}


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def app(run, tmp_path, monkeypatch):
    async def build():
        built = app_module.build_app(StreamOptions(kafka=f"127.0.0.1:{free_port()}"), TOPICS, None, None)
        assert isinstance(built.consumer, driver.Consumer)
        return built

    monkeypatch.chdir(tmp_path)
    return run(build())


def test_every_private_member_in_use_is_tested_here():
    used = set()
    for module in (app_module, driver):
        tree = ast.parse(inspect.getsource(module))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.ClassDef):
                used.update(each.name for each in node.body if isinstance(each, ast.FunctionDef))
    assert {name for name in used if name.startswith("_") and not name.endswith("__")} == TESTED_HERE


def test_overriding_create_directories_keeps_the_disk_empty(app, run, tmp_path):
    run(app.on_first_start())
    assert list(tmp_path.iterdir()) == []
    faust.App._create_directories(app)
    assert list(tmp_path.iterdir()) != []


def test_the_consumer_keeps_the_result_of_new_consumer_thread_in_thread(app):
    assert type(app.consumer._thread) is driver._ConsumerThread
    assert isinstance(app.consumer._thread.thread_loop, asyncio.AbstractEventLoop)


def test_the_thread_starts_what_create_worker_consumer_gives_and_ensure_consumer_returns_it(
    app, run, monkeypatch
):
    class Unconnected(aiokafka.AIOKafkaConsumer):
        def __init__(self, **settings):
            self._client = aiokafka.AIOKafkaClient()
            self.settings, self.started = settings, False

        async def start(self):
            self.started = True

    monkeypatch.setattr(aiokafka, "AIOKafkaConsumer", Unconnected)
    thread = app.consumer._thread
    with pytest.raises(ConsumerNotStarted):
        thread._ensure_consumer()
    run(thread.on_start())
    consumer = thread._ensure_consumer()
    assert consumer.started
    assert consumer.settings == app.transport.consumer_settings


def test_only_the_groups_coordinator_is_waited_for_as_long_as_a_rebalance_takes(app, run, monkeypatch):
    async def connect(_self):
        return None

    async def timeouts_s():
        consumer = app.consumer._thread._create_worker_consumer(app.transport)
        client = consumer._client
        client.cluster.broker_metadata = lambda node: BrokerMetadata(node, "127.0.0.1", 1, None)
        for group in ConnectionGroup:
            assert await client.ready(1, group=group)
        found = {group: connection._request_timeout for (_, group), connection in client._conns.items()}
        client._conns.clear()
        await consumer.stop()
        return found

    monkeypatch.setattr(AIOKafkaConnection, "connect", connect)
    found = run(timeouts_s())
    assert (
        found[ConnectionGroup.DEFAULT] < 5 < driver.REBALANCE_TIMEOUT_S < found[ConnectionGroup.COORDINATION]
    )


def test_fausts_check_for_hangs_goes_through_verify_event_path(app, monkeypatch):
    assert "verify_event_path" in vars(stock.AIOKafkaConsumerThread)
    checked = []
    monkeypatch.setattr(driver._ConsumerThread, "verify_event_path", lambda *given: checked.append(given[1:]))
    app.consumer.verify_event_path(1.0, TP("raw", 0))
    assert checked == [(1.0, TP("raw", 0))]


def test_what_was_fetched_of_a_partition_reaches_its_agent_as_one_message(app, run, monkeypatch):
    records = [ConsumerRecord("raw", 0, offset, 5, 1, None, b"F", None, 0, 1, []) for offset in (7, 8)]

    async def fetch(*_):
        return {TP("raw", 0): records, TP("raw", 1): []}

    monkeypatch.setattr(stock.AIOKafkaConsumerThread, "getmany", fetch)
    ((partition, (message,)),) = run(app.consumer._thread.getmany(None, 1)).items()
    # Faust drops a message whose offset is before that of the last one.
    assert (partition, message.offset) == (TP("raw", 0), 8)
    assert app.serializers.loads_value(None, message.value) == records


def test_the_monitor_keeps_each_partitions_end_offset(app):
    app.monitor.track_tp_end_offset(TP("raw", 0), 7)
    assert app.monitor.tp_end_offsets == {TP("raw", 0): 7}
