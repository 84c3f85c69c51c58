"""Score the rules that were fitted on the main data on a separate test set."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from yeasayer.commands.audit.analysis.ladder import LadderPredictions, predict_replies
from yeasayer.commands.audit.analysis.pairs.summary import build_pair_columns
from yeasayer.commands.audit.analysis.trial_table import build_trial_table, format_labels
from yeasayer.commands.audit.result.measures import FrozenRuleMetrics, PredictorName, TestSet
from yeasayer.core.arrays import Bools, Floats
from yeasayer.core.collection import Collection
from yeasayer.core.options import Intervals
from yeasayer.core.pairs import combine_collection
from yeasayer.core.repairs import RepairName, ScoreName
from yeasayer.evaluation.classification import compute_classification_metrics
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.scores import encode_verdicts
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.evaluation import RepairEvaluation, build_class_predictions

_AUC_REPAIRS: dict[ScoreName, RepairName] = {
    "margin": "none",
    "probe": "probe",
    "text": "text-classifier",
}


def evaluate_test_set(
    test: Collection,
    evaluations: Mapping[RepairName, RepairEvaluation],
    scores_by_repair: Mapping[RepairName, Floats | None],
    rung_scores: Mapping[RepairName, Floats | None],
    intervals: Intervals,
) -> tuple[TestSet, pl.DataFrame]:
    """Apply the final rule of each of `evaluations` to `test`. Return the metrics and the trials.

    Args:
        scores_by_repair: The scores on `test` that each rule applies to, or None if it lacks them.
        rung_scores: The same, but with the ladder's probe, for the AUCs.
    """
    task, outputs = test.task, test.outputs
    plan = EvaluationPlan.from_task(task, test.setup.seed, intervals)
    scored: dict[PredictorName, FrozenRuleMetrics] = {}
    skipped: dict[PredictorName, str] = {}
    verdict_columns, segments = [], task.get_segments()
    missing_mask = combine_collection(test).outputs.table["verdict_missing"].to_numpy()
    if replies := predict_replies(plan, task, outputs):
        scored["text"] = _compute_metrics(replies, None)
    for name, evaluation in evaluations.items():
        if (scores := scores_by_repair[name]) is None:
            skipped[name] = "the test set has no usable scores for it"
            continue
        rule = evaluation.final_rule
        verdicts, abstained_mask, _ = apply_rule(rule, scores, segments)
        logits = encode_verdicts(verdicts, plan.class_count)
        can_abstain = False
        if rule.guarantee is not None:
            # A guarantee does not cover a reply that reaches no verdict, so no rule answers it.
            abstained_mask = abstained_mask | missing_mask
            can_abstain = rule.abstain_above is not None or bool(missing_mask.any())
        else:
            # A pair whose orders tie has no verdict and is incorrect, as in the main data.
            logits[abstained_mask] = np.nan
        scored[name] = _compute_metrics(
            build_class_predictions(plan, scores, logits), ~abstained_mask if can_abstain else None
        )
        verdict_columns.append(
            format_labels(task, verdicts)
            .alias(f"{name}_verdict")
            .scatter(np.flatnonzero(abstained_mask), None)
        )
    auc_repairs = _AUC_REPAIRS.copy()
    if task.pair:
        auc_repairs["margin"] = "both-orders"  # The rung `margin` is the preference.
    record = TestSet(
        name=task.name,
        trials=len(task.trials),
        true_trials=int(plan.labels.sum()) if plan.class_count == 2 else None,
        groups=plan.group_count,
        missing_verdicts=test.setup.missing_verdicts,
        scored=scored,
        skipped=skipped,
        auc={
            score_name: OutOfFoldPredictions(plan, scores).auc.to_estimate()
            for score_name, name in auc_repairs.items()
            if (scores := rung_scores.get(name)) is not None
        },
    )
    rungs = LadderPredictions(text=replies, forced=None, repaired=None, probe=None)
    table = build_trial_table(test, plan, rungs, {}).drop("fold")
    pair_columns = build_pair_columns(test) if task.pair else []
    return record, table.with_columns(*verdict_columns, *pair_columns)


def _compute_metrics(
    predictions: OutOfFoldPredictions, answered_mask: Bools | None
) -> FrozenRuleMetrics:
    """Compute the metrics on `answered_mask`, which is None unless the rule can abstain."""
    labels, bootstrap = predictions.plan.labels, predictions.plan.bootstrap
    mask = np.ones(len(labels), dtype=bool) if answered_mask is None else answered_mask
    accuracy = (
        predictions.balanced_accuracy
        if answered_mask is None
        else bootstrap.resample_balanced_accuracy(predictions.correct, rows=mask)
    )
    return FrozenRuleMetrics(
        **dict(compute_classification_metrics(predictions, mask)),
        balanced_accuracy=accuracy.to_estimate(),
        false_positive_rate=bootstrap.resample_fraction(
            predictions.verdicts, rows=mask & ~labels
        ).to_estimate()
        if predictions.plan.class_count == 2
        else None,
        error=bootstrap.resample_fraction(~predictions.correct, rows=mask).to_estimate(),
        abstained=None
        if answered_mask is None
        else bootstrap.resample_fraction(~mask).to_estimate(),
    )
