"""Decides from RAS's counts and the GPUs' states whether a job hangs, and gives them to the reasoning."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import msgspec
from msgspec.structs import replace

from laterank.model.gpu_reading import GpuReading
from laterank.model.hang_facts import Address, Fact, Fault, GpuUse, Member, Position, Standing, When, Who
from laterank.model.ras_report import RasComm, RasProcess, RasReport
from laterank.stream.hangs.idle_gpus import why_undecided
from laterank.stream.judge.pauses import Pause, Pauses
from laterank.stream.stage_options import StageOptions

# Stands for the ranks that a reply counts without naming them.
_UNNAMED = Who(host="the majority")
# still: the counts are equal and have long not moved, which may be a hang, a pause or uncounted work.
RasView = Literal["nothing", "still", "brief hang", "hang"]
# An agent samples its GPUs three times in this time.
_FRESH_US = 30_000_000


class FrozenCounts(msgspec.Struct, dict=True):
    # While the counts differ and do not change: the report that has seen that for longest, as JSON.
    document: bytes | None = None
    pauses: Pauses = msgspec.field(default_factory=Pauses)
    # An incident was opened on this report's word or the GPUs', and the job has not moved since.
    was_stall: bool = False
    # When the counts were last seen to move, and so the job to run.
    moved_us: int = 0
    # The first and the latest answer since then.
    still_since_us: int = 0
    answered_us: int = 0
    # The latest report that shows no frozen difference, as JSON.
    even_document: bytes | None = None
    # By process.
    gpus: dict[tuple[str, int], GpuUse] = {}

    @cached_property
    def report(self) -> RasReport | None:
        return RasReport.model_validate_json(self.document) if self.document else None

    @cached_property
    def even_report(self) -> RasReport | None:
        return RasReport.model_validate_json(self.even_document) if self.even_document else None

    @property
    def onset_us(self) -> int:
        return self.report.asked_at_us - self.report.frozen_us if self.report else 0

    @property
    def comms(self) -> set[str]:
        return {comm.id for comm in self.report.comms} if self.report else set()

    def add(self, document: bytes) -> bool:
        """Returns whether it is news: any report but a further one of moving counts."""
        before = self.document, bool(self.moved_us), self.answered_us > self.still_since_us
        new, held = RasReport.model_validate_json(document), self.report
        # An agent that takes rare turns sees movement that may be from before the counts stopped.
        since_us = self.onset_us if held else self.still_since_us
        moved = new.moved_after_us is not None and new.moved_after_us >= since_us
        last_us, self.answered_us = self.answered_us, max(self.answered_us, new.asked_at_us)
        if not new.frozen_us and new.asked_at_us >= last_us:
            self.even_document = document
        if moved or (held and new.is_clean and new.asked_at_us > held.asked_at_us):
            self.still_since_us = self.answered_us
            if held and not held.starting:
                self.pauses.add(Pause(self.onset_us, held.asked_at_us, self.was_stall))
            self.document, self.was_stall, self.moved_us = None, False, new.asked_at_us
        elif new.frozen_us > (held.frozen_us if held else 0):
            self.document = document
        self.still_since_us = self.still_since_us or self.answered_us
        self.__dict__.clear()
        return self.answered_us > self.still_since_us or before != (self.document, bool(self.moved_us), False)

    def add_gpu(self, document: bytes, clock_ms: int) -> bool:
        """Returns whether it ends a hang."""
        new = GpuReading.model_validate_json(document)
        who, when = Who(None, new.host, new.pid), When(clock_ms * 1000)
        self.gpus[new.host, new.pid] = GpuUse(who, when, new.state, new.held_us, new.has_worked)
        # Where all work is uncounted, only this shows that the job goes on. One such sample may be an abort.
        ends_hang = bool(self.was_stall and new.state == "working" and new.held_us and not self.report)
        self.was_stall &= not ends_hang
        return ends_hang

    def drop_stale_gpus(self, clock_ms: int) -> None:
        """Those of a hang stay, because an agent that falls silent has not ended it."""
        if not self.was_stall:
            oldest_us = clock_ms * 1000 - _FRESH_US
            self.gpus = {key: use for key, use in self.gpus.items() if use.when.read_at_us >= oldest_us}

    def shows_hang(self, options: StageOptions, step_us: float = 0) -> bool:
        report, patience_us = self.report, self._patience_us(options, step_us)
        return bool(report and not report.starting and report.frozen_us >= patience_us)

    def gpu_hang(self, options: StageOptions, step_us: float = 0) -> RasReport | None:
        """If only the GPUs show a hang: the latest report of equal counts, with the hang's length."""
        still_us, patience_us = self.answered_us - self.still_since_us, self._patience_us(options, step_us)
        if still_us < patience_us or self.report or not self.even_report or self.gpus_undecided:
            return None
        # While a pipeline's stages compile one after the other, the later ones spin and have yet to work.
        if self.even_report.starting and not all(use.has_worked for use in self.gpus.values()):
            return None
        held_us = min(still_us, *(use.held_us for use in self.gpus.values()))
        return self.even_report.model_copy(update={"frozen_us": held_us}) if held_us >= patience_us else None

    def may_hang_uncounted(self, options: StageOptions, step_us: float) -> bool:
        """The counts are equal and stand still, and no GPU's state speaks against a hang in Send or Recv."""
        states = Counter(use.state for use in self.gpus.values())
        is_still = self.answered_us - self.still_since_us >= self._patience_us(options, step_us)
        gpus_wait = not states["working"] and states["idle"] <= states["spinning"]
        return is_still and not self.report and gpus_wait

    @property
    def gpus_undecided(self) -> str | None:
        return why_undecided(list(self.gpus.values()), self.even_report.gpus if self.even_report else 0)

    def _patience_us(self, options: StageOptions, step_us: float) -> int:
        """A CPU launches a step's collectives early, so healthy counts can stand still for a step."""
        least_us = max(min(options.frozen_after_s, options.stall_after_s) * 1e6, 1.5 * step_us)
        return self.pauses.patience_us(least_us)

    def hang(self, options: StageOptions) -> RasReport | None:
        return self.report if self.shows_hang(options) else self.gpu_hang(options)

    def view(self, options: StageOptions) -> RasView:
        long_us = options.stall_after_s * 1e6
        if hang := self.hang(options):
            return "hang" if hang.frozen_us >= long_us and not hang.starting else "brief hang"
        is_still = not self.report and (self.was_stall or self.answered_us - self.still_since_us >= long_us)
        return "still" if is_still else "nothing"

    def facts(self, known: Sequence[Fact]) -> list[Fact]:
        """`known` are the other facts on the attempt, which turn RAS's addresses into hosts and GPUs."""
        is_still = self.answered_us > self.still_since_us
        if not (report := self.report or (self.even_report if is_still and self.gpus else None)):
            return []
        when, names = When(report.asked_at_us, report.asked_at_us), _Names(report, known)
        members: list[Member] = []
        positions: dict[Who, list[Position]] = defaultdict(list)
        for comm in report.comms:
            listed = {at.rank: names.of(at.process, at.device) for at in comm.ranks}
            members += [Member(who, when, comm.id, rank, comm.size) for rank, who in listed.items()]
            counts = {at.rank: at.counts for at in comm.ranks}
            for rank, who in (names.members[comm.id] | listed).items():
                own = _unnamed_counts(comm) | counts.get(rank, {})
                positions[who] += [Position(comm.id, count, op=op) for op, count in own.items()]
            if len(names.members[comm.id] | listed) < comm.size:
                positions[_UNNAMED] += _unnamed_ahead(comm)
        # The communicators whose counts differ may all be smaller than the job.
        uses = [replace(use, who=names.of_gpu(use.who)) for use in self.gpus.values()]
        seen: list[Member | GpuUse] = [*members, *uses]
        facts: list[Fact] = [*seen, *(Member(at.who, when, None, None, report.gpus) for at in seen[:1])]
        silent = [names.of(process, None) for process in report.unresponsive]
        gone = {(who.host, who.pid) for who in silent}
        facts += [
            Standing(who, when, "ras", tuple(own))
            for who, own in positions.items()
            if own and (who.host, who.pid) not in gone
        ]
        return facts + [Fault(who, when, "unresponsive") for who in silent]


def _unnamed_counts(comm: RasComm) -> dict[str, int]:
    return {op: counts[0] for op, counts in comm.others.items() if len(counts) == 1}


def _unnamed_ahead(comm: RasComm) -> list[Position]:
    """Unnamed ranks can show that others are waited for, but cannot be suspects."""
    return [
        Position(comm.id, count, op=op)
        for op, count in _unnamed_counts(comm).items()
        if all(at.counts.get(op, count) <= count for at in comm.ranks)
    ]


class _Names:
    """Ties RAS's addresses and pids to the processes of the logs and records."""

    def __init__(self, report: RasReport, known: Sequence[Fact]) -> None:
        self.members: dict[str | None, dict[int, Who]] = defaultdict(dict)
        for fact in known:
            if isinstance(fact, Member) and fact.rank is not None:
                self.members[fact.comm][fact.rank] = fact.who
        self._hosts = {fact.address: fact.who.host for fact in known if isinstance(fact, Address)}
        self._known: dict[tuple[RasProcess, int | None], Who] = {}
        self._devices: dict[RasProcess, set[int]] = defaultdict(set)
        for comm in report.comms:
            for at in comm.ranks:
                self._devices[at.process].add(at.device)
                if (who := self.members[comm.id].get(at.rank)) and who.pid == at.process.pid:
                    self._known[at.process, at.device], self._hosts[at.process.address] = who, who.host

    def of_gpu(self, who: Who) -> Who:
        """Its host may be an address."""
        return replace(who, host=self._hosts.get(who.host or "") or who.host)

    def of(self, process: RasProcess, device: int | None) -> Who:
        """Without a bus id, NVML's index tells apart the GPUs of one process."""
        gpu = str(device) if device is not None and len(self._devices[process]) > 1 else None
        host = self._hosts.get(process.address) or process.address
        return self._known.get((process, device)) or Who(None, host, process.pid, gpu)
