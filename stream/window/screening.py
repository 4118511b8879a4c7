"""Keeps records that cannot be true out of the scores, so that no single one can swamp a figure.

Such a record is still a row of `collectives`. It is counted, and a row of `events` says what was wrong.
The limits are in laterank.formats.limits.
"""

import json
from dataclasses import dataclass, field

import msgspec
import numpy as np

from laterank.formats import limits
from laterank.model.wording import duration
from laterank.stream.columns import Array, Columns, Runs, changes, concat, key_of, length, order_by, take
from laterank.stream.job_facts import Place
from laterank.stream.window.clock_steps import MISDATED, WAIT, ClockSteps
from laterank.stream.window.series import SeriesTable

REASONS = {
    "time": "their time is far from that of the records around them",
    "seq": "their sequence number is far from those of the records around them",
    "too_long": "their duration is longer than the time since the operation before",
    "too_short": "their duration is 0, or too short for their size",
    "stranger": "their host, pid or rank is not that of the records around them",
    "ahead": "they are dated long after the other ranks' records of the same collectives. Check the clock",
}
# A series whose numbers have jumped before may jump this many times as far.
_STEP_MARGIN = 16
MOST_EVENTS = 1024
# A rank with a single record is not believed beside a rival with this many.
_RIVAL_RECORDS = 3


@dataclass
class Findings:
    unscored: int = 0
    # For `events`: the process, the cause, and a message unless REASONS has it.
    events: list[tuple[Place, str, str | None]] = field(default_factory=list)


def event_row(
    job: str, place: Place, cause: str, now_us: int, message: str | None = None
) -> dict[str, object]:
    """One row stands for the whole host. Which of its processes was found first depends on the batches."""
    # The host stands in for the file, as a part of the row's key.
    return msgspec.structs.asdict(place) | {
        "job": job,
        "pid": None,
        "kind": "implausible",
        "message": message or f"Some Inspector records are not scored, because {REASONS[cause]}.",
        "detail": json.dumps({"cause": cause}),
        "path": "",
        "file_id": key_of(place.host),
        "offset": 0,
        "read_at": now_us,
    }


class Screen(msgspec.Struct):
    clocks: ClockSteps = msgspec.field(default_factory=ClockSteps)
    # By cause, the records that only the next one can confirm. Their `series` is its key.
    waiting: dict[str, Columns] = {}
    # Each host and cause gets one event.
    reported: dict[tuple[str, str], bool] = {}

    def pass_on(
        self, records: Columns, table: SeriesTable, now_us: int, elapsed_ms: int, found: Findings
    ) -> Columns:
        """Takes records in order of arrival, and returns the believable ones in order of series."""
        records = self._with_waiting("time", records, table, found)
        order = order_by(records["series"])
        records = take(records, order) | {"arrival": order}
        fates, steps = self.clocks.correct(records, table, now_us)
        del records["arrival"]
        self.clocks.note_arrivals(records["series"], table, elapsed_ms)
        for number, step_us in steps:
            step = duration(step_us / 1e6)
            message = f"The clock was set back by {step}, so later windows are dated that much ahead."
            self._report(table.series[number].place, "clock", message, found)
        records = self._sift("time", records, fates == MISDATED, fates == WAIT, table, found)

        if "seq" in self.waiting:
            records = self._with_waiting("seq", records, table, found)
            records = take(records, order_by(records["series"]))
        records = table.without_earlier(records)
        if length(records):
            records = self._sift("seq", records, *_stray_numbers(records, table), table, found)
        if length(records):
            table.correct_sizes(records)
            too_long = _too_long(records, table)
            records = self._sift("too_long", records, too_long, None, table, found)
            records = self._sift("too_short", records, _too_short(records, table), None, table, found)
        del records["sizes"]
        return records

    def without_strangers(self, records: Columns, table: SeriesTable, found: Findings) -> Columns:
        """Takes the records of windows that close. Only now have those around a first record arrived."""
        if not (strangers := _strangers(np.flatnonzero(table.state["device"] < 0), table)):
            return records
        return self._sift("stranger", records, np.isin(records["series"], strangers), None, table, found)

    def finish(self, table: SeriesTable, found: Findings) -> None:
        """The job has ended, so nothing will confirm the records that wait."""
        for cause in list(self.waiting):
            records = self._with_waiting(cause, {}, table, found)
            self._sift(cause, records, np.ones(length(records), bool), None, table, found)

    def refuse(self, cause: str, series: Array, table: SeriesTable, found: Findings) -> None:
        """Counts and reports records that are left out, given the series of each."""
        found.unscored += len(series)
        places = [table.series[number].place for number in np.unique(series).tolist()]
        for place in sorted(places, key=lambda place: (place.host, place.pid)):
            self._report(place, cause, None, found)

    def _with_waiting(self, cause: str, records: Columns, table: SeriesTable, found: Findings) -> Columns:
        if (waiting := self.waiting.pop(cause, None)) is None:
            return records
        waiting["series"] = table.index.find(waiting["series"])
        # Its series may have been forgotten meanwhile.
        found.unscored += int((waiting["series"] < 0).sum())
        waiting = take(waiting, waiting["series"] >= 0)
        return concat([waiting, records]) if records else waiting

    def _sift(
        self,
        cause: str,
        records: Columns,
        wrong: Array,
        waits: Array | None,
        table: SeriesTable,
        found: Findings,
    ) -> Columns:
        if wrong.any():
            self.refuse(cause, records["series"][wrong], table, found)
        if waits is not None and waits.any():
            waiting = self.waiting[cause] = take(records, waits)
            waiting["series"] = table.index.keys[waiting["series"]]
            wrong = wrong | waits
        return take(records, ~wrong)

    def _report(self, place: Place, cause: str, message: str | None, found: Findings) -> None:
        if (place.host, cause) not in self.reported and len(self.reported) < MOST_EVENTS:
            self.reported[place.host, cause] = True
            found.events.append((place, cause, message))


def _stray_numbers(records: Columns, table: SeriesTable) -> tuple[Array, Array]:
    """Which sequence numbers the next record contradicts, and which jump so far that they wait for it."""
    series, seq, state = records["series"], records["seq"], table.state
    runs = Runs(changes(series))
    known = series[runs.starts]
    before = runs.previous(
        seq, np.where(state["passed_seq"][known] < 0, seq[runs.starts], state["passed_seq"][known])
    )
    step = np.abs(seq - before)
    stray, waits = np.zeros((2, len(seq)), bool)
    if step.max() <= limits.SURE_SEQ_STEP:
        state["passed_seq"][known] = seq[runs.lasts]
        return stray, waits
    # The Sends and Recvs of one group, two for each peer, end in any order.
    step -= 4 * table.facts["nranks"][series] * table.facts["p2p"][series]
    after = np.append(seq[1:], 0)
    after[runs.lasts] = seq[runs.lasts]
    stray = (step > limits.SURE_SEQ_STEP) & (np.abs(after - before) < np.abs(after - seq))
    step[1:] *= ~stray[:-1]
    confirmed = step * ~stray
    confirmed[runs.lasts] = 0
    usual = np.maximum(state["seq_step"][known], runs.max(confirmed))
    waits[runs.lasts] = step[runs.lasts] // _STEP_MARGIN > usual
    waits &= step > limits.MAX_UNCONFIRMED_SEQ_STEP
    state["seq_step"][known] = np.maximum(usual, (step * ~waits)[runs.lasts])
    state["passed_seq"][known] = np.where(waits, before, seq)[runs.lasts]
    return stray, waits


def _too_long(records: Columns, table: SeriesTable) -> Array:
    """An operation starts when the one before it has ended, or together with it in a group."""
    ts, exec_us, state = records["ts"], records["exec_us"], table.state
    runs = Runs(changes(records["series"]))
    known = records["series"][runs.starts]
    too_long: Array = exec_us > limits.DURATION_SLACK_US
    if too_long.any():
        first_us = ts[runs.starts] - limits.MAX_FIRST_EXEC_US
        saved_us = state["passed_start_us"][known]
        earliest_us = runs.previous(ts - exec_us, np.where(saved_us == 0, first_us, saved_us))
        too_long &= ts - exec_us < earliest_us - limits.DURATION_SLACK_US
    state["passed_start_us"][known] = (ts - exec_us * ~too_long)[runs.lasts]
    return too_long


def _too_short(records: Columns, table: SeriesTable) -> Array:
    """The plugin writes 0 where it could not time an operation. That rank would seem to come last."""
    too_short: Array = records["bytes"] >= records["exec_us"] * limits.MAX_BYTES_PER_US
    if too_short.any():
        facts = take(table.facts, records["series"])
        # Other operations may end before their data has arrived, and the CPU's timing is too coarse.
        exact = facts["synchronous"] & ~records["cpu_timed"]
        too_short &= (facts["nranks"] > 1) & (exact | (records["exec_us"] == 0))
    return too_short


def _strangers(new: Array, table: SeriesTable) -> list[int]:
    """The series that would add a GPU on the word of one record, where its file has another in that place."""
    counts, comms = table.state["records"], table.facts["comm"]
    if not len(lone := new[counts[new] == 1]):
        return []
    usual = np.flatnonzero((counts >= _RIVAL_RECORDS) & np.isin(comms, comms[lone]))
    lone = lone[np.isin(comms[lone], comms[usual])]
    rivals = [table.series[number] for number in usual] if len(lone) else []
    members = {(each.process, each.comm, each.rank) for each in rivals}
    places = {(each.file_id, each.comm, part) for each in rivals for part in (each.process, each.rank)}
    return [
        number
        for number in lone.tolist()
        if ((each := table.series[number]).process, each.comm, each.rank) not in members
        and not places.isdisjoint((each.file_id, each.comm, part) for part in (each.process, each.rank))
    ]
