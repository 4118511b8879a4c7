"""What `run` does around the pipeline: the store, alerts, the dashboard, and what the terminal shows."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import pyarrow as pa

from laterank.analysis.fleet.culprit_table import add_missing_culprits
from laterank.analysis.fleet.reviewer import reviewing
from laterank.local import pipeline
from laterank.local.polls import Status
from laterank.local.run_options import RunOptions
from laterank.local.summary import describe_jobs
from laterank.model.wording import printable
from laterank.producers.health.ras_poller import start_polling
from laterank.producers.tail.tailer import Tailer
from laterank.runtime.service import Monitor, exit_soon_after, retrying, stop_event
from laterank.sinks.nodes.drainer import draining
from laterank.sinks.rolling_up import roll_up_once, rolling_up
from laterank.store.client import Store, open_store

log = logging.getLogger(__name__)


def read_files(options: RunOptions) -> None:
    if options.drain:
        log.warning("no node will be drained: --drain acts only with --follow")
    with ExitStack() as resources:
        tailer = resources.enter_context(closing(Tailer(options.paths, options, follow=False)))

        # Opened late, so that a folder without NCCL data leaves no empty store behind.
        @functools.cache
        def store() -> Store:
            opened = resources.enter_context(open_store(options, create=True, hold=True))
            _alert(opened, options, resources)
            return opened

        with _progress_bar() as report:
            status = pipeline.drain(tailer, store, options, report)
        for problem in status.problems:
            print(f"laterank: {problem}", file=sys.stderr)
        print(describe_jobs(store(), status.jobs, options), flush=True)
        roll_up_once(store(), options)
        if options.serve:
            stop = stop_event()
            _serve(store(), options, resources)
            stop.wait()


def follow_files(options: RunOptions) -> None:
    stop = stop_event()
    with exit_soon_after(stop), Monitor("run", options) as monitor, ExitStack() as resources:
        tailer = resources.enter_context(closing(Tailer(options.paths, options, follow=True)))
        store = retrying(
            lambda: resources.enter_context(open_store(options, create=True, hold=True)), stop, monitor
        )
        if store is None:
            return
        _alert(store, options, resources)
        resources.enter_context(draining(store, options))
        resources.enter_context(reviewing(store))
        resources.enter_context(rolling_up(store, options))
        if options.serve:
            _serve(store, options, resources)
        log.info("following; results go to %s. Stop with Ctrl-C.", store.name)
        ras = start_polling(options.ras, options, tailer, stop)
        pipeline.follow(tailer, store, options, stop, monitor, _Announcer(), ras)


def _alert(store: Store, options: RunOptions, resources: ExitStack) -> None:
    if options.asks_for_alerts:
        from laterank.sinks.alerts.notifier import delivering

        resources.enter_context(delivering(store, options, add_missing_culprits))


def _serve(store: Store, options: RunOptions, resources: ExitStack) -> None:
    from laterank.web.server import serving

    print(f"The dashboard is at {resources.enter_context(serving(store, options))} until Ctrl-C.", flush=True)


class _Announcer:
    """Prints each incident when it opens and when it is resolved."""

    def __init__(self) -> None:
        self._open: set[str] = set()

    def __call__(self, incidents: pa.Table) -> None:
        for row in incidents.to_pylist():
            head = f"{row['job']}: {row['verdict']}"
            if row["id"] not in self._open:
                self._open.add(row["id"])
                print(printable(f"{row['opened_at']:%F %T} {head}. {row['summary']}"), flush=True)
            if row["resolved_at"]:
                self._open.remove(row["id"])
                print(
                    printable(f"{row['resolved_at']:%F %T} {head} is resolved ({row['resolution']})."),
                    flush=True,
                )


@contextmanager
def _progress_bar() -> Iterator[Callable[[Status], None]]:
    if not sys.stderr.isatty():
        yield lambda status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = "Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    # Refreshing by itself would take a thread, which would rule out the second process.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda at: progress.update(task, completed=at.bytes_read, total=at.bytes_total, refresh=True)
