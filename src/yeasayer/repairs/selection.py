"""Select the cheapest repair that is about as good as the best, inside each outer fold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.core.repairs import RepairName
from yeasayer.evaluation.plan import EvaluationPlan

# A repair is about as good as the best within this balanced accuracy (or weighted kappa, for
# levels), or one standard error.
MIN_TOLERANCE = 0.02
_CHANCE_STANDARD_ERRORS = 2
_ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Candidate:
    """A repair that can be selected.

    Attributes:
        outcomes: The out-of-fold result of `AccuracyComparison.compute_outcomes`.
        is_deployable: Whether the interval of its balanced accuracy is above chance.
        score_training_trials: Returns `outcomes` for the training trials of an outer fold, computed
            without that fold's labels. Its values inside the fold are ignored.
    """

    outcomes: Labels
    is_deployable: bool
    score_training_trials: Callable[[int], Labels]


@dataclass(frozen=True)
class Selection:
    """The repair that is selected on all trials, and the one that each outer fold selects."""

    repair: RepairName
    best_repair: RepairName
    fold_repairs: list[RepairName]


@dataclass(frozen=True)
class AccuracyComparison:
    """Compares outcomes on the trials in `row_mask`: by balanced accuracy, or weighted kappa."""

    plan: EvaluationPlan
    row_mask: Bools

    def compute_outcomes(self, verdict_classes: Ints) -> Labels:
        """Return whether each verdict is correct or, for levels, the verdicts themselves."""
        if self.plan.level_values is None:
            return np.asarray(verdict_classes == self.plan.classes)
        return verdict_classes

    def estimate_mean(self, outcomes: Labels) -> tuple[float, float]:
        """Return the metric of `outcomes` and its cluster-robust standard error."""
        value, influences = self._linearize_metric(outcomes)
        return value, self._compute_standard_error(influences)

    def is_about_as_good(self, outcomes: Labels, reference: Labels) -> bool:
        value, influences = self._linearize_metric(outcomes)
        reference_value, reference_influences = self._linearize_metric(reference)
        standard_error = self._compute_standard_error(reference_influences - influences)
        return reference_value - value <= max(MIN_TOLERANCE, standard_error) + _ROUNDING_TOLERANCE

    def _linearize_metric(self, outcomes: Labels) -> tuple[float, Floats]:
        """Return the metric, and each trial's first-order contribution to its error."""
        classes, outcomes = self.plan.classes[self.row_mask], outcomes[self.row_mask]
        if self.plan.level_values is not None:
            return _linearize_kappa(classes, outcomes, outcomes < self.plan.class_count)
        return linearize_balanced_accuracy(outcomes, classes)

    def _compute_standard_error(self, influences: Floats) -> float:
        return float(np.linalg.norm(np.bincount(self.plan.groups[self.row_mask], influences)))

    def select_repair(self, outcomes: Mapping[RepairName, Labels]) -> tuple[RepairName, RepairName]:
        """Return the first repair that is about as good as the best, and the best.

        Repairs that are not clearly better than chance compete only if no other one is.
        """
        chance = self.plan.chance_accuracy if self.plan.level_values is None else 0
        estimates = {name: self.estimate_mean(vector) for name, vector in outcomes.items()}
        names = [
            name
            for name, (accuracy, standard_error) in estimates.items()
            if accuracy - _CHANCE_STANDARD_ERRORS * standard_error > chance
        ] or [*outcomes]
        best = max(names, key=lambda name: estimates[name][0])
        matches = (name for name in names if self.is_about_as_good(outcomes[name], outcomes[best]))
        return next(matches), best


def linearize_balanced_accuracy(correct: Labels, labels: Labels) -> tuple[float, Floats]:
    """Return the balanced accuracy, and each trial's first-order contribution to its error."""
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(classes, correct) / class_sizes
    influences = (correct - recalls[classes]) / (class_sizes[classes] * len(class_sizes))
    return float(recalls.mean()), influences


def _linearize_kappa(classes: Ints, verdicts: Labels, answered_mask: Bools) -> tuple[float, Floats]:
    """Linearize the quadratic-weighted kappa of the answered trials, times their fraction."""
    influences, fraction = np.zeros(len(classes)), float(answered_mask.mean())
    classes, verdicts = classes[answered_mask], verdicts[answered_mask]
    if not fraction or not np.ptp(classes):
        return 0.0, influences
    observed = (classes - verdicts) ** 2.0
    expected = classes * (classes - 2 * verdicts.mean()) + verdicts * (
        verdicts - 2 * classes.mean()
    )
    chance_disagreement = expected.mean() + 2 * classes.mean() * verdicts.mean()
    ratio = observed.mean() / chance_disagreement
    influences[answered_mask] = (
        ratio * (expected - expected.mean()) - (observed - observed.mean())
    ) / chance_disagreement
    influences += (1 - ratio) * (answered_mask - fraction)
    return float((1 - ratio) * fraction), influences / len(influences)


def select_in_folds(
    plan: EvaluationPlan, candidates: Mapping[RepairName, Candidate], row_mask: Bools
) -> Selection:
    """Select among `candidates`, which are in ascending order of cost, on the `row_mask` trials."""
    fold_repairs = [
        AccuracyComparison(plan, row_mask & (plan.folds.outer != fold)).select_repair(
            {name: candidate.score_training_trials(fold) for name, candidate in candidates.items()}
        )[0]
        for fold in range(plan.folds.count)
    ]
    names = [name for name, candidate in candidates.items() if candidate.is_deployable]
    repair, best_repair = AccuracyComparison(plan, row_mask).select_repair(
        {name: candidates[name].outcomes for name in names or candidates}
    )
    return Selection(repair, best_repair, fold_repairs)
