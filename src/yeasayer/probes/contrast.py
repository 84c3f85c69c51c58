"""Contrast-consistent search (CCS): a linear probe that is trained without labels."""

import numpy as np
from scipy.special import expit

from yeasayer.core.arrays import Bools, Floats
from yeasayer.probes.learners import ScoreFunction, fit_standardizer
from yeasayer.stats.auc import compute_auc

RESTART_COUNT = 10
STEP_COUNT = 1000
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.01
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


def fit_ccs(pairs: Floats, labels: Bools, *, seed: int) -> ScoreFunction:
    """Fit CCS to (trials, 2, dimensions) states from after the positive and the negative answer.

    `labels` determine only the sign of the scores.
    """
    # Each answer is standardized separately, or the probe would only detect the answer token.
    standardize = fit_standardizer(pairs)

    def build_matrix(rows: Floats) -> Floats:
        states = standardize(rows).swapaxes(0, 1).reshape(2 * len(rows), -1)
        return np.pad(states, ((0, 0), (0, 1)), constant_values=1)

    train_matrix, dimension_count = build_matrix(pairs), pairs.shape[2]
    rng = np.random.default_rng([seed, 4])
    initial_weights = rng.uniform(-1, 1, (RESTART_COUNT, dimension_count + 1))
    initial_weights /= np.sqrt(dimension_count)
    weights = train_weights(train_matrix, initial_weights.astype(np.float32))
    best_weights = weights[compute_losses(train_matrix, weights).argmin()].astype(np.float64)

    def compute_scores(rows: Floats) -> Floats:
        positive, negative = _compute_probabilities(build_matrix(rows), best_weights[None])
        return np.asarray(positive[0] - negative[0])

    sign = 1 if compute_auc(compute_scores(pairs), labels) >= 0.5 else -1
    return lambda rows: sign * compute_scores(rows)


def compute_losses(matrix: Floats, weights: Floats) -> Floats:
    """Compute the consistency loss plus the confidence loss for each row of `weights`."""
    positive, negative = _compute_probabilities(matrix, weights)
    trial_losses = (positive + negative - 1) ** 2 + np.minimum(positive, negative) ** 2
    return np.asarray(trial_losses.mean(axis=1))


def train_weights(matrix: Floats, weights: Floats) -> Floats:
    """Run full-batch AdamW from each row of `weights`. `matrix` has the positive answers first."""
    first_moment, second_moment = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, STEP_COUNT + 1):
        positive, negative = _compute_probabilities(matrix, weights)
        inconsistency, is_positive_lower = positive + negative - 1, positive < negative
        logit_gradients = [
            (inconsistency + probability * mask) * probability * (1 - probability)
            for probability, mask in ((positive, is_positive_lower), (negative, ~is_positive_lower))
        ]
        gradient = np.hstack(logit_gradients) @ matrix * (4 / len(matrix))
        first_moment += (1 - _BETA_1) * (gradient - first_moment)
        second_moment += (1 - _BETA_2) * (gradient**2 - second_moment)
        denominator = np.sqrt(second_moment / (1 - _BETA_2**step)) + _EPSILON
        update = LEARNING_RATE / (1 - _BETA_1**step) * first_moment / denominator
        weights = weights * (1 - LEARNING_RATE * WEIGHT_DECAY) - update
    return weights


def _compute_probabilities(matrix: Floats, weights: Floats) -> list[Floats]:
    # Larger logits cause float32 underflow, which slows down every later product.
    return np.hsplit(expit((matrix @ weights.T).T.clip(-30, 30)), 2)
