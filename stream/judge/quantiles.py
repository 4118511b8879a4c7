"""Order statistics within groups, for comparing a GPU with its peers."""

import numpy as np

from laterank.stream.columns import Array, Runs, changes
from laterank.stream.judge.constants import TYPICAL


def typical_peer(group: Array, values: Array, shares: Array) -> Array:
    """For each row, its group's quantile in `shares` among the other rows; NaN where it has none."""
    ordered, sizes = values[np.lexsort((values, group))], np.bincount(group, minlength=len(shares))
    pick = (sizes.cumsum() - sizes + ((sizes - 1) * shares).astype(np.int64))[group]
    # Leaving out a row at or below that place moves the next value there.
    pick += values <= ordered[pick]
    typical: Array = np.where(sizes[group] > 1, ordered.take(pick, mode="clip"), np.nan)
    return typical


def group_quantile(group: Array, values: Array, share: float) -> Array:
    """For each row, that quantile of its group, itself included."""
    order = np.lexsort((values, group))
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
