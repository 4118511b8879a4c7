"""Summarises Inspector records on the node, without decoding them: for `doctor` and the agent's metrics."""

import re
from collections import Counter
from collections.abc import Iterable

from laterank.formats.protocol import Finding
from laterank.model.blind_spots import BLIND_SPOTS
from laterank.model.wording import duration, listed

_RECORD = re.compile(
    rb'"id":"([^"]*)"[^\n]*?"rank":(\d{1,9}),"n_ranks":(\d{1,9})[^\n]*?"dump_timestamp_us":(\d{1,19})'
    rb'[^\n]*?"pid":(\d{1,10})[^\n]*?"(?:coll|p2p)":"(\w+)","(coll|p2p)_sn":(\d{1,19})'
)
# Starts at a brace for speed: a record has four braces, but forty quotes.
_OPERATION = re.compile(
    rb'\{"(?:coll|p2p)": ?"(\w++)"(?:, ?"\w++": ?[^,\n]*+)*?, ?"(?:coll|p2p)_msg_size_bytes": ?(\d{1,20})'
)
_CPU_TIMED = re.compile(rb'_timing_source":"(?:kernel|collective)_cpu"')
_UNTIMED = re.compile(rb'_exec_time_us":0[,}]')
_THIN_SHARE = 0.9
_FUTURE_S = 60.0
_NO_RECORDS = (
    "Without Inspector records there are no durations, and so no score. They need NCCL 2.28.3 or later, "
    "and the settings that `laterank env` prints."
)
_SINGLE_SLOT = (
    " Before 2.30 the plugin keeps only the last collective before each dump: upgrade it, or dump more often"
    " with `laterank env --nccl-version VERSION`."
)
_RING_OVERRUN = (
    " The plugin filters records and overwrites a full ring. Set NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES=0"
    " and NCCL_INSPECTOR_REQUIRE_KERNEL_TIMING=0, and raise NCCL_INSPECTOR_DUMP_COLL_RING_SIZE."
)
_OLD_PLUGIN = (
    "This plugin is older than NCCL 2.30 and records no Send or Recv. In a pipeline or an all-to-all, a slow"
    " GPU can then go unseen. Only a newer plugin mends that."
)
_OTHER_NODES = "That is right if other nodes hold the rest; otherwise those ranks wrote nothing."
_NO_FOLDER = "A rank writes none if the dump folder did not exist when the job started."


def operations(text: memoryview) -> Iterable[tuple[bytes, int, int]]:
    """Each op in the records, its count, and the bytes of one."""
    for (op, size), count in Counter(_OPERATION.findall(text)).items():
        # The plugin writes a uint8 buffer's size as 2**64 less the count.
        yield op, count, min(int(size), abs(2**64 - int(size)))


class RecordSurvey:
    def __init__(self) -> None:
        self.pids: set[bytes] = set()
        self.records = self.cpu_timed = self.untimed = self.last_ts_us = 0
        # The ring buffer came with 2.30, and so did the communicator's name.
        self.has_ring = False
        self.sizes: dict[bytes, int] = {}
        self.ranks: dict[bytes, set[bytes]] = {}
        self.collectives = self.replays = 0
        # The lowest and highest sequence number, by communicator, rank and op.
        self.seq_ranges: dict[tuple[bytes, bytes, bytes], tuple[int, int]] = {}

    def add(self, text: bytes) -> None:
        self.has_ring |= b'"comm_name"' in text
        self.cpu_timed += len(_CPU_TIMED.findall(text))
        self.untimed += len(_UNTIMED.findall(text))
        for comm, rank, nranks, ts_us, pid, op, kind, seq_text in _RECORD.findall(text):
            self.records += 1
            self.last_ts_us = max(self.last_ts_us, int(ts_us))
            self.pids.add(pid)
            self.sizes[comm] = int(nranks)
            self.ranks.setdefault(comm, set()).add(rank)
            if kind == b"coll":
                seq = int(seq_text)
                low, high = self.seq_ranges.get((comm, rank, op), (seq, seq - 1))
                self.replays += seq == high
                self.seq_ranges[comm, rank, op] = min(low, seq), max(high, seq)
                self.collectives += 1

    def findings(self, now_s: float, sample: float, log_pids: set[bytes]) -> list[Finding]:
        if not self.records:
            return [Finding("fault", _NO_RECORDS)]
        age_s = now_s - self.last_ts_us / 1e6
        found = [Finding("ok", f"The newest record is {duration(max(0.0, age_s))} old.")]
        if age_s < -_FUTURE_S:
            found = [
                Finding("fault", f"The newest record is {duration(-age_s)} in the future. Check the clocks.")
            ]
        if expected := sum(high - low + 1 for low, high in self.seq_ranges.values()):
            share = min(1.0, self.collectives / expected)
            remedy = _RING_OVERRUN if self.has_ring else _SINGLE_SLOT
            thin = share < _THIN_SHARE * sample
            text = f"{share:.0%} of each rank's collectives were recorded.{remedy if thin else ''}"
            found.append(Finding("fault" if thin else "ok", text))
        if (untimed := min(self.untimed / self.records, 1)) > 1 - _THIN_SHARE:
            text = f"{untimed:.0%} of the records have a duration of 0, and are not scored."
            found.append(Finding("fault", f"{text} The plugin writes that when its timing fails."))
        if partial := [comm for comm, size in self.sizes.items() if len(self.ranks[comm]) < size]:
            comm = max(partial, key=lambda comm: self.sizes[comm] - len(self.ranks[comm]))
            text = (
                f"Only {len(self.ranks[comm])} of the {self.sizes[comm]} ranks of {comm.decode()} are here."
            )
            found.append(Finding("note", f"{text} {_OTHER_NODES}"))
        if silent := sorted(log_pids - self.pids):
            pids = listed(pid.decode() for pid in silent)
            found.append(
                Finding("note", f"A debug log, but no Inspector record, came from pid {pids}. {_NO_FOLDER}")
            )
        if self.cpu_timed * 2 > self.records:
            found.append(
                Finding("note", "Most records were timed on the CPU, which is less exact than the GPU.")
            )
        if not self.has_ring:
            found.append(Finding("note", _OLD_PLUGIN))
        if self.replays * 2 > self.collectives:
            found.append(Finding("note", BLIND_SPOTS["graph_replays"]))
        return found
