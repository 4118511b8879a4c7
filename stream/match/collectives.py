"""Lines up each collective across its ranks, and sums who waited and who was late."""

import numpy as np

from laterank.stream.columns import Array, Columns, Runs, changes, clip, distinct, order_by, take

# What matching adds to a series' window. `matched` counts its records that met at least one peer's.
SUMS = (
    *("matched", "complete", "wait_us", "late_us", "behind_us", "pause_us", "traced_us", "cpu_us"),
    *("turns", "straight", "paid_us", "jitter_us"),
)
# Graph replays share a sequence number, so each rank's nth replay is taken for the same collective.
_COLLECTIVE = ("lane", "seq", "replay")
# What an earlier release does not say of a record: see laterank.stream.window.launches.
_UNKNOWN_LAUNCH = {"replay": 0, "joined": False, "before_us": -1, "earlier_us": -1, "bytes": 0}
# A rank that is this late for one collective has paused, as for a checkpoint.
_PAUSE_US = 1_200_000
# With two gradient buckets, a slow GPU's lateness drops to about two thirds as a new step begins.
_DROPPED_TO = 0.75
# Records are partitioned in blocks of sequence numbers. The lengths are prime, so that a block does not end
# at the same place in every step.
_BLOCK, _SHORT_BLOCK = 61, 7
# From this size on, a communicator's few collectives are heavy enough to spread in short blocks.
_MANY_RANKS = 512


def with_all_sums(sums: Columns) -> Columns:
    """Fills in zeros for the sums that are absent, as in an earlier release's state and messages."""
    zeros = np.zeros_like(sums["window"])
    return {name: sums.get(name, zeros) for name in ("series", "window", *SUMS)}


def with_launches(records: Columns) -> Columns:
    """Fills in the columns that an earlier release did not save or send."""
    absent = {name: fill for name, fill in _UNKNOWN_LAUNCH.items() if name not in records}
    return records | {name: np.full(len(records["seq"]), fill) for name, fill in absent.items()}


def block_of(records: Columns) -> Array:
    position = records["seq"] + records["replay"]
    block: Array = position // np.where(records["nranks"] >= _MANY_RANKS, _SHORT_BLOCK, _BLOCK)
    return block


class Collectives:
    """Records in order of collective, each with the window of its earliest record."""

    def __init__(self, records: Columns, window_us: int) -> None:
        keyed = records | {"lane": distinct(records["channel"])[1], "member": distinct(records["series"])[1]}
        ordered = take(keyed, order_by(*(keyed[name] for name in (*_COLLECTIVE, "member"))))
        # Two agents on a shared file system may ship the same file.
        self.records = take(ordered, changes(*(ordered[name] for name in (*_COLLECTIVE, "member"))))
        self.runs = Runs(changes(*(self.records[name] for name in _COLLECTIVE)))
        self.window = self.runs.min(self.records["ts"]) // window_us * window_us
        self.complete = self.runs.sizes >= self.records["nranks"][self.runs.starts]
        self._window_us = window_us

    def records_from(self, cut_us: int) -> Columns:
        later = take(self.records, self.runs.spread(self.window >= cut_us))
        return {name: column for name, column in later.items() if name not in ("lane", "member")}

    def sums_before(self, cut_us: int) -> Columns:
        """Sums that merge, by series and by the window of the series' own record."""
        runs, exec_us = self.runs, self.records["exec_us"]
        chosen = np.flatnonzero(runs.spread((self.window < cut_us) & (runs.sizes > 1)))
        if not len(chosen):
            return {}
        size = runs.spread(runs.sizes)
        others = np.maximum(size - 1, 1)
        # Unlike `late_us`, this does not grow with the number of ranks that happened to be recorded.
        behind_us = (runs.spread(runs.sum(exec_us)) - exec_us) // others - exec_us
        # A group counts once. One rank's equal durations may be chance, so most must agree.
        behind_us *= runs.spread(2 * runs.sum(self.records["joined"]) <= runs.sizes)
        rows = {
            "member": self.records["member"],
            "window": self.records["ts"] // self._window_us * self._window_us,
            "complete": runs.spread(self.complete),
            "wait_us": exec_us - runs.spread(runs.min(exec_us)),
            "late_us": runs.spread(runs.max(exec_us)) - exec_us,
            "behind_us": behind_us,
            "pause_us": behind_us * (behind_us >= _PAUSE_US),
        }
        rows |= self._launch_lateness(behind_us, others) | self._carry_over(behind_us)
        rows["paid_us"] = self._at_one_bucket(rows["paid_us"])
        order = chosen[order_by(rows["member"][chosen], rows["window"][chosen] // self._window_us)]
        rows = take(rows, order)
        cells = Runs(changes(rows.pop("member"), window := rows.pop("window")))
        keys = {"series": self.records["series"][order[cells.starts]], "window": window[cells.starts]}
        return with_all_sums(keys | {"matched": cells.sizes} | {name: cells.sum(rows[name]) for name in rows})

    def _at_one_bucket(self, paid_us: Array) -> Array:
        """A lag is paid for once in a step, but also seems to drop at each bucket that had to queue.

        A bucket is known by its size, so only the size at which a rank's lateness dropped most counts. That
        is decided for each block and window, so that neither partitions nor batches change the result.
        """
        records = self.records
        if changes(records["lane"], records["bytes"]).sum() == changes(records["lane"]).sum():
            return paid_us
        part = records["member"], block_of(records), self.runs.spread(self.window) // self._window_us
        order = order_by(*part, records["bytes"])
        part_starts = changes(*(key[order] for key in part))
        buckets = Runs(part_starts | changes(records["bytes"][order]))
        drop_us, parts = np.abs(buckets.sum(paid_us[order])), Runs(part_starts[buckets.starts])
        counts = np.empty(len(order), bool)
        counts[order] = buckets.spread(drop_us == parts.spread(parts.max(drop_us)))
        return np.where(counts, paid_us, 0)

    def _launch_lateness(self, behind_us: Array, others: Array) -> Columns:
        """From verbose records: the lateness that was traced, and the part that the CPU caused."""
        runs, queue_us = self.runs, self.records["queue_us"]
        if queue_us.max() < 0:
            return {}
        traced_us = np.maximum(behind_us, 0) * runs.spread(runs.min(queue_us) >= 0)
        # All ranks finish together, so the time from launch to finish compares launches without clocks.
        launched_us = queue_us + self.records["exec_us"]
        launch_behind_us = (runs.spread(runs.sum(launched_us)) - launched_us) // others - launched_us
        return {"traced_us": traced_us, "cpu_us": clip(launch_behind_us, 0, traced_us)}

    def _carry_over(self, behind_us: Array) -> Columns:
        """Evidence of whether lateness carries over from one collective to the next.

        Where computation overlaps communication, a late rank delays nobody until the end of the step. Its
        lateness climbs and then drops, and only the peak is lost time. Where collectives block, the values
        are independent, and so keep their direction only one time in three.
        """
        runs, exec_us = self.runs, self.records["exec_us"]
        before_us, earlier_us = self.records["before_us"], self.records["earlier_us"]
        known = earlier_us >= 0
        count = runs.spread(runs.sum(known))

        def lateness_change_us(change_us: Array) -> Array:
            change_us = change_us * known
            others_us = runs.spread(runs.sum(change_us)) - change_us * count
            later_us: Array = others_us * known // np.maximum(count - 1, 1)
            return later_us

        rise_us = lateness_change_us(exec_us - before_us)
        turn = np.sign(rise_us) * np.sign(lateness_change_us(before_us - earlier_us))
        level_us = behind_us - rise_us
        dropped = behind_us * np.sign(level_us) < _DROPPED_TO * np.abs(level_us)
        return {
            "turns": turn != 0,
            "straight": turn > 0,
            "paid_us": level_us * dropped,
            "jitter_us": np.abs(rise_us),
        }
