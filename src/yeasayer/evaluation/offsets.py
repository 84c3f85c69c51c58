"""The offset of the margins, with an interval from a jackknife or a bootstrap over groups."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from yeasayer.core.arrays import Floats
from yeasayer.core.records import Estimate
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.stats.auc import divide_or_nan
from yeasayer.stats.intervals import MIN_INTERVAL_GROUPS, SampleSize
from yeasayer.stats.moments import compute_margin_offset


@dataclass(frozen=True)
class Offset:
    """An offset in standard deviations, which is unbounded, unlike a `BootstrapStatistic`.

    Differences within one evaluation plan are paired.

    Attributes:
        jackknife_values: The offset with each group left out, shape (groups,).
        replicates: The offset in each bootstrap resample. None unless the plan uses percentile
            intervals.
    """

    value: float | None
    jackknife_values: Floats
    sample_size: SampleSize
    replicates: Floats | None

    @classmethod
    def from_predictions(cls, forced: OutOfFoldPredictions) -> Offset:
        plan, center = forced.plan, float(forced.scores.mean())
        # Centering avoids cancellation in the variance when the offset is large.
        terms = [
            (forced.scores - center) ** power * class_mask
            for class_mask in (plan.labels, ~plan.labels)
            for power in range(3)
        ]
        group_sums = np.stack([np.bincount(plan.groups, term) for term in terms])
        jackknife_sums = group_sums.sum(axis=1, keepdims=True) - group_sums
        replicates = None
        if forced.auc.percentile:
            weights = plan.bootstrap.weights
            # With very many groups, the bootstrap has fewer sampling units, so groups are pooled.
            units = plan.groups % len(weights)
            unit_sums = np.stack([np.bincount(units, term) for term in terms])
            replicates = _compute_offsets(unit_sums @ weights, center)
        return cls(
            compute_margin_offset(forced.scores, plan.labels),
            _compute_offsets(jackknife_sums, center),
            forced.auc.sample_size,
            replicates,
        )

    def __sub__(self, other: Offset) -> Offset:
        value = None if self.value is None or other.value is None else self.value - other.value
        replicates = None
        if self.replicates is not None and other.replicates is not None:
            replicates = self.replicates - other.replicates
        jackknife_values = self.jackknife_values - other.jackknife_values
        return Offset(value, jackknife_values, self.sample_size, replicates)

    def to_estimate(self) -> Estimate:
        """Return the value with its 95% interval, or with the reason that it has none."""
        if self.value is None:
            return Estimate(value=None, reason="every margin is the same")
        if (
            self.sample_size.group_count < MIN_INTERVAL_GROUPS
            or np.isnan(self.jackknife_values).any()
        ):
            return Estimate(value=self.value, reason="too few groups vary for an interval")
        if self.replicates is not None:
            low, high = np.nanquantile(self.replicates, [0.025, 0.975])
            return Estimate(value=self.value, low=min(low, self.value), high=max(high, self.value))
        t_quantile = stdtrit(max(self.sample_size.effective_group_count - 1, 1), 0.975)
        variance = (len(self.jackknife_values) - 1) * self.jackknife_values.var()
        half_width = t_quantile * math.sqrt(variance)
        return Estimate(value=self.value, low=self.value - half_width, high=self.value + half_width)


def _compute_offsets(power_sums: Floats, center: float) -> Floats:
    """Return the offset of each sample, or NaN if it lacks a class or has no variance.

    Args:
        power_sums: Shape (6, samples). For each class, the sums of (margin - `center`) raised to
            the powers 0, 1 and 2.
    """
    positives, negatives = (divide_or_nan(sums[1:], sums[0]) for sums in np.split(power_sums, 2))
    mean, mean_square = (positives + negatives) / 2
    return divide_or_nan(mean + center, np.sqrt(np.maximum(mean_square - mean**2, 0)))
