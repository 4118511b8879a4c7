"""The groups of GPUs that do the same work, and so can be compared with each other."""

from functools import cached_property

import numpy as np

from laterank.stream.columns import Array, Runs, changes, dense_ranks, order_by
from laterank.stream.judge.constants import TYPICAL


def typical_share(on_one_host: Array) -> Array:
    """The quantile of a typical member. It is lower if one host, which may be slow as a whole, has most."""
    return TYPICAL * np.where(on_one_host < 1, np.minimum(2 * (1 - on_one_host), 1), 1)


class PeerGroups:
    """Each array has a row for each membership. Every group has two or more members."""

    def __init__(self, gpu: Array, group: Array, host_of_gpu: Array) -> None:
        self.gpu, self.group, self._host = gpu, dense_ranks(group), host_of_gpu
        self._sizes, count = np.bincount(self.group), len(host_of_gpu)
        cell, most = dense_ranks(self.group * count + host_of_gpu[gpu]), np.zeros_like(self._sizes)
        np.maximum.at(most, self.group, np.bincount(cell)[cell])
        self.spans_hosts: Array = (most < self._sizes)[self.group]
        # Where the group's typical value stands, once the values are sorted by group and size.
        within = ((self._sizes - 1) * typical_share(most / self._sizes)).astype(np.int64)
        self._typical_at = (self._sizes.cumsum() - self._sizes + within)[self.group]

    def typical(self, values: Array) -> Array:
        """For each membership, the typical value among the group's other members."""
        ordered = values[np.lexsort((values, self.group))]
        # Leaving out a row at or below that place moves the next value there.
        typical: Array = ordered[self._typical_at + (values <= ordered[self._typical_at])]
        return typical

    @cached_property
    def widest(self) -> tuple["PeerGroups", Array]:
        """The groups that are some GPU's widest, and for each membership in them whether it is that GPU's own
        widest. That is its largest group, and one that spans hosts if it has any."""
        gpu, group, sizes = self.gpu, self.group, self._sizes
        if np.bincount(gpu).max(initial=0) <= 1:  # No GPU is in two groups.
            return self, np.ones(len(gpu), bool)
        # Of equal groups, the one whose members are furthest apart is the data-parallel one.
        spread = np.bincount(group, np.abs(gpu - (np.bincount(group, gpu) / sizes)[group]))
        order = order_by(gpu, ~self.spans_hosts, -sizes[group], -spread[group].astype(np.int64), group)
        own = np.zeros(len(gpu), bool)
        own[order[Runs(changes(gpu[order])).starts]] = True
        used = np.isin(group, group[own])
        return PeerGroups(gpu[used], group[used], self._host), own[used]
