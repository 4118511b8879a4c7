"""The first half of `run` on finished files: reading them, and the stages before the judge."""

import time
from collections.abc import Iterator

import msgspec

from laterank.model.batches import Frames, Output
from laterank.model.errors import BadInput
from laterank.producers.tail.tailer import Tailer
from laterank.stream.decode_and_window import DecodeAndWindow
from laterank.stream.match.stage import MatchStage
from laterank.stream.stage_options import StageOptions

# A call of the stages costs as much as a megabyte of text, so each takes up to this many polls.
_POLLS_IN_A_CALL = 4


class Status(msgspec.Struct):
    """How far the files have been read."""

    jobs: list[str] = []
    bytes_read: int = 0
    bytes_total: int = 0
    finished: bool = False
    # Each file that was not read in full, once finished.
    problems: list[str] = []


Poll = tuple[Status, Output]


def read_frames(tailer: Tailer) -> Iterator[Frames]:
    """The first calls are short, so that the second process starts early."""
    polls = 0
    while not tailer.finished:
        polls = min(polls + 1, _POLLS_IN_A_CALL)
        drafts = [tailer.poll_draft() for _ in range(polls) if not tailer.finished]
        now_ms = time.time_ns() // 1_000_000
        yield Frames([(now_ms, draft) for draft in drafts], now_ms)


def matched(tailer: Tailer, options: StageOptions) -> Iterator[Poll]:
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
