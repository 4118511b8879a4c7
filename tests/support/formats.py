"""Takes bytes through the sifter and the decoder, as a tailer would."""

import json

import pyarrow as pa

from laterank.frames import Chunk, Frame, FrameHeader, Refusal
from laterank.producers.sift.sifter import Sifter
from laterank.stream.decode.decoder import Decoder

READ_AT_US = 1_800_000_000_000_000


def sift(parts, **options):
    """Feeds the parts as they would be read: whole lines only, and a restart from the state before each."""
    results, state, rest, offset, line = [], None, b"", 0, 1
    for index, part in enumerate(parts):
        rest += part
        end = len(rest) if index == len(parts) - 1 else rest.rfind(b"\n") + 1
        sifter = Sifter(state=state, **options)
        results.append(sifter.feed(rest[:end], offset, line))
        state = json.loads(json.dumps(sifter.state()))
        rest, offset, line = rest[end:], offset + end, line + results[-1].lines
    return [*results, Sifter(state=state, **options).finish()]


def shipped(data, **options):
    return b"".join(piece.text for sifted in sift([data], **options) for piece in sifted.pieces)


def frame_of(sifted, *, job="job", path="log", file_id=1, **fields):
    where = {"job": job, "path": path, "file_id": file_id}
    chunks = [
        Chunk(kind=piece.kind, runs=piece.runs, size_bytes=len(piece.text), **where, **fields)
        for piece in sifted.pieces
    ]
    refusals = [Refusal(offset=offset, reason=reason, **where) for offset, reason in sifted.refusals]
    header = FrameHeader(agent="agent", read_at_us=READ_AT_US, chunks=chunks, refusals=refusals)
    return Frame(header, b"".join(piece.text for piece in sifted.pieces))


def frames_of(*parts, **fields):
    return [frame_of(sifted, **fields) for sifted in sift(parts)]


def as_lists(*batches):
    """The rows of one or more calls of `decode`, as dicts by table. Times become microseconds."""
    rows = {name: [] for name in ("collectives", "calls", "events", "topology", "rejects")}
    for batch in batches:
        for name, table in batch.items():
            table.validate(full=True)
            plain = [
                (field.name, pa.int64() if pa.types.is_timestamp(field.type) else field.type)
                for field in table.schema
            ]
            rows[name] += table.cast(pa.schema(plain)).to_pylist()
    for name in ("events", "topology", "rejects"):
        rows[name].sort(key=lambda row: (row["file_id"], row["offset"], row.get("kind", row.get("reason"))))
    return rows


def read(*parts, **fields):
    return as_lists(Decoder().decode(frames_of(*parts, **fields)))
