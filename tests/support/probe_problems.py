"""Problems for the dense probe solvers, and their comparison with scikit-learn."""

import numpy as np
from support.reference_probe import compute_reference_scores
from support.synthetic_states import make_correlated_states

from yeasayer.probes.logistic import fit_logistic


def make_problem(
    trial_count, dimension_count, separation=2, positive_rate=0.5, group_count=4, seed=0
):
    groups = np.arange(trial_count) % group_count
    labels = np.random.default_rng([seed, 7]).random(trial_count) < positive_rate
    features = make_correlated_states(labels, groups, dimension_count, separation, seed)
    return features, labels, groups[:, None] != np.arange(group_count + 1)


def assert_matches_reference(features, labels, train_masks):
    fits = fit_logistic(features, labels, train_masks)
    float64_features = features.astype(np.float64)
    expected = np.column_stack(
        [
            compute_reference_scores(float64_features, labels, train_mask)
            for train_mask in train_masks.T
        ]
    )
    # rtol is for outlier trials, whose scores are in the millions.
    np.testing.assert_allclose(fits.scores, expected, atol=1e-2, rtol=1e-4)
    np.testing.assert_allclose(
        float64_features @ fits.weights + fits.intercepts, expected, atol=1e-2, rtol=1e-4
    )
    return fits


def add_outlier_trial(features, labels, rng):
    features[rng.integers(len(features))] *= 1e4
    return features


def add_outlier_values(features, labels, rng):
    features.flat[rng.integers(features.size, size=3)] = 1e6
    return features


PERTURBATIONS = [
    add_outlier_trial,
    add_outlier_values,
    lambda features, labels, rng: features[rng.integers(4, size=len(features))],
    lambda features, labels, rng: features[np.arange(len(features)) // 2],
    lambda features, labels, rng: features[:, :1] * rng.standard_normal(features.shape[1]),
    lambda features, labels, rng: features * 0 + labels[:, None],
    lambda features, labels, rng: features * 1e-20,
    lambda features, labels, rng: rng.random(features.shape) < 2 / len(features),
    lambda features, labels, rng: rng.standard_cauchy(features.shape),
]
