"""The Faust app: an agent for each stage, which feeds that stage's tasks in the runner."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import faust
import faust.app
from aiokafka.errors import KafkaError  # type: ignore[import-untyped]
from aiokafka.structs import ConsumerRecord  # type: ignore[import-untyped]
from faust.types import TP

from laterank.model.errors import BadInput
from laterank.runtime.service import Monitor, retrying
from laterank.stream.worker.driver import FAUST_LOG, REBALANCE_TIMEOUT_S, Consumer, Transport
from laterank.stream.worker.runner import Runner
from laterank.stream.worker.tasks import input_topics
from laterank.stream.worker.worker_options import StreamOptions
from laterank.transport.clients import SESSION_TIMEOUT_S
from laterank.transport.kafka import unreachable
from laterank.transport.record import Record
from laterank.transport.topics import Topics, ensure_topics, watch_replicas

_LOG_APPEND_TIME = 1
# Less than the group's rebalance timeout. If saving takes longer, the next owner replays a little more.
_HANDOVER_TIMEOUT_S = REBALANCE_TIMEOUT_S - 3
_LEAVE_TIMEOUT_S = 2.0


class _App(faust.App):
    logger = FAUST_LOG

    class BootStrategy(faust.app.BootStrategy):
        # Outputs leave through the runner's producer, which is idempotent and ordered; Faust's is neither.
        enable_kafka_producer = False
        # Faust's web server would listen on every interface.
        enable_web = False
        enable_sensors = False

    def _create_directories(self) -> None:
        """A worker keeps nothing on its disk."""


def _record(message: ConsumerRecord) -> Record:
    if message.timestamp_type != _LOG_APPEND_TIME:
        raise BadInput(
            f"the topic {message.topic} keeps its producers' timestamps, so one wrong clock "
            "could close every window. Create it with message.timestamp.type=LogAppendTime."
        )
    return Record(message.topic, message.partition, message.offset, message.timestamp, message.value or b"")


def _agent(app: _App, runner: Runner, fail: Callable[[BaseException], None]) -> Any:
    async def feed(stream: faust.Stream[list[ConsumerRecord]]) -> None:
        try:
            async for messages in stream.noack():
                for record in map(_record, messages):
                    partition = TP(record.topic, record.partition)
                    while not runner.offer(record, app.monitor.tp_end_offsets.get(partition) or 0):
                        await asyncio.sleep(0.02)
        except Exception as error:  # Faust would restart the agent and carry on without the message.
            fail(error)

    return feed


def build_app(
    options: StreamOptions, topics: Topics, runner: Runner, fail: Callable[[BaseException], None]
) -> faust.App:
    app = _App(
        f"{options.topic_prefix}.stream",
        broker=[f"kafka://{address}" for address in options.kafka.split(",")],
        broker_session_timeout=SESSION_TIMEOUT_S,
        key_serializer="raw",
        value_serializer="raw",
        # Faust counts messages, not bytes, and one holds up to 2 MB that were fetched together.
        stream_buffer_maxsize=8,
        # Otherwise a rebalance and SIGTERM would wait for acknowledgements that never come.
        stream_wait_empty=False,
        stream_recovery_delay=0,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
        loop=asyncio.get_running_loop(),
    )
    app.transport = Transport(app, options)
    for stage, topic in input_topics(topics).items():
        app.agent(app.topic(topic, acks=False), name=stage)(_agent(app, runner, fail))

    async def revoked(_app: faust.App, /, *_: Any, **__: Any) -> None:
        await asyncio.wait([asyncio.wrap_future(runner.revoke())], timeout=_HANDOVER_TIMEOUT_S)
        # A commit sent now would wait behind the request to join, and be refused as stale. aiokafka then
        # joins as a new member, and the old one's timeout starts the next rebalance.
        runner.acknowledge = lambda offsets: None

    async def assigned(_app: faust.App, /, *_: Any, **__: Any) -> None:
        partitions = app.consumer.assignment()
        assert isinstance(app.consumer, Consumer)
        runner.acknowledge = app.consumer.acknowledge
        runner.assign({(tp.topic, tp.partition) for tp in partitions}, app.consumer_generation_id)

    app.on_partitions_revoked.connect(revoked)
    app.on_partitions_assigned.connect(assigned)
    return app


async def _consume(options: StreamOptions, topics: Topics, runner: Runner, finished: Future[None]) -> None:
    """Returns when the runner has finished. Raises Unavailable if Faust gives up on Kafka."""
    failures: list[BaseException] = []
    app = build_app(options, topics, runner, failures.append)
    starting = asyncio.ensure_future(app.start())
    try:
        while not finished.done():
            await asyncio.sleep(0.1)
            failure = next(iter(failures), app.crash_reason or (starting.done() and starting.exception()))
            if isinstance(failure, KafkaError | OSError | asyncio.CancelledError):
                raise unreachable(options, str(failure) or type(failure).__name__)
            if failure:
                raise failure
    finally:
        starting.cancel()
        # Leaving the group hands the partitions over at once. If Kafka is down, do not wait for it.
        await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_LEAVE_TIMEOUT_S)


def run_worker(options: StreamOptions, monitor: Monitor, stop: threading.Event) -> None:
    if options.log_level != "debug":
        # They log every failed connection with a traceback. We log an outage once instead.
        for library in ("aiokafka", "faust", "mode", "asyncio"):
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    topics = retrying(lambda: ensure_topics(options), stop, monitor)
    if topics is None:
        return
    threading.Thread(target=watch_replicas, args=(options, stop), name="replicas", daemon=True).start()
    runner = Runner(options, topics, monitor, stop)
    finished: Future[None] = Future()
    finished.add_done_callback(lambda _: stop.set())

    def run_stages() -> None:
        try:
            runner.run()
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(error)

    threading.Thread(target=run_stages, name="stages", daemon=True).start()
    # Not asyncio.run, which at the end would wait for Faust's tasks however long they hang.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        retrying(lambda: loop.run_until_complete(_consume(options, topics, runner, finished)), stop, monitor)
    finally:
        stop.set()
        finished.result()
