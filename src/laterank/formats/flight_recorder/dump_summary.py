"""Reduces a dump to where its rank stands in each group. Only what is returned here leaves the node."""

import json
import math
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

from laterank.formats.limits import MAX_RANKS
from laterank.formats.torch_ops import has_equal_sizes, op_name

MAX_ENTRIES = 1_000_000
MAX_GROUPS = 1024
# A mismatch shows in the collective that a rank is stuck in, or in one that it has just left.
_RECENT_CALLS = 4
_MOST_PEERS = 16
_MOST_DIMENSIONS = 64
_NAME = re.compile(r"[0-9a-f]{1,64}")
_WORD = re.compile(r"\w{1,64}", re.ASCII)
# Such as "nccl:all_reduce", or "nccl:send 0->3" with both ranks in the group.
_PROFILING_NAME = re.compile(r"(\w{1,16}):(\w{1,64})(?: \d{1,9}(?:->|<-)(\d{1,9}))?")

Entry = dict[str, Any]


class NotADump(Exception):
    """The message says what is wrong with it."""


def summarise(dump: Any, rank: int) -> dict[str, Any]:
    if not isinstance(dump, dict) or not {"entries", "pg_status", "pg_config"} & dump.keys():
        raise NotADump("it is not a Flight Recorder dump of PyTorch 2.3 or later")
    try:
        return _summarise(dump, rank)
    except (
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        IndexError,
        OverflowError,
        RecursionError,
    ) as error:
        raise NotADump("a field of the dump is missing, or is not of the type that PyTorch writes") from error


def _summarise(dump: dict[str, Any], rank: int) -> dict[str, Any]:
    entries, config, statuses = dump.get("entries", []), dump.get("pg_config", {}), dump.get("pg_status", {})
    if len(entries) > MAX_ENTRIES:
        raise NotADump(f"the dump has more than {MAX_ENTRIES:,} entries")
    by_id: dict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_id[entry["pg_id"]].append(entry)
    if max(len(by_id), len(config), len(statuses)) > MAX_GROUPS:
        raise NotADump(f"the dump has more than {MAX_GROUPS:,} groups")
    names = _group_names(by_id, config, statuses)
    groups = {name: _configured(each) for name, each in config.items() if _NAME.fullmatch(name)}
    logs = [
        _GroupLog(name, by_id.get(number, []), statuses.get(str(number)))
        for number, name in names.items()
        if _NAME.fullmatch(name)
    ]
    for log in logs:
        groups.setdefault(log.name, {}).update(log.position())
    unfinished = {id(entry): (log, entry) for log in logs for entry in log.unfinished}
    ordered = [unfinished[id(entry)] for entry in entries if id(entry) in unfinished] if unfinished else []
    # A dump that leaves out the entries still shows, by its counters, whether anything is unfinished.
    counters = [_counters(status) for status in statuses.values()]
    idle = bool(entries or counters) and all(enqueued <= completed for enqueued, completed in counters)
    # The rank's latest collective comes last in `recent`.
    logs.sort(key=lambda log: bool(entries) and log.name == names[_number(entries[-1]["pg_id"])])
    return {
        "rank": rank,
        "entries": len(entries),
        "unfinished": len(ordered),
        "time_us": _number(entries[-1].get("time_created_ns", 0)) // 1000 or None if entries else None,
        "complete": all(log.knows_finished for log in logs) and (bool(ordered) or idle),
        "groups": groups,
        "waits": _oldest(ordered),
        "recent": [call for log in logs for call in log.recent()],
    }


def _number(value: Any) -> int:
    """JSON dumps give some numbers as text. Counters are -1 before the first collective."""
    number = int(value)
    if not -1 <= number < 2**63:
        raise ValueError(number)
    return max(number, 0)


def _counters(status: dict[str, Any]) -> tuple[int, int]:
    return _number(status["last_enqueued_collective"]), _number(status["last_completed_collective"])


def _group_names(by_id: dict[int, list[Entry]], config: Any, statuses: Any) -> dict[int, str]:
    """Counters are listed by an id that is local to the rank, and members by the group's job-wide name."""
    names = {}
    for number, own in by_id.items():
        group = own[-1]["process_group"]
        names[_number(number)] = group if isinstance(group, str) else group[0]
    # Ids and names both count up as groups are made, so they pair off if each lists the same groups.
    if len(config) == len(statuses) and all(name.isdigit() for name in config):
        paired = dict(zip(sorted(map(int, statuses)), sorted(config, key=int), strict=True))
        if names.items() <= paired.items():
            return paired
    return ({0: "0"} if "0" in statuses and "0" not in names.values() else {}) | names


def _configured(config: dict[str, Any]) -> dict[str, Any]:
    label, ranks = config.get("desc", ""), config.get("ranks", "[]")
    found = {"ranks": _ranges(ranks if isinstance(ranks, str) else str([*map(_number, ranks)]))}
    return found | ({"label": label} if _WORD.fullmatch(label) and label != "undefined" else {})


@lru_cache(32)
def _ranges(text: str) -> list[list[int]]:
    """The list of ranks as the arguments of a few `range`s."""
    found: list[list[int]] = []
    for rank in map(_number, json.loads(text)):
        if rank >= MAX_RANKS:
            raise NotADump(f"rank {rank} is impossible; at most {MAX_RANKS} ranks are supported")
        start, stop, step = found[-1] if found else (0, 0, 0)
        if found and stop == start + 1 and rank > start:
            found[-1] = [start, rank + 1, rank - start]
        elif found and rank == stop - 1 + step:
            found[-1][1] = rank + 1
        else:
            found.append([rank, rank + 1, 1])
    return found


class _GroupLog:
    """One group's entries in one dump."""

    def __init__(self, name: str, entries: list[Entry], status: dict[str, Any] | None) -> None:
        self.name = name
        # Gloo retires an entry when it ends, whether it has finished or failed.
        self.knows_finished = not (entries and entries[-1]["profiling_name"].startswith("gloo"))
        self._counters = _counters(status) if status else None
        self._transfers = [entry for entry in entries if entry.get("is_p2p")]
        self._collectives = entries
        if self._transfers:
            batches = {_batch(entry) for entry in self._transfers}
            self._collectives = [
                entry
                for entry in entries
                if not entry.get("is_p2p") and not (_closes_batch(entry) and _batch(entry) in batches)
            ]
        self._enqueued = _seq(self._collectives[-1]) if self._collectives else None
        self._finished = self._count_finished()
        self.unfinished = self._collectives[self._finished :] + self._unfinished_transfers(entries)

    def _count_finished(self) -> int:
        """A group's collectives finish in order, though one captured in a CUDA graph is never marked."""
        enqueued, completed = self._counters or (None, 0)
        done_seq = completed if self.knows_finished and enqueued == self._enqueued else -1
        for index in range(len(self._collectives), 0, -1):
            entry = self._collectives[index - 1]
            if _is_finished(entry) or _seq(entry) <= done_seq:
                return index
        return 0

    def _unfinished_transfers(self, entries: list[Entry]) -> list[Entry]:
        """The Sends and Recvs of a batch are never marked. The entry that closes the batch is."""
        if not self._transfers:
            return []
        enqueued, completed = self._counters or (-1, -1)
        if enqueued == completed >= 0:
            return []
        # The counters are those of the group's latest operation, which may have been a collective.
        done_seq = completed if enqueued == _batch(self._transfers[-1])[1] else -1
        closed = {_batch(entry) for entry in entries if _closes_batch(entry) and _is_finished(entry)}
        return [
            entry
            for entry in self._transfers
            if not (_is_finished(entry) or _batch(entry) in closed or _batch(entry)[1] <= done_seq)
        ]

    def position(self) -> dict[str, int]:
        if self._enqueued is not None:
            pending = self._collectives[self._finished :]
            enqueued, completed = self._enqueued, max(_seq(pending[0]) - 1, 0) if pending else self._enqueued
        elif self._counters and not self._transfers:
            enqueued, completed = self._counters
        else:
            return {}
        return {"enqueued": enqueued} | ({"completed": completed} if self.knows_finished else {})

    def recent(self) -> list[dict[str, Any]]:
        # In some versions a batch of Sends takes a collective's number, so the numbers differ by rank.
        if self._transfers:
            return []
        calls = self._collectives[max(self._finished - _RECENT_CALLS, 0) : self._finished + 1]
        return [self.call(entry) for entry in calls]

    def call(self, entry: Entry) -> dict[str, Any]:
        named = _PROFILING_NAME.match(entry["profiling_name"])
        name, peer = (named[2], named[3]) if named else ("", None)
        call: dict[str, Any] = {"group": self.name, "op": op_name(name), "peer": peer and int(peer)}
        if not entry.get("is_p2p"):
            call["seq"] = _seq(entry)
        sizes, dtypes = entry.get("input_sizes") or [], entry.get("input_dtypes") or [""]
        if has_equal_sizes(name) and len(sizes) == 1 and isinstance(sizes[0], list):
            call["elements"] = _number(math.prod(map(_number, sizes[0][:_MOST_DIMENSIONS])))
            call["dtype"] = dtypes[0] if _WORD.fullmatch(dtypes[0]) else None
        return {key: value for key, value in call.items() if value is not None}


def _oldest(unfinished: list[tuple[_GroupLog, Entry]]) -> list[dict[str, Any]]:
    """The operation that the rank is stuck in. Later ones may merely be queued behind it."""
    if not unfinished:
        return []
    log, first = unfinished[0]
    if not first.get("is_p2p"):
        # Without TORCH_NCCL_ENABLE_TIMING no entry is ever marked as started.
        return [log.call(first) | {"started": first.get("state") == "started"}]
    batch = [
        each
        for own, each in unfinished
        if own is log and each.get("is_p2p") and _batch(each) == _batch(first)
    ]
    return [log.call(entry) for entry in batch[:_MOST_PEERS]]


def _seq(entry: Entry) -> int:
    return _number(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def _batch(entry: Entry) -> tuple[int, int]:
    return entry.get("collective_seq_id", 0), entry.get("p2p_seq_id", 0)


def _closes_batch(entry: Entry) -> bool:
    return bool(entry["profiling_name"].endswith(":coalesced"))


def _is_finished(entry: Entry) -> bool:
    return entry.get("state") == "completed" or entry.get("retired") is True
