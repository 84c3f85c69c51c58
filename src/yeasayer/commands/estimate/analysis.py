"""Estimate each system's rate, the overall rate, and the differences between systems."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import add
from typing import Literal

import numpy as np

from yeasayer.commands.estimate.judged_rows import (
    AuditSignal,
    JudgedRows,
    JudgeOutputs,
    convert_to_log_odds,
)
from yeasayer.commands.estimate.result import (
    Difference,
    EstimateResult,
    LabelPlan,
    Method,
    Rate,
    SystemRate,
)
from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.records import Estimate
from yeasayer.stats.intervals import MIN_INTERVAL_GROUPS
from yeasayer.stats.misclassification import ErrorRates
from yeasayer.stats.prediction_powered import estimate_powered_rate
from yeasayer.stats.rates import LinearStatistic

# With an audit to fall back on, fewer labelled groups than this give the wider interval.
MIN_PREFERRED_GROUPS = 20
# Selectively labelled rows are refused if more than this fraction of rows is like none of them.
_MAX_UNREPRESENTED_FRACTION = 0.1
_WIDTH_FRACTIONS = (0.75, 0.5)
_AUDIT_ASSUMPTION = (
    "The correction assumes that the judge errs on these true rows and false rows as it did on "
    "the audit's. Only the base rate may differ. If the rows come from another source, system or "
    "period, label a random sample of them instead."
)
_UNJUDGED_NOTE = (
    "Some rows have no output, and the audit does not show which classes such rows have. The "
    "correction assumes that they have the same rates as the other rows."
)
_SELECTION_NOTE = (
    "The labelled rows have other verdicts or margins than the rest, so they are reweighted. That "
    "is valid only if they were selected by the judge's output alone."
)


@dataclass(frozen=True)
class RateFit:
    """A rate, with the statistics that differences and sums are computed from.

    Attributes:
        label_variance: The part of the variance that more labels reduce.
        label_count: The labels behind `label_variance`: the rows' own, or the audit's.
    """

    rate: LinearStatistic
    estimate: Estimate
    method: Method
    label_variance: float
    label_count: int
    is_selective: bool = False


class RateEstimator:
    """Estimates rates over one index of groups: those of the rows, then those of the audit."""

    def __init__(self, rows: JudgedRows, signal: AuditSignal | None, seed: int = 0) -> None:
        self._rows, self._signal, self._seed = rows, signal, seed
        self._score_name, self._scores = _select_scores(rows.outputs)
        self._group_count = row_group_count = int(rows.groups.max()) + 1
        self._error_rates = None
        if signal is not None:
            self._group_count += int(signal.audit_groups.max()) + 1
            self._error_rates = ErrorRates.from_outputs(
                signal.audit_values,
                signal.audit_labels,
                signal.audit_groups + row_group_count,
                self._group_count,
                signal.audit_weights,
            )
        self.system_fits = fits = {
            name: self._fit_rate(indices, f"the rows of {format_values([name])}")
            for name, indices in rows.systems.items()
        }
        all_indices = np.arange(len(rows.labels))
        self.overall_fit = (
            self._combine_fits(fits)
            if fits
            else self._fit_rate(all_indices, f"the rows of {rows.name}")
        )

    def build_result(self, by: str | None, class_count: int = 1) -> EstimateResult:
        """Return the result. Differences also allow for `class_count` such results."""
        rows, all_indices = self._rows, np.arange(len(self._rows.labels))
        fits, overall = self.system_fits, self.overall_fit
        notes = [*rows.notes]
        notes += [_AUDIT_ASSUMPTION] if overall.method != "labels" else []
        if self._signal is not None and np.isnan(self._signal.values).any():
            notes.append(_UNJUDGED_NOTE)
        notes += [_SELECTION_NOTE] if overall.is_selective else []
        is_audited = self._signal is not None and overall.method == "audit"
        return EstimateResult(
            **dict(self._describe_fit(overall, all_indices)),
            source=rows.name,
            score=self._signal.score if self._signal and is_audited else self._score_name,
            positive=rows.positive,
            by=by,
            systems=[
                SystemRate(**dict(self._describe_fit(fit, rows.systems[name])), name=name)
                for name, fit in fits.items()
            ],
            differences=self._compare_systems(fits, class_count),
            notes=notes,
        )

    def _fit_rate(self, indices: Ints, subject: str) -> RateFit:
        labels, groups = self._rows.labels[indices], self._rows.groups[indices]
        if self._signal is not None and _has_few_labels(self._rows, indices):
            return self._correct_by_audit(indices, subject)
        if (
            labelled_group_count := self._rows.count_labelled_groups(indices)
        ) < MIN_INTERVAL_GROUPS:
            raise InputError(
                f"Among {subject}, {labelled_group_count} groups have labels, and an estimate "
                f"needs {MIN_INTERVAL_GROUPS} or more. Label a random sample of the rows, or pass "
                "the judge's audit as --run."
            )
        powered = estimate_powered_rate(
            self._scores[indices], labels, groups, self._group_count, self._seed
        )
        if powered.is_selective and powered.unlabelled_fraction > _MAX_UNREPRESENTED_FRACTION:
            raise InputError(
                f"Among {subject}, the labelled rows are not a random sample: "
                f"{powered.unlabelled_fraction:.0%} of the rows have a verdict or a range of "
                "margins in which none is labelled. Label a random sample of those too."
            )
        return RateFit(
            powered.rate,
            powered.rate.to_rate(),
            "labels",
            powered.correction.variance,
            int((~np.isnan(labels)).sum()),
            powered.is_selective,
        )

    def _correct_by_audit(self, indices: Ints, subject: str) -> RateFit:
        signal, error_rates = self._signal, self._error_rates
        assert signal is not None and error_rates is not None
        if not error_rates.informedness.to_difference().is_above(0):
            raise InputError(
                f"In the audit of --run, the judge's {signal.score} is not clearly better than "
                f"chance, so it says nothing about the rate among {subject}. Label a random "
                "sample of the rows."
            )
        raw_rate = self._compute_mean(signal.values, indices)
        if raw_rate is None:
            raise InputError(f"Among {subject}, no row has a {signal.score}.")
        rate = error_rates.correct_rate(raw_rate)
        row_variance = raw_rate.variance / error_rates.informedness.value**2
        return RateFit(
            rate,
            error_rates.estimate_rate(raw_rate),
            "audit",
            max(rate.variance - row_variance, 0),
            len(signal.audit_labels),
        )

    def _combine_fits(self, fits: dict[str, RateFit]) -> RateFit:
        """Average the systems by their row counts, because each may be labelled at its own rate."""
        row_count = len(self._rows.labels)
        rate = reduce(
            add,
            (
                fit.rate.scale(len(self._rows.systems[name]) / row_count)
                for name, fit in fits.items()
            ),
        )
        methods = {fit.method for fit in fits.values()}
        undefined = [fit.estimate for fit in fits.values() if fit.estimate.value is None]
        return RateFit(
            rate,
            undefined[0] if undefined else rate.to_rate(),
            "mixed" if len(methods) > 1 else methods.pop(),
            label_variance=0,
            label_count=0,
            is_selective=any(fit.is_selective for fit in fits.values()),
        )

    def _describe_fit(self, fit: RateFit, indices: Ints) -> Rate:
        rows = self._rows
        raw_rate = self._compute_mean(rows.outputs.verdicts, indices)
        label_rate = self._compute_mean(rows.labels, indices)
        labelled_count = int((~np.isnan(rows.labels[indices])).sum())
        is_random_sample = fit.method == "labels" and not fit.is_selective
        return Rate(
            rate=fit.estimate,
            raw_rate=raw_rate.to_rate() if raw_rate else Estimate(value=None, reason="no verdict"),
            labels_only=label_rate.to_rate() if label_rate and is_random_sample else None,
            method=fit.method,
            rows=len(indices),
            labelled_rows=labelled_count,
            unjudged_rows=int(np.isnan(rows.outputs.verdicts[indices]).sum()),
            groups=len(np.unique(rows.groups[indices])),
            label_plans=_plan_labels(fit, len(indices) - labelled_count),
        )

    def _compare_systems(self, fits: dict[str, RateFit], class_count: int) -> list[Difference]:
        rows, pairs = self._rows, [*combinations(fits, 2)]
        raw_rates = {
            name: self._compute_mean(rows.outputs.verdicts, indices)
            for name, indices in rows.systems.items()
        }
        group_masks = {
            name: np.bincount(rows.groups[indices], minlength=self._group_count) > 0
            for name, indices in rows.systems.items()
        }

        def subtract(first: LinearStatistic | None, second: LinearStatistic | None) -> Estimate:
            if first is None or second is None:
                return Estimate(value=None, reason="a rate is undefined")
            return (first - second).to_difference(len(pairs) * class_count)

        rates = {
            name: None if fit.estimate.value is None else fit.rate for name, fit in fits.items()
        }
        return [
            Difference(
                first=first,
                second=second,
                difference=subtract(rates[first], rates[second]),
                raw_difference=subtract(raw_rates[first], raw_rates[second]),
                shared_groups=int((group_masks[first] & group_masks[second]).sum()),
            )
            for first, second in pairs
        ]

    def _compute_mean(self, values: Floats, indices: Ints) -> LinearStatistic | None:
        """Return the mean of the values at `indices` that are not NaN, or None if all are."""
        indices = indices[~np.isnan(values[indices])]
        if not len(indices):
            return None
        groups = self._rows.groups[indices]
        return LinearStatistic.from_mean(values[indices], groups, self._group_count)


def needs_audit(rows: JudgedRows) -> bool:
    """Return True if the rows, or those of a system, have too few labels to do without one."""
    systems = rows.systems.values() or [np.arange(len(rows.labels))]
    return any(_has_few_labels(rows, indices) for indices in systems)


def _has_few_labels(rows: JudgedRows, indices: Ints) -> bool:
    return rows.count_labelled_groups(indices) < MIN_PREFERRED_GROUPS


def _select_scores(
    outputs: JudgeOutputs,
) -> tuple[Literal["margin", "probability", "verdict"], Floats]:
    """Return the most informative output. A repair's probability may come from a probe."""
    if (probabilities := outputs.probabilities) is not None:
        return "probability", convert_to_log_odds(probabilities)
    return ("verdict", outputs.verdicts) if outputs.margins is None else ("margin", outputs.margins)


def _plan_labels(fit: RateFit, unlabelled_count: int) -> list[LabelPlan]:
    """Return the labels for narrower intervals, with label variance inverse to their number."""
    low, high = fit.estimate.low, fit.estimate.high
    if low is None or high is None or not fit.label_variance:
        return []
    # The rest is the variance of the rows themselves, which only more rows reduce.
    row_variance = fit.rate.variance - fit.label_variance
    plans = []
    for fraction in _WIDTH_FRACTIONS:
        allowed_variance = fraction**2 * fit.rate.variance - row_variance
        more_labels = None
        if allowed_variance > 0:
            more_labels = math.ceil(fit.label_count * (fit.label_variance / allowed_variance - 1))
            if fit.method == "labels" and more_labels > unlabelled_count:
                more_labels = None
        plans.append(LabelPlan(width=fraction * (high - low), more_labels=more_labels))
    return plans
