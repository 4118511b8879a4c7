"""Gathers the text of one poll into a frame."""

from typing import Any

from laterank.model.frames import Chunk, Draft, FrameHeader, Heartbeat, Refusal, Watermark
from laterank.producers.filter.extract import Extracted
from laterank.producers.identity.names import as_utf8
from laterank.producers.tail.logfile import Origin
from laterank.producers.tail.source_options import SourceOptions


class FrameBuilder:
    def __init__(self, agent: str, options: SourceOptions) -> None:
        self._agent, self._options = agent, options
        self.lines = 0
        self._chunks: list[Chunk] = []
        self._texts: list[bytes] = []
        self._refusals: list[Refusal] = []

    def add(
        self,
        extracted: Extracted,
        origin: Origin,
        path: str,
        node: str | None,
        modified_s: float | None = None,
    ) -> None:
        options = self._options
        file: dict[str, Any] = {"job": origin.job, "path": as_utf8(path), "node": node}
        file |= {"cluster": options.cluster, "labels": origin.labels | options.labels}
        text: dict[str, Any] = file | {"sample": options.sample, "time_zone": options.time_zone}
        text["modified_at_us"] = modified_s and round(modified_s * 1e6)
        for file_id, piece in extracted.pieces:
            self._chunks.append(
                Chunk(kind=piece.kind, file_id=file_id, runs=piece.runs, size_bytes=piece.size_bytes, **text)
            )
            self._texts.append(piece.text)
            self.lines += piece.lines
        for file_id, offset, reason in extracted.refusals:
            self._refusals.append(Refusal(file_id=file_id, offset=offset, reason=reason, **file))

    def draft(self, now_s: float, watermarks: list[Watermark], heartbeat: Heartbeat | None) -> Draft:
        header = FrameHeader(
            agent=self._agent,
            read_at_us=round(now_s * 1e6),
            chunks=self._chunks,
            refusals=self._refusals,
            watermarks=watermarks,
            heartbeat=heartbeat,
        )
        draft = Draft(header, self._texts)
        self._chunks, self._texts, self._refusals = [], [], []
        return draft
