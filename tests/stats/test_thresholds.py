import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score

from yeasayer.stats.folds import Folds
from yeasayer.stats.thresholds import compute_balanced_accuracy, fit_fold_thresholds, fit_threshold


def make_sample(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(200) < 0.2
    return (labels + rng.standard_normal(200)).round(1), labels


def test_balanced_accuracy_matches_sklearn():
    scores, labels = make_sample(0)
    expected = balanced_accuracy_score(labels, scores > 0)
    assert compute_balanced_accuracy((scores > 0) == labels, labels) == pytest.approx(expected)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-6, 6), st.booleans()), min_size=2))
def test_fit_threshold_maximizes_balanced_accuracy(rows):
    scores, labels = (np.array(column) for column in zip(*rows, strict=True))
    levels = np.unique(scores)
    assume(len(levels) > 1 and len(set(labels)) > 1)
    accuracies = {
        threshold: compute_balanced_accuracy((scores > threshold) == labels, labels)
        for threshold in (levels[1:] + levels[:-1]) / 2
    }
    assert accuracies[fit_threshold(scores / 1, labels)] == pytest.approx(max(accuracies.values()))


def test_fit_threshold_returns_median_when_accuracies_tie():
    assert fit_threshold(np.arange(6.0), np.arange(6) % 2 == 1) == 2.5


def test_fit_threshold_predicts_false_when_scores_are_equal():
    assert fit_threshold(np.full(4, 1.5), np.arange(4) < 2) == 1.5


def test_fold_threshold_depends_only_on_training_trials():
    scores, labels = make_sample(1)
    folds = Folds.from_groups(np.arange(200) % 5, seed=0)
    thresholds = fit_fold_thresholds(scores, labels, folds)
    expected = [fit_threshold(scores[rows], labels[rows]) for rows in folds.train_mask.T]
    assert thresholds.tolist() == expected
    test_mask = folds.outer == 2
    perturbed_thresholds = fit_fold_thresholds(scores + 5 * test_mask, labels ^ test_mask, folds)
    assert perturbed_thresholds[2] == thresholds[2]
    assert perturbed_thresholds.tolist() != expected
