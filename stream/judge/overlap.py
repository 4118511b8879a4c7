"""Tells waiting that costs time from waiting that hides behind compute."""

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, extend
from laterank.stream.judge.layout import Layout

_STATE = dict.fromkeys(("turns", "straight", "level_us", "peak_us"), 0.0)
# Lateness that starts afresh keeps its direction a third of the time; see laterank.stream.matching.
_CLIMBING_SHARE = 0.46
_LEAST_TURNS = 24


class Overlap(msgspec.Struct):
    channels: Columns = {}

    def hidden_share(self, layout: Layout, rows: Columns) -> Array:
        """For each row, the share of its lateness that was merely carried over from earlier collectives."""
        channel = layout.of_series["channel"]
        count, active = int(channel.max()) + 1, channel[rows["series"]]
        if len(self.channels.get("turns", ())) < count:
            extend(self.channels, count, _STATE)
        state = self.channels
        fading = np.where(np.bincount(active, rows["level_us"], count) > 0, 0.6, 1)
        for name in _STATE:
            state[name] = state[name] * fading + np.bincount(active, rows[name], count)
        climbing = (state["turns"] >= _LEAST_TURNS) & (state["straight"] > _CLIMBING_SHARE * state["turns"])
        hidden: Array = (climbing * (1 - state["peak_us"] / np.maximum(state["level_us"], 1)))[active]
        return hidden
