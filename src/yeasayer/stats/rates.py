"""Estimates of a population's rate, linearized over groups so that they can be combined."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.records import Estimate
from yeasayer.stats.intervals import MIN_INTERVAL_GROUPS

ALPHA = 0.05
_TOO_FEW_GROUPS = f"fewer than {MIN_INTERVAL_GROUPS} groups"


@dataclass(frozen=True)
class LinearStatistic:
    """A statistic whose error is a sum of independent terms, one for each group.

    Attributes:
        influence: Each group's term, shape (groups,). Statistics of the same groups are paired.
        degrees_of_freedom: The effective number of groups behind `influence`, minus 1.
        unseen_variance: The variance due to outcomes that are too rare to occur in the sample.
    """

    value: float
    influence: Floats
    degrees_of_freedom: float
    unseen_variance: float = 0.0

    @classmethod
    def from_mean(
        cls, values: Floats, groups: Ints, group_count: int, weights: Floats | None = None
    ) -> LinearStatistic:
        """Return the mean of `values`. `weights` sum to 1, and are equal by default."""
        if weights is None:
            weights = np.full(len(values), 1 / len(values))
        mean = float(weights @ values)
        group_weights = np.bincount(groups, weights, group_count)
        influence = np.bincount(groups, weights * (values - mean), group_count)
        # Centering on the sample's own mean shrinks a group's term by its weight (CR2).
        influence /= np.sqrt(np.maximum(1 - group_weights, np.finfo(float).eps))
        return cls(mean, influence, 1 / float(group_weights @ group_weights) - 1)

    @property
    def variance(self) -> float:
        return float(self.influence @ self.influence) + self.unseen_variance

    def scale(self, factor: float) -> LinearStatistic:
        return replace(
            self,
            value=factor * self.value,
            influence=factor * self.influence,
            unseen_variance=factor**2 * self.unseen_variance,
        )

    def __add__(self, other: LinearStatistic) -> LinearStatistic:
        # The Welch-Satterthwaite approximation, limited because the terms may share groups.
        terms = [(part.variance, max(part.degrees_of_freedom, 1e-9)) for part in (self, other)]
        spread = sum(variance**2 / degrees for variance, degrees in terms)
        degrees = (self.variance + other.variance) ** 2 / spread if spread else math.inf
        return LinearStatistic(
            self.value + other.value,
            self.influence + other.influence,
            min(degrees, max(self.degrees_of_freedom, other.degrees_of_freedom)),
            self.unseen_variance + other.unseen_variance,
        )

    def __sub__(self, other: LinearStatistic) -> LinearStatistic:
        return self + other.scale(-1)

    def compute_critical_value(self, comparison_count: int = 1) -> float:
        return float(stdtrit(self.degrees_of_freedom, 1 - ALPHA / 2 / comparison_count))

    @property
    def has_interval(self) -> bool:
        return self.degrees_of_freedom > 1

    def to_difference(self, comparison_count: int = 1, limit: float = 1) -> Estimate:
        """Return a value within ±`limit`, with a Bonferroni-adjusted t interval."""
        value = float(np.clip(self.value, -limit, limit))
        if not self.has_interval:
            return Estimate(value=value, reason=_TOO_FEW_GROUPS)
        half_width = self.compute_critical_value(comparison_count) * math.sqrt(self.variance)
        return Estimate(
            value=value, low=max(value - half_width, -limit), high=min(value + half_width, limit)
        )

    def to_rate(self) -> Estimate:
        """Return a rate, with Wilson's interval at the sample size that has this variance."""
        rate = float(np.clip(self.value, 0, 1))
        if not self.has_interval:
            return Estimate(value=rate, reason=_TOO_FEW_GROUPS)
        size = rate * (1 - rate) / self.variance if self.variance > 1e-24 else 0
        size = size or max(1.0, self.degrees_of_freedom + 1)
        shrinkage = self.compute_critical_value() ** 2 / size
        center = (rate + shrinkage / 2) / (1 + shrinkage)
        half_width = math.sqrt(shrinkage * (rate * (1 - rate) + shrinkage / 4)) / (1 + shrinkage)
        return Estimate(
            value=rate,
            low=min(max(center - half_width, 0), rate),
            high=max(min(center + half_width, 1), rate),
        )
