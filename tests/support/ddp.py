"""Records of a data-parallel job whose layers and gradient buckets differ in size, as a real model's do.

It shares no code with the simulator.
"""

import json
import math

import numpy as np

from tests.support.stages import frame, judge_frames, record

SLOW_RANK, _RANKS, _LAYERS = 5, 8, 12


def ddp_job(step_s, steps, *, microbatches=1, slower=1.0, slow_steps=(), after_step=None, **recording):
    """Judges the job. SLOW_RANK is always 1.5% slow, and `slower` times that in `slow_steps`.

    `after_step(step, done_s)` may add lines. With `lined_up`, an unrecorded all-to-all ends each layer.
    """
    lined_up, rng = recording.pop("lined_up", False), np.random.default_rng(1)
    work, sizes = rng.uniform(0.3, 2, _LAYERS), rng.integers(2 << 20, 60 << 20, _LAYERS)
    work *= 0.3 * step_s / microbatches / work.sum()
    now_s, sent_s, done, lines = np.zeros(_RANKS), 0.0, [], []
    for step in range(steps):
        speeds = np.ones(_RANKS)
        speeds[SLOW_RANK] = 1.015 * (slower if step in slow_steps else 1)
        now_s += work.sum() * (3 * microbatches - 2) * speeds * rng.normal(1, 0.002, _RANKS)
        for layer in range(_LAYERS):
            now_s += 2 * work[layer] * speeds * rng.normal(1, 0.01, _RANKS)
            if lined_up:
                now_s = now_s.max() + rng.uniform(0, 20e-6, _RANKS)
            started_s = np.maximum(now_s, sent_s)
            sent_s = started_s.max() + 0.02 * step_s * sizes[layer] / sizes.sum()
            done.append((sent_s, sent_s - started_s, sizes[layer]))
        now_s[:] = sent_s
        lines += after_step(step, sent_s) if after_step else []
    lines += _written(done, **recording)
    lines.sort(key=lambda line: json.loads(line)["metadata"]["dump_timestamp_us"])
    return judge_frames(frame("all", lines))


def _written(done, dump_every_s=1, single_slot=False):
    for rank in range(_RANKS):
        phase_s = dump_every_s * rank / _RANKS
        dumps_s = [math.ceil((at_s - phase_s) / dump_every_s) * dump_every_s + phase_s for at_s, *_ in done]
        for seq, (at_s, (_, exec_s, size)) in enumerate(zip(dumps_s, done, strict=True)):
            if not (single_slot and dumps_s[seq + 1 : seq + 2] == [at_s]):
                line = record(rank, seq, at_s, round(exec_s[rank] * 1e6), nranks=_RANKS)
                yield line.replace(str(1 << 24), str(size))
