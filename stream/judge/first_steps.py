"""Tells whether a job may still be in its first few steps, whose laggards prove nothing.

Until a step has been seen to end, one long step with many collectives looks like many short ones.
"""

from laterank.stream.judge.anchors import LONGEST_STEP_US
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.pace import EXCESS, WALL_US, Pace

# An anchor with a shorter period has run too often for one step by the time that a span has passed.
_QUICK_US = 200_000
# How often an anchor may run in one step that is longer than a span.
_LAYERS_IN_STEP, _BUCKETS_IN_STEP = 100, 9
# So few buckets fill a span only if they are this far apart.
_SPAN_FILLING_US = 1_300_000
# With records lost, buckets cannot be told by how their lateness climbs.
_LOSSY_BUCKETS_IN_STEP = 40
# Kernels are compiled and tuned in the first step.
_LONGEST_FIRST_STEP_US = 3 * LONGEST_STEP_US


def may_be_starting(pace: Pace, layout: Layout, gpu: int) -> bool:
    """For a GPU that has had no calm stretch with which to compare the present."""
    excess, wall_us = pace.history[[EXCESS, WALL_US], gpu]
    # A faint laggard hovers about the threshold, and its time just under it is no calm.
    kept_pace = (wall_us > 0) & (excess < 0.3 * excess[-pace.span_points :].mean())
    was_calm = pace.calm.gpus["wall_us"][gpu] >= 3 * wall_us.max() and kept_pace.sum() >= 3
    return not was_calm and is_early(pace, layout, gpu)


def is_early(pace: Pace, layout: Layout, gpu: int) -> bool:
    facts, channels = layout.of_series, pace.anchors.channels
    started_us, anchor = channels["first_us"].min(), pace.anchors.series[gpu]
    age_us, ops = pace.cut_us - started_us, channels["ops"][facts["channel"][anchor]]
    if age_us > _LONGEST_FIRST_STEP_US:
        return False
    if layout.stage[gpu] >= 0 and not _has_shown_its_step(pace, layout, gpu):
        return True
    if pace.step_us <= _QUICK_US:
        return False
    scatters = facts["channel"][facts["scatters"] & (facts["comm"] == facts["comm"][anchor])]
    if pace.anchors.shard_layers(layout)[gpu]:
        # The first gradients came after a forward pass, which is a third of a step.
        return bool(age_us < 8 * (channels["first_us"][scatters[0]] - started_us))
    # Tensor parallelism keeps to one host, and the hosts are joined only when a step ends.
    joining = facts["channel"][facts["synchronous"] & (facts["nnodes"] > 1) & (facts["gpu"] == gpu)]
    if facts["nnodes"][anchor] == 1 and len(joining) and channels["ops"][joining].max() < 2:
        return True
    if age_us > LONGEST_STEP_US:
        return False
    # Pipelines that have not yet exchanged gradients.
    if facts["p2p"][anchor] and pace.has_siblings:
        return True
    if (facts["gathers"][anchor] and not len(scatters)) or (pace.has_siblings and not layout.host.max()):
        return bool(ops < _LAYERS_IN_STEP)
    # A pipeline's gradients first go out as its first step ends, and its buckets are far closer than that.
    first_step_us = channels["first_us"][facts["channel"][anchor]] - started_us
    if (
        layout.stage[gpu] >= 0
        and facts["nnodes"][anchor] > 1
        and first_step_us / 4 < pace.step_us < first_step_us * 2
    ):
        return False
    if pace.loses_many():
        return bool(ops < _LOSSY_BUCKETS_IN_STEP)
    return bool(ops < _BUCKETS_IN_STEP and pace.step_us > _SPAN_FILLING_US)


def _has_shown_its_step(pace: Pace, layout: Layout, gpu: int) -> bool:
    """Whether a pipeline has twice run a collective that joins stages or hosts, as at a step's end."""
    facts = layout.of_series
    ops, own = pace.anchors.channels["ops"][facts["channel"]], facts["gpu"] == gpu
    enders = layout.across_stages
    # Sharded layers join hosts in every microbatch, and a few slow ones would fill the span.
    if pace.step_us < _QUICK_US or not pace.anchors.shard_layers(layout)[gpu]:
        enders = enders | (facts["synchronous"] & (facts["nnodes"] > 1))
    return bool(ops[enders & own if (enders & own).any() else enders].max(initial=0) >= 2)
