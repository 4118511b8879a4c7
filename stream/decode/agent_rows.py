"""Tracks the agents: their rows of `agents` and `node_health`, and which have stopped reporting."""

import json
from typing import Any

import msgspec
import pyarrow as pa

from laterank.model.frames import FrameHeader
from laterank.model.tables import SCHEMAS, Rows

# An agent that is silent for this long is dropped from the state. Its row stays in the store.
_FORGET_MS = 3_600_000


class _Agent(msgspec.Struct):
    last_frame_ms: int = msgspec.field(name="heard_ms")
    row: dict[str, Any] | None = None
    silent: bool = False


class Agents(msgspec.Struct):
    known: dict[str, _Agent] = {}
    changed: dict[str, dict[str, Any]] = {}
    health: list[dict[str, Any]] = []

    def add_frame(self, header: FrameHeader, appended_ms: int, elapsed_ms: int) -> None:
        agent = self.known.setdefault(header.agent, _Agent(elapsed_ms))
        agent.last_frame_ms, agent.silent = elapsed_ms, False
        if (heartbeat := header.heartbeat) is None:
            return
        place = {
            "node": heartbeat.node,
            "cluster": heartbeat.cluster,
            "labels": json.dumps(heartbeat.labels, sort_keys=True),
        }
        # The broker's time, because a node's own clock may be the thing that is wrong.
        seen_us = appended_ms * 1000
        agent.row = self.changed[header.agent] = place | {
            "agent": header.agent,
            "version": heartbeat.version,
            "lag_s": heartbeat.lag_s,
            "files": heartbeat.files,
            "unreadable_files": heartbeat.unreadable_files,
            "lost_bytes": heartbeat.lost_bytes,
            "state": "finished" if heartbeat.finished else "running",
            "last_seen": seen_us,
            "updated_at": seen_us,
        }
        self.health += [place | msgspec.structs.asdict(sample) | {"ts": seen_us} for sample in header.health]

    def notice_silence(self, clock_ms: int, elapsed_ms: int, timeout_ms: int) -> None:
        for name, agent in list(self.known.items()):
            if elapsed_ms - agent.last_frame_ms > max(_FORGET_MS, timeout_ms):
                del self.known[name]
            elif elapsed_ms - agent.last_frame_ms > timeout_ms and not agent.silent:
                agent.silent = True
                if agent.row and agent.row["state"] == "running":
                    self.changed[name] = agent.row | {"state": "silent", "updated_at": clock_ms * 1000}

    def pop_rows(self) -> Rows:
        pending = {"agents": list(self.changed.values()), "node_health": self.health}
        self.changed, self.health = {}, []
        return {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in pending.items() if rows}
