"""Reads files into a store that lasts for one command."""

import functools
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from laterank.formats.limits import MAX_NAME_CHARS
from laterank.local import pipeline
from laterank.local.run_options import PipelineOptions
from laterank.model.wording import printable
from laterank.producers.identity.names import as_utf8, job_in_path
from laterank.producers.tail.tailer import Tailer
from laterank.store.client import Store, open_store
from laterank.store.store_options import StoreOptions


@contextmanager
def loaded(paths: Sequence[Path], time_zone: str) -> Iterator[Store]:
    options = PipelineOptions(job=_sole_job(paths), time_zone=time_zone)
    with ExitStack() as held:
        scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="laterank-"))
        tailer = held.enter_context(closing(Tailer(paths, options, follow=False)))

        # Opened late, so that the reading process is forked before the engine starts its threads.
        @functools.cache
        def store() -> Store:
            return held.enter_context(open_store(StoreOptions(db=scratch), create=True))

        status = pipeline.drain(tailer, store, options)
        for problem in status.problems:
            print(f"laterank: {problem}", file=sys.stderr)
        yield store()


def _sole_job(paths: Sequence[Path]) -> str | None:
    """One name for all the files, unless they show several jobs.

    A job's dumps and its ranks' output often lie in folders of their own, which would each be a job.
    """
    files = [path.absolute() for path in paths if path.is_file()]
    files += [
        Path(folder, name).absolute()
        for path in paths
        for folder, _, names in os.walk(path)
        for name in names
    ]
    named = {job for file in files if (job := job_in_path(as_utf8(str(file)), None))}
    # Dumps are named for their rank, so a second file of the same name is from another job.
    numbered = Counter(file.name for file in files if file.name.partition(".")[0][-1:].isdigit())
    if not files or len(named) > 1 or (not named and max(numbered.values(), default=0) > 1):
        return None
    folder = Path(os.path.commonpath([os.path.normpath(path.absolute()) for path in paths]))
    # Loose files often lie in a folder such as Downloads, which says nothing of the job.
    stems = {Path(path.name.removesuffix(".gz")).stem for path in paths}
    is_loose = len(stems) == 1 and all(path.is_file() for path in paths)
    name = stems.pop() if is_loose else (folder if folder.is_dir() else folder.parent).name
    return named.pop() if named else printable(as_utf8(name))[:MAX_NAME_CHARS].strip() or None
