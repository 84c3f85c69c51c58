"""Add the segments, the test set and the suspected label errors to an analysis."""

from dataclasses import replace

import numpy as np
import polars as pl

from yeasayer.commands.audit.analysis.explanation import explain_failing_segments
from yeasayer.commands.audit.analysis.label_errors import find_label_errors
from yeasayer.commands.audit.analysis.pipeline import Analysis
from yeasayer.commands.audit.analysis.segments import compute_segment_metrics
from yeasayer.commands.audit.analysis.test_set import evaluate_test_set
from yeasayer.commands.audit.result.measures import Segments
from yeasayer.core.arrays import Floats
from yeasayer.core.collection import Collection
from yeasayer.core.pairs import SWAPPED, combine_collection
from yeasayer.core.repairs import RepairName
from yeasayer.evaluation.pairs import compute_preferences
from yeasayer.evaluation.scores import compute_usable_scores
from yeasayer.evaluation.significance import is_significant
from yeasayer.repairs.evaluation import RepairEvaluation
from yeasayer.repairs.text_classifier import TextClassifier


def add_measures(analysis: Analysis) -> tuple[Analysis, pl.DataFrame | None]:
    """Return the completed analysis, and the table of test trials if it has a test set."""
    result, collection, evaluations = (
        analysis.result,
        analysis.collection,
        analysis.repair_evaluations,
    )
    segments = _compute_segments(analysis)
    # Diagnostics use the probe at the best location, not the cheaper one that is saved.
    best_evaluations = dict(evaluations)
    if analysis.probe_fits and "probe" in evaluations:
        best_evaluations["probe"] = analysis.probe_fits.add_site(analysis.probe_fits.evaluation)
    label_errors, table = find_label_errors(collection.task, best_evaluations, analysis.trial_table)
    update: dict[str, object] = {
        "segments": segments,
        "label_errors": label_errors,
    }
    test_table = None
    if (test := collection.test) is not None:
        scores_by_repair = {
            name: _compute_scores(collection, name, evaluation, test)
            for name, evaluation in evaluations.items()
        }
        rung_scores = dict(scores_by_repair)
        if best_probe := best_evaluations.get("probe"):
            rung_scores["probe"] = _compute_scores(collection, "probe", best_probe, test)
        update["test_set"], test_table = evaluate_test_set(
            test, evaluations, scores_by_repair, rung_scores, result.provenance.intervals
        )
        test_notes = [note for note in test.task.notes if note not in collection.task.notes]
        update["notes"] = [*(f"Test set: {note}" for note in test_notes), *result.notes]
    # The diagnosis is about the model, so it does not depend on a requested guarantee.
    result = explain_failing_segments(result.model_copy(update=update))
    name = result.recommendation.repair if result.recommendation else None
    if name and (evaluation := evaluations[name]).final_rule.guarantee:
        segments = compute_segment_metrics(
            collection.task,
            name,
            evaluation.predictions,
            row_mask=evaluation.row_mask,
            abstained_mask=evaluation.abstained_mask,
        )
        result = result.model_copy(update={"segments": segments})
    return replace(analysis, result=result, trial_table=table), test_table


def _compute_segments(analysis: Analysis) -> Segments | None:
    """Break down the best rule that is common to all segments and is scored on all trials."""
    result, evaluations = analysis.result, analysis.repair_evaluations
    task, replies = analysis.collection.task, analysis.rungs.text
    name = result.recommendation.repair if result.recommendation else None
    if name in (None, "segment-thresholds") or evaluations[name].row_mask is not None:
        threshold = result.repairs.scored.get("threshold") if result.repairs else None
        name = (
            "threshold"
            if threshold and threshold.change and is_significant(threshold.change)
            else "none"
        )
    if name not in evaluations:
        return compute_segment_metrics(task, "text", replies) if replies else None
    own_thresholds = evaluations.get("segment-thresholds")
    return compute_segment_metrics(
        task,
        name,
        evaluations[name].predictions,
        own_thresholds.predictions if own_thresholds else None,
    )


def _compute_scores(
    main: Collection, name: RepairName, evaluation: RepairEvaluation, test: Collection
) -> Floats | None:
    """Return the scores on `test` that the rule of the repair `name` applies to, if it has them."""
    if test.task.pair and name != "none" and evaluation.linear_model is None:
        return compute_preferences(test.outputs, test.variants[SWAPPED])
    test = test if name == "none" else combine_collection(test)
    if (model := evaluation.linear_model) is None:
        uses_examples = name in ("examples", "leave-one-out") and "examples" in main.variants
        outputs = test.variants.get("examples") if uses_examples else test.outputs
        return None if outputs is None else compute_usable_scores(outputs, test.task)
    if evaluation.score == "text":
        return TextClassifier.from_fit(main, model).score_collection(test)
    location = evaluation.site
    assert location is not None
    if (states := test.outputs.states.get(location.position)) is None:
        return None
    return np.asarray(states.get_layer(location.layer) @ model.weights + model.intercept)
