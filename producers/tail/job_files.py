"""One job's files: which to read next, and the watermark that says how far the job has been read."""

import heapq
import itertools
import math

from laterank.model.frames import END_US, Watermark
from laterank.producers.identity.names import host_in_file_name
from laterank.producers.identity.writers import Writers
from laterank.producers.tail.logfile import IDLE_AFTER_S, LogFile

# A followed job is retired this long after its writers' exit was reported, or after this long of silence
# with no writer known to be alive.
RETIRE_AFTER_EXIT_S = 3.0
RETIRE_AFTER_IDLE_S = 600.0
_REPORT_WRITERS_S = _ACTIVE_S = 2.0
# Several ranks' files may have been joined end to end, and time then starts over in the middle. The watermark
# waits for the end of such a file, unless that would make the stages hold more records than this.
_JOINED_BYTES = 1 << 30
_UNOPENED, _UNTIMED, _TIMED = range(3)

_Priority = tuple[int, float]


def _priority(file: LogFile) -> _Priority:
    """Debug logs, oldest first, go before Inspector files, since they bind ranks to GPUs."""
    if not file.opened:
        return _UNOPENED, 0
    return (_UNTIMED, file.first_mtime_s) if file.last_ts_us is None else (_TIMED, file.last_ts_us)


class Job:
    def __init__(self, name: str, writers: Writers) -> None:
        self.name = name
        self.writers = writers
        # Each file's priority in the read queue, or None if it has nothing to read.
        self.files: dict[LogFile, _Priority | None] = {}
        self.checked_s = 0.0
        self.grew_s = -math.inf
        # Watermarks are sent from the first NCCL text, before which the name is only a guess, up to END_US.
        self.announced = False
        self.retired = False
        self.read_bytes = 0
        self._maybe_joined: set[LogFile] = set()
        self._timed = False
        # Entries that no longer agree with `files` are dropped as they come to the top.
        self._queue: list[tuple[_Priority, int, LogFile]] = []
        self._turns = itertools.count()
        self._reported_s = self._alive_s = -math.inf
        self._exit_reported_s: float | None = None

    def update(self, file: LogFile) -> None:
        """Adds the file, or records a change in it."""
        priority = _priority(file) if file.pending else None
        if priority is not None and priority != self.files.get(file):
            heapq.heappush(self._queue, (priority, next(self._turns), file))
        self.files[file] = priority
        if priority and priority[0] == _TIMED and not host_in_file_name(file.source.path):
            self._maybe_joined.add(file)
        else:
            self._maybe_joined.discard(file)
        if file.origin:
            self.announced |= not self.retired
            self.grew_s = max(self.grew_s, file.grew_s)
            self._timed |= file.last_ts_us is not None

    def next_file(self) -> LogFile | None:
        while self._queue:
            priority, _, file = self._queue[0]
            if self.files.get(file) == priority:
                return file
            heapq.heappop(self._queue)
        return None

    def is_due(self, now_s: float, longest_interval_s: float) -> bool:
        """The longer a job has been quiet, with no writer known to be alive, the less often it is checked."""
        interval_s = min(self.checked_s - self.grew_s - _ACTIVE_S, longest_interval_s)
        return (
            not 0 <= now_s - self.checked_s < interval_s or bool(self.next_file()) or self.writers.any_alive()
        )

    def watermark_of_backlog(self) -> Watermark:
        """When not following, a file that was read to its end does not delay the watermark."""
        file = self.next_file()
        if file is None:
            return Watermark(job=self.name, event_us=END_US)
        kind = _priority(file)[0]
        if kind == _TIMED and not (self._maybe_joined and self.read_bytes < _JOINED_BYTES):
            return Watermark(job=self.name, event_us=min(file.last_ts_us or 0, END_US - 1))
        return Watermark(job=self.name, event_us=0 if self._timed or kind == _UNOPENED else None)

    def is_over(self, now_s: float) -> bool:
        if self.next_file():
            return False
        quiet_s = now_s - self.grew_s
        if self._exit_reported_s is not None:
            return min(quiet_s, now_s - self._exit_reported_s) >= RETIRE_AFTER_EXIT_S
        if self.writers.any_alive():
            self._alive_s = now_s
        silent = min(quiet_s, now_s - self._alive_s) > RETIRE_AFTER_IDLE_S
        return silent or not any(file.origin for file in self.files)

    def watermark_while_following(self, now_s: float, grace_s: float) -> Watermark:
        watermark = Watermark(job=self.name, event_us=self._event_us(grace_s))
        watermark.caught_up = not any(
            file.pending or file.waits_on_hole or (file.error and file.origin) for file in self.files
        )
        if self.retired or abs(now_s - self._reported_s) >= _REPORT_WRITERS_S:
            self._reported_s = now_s
            watermark.alive, watermark.exited = self.writers.having("alive"), self.writers.having("exited")
            watermark.suspended = self.writers.are_suspended()
            if not watermark.exited or len(watermark.exited) < len(self.writers.states):
                self._exit_reported_s = None
            elif self._exit_reported_s is None:
                self._exit_reported_s = now_s
        if self.retired:
            watermark.event_us, watermark.caught_up = END_US, False
        return watermark

    def revive(self) -> None:
        """New NCCL text has arrived, so the job has not ended after all."""
        self.announced, self.retired, self._exit_reported_s = True, False, None

    def _event_us(self, grace_s: float) -> int | None:
        holding: list[int] = []
        idle: list[int] = []
        for file in self.files:
            if file.pending and not file.opened:
                return 0
            if (until_us := file.complete_until_us(grace_s)) is not None:
                holds = file.pending or file.waits_on_hole or file.silent_s <= IDLE_AFTER_S
                (holding if holds else idle).append(until_us)
        # With every file idle the watermark still advances, which is how a stall is detected.
        event_us = min(holding) if holding else max(idle, default=None)
        # A corrupt timestamp must not read as the job's end.
        return event_us and min(event_us, END_US - 1)
