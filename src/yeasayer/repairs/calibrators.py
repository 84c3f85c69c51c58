"""The repairs that require only the margins of the trials, or the scores of the probe."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import logit

from yeasayer.core.arrays import Bools, Floats
from yeasayer.core.repairs import ScoreName
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.class_calibrators import evaluate_class_probe
from yeasayer.repairs.evaluation import DecisionRule, RepairEvaluation
from yeasayer.repairs.results import AchievedRates, Calibration
from yeasayer.stats import calibration
from yeasayer.stats.folds import Folds
from yeasayer.stats.thresholds import fit_fold_thresholds


def evaluate_platt(forced: OutOfFoldPredictions) -> RepairEvaluation:
    """Evaluate Platt scaling of the margins."""
    margins, labels = forced.scores, forced.plan.labels
    return RepairEvaluation.from_cross_fit(
        forced.plan,
        margins,
        lambda train_mask, _: _fit_platt_rule(margins[train_mask], labels[train_mask]),
        len(labels),
    )


def _fit_platt_rule(scores: Floats, labels: Bools) -> DecisionRule:
    """Fit Platt scaling, with the threshold at the base rate to weight both errors equally."""
    (slope, intercept), rate = calibration.fit_platt_scaling(scores, labels), float(labels.mean())
    return DecisionRule(
        float(logit(rate) - intercept) / slope if slope else math.inf,
        Calibration(slope=slope, intercept=intercept, base_rate=rate, fitted_to_labels=True),
    )


def replace_threshold(
    calibrated: RepairEvaluation, predictions: OutOfFoldPredictions, threshold: float
) -> RepairEvaluation:
    """Return `calibrated` with other verdicts and the same probabilities."""
    return replace(
        calibrated,
        predictions=predictions,
        final_rule=calibrated.final_rule._replace(threshold=threshold),
    )


def evaluate_threshold(
    calibrated: RepairEvaluation, predictions: OutOfFoldPredictions, threshold: float
) -> RepairEvaluation:
    """Evaluate the tuned `threshold` on the margins, with the probabilities of `calibrated`."""
    return replace(
        replace_threshold(calibrated, predictions, threshold),
        predict_training_trials=partial(
            _cross_validate_threshold, predictions.plan, predictions.scores
        ),
    )


def _cross_validate_threshold(plan: EvaluationPlan, scores: Floats, fold: int) -> Bools:
    """Return the inner cross-validated verdicts of a tuned threshold, outside the outer `fold`."""
    train_mask = plan.folds.outer != fold
    inner = plan.folds.inner[train_mask]
    thresholds = fit_fold_thresholds(
        scores[train_mask], plan.labels[train_mask], Folds(inner, inner)
    )
    verdicts = np.zeros(len(scores), dtype=bool)
    verdicts[train_mask] = scores[train_mask] > thresholds[inner]
    return verdicts


def evaluate_temperature(forced: OutOfFoldPredictions) -> RepairEvaluation:
    margins, labels, origin = forced.scores, forced.plan.labels, float(forced.thresholds)

    def fit_rule(train_mask: Bools, _: int) -> DecisionRule:
        slope = calibration.fit_inverse_temperature(
            margins[train_mask] - origin, labels[train_mask]
        )
        return DecisionRule(
            origin, Calibration(slope=slope, intercept=0 - slope * origin, fitted_to_labels=True)
        )

    # Temperature scaling preserves the sign of the margin, and therefore the verdicts.
    return replace(
        RepairEvaluation.from_cross_fit(forced.plan, margins, fit_rule, len(labels)),
        predictions=forced,
    )


def evaluate_centering(forced: OutOfFoldPredictions, base_rate: float | None) -> RepairEvaluation:
    """Evaluate centering at `base_rate`, which defaults to each training set's positive rate."""
    margins, labels = forced.scores, forced.plan.labels
    return RepairEvaluation.from_cross_fit(
        forced.plan,
        margins,
        lambda train_mask, _: fit_centering_rule(
            margins[train_mask], base_rate or float(labels[train_mask].mean())
        ),
    )


def fit_centering_rule(margins: Floats, rate: float) -> DecisionRule:
    """Return the rule that predicts true for the fraction `rate` of `margins`."""
    intercept = calibration.fit_intercept_for_rate(margins, rate)
    return DecisionRule(
        calibration.fit_threshold_for_rate(margins, rate),
        Calibration(slope=1, intercept=intercept, base_rate=rate),
    )


def compute_achieved_rates(evaluation: RepairEvaluation, target: float) -> AchievedRates:
    predictions, row_mask = evaluation.predictions, evaluation.row_mask
    false_positive_rate, true_positive_rate = (
        predictions.plan.bootstrap.resample_fraction(
            predictions.verdicts,
            fitted=True,
            rows=class_mask if row_mask is None else class_mask & row_mask,
        ).to_estimate()
        for class_mask in (~predictions.plan.labels, predictions.plan.labels)
    )
    return AchievedRates(
        target=target,
        false_positive_rate=false_positive_rate,
        true_positive_rate=true_positive_rate,
    )


def evaluate_probe(
    plan: EvaluationPlan, probe: NestedProbe, score: ScoreName = "probe"
) -> RepairEvaluation:
    """Evaluate a probe on hidden states or on text features, with Platt scaling.

    The probe is fitted with balanced class weights, so its raw log-odds are miscalibrated at other
    base rates.
    """
    if plan.class_count > 2:
        return evaluate_class_probe(plan, probe, score)
    predictions = OutOfFoldPredictions.from_probe(plan, probe)
    labels, inner_scores = plan.labels, [*probe.fold_scores.T, probe.final.held_out_scores]
    calibrated = RepairEvaluation.from_cross_fit(
        plan,
        predictions.scores,
        lambda train_mask, fold: _fit_platt_rule(
            inner_scores[fold][train_mask], labels[train_mask]
        ),
        len(labels),
    )
    return replace(
        replace_threshold(calibrated, predictions, probe.final.threshold),
        score=score,
        linear_model=probe.final,
        predict_training_trials=lambda fold: _cross_validate_threshold(
            plan, inner_scores[fold], fold
        ),
    )
