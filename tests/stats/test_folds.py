import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.stats.folds import Folds, encode_groups

deterministic_settings = settings(derandomize=True, deadline=None)
SIZES = st.integers(1, 90).flatmap(
    lambda count: st.lists(st.integers(1, 20), min_size=count, max_size=count)
)


def make_groups(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@deterministic_settings
@given(st.lists(st.text(max_size=3), min_size=1))
def test_group_codes_index_sorted_names(names):
    assert encode_groups(names).tolist() == [sorted(set(names)).index(name) for name in names]


@deterministic_settings
@given(SIZES, st.integers(0, 100))
def test_folds_keep_groups_intact_and_are_not_empty(sizes, seed):
    groups = make_groups(sizes)
    folds = Folds.from_groups(groups, seed)
    assert set(folds.outer) == set(range(folds.count))
    assert set(folds.inner) == set(range(min(5, len(sizes))))
    assert len(set(zip(groups, folds.outer, folds.inner, strict=True))) == len(sizes)
    assert np.argwhere(~folds.train_mask).tolist() == [
        list(pair) for pair in enumerate(folds.outer)
    ]
    for partition in (folds.outer, folds.inner):
        assert np.ptp(np.bincount(partition)) <= max(sizes)


@pytest.mark.parametrize(("group_count", "fold_count"), [(2, 2), (40, 40), (41, 10), (600, 10)])
def test_folds_leave_one_group_out_when_groups_are_few(group_count, fold_count):
    assert Folds.from_groups(make_groups([3] * group_count), seed=0).count == fold_count


def test_folds_depend_on_seed_but_not_row_order():
    groups = make_groups([2] * 100)
    folds, reversed_folds, reseeded_folds = (
        Folds.from_groups(groups, 1),
        Folds.from_groups(groups[::-1], 1),
        Folds.from_groups(groups, 2),
    )
    assert np.array_equal(
        [folds.outer, folds.inner], [reversed_folds.outer[::-1], reversed_folds.inner[::-1]]
    )
    assert not np.array_equal(folds.outer, reseeded_folds.outer)
    assert not np.array_equal(folds.inner, reseeded_folds.inner)


@deterministic_settings
@given(st.lists(st.booleans(), min_size=6, max_size=6))
def test_can_train_requires_both_classes_in_every_training_set(labels):
    labels, folds = np.array(labels), Folds.from_groups(np.arange(6) // 2, seed=0)
    assert folds.can_train(labels) == all(
        len(set(labels[train_mask])) == 2 for train_mask in folds.train_mask.T
    )
