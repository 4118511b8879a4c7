"""The second process. Each case has its own interpreter, as one that holds the engine never forks."""

import select
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
import numpy as np
import pyarrow as pa
from laterank.model.errors import BadInput, LaterankError
from laterank.local.judge_process import judged
from laterank.local.polls import Status
from laterank.model.batches import Batch, Output, Progress, join_rows

class Judge:
    taken = 0

    def process(self, batch):
        self.taken += 1
        if self.taken == 30:
            exec(sys.argv[1])
        columns = {"taken": self.taken, "clock_ms": batch.progress.clock_ms, "pid": os.getpid()}
        return Output({"scores": pa.Table.from_pylist([columns])})

def polls():
    for number in range(1, 41):
        if number == 30:
            exec(sys.argv[2])
        # More than the pipe holds.
        table = pa.table({"seq": np.arange(200_000)})
        onward = {0: Batch(0, Progress(number), {"sums": table})}
        yield Status(finished=number == 40), Output({"collectives": table}, onward)

try:
    rows = join_rows(rows for _, rows in judged(polls(), Judge()))
    scores = rows["scores"].to_pydict()
    assert scores["taken"] == scores["clock_ms"] == list(range(1, 41))
    assert len(rows["collectives"]) == 40 * 200_000
    print(len(set(scores["pid"])), "processes")
except LaterankError as error:
    print(error.exit_code, error)
"""


@pytest.mark.parametrize(
    ("in_judge", "in_reading", "said"),
    [
        ("pass", "pass", "2 processes"),
        ("pass", "raise BadInput('no such thing')", "2 no such thing"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "pass", "1 the process that scored the records ended early"),
        ("1 / 0", "pass", "1 the process that scored the records ended early"),
    ],
)
def test_rows_come_in_order_and_a_failure_is_never_taken_for_the_end(in_judge, in_reading, said):
    command = [sys.executable, "-c", SCRIPT, in_judge, in_reading]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(said)
    assert ("ZeroDivisionError" in done.stderr) == (in_judge == "1 / 0")


def test_the_child_dies_with_its_parent_while_it_waits_for_input():
    mishap = "os.kill(os.getppid(), signal.SIGKILL); sys.stdin.read()"
    command = [sys.executable, "-c", SCRIPT, mishap, "pass"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        # The child holds the output open for as long as it lives.
        assert select.select([parent.stdout], [], [], 30)[0]
        assert parent.stdout.read() == b""
