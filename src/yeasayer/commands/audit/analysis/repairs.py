"""Evaluate every repair that the outputs support, paired with no repair."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from yeasayer.commands.audit.analysis.ladder import LadderPredictions
from yeasayer.commands.audit.analysis.probing import ProbeFits
from yeasayer.commands.audit.analysis.trial_table import format_labels
from yeasayer.commands.audit.result.outputs import Threshold
from yeasayer.core.collection import Collection
from yeasayer.core.configs import AnalysisConfig
from yeasayer.core.options import parse_class_prior
from yeasayer.core.progress import Progress
from yeasayer.core.repairs import EXPORTED_PROBE, RepairName, RepairPrompts
from yeasayer.core.task import Task
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.significance import MAX_INVERTED_AUC, exceeds_chance
from yeasayer.evaluation.stacking import FeatureLoaders
from yeasayer.evaluation.text_features import build_ngram_loaders
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.repairs import calibrators, class_calibrators
from yeasayer.repairs.certification import CertifiedRepair
from yeasayer.repairs.evaluation import RepairEvaluation, compute_log_odds
from yeasayer.repairs.learning_curve import compute_learning_curve
from yeasayer.repairs.prompt_calibrators import PromptCalibrators, build_unrepaired_rule
from yeasayer.repairs.results import Repairs
from yeasayer.repairs.segment_thresholds import evaluate_segment_thresholds
from yeasayer.repairs.text_classifier import load_embedding_features, offers_embeddings
from yeasayer.stats.intervals import MIN_INTERVAL_GROUPS

_FITTED_REPAIRS: tuple[RepairName, ...] = ("threshold", "platt", "temperature", "centring")
# These have the verdicts of a rung.
_RUNG_REPAIRS: tuple[RepairName, ...] = ("none", "temperature", "threshold", "both-orders")


@dataclass(frozen=True)
class RepairComparison:
    """The stored metrics of the repairs, and the evaluation of each one that was scored."""

    record: Repairs | None
    evaluations: dict[RepairName, RepairEvaluation]

    def build_trial_columns(self, task: Task) -> Iterator[pl.Series]:
        """Yield the held-out verdicts and scores that no rung has. Unscored trials are null."""
        for name, evaluation in self.evaluations.items():
            if name in _RUNG_REPAIRS:
                continue
            # The rung `probe` has that name's columns.
            prefix = EXPORTED_PROBE if name == "probe" else name
            predictions, row_mask = evaluation.predictions, evaluation.row_mask
            scored_mask = predictions.answered_mask & (True if row_mask is None else row_mask)
            yield (
                format_labels(task, predictions.verdicts)
                .alias(f"{prefix}_verdict")
                .scatter(np.flatnonzero(~scored_mask), None)
            )
            if evaluation.score != "margin":
                scores = pl.Series(f"{prefix}_score", predictions.scores)
                yield pl.select(
                    pl.when(pl.Series(evaluation.held_out_mask)).then(scores)
                ).to_series()


def evaluate_repairs(
    collection: Collection,
    rungs: LadderPredictions,
    probe_fits: ProbeFits | None,
    threshold: Threshold | None,
    certified: Mapping[RepairName, CertifiedRepair],
    config: AnalysisConfig,
    progress: Progress,
) -> RepairComparison:
    forced, base_rate, target_fpr = rungs.forced, config.base_rate, config.target_fpr
    if forced is None:
        # A guarantee requires margins, so no repair can meet one.
        replies = None if certified else rungs.text
        return _evaluate_without_margins(collection, replies, probe_fits, progress)
    unrepaired = build_unrepaired_rule(collection.task)
    plan, is_binary = forced.plan, forced.plan.class_count == 2
    prior = np.array(parse_class_prior(config.class_prior)) if config.class_prior else None
    evaluations: dict[RepairName, RepairEvaluation | str] = {
        "none": RepairEvaluation(
            forced, compute_log_odds(unrepaired.calibration, forced.scores), unrepaired
        )
    }
    if rungs.repaired is None:
        names = [name for name in _FITTED_REPAIRS if is_binary or name != "platt"]
        evaluations |= dict.fromkeys(names, "these need each class in two folds or more")
    elif threshold is None:
        evaluations["threshold"] = class_calibrators.evaluate_class_rule(forced, rungs.repaired)
        evaluations["temperature"] = class_calibrators.evaluate_class_temperature(forced)
        evaluations["centring"] = class_calibrators.evaluate_class_prior(forced, prior)
    else:
        platt = calibrators.evaluate_platt(forced)
        evaluations["threshold"] = calibrators.evaluate_threshold(
            platt, rungs.repaired, threshold.value
        )
        evaluations["platt"] = platt
        evaluations["temperature"] = calibrators.evaluate_temperature(forced)
        evaluations["centring"] = calibrators.evaluate_centering(forced, base_rate)
        if collection.task.segment is not None:
            evaluations["segment-thresholds"] = evaluate_segment_thresholds(forced, collection.task)
    evaluations |= {name: repair.evaluation for name, repair in certified.items()}
    prompt_calibrators = PromptCalibrators(
        collection, collection.setup.repairs or RepairPrompts(), forced
    )
    evaluations |= prompt_calibrators.evaluate_repairs()
    if plan.can_fit:
        evaluations["text-classifier"] = _evaluate_text_classifier(
            collection, plan, probe_fits, progress
        )
    evaluations["probe"] = "no hidden states were read"
    if probe_fits:
        evaluations["probe"] = probe_fits.repair
    elif collection.outputs.states:
        evaluations["probe"] = evaluations["threshold"]

    fpr_evaluation, target = evaluations.get("target-fpr"), None
    if target_fpr is not None and isinstance(fpr_evaluation, RepairEvaluation):
        target = calibrators.compute_achieved_rates(fpr_evaluation, target_fpr)
    scored = {
        name: probe_fits.add_site(evaluation) if probe_fits else evaluation
        for name, evaluation in evaluations.items()
        if isinstance(evaluation, RepairEvaluation)
    }
    records = {name: evaluation.to_record(forced) for name, evaluation in scored.items()}
    fitted = records.get("threshold")
    is_usable = fitted and exceeds_chance(
        fitted.balanced_accuracy, fitted.weighted_kappa, plan.chance_accuracy
    )
    label_rates = np.bincount(plan.classes, minlength=plan.class_count) / len(plan.classes)
    record = Repairs(
        scored=records,
        skipped={name: reason for name, reason in evaluations.items() if isinstance(reason, str)},
        no_threshold=None if is_usable else _explain_missing_threshold(forced),
        base_rate=(base_rate or float(label_rates[0])) if is_binary else None,
        class_prior=None if is_binary else (label_rates if prior is None else prior).tolist(),
        base_rate_from_labels=base_rate is None and prior is None,
        placeholders=prompt_calibrators.evaluate_placeholders(),
        target=target,
        curve=compute_learning_curve(forced) if rungs.repaired and is_binary else [],
        notes=_describe_base_rate_mismatch(forced, base_rate),
    )
    return RepairComparison(record, scored)


def _evaluate_without_margins(
    collection: Collection,
    replies: OutOfFoldPredictions | None,
    probe_fits: ProbeFits | None,
    progress: Progress,
) -> RepairComparison:
    """Evaluate `text-classifier`, the only repair that needs no margins, paired with `replies`."""
    if replies is None or not replies.plan.can_fit:
        return RepairComparison(None, {})
    evaluation = _evaluate_text_classifier(collection, replies.plan, probe_fits, progress)
    if isinstance(evaluation, str):
        return RepairComparison(None, {})
    record = Repairs(
        scored={"text-classifier": evaluation.to_record(replies)},
        skipped={},
        no_threshold="No threshold is offered without the probabilities of the answers.",
        base_rate=float(replies.plan.labels.mean()) if replies.plan.class_count == 2 else None,
        base_rate_from_labels=True,
        placeholders=[],
        target=None,
        curve=[],
        notes=[],
    )
    return RepairComparison(record, {"text-classifier": evaluation})


def _evaluate_text_classifier(
    collection: Collection, plan: EvaluationPlan, probe_fits: ProbeFits | None, progress: Progress
) -> RepairEvaluation | str:
    """Evaluate a classifier on the text. The n-gram control is reused if it is the same fit."""
    loaders: FeatureLoaders = build_ngram_loaders(collection.task)
    if not loaders:
        return "the rows have no text"
    fit = probe_fits.controls.get("ngrams") if probe_fits else None
    if offers_embeddings(collection):
        loaders, fit = [*loaders, partial(load_embedding_features, collection)], None
    if fit is None:
        with progress.track_stage("Fitting a text classifier", len(loaders)) as advance:
            fit = fit_nested_probe(
                loaders,
                plan.labels,
                plan.folds,
                class_count=plan.class_count,
                c_values=plan.c_values,
                advance=lambda: advance(1),
            )
    return calibrators.evaluate_probe(plan, fit, "text")


def _explain_missing_threshold(forced: OutOfFoldPredictions) -> str:
    auc = forced.auc.to_estimate()
    if forced.plan.class_count > 2:
        subject = "offsets" if forced.plan.level_values is None else "cuts"
        return (
            f"No {subject} are offered: on held-out groups they are not clearly better than chance "
            f"(AUC {auc.value:.3f})."
        )
    if auc.low is None:
        return (
            "No threshold is offered: showing that one helps takes each class in "
            f"{MIN_INTERVAL_GROUPS} groups or more."
        )
    if auc.is_below(MAX_INVERTED_AUC):
        return (
            f"No threshold can help: the margin is inverted (AUC {auc.value:.3f}), and a "
            "threshold keeps its order."
        )
    if auc.is_above(0.5):
        return (
            f"No threshold is offered: the margin ranks the trials (AUC {auc.value:.3f}), but the "
            "best threshold is not clearly better than chance on held-out groups."
        )
    return (
        "No threshold can help, as far as these trials show: the margin does not clearly tell "
        f"true from false (AUC {auc.value:.3f}, {auc.low:.3f} to {auc.high:.3f})."
    )


def _describe_base_rate_mismatch(
    forced: OutOfFoldPredictions, base_rate: float | None
) -> list[str]:
    if base_rate is None:
        return []
    label_rate = forced.plan.bootstrap.resample_fraction(forced.plan.labels).to_estimate()
    if not label_rate.is_above(base_rate) and not label_rate.is_below(base_rate):
        return []
    return [
        f"--base-rate says that {base_rate:.1%} of these trials are true, and their labels say "
        f"{label_rate.value:.1%}, so centring is misled. The rate among new rows goes to judge "
        "instead."
    ]
