"""The published probes, compared with reference implementations."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.probes import contrast
from yeasayer.probes.learners import fit_mass_mean, fit_standardizer


@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    trial_count=st.integers(6, 40), dimension_count=st.integers(1, 30), scale=st.floats(1e-4, 1e4)
)
def test_whitened_mass_mean_matches_pseudo_inverse_at_any_scale(
    trial_count, dimension_count, scale
):
    features = np.random.default_rng(trial_count).normal(size=(trial_count, dimension_count))
    labels = np.arange(trial_count) % 3 == 0
    positives, negatives = features[labels], features[~labels]
    residuals = np.vstack([positives - positives.mean(axis=0), negatives - negatives.mean(axis=0)])
    covariance = residuals.T @ residuals / trial_count
    cutoff = 1e-3 * np.diag(covariance).mean() / np.linalg.norm(covariance, 2)
    expected = (
        features
        @ np.linalg.pinv(covariance, cutoff)
        @ (positives.mean(axis=0) - negatives.mean(axis=0))
    )
    scores = fit_mass_mean(scale * features, labels, whitened=True)(scale * features)
    np.testing.assert_allclose(scores, expected, rtol=1e-6, atol=1e-6)


def test_standardizer_zeroes_feature_that_is_constant_in_training():
    train_features = np.array([[1.0, 300.0], [3.0, 300.00001]])
    np.testing.assert_allclose(fit_standardizer(train_features)(np.array([[4.0, 900.0]])), [[2, 0]])


def test_ccs_training_matches_autograd_with_adamw():
    rng = np.random.default_rng(0)
    matrix, initial_weights = rng.normal(size=(60, 7)), rng.uniform(-0.4, 0.4, (3, 7))
    weights = torch.tensor(initial_weights, requires_grad=True)
    optimizer = torch.optim.AdamW(
        [weights], contrast.LEARNING_RATE, weight_decay=contrast.WEIGHT_DECAY
    )

    def compute_losses():
        positive, negative = torch.sigmoid(torch.tensor(matrix) @ weights.T).chunk(2)
        return ((positive - (1 - negative)) ** 2 + torch.minimum(positive, negative) ** 2).mean(0)

    for _ in range(contrast.STEP_COUNT):
        optimizer.zero_grad()
        compute_losses().sum().backward()
        optimizer.step()
    actual = contrast.train_weights(matrix, initial_weights)
    np.testing.assert_allclose(actual, weights.detach(), atol=1e-6)
    np.testing.assert_allclose(
        contrast.compute_losses(matrix, actual), compute_losses().detach(), atol=1e-6
    )
