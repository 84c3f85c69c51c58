"""Compute the paper's quantities from one model's sweep, with cluster bootstrap intervals."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl

from yeasayer.commands.replicate.analysis.audits import Measurements, estimate_majority_answer_rate
from yeasayer.commands.replicate.analysis.interval_arithmetic import compute_extremum
from yeasayer.commands.sweep.result import MAX_NEAR_OFFSET_SD, PromptMetrics, SweepResult
from yeasayer.core.arrays import Floats
from yeasayer.core.records import Estimate
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.stats.auc import divide_or_nan
from yeasayer.stats.intervals import BootstrapStatistic
from yeasayer.stats.moments import compute_rank_correlation


def measure_sweep(result: SweepResult, table: pl.DataFrame, plan: EvaluationPlan) -> Measurements:
    [model] = result.models
    metrics_by_name = {
        metrics.configuration: metrics
        for metrics in model.measures
        if metrics.margin_auc is not None
    }
    predictions_by_name = {
        name: OutOfFoldPredictions(plan, table.filter(configuration=name)["margin"].to_numpy())
        for name in metrics_by_name
    }
    semantic, symbolic, negated = (
        [
            configuration.name
            for configuration in result.configurations
            if configuration.role == role and configuration.name in metrics_by_name
        ]
        for role in ("semantic", "symbolic", "negated")
    )
    # The minimum of several estimates is taken, so their intervals must be simultaneous.
    measurements: Measurements = {
        "symbolic_auc": compute_extremum(
            min, [predictions_by_name[name].auc.to_estimate(len(symbolic)) for name in symbolic]
        )
    }
    first, reordered = (
        predictions_by_name.get(configuration.name) for configuration in result.configurations[:2]
    )
    if first and reordered:
        measurements["same_answer"] = estimate_majority_answer_rate(first, first)
        measurements["same_reversed"] = estimate_majority_answer_rate(reordered, first)
    for name in negated[:1]:
        measurements["negated_accuracy"] = metrics_by_name[name].forced_accuracy
        measurements["negated_auc"] = metrics_by_name[name].margin_auc
    if model.spreads is not None:
        forced = [predictions_by_name[name] for name in semantic]
        measurements |= _measure_across_prompts(
            forced, [metrics_by_name[name] for name in semantic]
        )
        measurements["rho"] = _estimate_rho(model.spreads.rho, forced)
    return measurements


def _measure_across_prompts(
    forced: Sequence[OutOfFoldPredictions], all_metrics: Sequence[PromptMetrics]
) -> Measurements:
    repaired = [
        OutOfFoldPredictions.from_tuned_threshold(predictions.plan, predictions.scores)
        for predictions in forced
    ]
    forced_sd = _compute_corrected_sd([predictions.balanced_accuracy for predictions in forced])
    auc_sd = _compute_corrected_sd([predictions.auc for predictions in forced])
    repaired_sd = _compute_corrected_sd([predictions.balanced_accuracy for predictions in repaired])
    offsets = [metrics.offset_sd or Estimate(value=None) for metrics in all_metrics]
    far_losses = [
        target.balanced_accuracy
        - OutOfFoldPredictions(
            target.plan, target.scores, source.thresholds, fitted=True
        ).balanced_accuracy
        for (source, source_offset), (target, target_offset) in permutations(
            zip(repaired, offsets, strict=True), 2
        )
        if source_offset.value is not None and target_offset.value is not None
        if abs(source_offset.value - target_offset.value) > MAX_NEAR_OFFSET_SD
    ]
    return {
        "mean_auc": BootstrapStatistic.compute_mean(
            [predictions.auc for predictions in forced]
        ).to_estimate(),
        "forced_sd": Estimate(value=forced_sd.value),
        "auc_sd": Estimate(value=auc_sd.value),
        "repaired_sd": Estimate(value=repaired_sd.value),
        "ranking_lead": (forced_sd - auc_sd - auc_sd).to_estimate(),
        "repair_lead": (forced_sd - repaired_sd - repaired_sd).to_estimate(),
        "lowest_offset": compute_extremum(min, offsets),
        "highest_offset": compute_extremum(max, offsets),
        "far_loss": BootstrapStatistic.compute_mean(far_losses).to_estimate()
        if far_losses
        else None,
    }


def _compute_corrected_sd(statistics: Sequence[BootstrapStatistic]) -> BootstrapStatistic:
    """Compute the SD over prompts, after subtracting the variance due to sampling trials.

    Without the correction, a stable ranking would appear unstable on a small sample.
    """
    values, replicates = (
        np.array([statistic.value for statistic in statistics]),
        np.stack([statistic.replicates for statistic in statistics]),
    )
    sampling_variance = np.nanmean((replicates - values[:, None]).var(axis=0, ddof=1))
    value, sd_replicates = (
        np.sqrt(np.maximum(samples.var(axis=0, ddof=1) - sampling_variance, 0))
        for samples in (values, replicates)
    )
    return replace(
        BootstrapStatistic.compute_mean(statistics), value=float(value), replicates=sd_replicates
    )


def _estimate_rho(value: float | None, forced: Sequence[OutOfFoldPredictions]) -> Estimate | None:
    """Add an interval to the sweep's ρ by resampling offsets and accuracies jointly."""
    if value is None:
        return None
    accuracies = [predictions.balanced_accuracy for predictions in forced]
    absolute_offsets = np.abs([_resample_offsets(predictions) for predictions in forced]).T
    accuracy_replicates = np.round([accuracy.replicates for accuracy in accuracies], 12).T
    # If all accuracies in a replicate tie, its correlation is taken as 0.
    replicates = np.array(
        [
            compute_rank_correlation(*pair) or 0
            for pair in zip(absolute_offsets, accuracy_replicates, strict=True)
        ]
    )
    signed_statistic = accuracies[0] - accuracies[1]
    return replace(signed_statistic, value=value, replicates=replicates).to_estimate()


def _resample_offsets(forced: OutOfFoldPredictions) -> Floats:
    plan, weights = forced.plan, forced.plan.bootstrap.weights
    moments = np.zeros((2, weights.shape[1]))
    for class_mask in (plan.labels, ~plan.labels):
        sums = np.stack(
            [np.bincount(plan.groups, forced.scores**power * class_mask) for power in range(3)]
        )
        moments += divide_or_nan(sums[1:] @ weights, sums[0] @ weights) / 2
    mean, mean_square = moments
    return divide_or_nan(mean, np.sqrt(np.maximum(mean_square - mean**2, 0)))
