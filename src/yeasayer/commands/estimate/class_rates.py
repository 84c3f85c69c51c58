"""Estimate the rate of each of more than two classes, and the mean of ordinal levels."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from operator import add

import numpy as np

from yeasayer.commands.estimate.analysis import RateEstimator, RateFit
from yeasayer.commands.estimate.judged_rows import AuditSignal, JudgedRows, impute_missing_verdicts
from yeasayer.commands.estimate.result import ClassRate, EstimateResult, MeanLevel, Rate
from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.errors import InputError
from yeasayer.core.records import Estimate
from yeasayer.stats.rates import LinearStatistic

# Beyond this condition number, inverting a confusion matrix leaves no usable interval.
_MAX_CONDITION_NUMBER = 50


def build_class_signals(
    rows: JudgedRows, audit_verdicts: Floats, audit_classes: Ints, audit_groups: Ints
) -> list[AuditSignal]:
    """Return, for each class, the function of a verdict that averages 1 in it and 0 in the others.

    These are the columns of the inverse of the audit's confusion matrix. Opposing one class to the
    rest would not do, as the rest's error rate changes with the rates of its classes.
    """
    class_count = len(rows.class_names)
    # The last row stands for no verdict.
    one_hot = np.vstack([np.eye(class_count), np.full(class_count, np.nan)])
    audit_indicators, indicators = impute_missing_verdicts(
        *(
            one_hot[np.nan_to_num(verdicts, nan=class_count).astype(int)]
            for verdicts in (audit_verdicts, rows.outputs.verdicts)
        )
    )
    counts = np.zeros((class_count, class_count))
    np.add.at(counts, audit_classes, audit_indicators)
    class_sizes = np.bincount(audit_classes, minlength=class_count)
    confusion = counts / np.maximum(class_sizes, 1)[:, None]
    if not np.linalg.cond(confusion) < _MAX_CONDITION_NUMBER:
        raise InputError(
            "In the audit of --run, the judge's verdicts do not tell all classes apart, so they do "
            "not determine the rates. Label a random sample of the rows."
        )
    inverse = np.linalg.inv(confusion)
    audit_values, values = audit_indicators @ inverse, indicators @ inverse
    rates = np.nanmean(values, axis=0)
    weights = (np.maximum(rates, 1 / len(audit_classes)) / class_sizes)[audit_classes]
    return [
        AuditSignal(
            "verdict",
            audit_values[:, index],
            audit_classes == index,
            audit_groups,
            values[:, index],
            weights,
        )
        for index in range(class_count)
    ]


def estimate_class_rates(
    rows: JudgedRows,
    signals: Sequence[AuditSignal] | None,
    level_values: Sequence[float] | None,
    by: str | None,
    seed: int,
) -> EstimateResult:
    """Return the result for the class `rows.positive`, with the rates of all classes."""
    results, fits = [], []
    for index in range(len(rows.class_names)):
        estimator = RateEstimator(
            rows.select_class(index), signals[index] if signals else None, seed
        )
        results.append(estimator.build_result(by, len(rows.class_names)))
        if level_values is not None:
            fits.append((estimator.overall_fit, estimator.system_fits))
    class_fields = {*Rate.model_fields, "systems", "differences"}
    update = {
        "classes": [
            ClassRate(
                name=result.positive, **{name: getattr(result, name) for name in class_fields}
            )
            for result in results
        ],
        "mean_levels": [] if level_values is None else _estimate_mean_levels(fits, level_values),
        "notes": [*dict.fromkeys(note for result in results for note in result.notes)],
    }
    return results[rows.class_names.index(rows.positive)].model_copy(update=update)


def _estimate_mean_levels(
    fits: Sequence[tuple[RateFit, dict[str, RateFit]]], level_values: Sequence[float]
) -> list[MeanLevel]:
    def compute_mean(level_fits: list[RateFit]) -> LinearStatistic | None:
        if any(fit.estimate.value is None for fit in level_fits):
            return None
        # The rates need not sum to exactly 1, so the mean is their ratio.
        rates = np.array([fit.rate.value for fit in level_fits])
        mean = float(rates @ level_values / rates.sum())
        terms = zip(level_fits, level_values, strict=True)
        deviation = reduce(add, (fit.rate.scale(level - mean) for fit, level in terms))
        return LinearStatistic(
            mean, deviation.influence, deviation.degrees_of_freedom, deviation.unseen_variance
        )

    systems = {name: compute_mean([fit[name] for _, fit in fits]) for name in fits[0][1]}
    pairs = [*combinations(systems.items(), 2)]
    means = [*systems.items(), ("all rows", compute_mean([fit for fit, _ in fits]))]
    differences = [
        (f"{first_name} − {second_name}", first - second if first and second else None)
        for (first_name, first), (second_name, second) in pairs
    ]
    return [
        MeanLevel(name=name, mean=_to_estimate(mean, comparison_count))
        for named_means, comparison_count in ((means, 1), (differences, len(pairs)))
        for name, mean in named_means
    ]


def _to_estimate(mean: LinearStatistic | None, comparison_count: int) -> Estimate:
    if mean is None:
        return Estimate(value=None, reason="a rate is undefined")
    return mean.to_difference(comparison_count, limit=math.inf)
