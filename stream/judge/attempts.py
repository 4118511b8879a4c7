"""Sorts a job's series into attempts: sets of processes that communicators join."""

from collections import Counter, defaultdict
from functools import cached_property

import msgspec
import numpy as np

from laterank.formats.limits import LONGEST_PAUSE_US, MAX_ATTEMPTS_PER_JOB, MAX_SERIES_PER_JOB
from laterank.stream.columns import Array, Backlog, Index, no_ints
from laterank.stream.job_facts import Series
from laterank.stream.judge.attempt import Attempt, common_labels
from laterank.stream.judge.logged import Process, joined
from laterank.stream.quarantine import enforce
from laterank.stream.window.series import ANNOUNCE_EVERY_US, SERIES


class _Lookup:
    def __init__(self, attempts: list[Attempt]) -> None:
        self.index = Index()
        self.index.add(
            np.array([each.key for attempt in attempts for each in attempt.layout.series], np.int64)
        )
        sizes = np.array([len(attempt.layout.series) for attempt in attempts], np.int64)
        # Each ends in -1, which is what an unknown key finds.
        self.attempt = np.append(np.repeat(np.arange(len(attempts)), sizes), -1)
        self.number = np.append(np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes), -1)


class Attempts(msgspec.Struct, dict=True):
    job: str
    running: list[Attempt] = []
    # Series that were announced, and whose first window has not been judged yet.
    announced: dict[int, Series] = {}
    # Series that an attempt has forgotten, and when. They may be used again before they are announced again.
    forgotten: dict[int, tuple[Series, int]] = {}

    @cached_property
    def _lookup(self) -> _Lookup:
        return _Lookup(self.running)

    def _changed(self) -> None:
        self.__dict__.pop("_lookup", None)

    @cached_property
    def _announced_comms(self) -> dict[Process, Counter[str]]:
        """Counts `announced` by process and communicator. A backlog may announce a whole job's at once."""
        comms: dict[Process, Counter[str]] = defaultdict(Counter)
        for series in self.announced.values():
            comms[series.process][series.comm] += 1
        return comms

    def _add_announced(self, series: Series) -> None:
        if series.key not in self.announced:
            self._announced_comms[series.process][series.comm] += 1
        self.announced[series.key] = series

    def _pop_announced(self, series: Series) -> Series:
        comms = self._announced_comms[series.process]
        comms[series.comm] -= 1
        if not comms[series.comm]:
            del comms[series.comm]
        if not comms:
            del self._announced_comms[series.process]
        return self.announced.pop(series.key)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Each series' attempt and its number there; -1 for one that belongs to none."""
        places = self._lookup.index.find(keys)
        return self._lookup.attempt[places], self._lookup.number[places]

    def named(self, keys: Array) -> list[Series]:
        """Those of the series that are in an attempt, or have been announced."""
        found = zip(keys.tolist(), *(each.tolist() for each in self.find(keys)), strict=True)
        return [
            self.announced[key] if owner < 0 else self.running[owner].layout.series[number]
            for key, owner, number in found
            if owner >= 0 or key in self.announced
        ]

    def announce(self, announced: list[Series]) -> None:
        owners, numbers = self.find(np.array([series.key for series in announced], np.int64))
        for series, owner, number in zip(announced, owners.tolist(), numbers.tolist(), strict=True):
            if owner < 0:
                self._add_announced(series)
                self.forgotten.pop(series.key, None)
                continue
            layout = self.running[owner].layout
            known = layout.series[number]
            news = known.gpu or series.gpu, series.nranks, series.nnodes
            if news != (known.gpu, known.nranks, known.nnodes):
                known.gpu, known.nranks, known.nnodes = news
                layout.changed()

    def awaits_others(self, attempt: Attempt) -> bool:
        """Whether another host has announced a process that shares no communicator with the attempt."""
        host, comms = attempt.layout.series[0].place.host, attempt.layout.members
        return any(
            other != host and theirs.keys().isdisjoint(comms.keys())
            for (other, _), theirs in self._announced_comms.items()
        )

    def forget(self, attempt: Attempt, numbers: Array) -> None:
        self.forgotten |= {series.key: (series, attempt.closed_us) for series in attempt.forget(numbers)}
        self._changed()

    def release_forgotten(self, now_us: int, waiting: Backlog) -> None:
        """Keeps those that have windows waiting: their announcement may have come while they were known."""
        if due := [key for key, (_, at_us) in self.forgotten.items() if now_us - at_us > ANNOUNCE_EVERY_US]:
            needed = np.concatenate([no_ints(), *(part.rows["series"] for part in waiting.parts)])
            for key in np.setdiff1d(due, needed).tolist():
                del self.forgotten[key]

    def remove_ended(self) -> None:
        if any(attempt.life.has_ended for attempt in self.running):
            self.running = [attempt for attempt in self.running if not attempt.life.has_ended]
            self._changed()

    def admit(self, keys: Array, first_us: Array, window_us: int) -> list[Attempt]:
        """Places the new ones among a window's series. Returns the attempts that a restart has ended."""
        owners = self.find(keys)[0]
        for key in self.forgotten.keys() & keys[owners < 0].tolist():
            self._add_announced(self.forgotten.pop(key)[0])
        new = [
            (self.announced.get(key), at_us)
            for key, at_us in zip(keys[owners < 0].tolist(), first_us[owners < 0].tolist(), strict=True)
        ]
        arrivals = sorted(
            ((series, at_us) for series, at_us in new if series), key=lambda pair: _order(pair[0])
        )
        if not arrivals:
            return []
        restarted = self._restarted([series for series, _ in arrivals], set(owners.tolist()))
        running = [attempt for number, attempt in enumerate(self.running) if number not in restarted]
        ended = [self.running[number] for number in sorted(restarted)]

        pairs = [(series.process, series.comm) for series, _ in arrivals]
        for attempt in running:
            comm = attempt.layout.series[0].comm
            pairs += [(process, comm) for process in attempt.layout.processes]
            pairs += [(attempt.layout.series[0].process, other) for other in attempt.layout.members]
        leaders = joined(pairs)
        parts: dict[str, list[Attempt]] = defaultdict(list)
        for attempt in running:
            parts[leaders[attempt.layout.series[0].comm]].append(attempt)
        joining: dict[str, list[tuple[Series, int]]] = defaultdict(list)
        for series, at_us in arrivals:
            joining[leaders[series.comm]].append((series, at_us))

        for leader, added in joining.items():
            # Do not add a delayed node's series to an attempt that has already judged this window.
            if all(part.closed_us <= window_us for part in parts[leader]):
                parts[leader] = [self._join(leader, parts[leader], added)]
        self.running = sorted((each for group in parts.values() for each in group), key=_age)
        self._changed()
        enforce(len(self.running), MAX_ATTEMPTS_PER_JOB, "attempts")
        enforce(sum(len(each.layout.series) for each in self.running), MAX_SERIES_PER_JOB, SERIES)
        return ended

    def _restarted(self, arrivals: list[Series], active: set[int]) -> set[int]:
        """Containers reuse host names and pids, so new files with only new communicators mean a restart."""
        restarted = set()
        for number, attempt in enumerate(self.running):
            layout = attempt.layout
            if number not in active and (
                theirs := [each for each in arrivals if each.process in layout.processes]
            ):
                files = {series.file_id for series in layout.series}
                if not any(series.file_id in files or series.comm in layout.members for series in theirs):
                    restarted.add(number)
        return restarted

    def _join(self, leader: str, parts: list[Attempt], added: list[tuple[Series, int]]) -> Attempt:
        first_us = min(at_us for _, at_us in added)
        whole, *others = sorted(parts, key=_age) or [Attempt(self.job, leader, first_us, first_us)]
        offset = len(whole.layout.gpus) if others else 0
        for part in others:
            whole.absorb(part, offset)
            offset += len(part.layout.gpus)
        if first_us - whole.last_us > LONGEST_PAUSE_US:
            # Most of a job cannot begin long after the rest's collectives, so the rest's clocks are behind.
            known = {each.process for each in whole.layout.series}
            if len({series.process for series, _ in added} - known) > len(known):
                whole.started_us = first_us
        whole.layout.series += [self._pop_announced(series) for series, _ in added]
        whole.layout.changed()
        whole.cluster, whole.labels = common_labels([gpu.place for gpu in whole.layout.gpus])
        return whole


def _order(series: Series) -> tuple[object, ...]:
    return *series.process, series.slot, series.comm, series.op


def _age(attempt: Attempt) -> tuple[int, str]:
    return attempt.started_us, attempt.id
