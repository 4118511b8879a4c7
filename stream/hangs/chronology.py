"""Puts facts in order, though their times may be missing or lack a year."""

from collections.abc import Sequence
from datetime import UTC, datetime

from laterank.model.hang_facts import Fact, Fault, Lag, Standing, When

# Many lines give whole seconds, and hosts' clocks differ a little.
_CLOCK_ERROR_US = 2_000_000
_FAULT_TO_WAIT_US = 30_000_000
_HALF_YEAR_US = 182 * 86_400 * 10**6


def time_near(when: When, near_us: int) -> int | None:
    """The fact's time. One without a year gets the year that brings it closest to `near_us`."""
    if when.ts_us is None or when.year_known or abs(when.ts_us - near_us) < _HALF_YEAR_US:
        return when.ts_us
    written, year = (datetime.fromtimestamp(us / 1e6, UTC) for us in (when.ts_us, near_us))
    times_us = [when.ts_us]
    for candidate in range(year.year - 1, year.year + 2):
        if (written.month, written.day) != (2, 29) or candidate % 4 == 0:
            times_us.append(round(written.replace(year=candidate).timestamp() * 1e6))
    return min(times_us, key=lambda time_us: abs(time_us - near_us))


def precedes(first: When, second: When) -> bool:
    """False also where the order cannot be told."""
    if first.ts_us is not None and second.ts_us is not None:
        near_us = first.ts_us if first.year_known else second.ts_us
        gap_us = (time_near(second, near_us) or 0) - (time_near(first, near_us) or 0)
        if abs(gap_us) > _CLOCK_ERROR_US:
            return gap_us > 0
    return first.file is not None and first.file == second.file and first.offset < second.offset


def earlier(when: When, by_us: int) -> When:
    """A time before a fact's. It has no place in a file."""
    return When(when.read_at_us, when.ts_us and max(when.ts_us - by_us, 1), when.year_known)


def latest_run(facts: Sequence[Fact]) -> tuple[list[Fact], bool]:
    """Leaves out the reports of earlier runs, and says whether there were any.

    Without INIT lines nothing tells a restarted job's runs apart, except that a rank ends only once: after
    its timeout or its exit, a wait that it begins belongs to the next run, and so does another pid.
    """
    later = _after_earlier_tables(facts)
    facts, had_earlier = later, len(later) < len(facts)
    ended: dict[int, When] = {}
    boundary: When | None = None
    timed = [each for each in facts if isinstance(each, Standing | Fault) and each.when.ts_us]
    for fact in sorted(timed, key=lambda each: each.when.ts_us or 0):
        is_timeout = isinstance(fact, Standing) and fact.waited_ms is not None
        if fact.who.rank is None or not (
            is_timeout or (isinstance(fact, Fault) and fact.certainty == "first")
        ):
            continue
        start = earlier(fact.when, (fact.waited_ms or 0) * 1000 if isinstance(fact, Standing) else 0)
        if is_timeout and fact.who.rank in ended and precedes(ended[fact.who.rank], start):
            boundary, ended = start, {}
        ended.setdefault(fact.who.rank, fact.when)
    if boundary is None:
        return later, had_earlier
    # The fault that began the waiting may come a little before it.
    cut = earlier(boundary, _FAULT_TO_WAIT_US)
    stale = [each.when for each in timed if isinstance(each, Fault) or each.source != "dump"]
    last_stale = {
        when.file: when for when in sorted(stale, key=lambda when: when.offset) if precedes(when, cut)
    }

    def is_stale(fact: Fact) -> bool:
        if not isinstance(fact, Standing | Fault | Lag) or fact.when.file not in last_stale:
            return False
        if isinstance(fact, Standing) and fact.source != "watchdog":
            return False
        return (
            precedes(fact.when, cut)
            if fact.when.ts_us
            else fact.when.offset <= last_stale[fact.when.file].offset
        )

    return [fact for fact in facts if not is_stale(fact)], True


def _after_earlier_tables(facts: Sequence[Fact]) -> list[Fact]:
    """torchrun ends a run with a table of failures, whose last entry is the root cause."""
    entries = [
        each
        for each in facts
        if isinstance(each, Fault) and None not in (each.who.rank, each.who.local_rank, each.who.pid)
    ]
    entries.sort(key=lambda each: (each.when.ts_us or 0, each.when.offset))
    last = {each.who.rank: each for each in entries}
    ends: dict[int | None, int] = {}
    is_earlier: dict[int | None, bool] = {}
    for entry in sorted(entries, key=lambda each: each.when.offset):
        file, final = entry.when.file, last[entry.who.rank]
        is_earlier[file] = is_earlier.get(file) or (
            entry.who.pid != final.who.pid and precedes(entry.when, final.when)
        )
        if is_earlier[file] and entry.certainty == "first":
            ends[file], is_earlier[file] = entry.when.offset, False

    def is_stale(fact: Fact) -> bool:
        if isinstance(fact, Fault | Lag) or (isinstance(fact, Standing) and fact.source == "watchdog"):
            return fact.when.offset <= ends.get(fact.when.file, -1)
        return False

    return [fact for fact in facts if not is_stale(fact)]


def earliest(whens: list[When]) -> list[When]:
    """A few that stand for all: whatever follows any of them follows one of these."""
    by_file: dict[int | None, When] = {}
    for when in sorted(whens, key=lambda each: each.offset):
        by_file.setdefault(when.file, when)
    timed = [when for when in whens if when.ts_us is not None]
    return [*by_file.values(), *([min(timed, key=lambda each: each.ts_us or 0)] if timed else [])]
