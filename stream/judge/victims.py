"""Keeps a page from GPUs whose score may be another's doing, where the discounts have left some of it."""

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.pace import BEHIND, BEHIND_PEERS, EXCESS, HELD_UP, Pace


def may_be_victims(pace: Pace, layout: Layout, gpus: Array, points: int, savings: Array) -> Array:
    """`savings` are all GPUs' scores over these points."""
    score, behind_peers = savings[gpus], pace.mean(BEHIND_PEERS, points, gpus)
    # A GPU that mostly waits for its peers only seems late, as their waits were counted twice.
    unwaited = behind_peers <= -0.5 * score
    suspect = is_held_up(pace, layout, points)[gpus]
    if pace.loses_many():
        # Own time then rests on guesses, so the collectives that were matched must bear it out.
        behind = np.sort(pace.history[BEHIND, gpus, -points:], axis=1)[:, :-1].mean(axis=1)
        elsewhere = pace.mean(BEHIND, points, gpus) - behind_peers
        unwaited |= (behind < 0.2 * score) | (elsewhere <= -0.05 * score)
        # A victim whose waiting went unrecorded looks as late as the GPU that it waited for.
        suspect |= score < pace.anchors.worst_partner(layout, savings)[gpus]
        suspect |= (score < 0.8 * savings.max()) & (behind_peers < 0.5 * score)
    victims: Array = suspect | (unwaited & ~pace.anchors.alone()[gpus])
    return victims


def is_held_up(pace: Pace, layout: Layout, points: int) -> Array:
    """Whether a GPU waits elsewhere, and has an excess only because its peers wait beside their compute.

    A lesser culprit waits too, for the greater. But the others in their group then have no excess.
    """
    excess, held_up = pace.mean(EXCESS, points), pace.mean(HELD_UP, points)
    worst = pace.anchors.worst_partner(layout, excess)
    shared = pace.anchors.typical_partner(layout, excess)
    with_fellows = (held_up > 0.45 * worst) & (shared > 0.3 * excess)
    for_a_link = (held_up > 0.5 * excess) & (worst < 1.2 * excess)
    held: Array = with_fellows | for_a_link
    return held
