"""Tracks the best bandwidth of each path and size, and the bandwidth to expect of it.

A path is one op of a communicator, or a sender and its receiver in Send and Recv. Its fastest operation in a
window is the transfer without the waiting; a slow link makes even that one slow.
"""

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, Index, clip, extend, key_of, take
from laterank.stream.judge.constants import (
    HEALTHY_TRANSFER_RATIO,
    KEPT_TRANSFER_WINDOWS,
    LEAST_TRANSFER_BYTES,
    RARE_SIZE_PART,
    TRANSFER_MEDIAN_WINDOWS,
    TRANSFER_PAST_WINDOWS,
)
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.quantiles import group_quantile

_STATE = {
    "series": 0,
    "sender": 0,
    "receiver": 0,
    "size_class": 0,
    "shape": 0,
    "between_hosts": False,
    "bytes": 0,
    "seen": 0,
    "seen_us": 0,
    "first_us": 0,
    "good_us": 0,
    "ops_per_us": 0.0,
    "past": 0.0,
    "past_count": 0,
}
_MIX = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64).view(np.int64)


class Paths(msgspec.Struct):
    index: Index = msgspec.field(default_factory=Index)
    state: Columns = {}
    # [path, observation] in bytes per microsecond, newest last.
    speeds: Array = msgspec.field(default_factory=lambda: np.zeros((0, KEPT_TRANSFER_WINDOWS), np.float32))
    revision: int = -1

    def observe(self, layout: Layout, fastest: Columns, nobody_late: bool, now_us: int) -> bool:
        """Takes one window's fastest operations. Returns whether there is something new to rate."""
        facts = take(layout.of_series, fastest["series"])
        # If the rank that came last is missing, the shortest time still holds the wait for it.
        trusted = ~layout.across_stages[fastest["series"]] & (nobody_late and not layout.unseen_ranks)
        usable = (
            facts["synchronous"] & (facts["nranks"] > 1) & ((fastest["ends"] >= facts["nranks"]) | trusted)
        )
        # In an all-to-all, track only each rank's transfers to its two most distant peers.
        distance = (fastest["receiver"] - fastest["sender"] - facts["nranks"] // 2) % facts["nranks"]
        usable |= facts["p2p"] & (~facts["exchange"] | (distance <= 1)) & (fastest["ends"] >= 2)
        whole_bytes = fastest["bytes"] * np.where(facts["gathers"] | facts["scatters"], facts["nranks"], 1)
        rows = take(fastest, usable & (whole_bytes >= LEAST_TRANSFER_BYTES))
        if not len(rows["path"]):
            return False
        paths = self._number(layout, rows, now_us)
        state, speed = self.state, rows["bytes"] / rows["exec_us"]
        self.speeds[paths] = np.concatenate([self.speeds[paths, 1:], speed[:, None]], axis=1)
        seen = state["seen"][paths]
        rate = rows["count"] / np.maximum(now_us - state["seen_us"][paths], 1) * (seen > 0)
        state["ops_per_us"][paths] += (rate - state["ops_per_us"][paths]) / clip(
            seen, 1, KEPT_TRANSFER_WINDOWS
        )
        state["seen"][paths], state["seen_us"][paths], state["bytes"][paths] = seen + 1, now_us, rows["bytes"]
        if state["seen"].max() < TRANSFER_MEDIAN_WINDOWS:
            state["good_us"][paths] = now_us
            return False
        least, typical = state["past"][paths] * HEALTHY_TRANSFER_RATIO, self._typical(paths)
        state["good_us"][paths[speed >= least]] = now_us
        # The past learns only from good windows, so that a lasting fault does not become the norm.
        good = (typical >= least) & (seen + 1 >= TRANSFER_MEDIAN_WINDOWS)
        # Collectives that took equally long by chance pass for one group, of a rare size and too fast.
        good &= rows["count"] >= RARE_SIZE_PART * group_quantile(self._routes(paths), rows["count"], 1)
        paths, typical = paths[good], typical[good]
        state["past_count"][paths] += 1
        weight = np.minimum(state["past_count"][paths], TRANSFER_PAST_WINDOWS)
        state["past"][paths] += (typical - state["past"][paths]) / weight
        return True

    def skip(self, suspended_us: int) -> None:
        """No path is idle, or used less often, for a time in which the job did not run."""
        if self.state:
            self.state["seen_us"] += suspended_us

    def keep(self, series: Array) -> None:
        """Forgets the paths of all but these series, given as a mask."""
        if self.state:
            paths = series[self.state["series"]]
            keys, self.index = self.index.keys[paths], Index()
            self.index.add(keys)
            self.state, self.speeds = take(self.state, paths), self.speeds[paths]
            self.state["series"] = (np.cumsum(series) - 1)[self.state["series"]]

    def rated(self, since_us: float, windows: int, slow_ratio: float) -> Columns:
        """The state of the paths used since then, and how they compare with their past and their siblings.

        A path is `slow` if all its last `windows` were, and `slowing` if it is or has begun to be.
        """
        paths = np.flatnonzero(self.state["seen_us"] >= since_us)
        rated = take(self.state, paths)
        past = rated["past"] * (rated["past_count"] >= TRANSFER_MEDIAN_WINDOWS)
        expected = np.maximum(past, group_quantile(rated["shape"], past, 0.5))
        best, typical = self.speeds[paths, -windows:].max(axis=1), self._typical(paths)
        # A link is not slow while it carries another size of the same op at full speed.
        route = self._routes(paths)
        latest = self.speeds[paths, -1] * (rated["seen_us"] == group_quantile(route, rated["seen_us"], 1))
        too_low = (
            expected * slow_ratio * (group_quantile(route, latest, 1) < expected * HEALTHY_TRANSFER_RATIO)
        )
        by_past = past >= expected * HEALTHY_TRANSFER_RATIO
        slow = (best < too_low) & (rated["seen"] >= windows)
        worst = np.minimum(typical, self.speeds[paths, -1])
        return rated | {
            "path": paths,
            "speed": typical,
            "expected": expected,
            "by_past": by_past,
            "onset_us": np.where(by_past, rated["good_us"], rated["first_us"]),
            "slow": slow,
            "slowing": slow | ((typical < too_low) & (rated["seen"] >= TRANSFER_MEDIAN_WINDOWS)),
            "healthy": (worst >= expected * HEALTHY_TRANSFER_RATIO) & (expected > 0),
        }

    def _routes(self, paths: Array) -> Array:
        """A key that is equal for paths which differ only in size."""
        routes: Array = self.index.keys[paths] - self.state["size_class"][paths] * _MIX[2]
        return routes

    def _typical(self, paths: Array) -> Array:
        return np.sort(self.speeds[paths, -TRANSFER_MEDIAN_WINDOWS:], axis=1)[:, TRANSFER_MEDIAN_WINDOWS // 2]

    def gpus(self, layout: Layout, path: int) -> list[int]:
        comm = layout.series[self.state["series"][path]].comm
        if self.state["sender"][path] < 0:
            return layout.members[comm]
        ends = (layout.holders.get((comm, int(self.state[end][path]))) for end in ("sender", "receiver"))
        return [gpu for gpu in ends if gpu is not None]

    def _number(self, layout: Layout, rows: Columns, now_us: int) -> Array:
        keys = (
            rows["path"]
            + rows["sender"] * _MIX[0]
            + rows["receiver"] * _MIX[1]
            + rows["size_class"] * _MIX[2]
        )
        paths, known = self.index.find(keys), len(self.index.keys)
        new = np.flatnonzero(paths < 0)
        if len(new):
            paths[new] = known + np.arange(len(new))
            self.index.add(keys[new])
            extend(self.state, known + len(new), _STATE)
            self.speeds = np.vstack([self.speeds, np.zeros((len(new), KEPT_TRANSFER_WINDOWS), np.float32)])
            for name in ("series", "sender", "receiver", "size_class"):
                self.state[name][known:] = rows[name][new]
            self.state["first_us"][known:] = self.state["good_us"][known:] = now_us
        for path in range(known if self.revision == layout.revision else 0, len(self.index.keys)):
            self._describe(layout, path)
        self.revision = layout.revision
        return paths

    def _describe(self, layout: Layout, path: int) -> None:
        """Siblings do the same thing in the same place of the job. Stages differ in what they overlap."""
        series, gpus = layout.series[self.state["series"][path]], self.gpus(layout, path)
        stages = sorted(set(layout.stage[gpus].tolist()))
        if self.state["sender"][path] < 0:
            kind, hosts = (series.op, series.nranks), series.nnodes
        else:
            kind, hosts = ("Send", 2), len(set(layout.host[gpus].tolist()))
        self.state["between_hosts"][path] = hosts > 1
        self.state["shape"][path] = key_of(kind, hosts, stages, self.state["size_class"][path])
