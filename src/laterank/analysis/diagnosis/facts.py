"""Reads the facts about one attempt from the window views.

Every query covers a few minutes, so a diagnosis takes as long for a job of a month as for one of an hour.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from laterank.analysis.diagnosis.stored_attempts import ALWAYS, Attempt, Span
from laterank.analysis.stored_rows import EPOCH, OF_ATTEMPT, in_span
from laterank.store.client import Store
from laterank.store.rolled_tables import BUCKET_S

LONGEST_SPAN = timedelta(minutes=10)
_OF_JOB, _IN_TIME = "job = {job:String}", in_span("window_start")
_IN_SPAN = f"{OF_ATTEMPT} AND {_IN_TIME}"
_ATTEMPTS_IN_QUERY = 50
# No window of an attempt lies further than this outside the times in its row of `jobs`.
_WINDOWS_MARGIN = timedelta(minutes=10)
Scope = tuple[Attempt, Span | None]

_RECORDED = """
SELECT job, attempt, min(window_start) AS since, max(window_end) AS until,
    max(watched_s) > min(watched_s) OR max(watched_s) >= 60 AS is_rolled
FROM job_windows WHERE {where} AND records > 0 GROUP BY job, attempt
"""
_MEMBERS = """
SELECT job, attempt, host, pid, slot, coalesce(any(node), host) AS node, coalesce(any(gpu), '') AS bus_id,
    groupUniqArray(comm) AS comms
FROM members WHERE {where} GROUP BY job, attempt, host, pid, slot
"""
# In other ops a rank can finish alone or wait for its partner, so durations do not measure the transfer.
_TRANSFERS = """
SELECT job, attempt, comm, op, size_class, any(t.nranks) AS nranks, any(t.nnodes) AS nnodes,
    quantileExactLow(t.bytes) AS bytes, sum(t.ops) AS ops, sum(t.total_bytes) AS total_bytes,
    quantileExactLow(0.9)(t.busbw_gbs) AS busbw_gbs, quantileExactLow(t.exec_us) AS exec_us
FROM transfers AS t
WHERE {where} AND op IN ('AllReduce', 'AllGather', 'ReduceScatter') AND t.busbw_gbs > 0
GROUP BY job, attempt, comm, op, size_class ORDER BY comm, op, size_class
"""


@dataclass(frozen=True, order=True)
class Gpu:
    host: str
    pid: int
    slot: int
    node: str
    bus_id: str


@dataclass(frozen=True)
class Transfer:
    """One op and size class in one communicator."""

    comm: str
    op: str
    size_class: int
    nranks: int
    nnodes: int
    bytes: int
    ops: int
    total_bytes: int
    # The 90th percentile over its windows. If even that is slow, it was slow throughout.
    busbw_gbs: float
    exec_us: float


@dataclass(frozen=True)
class TimeShares:
    """Shares of wall time, as means over the GPUs."""

    wall_s: float
    window_s: float
    step_us: float | None
    own_share: float
    transfer_share: float
    wait_share: float


@dataclass(frozen=True)
class Event:
    """All the events of one kind from one host. The message is that of the first."""

    kind: str
    host: str | None
    node: str | None
    count: int
    message: str
    detail: dict[str, Any]


def _read_each(store: Store, sql: str, scopes: Sequence[Scope]) -> list[list[dict[str, Any]]]:
    """Reads each attempt's rows in its own span, in few queries: planning one costs more than running it."""
    keys = [(attempt.job, attempt.attempt, span) for attempt, span in scopes]
    rows: dict[tuple[str, str, Span | None], list[dict[str, Any]]] = defaultdict(list)
    if whole_jobs := sorted({job for job, _, span in keys if span == ALWAYS}):
        for row in store.rows(sql.format(where="job IN {jobs:Array(String)}"), {"jobs": whole_jobs}):
            rows[row.pop("job"), row.pop("attempt"), ALWAYS].append(row)
    # A query can answer for only one span of each attempt.
    batches: list[dict[tuple[str, str], Span]] = []
    for job, attempt, span in dict.fromkeys(keys):
        if span and span != ALWAYS:
            with_room = (each for each in batches if len(each) < _ATTEMPTS_IN_QUERY)
            batch = next((each for each in with_room if (job, attempt) not in each), None)
            if batch is None:
                batches.append(batch := {})
            batch[job, attempt] = span
    for batch in batches:
        where, parameters = _in_spans(batch)
        for row in store.rows(sql.format(where=where), parameters):
            key = row.pop("job"), row.pop("attempt")
            rows[*key, batch[key]].append(row)
    return [rows[key] for key in keys]


def _in_spans(spans: Mapping[tuple[str, str], Span]) -> tuple[str, dict[str, Any]]:
    conditions = []
    parameters: dict[str, Any] = {}
    for index, ((job, attempt), span) in enumerate(spans.items()):
        conditions.append(f"{_OF_JOB} AND {_IN_TIME}".replace(":", f"{index}:"))
        own = {"job": job, "attempt": attempt} | span.parameters
        parameters |= {f"{name}{index}": value for name, value in own.items()}
    # `attempt` comes out of a join, so the condition is repeated without it for the index to use.
    exact = " OR ".join(f"({text} AND attempt = {{attempt{n}:String}})" for n, text in enumerate(conditions))
    return f"({' OR '.join(f'({text})' for text in conditions)}) AND ({exact})", parameters


def recorded_spans(store: Store, attempts: Sequence[Attempt], within: Span) -> list[Span | None]:
    return recorded_in(store, [(attempt, within) for attempt in attempts])


def recorded_in(store: Store, scopes: Sequence[tuple[Attempt, Span]]) -> list[Span | None]:
    """From the first to the last window with records, within each span."""
    widened = [(attempt, ALWAYS if _lies_within(attempt, span) else span) for attempt, span in scopes]
    return [Span(**rows[0]) if rows else None for rows in _read_each(store, _RECORDED, widened)]


def _lies_within(attempt: Attempt, span: Span) -> bool:
    began = attempt.started_at or ALWAYS.since
    return span.since + _WINDOWS_MARGIN <= began and attempt.latest <= span.until - _WINDOWS_MARGIN


def read_members(store: Store, attempts: Sequence[Attempt]) -> list[dict[str, set[Gpu]]]:
    """The GPUs of each communicator."""
    found = []
    for rows in _read_each(store, _MEMBERS, [(attempt, ALWAYS) for attempt in attempts]):
        members = defaultdict(set)
        for row in rows:
            gpu = Gpu(row["host"], row["pid"], row["slot"], row["node"], row["bus_id"])
            for comm in row["comms"]:
                members[comm].add(gpu)
        found.append(dict(members))
    return found


def read_transfers(store: Store, scopes: Sequence[Scope]) -> list[list[Transfer]]:
    return [[Transfer(**row) for row in rows] for rows in _read_each(store, _TRANSFERS, scopes)]


def last_minutes(span: Span) -> Span:
    since = span.until - LONGEST_SPAN
    # A rolled-up row counts only if the span holds its start.
    since -= (since - EPOCH) % timedelta(seconds=BUCKET_S) if span.is_rolled else timedelta()
    return Span(max(span.since, since), span.until)


class Facts:
    """Each fact is read when it is first needed."""

    def __init__(self, store: Store, attempt: Attempt, find_span: Callable[[], Span | None]) -> None:
        self.store, self.attempt, self._find_span = store, attempt, find_span

    @cached_property
    def span(self) -> Span | None:
        found = self._find_span()
        return found and last_minutes(found)

    def _in_span(self, sql: str) -> list[dict[str, Any]]:
        return self.store.rows(sql, self.attempt.key | self.span.parameters) if self.span else []

    @cached_property
    def members(self) -> dict[str, set[Gpu]]:
        return read_members(self.store, [self.attempt])[0]

    @cached_property
    def gpus(self) -> list[Gpu]:
        return sorted(set().union(*self.members.values()))

    @cached_property
    def node_of(self) -> dict[str, str]:
        """Each host's node. For a job without Inspector records, the hosts come from its debug logs."""
        logged = {} if self.gpus else {e.host: e.node or e.host for e in self.events if e.host}
        return logged | {gpu.host: gpu.node for gpu in self.gpus}

    @property
    def nodes(self) -> list[str]:
        return sorted(set(self.node_of.values()))

    def node(self, host: str) -> str:
        return self.node_of.get(host, host)

    @cached_property
    def transfers(self) -> list[Transfer]:
        return read_transfers(self.store, [(self.attempt, self.span)])[0]

    @cached_property
    def shares(self) -> TimeShares | None:
        means = ", ".join(
            f"sum(w.{share} * weight) / sumIf(weight, w.{share} IS NOT NULL) AS {share}"
            for share in ("own_share", "transfer_share", "wait_share")
        )
        rows = self._in_span(
            f"""
            SELECT (max(toUnixTimestamp64Micro(window_end)) - min(toUnixTimestamp64Micro(window_start))) / 1e6
                    AS wall_s,
                max(dateDiff('microsecond', window_start, window_end)) / 1e6 AS window_s,
                avgWeighted(w.step_us, watched_s) AS step_us, {means}
            -- With this weight, a share times the mean step is the mean time even if the step time changed.
            FROM (SELECT *, ifNull(step_us, 1) * watched_s AS weight FROM job_windows
                WHERE {_IN_SPAN}) AS w
            HAVING own_share + transfer_share + wait_share > 0
            """
        )
        return TimeShares(**rows[0]) if rows else None

    @cached_property
    def quickest_own_share(self) -> float | None:
        """The own time that nine GPUs in ten exceed. It rises only when all of them slow down."""
        rows = self._in_span(
            f"""
            SELECT quantileExactLow(0.1)(share) AS share FROM (
                SELECT sum(own_us) / 1e6 / sum(watched_s) AS share
                FROM scores WHERE {_IN_SPAN} AND own_us IS NOT NULL GROUP BY host, pid, slot
            ) HAVING count() > 0
            """
        )
        return rows[0]["share"] if rows else None

    @cached_property
    def events(self) -> list[Event]:
        # Events carry no attempt. One belongs here unless its process is a member of another.
        rows = self.store.rows(
            f"""
            SELECT kind, host, any(e.node) AS node, count() AS count,
                argMin(e.message, (e.read_at, e.offset)) AS message,
                argMin(e.detail, (e.read_at, e.offset)) AS detail
            FROM events AS e
            WHERE job = {{job:String}} AND (
                e.host IS NULL OR e.pid IS NULL
                OR (e.host, e.pid) IN (SELECT host, pid FROM members WHERE {OF_ATTEMPT})
                OR (e.host, e.pid) NOT IN (SELECT host, pid FROM members WHERE job = {{job:String}}))
            GROUP BY kind, host, multiIf(
                kind = 'warning', JSONExtractString(e.detail, 'gravity'),
                kind = 'exit', JSONExtractString(e.detail, 'cause') || JSONExtractString(e.detail, 'reason'),
                kind IN ('timeout', 'dropped', 'watchdog', 'error', 'dump'), '', e.detail)
            ORDER BY kind, count DESC, host
            """,
            self.attempt.key,
        )
        return [Event(**row | {"detail": json.loads(row["detail"] or "{}")}) for row in rows]

    def logged(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    @property
    def unbelieved(self) -> list[Event]:
        """Where the records that were not believed are many enough to be the reason why ranks are missing."""
        is_many = 2 * self.attempt.late_records * max(self.attempt.gpus, 1) >= self.attempt.records
        events = self.logged("implausible") if is_many else []
        return [event for event in events if event.detail["cause"] != "clock"]

    @property
    def on_sockets(self) -> list[Event]:
        """NCCL also picks sockets on a lone host, where nothing crosses the network."""
        crosses = len(self.node_of) > 1 or any(transfer.nnodes > 1 for transfer in self.transfers)
        kinds = ("link", "network") if crosses else ("link",)
        return [event for event in self.logged("socket_fallback") if event.detail.get("evidence") in kinds]

    @property
    def without_gpudirect(self) -> list[Event]:
        # NCCL also reports it disabled for pairs of GPU and NIC that it then does not use.
        return [event for event in self.logged("gdr_off") if event.detail.get("evidence") != "disabled"]

    @property
    def versions(self) -> list[str]:
        """PyTorch's errors quote the version without the build, as 2.21.5 for 2.21.5+cuda12.4."""
        found = {str(e.detail["version"]) for e in self.logged("version") if "version" in e.detail}
        return sorted(found - {each.partition(mark)[0] for each in found for mark in "+-" if mark in each})
