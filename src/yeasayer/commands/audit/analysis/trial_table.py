"""Build the table of trials, and restore the predictions of the rungs from it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np
import polars as pl

from yeasayer.commands.audit.analysis.ladder import LadderPredictions
from yeasayer.commands.audit.result import AuditResult
from yeasayer.core.answers import Answers
from yeasayer.core.arrays import Bools, Floats, Labels
from yeasayer.core.collection import REASONING_SKIPPED, Collection
from yeasayer.core.outputs import OutputBatch
from yeasayer.core.repairs import RepairName
from yeasayer.core.task import Task
from yeasayer.evaluation.pairs import PreferencePredictions
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.scores import compute_scores, encode_verdicts


def restore_ladder_predictions(
    table: pl.DataFrame, result: AuditResult, plan: EvaluationPlan
) -> LadderPredictions:
    """Restore the rungs from `table`. Its verdicts are out-of-fold, also on a subset of rows."""
    if plan.class_count > 2:
        return _restore_class_predictions(table, result, plan)

    def load_rung(
        rung: str, column: str | None = None, *, fitted: bool = False
    ) -> OutOfFoldPredictions | None:
        if f"{rung}_verdict" not in table.columns:
            return None
        signs = table[f"{rung}_verdict"].cast(pl.Float64).to_numpy() * 2 - 1
        if column is None:
            return OutOfFoldPredictions(plan, signs, fitted=fitted)
        # Fold thresholds are not stored, so infinite thresholds reproduce the stored verdicts.
        return OutOfFoldPredictions(plan, table[column].to_numpy(), -signs * np.inf, fitted)

    def load_fitted_rung(
        rung: str, column: str, repair: RepairName, threshold: float | None = None
    ) -> OutOfFoldPredictions | None:
        predictions = load_rung(rung, column, fitted=True)
        saved = result.repairs.scored.get(repair) if result.repairs else None
        threshold = saved.threshold if saved and threshold is None else threshold
        if predictions is None or threshold is None:
            return predictions
        return replace(predictions, final_verdicts=predictions.scores > threshold)

    repaired = load_fitted_rung("repaired", "margin", "threshold")
    repaired = repaired and replace(repaired, uses_tuned_threshold=True)
    if "preference" in table.columns:
        repaired = PreferencePredictions(plan, table["preference"].to_numpy())
    return LadderPredictions(
        text=load_rung("text"),
        forced=load_rung("forced", "margin"),
        repaired=repaired,
        probe=load_fitted_rung(
            "probe", "probe_score", "probe", result.probe.threshold if result.probe else None
        ),
    )


def _restore_class_predictions(
    table: pl.DataFrame, result: AuditResult, plan: EvaluationPlan
) -> LadderPredictions:
    """Restore more than two classes. The rungs `text` and `repaired` have only their verdicts."""
    answers = Answers.from_words(result.provenance.answers, ordinal=result.provenance.ordinal)
    words = answers.stripped_words

    def load_rung(rung: str, *, fitted: bool = False) -> OutOfFoldPredictions | None:
        if f"{rung}_verdict" not in table.columns:
            return None
        column = table[f"{rung}_verdict"]
        verdicts = column.replace_strict(words, range(len(words)), default=0).to_numpy()
        scores = encode_verdicts(verdicts, len(words))
        scores[column.is_null().to_numpy()] = np.nan
        return OutOfFoldPredictions(plan, scores, fitted=fitted)

    forced, repaired = load_rung("forced"), load_rung("repaired", fitted=True)
    if forced is not None:
        bound_names = [f"bound_{word}" for word in words]
        outputs = OutputBatch.from_log_probabilities(
            np.column_stack([table[f"logprob_{word}"] for word in words]),
            np.column_stack([table[name] for name in bound_names])
            if bound_names[0] in table.columns
            else None,
        )
        scores = compute_scores(outputs, answers, len(words))
        assert scores is not None
        forced = replace(forced, scores=scores)
        if repaired is not None and answers.ordinal:
            repaired = replace(repaired, expected_levels=forced.compute_expected_levels())
    if (probe := load_rung("probe", fitted=True)) is not None:
        probe = replace(probe, scores=np.array(table["probe_score"].to_list()))
        if answers.ordinal:
            probe = replace(probe, expected_levels=table["probe_level"].to_numpy())
    return LadderPredictions(load_rung("text"), forced, repaired, probe)


def format_labels(task: Task, labels: Labels) -> pl.Series:
    """Return labels or verdicts as a column: booleans for two classes, otherwise answer words."""
    if task.class_count == 2:
        return pl.Series(labels)
    return pl.Series(task.prompt.answers.stripped_words).gather(labels)


def _build_answer_columns(outputs: OutputBatch, answers: Answers) -> dict[str, object]:
    """Return the columns from which the outputs for more than two answers are imported again."""
    columns: dict[str, object] = {}
    if (values := outputs.log_probabilities) is not None:
        arrays: dict[str, Floats | Bools] = {"logprob": values}
        if outputs.bound_mask.any():
            arrays["bound"] = outputs.bound_mask
        for prefix, array in arrays.items():
            names = [f"{prefix}_{word}" for word in answers.stripped_words]
            columns |= zip(names, array.T, strict=True)
    return columns


def _compute_margins(outputs: OutputBatch, answers: Answers) -> pl.Series:
    """Return the margins or expected levels, which are null if they were not measured."""
    if answers.ordinal and (levels := outputs.compute_expected_levels(answers)) is not None:
        return pl.Series(levels)
    return outputs.table["log_positive"] - outputs.table["log_negative"]


def build_trial_table(
    collection: Collection,
    plan: EvaluationPlan,
    rungs: LadderPredictions,
    controls: Mapping[str, OutOfFoldPredictions],
) -> pl.DataFrame:
    """Return the table that `trials.parquet` stores, with one row per trial."""
    task, output_table = collection.task, collection.outputs.table
    answers = task.prompt.answers
    columns: dict[str, object] = {
        "id": [trial.id for trial in task.trials],
        "group": [trial.group for trial in task.trials],
        "label": format_labels(task, plan.labels),
        "margin": _compute_margins(collection.outputs, answers),
        "text": output_table["text"],
        "family": pl.Series([trial.family for trial in task.trials], dtype=pl.String),
        "fold": plan.folds.outer,
        "positive_is_bound": output_table["positive_is_bound"],
        "negative_is_bound": output_table["negative_is_bound"],
    }
    if not answers.is_binary:
        del columns["positive_is_bound"], columns["negative_is_bound"]
        if not answers.ordinal:
            del columns["margin"]
        columns |= _build_answer_columns(collection.outputs, answers)
    for role, column in (("candidate", task.candidate), ("context", task.context)):
        if column is not None:
            columns[role] = task.get_column(column)
    if task.segment is not None:
        columns["segment"] = task.get_segments()
    if (probability := collection.outputs.answer_probability) is not None:
        columns["answer_probability"] = probability
    if output_table["text_cut"].any():
        columns["text_cut"] = output_table["text_cut"]
    if collection.setup.reasoning_tokens:
        columns |= output_table.select("reasoning", "reasoning_cut").to_dict()
    if (position := task.prompt.verdict_position) is not None:
        columns |= output_table.select("verdict_tokens", "verdict_missing").to_dict()
        columns["verdict_position"] = [json.dumps(asdict(position))] * len(task.trials)
    if (skipped := collection.variants.get(REASONING_SKIPPED)) and "margin" in columns:
        columns["reasoning_skipped_margin"] = _compute_margins(skipped, answers)
    verdict_columns = {
        "text_verdict": rungs.text,
        "forced_verdict": rungs.forced,
        "repaired_verdict": rungs.repaired,
        "probe_verdict": rungs.probe,
    }
    for name, rung in verdict_columns.items():
        if rung is not None:
            columns[name] = format_labels(task, rung.verdicts).scatter(
                np.flatnonzero(~rung.answered_mask), None
            )
    if rungs.probe is not None:
        columns["probe_score"] = rungs.probe.scores
        if plan.level_values is not None:
            columns["probe_level"] = rungs.probe.compute_expected_levels()
    return pl.DataFrame(
        columns | {f"{name}_score": predictions.scores for name, predictions in controls.items()}
    )
