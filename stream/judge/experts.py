"""Attribute: tells a GPU whose experts get more tokens from one that is slow.

In each all-to-all a GPU either sends its own tokens away or takes in those of its experts, and the results go
back the same way. So half of its bytes are the same for all, and the other half grow with its work.
"""

import numpy as np

from laterank.stream.columns import Array
from laterank.stream.judge import constants
from laterank.stream.judge.cost import Assessment
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.measure import exchange_bytes
from laterank.stream.judge.scorer import Scorer


def has_more_tokens(
    layout: Layout, scorer: Scorer, gpu: int, run: Assessment, samples: int, page_score: float
) -> bool:
    """Whether they can explain its lead in own time over each group of its peers, and over its past."""
    if not layout.exchanges[gpu]:
        return False
    size_bytes = exchange_bytes(scorer.history[:, :, -samples:].sum(axis=2))
    work, work_before = (
        run.own[gpu] * _extra_share(layout, gpu, each)
        for each in (size_bytes, scorer.past.usual.get("exchange_bytes", size_bytes))
    )
    if not (work >= page_score).any():
        return False
    member = layout.groups.gpu
    leads = (run.own[member] - layout.groups.typical(run.own[member]))[member == gpu]
    explains_leads = (leads - work).max() < max(page_score, constants.PART_OF_WORST * work.max())
    explains_rise = max((work - work_before).max(), 0) >= constants.PART_OF_WORST * run.measured[gpu]
    return bool(explains_leads and explains_rise)


def _extra_share(layout: Layout, gpu: int, size_bytes: Array) -> Array:
    """For each group of the GPU: the share of its experts' tokens that a typical member would not have."""
    member = layout.groups.gpu
    size_bytes = size_bytes[member]
    more_bytes = np.maximum(size_bytes - layout.groups.typical(size_bytes), 0)
    shares: Array = (2 * more_bytes / np.maximum(size_bytes + more_bytes, 1))[member == gpu]
    return shares
