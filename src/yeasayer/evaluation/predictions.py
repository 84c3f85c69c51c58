"""Out-of-fold scores and verdicts: the common interface of rungs, controls and methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from yeasayer.core.arrays import Bools, Floats, HiddenStates, Ints, Labels
from yeasayer.core.layers import get_layer_indices
from yeasayer.core.prompt import Prompt
from yeasayer.core.records import ProbeLocation
from yeasayer.core.replies.parser import ReplyClass
from yeasayer.evaluation.ordinal import resample_weighted_kappa
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.class_offsets import fit_class_offsets
from yeasayer.stats.intervals import BootstrapStatistic
from yeasayer.stats.labels import compute_log_probabilities, to_class_indices
from yeasayer.stats.level_cuts import compute_expected_levels, fit_level_cuts
from yeasayer.stats.thresholds import compute_in_sample_accuracy, fit_fold_thresholds, fit_threshold

# The rate of unanswered trials in an unsampled group may be this many times higher, up to 0.5.
_UNSEEN_UNANSWERED_FACTOR = 5


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """A score for each trial, and the threshold above which its verdict is true.

    With more than two classes, a trial has a logit for each class, and the highest is its verdict.

    Attributes:
        scores: Shape (trials,) or (trials, classes). NaN marks a reply with no answer, which is
            incorrect for every label.
        thresholds: A scalar, or one threshold per trial. Only two classes use it.
        fitted: Whether the scores or thresholds come from a fit, which widens the intervals.
        uses_tuned_threshold: Whether each threshold maximizes balanced accuracy on the scores of
            the other folds.
        final_verdicts: The verdicts of the rule that is fitted on all trials and saved, if known.
        expected_levels: The values that `from_level_cuts` mapped to levels.
    """

    plan: EvaluationPlan
    scores: Floats
    thresholds: Floats | float = 0.0
    fitted: bool = False
    uses_tuned_threshold: bool = False
    final_verdicts: Labels | None = None
    expected_levels: Floats | None = None

    @classmethod
    def from_replies(
        cls,
        plan: EvaluationPlan,
        texts: Sequence[str],
        prompt: Prompt,
        cut_mask: Sequence[bool] | None = None,
    ) -> OutOfFoldPredictions:
        """Score each reply as 1 (positive), -1 (negative) or NaN (no answer).

        With more classes, the reply's class has all the probability. With ordinal answers and two
        classes, a level is positive if it is above the midpoint of the scale.
        """
        reply_classes = classify_replies(texts, prompt, cut_mask)
        if plan.class_count > 2:
            logits = np.full((len(texts), plan.class_count), np.nan)
            for row, reply_class in zip(logits, reply_classes, strict=True):
                if isinstance(reply_class, int):
                    row[:], row[reply_class] = -np.inf, 0
            return cls(plan, logits)
        score_by_class: dict[ReplyClass, float] = {"positive": 1.0, "negative": -1.0}
        if prompt.answers.ordinal:
            values = prompt.answers.level_values
            midpoint = (values[0] + values[-1]) / 2
            score_by_class = {
                index: 1.0 if value > midpoint else -1.0 for index, value in enumerate(values)
            }
        return cls(
            plan,
            np.array([score_by_class.get(reply_class, np.nan) for reply_class in reply_classes]),
        )

    @classmethod
    def from_tuned_threshold(cls, plan: EvaluationPlan, scores: Floats) -> OutOfFoldPredictions:
        """Pair `scores` with thresholds that are tuned on the other folds."""
        thresholds = fit_fold_thresholds(scores, plan.labels, plan.folds)
        return cls(
            plan,
            scores,
            thresholds[plan.folds.outer],
            fitted=True,
            uses_tuned_threshold=True,
            final_verdicts=scores > fit_threshold(scores, plan.labels),
        )

    @classmethod
    def from_class_offsets(
        cls, plan: EvaluationPlan, log_probabilities: Floats
    ) -> OutOfFoldPredictions:
        """Correct `log_probabilities` with offsets that are fitted on the other folds."""
        scores = np.empty(log_probabilities.shape)
        for mask in plan.folds.train_mask.T:
            offsets = fit_class_offsets(log_probabilities[mask], plan.classes[mask])
            scores[~mask] = offsets.compute_log_probabilities(log_probabilities[~mask])
        return cls(plan, scores, fitted=True)

    @classmethod
    def from_level_cuts(cls, plan: EvaluationPlan, expected_levels: Floats) -> OutOfFoldPredictions:
        """Map `expected_levels` to levels with cuts that are fitted on the other folds."""
        scores = np.empty((len(expected_levels), plan.class_count))
        for mask in plan.folds.train_mask.T:
            cuts = fit_level_cuts(expected_levels[mask], plan.classes[mask], plan.class_count)
            scores[~mask] = cuts.compute_log_probabilities(expected_levels[~mask])
        return cls(plan, scores, fitted=True, expected_levels=expected_levels)

    @classmethod
    def from_probe(cls, plan: EvaluationPlan, probe: NestedProbe) -> OutOfFoldPredictions:
        if plan.class_count > 2:
            return cls(plan, probe.scores, fitted=True)
        thresholds = probe.thresholds[plan.folds.outer]
        final_verdicts = probe.scores > probe.final.threshold
        return cls(plan, probe.scores, thresholds, fitted=True, final_verdicts=final_verdicts)

    @property
    def verdicts(self) -> Labels:
        """The verdicts in the form of the labels. They are arbitrary outside `answered_mask`."""
        if self.scores.ndim == 2:
            return np.asarray(self.scores.argmax(axis=1))
        return self.scores > self.thresholds

    @property
    def verdict_classes(self) -> Ints:
        """The class index of each verdict, or the class count for a trial with no answer."""
        return np.where(self.answered_mask, to_class_indices(self.verdicts), self.plan.class_count)

    @property
    def answered_mask(self) -> Bools:
        return np.asarray(~np.isnan(self.scores).reshape(len(self.scores), -1).any(axis=1))

    @property
    def log_probabilities(self) -> Floats:
        """The normalized (trials, classes) `scores` of more than two classes."""
        return compute_log_probabilities(self.scores)

    def compute_expected_levels(self) -> Floats:
        """Return the score that ranks each trial on the ordinal scale of the plan."""
        assert self.plan.level_values is not None
        if self.expected_levels is not None:
            return self.expected_levels
        return compute_expected_levels(self.scores, self.plan.level_values)

    @property
    def correct(self) -> Bools:
        return np.asarray(self.answered_mask & (self.verdicts == self.plan.labels))

    @cached_property
    def balanced_accuracy(self) -> BootstrapStatistic:
        accuracy = self._with_fit_correction(
            self.plan.bootstrap.resample_balanced_accuracy(self.correct)
        )
        return replace(accuracy, min_variance=self._compute_min_standard_error(accuracy) ** 2)

    @cached_property
    def auc(self) -> BootstrapStatistic:
        return self.compute_auc(None)

    @cached_property
    def weighted_kappa(self) -> BootstrapStatistic:
        """(1 + quadratic weighted kappa) / 2, for paired differences."""
        bootstrap, mask = self.plan.bootstrap, self.answered_mask
        rescaled = (
            1 + resample_weighted_kappa(bootstrap, self.plan.classes, self.verdicts, mask)
        ) / 2
        return bootstrap.build_statistic(
            float(rescaled[0]), rescaled[1:], [np.ones_like(mask)], self.fitted
        )

    def compute_auc(self, row_mask: Bools | None) -> BootstrapStatistic:
        """Compute the AUC on the trials in `row_mask`, or on all trials if it is None.

        Ordinal labels are ranked by the expected level, and other classes by their probabilities.
        """
        if self.plan.level_values is not None:
            return self.plan.bootstrap.resample_ordinal_auc(
                self.compute_expected_levels(), fitted=self.fitted, rows=row_mask
            )
        return self._with_fit_correction(
            self.plan.bootstrap.resample_auc(self.scores, rows=row_mask)
        )

    @property
    def within_group_auc(self) -> BootstrapStatistic:
        return self._with_fit_correction(self.plan.bootstrap.resample_within_group_auc(self.scores))

    def _compute_min_standard_error(self, accuracy: BootstrapStatistic) -> float:
        """Return a lower bound on the standard error, for variance that the bootstrap misses."""
        if self.uses_tuned_threshold:
            # Among nearly tied thresholds, holding a group out biases the choice against it.
            return (compute_in_sample_accuracy(self.scores, self.plan.labels) - accuracy.value) / 2
        # Unanswered trials cluster in a few groups, so most samples underrepresent them.
        unanswered_rate = min(_UNSEEN_UNANSWERED_FACTOR * float(np.mean(~self.answered_mask)), 0.5)
        return accuracy.value * unanswered_rate / self.plan.group_count

    def _with_fit_correction(self, statistic: BootstrapStatistic) -> BootstrapStatistic:
        """Return `statistic` with its interval corrected for fitting."""
        return replace(statistic, fitted=self.fitted)


def classify_replies(
    texts: Sequence[str], prompt: Prompt, cut_mask: Sequence[bool] | None
) -> list[ReplyClass]:
    """Classify each reply. `cut_mask` marks those that reached the token limit."""
    replies = list(zip(texts, cut_mask or [False] * len(texts), strict=True))
    class_by_reply = {
        reply: prompt.classify_reply(reply[0], is_cut=reply[1]) for reply in set(replies)
    }
    return [class_by_reply[reply] for reply in replies]


def build_state_loaders(
    states: Mapping[str, HiddenStates],
) -> dict[ProbeLocation, Callable[[], Floats]]:
    """Return a lazy loader of the hidden states at each (position, layer)."""
    return {
        ProbeLocation(position=position, layer=layer): partial(hidden_states.get_layer, layer)
        for position, hidden_states in states.items()
        for layer in get_layer_indices(hidden_states)
    }
