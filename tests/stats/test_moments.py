import numpy as np
import pytest
from scipy.stats import spearmanr

from yeasayer.stats.moments import compute_d_prime, compute_margin_offset, compute_rank_correlation


def test_offset_weights_classes_equally():
    margins, labels = np.array([5.0, 7.0, 3.0, 1.0]), np.array([True, True, False, False])
    assert compute_margin_offset(margins, labels) == pytest.approx(margins.mean() / margins.std())
    imbalanced_indices = [0, 1, *[2, 3] * 9]
    assert compute_margin_offset(
        margins[imbalanced_indices], labels[imbalanced_indices]
    ) == pytest.approx(compute_margin_offset(margins, labels))
    assert compute_d_prime(margins, labels) == pytest.approx(4)


def test_statistics_are_none_when_margins_are_constant():
    margins, labels = np.full(6, 0.1), np.arange(6) < 3
    assert compute_margin_offset(margins, labels) is None
    assert compute_d_prime(margins, labels) is None
    assert compute_rank_correlation(margins, np.arange(6.0)) is None


def test_rank_correlation_matches_spearman_with_ties():
    first, second = np.random.default_rng(0).integers(5, size=(2, 40)).astype(float)
    assert compute_rank_correlation(first, second) == pytest.approx(
        spearmanr(first, second).statistic
    )
