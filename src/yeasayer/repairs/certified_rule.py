"""Select a threshold, or a band to abstain in, whose bounds hold on new groups."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.core.options import DEFAULT_PROBE_C
from yeasayer.core.repairs import ScoreName
from yeasayer.probes.logistic import fit_logistic
from yeasayer.probes.nested import InnerValidation, select_best
from yeasayer.probes.results import LinearProbe
from yeasayer.repairs.guarantee import Guarantee
from yeasayer.repairs.layer_selection import LayerSelector
from yeasayer.repairs.results import ProbeSite
from yeasayer.stats import risk_control
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.calibration import fit_platt_scaling
from yeasayer.stats.folds import INNER_FOLD_COUNT
from yeasayer.stats.labels import split_by_class
from yeasayer.stats.risk_control import Risk

# The fractions of the groups that are used for fitting, and therefore not for testing the bounds.
BAND_TRAIN_FRACTION = 0.25
PROBE_TRAIN_FRACTION = 0.5
# At the size where the observed rates just pass, a new sample fails more often than not.
_SAMPLE_SAFETY_FACTOR = 2
# A band is searched over pairs of thresholds, so it uses a subset of them.
_MAX_BAND_THRESHOLD_COUNT = 128


class Outcomes(NamedTuple):
    """The counts of answered rows by label and verdict, for each rule on the last axis."""

    true_positives: Floats
    false_positives: Floats
    false_negatives: Floats
    true_negatives: Floats

    @classmethod
    def from_counts(
        cls, positives: Floats, negatives: Floats, lower_indices: Ints, upper_indices: Ints
    ) -> Outcomes:
        """Build from the counts above each threshold, the first of which is below all scores."""
        return cls(
            positives[..., upper_indices],
            negatives[..., upper_indices],
            positives[..., :1] - positives[..., lower_indices],
            negatives[..., :1] - negatives[..., lower_indices],
        )

    def build_risks(self, guarantee: Guarantee) -> list[Risk]:
        true_positives, false_positives, false_negatives, true_negatives = self
        # (losses, included rows without a loss, limit)
        terms = []
        if guarantee.min_precision:
            terms.append((false_positives, true_positives, 1 - guarantee.min_precision))
        if guarantee.min_recall:
            terms.append((false_negatives, true_positives, 1 - guarantee.min_recall))
        if guarantee.max_error:
            errors = false_positives + false_negatives
            terms.append((errors, true_positives + true_negatives, guarantee.max_error))
        if guarantee.max_fpr:
            terms.append((false_positives, true_negatives, guarantee.max_fpr))
        return [Risk(losses, losses + others, limit) for losses, others, limit in terms]


class Band(NamedTuple):
    """The verdict is true above `upper`, false at or below `lower`, and absent between them."""

    lower: float
    upper: float


class Selection(NamedTuple):
    """The best certified band or, unless `is_certified`, the one with the lowest p-value.

    Attributes:
        utility: The in-sample value of what the guarantee leaves free. Higher is better.
    """

    band: Band
    is_certified: bool
    utility: float


@dataclass(frozen=True)
class RuleSearch:
    """An ordered sequence of rules on one score, and the rows that test them.

    Attributes:
        train_mask: The rows whose labels shaped the scores or the sequence. They test nothing.
        verdict_mask: The rows whose reply reaches a verdict. No rule answers the others.
        alpha: The probability of a false certificate that this search may use.
        probe: The probe that gives `scores` outside `train_mask`, or None for the margin.
        is_enabled: If False, it certifies no rule, and only estimates the labels that it requires.
    """

    scores: Floats
    labels: Bools
    groups: Ints
    guarantee: Guarantee
    train_mask: Bools
    verdict_mask: Bools
    alpha: float
    probe: LinearProbe | None = None
    is_enabled: bool = True

    @property
    def test_mask(self) -> Bools:
        return self.verdict_mask & ~self.train_mask

    def can_certify(self) -> bool:
        """Return False if the test rows are too few for even a rule with no errors."""
        positives, negatives = (
            risk_control.count_rows_above(
                self.scores, self.test_mask & class_mask, self.groups, self._thresholds[:1]
            )
            for class_mask in (self.labels, ~self.labels)
        )
        zeros = np.zeros_like(positives)
        risks = Outcomes(positives, zeros, zeros, negatives).build_risks(self.guarantee)
        return bool(risk_control.compute_joint_p_values(risks, self.alpha)[0] <= self.alpha)

    def select_rule(self, row_mask: Bools | None = None) -> Selection:
        """Select a rule, testing only on the rows in `row_mask` if it is given."""
        outcomes = self._count_outcomes(self.test_mask & (True if row_mask is None else row_mask))
        risks = outcomes.build_risks(self.guarantee)
        valid_mask = risk_control.find_valid_rules(risks, self.alpha)
        totals = Outcomes(*(counts.sum(axis=0) for counts in outcomes))
        utilities = self._compute_utilities(totals)
        if valid_mask.any():
            indices = np.flatnonzero(valid_mask & (utilities == utilities[valid_mask].max()))
            error_counts = (totals.false_positives + totals.false_negatives)[indices]
            index = int(indices[error_counts.argmin()])
        else:
            index = int(risk_control.compute_joint_p_values(risks, self.alpha).argmin())
        lower, upper = (float(self._thresholds[indices[index]]) for indices in self._sequence)
        return Selection(Band(lower, upper), bool(valid_mask.any()), float(utilities[index]))

    def estimate_sample_multiple(self) -> float | None:
        """Estimate the multiple of all rows that certifies a rule, or None if none does."""
        # This certifies nothing, so all rows may both order the rules and estimate their rates.
        outcomes = replace(self, train_mask=self.verdict_mask)._count_outcomes(self.verdict_mask)
        multiple = risk_control.estimate_sample_multiple(
            outcomes.build_risks(self.guarantee), self.alpha
        )
        test_fraction = float(np.mean(~self.train_mask))
        return multiple and _SAMPLE_SAFETY_FACTOR * max(multiple / test_fraction, 1)

    @cached_property
    def _thresholds(self) -> Floats:
        return risk_control.select_thresholds(self.scores)

    @cached_property
    def _sequence(self) -> tuple[Ints, Ints]:
        """The (lower, upper) threshold indices of each rule, from the strictest."""
        if requires_band(self.guarantee):
            return self._order_bands()
        indices = np.arange(len(self._thresholds))
        return (indices, indices) if self.guarantee.min_recall else (indices[::-1], indices[::-1])

    def _order_bands(self) -> tuple[Ints, Ints]:
        """For each width, from the widest, return the band that is most likely to pass.

        The prediction uses the scores of all rows, but only the labels in `train_mask`.
        """
        train_labels = self.labels[self.train_mask]
        slope, intercept = 0.0, 0.0
        if 0 < train_labels.sum() < len(train_labels):
            slope, intercept = fit_platt_scaling(self.scores[self.train_mask], train_labels)
        # With no evidence of a slope, the score itself is the best estimate of the log-odds.
        probabilities = expit(slope * self.scores + intercept if slope else self.scores)
        bins = np.searchsorted(self._thresholds, self.scores)
        positives, negatives = (
            np.bincount(bins, weights, len(self._thresholds) + 1)[:0:-1].cumsum()[None, ::-1]
            for weights in (probabilities, 1 - probabilities)
        )
        count = min(len(self._thresholds), _MAX_BAND_THRESHOLD_COUNT)
        subset = np.rint(np.linspace(0, len(self._thresholds) - 1, count)).astype(np.int64)
        lowers, uppers = (subset[indices] for indices in np.triu_indices(count))
        expected = Outcomes.from_counts(positives, negatives, lowers, uppers)
        z_scores = np.max(
            [
                (risk.rates - risk.limit) * np.sqrt(risk.row_counts / risk.limit / (1 - risk.limit))
                for risk in expected.build_risks(self.guarantee)
            ],
            axis=0,
        )
        fractions_above = (positives + negatives)[0] / len(self.scores)
        # Widths are in whole percent of the rows, rounded up so that only a threshold has width 0.
        widths = np.ceil(100 * (fractions_above[lowers] - fractions_above[uppers])).astype(np.int8)
        best_z_scores = np.full(widths.max() + 1, np.inf)
        np.minimum.at(best_z_scores, widths, z_scores)
        optima = np.flatnonzero(z_scores == best_z_scores[widths])
        order = optima[np.unique(-widths[optima], return_index=True)[1]]
        return lowers[order], uppers[order]

    def _count_outcomes(self, row_mask: Bools) -> Outcomes:
        positives, negatives = (
            risk_control.count_rows_above(
                self.scores, row_mask & class_mask, self.groups, self._thresholds
            )
            for class_mask in (self.labels, ~self.labels)
        )
        return Outcomes.from_counts(positives, negatives, *self._sequence)

    def _compute_utilities(self, totals: Outcomes) -> Floats:
        """Return the fraction answered for a band, and otherwise the unbounded class's recall."""
        test_labels = self.labels[self.test_mask]
        if requires_band(self.guarantee):
            return np.asarray(np.sum(totals, axis=0) / max(len(test_labels), 1))
        if self.guarantee.min_recall:
            return totals.true_negatives / max(int(np.sum(~test_labels)), 1)
        return totals.true_positives / max(int(np.sum(test_labels)), 1)


def requires_band(guarantee: Guarantee) -> bool:
    """Return True if both types of error are bounded, so that one threshold may not suffice."""
    bounds_false_positives = guarantee.min_precision or guarantee.max_fpr
    return bool(guarantee.max_error or (guarantee.min_recall and bounds_false_positives))


def sample_train_mask(groups: Ints, fraction: float, seed: int) -> Bools:
    """Return the rows of a random `fraction` of the groups, rounded down. It uses no labels."""
    ranks = np.random.default_rng([seed, 2]).permutation(int(groups.max()) + 1)
    return np.asarray(ranks[groups] < int(fraction * len(ranks)))


def fit_split_probe(
    loaders: Sequence[Callable[[], Floats]],
    labels: Labels,
    groups: Ints,
    seed: int,
    c_values: Sequence[float] = (DEFAULT_PROBE_C,),
    class_count: int = 2,
    sites: Sequence[ProbeSite] | None = None,
) -> LinearProbe | None:
    """Fit a probe and select its location and C on `PROBE_TRAIN_FRACTION` of the groups.

    Its `held_out_scores` are cross-validated on those groups, and its own scores on the others.
    With the locations' `sites`, it takes the cheapest that is about as good as the best. Returns
    None unless two classes are each in two training groups.
    """
    train_mask = sample_train_mask(groups, PROBE_TRAIN_FRACTION, seed)
    train_labels, train_groups = labels[train_mask], groups[train_mask]
    if sum(len(np.unique(train_groups[mask])) > 1 for mask in split_by_class(train_labels)) < 2:
        return None
    folds = np.unique(train_groups, return_inverse=True)[1] % INNER_FOLD_COUNT
    # The last column holds out no row.
    masks = folds[:, None] != np.arange(INNER_FOLD_COUNT + 1)

    def fit_location(index: int) -> tuple[float, LinearProbe]:
        """Return the best inner AUC, and its probe with scores for the training rows only."""
        features, probes = loaders[index]()[train_mask], []
        for c in sorted(c_values):
            fits = fit_logistic(features, train_labels, masks, c, class_count=class_count)
            inner_scores = fits.scores[np.arange(len(folds)), ..., folds]
            weights, intercept = fits.weights[..., -1].copy(), fits.intercepts[..., -1].tolist()
            probes.append(LinearProbe(index, weights, intercept, 0.0, inner_scores, c))
        aucs = np.array([compute_auc(probe.held_out_scores, train_labels) for probe in probes])
        return aucs.max(), probes[int(select_best(aucs))]

    if not loaders:
        return None
    aucs, probes = zip(*map(fit_location, range(len(loaders))), strict=True)
    validation = InnerValidation(
        np.flatnonzero(train_mask),
        train_labels,
        np.ones((1, len(folds)), dtype=bool),
        np.array(aucs)[:, None],
        select_best(np.array(aucs)[:, None]),
        lambda index: probes[index].held_out_scores[None],
    )
    [index] = (
        validation.best_locations if sites is None else LayerSelector(sites, groups)(validation)
    )
    probe: LinearProbe = probes[index]
    scores = loaders[index]() @ probe.weights + probe.intercept
    scores[train_mask] = probe.held_out_scores
    return replace(probe, held_out_scores=scores)


def build_searches(
    margins: Floats,
    probe: LinearProbe | None,
    labels: Bools,
    groups: Ints,
    guarantee: Guarantee,
    seed: int,
    verdict_mask: Bools | None = None,
) -> dict[ScoreName, RuleSearch]:
    """Return a search for each score. `probe` is from `fit_split_probe` with the same `seed`.

    The searches divide 1 - confidence, so the guarantee holds for any choice between their rules.
    """
    alpha, all_rows = 1 - guarantee.confidence, np.ones_like(labels)
    fraction = BAND_TRAIN_FRACTION if requires_band(guarantee) else 0
    train_mask = sample_train_mask(groups, fraction, seed)
    verdict_mask = all_rows if verdict_mask is None else verdict_mask
    search = RuleSearch(margins, labels, groups, guarantee, train_mask, verdict_mask, alpha)
    if probe is None:
        return {"margin": search}
    train_mask = sample_train_mask(groups, PROBE_TRAIN_FRACTION, seed)
    return divide_alpha(
        search, replace(search, scores=probe.held_out_scores, train_mask=train_mask, probe=probe)
    )


def divide_alpha(search: RuleSearch, probe_search: RuleSearch) -> dict[ScoreName, RuleSearch]:
    """Give each search half of `search.alpha`, unless the probe's could then certify nothing."""
    alpha = search.alpha
    probe_search = replace(probe_search, alpha=alpha / 2)
    if not probe_search.can_certify():
        return {"margin": search, "probe": replace(probe_search, is_enabled=False)}
    return {"margin": replace(search, alpha=alpha / 2), "probe": probe_search}


def select_certified_rule(
    searches: Mapping[ScoreName, RuleSearch],
) -> tuple[ScoreName, Band] | None:
    """Return the certified rule with the highest utility; the margin's if they tie."""
    selections = {
        name: search.select_rule() for name, search in searches.items() if search.is_enabled
    }
    names = [name for name, selection in selections.items() if selection.is_certified]
    if not names:
        return None
    name = max(names, key=lambda name: selections[name].utility)
    return name, selections[name].band
