"""The first half of `run` on finished files: all before the judge, in a second process where that is safe.

Threads would not do: both halves make many short numpy calls, and would mostly hand the GIL back and forth.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, NoReturn

import msgspec

from laterank.model.batches import Batch, Frames, Output
from laterank.model.errors import BadInput, LaterankError
from laterank.producers.tail.tailer import Tailer
from laterank.runtime.process import die_with_parent
from laterank.stream.decode_and_window import DecodeAndWindow
from laterank.stream.match.stage import MatchStage
from laterank.stream.stage_options import StageOptions
from laterank.transport.worker_messages import from_streams, slim, to_streams

_PIPE_BYTES = 1 << 20
# A call of the stages costs as much as a megabyte of text, so each takes up to this many polls.
_POLLS_IN_A_CALL = 4
# How many outputs, of about 12 MB each, may queue while the store is created or many windows are judged.
_MOST_AHEAD = 4


class Status(msgspec.Struct):
    """How far the files have been read."""

    jobs: list[str] = []
    bytes_read: int = 0
    bytes_total: int = 0
    finished: bool = False
    # Each file that was not read in full, once finished.
    problems: list[str] = []


Polls = Generator[tuple[Status, Output], None, None]


def read_frames(tailer: Tailer) -> Iterator[Frames]:
    """The first calls are short, so that the second process starts early."""
    polls = 0
    while not tailer.finished:
        polls = min(polls + 1, _POLLS_IN_A_CALL)
        drafts = [tailer.poll_draft() for _ in range(polls) if not tailer.finished]
        now_ms = time.time_ns() // 1_000_000
        yield Frames([(now_ms, draft) for draft in drafts], now_ms)


def decoded(tailer: Tailer, options: StageOptions) -> Polls:
    """Matching is done here too, since only its sums then go to the other process, and not its records."""
    decode, match = DecodeAndWindow(0, 1, options), MatchStage(0, 1, options, sources_known=True)
    jobs: dict[str, None] = {}
    for frames in read_frames(tailer):
        if tailer.finished and not tailer.found_nccl:
            raise BadInput(tailer.no_data_message())
        jobs |= dict.fromkeys(each.job for _, draft in frames.appended for each in draft.header.watermarks)
        status = Status([], tailer.bytes_read, tailer.bytes_total, tailer.finished)
        if tailer.finished:
            status.jobs, status.problems = list(jobs), tailer.problems
        output = decode.process(frames)
        yield status, Output(output.rows, match.process(output.forward[0]).forward)


def in_second_process(polls: Polls) -> Polls:
    """Yields the same polls from a forked child. This process's copy of the tailer stops advancing."""
    # Fork only if it helps: debug logs need no judging, and one poll cannot run in parallel.
    for status, output in polls:
        yield status, output
        if status.finished:
            return
        if "collectives" in output.rows:
            break
    # A child would inherit the locks that other threads hold, and the engine has many threads.
    if sys.platform != "linux" or threading.active_count() > 1 or "chdb" in sys.modules:
        yield from polls
        return
    source, target = os.pipe()
    with contextlib.suppress(OSError):  # A user's quota of pipe memory may be spent.
        fcntl.fcntl(target, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    parent = os.getpid()
    if not (child := os.fork()):
        die_with_parent(parent)
        os.close(source)
        _serve(polls, os.fdopen(target, "wb"))
    os.close(target)
    try:
        with os.fdopen(source, "rb") as pipe:
            yield from _receive(pipe)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _serve(polls: Polls, pipe: BinaryIO) -> NoReturn:
    """Sends each poll, or the BadInput that ended them. Only our own parent reads the pipe."""

    def write(message: object) -> None:
        pickle.dump(message, pipe, protocol=5)  # This one writes large buffers without a copy.
        pipe.flush()

    try:
        with ThreadPoolExecutor(1, "pipe") as writer:
            writing: deque[Future[None]] = deque()
            try:
                for status, output in polls:
                    onward = {
                        at: (each.progress, to_streams(each.tables)) for at, each in output.forward.items()
                    }
                    message = status, to_streams(slim(output.rows)), onward
                    writing.append(writer.submit(write, message))
                    if len(writing) > _MOST_AHEAD:
                        writing.popleft().result()
            except BadInput as error:
                writer.submit(write, error)
    except (BrokenPipeError, KeyboardInterrupt):
        pass  # The parent has ended, or is about to.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _receive(pipe: BinaryIO) -> Polls:
    status = Status()
    while not status.finished:
        try:
            message = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise LaterankError(
                "the process that read the files ended early, perhaps for lack of memory. Run this again."
            ) from None
        if isinstance(message, BadInput):
            raise message
        status, rows, onward = message
        batches = {at: Batch(0, progress, from_streams(tables)) for at, (progress, tables) in onward.items()}
        yield status, Output(from_streams(rows), batches)
