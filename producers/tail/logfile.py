"""One file that is being read: its position, its state, and the time up to which its records are read."""

from dataclasses import dataclass, field
from typing import Any

from laterank.formats.dedicated_files import dedicated_file
from laterank.formats.unpack import NotText, Unreadable
from laterank.model.wording import size
from laterank.producers.filter.extract import Extracted, Extractor
from laterank.producers.identity.process_table import Writer
from laterank.producers.tail.byte_sources import FileSource, PipeSource, Rewritten
from laterank.producers.tail.sparse_files import MIN_FREED_BYTES

# A file that has not grown for this long is idle: it no longer delays its job's watermark.
IDLE_AFTER_S = 10.0
# NFS can show NUL bytes where a write has not arrived yet. They get this long to turn into text.
HOLE_WAIT_S = 5.0
# A last line that has no line feed but looks whole is shipped after this long.
_WHOLE_LINE_WAIT_S = 2.0
_CLOSE_AFTER_S = 60.0
# Compressed input is read in smaller slices, since it grows by about this much.
_EXPANSION = 8


@dataclass
class Origin:
    """The job that a file belongs to, decided when its first NCCL text is read."""

    job: str
    labels: dict[str, str] = field(default_factory=dict)
    # Every writer of the file was seen on this machine.
    local: bool = False


class LogFile:
    def __init__(
        self, source: FileSource | PipeSource, own_host: str | None, sample: float, now_s: float
    ) -> None:
        self.source = source
        self._own_host, self._sample = own_host, sample
        self.first_mtime_s = source.mtime_s
        self.checked_s = now_s
        # Never in the future of this machine's clock, even if a file server's clock is ahead.
        self.grew_s = self._last_record_s = min(source.mtime_s, now_s)
        # Has, or may have, unread data.
        self.pending = True
        # No longer under a watched path.
        self.gone = False
        self.error: OSError | None = None
        # The tailer's count of polls when it last read this file, or found that it had nothing to read.
        self.served_poll = 0
        # What Slurm's prolog noted for the file's folder. None until that has been looked for.
        self.folder_labels: dict[str, str] | None = None
        self._earlier_lost_bytes = 0
        self._reset(expected_hole_bytes=0)

    def _reset(self, expected_hole_bytes: int) -> None:
        self._extractor = Extractor(self.source.path, self._own_host, self._sample)
        self.origin: Origin | None = None
        self.writers: set[Writer] = set()
        self.opened = False
        self.refusal: Unreadable | None = None
        self._finished = False
        self._hole_since_s: float | None = None
        self._expected_hole_bytes = expected_hole_bytes
        # The file's size when the text read so far was last verified to be unchanged.
        self._known_bytes = 0
        # The part that an agent with --reclaim freed before this reader came to it.
        self._freed = range(0)
        self._ships_head = True

    def state(self) -> dict[str, Any]:
        assert isinstance(self.source, FileSource)
        return self.source.state() | {
            "path": self.source.path,
            "key": self.source.key,
            "drained": self._finished and not self.pending and not self.refusal and not self.error,
            "unread_bytes": self.unread_bytes,
            "origin": self.origin and vars(self.origin),
            "writers": sorted(self.writers),
            "expected_hole_bytes": self._expected_hole_bytes,
            "lost_bytes": self.lost_bytes,
            "earlier_lost_bytes": self._earlier_lost_bytes,
            "text": self._extractor.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        assert isinstance(self.source, FileSource)
        self._extractor = Extractor(self.source.path, self._own_host, self._sample, state["text"])
        touched = self.source.restore(state, self._extractor.resume_at)
        self._finished = state["drained"] and not touched
        self.pending = not self._finished
        self.origin = state["origin"] and Origin(**state["origin"])
        self.writers = {(host, pid) for host, pid in state["writers"]}
        self._expected_hole_bytes = state["expected_hole_bytes"]
        self._earlier_lost_bytes = state["earlier_lost_bytes"]
        self._known_bytes = self.source.reached + state["unread_bytes"]
        self.opened = self._finished

    @property
    def last_ts_us(self) -> int | None:
        return self._extractor.progress.last_ts_us

    @property
    def unread_bytes(self) -> int:
        unread = self.pending or self.error or self.waits_on_hole
        return max(0, self.source.size_bytes - self.source.reached) if unread else 0

    @property
    def silent_s(self) -> float:
        """How long the file had gone without a new record when it was last checked."""
        return self.checked_s - self._last_record_s

    @property
    def waits_on_hole(self) -> bool:
        return self._hole_since_s is not None

    @property
    def lost_bytes(self) -> int:
        return self._earlier_lost_bytes + self._hole_bytes()

    def _hole_bytes(self) -> int:
        progress = self._extractor.progress
        return max(0, progress.hole_bytes - self._expected_hole_bytes) if progress.has_nccl else 0

    def problem(self) -> str | None:
        if self.error:
            return f"it cannot be read: {self.error.strerror}"
        if self.refusal:
            return str(self.refusal)
        if self.unreadable:
            return "its compressed data stops short, and was read that far. Copy it again"
        if self._hole_bytes():
            return "it has NUL bytes in place of some text. The rest was read"
        if self._freed:
            return (
                f"an agent with --reclaim has shipped and freed {size(len(self._freed))}. The rest was read"
            )
        return None

    @property
    def unreadable(self) -> bool:
        damaged = self._finished and self._extractor.unpacker.cut_short
        return bool(self.error or damaged or (self.refusal and not isinstance(self.refusal, NotText)))

    def check(self, now_s: float) -> None:
        """Checks whether the file has changed."""
        source = self.source
        try:
            if source.changed():
                # It grew between the two checks, which bounds what a skewed mtime can claim.
                mtime_s = source.mtime_s if isinstance(source, FileSource) else now_s
                self.grew_s = min(max(mtime_s, self.checked_s), now_s)
                self.pending = True
            elif self.error or self.waits_on_hole:
                self.pending = True
            elif not self.pending and now_s - self.grew_s > _CLOSE_AFTER_S:
                self.source.release()
        except OSError as error:
            self._fail(error)
        self.checked_s = now_s

    def read(self, want_bytes: int, now_s: float, following: bool, into: Extracted) -> int:
        """Reads a slice, and returns the bytes of work that it took."""
        source, unpacker = self.source, self._extractor.unpacker
        data, at_end = b"", False
        try:
            if self.refusal:
                source.peek(1)  # Only a rewrite makes it worth reading again.
                self.pending, self.error = False, None
                return 0
            self._pass_freed_part()
            if unpacker.needs_input:
                data, at_end = source.peek(
                    want_bytes // _EXPANSION if self.opened and not unpacker.plain else want_bytes
                )
            if data and self._finished and self._extractor.document_format:
                raise Rewritten  # A document that has grown is read again from its start.
        except Rewritten:
            self._restart(into)
            return 0
        except OSError as error:
            self._fail(error)
            return 0
        self.error, self.opened = None, True
        if self._freed and source.cursor < self._freed.start:
            data, at_end = data[: self._freed.start - source.cursor], False
            into = into if self._ships_head else Extracted()
        if following and (hole := self._fresh_hole(data, now_s)) is not None:
            data, at_end = data[:hole], True
        if source.cursor + len(data) > source.size_bytes:
            # It has grown since it was last checked, so its old mtime says nothing of these records.
            self.grew_s = self.checked_s = now_s
        source.advance(data)
        last_ts_us = self.last_ts_us
        self._known_bytes = source.size_bytes
        self._finished &= not data
        try:
            text_bytes = self._extractor.feed(data, want_bytes, at_end, into)
        except Unreadable as refusal:
            self.refusal, self.pending, self._hole_since_s = refusal.with_traceback(None), False, None
            self.source.release()
            return len(data)
        if self.last_ts_us != last_ts_us:
            self._last_record_s = self.grew_s
        self.pending = not (at_end and unpacker.needs_input)
        return max(len(data), text_bytes)

    def finish(self, into: Extracted) -> None:
        """Ships a last line that has no line feed. If it is completed later, it is shipped again."""
        if not self._finished and not self.refusal and not self.error:
            self._extractor.finish(into)
            self._finished = True
            self._last_record_s = self.grew_s if into.pieces else self._last_record_s

    def is_ready_to_finish(self, now_s: float) -> bool:
        if self._finished or self.pending or self.refusal or self.error or self.waits_on_hole:
            return False
        if isinstance(self.source, PipeSource) and self.source.closed:
            return True
        return now_s - self.grew_s > _WHOLE_LINE_WAIT_S and self._extractor.last_line_looks_whole()

    def is_mid_line(self, now_s: float) -> bool:
        """Whether the writer seems to be still writing the last line."""
        fresh = isinstance(self.source, FileSource) and now_s - self.grew_s <= IDLE_AFTER_S
        return fresh and not self._extractor.last_line_looks_whole()

    def complete_until_us(self, grace_s: float) -> int | None:
        """The time, by its writer's clock, before which all its records have been read."""
        last_ts_us = self.last_ts_us
        if last_ts_us is None or self.pending or self.waits_on_hole:
            return last_ts_us
        return last_ts_us + max(0, round((self.silent_s - grace_s) * 1e6))

    def _pass_freed_part(self) -> None:
        source = self.source
        if not isinstance(source, FileSource):
            return
        if not self.opened and source.size_bytes > MIN_FREED_BYTES and (kind := dedicated_file(source.path)):
            freed = source.find_freed(kind)
            if freed and source.cursor <= freed.start:
                # A few old records, and then none for hours, would look like a job that drops nearly all.
                self._freed, self._ships_head = freed, kind.head_is_context
        if self._freed and source.cursor == self._freed.start:
            source.cursor = self._freed.stop
            self._extractor.skip(len(self._freed))

    def _fail(self, error: OSError) -> None:
        # An open file that has failed, as on a stale NFS handle, may work again once reopened.
        if not isinstance(error, TimeoutError):
            self.source.release()
        self.error, self.pending, self.opened = error.with_traceback(None), False, True

    def _restart(self, into: Extracted) -> None:
        assert isinstance(self.source, FileSource)
        self.error = None
        self.finish(into)
        unread_bytes = max(0, self._known_bytes - self.source.reached) if self.origin else 0
        self._earlier_lost_bytes = self.lost_bytes + unread_bytes
        # NCCL does not append, so after a truncation from outside, a hole stands for the earlier text.
        self._reset(expected_hole_bytes=self._known_bytes)
        self.source.rewind()

    def _fresh_hole(self, data: bytes, now_s: float) -> int | None:
        """Where to stop reading, for now, because of NUL bytes that may yet become text."""
        plain = self._extractor.unpacker.plain
        at_start = self.source.cursor == 0 and not self._expected_hole_bytes
        hole = data.find(b"\0") if plain else data.find(b"\0" * 16) if at_start else -1
        if (
            hole < 0
            or self._extractor.document_format
            or isinstance(self.source, PipeSource)
            or self.source.cursor + hole < self._expected_hole_bytes
        ):
            self._hole_since_s = None
            return None
        if self._hole_since_s is None and now_s - self.grew_s < IDLE_AFTER_S and not self._extractor.in_hole:
            self._hole_since_s = now_s
        if self._hole_since_s is not None and now_s - self._hole_since_s < HOLE_WAIT_S:
            return hole
        self._hole_since_s = None
        return None
