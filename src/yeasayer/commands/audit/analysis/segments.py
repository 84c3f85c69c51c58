"""Error rates by segment, and the test for a segment that fails."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from yeasayer.commands.audit.result.measures import (
    PredictorName,
    SegmentFailure,
    SegmentMetric,
    SegmentRow,
    Segments,
)
from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.core.records import Estimate
from yeasayer.core.task import MAX_SEGMENTS, Task
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.stats.auc import divide_or_nan
from yeasayer.stats.folds import encode_groups
from yeasayer.stats.intervals import BootstrapStatistic

# The smallest deficit in balanced accuracy, or in the accuracy of a single class, that fails.
MIN_FAILURE_GAP = 0.05

type _Statistics = dict[SegmentMetric, BootstrapStatistic]


def compute_segment_metrics(
    task: Task,
    predictor: PredictorName,
    predictions: OutOfFoldPredictions,
    own_thresholds: OutOfFoldPredictions | None = None,
    row_mask: Bools | None = None,
    abstained_mask: Bools | None = None,
) -> Segments | None:
    """Break down `predictions` by the task's segments, or return None if it has none.

    Args:
        own_thresholds: The predictions of `segment-thresholds`.
        row_mask: The trials to score, or None for all.
        abstained_mask: The other held-out trials, which a certified rule does not answer.
    """
    labels = predictions.plan.labels
    if not (segments := task.get_segments() or _get_family_segments(task)):
        return None
    names, codes = sorted({*segments}), encode_groups(segments)
    is_binary = task.class_count == 2
    scored_mask = np.ones(len(labels), dtype=bool) if row_mask is None else row_mask
    held_out_mask = scored_mask if abstained_mask is None else scored_mask | abstained_mask
    resample = _resample_segments if is_binary else _resample_error_rates
    statistics = resample(predictions, codes, scored_mask)
    own_statistics = own_thresholds and _resample_segments(own_thresholds, codes, scored_mask)
    comparison_count = sum(
        (inside[metric] - outside[metric]).to_estimate().low is not None
        for inside, outside in statistics
        for metric in inside
    )
    rows = []
    for code, (inside, outside) in enumerate(statistics):
        mask, segment_mask = scored_mask & (codes == code), held_out_mask & (codes == code)
        estimates: dict[str, Estimate] = {
            metric: statistic.to_estimate() for metric, statistic in inside.items()
        }
        if not is_binary:
            estimates["balanced_accuracy"] = predictions.plan.bootstrap.resample_balanced_accuracy(
                predictions.correct, fitted=predictions.fitted, rows=mask
            ).to_estimate()
        if abstained_mask is not None and abstained_mask.any():
            estimates["abstained"] = predictions.plan.bootstrap.resample_fraction(
                abstained_mask, fitted=True, rows=segment_mask
            ).to_estimate()
        rows.append(
            SegmentRow(
                name=names[code],
                trials=int(segment_mask.sum()),
                true_trials=int(labels[segment_mask].sum()) if is_binary else None,
                **estimates,
                auc=None if predictor == "text" else predictions.compute_auc(mask).to_estimate(),
                own_threshold_accuracy=own_statistics[code][0]["balanced_accuracy"].to_estimate()
                if own_statistics
                else None,
                failure=_find_failure(inside, outside, comparison_count),
            )
        )
    rows.sort(key=lambda row: (row.failure is None, -_compute_mean_error_rate(row)))
    return Segments(
        column=task.segment, predictor=predictor, comparisons=comparison_count, rows=rows
    )


def _get_family_segments(task: Task) -> Sequence[str]:
    """Return the families if they partition the classes, unlike foil types, or else nothing."""
    families = [trial.family for trial in task.trials if trial.family is not None]
    cells = {(trial.family, trial.label) for trial in task.trials}
    mixed_count = sum(count > 1 for count in Counter(family for family, _ in cells).values())
    is_partition = len(families) == len(task.trials) and mixed_count > 1
    return families if is_partition and len({*families}) <= MAX_SEGMENTS else []


def _resample_segments(
    predictions: OutOfFoldPredictions, codes: Ints, scored_mask: Bools
) -> list[tuple[_Statistics, _Statistics]]:
    """Return the statistics inside and outside each segment."""
    labels, bootstrap = predictions.plan.labels, predictions.plan.bootstrap
    error_mask, segment_count = ~predictions.correct, int(codes.max()) + 1
    # The axes are segment, label, error and resample. A last category has the unscored trials.
    categories = np.where(scored_mask, 4 * codes + 2 * labels + error_mask, 4 * segment_count)
    counts = bootstrap.resample_counts(categories, 4 * segment_count + 1)[:-1]
    counts = counts.reshape(segment_count, 2, 2, -1)

    def build_statistics(mask: Bools, class_counts: Floats) -> _Statistics:
        class_masks = [mask & scored_mask & ~labels, mask & scored_mask & labels]
        rates = [
            float(error_mask[class_mask].mean()) if class_mask.any() else np.nan
            for class_mask in class_masks
        ]
        replicates = divide_or_nan(class_counts[:, 1], class_counts.sum(axis=1))
        false_positive_rate, false_negative_rate = (
            bootstrap.build_statistic(rate, rate_replicates, [class_mask], predictions.fitted)
            for rate, rate_replicates, class_mask in zip(
                rates, replicates, class_masks, strict=True
            )
        )
        return {
            "false_positive_rate": false_positive_rate,
            "false_negative_rate": false_negative_rate,
            "balanced_accuracy": bootstrap.build_statistic(
                1 - sum(rates) / 2, 1 - replicates.mean(axis=0), class_masks, predictions.fitted
            ),
        }

    total_counts = counts.sum(axis=0)
    return [
        (
            build_statistics(codes == code, counts[code]),
            build_statistics(codes != code, total_counts - counts[code]),
        )
        for code in range(segment_count)
    ]


def _resample_error_rates(
    predictions: OutOfFoldPredictions, codes: Ints, scored_mask: Bools
) -> list[tuple[_Statistics, _Statistics]]:
    """Return the error rate inside and outside each segment, for more than two classes.

    Their balanced accuracies are not compared, because they may average over different classes.
    """
    error_mask, bootstrap = ~predictions.correct, predictions.plan.bootstrap

    def build_statistics(mask: Bools) -> _Statistics:
        return {
            "error_rate": bootstrap.resample_fraction(
                error_mask, fitted=predictions.fitted, rows=mask & scored_mask
            )
        }

    return [
        (build_statistics(codes == code), build_statistics(codes != code))
        for code in range(int(codes.max()) + 1)
    ]


def _find_failure(
    inside: _Statistics, outside: _Statistics, comparison_count: int
) -> SegmentFailure | None:
    """Return the largest significant deficit of a segment, with a Bonferroni correction."""
    deficits = {metric: inside[metric] - outside[metric] for metric in inside}
    if "balanced_accuracy" in deficits:
        deficits["balanced_accuracy"] = outside["balanced_accuracy"] - inside["balanced_accuracy"]
        # A segment that only trades one kind of error for the other does not fail. If the segment
        # has one class, the deficit is NaN and this comparison is false.
        if deficits["balanced_accuracy"].value < MIN_FAILURE_GAP:
            return None
    significant_metrics = [
        metric
        for metric, deficit in deficits.items()
        if deficit.value >= MIN_FAILURE_GAP
        and deficit.to_estimate(max(comparison_count, 1)).is_above(0)
    ]
    if not significant_metrics:
        return None
    metric = max(significant_metrics, key=lambda name: deficits[name].value)
    return SegmentFailure(
        metric=metric, value=inside[metric].value, elsewhere=outside[metric].value
    )


def _compute_mean_error_rate(row: SegmentRow) -> float:
    rates = (row.false_positive_rate, row.false_negative_rate, row.error_rate)
    values = [rate.value for rate in rates if rate and rate.value is not None]
    return float(np.mean(values or 0))
