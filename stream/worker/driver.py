"""Faust's aiokafka driver, with the consumer settings that Faust does not expose."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, cast

import aiokafka  # type: ignore[import-untyped]
from aiokafka.client import ConnectionGroup  # type: ignore[import-untyped]
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor  # type: ignore[import-untyped]
from faust.transport.drivers import aiokafka as stock
from faust.types import TP, AppT
from mode.threads import WorkerThread
from pydantic import TypeAdapter

from laterank.model.errors import BadInput, Unavailable
from laterank.stream.worker.worker_options import StreamOptions
from laterank.transport.clients import SESSION_TIMEOUT_S
from laterank.transport.kafka import tls_context
from laterank.transport.oauth import bearer_token

log = logging.getLogger(__name__)
# Otherwise our subclasses of Faust's services would log Faust's messages under our name.
FAUST_LOG = logging.getLogger("faust")
REBALANCE_TIMEOUT_S = 10
# aiokafka was seen to wait this long for a frozen broker four times in a row, since it opens one connection
# at a time.
_REQUEST_TIMEOUT_S = 4
# The group's coordinator holds a request to join until the rebalance ends. A worker that gave up on it and
# asked again would count as two members, and the rebalances might never end.
_COORDINATOR_TIMEOUT_S = REBALANCE_TIMEOUT_S + 2


class _Tokens(aiokafka.abc.AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, options: StreamOptions) -> None:
        self.options = options

    async def token(self) -> str:
        try:
            return (await asyncio.to_thread(bearer_token, self.options))[0]
        except Unavailable as error:
            # aiokafka retries only its own errors.
            raise aiokafka.errors.KafkaConnectionError(str(error)) from None


def _operators_settings(options: StreamOptions) -> dict[str, Any]:
    """--consumer-config, with each value converted to the type of its default."""
    parameters = inspect.signature(aiokafka.AIOKafkaConsumer).parameters
    settings = {}
    for key, text in options.consumer_config.items():
        if key not in parameters:
            raise BadInput(f"--consumer-config: aiokafka's consumer has no argument {key!r}.")
        default = parameters[key].default
        kind = type(default) if isinstance(default, int | float) else int if text.isdecimal() else str
        try:
            settings[key] = TypeAdapter(str if key.startswith("client_") else kind).validate_python(text)
        except ValueError:
            raise BadInput(f"--consumer-config: {key} takes a value like {default}.") from None
    return settings


def _consumer_settings(options: StreamOptions) -> dict[str, Any]:
    return {
        "bootstrap_servers": options.kafka.split(","),
        "client_id": "laterank",
        "group_id": f"{options.topic_prefix}.stream",
        # Assigns each topic's partitions in turn, so that every stage spreads over the workers.
        "partition_assignment_strategy": [RoundRobinPartitionAssignor],
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "session_timeout_ms": SESSION_TIMEOUT_S * 1000,
        "heartbeat_interval_ms": 1000,
        "rebalance_timeout_ms": REBALANCE_TIMEOUT_S * 1000,
        "request_timeout_ms": _REQUEST_TIMEOUT_S * 1000,
        # Learn soon that a broker is gone, or it would still be asked.
        "metadata_max_age_ms": 3000,
        "retry_backoff_ms": 200,
        "max_poll_interval_ms": 3_600_000,
        # A partition with a backlog has to wait for each fetch of the idle ones. Faust's 1.5 s would starve
        # it.
        "fetch_max_wait_ms": 100,
        # A fetch costs as much as dozens of messages, so let them gather for that long.
        "fetch_min_bytes": 1 << 20,
        "fetch_max_bytes": 8 << 20,
        "max_partition_fetch_bytes": 2 << 20,
        "security_protocol": options.security_protocol,
        "ssl_context": tls_context(options) if options.uses_tls else None,
        "sasl_mechanism": options.kafka_sasl or "PLAIN",
        "sasl_plain_username": options.kafka_user,
        "sasl_plain_password": options.kafka_password and options.kafka_password.get_secret_value(),
        "sasl_oauth_token_provider": _Tokens(options),
    } | _operators_settings(options)


def _wait_longer_for_the_coordinator(client: aiokafka.AIOKafkaClient) -> None:
    """aiokafka has one timeout for all requests, but a connection of its own for the group's."""
    get_connection = client._get_conn

    async def get_patient_connection(node_id: int, **options: Any) -> Any:
        connection = await get_connection(node_id, **options)
        if connection and options.get("group") == ConnectionGroup.COORDINATION:
            connection._request_timeout = max(connection._request_timeout, _COORDINATOR_TIMEOUT_S)
        return connection

    client._get_conn = get_patient_connection


class _DaemonThread(WorkerThread):
    """Stopping Faust in a rebalance can hang, and its usual thread would then keep the process alive."""

    def start(self) -> None:
        self.daemon = True
        super().start()


class _ConsumerThread(stock.AIOKafkaConsumerThread):
    logger = FAUST_LOG
    Worker = _DaemonThread

    def _create_worker_consumer(self, transport: stock.Transport) -> aiokafka.AIOKafkaConsumer:
        consumer = aiokafka.AIOKafkaConsumer(**cast(Transport, transport).consumer_settings)
        _wait_longer_for_the_coordinator(consumer._client)
        return consumer

    async def getmany(self, active_partitions: set[TP] | None, timeout: float) -> dict[TP, list[Any]]:
        """Gives Faust one message for each partition, whose value is the list of those that were fetched.

        Faust spends as much on passing a message to its agent as a worker does on parsing 200 records.
        """
        fetched = await super().getmany(active_partitions, timeout)
        return {tp: [replace(records[-1], value=records)] for tp, records in fetched.items() if records}

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Turns off a check that would report a hang, because Faust does not see our commits."""


class Consumer(stock.Consumer):
    logger = FAUST_LOG

    def _new_consumer_thread(self) -> stock.AIOKafkaConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    def acknowledge(self, offsets: Mapping[tuple[str, int], int]) -> None:
        """Commits exactly these offsets, from any thread.

        Faust's own acknowledgements would hold every message in memory until the next checkpoint, can commit
        past a message that is held back, and end the worker if a commit fails. Here a failure costs nothing:
        the saved state says where to resume, and the commit only spares reading what it covers.
        """

        async def commit() -> None:
            consumer = self._thread._ensure_consumer()
            owned = {tp: offsets[tp] for tp in consumer.assignment() if offsets.get(tp)}
            try:
                if owned:
                    await asyncio.wait_for(consumer.commit(owned), SESSION_TIMEOUT_S)
            except (aiokafka.errors.KafkaError, TimeoutError) as error:
                log.debug("offsets were not committed: %r", error)

        if offsets and self._thread.thread_loop.is_running():
            wait([asyncio.run_coroutine_threadsafe(commit(), self._thread.thread_loop)], timeout=0.5)


class Transport(stock.Transport):
    Consumer = Consumer

    def __init__(self, app: AppT, options: StreamOptions) -> None:
        super().__init__(app.conf.broker_consumer, app, loop=app.loop)
        self.consumer_settings = _consumer_settings(options)
