"""`laterank run`'s work in one thread, with the CPU time of each stage. Prints them as JSON.

python -m bench.speed.tuned bench.speed.stages FILES_FOLDER NEW_DB_FOLDER JOB_REGEX
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from laterank.local.pipeline import INSERT_BYTES, pop_due
from laterank.local.polls import read_frames
from laterank.local.run_options import PipelineOptions
from laterank.producers.tail.tailer import Tailer
from laterank.store.client import open_store
from laterank.store.row_buffer import RowBuffer
from laterank.store.store_options import StoreOptions
from laterank.stream.decode_and_window import DecodeAndWindow
from laterank.stream.judge.stage import JudgeStage
from laterank.stream.match.stage import MatchStage


def cpu_by_stage(files: str, db: str, job_regex: str) -> Counter[str]:
    spent_s: Counter[str] = Counter()

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        started_s = time.process_time()
        yield
        spent_s[name] += time.process_time() - started_s

    options = PipelineOptions(job_pattern=job_regex)
    first, buffer = DecodeAndWindow(0, 1, options), RowBuffer()
    match, judge = MatchStage(0, 1, options, sources_known=True), JudgeStage(0, 1, options)
    with (
        open_store(StoreOptions(db=db), create=True) as store,
        closing(Tailer([Path(files)], options, follow=False)) as tailer,
    ):
        spent_s["start, with a new store"] = time.process_time()
        reading = read_frames(tailer)
        while not tailer.finished:
            with stage("read and filter"):
                frames = next(reading)
            with stage("decode"):
                decoded = first.decode.process(frames)
            with stage("windows"):
                windowed = first.window.process(decoded.forward[0])
            with stage("match"):
                matched = match.process(windowed.forward[0]).forward
            with stage("judge"):
                judged = judge.process(matched[0]).rows if matched else {}
            with stage("store"):
                buffer.add(decoded.rows | judged)
                if buffer.size_bytes >= INSERT_BYTES or tailer.finished:
                    pop_due(buffer, tailer.finished, waited_s=0).flush(store)
    return spent_s


if __name__ == "__main__":
    print(json.dumps(cpu_by_stage(*sys.argv[1:])))
