"""Probes whose score is negated when their features are, as when a pair is swapped.

They are fitted on each trial and its mirror image, so the optimal intercept is zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from yeasayer.core.arrays import Bools, Floats
from yeasayer.probes.logistic import Features
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import LinearProbe, NestedProbe
from yeasayer.stats.folds import Folds


def mirror_loaders(loaders: Sequence[Callable[[], Features]]) -> list[Callable[[], Any]]:
    """Return loaders of the features followed by their negation."""

    def load_mirrored(loader: Callable[[], Features]) -> Features:
        features = loader()
        if isinstance(features, sparse.csr_array):
            return sparse.csr_array(sparse.vstack([features, -features]))
        return np.concatenate([features, -features])

    return [partial(load_mirrored, loader) for loader in loaders]


def mirror_labels(labels: Bools) -> Bools:
    return np.concatenate([labels, ~labels])


def remove_intercept(probe: LinearProbe) -> LinearProbe:
    """Return a probe that was fitted on mirrored trials, with scores for the original ones."""
    scores = _fold_scores(probe.held_out_scores)
    return replace(probe, intercept=0.0, threshold=0.0, held_out_scores=scores)


def fit_antisymmetric_probe(
    loaders: Sequence[Callable[[], Features]], labels: Bools, folds: Folds, **options: Any
) -> NestedProbe:
    """Fit as `fit_nested_probe` does, with no intercept and a threshold of zero."""
    mirrored_folds = Folds(np.tile(folds.outer, 2), np.tile(folds.inner, 2))
    fit = fit_nested_probe(
        mirror_loaders(loaders), mirror_labels(labels), mirrored_folds, **options
    )
    return _fold_probe(fit)


def _fold_probe(fit: NestedProbe) -> NestedProbe:
    location_scores = fit.location_scores
    return replace(
        fit,
        scores=_fold_scores(fit.scores),
        thresholds=np.zeros_like(fit.thresholds),
        fold_scores=_fold_scores(fit.fold_scores),
        location_scores=None if location_scores is None else _fold_scores(location_scores.T).T,
        final=remove_intercept(fit.final),
        alternative=fit.alternative and _fold_probe(fit.alternative),
    )


def _fold_scores(scores: Floats) -> Floats:
    """Return half of each trial's score minus its mirror image's, which cancels any intercept."""
    original, mirrored = np.split(scores, 2)
    return np.asarray((original - mirrored) / 2)
