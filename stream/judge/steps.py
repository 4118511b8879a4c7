"""Measure: picks for each GPU the collective that counts its steps, and finds how many of them make a step.

Between two finishes of one collective, all its members have done the same steps, whatever their clocks say.
The best counter is the gradient exchange, or a collective between pipeline stages: they run once in a step.
"""

import msgspec
import numpy as np

from laterank.model.defaults import PAYLOAD_BYTES
from laterank.stream.columns import (
    Array,
    Columns,
    Runs,
    changes,
    clip,
    distinct,
    extend,
    no_ints,
    order_by,
    take,
)
from laterank.stream.judge import constants
from laterank.stream.judge.forward_passes import ForwardPasses
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.past import Past
from laterank.stream.judge.size_cycle import SizeCycle

# `seen_at` and `longest_gap` count the windows that had any records, so that a pause of the job is no gap.
_CHANNEL_STATE: dict[str, float] = dict.fromkeys(("first_us", "seen_at", "longest_gap", "windows", "ops"), 0)
_CHANNEL_STATE |= {"overlapped": False, "counted": False}
_CHANNEL_SUMS = dict.fromkeys(("bytes", "records", "joined", "turns", "straight"), 0.0)
# A position is a sequence number plus the graph replays so far, which do not advance it. Sends and Recvs
# end out of order, so theirs is the count of their records.
_SERIES_STATE = {"windows": 0, "ops": 0, "replays": 0, "behind_us": 0, "start_pause_us": 0, "position": 0}


class Steps(msgspec.Struct):
    channels: Columns = {}
    series: Columns = {}
    # The windows with records so far, and the end of the last.
    windows: int = 0
    now_us: int = 0
    # By GPU: the series that counts its steps, and a number that it shares with the others that use it.
    counter: Array = msgspec.field(default_factory=no_ints)
    cohort: Array = msgspec.field(default_factory=no_ints)
    # By series: whether lateness in its communicator carries over from one collective to the next.
    overlaps: Array = msgspec.field(default_factory=no_ints)
    # What the last choice rested on.
    revision: int = -1
    standing: Array = msgspec.field(default_factory=no_ints)
    # Of the first GPU's counter.
    forward: ForwardPasses = msgspec.field(default_factory=ForwardPasses)
    sizes: SizeCycle = msgspec.field(default_factory=SizeCycle)
    # How many of its collectives make a step. 1 while each is taken for a step.
    ops_in_step: int = 1
    # Communicators come and go, so a new collective says nothing of the steps.
    has_forgotten: bool = False

    def __post_init__(self) -> None:
        # Saved state may lack this column.
        if self.series:
            self.series.setdefault("windows_before", np.zeros_like(self.series["windows"]))

    def observe(self, layout: Layout, rows: Columns, now_us: int, past: Past) -> tuple[Array, bool]:
        """Returns the GPUs that have a new counter, and whether earlier samples are of no more use."""
        self._count(layout, rows, now_us)
        state, before = self.channels, self.counter
        overdue = self.windows - state["seen_at"] > constants.OVERDUE_GAPS * state["longest_gap"]
        small = state["bytes"] < state["records"] * PAYLOAD_BYTES
        # Lower is better, and each term outweighs all that follow it.
        standing = overdue * 16 + (state["windows"] < 2) * 4 + small * 2
        if self.revision != layout.revision or not np.array_equal(standing, self.standing):
            self.revision, self.standing = layout.revision, standing
            self._choose(layout)
        moved = np.append(
            self.counter[: len(before)] != before, np.ones(len(self.counter) - len(before), bool)
        )
        were_parts = False
        if moved.any():
            ops = self._frequencies(layout)
            were_parts = bool((ops[before] > constants.RARER * ops[self.counter[: len(before)]]).any())
        if moved[0]:
            self.forward, self.sizes, self.ops_in_step = ForwardPasses(), SizeCycle(), 1
        known = self.ops_in_step > 1
        self._count_buckets(layout, rows)
        self._find_overlap(layout)
        # A fault can make steps long enough to be counted. The past of the shorter ones then shows its cost.
        found_steps = self.ops_in_step > 1 and not known
        return moved, were_parts or (found_steps and not past.holds_whole_steps(self.ops_in_step))

    def keep(self, series: Array, channels: Array) -> None:
        """Forgets all but these series, given as a mask, and their channels. The counters are among them."""
        self.series, self.overlaps = take(self.series, series), self.overlaps[series]
        self.channels, self.standing = take(self.channels, channels), self.standing[channels]
        self.counter, self.has_forgotten = (np.cumsum(series) - 1)[self.counter], True

    def _count_buckets(self, layout: Layout, rows: Columns) -> None:
        first = self.counter[0]
        found = np.flatnonzero(rows["series"] == first)
        # Sends and Recvs are no gradient buckets.
        if not len(found) or layout.of_series["p2p"][first]:
            return
        row, ops_so_far = int(found[0]), int(self.series["ops"][first])
        self.forward.add(rows, row, ops_so_far, self.launches_per_op(layout)[0])
        if rows["ops"][row] < rows["lap_ops"][row] or rows["joined"][row]:
            self.sizes.skip()
        else:
            self.sizes.add(int(rows["ops"][row]), int(rows["bytes"][row]), bool(rows["uneven"][row]))
        by_gaps, by_sizes = self.forward.ops_in_step, self.sizes.ops
        cycle_us = by_sizes * self.age_us() / ops_so_far
        is_long = constants.LEAST_COUNTED_STEP_US <= cycle_us <= constants.LONGEST_STEP_US
        # A loss that is reduced only in every tenth step makes a cycle that is no whole number of steps.
        self.ops_in_step = by_sizes if is_long and by_sizes > 1 and by_sizes % by_gaps == 0 else by_gaps

    def _find_overlap(self, layout: Layout) -> None:
        facts, state = layout.of_series, self.channels
        comm, nranks = np.zeros((2, len(state["ops"])), np.int64)
        comm[facts["channel"]], nranks[facts["channel"]] = facts["comm"], facts["nranks"]
        weight = clip(nranks - 1, 1, constants.INDEPENDENT_RANKS) / nranks
        turns, straight = (np.bincount(comm, state[name] * weight) for name in ("turns", "straight"))
        # The margin is two standard errors.
        surplus = (straight - constants.CARRY_OVER_SHARE * turns) / np.sqrt(np.maximum(turns, 1))
        # A GPU that is very late hides the overlap, so what was once certain is remembered.
        state["overlapped"] |= surplus[comm] > 2
        self.overlaps = np.asarray(state["overlapped"] | (surplus[comm] > 1))[facts["channel"]]
        if self.sizes.has_buckets:
            # Gradients are cut into buckets so that they can travel during the backward pass.
            self.overlaps |= facts["comm"] == facts["comm"][self.counter[0]]

    def launch_shares(self) -> Array:
        """By channel: less than 1 if its collectives are launched in groups."""
        shares: Array = 1 - self.channels["joined"] / np.maximum(self.channels["records"], 1)
        return shares

    def launches(self) -> Array:
        """By channel: how often it has run. A group of collectives counts once."""
        launches: Array = self.channels["ops"] * self.launch_shares()
        return launches

    def launches_per_op(self, layout: Layout) -> Array:
        """By GPU: the same for its counter."""
        shares: Array = self.launch_shares()[layout.of_series["channel"][self.counter]]
        return shares

    def once_in_step(self, layout: Layout) -> Array | float:
        """By GPU: 1 divided by the overlapping launches in a step. 0 until their sizes show a step."""
        if self.sizes.sure_ops < 2:
            return 0
        facts, steps = layout.of_series, self.series["ops"][self.counter[0]] / self.sizes.sure_ops
        launches = np.bincount(facts["gpu"], self.launches()[facts["channel"]] * self.overlaps)
        shares: Array = steps / np.maximum(launches, steps)
        return shares

    def shows_carry_over(self, layout: Layout, gpu: int) -> bool:
        """Whether enough of its counter's launches were recorded in a row for any overlap to show."""
        channel = layout.of_series["channel"][self.counter[gpu]]
        launches = self.channels["records"][channel] - self.channels["joined"][channel]
        return bool(self.channels["turns"][channel] >= constants.LEAST_IN_A_ROW * launches)

    def sends_in_steps(self, layout: Layout) -> bool:
        """Whether Send and Recv are a part of the steps, and not only of a start-up or a checkpoint."""
        windows = self.series["windows"]
        sending = windows[layout.of_series["p2p"]].max(initial=0)
        return bool(sending * constants.RARE_SENDS >= windows[self.counter].max())

    def ops_per_us(self) -> float:
        """How often the busiest collective runs."""
        return float(self.channels["ops"].max()) / max(self.age_us(), 1)

    def age_us(self) -> int:
        return self.now_us - int(self.channels["first_us"].min())

    def started_unevenly(self) -> bool:
        """Whether some GPU kept the others waiting for long as it came out of the start-up."""
        return bool(self.series["start_pause_us"].any())

    def started_last(self, layout: Layout, gpus: Array, step_us: float) -> bool:
        """Whether the job is young, and one of the GPUs came out of its start-up last, by several steps."""
        pause_us = np.zeros(len(layout.gpus))
        np.maximum.at(pause_us, layout.of_series["gpu"], self.series["start_pause_us"])
        return self.age_us() < constants.YOUNG_US and bool(
            pause_us[gpus].max() == pause_us.max() > 2 * step_us
        )

    def may_count_buckets(self, layout: Layout) -> bool:
        """Whether what it counts may soon turn out to be gradient buckets, and no steps."""
        ops, launches_per_op = int(self.series["ops"][self.counter[0]]), self.launches_per_op(layout)[0]
        if self.ops_in_step > 1:
            return False
        is_quick = self.age_us() < ops * launches_per_op * constants.QUICK_US
        if self.sizes.may_yet_be_found() and not is_quick and ops < 2 * constants.BUCKETS.stop:
            return self.age_us() <= constants.YOUNG_US
        return self.forward.may_yet_be_found((ops - self.forward.began_ops) * launches_per_op)

    def may_be_in_first_step(self, layout: Layout, gpu: int, has_siblings: bool, saturated: bool) -> bool:
        """Until a step has been seen to end, one long step with many collectives looks like many steps."""
        facts, state, counter = layout.of_series, self.channels, self.counter[gpu]
        channel, age_us = facts["channel"][counter], self.age_us()
        if age_us > constants.YOUNG_US:
            return False
        # A collective that came late and has run only once may be the one that ends each step.
        waited_us = state["first_us"] - state["first_us"].min()
        may_end_steps = (state["windows"] < 2) & (age_us < constants.OVERDUE_GAPS * waited_us)
        if may_end_steps.any() and not self.has_forgotten:
            return True
        if self.ops_in_step > 1:
            return False
        if self.may_count_buckets(layout):
            return True
        launches = self.launches()[channel]
        if has_siblings and age_us < constants.LONGEST_STEP_US:
            return bool(facts["p2p"][counter] or launches < constants.BUCKETS.stop)
        if age_us < launches * constants.QUICK_US or layout.across_stages[counter]:
            return False
        overlapped = self.overlaps[counter] or saturated
        return bool(
            launches < (constants.FIRST_STEP_OVERLAPPED if overlapped else constants.FIRST_STEP_BLOCKING)
        )

    def _count(self, layout: Layout, rows: Columns, now_us: int) -> None:
        if self.revision != layout.revision:
            # An attempt that was joined from parts has channels of which no record comes in this window.
            fresh = _CHANNEL_STATE | _CHANNEL_SUMS | {"first_us": now_us}
            extend(self.channels, int(layout.of_series["channel"].max()) + 1, fresh)
            extend(self.series, len(layout.series), _SERIES_STATE | {"windows_before": self.windows})
        state, series = self.channels, rows["series"]
        channel = layout.of_series["channel"][series]
        # A series' first window shows who came out of the start-up last, and nothing of the steps.
        starting = self.series["windows"][series] == 0
        self.series["start_pause_us"][series] += rows["pause_us"] * starting
        self.series["behind_us"][series] += rows["behind_us"] * ~starting
        self.series["windows"][series] += 1
        self.series["ops"][series] += rows["expected"]
        self.series["replays"][series] += rows["replays"]
        self.series["position"][series] = np.where(
            layout.of_series["p2p"][series],
            self.series["position"][series] + rows["ops"],
            rows["last_seq"] + self.series["replays"][series],
        )
        for name in ("windows", "ops"):
            np.maximum.at(state[name], channel, self.series[name][series])
        for name in _CHANNEL_SUMS:
            state[name] += np.bincount(channel, rows["ops" if name == "records" else name], len(state[name]))
        self.windows, self.now_us, seen_at = self.windows + 1, now_us, state["seen_at"][channel]
        state["first_us"][channel] = np.where(seen_at > 0, state["first_us"][channel], now_us)
        # A collective that ends each step first comes one step after the job's start.
        gap = np.where(seen_at > 0, self.windows - seen_at, min(self.windows, constants.HISTORY))
        state["longest_gap"][channel] = np.maximum(state["longest_gap"][channel], gap)
        state["seen_at"][channel] = self.windows

    def _frequencies(self, layout: Layout) -> Array:
        """By series: its channel's launches, had all GPUs been heard of for as long as the first.

        The records of a host whose clock is ahead begin later, so its own communicators seem to run rarely.
        """
        gpu, channel = layout.of_series["gpu"], layout.of_series["channel"]
        heard, longest = np.ones(len(layout.gpus)), np.ones(len(self.channels["ops"]))
        np.maximum.at(heard, gpu, self.windows - self.series["windows_before"])
        np.maximum.at(longest, channel, heard[gpu])
        frequencies: Array = (self.launches() * self.windows / longest)[channel]
        return frequencies

    def _choose(self, layout: Layout) -> None:
        facts, ops = layout.of_series, np.maximum(self._frequencies(layout), 1)
        gpu, channel, old = facts["gpu"], facts["channel"], self.counter
        grade = self.standing[channel] + ~(facts["synchronous"] & (facts["nranks"] > 1)) * 8
        # Counts within a factor of about three tie, so that all members of a communicator choose alike.
        rarity = np.round(np.log(ops / ops.max())).astype(np.int64)
        order = order_by(
            gpu, grade, rarity, facts["nnodes"] == 1, facts["gathers"], -facts["nranks"], channel
        )
        best = order[Runs(changes(gpu[order])).starts]
        rival = best[: len(old)]
        # A rare collective in the same communicator, or in a job that has run for long, is a checkpoint's.
        rarer = (ops[old] > constants.RARER * ops[rival]) & (facts["comm"][old] != facts["comm"][rival])
        # Tensor parallelism keeps to one host and runs in every layer.
        rarer |= (ops[old] > ops[rival]) & (facts["nnodes"][old] == 1) & (facts["nnodes"][rival] > 1)
        # One that has counted the steps before is back from an evaluation.
        rarer &= self.channels["counted"][channel[rival]] | (self.age_us() < constants.YOUNG_US)
        rarer |= facts["gathers"][old] & facts["scatters"][rival]
        best[: len(old)] = np.where((grade[rival] < grade[old]) | rarer, rival, old)
        self.counter, self.channels["counted"][channel[best]] = best, True
        # A Send or Recv shares its finish with no group, so a GPU that has nothing else counts alone.
        shared = facts["synchronous"][best]
        self.cohort = distinct(np.where(shared, channel[best], -1 - np.arange(len(best))))[1]
