"""Recommend one of the evaluated repairs, and estimate the accuracy of that choice."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from yeasayer.commands.audit.result.recommendation import Recommendation
from yeasayer.core.arrays import Bools, Labels
from yeasayer.core.classification import ClassificationMetrics
from yeasayer.core.records import Estimate
from yeasayer.core.repairs import RepairName
from yeasayer.evaluation.classification import compute_classification_metrics
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.scores import encode_verdicts
from yeasayer.evaluation.significance import exceeds_chance
from yeasayer.repairs.evaluation import DecisionRule, RepairEvaluation
from yeasayer.repairs.results import ProbeSite, Repairs
from yeasayer.repairs.selection import AccuracyComparison, Candidate, Selection, select_in_folds
from yeasayer.stats.intervals import MIN_INTERVAL_GROUPS
from yeasayer.stats.labels import to_class_indices

# In ascending order of what deployment requires. The other repairs are thresholds on the margin
# that are estimated without labels, so they cost as much as a fitted one and cannot beat it.
COST_ORDER: dict[RepairName, str] = {
    "none": "The more probable answer",
    "both-orders": "Asking in both orders",
    "threshold": "A threshold on the margin",
    "platt": "A calibrated threshold on the margin",
    "segment-thresholds": "A threshold for each segment",
    "text-classifier": "A classifier on the input text, without the judge model,",
    "examples": "Adding examples to the prompt",
    "leave-one-out": "Adding examples and a threshold",
    "probe": "A probe on the model's hidden states",
}
_CLASS_SUBJECTS: dict[RepairName, str] = {
    "none": "The most probable answer",
    "threshold": "An offset for each class",
    "leave-one-out": "Adding examples and offsets",
}
_LEVEL_SUBJECTS = _CLASS_SUBJECTS | {"threshold": "Fitting cuts on the expected level"}
_GUARANTEED_REPAIRS: tuple[RepairName, ...] = ("certified", "target-fpr")
_LOW_PRECISION = 0.5
_SMALL_CLASS_SIZE = 20

type _Evaluations = Mapping[RepairName, RepairEvaluation]


class _Agreement(NamedTuple):
    """The metrics that repairs are compared by. `weighted_kappa` decides if it is set."""

    balanced_accuracy: Estimate
    weighted_kappa: Estimate | None


def recommend_repair(
    repairs: Repairs | None, evaluations: _Evaluations, replies: OutOfFoldPredictions | None
) -> Recommendation:
    """Return the recommendation, without its command. `replies` are the generated answers."""
    if repairs is None:
        return _decline("No repair can be fitted without the probabilities of the answers.")
    for name in _GUARANTEED_REPAIRS:
        if name in repairs.skipped:
            return _decline("No repair meets the guarantee that you asked for.")
        if repair := repairs.scored.get(name):
            return Recommendation(
                **repair.model_dump(include={*ClassificationMetrics.model_fields}),
                repair=name,
                balanced_accuracy=repair.balanced_accuracy,
                explanation="It meets the guarantee that you asked for.",
            )
    agreements = {
        name: _Agreement(repair.balanced_accuracy, repair.weighted_kappa)
        for name, repair in repairs.scored.items()
    }
    candidates = {
        name: evaluations[name]
        for name in COST_ORDER
        if name in evaluations and repairs.scored[name].threshold is not None
    }
    if "both-orders" in candidates:
        del candidates["none"]  # Its verdict can change when a pair is swapped.
    has_margins = "none" in evaluations
    if not has_margins:
        # The replies are then the unrepaired candidate, which has no rule to apply.
        assert replies is not None
        unrepaired = RepairEvaluation(replies, replies.scores, DecisionRule.from_bias(0.0))
        candidates = {"none": unrepaired, **candidates}
        agreements["none"] = _measure_replies(replies)
    if agreements["none"].balanced_accuracy.low is None:
        return _decline(
            f"There are too few labels to choose a repair: each class needs {MIN_INTERVAL_GROUPS} "
            "independent rows or more."
        )
    recommendation = _recommend_cheapest(agreements, candidates, replies)
    if has_margins or recommendation.repair not in (None, "none"):
        return recommendation
    return _decline(
        "A classifier on the input text is not clearly better than the replies, and other repairs "
        "need the probabilities of the answers."
    )


def _recommend_cheapest(
    agreements: Mapping[RepairName, _Agreement],
    candidates: _Evaluations,
    replies: OutOfFoldPredictions | None,
) -> Recommendation:
    plan = next(iter(candidates.values())).predictions.plan
    comparison = AccuracyComparison(plan, _intersect_row_masks(plan, candidates))

    def is_about_as_good(first: OutOfFoldPredictions, reference: OutOfFoldPredictions) -> bool:
        return comparison.is_about_as_good(
            *(comparison.compute_outcomes(item.verdict_classes) for item in (first, reference))
        )

    selectable = {
        name: _build_candidate(comparison, evaluation, agreements[name])
        for name, evaluation in candidates.items()
    }
    selection = select_in_folds(plan, selectable, comparison.row_mask)
    predictions, row_mask = _combine_folds(plan, candidates, selection)
    selected = candidates[selection.repair]
    accuracy = plan.bootstrap.resample_balanced_accuracy(
        predictions.correct, fitted=predictions.fitted, rows=row_mask
    ).to_estimate()
    metrics = compute_classification_metrics(predictions, row_mask)
    own = agreements[selection.repair]
    # The folds may select a better and costlier repair, whose accuracy this one must not claim.
    if ((metrics.weighted_kappa or accuracy).value or 0) >= (
        (own.weighted_kappa or own.balanced_accuracy).value or 0
    ):
        accuracy, predictions = own.balanced_accuracy, selected.predictions
        metrics = compute_classification_metrics(predictions, selected.row_mask)
    if (
        replies
        and not is_about_as_good(predictions, replies)
        and _is_deployable(plan, _measure_replies(replies))
    ):
        return _decline("Keep using the model's replies: every repair is less accurate.")
    if not _is_deployable(plan, own):
        return _decline(_explain_chance_accuracy(plan))
    text = candidates.get("text-classifier")
    does_text_suffice = (
        text is not None
        and selectable["text-classifier"].is_deployable
        and is_about_as_good(text.predictions, candidates[selection.best_repair].predictions)
    )
    return Recommendation(
        **dict(metrics),
        repair=selection.repair,
        balanced_accuracy=accuracy,
        explanation=_explain_selection(
            plan, selection, accuracy, metrics, selected.site, does_text_suffice=does_text_suffice
        ),
        text_classifier_suffices=does_text_suffice,
        fold_counts=dict(Counter(selection.fold_repairs).most_common()),
    )


def _measure_replies(replies: OutOfFoldPredictions) -> _Agreement:
    return _Agreement(
        replies.balanced_accuracy.to_estimate(),
        compute_classification_metrics(replies).weighted_kappa,
    )


def _decline(explanation: str) -> Recommendation:
    return Recommendation(repair=None, explanation=explanation)


def _is_deployable(plan: EvaluationPlan, agreement: _Agreement) -> bool:
    return exceeds_chance(*agreement, plan.chance_accuracy)


def _explain_chance_accuracy(plan: EvaluationPlan) -> str:
    minority_count = int(np.unique(plan.labels, return_counts=True)[1].min())
    if minority_count >= _SMALL_CLASS_SIZE:
        return "No repair is clearly better than chance on these rows."
    return (
        f"No repair is clearly better than chance with only {minority_count} rows of the "
        f"{'rarer' if plan.class_count == 2 else 'rarest'} class. Label more."
    )


def _intersect_row_masks(plan: EvaluationPlan, evaluations: _Evaluations) -> Bools:
    row_mask = np.ones(len(plan.labels), dtype=bool)
    for evaluation in evaluations.values():
        row_mask &= True if evaluation.row_mask is None else evaluation.row_mask
    return row_mask


def _build_candidate(
    comparison: AccuracyComparison, evaluation: RepairEvaluation, agreement: _Agreement
) -> Candidate:
    predictions = evaluation.predictions
    predict: Callable[[int], Labels] = evaluation.predict_training_trials or partial(
        _apply_fold_threshold, predictions
    )
    plan, answered_mask = predictions.plan, predictions.answered_mask
    return Candidate(
        comparison.compute_outcomes(predictions.verdict_classes),
        _is_deployable(plan, agreement),
        lambda fold: comparison.compute_outcomes(
            np.where(answered_mask, to_class_indices(predict(fold)), plan.class_count)
        ),
    )


def _apply_fold_threshold(predictions: OutOfFoldPredictions, fold: int) -> Labels:
    """Return the verdicts of the threshold of `fold`, for a repair that barely overfits."""
    if not predictions.fitted:
        return predictions.verdicts
    outer = predictions.plan.folds.outer
    thresholds = np.broadcast_to(predictions.thresholds, outer.shape)
    return np.asarray(predictions.scores > thresholds[np.argmax(outer == fold)])


def _combine_folds(
    plan: EvaluationPlan, candidates: _Evaluations, selection: Selection
) -> tuple[OutOfFoldPredictions, Bools | None]:
    """Return each fold's verdicts under the repair that it selected, and the trials to score."""
    selected = {name: candidates[name] for name in selection.fold_repairs}
    scores = np.empty(next(iter(candidates.values())).predictions.scores.shape)
    for fold, name in enumerate(selection.fold_repairs):
        fold_mask = plan.folds.outer == fold
        predictions = selected[name].predictions
        scores[fold_mask] = encode_verdicts(predictions.verdicts[fold_mask], plan.class_count)
        scores[fold_mask & ~predictions.answered_mask] = np.nan
    is_fitted = len(selected) > 1 or selected[selection.fold_repairs[0]].predictions.fitted
    return OutOfFoldPredictions(plan, scores, fitted=is_fitted), _intersect_row_masks(
        plan, selected
    )


def _explain_selection(
    plan: EvaluationPlan,
    selection: Selection,
    accuracy: Estimate,
    metrics: ClassificationMetrics,
    site: ProbeSite | None,
    *,
    does_text_suffice: bool,
) -> str:
    subject = COST_ORDER[selection.repair]
    if plan.class_count > 2:
        subjects = _CLASS_SUBJECTS if plan.level_values is None else _LEVEL_SUBJECTS
        subject = subjects.get(selection.repair, subject)
    if selection.repair == "text-classifier":
        sentences = [f"{subject} does about as well as the model, or better."]
    elif selection.repair == "both-orders":
        sentences = [f"{subject} needs no labels, and no verdict then depends on the order."]
    elif selection.repair == "none":
        sentences = [f"{subject} is about as accurate as any repair."]
    elif selection.repair == selection.best_repair:
        sentences = [f"{subject} is the best repair; no cheaper one is shown to be as good."]
    else:
        sentences = [f"{subject} is the cheapest repair that is about as good as the best."]
    if site and site.cost < 1:
        sentences.append(f"It runs {site.cost:.0%} of the layers.")
    if does_text_suffice and selection.repair != "text-classifier":
        sentences.append("The repair text-classifier does as well without the judge model.")
    if not exceeds_chance(accuracy, metrics.weighted_kappa, plan.chance_accuracy):
        sentences.append("Confirm it with more labels.")
    precision = metrics.precision.value if metrics.precision and plan.class_count == 2 else None
    if precision is not None and precision < _LOW_PRECISION:
        sentences.append(f"Its precision is only {precision:.0%}; see --min-precision.")
    return " ".join(sentences)
