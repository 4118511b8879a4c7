import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laterank.model.errors import BadInput, NewerFormat
from laterank.stream import snapshots
from laterank.stream.columns import Backlog, Index, distinct, order_by
from laterank.stream.judge.peer_groups import PeerGroups

# Narrow values take the packed sort, and wide ones each of its fallbacks.
numbers = st.integers(-3, 3) | st.integers(0, 2**29) | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(st.tuples(numbers, numbers), min_size=1), st.sampled_from([1, 130]))
def test_order_is_that_of_a_stable_sort(rows, copies):
    rows = rows * copies
    keys = np.array(rows, np.int64).T
    assert order_by(*keys).tolist() == sorted(range(len(rows)), key=rows.__getitem__)


@given(st.lists(numbers), st.sampled_from([1, 9]), st.sampled_from([1, 130]))
def test_distinct_keys_come_in_order_of_appearance(keys, run, copies):
    column = np.array(keys * copies, np.int64).repeat(run)
    found, places = distinct(column)
    assert (found.tolist(), found[places].tolist()) == (list(dict.fromkeys(keys)), column.tolist())


@given(st.lists(numbers, unique=True), st.lists(numbers))
def test_index_numbers_keys_in_order_of_adding(known, asked):
    index = Index()
    for part in (known[:2], known[2:]):
        index.add(np.array(part, np.int64))
    found = index.find(np.array(known + asked, np.int64)).tolist()
    assert found == [known.index(key) if key in known else -1 for key in known + asked]


@given(st.lists(st.lists(st.integers(0, 9))), st.integers(0, 10))
def test_backlog_splits_at_the_cut_and_keeps_the_order(parts, cut):
    backlog = Backlog("ts")
    for part in parts:
        backlog.add({"ts": np.array(part, np.int64)})
    times = [time for part in parts for time in part]
    assert list(backlog.pop_before(cut).get("ts", [])) == [time for time in times if time < cut]
    assert list(backlog.pop_before(99).get("ts", [])) == [time for time in times if time >= cut]


def test_a_gpu_is_never_its_own_reference_and_half_the_peers_may_be_slow():
    groups = PeerGroups(np.arange(10), np.array([0, 0, *[1] * 8]), host_of_gpu=np.arange(10))
    own = np.array([0.5, 0.9, *[0.5] * 4, *[0.9] * 4])
    assert groups.typical(own).tolist() == [0.9, 0.5, *[0.5] * 8]


def test_state_of_another_window_or_a_later_release_is_refused(monkeypatch):
    saved = snapshots.dump({"a": np.arange(3)}, 2_000_000)
    assert snapshots.load(saved, dict[str, np.ndarray], 2_000_000)["a"].tolist() == [0, 1, 2]
    with pytest.raises(BadInput, match="--window 2"):
        snapshots.load(saved, dict, 5_000_000)
    monkeypatch.setattr(snapshots, "FORMAT", snapshots.FORMAT - 1)
    with pytest.raises(NewerFormat, match="Upgrade"):
        snapshots.load(saved, dict, 2_000_000)
