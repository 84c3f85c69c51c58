"""A reference implementation of the probe, with one scikit-learn model for each fit."""

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from yeasayer.stats.thresholds import fit_threshold

SOLVER_SETTINGS = {"solver": "newton-cg", "tol": 1e-10, "max_iter": 1000}


def compute_reference_scores(
    features, labels, train_mask, test_index=slice(None), settings=SOLVER_SETTINGS
):
    """Fit on `train_mask` in the dtype of `features`, and return log-odds for `test_index`."""
    train_features, test_features = features[train_mask], features[test_index]
    if labels[train_mask].all() or not labels[train_mask].any():
        return np.zeros(test_features.shape[0])
    if not sparse.issparse(features):
        mean = train_features.mean(axis=0, dtype=np.float64).astype(train_features.dtype)
        train_features = train_features - mean
        std = np.sqrt(np.einsum("td,td->d", train_features, train_features) / len(train_features))
        rms = np.hypot(mean, std)
        std[std <= 1e-5 * np.maximum(rms, np.median(rms))] = np.inf
        train_features /= std
        test_features = (test_features - mean) / std
    model = LogisticRegression(class_weight="balanced", **settings)
    return model.fit(train_features, labels[train_mask]).decision_function(test_features)


def compute_reference_inner_scores(features, labels, folds, train_mask, settings=SOLVER_SETTINGS):
    """Score each trial of `train_mask` by a fit on the other inner folds of that set."""
    scores = np.zeros(len(labels))
    for fold in np.unique(folds.inner[train_mask]):
        validation_mask = train_mask & (folds.inner == fold)
        scores[validation_mask] = compute_reference_scores(
            features, labels, train_mask & ~validation_mask, validation_mask, settings
        )
    return scores[train_mask]


def select_reference_location(layers, labels, folds, train_mask, settings=SOLVER_SETTINGS):
    """Return the location, threshold and inner scores that `train_mask` selects."""
    inner_scores = [
        compute_reference_inner_scores(layer, labels, folds, train_mask, settings)
        for layer in layers
    ]
    aucs = [roc_auc_score(labels[train_mask], scores) for scores in inner_scores]
    index = next(index for index, auc in enumerate(aucs) if auc >= max(aucs) - 1e-4)
    return index, fit_threshold(inner_scores[index], labels[train_mask]), inner_scores[index]
