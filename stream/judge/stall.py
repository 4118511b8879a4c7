"""The verdicts `stalled` and `failed`, for attempts with Inspector records."""

import msgspec
import numpy as np

from laterank.model.hang_facts import Fact, Fault, Lag, When
from laterank.stream.hangs.chronology import time_near
from laterank.stream.hangs.dossier import outlived
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.reasoning import BRIEF_WITH_EQUAL_COUNTS, explain
from laterank.stream.judge.attempt_state import AttemptState
from laterank.stream.judge.detector import (
    CaughtUp,
    Detector,
    Event,
    RecordsArrived,
    TroubleReported,
    WindowClosed,
)
from laterank.stream.judge.frozen_counts import FrozenCounts
from laterank.stream.judge.hang_evidence import finding_of, report, whos_of
from laterank.stream.judge.laggards import furthest_behind
from laterank.stream.judge.life import CAUSE
from laterank.stream.judge.pauses import Pause, Pauses
from laterank.stream.stage_options import StageOptions

# Logs give local time, so a time further than this from the last record is taken to be in another zone.
_LONGEST_TIMEOUT_US = 3_500_000_000
# Kernels that are aborted after a report end, and are recorded, within this time.
_AFTERMATH_US = 5_000_000
# A job that writes records for this long runs, even if some GPU's agent is down.
_SURELY_RUNNING_US = 60_000_000
# Frozen counts mean no hang while records still come.
_LEAST_SILENCE_US = 15_000_000
# RAS is asked several times in this time.
_MOVED_LATELY_US = 30_000_000
# A rank also seems to be behind if its last records were lost.
_LEAST_COVERAGE = 0.99


class Stall(Detector):
    """Turns records, silence and reports into the signals of the attempt's life."""

    pauses: Pauses = msgspec.field(default_factory=Pauses)
    # While the attempt is stopped: the time that a record must pass to show that it goes on, and the
    # first record that has.
    stopped_us: int = 0
    resumed_us: int | None = None
    # The open incident has yet to page.
    may_be_pause: bool = False
    # And RAS's counts are equal, so it may yet count as one of the job's usual pauses.
    counts_are_equal: bool = msgspec.field(default=False, name="by_gpus")

    def review(self, attempt: AttemptState, event: Event, options: StageOptions) -> None:
        match event:
            case RecordsArrived():
                self._note_pause(attempt, event.first_us, options)
            case WindowClosed() if attempt.life.state != "running":
                self._check_progress(attempt)
            case CaughtUp():
                self._check_silence(attempt, event, options)
            case TroubleReported():
                self._take_reports(attempt, event.facts)

    def _note_pause(self, attempt: AttemptState, first_us: int, options: StageOptions) -> None:
        length_us = first_us - attempt.last_us
        if length_us > options.window_us and attempt.liveness.suspended_us <= attempt.last_us:
            # Nobody watched a long pause in a finished file, but it would have been a stall.
            was_stall = length_us >= self._patience_us(attempt, options)
            was_stall |= attempt.life.is_stopped and not self.counts_are_equal
            self.pauses.add(Pause(attempt.last_us, first_us, was_stall))
        if attempt.life.is_stopped and self.resumed_us is None and first_us > self.stopped_us:
            self.resumed_us = first_us
            if incident := attempt.incidents.active.get(CAUSE):
                attempt.incidents.charge(attempt.moment(first_us))
                incident.score = 0

    def _check_progress(self, attempt: AttemptState) -> None:
        """Some GPUs write on for a while after one has stopped, and all do when their kernels are aborted."""
        if attempt.life.is_stopped:
            liveness, layout = attempt.liveness, attempt.layout
            all_are_back = (
                (liveness.recorded_us(layout) > self.stopped_us) | liveness.departed(layout)
            ).all()
            lasting_us = max(_SURELY_RUNNING_US, 3 * attempt.scorer.step_us)
            if self.resumed_us is None or not (
                all_are_back or attempt.last_us - self.resumed_us > lasting_us
            ):
                return
        attempt.signal("progress", attempt.closed_us)

    def _patience_us(self, attempt: AttemptState, options: StageOptions) -> int:
        return self.pauses.patience_us(max(options.stall_after_s * 1e6, 3 * attempt.scorer.step_us))

    def _check_silence(self, attempt: AttemptState, event: CaughtUp, options: StageOptions) -> None:
        silent_us, frozen = event.watermark_us - attempt.last_us, event.frozen
        if silent_us < min(_LEAST_SILENCE_US, options.stall_after_s * 1e6):
            return
        if attempt.liveness.is_suspended and not attempt.life.is_stopped:
            if silent_us >= options.stall_after_s * 1e6:
                attempt.missing = "The job's processes are suspended."
                attempt.signal("lost", event.watermark_us)
            return
        due_us = max(attempt.last_us, attempt.liveness.suspended_us) + self._patience_us(attempt, options)
        # Only processes that live answer RAS.
        answers = frozen is not None and frozen.answered_us >= due_us
        is_due = event.watermark_us >= due_us and (
            answers or attempt.liveness.lived_until(attempt.layout, due_us)
        )
        # When the plugin's disk is full, records stop while RAS shows the job running on.
        is_due &= not (frozen and frozen.moved_us > event.watermark_us - _MOVED_LATELY_US)
        is_brief = silent_us < options.stall_after_s * 1e6
        if attempt.life.state == "hung" and (is_brief or not self.may_be_pause):
            self._charge(attempt, event)
        elif frozen and frozen.shows_hang(options, attempt.scorer.step_us):
            frozen.was_stall = True
            self._declare_hang(attempt, event.facts(), event.watermark_us, brief=is_brief)
        elif is_due:
            self._declare_hang(attempt, event.facts(), due_us)
        elif attempt.life.state == "hung" and self.counts_are_equal:
            self._charge(attempt, event)
        elif frozen and frozen.gpu_hang(options, attempt.scorer.step_us):
            # The page is left to the records' silence, which knows the job's usual pauses.
            self._declare_hang(attempt, event.facts(), event.watermark_us, brief=True, by_gpus=True)
        elif frozen and self._stopped_unevenly(attempt, frozen, silent_us, options):
            self._declare_hang(attempt, event.facts(), event.watermark_us, by_records=True)
        elif event.watermark_us >= due_us + options.source_timeout_s * 1e6:
            attempt.missing = "The records have stopped, and no agent sees the job hang or end."
            attempt.signal("lost", due_us)

    def _stopped_unevenly(
        self, attempt: AttemptState, frozen: FrozenCounts, silent_us: int, options: StageOptions
    ) -> bool:
        """A pause comes between two steps, where all ranks have got equally far."""
        activity, step_us = attempt.activity, attempt.scorer.step_us
        return (
            step_us > 0
            and silent_us >= self.pauses.patience_us(max(options.frozen_after_s * 1e6, 3 * step_us))
            and frozen.may_hang_uncounted(options, step_us)
            and activity.coverage(attempt.layout) >= _LEAST_COVERAGE
            and bool(furthest_behind(attempt.layout, activity.series["last_seq"]))
        )

    def _charge(self, attempt: AttemptState, event: CaughtUp) -> None:
        """A hang costs GPU time for as long as the processes are seen to live."""
        incidents = attempt.incidents
        alive_us = min(event.watermark_us, attempt.seen_us(event.frozen))
        if (incident := incidents.active.get(CAUSE)) is None:
            return
        self.resumed_us, incident.score = None, 1.0
        incidents.charge(attempt.moment(alive_us))
        if incidents.is_due(CAUSE, alive_us):
            incidents.refresh(CAUSE, None, attempt.moment(alive_us))

    def _declare_hang(
        self,
        attempt: AttemptState,
        facts: list[Fact],
        now_us: int,
        brief: bool = False,
        by_gpus: bool = False,
        by_records: bool = False,
    ) -> None:
        if found := _explain(attempt, facts, stalled=True, brief=brief, by_gpus=by_gpus):
            # A death that leaves the others waiting has not ended the job, and somebody must.
            found.verdict = "stalled"
            if by_records:
                found.may_be_pause = True
                found.details.append(BRIEF_WITH_EQUAL_COUNTS)
            _report(attempt, found, attempt.last_us, now_us)
            self.stopped_us, self.resumed_us, self.may_be_pause = attempt.last_us, None, found.may_be_pause
            self.counts_are_equal = found.by_gpus or by_records

    def _take_reports(self, attempt: AttemptState, facts: list[Fact]) -> None:
        if not (found := _explain(attempt, facts, stalled=False)):
            return
        reported_us = (found.when and time_near(found.when, attempt.last_us)) or 0
        pause = self.pauses.around(reported_us) if found.timed_out and not attempt.life.is_stopped else None
        if pause and attempt.last_us - pause.end_us > _AFTERMATH_US:
            # The report was read after the records that show how the job went on.
            _report(attempt, found, pause.start_us, reported_us)
            attempt.incidents.charge(attempt.moment(pause.end_us))
            attempt.signal("progress", pause.end_us)
            return
        is_near = 0 < reported_us - attempt.last_us < _LONGEST_TIMEOUT_US
        now_us = reported_us if is_near else attempt.last_us
        _report(attempt, found, attempt.last_us, now_us)
        self.stopped_us, self.resumed_us, self.counts_are_equal = now_us + _AFTERMATH_US, None, False


def _explain(
    attempt: AttemptState, facts: list[Fact], *, stalled: bool, brief: bool = False, by_gpus: bool = False
) -> Explanation | None:
    stale = set(outlived(facts, attempt.last_us))
    facts = [fact for fact in facts if fact not in stale]
    return explain(facts + _from_records(attempt, stalled), stalled=stalled, brief=brief, by_gpus=by_gpus)


def _report(attempt: AttemptState, found: Explanation, onset_us: int, now_us: int) -> None:
    finding = finding_of(found, [gpu.place for gpu in attempt.layout.gpus], onset_us, now_us)
    report(attempt.life, attempt.incidents, finding, attempt.moment(now_us))


def _from_records(attempt: AttemptState, with_exits: bool) -> list[Fact]:
    """After a report, exits are left out: the ranks that waited are the first to go."""
    layout, when = attempt.layout, When(attempt.last_us)
    whos = whos_of(layout)
    departed = attempt.liveness.departed(layout)
    exited = np.flatnonzero(attempt.liveness.gpus["exited"] & ~departed & with_exits).tolist()
    facts: list[Fact] = [Fault(whos[gpu], when, "dead") for gpu in exited]
    fewest = furthest_behind(layout, attempt.activity.series["last_seq"])
    return facts + [Lag(whos[gpu], when, "records") for gpu in fewest if not departed[gpu]]
