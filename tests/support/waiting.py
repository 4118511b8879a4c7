"""Waiting on real processes: a condition, polled until a deadline."""

import socket
import time


def wait_until(condition, what="the condition", timeout_s=90.0, every_s=0.1):
    """Returns the condition's first true value. `what` may be a function, to describe the failure late."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline_s:
            raise AssertionError(f"waited {timeout_s:.0f} s for {what() if callable(what) else what}")
        time.sleep(every_s)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
