"""The repairs of more than two classes that require only the trials' scores, or a probe's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.core.repairs import ScoreName
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.class_rules import compute_class_logits, fit_class_rule
from yeasayer.repairs.evaluation import DecisionRule, RepairEvaluation
from yeasayer.repairs.results import Calibration, ClassRule
from yeasayer.stats.class_offsets import match_class_prior
from yeasayer.stats.conditional_logit import fit_temperature

# With more trials for each class, the in-sample accuracy of offsets or cuts has negligible bias.
_MAX_CROSS_VALIDATED_CLASS_SIZE = 500


def evaluate_class_rule(
    forced: OutOfFoldPredictions, repaired: OutOfFoldPredictions
) -> RepairEvaluation:
    """Evaluate the offsets or cuts whose held-out predictions are `repaired`."""
    plan, scores = forced.plan, forced.scores
    final_rule = fit_class_rule(plan, scores, np.ones(len(scores), dtype=bool))
    return RepairEvaluation(
        repaired,
        repaired.scores,
        DecisionRule.from_classes(*final_rule),
        len(scores),
        predict_training_trials=partial(_cross_validate_rule, plan, scores),
    )


def _cross_validate_rule(plan: EvaluationPlan, scores: Floats, fold: int) -> Ints:
    """Return the inner cross-validated verdicts of offsets or cuts, outside the outer `fold`."""
    train_mask, inner = plan.folds.outer != fold, plan.folds.inner
    splits = [(train_mask, train_mask)]
    if len(scores) <= _MAX_CROSS_VALIDATED_CLASS_SIZE * plan.class_count:
        splits = [(train_mask & (inner != index), inner == index) for index in np.unique(inner)]
    verdicts = np.zeros(len(scores), dtype=np.int64)
    for fit_mask, test_mask in splits:
        if fit_mask.any():
            rule, _ = fit_class_rule(plan, scores, fit_mask)
            verdicts[test_mask] = compute_class_logits(rule, scores[test_mask]).argmax(axis=1)
    return verdicts


def fit_temperature_rule(plan: EvaluationPlan, scores: Floats, train_mask: Bools) -> DecisionRule:
    """Return the rule that calibrates the probabilities of `scores` and keeps their verdicts."""
    slope = 1 / fit_temperature(scores[train_mask], plan.classes[train_mask])
    return DecisionRule.from_classes(
        ClassRule(offsets=(0.0,) * plan.class_count),
        Calibration(slope=slope, intercept=0, fitted_to_labels=True),
    )


def evaluate_class_temperature(forced: OutOfFoldPredictions) -> RepairEvaluation:
    plan, scores = forced.plan, forced.scores
    evaluation = RepairEvaluation.from_cross_fit(
        plan, scores, lambda mask, _: fit_temperature_rule(plan, scores, mask), len(scores)
    )
    return replace(evaluation, predictions=forced)


def evaluate_class_prior(forced: OutOfFoldPredictions, prior: Floats | None) -> RepairEvaluation:
    """Evaluate offsets that match `prior`, which defaults to each training set's class rates."""
    plan, scores = forced.plan, forced.scores

    def fit_rule(train_mask: Bools, _: int) -> DecisionRule:
        counts = np.bincount(plan.classes[train_mask], minlength=plan.class_count)
        rates = counts / counts.sum() if prior is None else prior
        return DecisionRule.from_bias(-match_class_prior(scores[train_mask], rates).offsets)

    return RepairEvaluation.from_cross_fit(plan, scores, fit_rule)


def fit_probe_rule(
    plan: EvaluationPlan, held_out_scores: Floats, train_mask: Bools
) -> DecisionRule:
    """Calibrate a multinomial probe. For levels, cuts on its expected level use their order."""
    if plan.level_values is None:
        return fit_temperature_rule(plan, held_out_scores, train_mask)
    return DecisionRule.from_classes(*fit_class_rule(plan, held_out_scores, train_mask))


def evaluate_class_probe(
    plan: EvaluationPlan, probe: NestedProbe, score: ScoreName = "probe"
) -> RepairEvaluation:
    """Evaluate a multinomial probe on hidden states or on text features."""
    inner_scores = [*probe.fold_scores.swapaxes(0, 1), probe.final.held_out_scores]
    evaluation = RepairEvaluation.from_cross_fit(
        plan,
        probe.scores,
        lambda train_mask, fold: fit_probe_rule(plan, inner_scores[fold], train_mask),
        len(probe.scores),
    )
    predict: Callable[[int], Ints] = (
        (lambda fold: inner_scores[fold].argmax(axis=1))
        if plan.level_values is None
        else (lambda fold: _cross_validate_rule(plan, inner_scores[fold], fold))
    )
    return replace(
        evaluation, score=score, linear_model=probe.final, predict_training_trials=predict
    )
