"""Decides how far a job has got, from the watermarks of its sources."""

from collections.abc import Iterable

import msgspec

from laterank.model.batches import JobProgress
from laterank.model.frames import END_US
from laterank.stream.columns import Backlog, Columns

# The watermark of a source with only debug logs: it holds no window open, but its job has not ended.
NO_RECORDS_US = END_US - 1
# A live agent's watermark follows the broker's clock. If it is this far off, the node's clock is wrong or the
# agent is reading old logs.
_WRONG_CLOCK_US = 600_000_000
# A longer gap in pipeline time is an outage of Kafka or the workers, and must not time an agent out.
_LONGEST_STEP_MS = 2_000
# Agents of one job start within moments of each other.
_SETTLE_MS = 2_000
_FUTURE_PATIENCE_MS = 120_000
# A job that lacks a node and makes ever new communicators would have no end of them.
_MOST_GIVEN_UP_COMMS = 2**14


class Stopwatch(msgspec.Struct):
    """Counts the pipeline time that has passed, leaving out outages."""

    clock_ms: int | None = None
    elapsed_ms: int = 0

    def advance(self, clock_ms: int) -> None:
        if self.clock_ms is not None:
            self.elapsed_ms += min(max(clock_ms - self.clock_ms, 0), _LONGEST_STEP_MS)
        self.clock_ms = clock_ms


def slowest(sources: Iterable[JobProgress], clock_ms: int) -> JobProgress:
    """The progress that all sources have made. Silent sources are ignored unless all are silent."""
    sources = list(sources)
    running = [source for source in sources if source.event_us != END_US]
    if not running:
        return JobProgress(END_US, all_silent=any(source.all_silent for source in sources))
    heard = [source for source in running if not source.all_silent]
    if not heard:
        return JobProgress(min(source.event_us for source in running), all_silent=True)
    now_us = clock_ms * 1000
    if any(abs(source.event_us - now_us) < _WRONG_CLOCK_US for source in heard):
        # Ignore a source that is read to its end and still far behind: its slow clock would hold the windows
        # open forever. A watermark of 0 is not a time; it means that a file has yet to be opened.
        heard = [s for s in heard if s.caught_up_ms is None or not 0 < s.event_us <= now_us - _WRONG_CLOCK_US]
    caught_up = [source.caught_up_ms for source in heard if source.caught_up_ms is not None]
    return JobProgress(
        min(source.event_us for source in heard), min(caught_up) if len(caught_up) == len(heard) else None
    )


class _Hold(msgspec.Struct):
    since_ms: int
    event_us: int


class Gate(msgspec.Struct):
    """Keeps a job's windows open for ranks that must exist but have sent nothing yet."""

    since_ms: int
    passed_us: int = 0
    missing_ranks: dict[str, int] = {}
    holds: dict[str, _Hold] = {}
    was_all_silent: bool = msgspec.field(default=False, name="was_blind")
    # Since when something has held the windows open without a break.
    held_since_ms: int | None = None

    def saw_ranks(self, new_ranks: dict[str, tuple[int, int]], elapsed_ms: int) -> None:
        for comm, (count, nranks) in new_ranks.items():
            if comm not in self.missing_ranks:
                self.holds[comm] = _Hold(elapsed_ms, self.passed_us)
            self.missing_ranks[comm] = self.missing_ranks.get(comm, nranks) - count
            if self.missing_ranks[comm] <= 0:
                del self.missing_ranks[comm]
                self.holds.pop(comm, None)

    def limit(self, progress: JobProgress, elapsed_ms: int, timeout_ms: int) -> JobProgress:
        if self.was_all_silent and not progress.all_silent:
            # After an outage that silenced them all, the first source back waits for the others.
            self.holds[""] = _Hold(elapsed_ms, self.passed_us)
        self.was_all_silent = progress.all_silent
        self.holds = {
            key: hold for key, hold in self.holds.items() if elapsed_ms - hold.since_ms < timeout_ms
        }
        if len(self.missing_ranks) > len(self.holds) + _MOST_GIVEN_UP_COMMS:
            self.missing_ranks = {comm: n for comm, n in self.missing_ranks.items() if comm in self.holds}
        limits_us = [hold.event_us for hold in self.holds.values()]
        if elapsed_ms - self.since_ms < min(_SETTLE_MS, timeout_ms):
            limits_us.append(0)
        if not limits_us:
            self.held_since_ms = None
        elif self.held_since_ms is None:
            self.held_since_ms = elapsed_ms
        # A new hold starts where the older ones did, but not forever: a job that makes communicators at
        # every step always has one of which only some ranks have been seen.
        may_pass = self.held_since_ms is None or elapsed_ms - self.held_since_ms >= timeout_ms
        if may_pass and progress.event_us < NO_RECORDS_US:
            self.passed_us = progress.event_us
        return JobProgress(min(progress.event_us, *limits_us)) if limits_us else progress


class FutureGuard(msgspec.Struct):
    """Keeps a host whose clock is far ahead from filling a backlog with windows that never close."""

    since_ms: int | None = None

    def drop(self, backlogs: Iterable[Backlog], progress: JobProgress, elapsed_ms: int) -> Columns:
        """Returns the rows that were dropped from the first backlog."""
        backlogs = list(backlogs)
        horizon_us = progress.event_us + _WRONG_CLOCK_US
        if progress.caught_up_ms is None or all((each.last_us() or 0) < horizon_us for each in backlogs):
            self.since_ms = None
        elif self.since_ms is None:
            self.since_ms = elapsed_ms
        elif elapsed_ms - self.since_ms > _FUTURE_PATIENCE_MS:
            self.since_ms = None
            return [_drop_after(backlog, horizon_us) for backlog in backlogs][0]  # noqa: RUF015
        return {}


def _drop_after(backlog: Backlog, horizon_us: int) -> Columns:
    return backlog.pop_where(lambda rows: rows[backlog.time] >= horizon_us)
