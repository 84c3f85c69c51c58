"""Lower bounds on interval widths. `python -m validation` measures their effect on coverage."""

import numpy as np
from support.synthetic import make_balanced_labels, make_synthetic_task

from yeasayer.commands.audit.analysis.ladder import LadderPredictions
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.stats.thresholds import compute_in_sample_accuracy

LABELS, SIGNS, GROUPS = make_balanced_labels(30, 24)
PLAN = EvaluationPlan.from_task(make_synthetic_task(LABELS, GROUPS))


def test_repaired_interval_reaches_in_sample_accuracy_when_margins_are_noise():
    below_chance_count = 0
    for margins in np.random.default_rng(0).normal(size=(40, len(LABELS))):
        repaired = OutOfFoldPredictions.from_tuned_threshold(PLAN, margins)
        uncorrected = OutOfFoldPredictions(PLAN, margins, repaired.thresholds, fitted=True)
        assert (
            repaired.balanced_accuracy.to_estimate().high
            >= compute_in_sample_accuracy(margins, LABELS) - 0.002
        )
        below_chance_count += uncorrected.balanced_accuracy.to_estimate().is_below(0.5)
    assert below_chance_count


def test_probe_interval_reaches_chance_when_probe_is_anticorrelated():
    noise = np.random.default_rng(0).normal(size=(2, len(LABELS)))
    probe = OutOfFoldPredictions(PLAN, noise[0] - 0.2 * SIGNS, fitted=True)
    rungs = LadderPredictions(None, OutOfFoldPredictions(PLAN, noise[1]), None, probe)
    assert probe.auc.to_estimate().is_below(0.5)
    assert rungs.to_ladder().probe.auc.high >= 0.5
    assert rungs.probe_gain.to_estimate().high >= 0.5 - rungs.forced.auc.to_estimate().low


def test_accuracy_interval_is_wider_for_unanswered_than_for_incorrect_replies():
    error_mask = np.arange(len(LABELS)) % 24 < 2
    unanswered, incorrect = (
        OutOfFoldPredictions(
            PLAN, np.where(error_mask, error_scores, SIGNS)
        ).balanced_accuracy.to_estimate()
        for error_scores in (np.nan, -SIGNS)
    )
    assert unanswered.value == incorrect.value
    assert unanswered.high > incorrect.high + 0.01
