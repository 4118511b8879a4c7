"""The second half of `run` on finished files: the judge, in a second process where that is safe.

Threads would not do: both halves make many short numpy calls, and would mostly hand the GIL back and forth.
The records stay in the first process, which stores them. Only their sums go through the pipe.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, NoReturn

from laterank.local.polls import Poll, Status
from laterank.model.batches import Batch, Output, from_streams, join_rows, to_streams
from laterank.model.errors import LaterankError
from laterank.model.tables import Rows
from laterank.runtime.process import die_with_parent
from laterank.stream.stage_protocol import Stage

_PIPE_BYTES = 1 << 20
# How many batches may queue while many windows are judged.
_MOST_AHEAD = 8


def judge_here(judge: Stage[Batch], matched: Output) -> Rows:
    """Judges in this process, and returns the judge's rows with those of the stages before."""
    return join_rows([matched.rows, *(judge.process(batch).rows for batch in matched.forward.values())])


def judged(polls: Iterable[Poll], judge: Stage[Batch]) -> Generator[tuple[Status, Rows], None, None]:
    """The rows of all stages. The judge's may come some polls later than the records behind them."""
    polls, may_fork = iter(polls), True
    for status, matched in polls:
        yield status, judge_here(judge, matched)
        # Fork only if it helps: debug logs need no judging, and one poll cannot run in parallel.
        if may_fork and "collectives" in matched.rows and not status.finished:
            # A child would inherit the locks that other threads hold, and the engine has many threads.
            may_fork = sys.platform == "linux" and threading.active_count() == 1 and "chdb" not in sys.modules
            if may_fork:
                yield from _judged_in_child(polls, judge)


def _judged_in_child(polls: Iterator[Poll], judge: Stage[Batch]) -> Iterator[tuple[Status, Rows]]:
    # The child is ended first, which frees a thread that waits for its answer.
    with ThreadPoolExecutor(1, "judge") as asker, _forked(judge) as ask:
        asked: deque[Future[Rows]] = deque()
        for status, matched in polls:
            asked += (asker.submit(ask, batch) for batch in matched.forward.values())
            rows = [matched.rows]
            while asked and (asked[0].done() or len(asked) > _MOST_AHEAD or status.finished):
                rows.append(asked.popleft().result())
            yield status, join_rows(rows)


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    source, target = os.pipe()
    with contextlib.suppress(OSError):  # A user's quota of pipe memory may be spent.
        fcntl.fcntl(target, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return os.fdopen(source, "rb"), os.fdopen(target, "wb")


def _send(message: object, pipe: BinaryIO) -> None:
    pickle.dump(message, pipe, protocol=5)  # This one writes large buffers without a copy.
    pipe.flush()


@contextlib.contextmanager
def _forked(judge: Stage[Batch]) -> Iterator[Callable[[Batch], Rows]]:
    """Gives a function that has the child's copy of the judge take a batch."""
    (childs_source, target), (source, childs_target), parent = _pipe(), _pipe(), os.getpid()
    if not (child := os.fork()):
        die_with_parent(parent)
        _serve(judge, childs_source, childs_target)
    childs_source.close()
    childs_target.close()

    def ask(batch: Batch) -> Rows:
        try:
            _send((batch.progress, to_streams(batch.tables)), target)
            return from_streams(pickle.load(source))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise LaterankError(
                "the process that scored the records ended early, perhaps for lack of memory. Run this again."
            ) from None

    try:
        yield ask
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        source.close()
        with contextlib.suppress(BrokenPipeError):
            target.close()


def _serve(judge: Stage[Batch], source: BinaryIO, target: BinaryIO) -> NoReturn:
    """Only our own parent writes to the pipe, and it kills this process when it has no more to ask."""
    try:
        while True:
            progress, tables = pickle.load(source)
            _send(to_streams(judge.process(Batch(0, progress, from_streams(tables))).rows), target)
    except KeyboardInterrupt:
        pass  # The parent is about to end too.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
