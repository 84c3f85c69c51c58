"""A set of replies to rank, with methods that fit and score a predictor on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from yeasayer.commands.qa.result import MIN_QUESTIONS_PER_GRADE
from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.stacking import FeatureLoaders, fit_stacked_model, select_stackable_fits
from yeasayer.probes.logistic import Features
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.auc import count_within_group_pairs
from yeasayer.stats.bootstrap import ClusterBootstrap
from yeasayer.stats.folds import Folds
from yeasayer.stats.intervals import MIN_INTERVAL_GROUPS, BootstrapStatistic


class _MeanBootstrap(ClusterBootstrap):
    def compute_mean(self, fractions: Floats, *, fitted: bool) -> BootstrapStatistic:
        value, replicates = self._resample_ratio(fractions, self._full_mask, self._trial_units)
        return self.build_statistic(value, replicates, [self._full_mask], fitted)


@dataclass(frozen=True)
class RankingTask:
    """A subset of the candidates, with their labels, questions, groups and folds.

    Attributes:
        rows: Their indices among all candidates.
        is_within_question: Whether only replies to the same question are ranked against each other.
    """

    rows: Ints
    labels: Bools
    trials: Ints
    groups: Ints
    folds: Folds
    is_within_question: bool
    seed: int

    @property
    def question_count(self) -> int:
        return len(np.unique(self.trials))

    @property
    def has_enough_answers(self) -> bool:
        return self.folds.can_train(self.labels) and all(
            len(np.unique(self.trials[class_mask])) >= MIN_QUESTIONS_PER_GRADE
            and len(np.unique(self.groups[class_mask])) >= MIN_INTERVAL_GROUPS
            for class_mask in (self.labels, ~self.labels)
        )

    def restrict_loaders(self, loaders: FeatureLoaders) -> FeatureLoaders:
        """Convert loaders of all candidates' features to loaders of this task's rows."""

        def restrict_loader(load: Callable[[], Features]) -> Callable[[], Features]:
            return lambda: self._center_features(load()[self.rows])

        return [restrict_loader(load) for load in loaders]

    def fit(self, loaders: FeatureLoaders) -> NestedProbe:
        return fit_nested_probe(self.restrict_loaders(loaders), self.labels, self.folds)

    def compute_auc(self, scores: Floats, *, fitted: bool = True) -> BootstrapStatistic:
        if not self.is_within_question:
            return self._plan.bootstrap.resample_auc(scores, fitted=fitted)
        wins, pairs = count_within_group_pairs(
            scores, self.labels, self._question_codes, self.question_count
        )
        return self._mean_bootstrap.compute_mean(wins / pairs, fitted=fitted)

    def compute_joint_auc(self, fits: Sequence[NestedProbe]) -> BootstrapStatistic:
        stackable_fits = select_stackable_fits(dict(enumerate(fits)), self.compute_auc)
        return self.compute_auc(fit_stacked_model(self._plan, [*stackable_fits.values()]).scores)

    def _center_features(self, features: Features) -> Features:
        """Within questions, subtract each question's mean, so that no fit models its difficulty."""
        if not self.is_within_question:
            return features
        indices = np.arange(len(self.rows))
        membership = sparse.csr_array((np.ones(len(indices)), (indices, self._question_codes)))
        weights = 1 / np.bincount(self._question_codes)[self._question_codes]
        means = sparse.csr_array((weights, (self._question_codes, indices))) @ features
        return (features - membership @ means).astype(features.dtype)

    @cached_property
    def _question_codes(self) -> Ints:
        return _renumber_codes(self.trials)

    @cached_property
    def _plan(self) -> EvaluationPlan:
        groups = _renumber_codes(self.groups)
        bootstrap = ClusterBootstrap(groups, self.labels, self.seed)
        return EvaluationPlan(self.labels, groups, self.folds, bootstrap, self.seed)

    @cached_property
    def _mean_bootstrap(self) -> _MeanBootstrap:
        first_indices = np.unique(self.trials, return_index=True)[1]
        return _MeanBootstrap(
            self._plan.groups[first_indices], self.labels[first_indices], self.seed
        )


def _renumber_codes(codes: Ints) -> Ints:
    return np.unique(codes, return_inverse=True)[1]
