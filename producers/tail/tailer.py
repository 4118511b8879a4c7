"""Reads the watched files into frames: NCCL's text, and watermarks for how far each job has been read."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from laterank import __version__
from laterank.formats.limits import FIRST_TS_US
from laterank.model.errors import BadInput
from laterank.model.frames import END_US, Draft, Frame, Heartbeat, Watermark
from laterank.model.wording import listed, printable
from laterank.producers.disk import Disk
from laterank.producers.filter.extract import Extracted
from laterank.producers.tail.byte_sources import FileSource
from laterank.producers.tail.frame_builder import FrameBuilder
from laterank.producers.tail.job_files import Job
from laterank.producers.tail.known_files import KnownFiles
from laterank.producers.tail.logfile import IDLE_AFTER_S, LogFile
from laterank.producers.tail.reclaimer import Reclaimer
from laterank.producers.tail.source_options import SourceOptions

# When following, a hung folder is retried later. A single pass cannot retry, so it waits longer.
HUNG_AFTER_S, HUNG_IN_BACKLOG_AFTER_S = 5.0, 60.0
_HEARTBEAT_S = 4.0
# Lines that give no year, or no time, are dated by their file if that is older than this.
_OLD_FILE_S = 600.0
# One round of reads over all of a job's files takes about this many bytes, which keeps them in step.
_STEP_BYTES = 128 << 20
_FIRST_SLICE_BYTES, _MIN_SLICE_BYTES, _MAX_SLICE_BYTES = 8 << 10, 64 << 10, 512 << 10
# What a read costs even when it finds nothing.
_READ_COST_BYTES = 1 << 10
# A followed file that has waited this many polls is read out of turn.
_OVERDUE_POLLS = 4
# Where there are many files, idle jobs are checked less often.
_IDLE_CHECKS_PER_S, _LONGEST_IDLE_INTERVAL_S = 250, 4.0


class Tailer:
    """`state` is an earlier tailer's `state()`, or {} for the first of a series that will be resumed."""

    def __init__(
        self,
        paths: Sequence[Path],
        options: SourceOptions,
        *,
        follow: bool,
        state: dict[str, Any] | None = None,
        name: str | None = None,
        poll_bytes: int = 8 << 20,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._options, self._follow, self._poll_bytes, self._clock = options, follow, poll_bytes, clock
        self._resumable = state is not None
        self._roots = list(dict.fromkeys(os.path.abspath(path) for path in paths if str(path) != "-"))  # noqa: PTH100
        self._disk = Disk(self._roots, HUNG_AFTER_S if follow else HUNG_IN_BACKLOG_AFTER_S)
        self.known_files = KnownFiles(self._roots, options, self._disk, state or {})
        self.node = options.node or self.known_files.processes.hostname
        digest = xxhash.xxh3_64_hexdigest(
            os.fsencode(name or "\0".join([*sorted(self._roots), options.job or ""]))
        )
        self.agent = f"{self.node}-{digest[:8]}"
        self._frame_builder = FrameBuilder(self.agent, options)
        # Jobs with something to read, and jobs whose watermark is due; both in order, without repeats.
        self._busy: dict[Job, None] = {}
        self._watermarks_due: dict[Job, None] = {}
        self._polls = 0
        self._caught_up_s = clock()
        self._scanned_s = self._heartbeat_s = -math.inf
        self.finished = self.idle = self.found_nccl = False
        self.bytes_read = 0
        # Changes whenever `state()` may have.
        self.revision = 0
        if any(str(path) == "-" for path in paths):
            if sys.stdin is None or sys.stdin.isatty():
                raise BadInput(
                    "- means standard input, but nothing is piped to it. Pipe a log, or name a file."
                )
            self.known_files.add_standard_input(clock(), wait=not follow)
        if not follow:
            self._find_all()

    @property
    def bytes_total(self) -> int:
        return self.bytes_read + sum(file.unread_bytes for file in self.known_files.job_of)

    @property
    def lines_shipped(self) -> int:
        return self._frame_builder.lines

    @property
    def lag_s(self) -> float:
        """How long ago every file was last at its end."""
        return max(0.0, self._clock() - self._caught_up_s)

    @property
    def problems(self) -> list[str]:
        """Each file that was not read in full, with the cause."""
        return self.known_files.problems(faults=True) + self.known_files.problems(faults=False)

    def no_data_message(self) -> str:
        """What to say when no NCCL text has turned up."""
        place = listed(map(printable, self._roots), most=4) or "standard input"
        own = f" from {self.node}, which --own-files asks for," if self._options.own_files else ""
        problems = self.problems
        cause = f" {problems[0]}" if problems else ""
        return (
            f"found no NCCL data{own} in {place}.{cause} `laterank env` prints the settings that make a job "
            "write it, and `laterank doctor PATH` looks closer."
        )

    def state(self) -> dict[str, Any]:
        """JSON that resumes after the frames returned so far."""
        return self.known_files.state()

    def poll(self) -> list[Frame]:
        return [self.poll_draft().joined()]

    def poll_draft(self) -> Draft:
        now_s = self._clock()
        self._polls += 1
        self.idle = False
        self._disk.supervise(lambda: self._work(now_s))
        if self.idle:
            self._caught_up_s = now_s
        self.finished = self.idle and not self._follow
        watermarks = [watermark for job in self._watermarks_due if (watermark := self._watermark(job, now_s))]
        self._watermarks_due = {}
        due = self.finished or abs(now_s - self._heartbeat_s) >= _HEARTBEAT_S
        return self._frame_builder.draft(now_s, watermarks, self._heartbeat(now_s) if due else None)

    def keep_watch(self) -> None:
        """While frames cannot be sent, opens new files: what is deleted meanwhile can then still be read."""

        def work() -> None:
            self._scan(self._clock())
            for file in self.known_files.job_of:
                if file.pending and isinstance(file.source, FileSource):
                    file.source.hold()

        if self._follow:
            self._disk.supervise(work)

    def reclaim(self, reclaimer: Reclaimer) -> None:
        self._disk.supervise(lambda: reclaimer.reclaim(self.known_files.job_of))

    def close(self) -> None:
        self._disk.close()

    def _find_all(self) -> None:
        # A scan that meets a hung mount is abandoned, and the next skips it.
        while not self._disk.supervise(lambda: self.known_files.scan(self._clock())):
            pass
        for path, error in self.known_files.discovery.errors().items():
            if path in self._roots:
                raise BadInput(
                    f"cannot read {printable(path)}: {error.strerror}. Check the path and its permissions."
                )
        self._busy = dict.fromkeys(self.known_files.jobs.values())

    def _work(self, now_s: float) -> None:
        budget_bytes = self._poll_bytes
        if self._follow:
            # In a backlog polls come without a pause, and need not each look at every file.
            if not self._busy or abs(now_s - self._scanned_s) >= self._options.poll_interval_s:
                self._scan(now_s)
            budget_bytes -= self._read_overdue(now_s)
        while self._busy:
            job = next(iter(self._busy))
            self._watermarks_due[job] = None
            if (file := job.next_file()) is None:
                del self._busy[job]
            elif budget_bytes <= 0:
                return
            else:
                work_bytes = self._read(file, self._slice_bytes(job, file), now_s)
                job.read_bytes += work_bytes
                budget_bytes -= work_bytes + _READ_COST_BYTES
                if self._follow:
                    self._busy[job] = self._busy.pop(job)  # Jobs take turns. A backlog's go one at a time.
                elif not work_bytes and not isinstance(file.source, FileSource) and file.pending:
                    return
        self.idle = True

    def _slice_bytes(self, job: Job, file: LogFile) -> int:
        share_bytes = max(_STEP_BYTES // len(job.files), _MIN_SLICE_BYTES)
        slice_bytes = min(share_bytes, _MAX_SLICE_BYTES, self._poll_bytes // 2)
        if file.opened:
            return slice_bytes
        # A short first read finds where a file's times begin. A small file is not worth two reads.
        is_small = file.source.size_bytes < _MIN_SLICE_BYTES <= slice_bytes
        return _MIN_SLICE_BYTES if is_small else _FIRST_SLICE_BYTES

    def _scan(self, now_s: float) -> None:
        self._scanned_s = now_s
        known_files = self.known_files
        known_files.scan(now_s)
        idle_interval_s = min(len(known_files.job_of) / _IDLE_CHECKS_PER_S, _LONGEST_IDLE_INTERVAL_S)
        for job in list(known_files.jobs.values()):
            if job.is_due(now_s, idle_interval_s):
                self._check_job(job, now_s)

    def _check_job(self, job: Job, now_s: float) -> None:
        # Writers first: a process seen to have exited has written all that it ever will.
        job.writers.check(now_s)
        for file in list(job.files):
            if not file.pending:
                file.served_poll = self._polls
            file.check(now_s)
            if file.pending:
                job.update(file)
            elif file.gone and (
                now_s - file.grew_s > IDLE_AFTER_S or not self._disk.is_open(file.source.key)
            ):
                self._finish(file, now_s)
                self.known_files.drop(file)
            elif file.is_ready_to_finish(now_s):
                self._finish(file, now_s)
        if job.announced and not job.retired and job.is_over(now_s):
            for file in list(job.files):
                self._finish(file, now_s)
            job.retired = True
        job.checked_s = now_s
        self._watermarks_due[job] = None
        if job.next_file():
            self._busy[job] = None

    def _read_overdue(self, now_s: float) -> int:
        """Gives up to a quarter of a poll to the files that have waited longest, so that none starves."""
        waiting = [file for job in self._busy for file in job.files if file.pending and file.opened]
        share_bytes = max(self._poll_bytes // 4 // max(1, len(waiting)), _FIRST_SLICE_BYTES)
        spent_bytes = 0
        for file in sorted(waiting, key=lambda file: file.served_poll):
            if self._polls - file.served_poll <= _OVERDUE_POLLS or spent_bytes >= self._poll_bytes // 4:
                break
            spent_bytes += self._read(file, share_bytes, now_s) + _READ_COST_BYTES
        return spent_bytes

    def _read(self, file: LogFile, want_bytes: int, now_s: float) -> int:
        self.known_files.read_folder_labels(file)
        extracted = Extracted()
        reached, origin = file.source.reached, file.origin
        work_bytes = file.read(want_bytes, now_s, self._follow, extracted)
        file.served_poll = self._polls
        self.bytes_read += max(0, file.source.reached - reached)
        if origin and not file.origin:  # It was rewritten, and this is the end of its earlier text.
            self._frame_builder.add(extracted, origin, file.source.path, self._options.node)
            self._ship(file, Extracted(), now_s)
        else:
            self._ship(file, extracted, now_s)
        if not file.pending and not self._follow:
            # The next run ships a line that is still being written, whole.
            if not (self._resumable and file.is_mid_line(now_s)):
                self._finish(file, now_s)
            file.source.release()
        return work_bytes

    def _finish(self, file: LogFile, now_s: float) -> None:
        extracted = Extracted()
        file.finish(extracted)
        self._ship(file, extracted, now_s)

    def _ship(self, file: LogFile, extracted: Extracted, now_s: float) -> None:
        self.revision += 1
        has_text = bool(extracted.pieces or extracted.refusals)
        if has_text:
            origin = self.known_files.record_origin(file, extracted.writers, now_s)
            node = self.known_files.node_of(file)
            is_old = FIRST_TS_US / 1e6 < file.grew_s < now_s - _OLD_FILE_S
            self._frame_builder.add(
                extracted, origin, file.source.path, node, file.grew_s if is_old else None
            )
        job = self.known_files.place(file)
        self._watermarks_due[job] = None
        if has_text:
            job.revive()
        if file.pending:
            self._busy[job] = None

    def _watermark(self, job: Job, now_s: float) -> Watermark | None:
        self.found_nccl |= job.announced
        if not job.announced:
            watermark = None
        elif not self._follow:
            watermark = job.watermark_of_backlog()
        else:
            watermark = job.watermark_while_following(now_s, self._options.grace_s)
        if watermark and watermark.event_us == END_US:
            job.announced, job.retired = False, True
        if not job.files and not job.announced:
            self.known_files.jobs.pop(job.name, None)
        return watermark

    def _heartbeat(self, now_s: float) -> Heartbeat:
        self._heartbeat_s = now_s
        files = self.known_files.job_of
        errors = self.known_files.discovery.errors().values()
        return Heartbeat(
            node=self.node,
            version=__version__,
            lag_s=max(0.0, now_s - self._caught_up_s),
            files=sum(file.origin is not None for file in files),
            unreadable_files=sum(file.unreadable for file in files)
            + sum(not isinstance(error, FileNotFoundError) for error in errors),
            lost_bytes=self.known_files.lost_bytes,
            finished=self.finished,
            cluster=self._options.cluster,
            labels=self._options.labels,
        )
