"""Stacking: a logistic regression on several out-of-fold predictions."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from yeasayer.core.arrays import Bools, Floats
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.logistic import Features, fit_logistic
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.class_offsets import normalize_scores
from yeasayer.stats.conditional_logit import fit_conditional_logit
from yeasayer.stats.intervals import BootstrapStatistic
from yeasayer.stats.thresholds import fit_threshold

FeatureLoaders = Sequence[Callable[[], Features]]


def select_stackable_fits[Key](
    fits: Mapping[Key, NestedProbe], compute_auc: Callable[[Floats], BootstrapStatistic]
) -> dict[Key, NestedProbe]:
    """Exclude the `fits` with an AUC significantly below 0.5, which would leak held-out labels."""
    return {
        key: fit
        for key, fit in fits.items()
        if not compute_auc(fit.scores).to_estimate().is_below(0.5)
    }


def fit_stacked_model(
    plan: EvaluationPlan, fits: Sequence[NestedProbe], margins: Floats | None = None
) -> OutOfFoldPredictions:
    """Fit a logistic regression on `margins` and the scores of `fits` in each outer fold.

    The scores of `fits` on the training trials are out-of-fold too, so they do not leak labels.
    """
    if plan.class_count > 2:
        return _stack_class_scores(plan, fits, margins)
    margins = np.zeros(len(plan.labels)) if margins is None else margins
    scores, thresholds = np.empty((2, len(plan.labels)))
    for fold, train_mask in enumerate(plan.folds.train_mask.T):
        features = np.column_stack([margins, *(fit.fold_scores[:, fold] for fit in fits)])
        stacked_scores = fit_logistic(features, plan.labels, train_mask[:, None]).scores[:, 0]
        scores[~train_mask] = stacked_scores[~train_mask]
        thresholds[~train_mask] = fit_threshold(stacked_scores[train_mask], plan.labels[train_mask])
    return OutOfFoldPredictions(plan, scores, thresholds, fitted=True)


def _stack_class_scores(
    plan: EvaluationPlan, fits: Sequence[NestedProbe], log_probabilities: Floats | None
) -> OutOfFoldPredictions:
    """Fit one weight for each source: one for each source and pair of classes would overfit."""
    scores = np.empty((len(plan.labels), plan.class_count))
    outputs: Floats = np.zeros_like(scores)
    if log_probabilities is not None:
        outputs = normalize_scores(log_probabilities)
        # One answer's probability may indicate another class, which offsets cannot express.
        output_probe = fit_nested_probe(
            [lambda: outputs], plan.labels, plan.folds, class_count=plan.class_count
        )
        fits = [output_probe, *fits]
    for fold, mask in enumerate(plan.folds.train_mask.T):
        sources = np.stack([outputs, *(fit.fold_scores[:, fold] for fit in fits)])
        # A class in one inner fold has no trained score there, so it must not set the weights.
        fit_mask = mask & _find_trained_trials(plan, mask)
        fit_mask = fit_mask if fit_mask.any() else mask
        model = fit_conditional_logit(sources[:, fit_mask], plan.classes[fit_mask])
        scores[~mask] = model.compute_logits(sources[:, ~mask])
    return OutOfFoldPredictions(plan, scores, fitted=True)


def _find_trained_trials(plan: EvaluationPlan, train_mask: Bools) -> Bools:
    """Return the trials whose class is in several inner folds of `train_mask`."""
    pairs = np.unique([plan.classes[train_mask], plan.folds.inner[train_mask]], axis=1)
    return np.asarray(np.bincount(pairs[0], minlength=plan.class_count)[plan.classes] > 1)
