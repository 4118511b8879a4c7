"""Follows whether the processes that write one job's files still live."""

from dataclasses import dataclass
from typing import Literal

from laterank.producers.identity.process_table import Process, ProcessTable, Source, Writer

Liveness = Literal["alive", "exited", "unseen"]

# The search is repeated while a writer that was not found goes on writing.
_SEEK_AGAIN_S = 30.0
# A writer that was never found counts as gone only once it has also fallen silent.
_SILENT_S = 5.0
# A file that grows for this long is being written, and was not just copied here.
_WRITING_S = 1.0


@dataclass
class WriterState:
    source: Source
    first_wrote_at_s: float
    wrote_at_s: float = 0.0
    liveness: Liveness = "unseen"
    process: Process | None = None
    sought_at_s: float | None = None
    was_seen_writing: bool = False


class Writers:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self.states: dict[Writer, WriterState] = {}

    def saw(self, writer: Writer, wrote_at_s: float, now_s: float, source: Source) -> WriterState:
        state = self.states.get(writer) or self.states.setdefault(writer, WriterState(source, wrote_at_s))
        if state.liveness == "exited" and wrote_at_s > state.wrote_at_s:
            # A restarted container has the same host name and pid.
            state.sought_at_s = None
            state.liveness = "exited" if state.process else "unseen"
        state.wrote_at_s = max(state.wrote_at_s, wrote_at_s)
        is_writing = wrote_at_s - state.first_wrote_at_s >= _WRITING_S and now_s - wrote_at_s < _SILENT_S
        if is_writing and not state.was_seen_writing:
            state.was_seen_writing, state.sought_at_s = True, None
        due = state.sought_at_s is None or now_s - state.sought_at_s > _SEEK_AGAIN_S
        if state.liveness != "alive" and due:
            state.sought_at_s, state.source = now_s, source
            self._seek(writer, state, now_s, is_writing)
        return state

    def expect(self, writer: Writer, wrote_at_s: float, source: Source) -> None:
        """A writer from before the agent's restart, to be sought at the next check."""
        state = self.states.setdefault(writer, WriterState(source, wrote_at_s))
        state.wrote_at_s = max(state.wrote_at_s, wrote_at_s)

    def check(self, now_s: float) -> None:
        for writer, state in self.states.items():
            if state.sought_at_s is None:
                self.saw(writer, state.wrote_at_s, now_s, state.source)
            if state.liveness == "alive" and state.process and not self._table.is_alive(state.process):
                state.liveness = "exited"
                # Its container may have been restarted since the last check.
                self._seek(writer, state, now_s, is_writing=False)
            elif (
                state.liveness == "unseen"
                and writer[0] == self._table.hostname
                and now_s - state.wrote_at_s > _SILENT_S
                and self._table.is_surely_gone(writer, state.wrote_at_s, now_s)
            ):
                state.liveness = "exited"

    def having(self, liveness: Liveness) -> list[Writer]:
        return sorted(writer for writer, state in self.states.items() if state.liveness == liveness)

    def host_pids(self) -> dict[int, Writer]:
        """The live writers, by the pids that they have outside their containers."""
        alive = ((writer, state) for writer, state in self.states.items() if state.liveness == "alive")
        return {state.process.pid: writer for writer, state in alive if state.process}

    def are_suspended(self) -> bool:
        """One stopped process among others that run is no suspension: it makes them hang."""
        return bool(pids := self.host_pids()) and all(map(self._table.is_suspended, pids))

    def any_alive(self) -> bool:
        return any(state.liveness == "alive" for state in self.states.values())

    def _seek(self, writer: Writer, state: WriterState, now_s: float, is_writing: bool) -> None:
        found = self._table.find(writer, state.wrote_at_s, now_s, state.source, is_writing=is_writing)
        # A process that is older than the writer cannot be its successor.
        if found and (state.process is None or found.start_ticks > state.process.start_ticks):
            state.liveness, state.process = "alive", found
