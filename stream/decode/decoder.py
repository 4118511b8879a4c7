"""Turns frames into rows. The rows do not depend on how the frames are batched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

import msgspec

from laterank.formats.columnar.arrow_rows import RareRows
from laterank.formats.columnar.block import Block
from laterank.formats.columnar.joined_text import Source, Text, origin_columns
from laterank.formats.protocol import FormatDecoder
from laterank.formats.registry import FORMATS
from laterank.model.batches import join_rows
from laterank.model.frames import Draft, Frame, Refusal
from laterank.model.tables import Rows

_MAX_OFFSET = 2**62
_SIZE, _JOB_AND_KIND = attrgetter("size_bytes"), attrgetter("job", "kind")
_UNKNOWN_FORMAT = "an agent sent a format that this release cannot read; upgrade the workers"
# A snapshot is a msgpack map of each format's state. While only this format has state, the snapshot is that
# state alone, as earlier releases saved it. That starts with a version number, which no map starts with.
_FIRST_WITH_STATE, _LOWEST_MAP_BYTE = "debug", 0x80


@dataclass
class JobInput:
    """What some frames hold of one job, or of a few small ones."""

    sources: list[Source] = field(default_factory=list)
    # Each with the time at which it was read.
    refusals: list[tuple[Refusal, int]] = field(default_factory=list)


def inputs_by_job(frames: Sequence[Frame | Draft]) -> dict[str, JobInput]:
    jobs: dict[str, JobInput] = defaultdict(JobInput)
    for frame in frames:
        for source in _sources(frame):
            jobs[source.chunks[0].job].sources.append(source)
        for refusal in frame.header.refusals:
            jobs[refusal.job].refusals.append((refusal, frame.header.read_at_us))
    return dict(jobs)


def _sources(frame: Frame | Draft) -> Iterator[Source]:
    """Leaves out empty chunks."""
    chunks, read_at_us = frame.header.chunks, frame.header.read_at_us
    if isinstance(frame, Draft):
        pieces = zip(chunks, frame.texts, strict=True)
        yield from (Source([chunk], read_at_us, text, 0, len(text)) for chunk, text in pieces if text)
        return
    end = 0
    for _, run in groupby(filter(_SIZE, chunks), _JOB_AND_KIND):
        alike = list(run)
        start, end = end, end + sum(map(_SIZE, alike))
        yield Source(alike, read_at_us, frame.text, start, end)


def rejected(job: JobInput, reason: str) -> Rows:
    """A row of `rejects` for each chunk that could not be decoded."""
    rare = RareRows()
    for source in job.sources:
        for chunk in source.chunks:
            text = f"{chunk.size_bytes} bytes from here were not read, because {reason}"
            rare.reject(origin_columns(chunk, chunk.runs[0][1], source.read_at_us), text, None)
    _add_refusals(job, rare)
    return rare.tables()


def _add_refusals(job: JobInput, rare: RareRows) -> None:
    for refusal, read_at_us in job.refusals:
        rare.reject(
            origin_columns(refusal, min(refusal.offset, _MAX_OFFSET), read_at_us), refusal.reason, None
        )


class Decoder:
    """Hands each chunk to the decoder of its format."""

    def __init__(self) -> None:
        self._block = Block()
        self._decoders = _new_decoders()
        self.repeatable_kinds = {kind for kind, decoder in self._decoders.items() if decoder.is_repeatable}

    def decode(self, frames: Sequence[Frame]) -> Rows:
        """The tables that have rows."""
        return join_rows(map(self.decode_job, inputs_by_job(frames).values()))

    def decode_job(self, job: JobInput) -> Rows:
        rare = RareRows()
        sources: dict[str, list[Source]] = {name: [] for name in self._decoders}
        for source in job.sources:
            if (kind := source.chunks[0].kind) in sources:
                sources[kind].append(source)
                continue
            for chunk in source.chunks:
                rare.reject(origin_columns(chunk, 0, source.read_at_us), _UNKNOWN_FORMAT, None)
        _add_refusals(job, rare)
        rows: Rows = {}
        for name, decoder in self._decoders.items():
            if sources[name]:
                rows |= decoder.decode(Text(sources[name], self._block), rare)
        return rows | rare.tables()

    def gpu_of(self, job: str, host: str, pid: int, comm: str, rank: int) -> str | None:
        """The bus id of a rank's GPU, if any format has given it."""
        for decoder in self._decoders.values():
            if gpu := decoder.gpu_of(job, host, pid, comm, rank):
                return gpu
        return None

    def forget(self, job: str) -> None:
        for decoder in self._decoders.values():
            decoder.forget(job)

    def snapshot(self) -> bytes:
        states = {name: state for name, decoder in self._decoders.items() if (state := decoder.snapshot())}
        return states[_FIRST_WITH_STATE] if len(states) == 1 else msgspec.msgpack.encode(states)

    def restore(self, snapshot: bytes) -> None:
        self._decoders, is_map = _new_decoders(), snapshot[0] >= _LOWEST_MAP_BYTE
        for name, state in (
            msgspec.msgpack.decode(snapshot) if is_map else {_FIRST_WITH_STATE: snapshot}
        ).items():
            self._decoders[name].restore(state)


def _new_decoders() -> dict[str, FormatDecoder]:
    return {format.name: decoder for format in FORMATS if (decoder := format.decoder())}
