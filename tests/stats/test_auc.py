import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from yeasayer.stats import auc as auc_module
from yeasayer.stats.auc import (
    compute_auc,
    compute_weighted_auc,
    count_within_group_pairs,
    divide_or_nan,
)

GROUP_COUNT = 4
SCORES = st.sampled_from([-np.inf, -1.0, -0.0, 0.0, 1.0, np.inf]) | st.floats(-3, 3)
TRIALS = st.lists(
    st.tuples(SCORES, st.booleans(), st.integers(0, GROUP_COUNT - 1)), min_size=1
).map(lambda rows: [np.array(column) for column in zip(*rows, strict=True)])
deterministic_settings = settings(derandomize=True, deadline=None)


def compute_pair_outcomes(scores, labels):
    positives, negatives = scores[labels, None], scores[~labels]
    return (positives > negatives) + (positives == negatives) / 2


def compute_reference_auc(scores, labels):
    outcomes = compute_pair_outcomes(scores, labels)
    return outcomes.mean() if outcomes.size else np.nan


@deterministic_settings
@given(TRIALS)
def test_auc_equals_fraction_of_concordant_pairs(trials):
    scores, labels, _ = trials
    assert compute_auc(scores, labels) == pytest.approx(
        compute_reference_auc(scores, labels), nan_ok=True
    )


@deterministic_settings
@given(TRIALS, st.lists(st.integers(0, 3), min_size=GROUP_COUNT, max_size=GROUP_COUNT))
def test_weighted_auc_equals_auc_of_repeated_groups(trials, counts):
    scores, labels, groups = trials
    indices = np.repeat(np.arange(len(scores)), np.array(counts)[groups])
    [value] = compute_weighted_auc(scores, labels, groups, np.array(counts, dtype=float)[:, None])
    assert value == pytest.approx(
        compute_reference_auc(scores[indices], labels[indices]), nan_ok=True
    )


def test_weighted_auc_matches_sklearn_across_chunks(monkeypatch):
    monkeypatch.setattr(auc_module, "_MAX_CHUNK_ELEMENTS", 1)
    rng = np.random.default_rng(0)
    labels, groups, weights = (
        rng.random(500) < 0.2,
        rng.integers(30, size=500),
        rng.random((30, 19)),
    )
    scores = (labels + rng.standard_normal(500)).round(1)
    assert compute_auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))
    expected = [roc_auc_score(labels, scores, sample_weight=column[groups]) for column in weights.T]
    assert compute_weighted_auc(scores, labels, groups, weights) == pytest.approx(expected)


@deterministic_settings
@given(TRIALS)
def test_within_group_counts_exclude_pairs_across_groups(trials):
    scores, labels, groups = trials
    concordant_counts, pair_counts = count_within_group_pairs(scores, labels, groups, GROUP_COUNT)
    for group in range(GROUP_COUNT):
        outcomes = compute_pair_outcomes(scores[groups == group], labels[groups == group])
        assert (concordant_counts[group], pair_counts[group]) == (outcomes.sum(), outcomes.size)


@pytest.mark.filterwarnings("error")
def test_safe_divide_returns_nan_when_denominator_is_zero():
    np.testing.assert_equal(
        divide_or_nan(np.array([1.0, 1, 0]), np.array([2.0, 0, 0])), [0.5, np.nan, np.nan]
    )
