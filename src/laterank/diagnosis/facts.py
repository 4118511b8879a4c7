"""Reads what the window views say of one attempt.

Every query covers a few minutes, so a diagnosis takes as long for a job of a month as for one of an hour.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from laterank.diagnosis.attempts import SINCE, UNTIL, Attempt, Span
from laterank.sinks.store import Store

LONGEST_SPAN = timedelta(minutes=10)
_OF_ATTEMPT = "job = {job:String} AND attempt = {attempt:String}"
_IN_SPAN = f"{_OF_ATTEMPT} AND window_start >= {SINCE} AND window_start < {UNTIL}"


@dataclass(frozen=True, order=True)
class Gpu:
    host: str
    pid: int
    slot: int
    node: str
    bus_id: str


@dataclass(frozen=True)
class Transfer:
    """One op and class of size in one communicator."""

    comm: str
    op: str
    size_class: int
    nranks: int
    nnodes: int
    bytes: int
    ops: int
    total_bytes: int
    # What its better windows reached. If even that is slow, it was slow throughout.
    busbw_gbs: float
    exec_us: float


@dataclass(frozen=True)
class Pace:
    """Shares of wall time, as means over the GPUs."""

    wall_s: float
    step_us: float | None
    own_share: float
    transfer_share: float
    wait_share: float


@dataclass(frozen=True)
class Event:
    """All that one host logged of one kind, by its first line."""

    kind: str
    host: str | None
    node: str | None
    count: int
    message: str
    detail: dict[str, Any]


def recorded_span(store: Store, attempt: Attempt, within: Span) -> Span | None:
    """From the first to the last window with records."""
    rows = store.rows(
        f"SELECT min(window_start) AS since, max(window_end) AS until FROM job_windows "
        f"WHERE {_IN_SPAN} AND records > 0 HAVING count() > 0",
        attempt.key | within.parameters,
    )
    return Span(**rows[0]) if rows else None


def last_minutes(span: Span) -> Span:
    return Span(max(span.since, span.until - LONGEST_SPAN), span.until)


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
        rows = self.store.rows(
            f"""
            SELECT host, pid, slot, coalesce(any(node), host) AS node, coalesce(any(gpu), '') AS bus_id,
                groupUniqArray(comm) AS comms
            FROM members WHERE {_OF_ATTEMPT} GROUP BY host, pid, slot
            """,
            self.attempt.key,
        )
        members = defaultdict(set)
        for row in rows:
            comms = row.pop("comms")
            for comm in comms:
                members[comm].add(Gpu(**row))
        return dict(members)

    @cached_property
    def gpus(self) -> list[Gpu]:
        return sorted(set().union(*self.members.values()))

    @cached_property
    def node_of(self) -> dict[str, str]:
        """By host. Debug logs name hosts that have no timings."""
        logged = {} if self.gpus else {e.host: e.node or e.host for e in self.events if e.host}
        return logged | {gpu.host: gpu.node for gpu in self.gpus}

    @cached_property
    def transfers(self) -> list[Transfer]:
        # In the other ops a rank can finish alone or wait for its partner, so no time is the transfer's own.
        rows = self._in_span(
            f"""
            SELECT comm, op, size_class, any(t.nranks) AS nranks, any(t.nnodes) AS nnodes,
                quantileExactLow(t.bytes) AS bytes, sum(t.ops) AS ops, sum(t.total_bytes) AS total_bytes,
                quantileExactLow(0.9)(t.busbw_gbs) AS busbw_gbs, quantileExactLow(t.exec_us) AS exec_us
            FROM transfers AS t
            WHERE {_IN_SPAN} AND op IN ('AllReduce', 'AllGather', 'ReduceScatter') AND t.busbw_gbs > 0
            GROUP BY comm, op, size_class ORDER BY comm, op, size_class
            """
        )
        return [Transfer(**row) for row in rows]

    @cached_property
    def pace(self) -> Pace | None:
        rows = self._in_span(
            f"""
            SELECT (max(toUnixTimestamp64Micro(window_end)) - min(toUnixTimestamp64Micro(window_start))) / 1e6
                    AS wall_s,
                avg(w.step_us) AS step_us, avgWeighted(w.own_share, weight) AS own_share,
                avgWeighted(w.transfer_share, weight) AS transfer_share,
                avgWeighted(w.wait_share, weight) AS wait_share
            -- Weighted so, a share times the mean step is the mean time, also where the pace changed.
            FROM (SELECT *, ifNull(step_us, 1) AS weight FROM job_windows WHERE {_IN_SPAN}) AS w
            HAVING own_share + transfer_share + wait_share > 0
            """
        )
        return Pace(**rows[0]) if rows else None

    @cached_property
    def quickest_own_share(self) -> float | None:
        """The own time that nine GPUs in ten exceed. It rises only when all of them slow down."""
        rows = self._in_span(
            f"""
            SELECT quantileExactLow(0.1)(share) AS share FROM (
                SELECT sum(own_us) / sum(dateDiff('microsecond', window_start, window_end)) AS share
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
                OR (e.host, e.pid) IN (SELECT host, pid FROM members WHERE {_OF_ATTEMPT})
                OR (e.host, e.pid) NOT IN (SELECT host, pid FROM members WHERE job = {{job:String}}))
            GROUP BY kind, host, if(kind IN ('warning', 'timeout', 'dropped'), '', e.detail)
            ORDER BY kind, count DESC, host
            """,
            self.attempt.key,
        )
        return [Event(**row | {"detail": json.loads(row["detail"] or "{}")}) for row in rows]

    def logged(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    @property
    def on_sockets(self) -> list[Event]:
        """NCCL also picks sockets on a lone host, where nothing crosses the network."""
        crosses = len(self.node_of) > 1 or any(transfer.nnodes > 1 for transfer in self.transfers)
        telling = ("link", "network") if crosses else ("link",)
        return [event for event in self.logged("socket_fallback") if event.detail.get("evidence") in telling]

    @property
    def without_gpudirect(self) -> list[Event]:
        # NCCL also reports it disabled for pairs of GPU and NIC that it then does not use.
        return [event for event in self.logged("gdr_off") if event.detail.get("evidence") != "disabled"]

    @property
    def versions(self) -> list[str]:
        return sorted({str(e.detail["version"]) for e in self.logged("version") if "version" in e.detail})
