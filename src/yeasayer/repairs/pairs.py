"""Rules on the preference of a pair. Each gives the same winner when the pair is swapped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.evaluation.pairs import TIE_TOLERANCE, PreferencePredictions
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.certified_rule import RuleSearch
from yeasayer.repairs.evaluation import DecisionRule, RepairEvaluation
from yeasayer.repairs.results import Calibration
from yeasayer.stats import risk_control
from yeasayer.stats.calibration import fit_inverse_temperature


def mirror_threshold(threshold: Floats | float) -> Floats:
    """Return the `abstain_above` with which a rule abstains exactly if |score| <= `threshold`."""
    return np.asarray(np.nextafter(-threshold, -np.inf))


def evaluate_symmetric_rule(
    predictions: OutOfFoldPredictions, training_scores: Sequence[Floats] | None = None
) -> RepairEvaluation:
    """Evaluate the sign of an antisymmetric score. Labels fit only a temperature.

    Args:
        training_scores: The scores to fit it on, for each outer fold and then for all trials.
    """
    plan = predictions.plan

    def fit_rule(train_mask: Bools, fold: int) -> DecisionRule:
        scores = predictions.scores if training_scores is None else training_scores[fold]
        calibration = Calibration(slope=1, intercept=0)
        if plan.can_fit:
            slope = fit_inverse_temperature(scores[train_mask], plan.labels[train_mask])
            calibration = Calibration(slope=slope, intercept=0, fitted_to_labels=True)
        return DecisionRule(TIE_TOLERANCE, calibration, float(mirror_threshold(TIE_TOLERANCE)))

    evaluation = RepairEvaluation.from_cross_fit(plan, predictions.scores, fit_rule)
    return replace(evaluation, predictions=predictions)


def evaluate_antisymmetric_probe(plan: EvaluationPlan, probe: NestedProbe) -> RepairEvaluation:
    predictions = PreferencePredictions(plan, probe.scores, fitted=True)
    inner_scores = [*probe.fold_scores.T, probe.final.held_out_scores]
    return replace(
        evaluate_symmetric_rule(predictions, inner_scores),
        label_count=len(predictions.scores),
        score="probe",
        linear_model=probe.final,
        predict_training_trials=lambda fold: inner_scores[fold] > 0,
    )


@dataclass(frozen=True)
class SymmetricRuleSearch(RuleSearch):
    """A search over the bands that are centred on zero, from the widest."""

    @classmethod
    def from_search(cls, search: RuleSearch) -> SymmetricRuleSearch:
        # The sequence uses no labels, so only a probe needs training rows.
        train_mask = search.train_mask & (search.probe is not None)
        return cls(**vars(replace(search, train_mask=train_mask)))

    @cached_property
    def _thresholds(self) -> Floats:
        candidates = risk_control.select_thresholds(np.abs(self.scores))
        widths = np.unique(np.r_[0, candidates[1:]].clip(TIE_TOLERANCE))
        return np.asarray(np.r_[-widths[-1] - 1, mirror_threshold(widths)[::-1], widths])

    @cached_property
    def _sequence(self) -> tuple[Ints, Ints]:
        lower_indices = np.arange(1, len(self._thresholds) // 2 + 1)
        return lower_indices, len(self._thresholds) - lower_indices
