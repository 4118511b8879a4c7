"""What the worker does when Faust reports a rebalance."""

import asyncio
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace

from laterank.stream.worker import driver
from laterank.stream.worker.app import build_app
from laterank.stream.worker.worker_options import StreamOptions
from tests.support.task_logs import TOPICS
from tests.support.waiting import free_port


def test_no_offset_is_committed_between_handing_over_and_the_next_assignment(monkeypatch):
    committed = []
    monkeypatch.setattr(driver.Consumer, "acknowledge", lambda _, offsets: committed.append(offsets))
    monkeypatch.setattr(driver.Consumer, "assignment", lambda _: set())

    def hand_over():
        runner.acknowledge("at the handover")
        saved = Future()
        saved.set_result(None)
        return saved

    runner = SimpleNamespace(revoke=hand_over, assign=lambda *_: None)

    async def rebalance():
        app = build_app(StreamOptions(kafka=f"127.0.0.1:{free_port()}"), TOPICS, runner, None)
        await app.on_partitions_assigned.send(set())
        await app.on_partitions_revoked.send(set())
        runner.acknowledge("while joining")
        await app.on_partitions_assigned.send(set())
        runner.acknowledge("afterwards")

    asyncio.run(rebalance())
    assert committed == ["at the handover", "afterwards"]


STUCK_IN_FAUST = """
import asyncio, os, signal, sys
from laterank.cli.main import main
from laterank.stream.worker import app, runner

app._App.stop = lambda _: asyncio.Event().wait()
runner.Runner.assign = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(main(sys.argv[1:]))
"""


def test_sigterm_ends_a_worker_though_faust_never_stops(kafka, topic_prefix):
    """That happens now and then if the signal comes in a rebalance."""
    flags = [f"--kafka={kafka}", f"--topic-prefix={topic_prefix}", "--partitions=1"]
    worker = subprocess.run([sys.executable, "-c", STUCK_IN_FAUST, "stream", *flags], timeout=40)
    assert worker.returncode == 0
