"""The common interface of repairs: an out-of-fold verdict and log-odds for each trial."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from yeasayer.core.arrays import Bools, Floats, Labels
from yeasayer.core.repairs import ScoreName
from yeasayer.evaluation.classification import compute_classification_metrics
from yeasayer.evaluation.curves import compute_reliability
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.results import LinearProbe
from yeasayer.repairs.class_rules import compute_class_logits
from yeasayer.repairs.guarantee import Guarantee
from yeasayer.repairs.results import Calibration, ClassRule, ProbeSite, Repair, SegmentThresholds
from yeasayer.stats.calibration import compute_brier_score, compute_calibration_error
from yeasayer.stats.intervals import BootstrapStatistic
from yeasayer.stats.labels import compute_log_probabilities
from yeasayer.stats.level_cuts import compute_expected_levels


class DecisionRule(NamedTuple):
    """A threshold and its probability calibration. An infinite threshold predicts all false.

    The fields are those of `Rule`, and reach the rule file under the same names.
    """

    threshold: float
    calibration: Calibration
    abstain_above: float | None = None
    guarantee: Guarantee | None = None
    segments: SegmentThresholds | None = None
    classes: ClassRule | None = None

    @classmethod
    def from_bias(cls, bias: Floats | float) -> DecisionRule:
        """Return the rule that divides out a prior: its log-odds, or each class's logit."""
        if isinstance(bias, np.ndarray):
            rule = ClassRule(offsets=(bias.mean() - bias).tolist())
            return cls.from_classes(rule, Calibration(slope=1, intercept=0))
        return cls(bias, Calibration(slope=1, intercept=0 - bias))

    @classmethod
    def from_classes(cls, rule: ClassRule, calibration: Calibration) -> DecisionRule:
        """Return a rule for more than two classes that never abstains."""
        return cls(0.0, calibration, classes=rule)


def compute_log_odds(calibration: Calibration, scores: Floats) -> Floats:
    """Calibrate `scores`. Logits of shape (rows, classes) become log-probabilities."""
    log_odds = calibration.slope * scores + calibration.intercept
    return log_odds if scores.ndim == 1 else compute_log_probabilities(log_odds)


def build_class_predictions(
    plan: EvaluationPlan, scores: Floats, logits: Floats, *, fitted: bool = False
) -> OutOfFoldPredictions:
    """Return the verdicts of `logits`, which a rule computed from `scores`.

    Levels stay ranked by `scores`, because the rules of different folds have different scales.
    """
    levels = (
        None if plan.level_values is None else compute_expected_levels(scores, plan.level_values)
    )
    return OutOfFoldPredictions(plan, logits, fitted=fitted, expected_levels=levels)


@dataclass(frozen=True)
class RepairEvaluation:
    """The out-of-fold predictions of one repair.

    Attributes:
        log_odds: The calibrated log-odds, shape (trials,). With more than two classes, the
            calibrated log-probabilities, shape (trials, classes).
        final_rule: The rule fitted on all trials.
        label_count: The number of labels that the repair requires.
        row_mask: The trials to score, or None for all trials.
        score: What `final_rule` applies to, which determines the file that stores it.
        linear_model: The probe or text classifier that computes `score`, unless it is the margin.
        predict_training_trials: Returns verdicts for the training trials of an outer fold, by
            cross-validation inside them. Selection requires it of a repair that can overfit.
        site: The location of `linear_model`, if it is a probe.
        abstained_mask: The held-out trials that a certified rule does not answer.
    """

    predictions: OutOfFoldPredictions
    log_odds: Floats
    final_rule: DecisionRule
    label_count: int = 0
    row_mask: Bools | None = None
    score: ScoreName = "margin"
    linear_model: LinearProbe | None = None
    predict_training_trials: Callable[[int], Labels] | None = None
    site: ProbeSite | None = None
    abstained_mask: Bools | None = None

    @property
    def held_out_mask(self) -> Bools:
        """The trials that are scored or abstained on. The others were used for fitting."""
        if self.row_mask is None:
            return np.ones(len(self.log_odds), dtype=bool)
        return self.row_mask if self.abstained_mask is None else self.row_mask | self.abstained_mask

    @classmethod
    def from_fixed_rule(
        cls,
        plan: EvaluationPlan,
        scores: Floats,
        rule: DecisionRule,
        label_count: int = 0,
        row_mask: Bools | None = None,
    ) -> RepairEvaluation:
        if rule.classes is None:
            predictions = OutOfFoldPredictions(plan, scores, rule.threshold)
        else:
            predictions = build_class_predictions(
                plan, scores, compute_class_logits(rule.classes, scores)
            )
        return cls(
            predictions,
            compute_log_odds(rule.calibration, predictions.scores),
            rule,
            label_count,
            row_mask,
        )

    @classmethod
    def from_cross_fit(
        cls,
        plan: EvaluationPlan,
        scores: Floats,
        fit: Callable[[Bools, int], DecisionRule],
        label_count: int = 0,
    ) -> RepairEvaluation:
        """Call `fit(train_mask, fold)` for each outer fold, then once more on all trials."""
        fold_indices = plan.folds.outer
        *fold_rules, final_rule = (
            fit(fold_indices != fold, fold) for fold in range(plan.folds.count + 1)
        )
        if final_rule.classes is not None:
            logits, log_probabilities = np.empty((2, *scores.shape))
            for fold, rule in enumerate(fold_rules):
                assert rule.classes is not None
                mask = fold_indices == fold
                logits[mask] = compute_class_logits(rule.classes, scores[mask])
                log_probabilities[mask] = compute_log_odds(rule.calibration, logits[mask])
            predictions = build_class_predictions(plan, scores, logits, fitted=True)
            return cls(predictions, log_probabilities, final_rule, label_count)
        parameters = [
            (rule.threshold, rule.calibration.slope, rule.calibration.intercept)
            for rule in fold_rules
        ]
        thresholds, slopes, intercepts = (column[fold_indices] for column in np.array(parameters).T)
        predictions = OutOfFoldPredictions(plan, scores, thresholds, fitted=True)
        return cls(predictions, slopes * scores + intercepts, final_rule, label_count)

    def to_record(self, forced: OutOfFoldPredictions) -> Repair:
        """Compute the stored metrics. `forced` holds the unrepaired predictions."""
        selection = slice(None) if self.row_mask is None else self.row_mask
        if self.log_odds.ndim == 1:
            probabilities, labels = expit(self.log_odds), forced.plan.labels
        else:
            probabilities, labels = np.exp(self.log_odds.max(axis=1)), self.predictions.correct
        probabilities, labels = probabilities[selection], labels[selection]
        accuracy = self._compute_accuracy(self.predictions)
        is_baseline = self.predictions is forced
        return Repair(
            **dict(compute_classification_metrics(self.predictions, self.row_mask)),
            balanced_accuracy=accuracy.to_estimate(),
            change=None
            if is_baseline
            else (accuracy - self._compute_accuracy(forced)).to_estimate(),
            calibration_error=compute_calibration_error(probabilities, labels),
            brier=compute_brier_score(probabilities, labels),
            labels=self.label_count,
            trials=len(labels),
            threshold=self.final_rule.threshold if np.isfinite(self.final_rule.threshold) else None,
            calibration=self.final_rule.calibration,
            reliability=compute_reliability(probabilities, labels),
            score=self.score,
            abstain_above=self.final_rule.abstain_above,
            guarantee=self.final_rule.guarantee,
            segments=self.final_rule.segments,
            classes=self.final_rule.classes,
            site=self.site,
        )

    def _compute_accuracy(self, predictions: OutOfFoldPredictions) -> BootstrapStatistic:
        if self.row_mask is None:
            return predictions.balanced_accuracy
        return predictions.plan.bootstrap.resample_balanced_accuracy(
            predictions.correct, rows=self.row_mask
        )
