"""The series that one decode partition has seen of one job, and what it remembers of each."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from laterank.formats.limits import MAX_SERIES_PER_JOB
from laterank.stream.columns import (
    Array,
    Columns,
    Index,
    Runs,
    changes,
    distinct,
    extend,
    key_of,
    order_by,
    take,
    values_at,
)
from laterank.stream.job_facts import P2P_OPS, SYNCHRONOUS_OPS, Place, Series
from laterank.stream.quarantine import enforce
from laterank.stream.window.launches import LAUNCH_STATE

_IDENTITY = (
    "host",
    "pid",
    "node",
    "cluster",
    "labels",
    "comm",
    "comm_name",
    "rank",
    "nranks",
    "nnodes",
    "op",
)
_SERIES_STATE = {
    # The highest sequence number and time received, which tell a resent record from a new one.
    "high_seq": -1,
    "high_us": -1,
    "records": 0,
    # For screening.py: of the last record that passed, its sequence number, the time at which it began and
    # its communicator's sizes; and the largest step between sequence numbers.
    "passed_seq": -1,
    "passed_start_us": 0,
    "passed_sizes": -1,
    "seq_step": 0,
    # The last record in a closed window, and its GPU's running totals then. `lap_` is the saved prefix for an
    # interval: see summaries.py.
    "last_seq": -1,
    "lap_end_us": -1,
    "lap_inside_us": 0,
    "lap_guessed_us": 0,
    "announced_us": -1,
    "device": -1,
    # Send and Recv share one sequence counter, which the first of the two keeps.
    "counter": -1,
    "counter_seq": -1,
    # Whether the counter's communicator carries an all-to-all, and the last of its records that counted.
    "exchanges": 0,
    "counted_at_us": 0,
    "counted_us": 0,
    # How many of the counter's records have left room for a lane to the rank itself; -1 once one has not.
    "self_lanes": 0,
} | LAUNCH_STATE
_DEVICE_STATE = {"inside_us": 0, "guessed_us": 0, "paused_us": 0, "last_us": 0, "closed_us": 0}
# The judge may have dropped an idle series or lost its state, so each is announced again this often.
ANNOUNCE_EVERY_US = 20_000_000
SERIES = "pairs of a rank in a communicator and an op"
_Sizes = TypeVar("_Sizes", int, Array)


def series_keys(records: pa.Table) -> Array:
    ops = records["op"].combine_chunks()
    ops = ops if pa.types.is_dictionary(ops.type) else ops.dictionary_encode()
    op_keys = np.array([key_of(op) for op in ops.dictionary.to_pylist()], np.int64)
    members: Array = records["member"].to_numpy().view(np.int64)
    keys: Array = members ^ op_keys[ops.indices.to_numpy()]
    return keys


def packed_sizes(nranks: _Sizes, nnodes: _Sizes) -> _Sizes:
    packed: _Sizes = nranks << 32 | nnodes
    return packed


class SeriesTable(msgspec.Struct):
    index: Index = msgspec.field(default_factory=Index)
    series: list[Series] = []
    # By series: facts that never change, and state.
    facts: Columns = {}
    state: Columns = {}
    # By GPU.
    devices: dict[tuple[str, int, int], int] = {}
    device_state: Columns = {}
    counters: dict[tuple[str, int, str, int], int] = {}
    # For each process, the slot of each (comm, rank), and of each bus id.
    slots: dict[tuple[str, int], dict[str, dict[int, int]]] = {}
    bus_slots: dict[tuple[str, int], dict[str, int]] = {}

    def __post_init__(self) -> None:
        # A saved state may lack columns.
        extend(self.state, len(self.series), dict(_SERIES_STATE))
        extend(self.device_state, len(self.devices), dict(_DEVICE_STATE))
        if self.series and "sizes" not in self.facts:
            self.facts["sizes"] = np.array([packed_sizes(each.nranks, each.nnodes) for each in self.series])

    def number(self, records: pa.Table) -> tuple[Array, dict[str, tuple[int, int]]]:
        """Each record's series number, and the ranks not seen before, by communicator."""
        keys, codes = distinct(series_keys(records))
        numbers = self.index.find(keys)
        new = np.flatnonzero(numbers < 0)
        if not len(new):
            return numbers[codes], {}
        first_rows = np.empty(len(keys), np.int64)
        first_rows[codes[::-1]] = np.arange(len(codes))[::-1]
        firsts = (values_at(records[name], first_rows[new]) for name in (*_IDENTITY, "file_id", "sample"))
        values = zip(keys[new].tolist(), *firsts, strict=True)
        enforce(len(self.series) + len(new), MAX_SERIES_PER_JOB, SERIES)
        numbers[new] = len(self.series) + np.arange(len(new))
        new_ranks = self._add([Series(row[0], Place(*row[1:6]), *row[6:]) for row in values])
        return numbers[codes], new_ranks

    def _add(self, added: list[Series]) -> dict[str, tuple[int, int]]:
        start = len(self.series)
        self.series += added
        self.index.add(np.array([series.key for series in added], np.int64))
        extend(self.state, len(self.series), dict(_SERIES_STATE))
        facts: Columns = {
            "channel": np.array([key_of(series.comm, series.op) for series in added], np.int64),
            "comm": np.array([key_of(series.comm) for series in added], np.int64),
            "rank": np.array([series.rank for series in added], np.int64),
            "nranks": np.array([series.nranks for series in added], np.int32),
            "sizes": np.array([packed_sizes(series.nranks, series.nnodes) for series in added], np.int64),
            "synchronous": np.array([series.op in SYNCHRONOUS_OPS for series in added]),
            "p2p": np.array([series.op in P2P_OPS for series in added]),
            "receives": np.array([series.op == "Recv" for series in added]),
        }
        self.facts = {k: np.concatenate([self.facts.get(k, new[:0]), new]) for k, new in facts.items()}
        new_ranks: dict[str, tuple[int, int]] = {}
        for number, series in enumerate(added, start):
            process = series.process
            ranks = self.slots.setdefault(process, {}).setdefault(series.comm, {})
            if series.rank not in ranks:
                ranks[series.rank] = -1
                new_ranks[series.comm] = new_ranks.get(series.comm, (0, 0))[0] + 1, series.nranks
            member = (*process, series.comm, series.rank)
            shared = series.op in P2P_OPS
            self.state["counter"][number] = self.counters.setdefault(member, number) if shared else number
        return new_ranks

    def correct_sizes(self, records: Columns) -> None:
        """A series' first record gives its communicator's size, until two in a row agree on another."""
        series, sizes = records["series"], records["sizes"]
        runs, known = self._runs(records)
        other = sizes != self.facts["sizes"][series]
        if other.any():
            other &= sizes == runs.previous(sizes, self.state["passed_sizes"][known])
            for number, packed in dict(
                zip(series[other].tolist(), sizes[other].tolist(), strict=True)
            ).items():
                nranks, nnodes = divmod(packed, 1 << 32)
                self.series[number] = msgspec.structs.replace(
                    self.series[number], nranks=nranks, nnodes=nnodes
                )
                self.facts["sizes"][number], self.facts["nranks"][number] = packed, nranks
                self.state["announced_us"][number] = -1
        self.state["passed_sizes"][known] = sizes[runs.lasts]

    def without_earlier(self, records: Columns) -> Columns:
        """Leaves out the records that came in an earlier batch."""
        ahead = records["seq"] > self.state["high_seq"][records["series"]]
        if ahead.all():
            return records
        return take(records, ahead | (records["ts"] > self.state["high_us"][records["series"]]))

    def drop_repeats(self, records: Columns) -> Columns:
        """Takes records in order of series, and leaves each one in once."""
        runs, known = self._runs(records)
        if not (records["seq"] > runs.previous(records["seq"], self.state["high_seq"][known])).all():
            records = take(records, order_by(records["series"], records["ts"], records["seq"]))
            records = take(records, changes(records["series"], records["ts"], records["seq"]))
            runs, known = self._runs(records)
        for name, column in (("high_seq", "seq"), ("high_us", "ts")):
            self.state[name][known] = np.maximum(self.state[name][known], runs.max(records[column]))
        self.state["records"][known] += runs.sizes
        return records

    @staticmethod
    def _runs(records: Columns) -> tuple[Runs, Array]:
        runs = Runs(changes(records["series"]))
        return runs, records["series"][runs.starts]

    def closed_us(self) -> int:
        """The end of the latest window that has been summed up."""
        return int(self.device_state["closed_us"].max()) if self.devices else 0

    def is_late(self, records: Columns) -> Array:
        """Whether each record's GPU has already been summed up for the record's window."""
        # A series with no GPU yet has -1, and so reads the zero at the end.
        closed_us = np.append(self.device_state.get("closed_us", []), 0).astype(np.int64)
        late: Array = records["ts"] < closed_us[self.state["device"]][records["series"]]
        return late

    def announce(
        self, numbers: Array, first_us: Array, bus_id: Callable[[Series], str | None]
    ) -> list[Series]:
        """Gives new series their GPU, and returns those that the judge should be told of."""
        announced_us = self.state["announced_us"][numbers]
        due = (announced_us < 0) | (first_us - announced_us >= ANNOUNCE_EVERY_US)
        # In order of time and rank, so that slots do not depend on how the records were batched.
        numbers, first_us = numbers[due], first_us[due]
        order = order_by(first_us, self.facts["rank"][numbers], self.index.keys[numbers])
        self.state["announced_us"][numbers] = first_us
        announced = []
        for number in numbers[order].tolist():
            series = self.series[number]
            series.gpu = series.gpu or bus_id(series)
            if series.slot < 0:
                series.slot = self._slot(series)
                device = series.place.host, series.place.pid, series.slot
                self.state["device"][number] = self.devices.setdefault(device, len(self.devices))
            announced.append(series)
        if announced:
            extend(self.device_state, len(self.devices), dict(_DEVICE_STATE))
        return announced

    def _slot(self, series: Series) -> int:
        """Without a bus id, a process's nth rank in each communicator is taken for the same GPU."""
        process = series.process
        ranks = self.slots[process][series.comm]
        if ranks[series.rank] < 0:
            slot = sum(taken >= 0 for taken in ranks.values())
            if series.gpu:
                by_bus = self.bus_slots.setdefault(process, {})
                slot = by_bus.setdefault(series.gpu, len(by_bus))
            ranks[series.rank] = slot
        return ranks[series.rank]

    def without_idle(self, before_us: int) -> "SeriesTable":
        """A series table of the series that have had a record since then. Their numbers change."""
        kept = np.flatnonzero(self.state["high_us"] >= before_us)
        if len(kept) == len(self.series):
            return self
        fresh = SeriesTable()
        if not len(kept):
            return fresh
        fresh._add([self.series[number] for number in kept])
        fresh.state |= {name: self.state[name][kept] for name in _SERIES_STATE if name != "counter"}
        device = fresh.state["device"]
        old_devices, device[device >= 0] = np.unique(device[device >= 0], return_inverse=True)
        names = list(self.devices)
        fresh.devices = {names[old]: new for new, old in enumerate(old_devices.tolist())}
        fresh.device_state = take(self.device_state, old_devices)
        fresh.bus_slots = {
            process: slots for process, slots in self.bus_slots.items() if process in fresh.slots
        }
        for series in fresh.series:
            fresh.slots[series.place.host, series.place.pid][series.comm][series.rank] = series.slot
        return fresh
