"""Order statistics within groups, for comparing a GPU with its peers."""

import numpy as np

from laterank.stream.columns import Array, Runs, changes
from laterank.stream.judge.constants import TYPICAL


def group_quantile(group: Array, values: Array, share: float) -> Array:
    """For each row, that quantile of its group, itself included."""
    order = np.lexsort((values, group))
    if len(order) and group[order[0]] == group[order[-1]]:  # A single group is the usual case.
        return np.full(len(order), values[order[min(int(len(order) * share), len(order) - 1)]], float)
    runs = Runs(changes(group[order]))
    result = np.empty(len(order))
    pick = np.minimum(runs.starts + (runs.sizes * share).astype(np.int64), runs.lasts)
    result[order] = runs.spread(values[order][pick])
    return result


def quantile(values: Array, share: float) -> float:
    """One of the values itself, and far quicker on short arrays than numpy's."""
    place = min(int(values.size * share), values.size - 1)
    return float(np.partition(values, place, axis=None)[place])


def typical_of(values: Array, share: float = TYPICAL) -> float:
    """The typical one of the values that are known; 1 if none is."""
    values = np.sort(values[~np.isnan(values)])
    return float(values[int((len(values) - 1) * share)]) if len(values) else 1.0
