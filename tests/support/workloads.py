"""Writes the records of a job step by step, for workloads that the simulator does not have."""

import math
from collections import Counter

import numpy as np

from tests.support.stages import frame, judge_frames, record

_BYTES_PER_S = 100e9


class Workload:
    """Rank r has pid 100 + r. Each has a lasting speed within about a percent of the others'."""

    def __init__(self, ranks=8, per_host=4, seed=0):
        self._rng, self._per_host = np.random.default_rng(seed), per_host
        self.ranks, self.now_s = np.arange(ranks), np.zeros(ranks)
        self.slowness = self._rng.normal(1, 0.008, ranks)
        self._seqs, self._lines = Counter(), []

    def compute(self, seconds):
        self.now_s = self.now_s + seconds * self.slowness * self._rng.normal(1, 0.01, len(self.ranks))

    def uneven(self, deviation):
        return self._rng.lognormal(0, deviation, len(self.ranks))

    def pause(self, seconds, ranks=slice(None)):
        self.now_s[ranks] += seconds

    def all_reduce(self, size=None):
        """In groups of so many neighbouring ranks, or of all."""
        for group in self.ranks.reshape(-1, size or len(self.ranks)):
            comm, done_s = f"0xa{len(group)}0{group[0]}", self.now_s[group].max() + 0.002
            for rank in group:
                self._write(rank, group, comm, "AllReduce", self.now_s[rank], done_s)
            self.now_s[group] = done_s

    def all_to_all(self, size_bytes):
        """`size_bytes` is [sender, receiver]."""
        done_s = self.now_s.max() + size_bytes.max() / _BYTES_PER_S
        for rank in self.ranks:
            self._seqs["0xe", rank, "lanes"] += 2
            for shift in range(1, len(self.ranks)):
                self._write_lanes(rank, "0xe", shift, size_bytes, done_s)
        self.now_s[:] = done_s

    def pass_on_while_computing(self, seconds):
        """One hop of ring attention."""
        size_bytes = np.full((len(self.ranks),) * 2, 1 << 26)
        met_s = np.max([np.roll(self.now_s, shift) for shift in (-1, 0, 1)], axis=0)
        done_s = met_s + size_bytes[0] / _BYTES_PER_S
        for rank in self.ranks:
            self._write_lanes(rank, "0xc", 1, size_bytes, done_s[rank])
        self.compute(seconds)
        self.now_s = np.maximum(self.now_s, done_s)

    def judged(self):
        return judge_frames(frame("all", [line for _, line in sorted(self._lines, key=lambda each: each[0])]))

    def _write_lanes(self, rank, comm, shift, size_bytes, done_s):
        after, before = (rank + shift) % len(self.ranks), (rank - shift) % len(self.ranks)
        for op, peer, size in (
            ("Send", after, size_bytes[rank, after]),
            ("Recv", before, size_bytes[before, rank]),
        ):
            self._write(rank, self.ranks, comm, op, self.now_s[rank], done_s, int(peer), int(size))

    def _write(self, rank, group, comm, op, started_s, done_s, peer=None, size_bytes=1 << 24):
        counter = comm, rank, op if peer is None else "lanes"
        self._seqs[counter] += 1
        phase_s = rank / len(self.ranks)
        dump_s = math.ceil(done_s - phase_s) + phase_s
        place = {"host": f"host{rank // self._per_host}", "pid": 100 + int(rank), "peer": peer}
        seq, exec_us = self._seqs[counter] - (peer is None), round((done_s - started_s) * 1e6)
        line = record(
            int(rank - group[0]), seq, dump_s, exec_us, nranks=len(group), comm=comm, op=op, **place
        )
        line = line.replace(f'"nnodes":{len(group)}', f'"nnodes":{math.ceil(len(group) / self._per_host)}')
        self._lines.append((dump_s, line.replace(f":{1 << 24},", f":{size_bytes},")))
