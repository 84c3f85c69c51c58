"""The true value of each statistic, measured on a very large independent sample."""

from dataclasses import replace

import numpy as np

from validation.distributions import Distribution
from yeasayer.core.arrays import Floats
from yeasayer.probes.results import LinearProbe
from yeasayer.stats.auc import compute_auc, count_within_group_pairs, divide_or_nan
from yeasayer.stats.thresholds import compute_balanced_accuracy

# Every simulation's probe is scored on these trials, so they are a small subset.
_PROBE_TRIALS_PER_CLASS = 8_000


class Population:
    def __init__(
        self, distribution: Distribution, trial_count: int, rng: np.random.Generator
    ) -> None:
        group_count = trial_count // distribution.group_size
        sample = replace(distribution, group_count=group_count).draw_sample(rng)
        labels, margins = sample.labels, sample.margins
        wins, pairs = count_within_group_pairs(margins, labels, sample.groups, group_count)
        self.unfitted = {
            "text": compute_balanced_accuracy(sample.replies == np.where(labels, 1, -1), labels),
            "forced": compute_balanced_accuracy((margins > 0) == labels, labels),
            "margin AUC": compute_auc(margins, labels),
            "within AUC": float(divide_or_nan(wins.sum(), pairs.sum())),
        }
        self._positive_rate = labels.mean()
        self._positive_margins, self._negative_margins = (
            np.sort(margins[labels]),
            np.sort(margins[~labels]),
        )
        if distribution.layer_count:
            class_rows = [
                rng.permutation(np.flatnonzero(class_mask)) for class_mask in (labels, ~labels)
            ]
            probe_sample = sample.select_rows(
                np.concatenate([rows[:_PROBE_TRIALS_PER_CLASS] for rows in class_rows])
            )
            self._labels = probe_sample.labels
            self._layers = (
                distribution.draw_states(probe_sample, rng)
                .transpose(1, 0, 2)
                .astype(np.float32, order="C")
            )

    def compute_true_values(self, threshold: float, probe: LinearProbe | None) -> dict[str, float]:
        """Return the population performance of each rung, for this `threshold` and `probe`."""
        recall, false_positive_rate = self._compute_exceedance_rates(threshold)
        true_values = self.unfitted | {"repaired": (recall + 1 - false_positive_rate) / 2}
        if probe is not None:
            scores = self._compute_probe_scores(probe)
            verdicts = scores > probe.threshold
            true_values["probe AUC"] = compute_auc(scores, self._labels)
            true_values["probe"] = compute_balanced_accuracy(verdicts == self._labels, self._labels)
        return true_values

    def compute_metrics(self, rule: float | LinearProbe) -> dict[str, float]:
        """Return the population metrics of `rule`: a probe, or a threshold on the margin."""
        if isinstance(rule, LinearProbe):
            verdicts = self._compute_probe_scores(rule) > rule.threshold
            recall, false_positive_rate = (
                verdicts[self._labels].mean(),
                verdicts[~self._labels].mean(),
            )
        else:
            recall, false_positive_rate = self._compute_exceedance_rates(rule)
        base_rate = self._positive_rate
        true_positives = base_rate * recall
        false_positives = (1 - base_rate) * false_positive_rate
        predicted_rate = true_positives + false_positives
        error_rate = false_positives + base_rate - true_positives
        chance_error_rate = base_rate * (1 - predicted_rate) + predicted_rate * (1 - base_rate)
        return {
            "precision": true_positives / predicted_rate if predicted_rate else np.nan,
            "recall": recall,
            "f1": 2 * true_positives / (base_rate + predicted_rate),
            "kappa": 1 - error_rate / chance_error_rate,
        }

    def _compute_probe_scores(self, probe: LinearProbe) -> Floats:
        weights = probe.weights.astype(np.float32)
        return self._layers[probe.location_index] @ weights + probe.intercept

    def _compute_exceedance_rates(self, threshold: float) -> list[float]:
        """Return the fractions of positive and of negative margins above `threshold`."""
        return [
            1 - np.searchsorted(margins, threshold, "right") / len(margins)
            for margins in (self._positive_margins, self._negative_margins)
        ]


def add_differences(true_values: dict[str, float]) -> dict[str, float]:
    """Add the probe's gain, and each rung's loss relative to the best cheaper rung."""
    unrepaired = max(true_values["text"], true_values["forced"])
    differences = {
        "format loss": true_values["forced"] - true_values["text"],
        "threshold loss": true_values["repaired"] - unrepaired,
    }
    if "probe" in true_values:
        differences["direction loss"] = true_values["probe"] - max(
            unrepaired, true_values["repaired"]
        )
        differences["gain"] = true_values["probe AUC"] - true_values["margin AUC"]
    return true_values | differences
