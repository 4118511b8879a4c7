"""Finds the steps of a job whose anchor runs many times in each long one.

Gradient buckets pause for the forward pass, and a pipeline's layers for its bubble. Without this, one
step's laggard would be late at point after point, and pass for a lasting fault.
"""

import msgspec
import numpy as np

from laterank.stream.columns import Columns, take
from laterank.stream.judge.anchors import LONGEST_STEP_US, Anchors
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.overlap import Overlap
from laterank.stream.judge.quantiles import quantile

# A pause is this many times the usual time between two collectives.
_PAUSE_BEATS = 2.3
_KEPT_BEATS = 32
# A shorter one may be the dump thread's.
_LEAST_PAUSE_US = 1_900_000
# With quicker or more collectives between two pauses, those are checkpoints.
_LEAST_BEAT_US, _MOST_BEATS = 350_000, 100
_LEAST_BEATS = 3
# Outside a pipeline the pause is the forward pass, about a third of the step.
_MOST_PAUSES_IN_STEP = 8


class Rhythm(msgspec.Struct):
    started_us: int = 0
    channel: int = -1
    beats_us: list[float] = []
    # Where the last pause ended. A job's start counts as one.
    pause_seq: int = 0
    pause_us: int = 0
    # How often a collective between a pipeline's stages has run, and when it last did.
    ender_seq: int = 0
    ender_us: int = 0
    # The last few steps. Empty while the anchor's own period stands for the step.
    steps_us: list[int] = []

    @property
    def step_us(self) -> int:
        return min(self.steps_us, default=0)

    def follow(
        self, layout: Layout, anchors: Anchors, overlap: Overlap, rows: Columns, now_us: int, span_s: float
    ) -> bool:
        """Takes one window's rows, and returns whether a step of several anchors has just begun."""
        # A pipeline's last stage pauses longest.
        gpu, facts = int(layout.stage.argmax()), layout.of_series
        anchor, ops = anchors.series[gpu], anchors.channels["ops"]
        channel = int(facts["channel"][anchor])
        steps = int(ops[facts["channel"][layout.across_stages]].max(initial=0))
        if 0 < 3 * steps <= ops[channel]:
            began = self._observe_ender(steps, now_us, span_s * 1e6 / 2)
            if now_us - self.ender_us <= LONGEST_STEP_US:
                return began
        sharded = anchors.shard_layers(layout)[gpu]
        if sharded:
            # Layers are gathered all through a step, but their gradients pause.
            channel = int(facts["channel"][facts["scatters"] & (facts["comm"] == facts["comm"][anchor])][0])
        ours = np.flatnonzero(facts["channel"][rows["series"]] == channel)
        if not (len(ours) and facts["synchronous"][anchor]):
            return False
        sends = ops[facts["channel"][facts["p2p"] & (facts["gpu"] == gpu)]].max(initial=0)
        piped = layout.stage[gpu] >= 0
        within_steps = sharded or (piped and ops[channel] >= 0.9 * sends)
        climbing = overlap.climbing(paused=True)[channel]
        return self._observe_pauses(channel, take(rows, ours), now_us, within_steps, climbing, piped)

    def _observe_ender(self, seq: int, now_us: int, shortest_us: float) -> bool:
        """Takes how far a collective that ends each step has got, and returns whether it has just run."""
        if seq <= self.ender_seq:
            return False
        step_us = (now_us - (self.ender_us or self.started_us or now_us)) // (seq - self.ender_seq)
        self.ender_seq, self.ender_us = seq, now_us
        self.steps_us = [*self.steps_us[-2:], step_us] if shortest_us < step_us <= LONGEST_STEP_US else []
        return True

    def _observe_pauses(
        self, channel: int, rows: Columns, now_us: int, within_steps: bool, climbing: bool, piped: bool
    ) -> bool:
        """Takes the anchor's rows of one window, and returns whether a step began in it.

        `within_steps` says that it runs more than once in a step, and `climbing` is a sign of that.
        """
        self.started_us = self.started_us or now_us
        if channel != self.channel:
            self.channel, self.beats_us, self.steps_us = channel, [], []
            self.pause_seq, self.pause_us = int((rows["last_seq"] - rows["lap_ops"]).min()), now_us
        # Where a record is lost, so is the length of the pause before the next.
        whole = np.flatnonzero(rows["lap_ops"] == rows["ops"])
        if not len(whole):
            return False
        ops, lap_us, last_seq = (rows[name][whole] for name in ("ops", "lap_us", "last_seq"))
        usual_us = quantile(np.array(self.beats_us or [0]), 0.6)
        self.beats_us = [*self.beats_us[1 - _KEPT_BEATS :], quantile(lap_us / ops, 0.5)]
        if usual_us < _LEAST_BEAT_US or last_seq.max() - self.pause_seq > _MOST_BEATS:
            self.steps_us = []
        least_us = max(_PAUSE_BEATS * usual_us, _LEAST_PAUSE_US)
        gap_us = lap_us - (rows["last_us"] - rows["first_us"])[whole]
        paused = gap_us >= least_us
        seq = int((last_seq - ops + 1)[paused].max(initial=-1))
        beats, step_us = seq - self.pause_seq, now_us - self.pause_us
        if usual_us < _LEAST_BEAT_US or beats <= 0:
            return False
        self.pause_seq, self.pause_us = seq, now_us
        # All compute during a forward pass. During one rank's checkpoint, they wait.
        computing = quantile((rows["lap_inside_us"][whole] / np.maximum(lap_us, 1))[paused], 0.5) < 0.6
        within_steps |= climbing and computing
        if not (_LEAST_BEATS <= beats <= _MOST_BEATS and (within_steps or self.steps_us)):
            return False
        # Earlier pauses were missed, as when a fault has only now made them long enough.
        if not piped and step_us > _MOST_PAUSES_IN_STEP * gap_us.max():
            return False
        self.steps_us = [*self.steps_us[-2:], step_us]
        return True
