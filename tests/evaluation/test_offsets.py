import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support.synthetic import make_balanced_labels, make_synthetic_task

from yeasayer.evaluation.offsets import Offset
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.stats.moments import compute_margin_offset


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 1000), st.floats(-1e4, 1e4))
def test_jackknife_values_equal_offsets_without_each_group(seed, shift):
    rng = np.random.default_rng(seed)
    labels, groups = rng.random(80) < 0.3, rng.integers(9, size=80)
    plan = EvaluationPlan.from_task(make_synthetic_task(labels, groups))
    margins = shift + labels + rng.normal(size=80)
    keep_masks = (plan.groups != group for group in range(plan.group_count))
    expected = [compute_margin_offset(margins[mask], labels[mask]) for mask in keep_masks]
    assert Offset.from_predictions(
        OutOfFoldPredictions(plan, margins)
    ).jackknife_values == pytest.approx(expected)


def test_interval_covers_true_offset_when_groups_are_correlated():
    labels, signs, groups = make_balanced_labels(30, 8)
    plan, rng = (
        EvaluationPlan.from_task(make_synthetic_task(labels, groups)),
        np.random.default_rng(0),
    )
    sample_size, covered_count = OutOfFoldPredictions(plan, signs).auc.sample_size, 0
    for _ in range(200):
        margins = 6 + signs + rng.normal(size=30)[groups] + rng.normal(size=len(signs))
        actual = Offset.from_predictions(OutOfFoldPredictions(plan, margins))
        assert actual.sample_size == sample_size
        covered_count += actual.to_estimate().low < 6 / 3**0.5 < actual.to_estimate().high
    assert 180 <= covered_count <= 198


def test_offset_is_undefined_when_margins_are_equal():
    labels, _, groups = make_balanced_labels(10, 4)
    constant_offset = Offset.from_predictions(
        OutOfFoldPredictions(
            EvaluationPlan.from_task(make_synthetic_task(labels, groups)), np.ones(40)
        )
    )
    assert constant_offset.to_estimate().value is None


def test_interval_matches_reference_bootstrap_when_intervals_is_percentile():
    labels, signs, groups = make_balanced_labels(8, 6)
    plan = EvaluationPlan.from_task(make_synthetic_task(labels, groups), intervals="percentile")
    noise = np.random.default_rng(0).normal(size=(2, len(labels)))
    margin_sets = [6 + signs + noise[0], 2 * signs + noise[0] + noise[1]]
    resamples = [
        np.repeat(np.arange(len(labels)), counts[plan.groups])
        for counts in plan.bootstrap.weights.T.astype(int)
    ]
    first_replicates, second_replicates = np.array(
        [
            [compute_margin_offset(margins[rows], labels[rows]) for rows in resamples]
            for margins in margin_sets
        ]
    )
    first, second = (
        Offset.from_predictions(OutOfFoldPredictions(plan, margins)) for margins in margin_sets
    )
    for actual, replicates in (
        (first.to_estimate(), first_replicates),
        ((first - second).to_estimate(), first_replicates - second_replicates),
    ):
        assert [actual.low, actual.high] == pytest.approx(np.quantile(replicates, [0.025, 0.975]))


def test_interval_matches_reference_jackknife_when_intervals_is_default():
    labels, signs, groups = make_balanced_labels(8, 6)
    margins = 6 + signs + np.random.default_rng(0).normal(size=len(labels))
    values = [
        compute_margin_offset(margins[groups != group], labels[groups != group])
        for group in range(8)
    ]
    expected = stats.t.interval(
        0.95, 7, compute_margin_offset(margins, labels), np.sqrt(7 * np.var(values))
    )
    actual = Offset.from_predictions(
        OutOfFoldPredictions(EvaluationPlan.from_task(make_synthetic_task(labels, groups)), margins)
    ).to_estimate()
    assert (actual.low, actual.high) == pytest.approx(expected)


def test_percentile_interval_is_close_to_jackknife_when_groups_are_pooled():
    labels, signs, groups = make_balanced_labels(12_000, 2)
    task = make_synthetic_task(labels, groups)
    margins = 6 + signs + np.random.default_rng(0).normal(size=len(labels))
    jackknife, percentile = (
        Offset.from_predictions(
            OutOfFoldPredictions(EvaluationPlan.from_task(task, intervals=intervals), margins)
        ).to_estimate()
        for intervals in ("default", "percentile")
    )
    assert percentile.low != jackknife.low
    expected_width = jackknife.high - jackknife.low
    assert percentile.high - percentile.low == pytest.approx(expected_width, rel=0.1)
