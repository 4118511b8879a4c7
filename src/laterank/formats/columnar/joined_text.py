"""The chunks of one format as one text, and the mapping from a position in it to a place in a file."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain, groupby
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from laterank.formats.columnar.arrow_rows import names
from laterank.formats.columnar.block import BLOCK_BYTES, Block
from laterank.formats.columnar.buffers import Array
from laterank.model.frames import Chunk, FileOrigin

_PLACE = attrgetter("job", "node", "cluster", "labels")
_SIZE = attrgetter("size_bytes")


class Source(msgspec.Struct, gc=False):
    """Chunks of one job and format that follow one another, and where their text lies in their frame's."""

    chunks: list[Chunk]
    read_at_us: int
    text: bytes
    start: int
    end: int


def _spread(values: Array, starts: Array, positions: Array) -> Array:
    """For each position, the value of the last start at or before it. Both must be in order."""
    firsts = np.concatenate((positions.searchsorted(starts), [len(positions)]))
    return values.repeat(firsts[1:] - firsts[:-1])


class Text:
    def __init__(self, sources: Sequence[Source], block: Block) -> None:
        self._sources, self._block = sources, block
        self.chunks = list(chain.from_iterable(source.chunks for source in sources))
        self._starts = np.cumsum([0, *map(_SIZE, self.chunks)])

    def blocks(self) -> Iterator[Block]:
        """Fills the block with one part of the text after another."""
        parts: list[memoryview] = []
        base = size = 0
        for source in self._sources:
            text, start = source.text, source.start
            while start < (end := source.end):
                if end - start > BLOCK_BYTES - size:
                    end = text.find(b"\n", start + BLOCK_BYTES - size, end) + 1 or end
                parts.append(memoryview(text)[start:end])
                size, start = size + end - start, end
                if size >= BLOCK_BYTES:
                    yield self._block.fill(parts, base)
                    parts, base, size = [], base + size, 0
        if parts:
            yield self._block.fill(parts, base)

    @cached_property
    def _source_of(self) -> list[tuple[Source, int]]:
        """For each chunk, its source and what turns a position here into one in that source's text."""
        sizes = [source.end - source.start for source in self._sources]
        starts = zip(self._sources, accumulate([0, *sizes]), strict=False)
        return [(source, source.start - start) for source, start in starts for _ in source.chunks]

    def read_at_us(self, chunk_of: Array) -> Array:
        return np.array([source.read_at_us for source, _ in self._source_of])[chunk_of]

    def chunks_at(self, positions: Array) -> Array:
        """The chunk of each position; they must be in order."""
        return _spread(np.arange(len(self.chunks)), self._starts[:-1], positions)

    def lines_at(self, positions: Array) -> Iterator[tuple[int, int, int, bytes]]:
        """The position, chunk, offset and text of the lines that start at these positions."""
        if not len(positions):
            return
        facts = positions, self.chunks_at(positions), self.offsets_at(positions)
        for position, chunk, offset in zip(*(column.tolist() for column in facts), strict=True):
            source, shift = self._source_of[chunk]
            start = position + shift
            yield position, chunk, offset, source.text[start : source.text.index(b"\n", start)]

    def lines(self) -> Iterator[tuple[int, int, bytes]]:
        """The chunk, offset and text of every line, for a format whose lines are few."""
        starts = np.concatenate([block.scan(b"\n")[2] + block.base for block in self.blocks()])
        return (line[1:] for line in self.lines_at(starts))

    def zones_at(self, positions: Array) -> tuple[list[str], Array]:
        """The chunks' time zones, and each position's index among them."""
        zones, zone_of = self._zones
        return zones, _spread(zone_of, self._starts[:-1], positions)

    @cached_property
    def _zones(self) -> tuple[list[str], Array]:
        zones: dict[str, int] = {}
        zone_of = np.array([zones.setdefault(chunk.time_zone, len(zones)) for chunk in self.chunks])
        return list(zones), zone_of

    @cached_property
    def _runs(self) -> Array:
        each = [chunk.runs for chunk in self.chunks]
        runs = np.fromiter(chain.from_iterable(chain.from_iterable(each)), np.int64).reshape(-1, 3)
        runs[:, 0] += np.repeat(self._starts[:-1], [len(chunk) for chunk in each])
        return np.ascontiguousarray(runs.T)

    def offsets_at(self, positions: Array) -> Array:
        starts, offsets, _ = self._runs
        return np.asarray(positions + _spread(offsets - starts, starts, positions))

    def line_numbers(self, positions: Array) -> Array:
        """Needs the start of every line."""
        starts, _, numbers = self._runs
        ahead = numbers - np.searchsorted(positions, starts)
        return np.asarray(np.arange(len(positions)) + _spread(ahead, starts, positions))

    def spread(self, attribute: str, dtype: Any, chunk_of: Array) -> Array:
        return np.array(list(map(attrgetter(attribute), self.chunks)), dtype)[chunk_of]

    def name_column(self, attribute: str, chunk_of: Array) -> pa.Array:
        return names(list(map(attrgetter(attribute), self.chunks)), chunk_of)

    @cached_property
    def _places(self) -> tuple[list[tuple[Any, ...]], Array]:
        """The jobs, nodes, clusters and labels of runs of like chunks, and each chunk's run."""
        runs = [(place, len(list(run))) for place, run in groupby(self.chunks, _PLACE)]
        places, sizes = zip(*runs, strict=True)
        return list(zip(*places, strict=True)), np.arange(len(runs)).repeat(sizes)

    def job_hashes(self, chunk_of: Array) -> Array:
        (jobs, *_), run_of = self._places
        hashes = np.array([xxhash.xxh3_64_intdigest(job.encode()) for job in jobs], np.uint64)
        return np.asarray(hashes[run_of][chunk_of])

    def place_columns(self, chunk_of: Array, hosts: Sequence[str], host_of: Array) -> dict[str, pa.Array]:
        (jobs, nodes, clusters, labels), run_of = self._places
        node_of = place_of = run_of[chunk_of]
        if None in nodes:
            named = np.array([node is not None for node in nodes])
            nodes, node_of = (*nodes, *hosts), np.where(named[place_of], place_of, host_of + len(nodes))
        return {
            "job": names(jobs, place_of),
            "host": names(hosts, host_of),
            "node": names(nodes, node_of),
            "cluster": names(clusters, place_of),
            "labels": names(list(map(labels_json, labels)), place_of),
        }

    def origin(self, chunk: int, offset: int, host: str | None) -> dict[str, Any]:
        return origin_columns(self.chunks[chunk], offset, self._source_of[chunk][0].read_at_us, host)


def origin_columns(file: FileOrigin, offset: int, read_at_us: int, host: str | None = None) -> dict[str, Any]:
    """The columns that say where a row of events, topology or rejects comes from."""
    return {
        "job": file.job,
        "host": host,
        "node": file.node or host,
        "cluster": file.cluster,
        "labels": labels_json(file.labels),
        "path": file.path,
        "file_id": file.file_id,
        "offset": offset,
        "read_at": read_at_us,
        # Not a column. It dates the reports of an old log.
        "modified_at": file.modified_at_us,
    }


def labels_json(labels: dict[str, str]) -> str:
    return _as_json(tuple(labels.items())) if labels else "{}"


@lru_cache(4096)
def _as_json(pairs: tuple[tuple[str, str], ...]) -> str:
    return json.dumps(dict(pairs), sort_keys=True)
