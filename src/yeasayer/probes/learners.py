"""Classifiers that receive only their training rows, and return a function that scores any rows."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logit

from yeasayer.core.arrays import Bools, Floats
from yeasayer.probes.dense import NEAR_CONSTANT_TOLERANCE

ScoreFunction = Callable[[Floats], Floats]
Learner = Callable[[Floats, Bools], ScoreFunction]

_MIN_RELATIVE_VARIANCE = 1e-3
_MIN_PROBABILITY = 1e-7
_MLP_HIDDEN_SIZES = (256, 128, 64)
_MLP_BATCH_SIZE = 32
_MLP_EPOCH_COUNT = 5
# Five epochs suffice for thousands of statements, but underfit a few hundred.
_MLP_MIN_STEPS = 300


def fit_standardizer(train_features: Floats) -> Callable[[Floats], Floats]:
    """Return a function that standardizes like `train_features`, and zeroes constant features."""
    mean = train_features.mean(axis=0, dtype=np.float64)
    std = train_features.std(axis=0, dtype=np.float64)
    is_variable = std > NEAR_CONSTANT_TOLERANCE * np.maximum(np.abs(mean), np.median(np.abs(mean)))
    inverse_std = is_variable / np.where(is_variable, std, 1)
    return lambda features: ((features - mean) * inverse_std).astype(np.float32)


def fit_mass_mean(features: Floats, labels: Bools, *, whitened: bool = False) -> ScoreFunction:
    """Project on the difference of the class means, `whitened` by the within-class covariance."""
    positive_mean = features[labels].mean(axis=0, dtype=np.float64)
    negative_mean = features[~labels].mean(axis=0, dtype=np.float64)
    direction = positive_mean - negative_mean
    if whitened:
        residuals = features - np.where(labels[:, None], positive_mean, negative_mean)
        _, singular_values, components = np.linalg.svd(residuals, full_matrices=False)
        variances = singular_values**2 / len(residuals)
        mask = variances > _MIN_RELATIVE_VARIANCE * variances.sum() / residuals.shape[1]
        direction = components[mask].T @ (components[mask] @ direction / variances[mask])
    return lambda rows: rows @ direction


def fit_sklearn_classifier(
    estimator: Any, features: Floats, labels: Bools, *, seed: int
) -> ScoreFunction:
    """Fit a clone of a scikit-learn classifier on standardized features."""
    from sklearn.base import clone
    from sklearn.utils.class_weight import compute_sample_weight
    from sklearn.utils.validation import has_fit_parameter

    model, standardize = clone(estimator), fit_standardizer(features)
    parameters = model.get_params()
    unset_seeds = [
        name
        for name, value in parameters.items()
        if name.endswith("random_state") and value is None
    ]
    model.set_params(**dict.fromkeys(unset_seeds, seed % 2**32))
    fit_parameters = {}
    # Without balanced classes, holding out a mostly positive group lowers that group's scores.
    if has_fit_parameter(model, "sample_weight") and parameters.get("class_weight") is None:
        fit_parameters["sample_weight"] = compute_sample_weight("balanced", labels)
    model.fit(standardize(features), labels.astype(np.int64), **fit_parameters)

    def compute_scores(rows: Floats) -> Floats:
        if hasattr(model, "decision_function"):
            return np.asarray(model.decision_function(standardize(rows)), dtype=np.float64)
        probabilities = model.predict_proba(standardize(rows))[:, 1].astype(np.float64)
        return np.asarray(logit(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))

    return compute_scores


def fit_mlp(features: Floats, labels: Bools, *, seed: int) -> ScoreFunction:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    batch_size = min(_MLP_BATCH_SIZE, len(labels))
    epoch_count = max(_MLP_EPOCH_COUNT, math.ceil(_MLP_MIN_STEPS * batch_size / len(labels)))
    network = MLPClassifier(_MLP_HIDDEN_SIZES, alpha=0, batch_size=batch_size, max_iter=epoch_count)
    # The epoch count is part of the published method, so convergence is not expected.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit_sklearn_classifier(network, features, labels, seed=seed)
