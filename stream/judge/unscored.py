"""The records of a job that are not believed: finds those dated ahead, and says whose are left out, and why.

To one agent, a clock that is set forward looks like a suspension. Only the whole job tells them apart: after
a suspension come new collectives, and from a wrong clock those that the other ranks finished long ago.
"""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from laterank.model.wording import listed
from laterank.stream.columns import Columns, length, take
from laterank.stream.job_facts import SYNCHRONOUS_OPS, Place, Series
from laterank.stream.judge.attempt import Attempt
from laterank.stream.judge.attempts import Attempts
from laterank.stream.judge.constants import SILENT_STEPS, SILENT_US
from laterank.stream.judge.logged import Process
from laterank.stream.judge.results import Results
from laterank.stream.stage_options import StageOptions
from laterank.stream.window.screening import MOST_EVENTS, REASONS, event_row

_AHEAD = "ahead"


class Unscored(msgspec.Struct):
    # A key of REASONS, for one process of each host and cause.
    causes: dict[Process, str] = {}
    # Those that were found here, and have no row in `events` yet.
    unreported: list[Place] = []

    def add(self, causes: Sequence[tuple[Process, str]]) -> None:
        self.causes |= causes if len(self.causes) < MOST_EVENTS else ()

    def sift(self, rows: Columns, attempts: Attempts, options: StageOptions) -> Columns:
        """Takes one window's rows, and returns those that may be judged."""
        now_us = int(rows["first_us"].min())
        doubtful = [
            (number, attempt, now_us - wait_us)
            for number, attempt in enumerate(attempts.running)
            if (wait_us := _wait_us(attempt, now_us, options))
        ]
        if not doubtful:
            return rows
        (owners, numbers), kept = attempts.find(rows["series"]), np.ones(length(rows), bool)
        keys = {row: int(rows["series"][row]) for row in np.flatnonzero(owners < 0).tolist()}
        new = {row: attempts.announced[key] for row, key in keys.items() if key in attempts.announced}
        for number, attempt, since_us in doubtful:
            own = np.flatnonzero(owners == number).tolist()
            # A process's first window may hold none of the communicators that it shares with other hosts.
            joining = [each for each in attempts.announced.values() if each.comm in attempt.layout.members]
            heard = _with_new({row: attempt.layout.series[numbers[row]] for row in own}, new, joining)
            seqs = [(series, int(rows["last_seq"][row])) for row, series in heard.items()]
            if heard and _are_dated_ahead(seqs, joining, attempt, since_us):
                kept[list(heard)] = False
                attempt.late_records += int(rows["ops"][list(heard)].sum())
                self.note_ahead(heard.values())
                self.explain(attempt, attempts)
        return take(rows, kept)

    def note_ahead(self, ahead: Iterable[Series]) -> None:
        # A host's lowest pid stands for it, whichever stage finds it.
        by_host = {each.place.host: each.place for each in sorted(ahead, key=lambda each: -each.place.pid)}
        known = {host for (host, _), cause in self.causes.items() if cause == _AHEAD}
        for host in sorted(by_host.keys() - known):
            self.unreported.append(by_host[host])
            self.causes[host, by_host[host].pid] = _AHEAD

    def report(self, job: str, clock_ms: int, results: Results) -> None:
        for place in self.unreported:
            results.add_event(event_row(job, place, _AHEAD, clock_ms * 1000))
        self.unreported = []

    def explain(self, attempt: Attempt, attempts: Attempts) -> None:
        """Where ranks are missing because their records are not believed, says so in place of the usual."""
        layout = attempt.layout
        if not (self.causes and attempt.missing and (layout.unseen_ranks or attempt.absent_gpus)):
            return

        def is_missed(process: Process, cause: str) -> bool:
            if gpus := layout.processes.get(process):
                return cause == _AHEAD or gpus[0] in attempt.absent_gpus
            is_anothers = any(process in each.layout.processes for each in attempts.running)
            return layout.unseen_ranks > 0 and not is_anothers

        if missed := [(cause, each[0]) for each, cause in self.causes.items() if is_missed(each, cause)]:
            attempt.missing = _in_words(missed)

    def reason(self) -> str | None:
        """For a job of which no record was believed."""
        return _in_words([(cause, host) for (host, _), cause in self.causes.items()]) if self.causes else None

    def forget(self, attempt: Attempt) -> None:
        """At its end. If it lacked ranks, any of the processes may have been its own."""
        layout = attempt.layout
        own = self.causes if layout.unseen_ranks else layout.processes
        self.causes = {process: cause for process, cause in self.causes.items() if process not in own}


def _in_words(missed: Sequence[tuple[str, str]]) -> str:
    """Takes causes with their hosts, and gives the first cause."""
    hosts = sorted({host for cause, host in missed if cause == missed[0][0]})
    return f"Records of {listed(hosts)} are not scored, because {REASONS[missed[0][0]]}."


def _wait_us(attempt: Attempt, now_us: int, options: StageOptions) -> float | None:
    """How long after the others a rank may write the same collective. None while there is no such silence."""
    steps_us = SILENT_STEPS * attempt.scorer.step_us
    # A clock that is merely ahead makes nobody absent, so skew needs no allowance here.
    if 2 * len(attempt.absent_gpus) >= len(attempt.layout.gpus):
        return max(steps_us, SILENT_US, options.dump_interval_s * 1e6)
    wait_us = max(steps_us, (options.max_skew_s + options.dump_interval_s) * 1e6)
    return wait_us if now_us - attempt.last_us > wait_us else None


def _with_new(heard: dict[int, Series], new: dict[int, Series], joining: list[Series]) -> dict[int, Series]:
    """Adds the rows of those new series whose process is in the attempt, or will join it."""
    processes = {each.process for each in (*heard.values(), *joining)}
    return heard | {row: each for row, each in new.items() if each.process in processes}


def _are_dated_ahead(
    heard: Sequence[tuple[Series, int]], joining: list[Series], attempt: Attempt, since_us: float
) -> bool:
    """Whether a few processes only catch up with others that have been silent since before that time.

    `joining` are the series that have been announced for the attempt's communicators, but not yet judged.
    """
    layout, speakers = attempt.layout, {series.process for series, _ in heard}
    # Half against half, only a process whose own dates have jumped is known to have the wrong clock.
    are_new = not speakers <= layout.processes.keys()
    if 2 * len(speakers) + are_new > len(speakers | layout.processes.keys()):
        return False
    facts, seqs = layout.of_series, attempt.activity.series["last_seq"]
    highest = np.full(facts["channel"].max() + 1, -1)
    np.maximum.at(highest, facts["channel"], seqs)
    lags = facts["synchronous"] & (seqs < highest[facts["channel"]])
    # The series of the GPUs that lag nowhere. They show how far the job has got, and when.
    leads = ~np.isin(facts["gpu"], facts["gpu"][lags])
    if not leads.any() or attempt.liveness.series["last_us"][leads].max() >= since_us:
        return False
    reached = {
        (layout.series[at].comm, layout.series[at].op): seqs[at]
        for at in np.flatnonzero(leads)
        if layout.series[at].op in SYNCHRONOUS_OPS
    }
    lags &= np.isin(facts["channel"], facts["channel"][leads])
    behind = {layout.series[at].process for at in np.flatnonzero(lags)}
    shared = [(series, seq) for series, seq in heard if (series.comm, series.op) in reached]
    # A rank that has had no record before. If another process holds it, this is a new run.
    behind |= {
        series.process
        for series in joining
        if (series.comm, series.op) in reached and (series.comm, series.rank) not in layout.holders
    }
    # One whose clock was ahead for a while has caught up by its later records, and now repeats earlier ones.
    behind |= {
        series.process
        for series, seq in shared
        if series.process in layout.processes and seq < reached[series.comm, series.op]
    }
    return speakers <= behind and all(seq <= reached[series.comm, series.op] for series, seq in shared)
