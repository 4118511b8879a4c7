"""Decides when this agent asks RAS, and compares each reply with the one before.

Every question costs every process of the job an answer, so one agent does the asking: that of the node with
the job's first rank. The others take rare turns, in case that node fails or has no agent.
"""

import math
import random
from collections.abc import Callable

from laterank.formats.ras.job_status import MOST_REPORTED_RANKS, JobStatus
from laterank.model.ras_report import RasReport

INTERVAL_S = 10.0
# How often some other agent of the job takes a turn.
_STANDBY_INTERVAL_S = 60.0
# A job is setting up until a rank has launched so many collectives, or it has been watched for so long.
_STARTED_AFTER_COLLECTIVES, _STARTED_AFTER_S = 32, 600.0
# By then the judge has decided, and agents that joined in need not go on.
_CONFIRMED_AFTER_S = 660.0


class RasWatch:
    """Follows one job, from the first reply until its port closes."""

    def __init__(self, is_own_address: Callable[[str], bool], rng: random.Random) -> None:
        self._is_own_address, self._rng = is_own_address, rng
        self._next_ask_s = -math.inf
        # The job's pids on this node with their addresses, as far as the replies show them.
        self.own_pids: dict[int, str] = {}
        # Set from the debug logs, where the replies are text.
        self.has_first_rank = False
        self._last: JobStatus | None = None
        self._first_s = self._changed_s = 0.0
        self._asked_at_us = 0
        self._started = self._is_follow_up = self._has_had_turn = False

    def is_due(self, now_s: float) -> bool:
        """Call it every INTERVAL_S."""
        return self.has_first_rank or now_s + INTERVAL_S / 2 >= self._next_ask_s

    @property
    def gpus_in_text(self) -> int | None:
        """The job's size, if the replies do not say where its first rank runs."""
        return self._last.gpus if self._last and not self._last.is_complete else None

    def take(self, status: JobStatus, now_s: float, asked_at_us: int) -> RasReport:
        """`now_s` is a monotonic clock's time when the question was put."""
        last, self._last = self._last, status
        last_asked_at_us, self._asked_at_us = self._asked_at_us, asked_at_us
        moved = last is not None and status.has_moved_since(last)
        if last is None:
            self._first_s = now_s
        if last is None or moved or not (status.has_laggard and last.has_laggard):
            self._changed_s = now_s
        self._started |= (
            status.launched >= _STARTED_AFTER_COLLECTIVES or now_s - self._first_s >= _STARTED_AFTER_S
        )
        frozen_s = now_s - self._changed_s
        self._next_ask_s = now_s + self._wait_s(status, frozen_s)
        return RasReport(
            asked_at_us=asked_at_us,
            gpus=status.gpus,
            nodes=status.nodes,
            moved_after_us=last_asked_at_us if moved else None,
            frozen_us=round(frozen_s * 1e6),
            is_clean=status.is_clean,
            starting=not self._started,
            comms=status.evidence() if frozen_s else [],
            unresponsive=status.unresponsive[:MOST_REPORTED_RANKS] if frozen_s else [],
        )

    def _wait_s(self, status: JobStatus, frozen_s: float) -> float:
        leads = self._leads(status)
        # Counts often differ for a moment, so a turn asks twice, and goes on while they stay the same.
        self._is_follow_up = status.has_laggard and not frozen_s and not self._is_follow_up
        if leads or self._is_follow_up or 0 < frozen_s < _CONFIRMED_AFTER_S:
            return INTERVAL_S
        # With the text form and no debug logs nobody leads, so there the turns must be enough.
        between_turns_s = _STANDBY_INTERVAL_S if status.is_complete else INTERVAL_S
        # All agents first ask when the job starts, so their next turns must be spread over a whole round.
        rounds, self._has_had_turn = 1 if self._has_had_turn else self._rng.random(), True
        return between_turns_s * status.nodes * rounds

    def _leads(self, status: JobStatus) -> bool:
        processes = status.processes
        own = set(filter(self._is_own_address, {process.address for process in processes}))
        # A new dict, since another thread may be reading the old one.
        self.own_pids = self.own_pids | {each.pid: each.address for each in processes if each.address in own}
        # An agent that finds none of the addresses on its node cannot count on any other to lead.
        return status.nodes <= 1 or (status.is_complete and (not own or processes[0].address in own))
