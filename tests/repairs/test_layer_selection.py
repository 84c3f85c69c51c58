"""The saved probe is the cheapest that is about as good as the best, selected inside the folds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic import make_synthetic_outputs, make_synthetic_task

from yeasayer.core.classifiers import CLASSIFIER_LABELS
from yeasayer.core.collection import Collection, InferenceSettings
from yeasayer.core.layers import EARLY_EXIT
from yeasayer.core.outputs import ANSWER, LAST_INPUT, MEAN
from yeasayer.core.records import ProbeLocation
from yeasayer.probes.nested import InnerValidation, fit_nested_probe, select_best
from yeasayer.repairs.certified_rule import fit_split_probe
from yeasayer.repairs.layer_selection import LOSS_TOLERANCE_RANGE, LayerSelector, build_sites
from yeasayer.repairs.results import ProbeSite
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.folds import Folds
from yeasayer.stats.thresholds import compute_balanced_accuracy


def make_sites(*costs, positions=None):
    return [
        ProbeSite(position=position, layer=layer, cost=cost)
        for layer, (cost, position) in enumerate(
            zip(costs, positions or [LAST_INPUT] * len(costs), strict=True)
        )
    ]


def select_location(scores, labels, sites, groups=None):
    """Return the selection of one training set with (locations, trials) inner `scores`."""
    aucs, indices = np.array([[compute_auc(row, labels)] for row in scores]), np.arange(len(labels))
    validation = InnerValidation(
        indices,
        labels,
        np.ones((1, len(labels)), dtype=bool),
        aucs,
        select_best(aucs),
        lambda location: scores[location][None],
    )
    return LayerSelector(sites, indices if groups is None else groups)(validation)[0]


def make_scores(*error_counts, trial_count=1000):
    """Return labels, and for each count scores of ±1 with that many errors, on nested trials."""
    labels = np.arange(trial_count) % 2 == 0
    is_wrong = np.arange(trial_count) < np.array(error_counts)[:, None]
    return np.where(labels != is_wrong, 1.0, -1.0), labels


@pytest.mark.parametrize(("error_count", "expected"), [(104, 0), (110, 1)])
def test_selector_accepts_only_the_minimum_tolerance_when_the_loss_is_significant(
    error_count, expected
):
    scores, labels = make_scores(error_count, 100)
    assert select_location(scores, labels, make_sites(0.5, 1)) == expected


@pytest.mark.parametrize(
    ("error_count", "group_size", "expected"), [(114, 1, 1), (114, 30, 0), (126, 30, 1)]
)
def test_selector_uses_a_clustered_standard_error_up_to_the_cap(error_count, group_size, expected):
    scores, labels = make_scores(error_count, 100)
    # Each location is also wrong on 30 trials of its own, which may be one group.
    scores[0, 300:330] *= -1
    scores[1, 330:360] *= -1
    groups = np.arange(1000) // group_size
    assert select_location(scores, labels, make_sites(0.5, 1), groups) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, 0), (5, 1)])
def test_selector_rejects_a_similar_auc_when_accuracy_is_lower(offset, expected):
    scores, labels = make_scores(102, 100)
    scores[0] += offset
    assert select_location(scores, labels, make_sites(0.5, 1)) == expected


@pytest.mark.parametrize(
    ("error_counts", "expected"),
    [
        ((102, 102, 102, 100), 0),
        ((200, 102, 102, 100), 2),
        ((200, 102, 200, 100), 1),
        ((200, 200, 200, 100), 3),
    ],
)
def test_selector_prefers_depth_then_the_last_input_token(error_counts, expected):
    sites = make_sites(0.25, 0.5, 0.5, 1, positions=[MEAN, MEAN, LAST_INPUT, ANSWER])
    assert select_location(*make_scores(*error_counts), sites) == expected


def test_selector_keeps_the_best_when_every_layer_must_run():
    sites = make_sites(1, 1, positions=[LAST_INPUT, ANSWER])
    assert select_location(*make_scores(102, 100), sites) == 1


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(20, 200), st.floats(0, 0.5))
def test_selector_never_costs_more_or_loses_more_than_the_cap(seed, trial_count, noise):
    rng, labels = np.random.default_rng(seed), np.arange(trial_count) % 3 == 0
    scores = labels - 0.5 + rng.normal(size=trial_count) + noise * rng.normal(size=(5, trial_count))
    selected = select_location(scores, labels, make_sites(0.2, 0.4, 0.6, 0.8, 1))
    aucs = np.array([compute_auc(row, labels) for row in scores])
    accuracies = [compute_balanced_accuracy((row > 0) == labels, labels) for row in scores]
    assert selected <= (best := select_best(aucs))
    for values in (aucs, accuracies):
        assert values[best] - values[selected] <= LOSS_TOLERANCE_RANGE[1] + 1e-12


def make_problem(class_count):
    """Return loaders whose first has no signal, and whose others have nearly the same."""
    rng = np.random.default_rng(1)
    classes = np.arange(150) % class_count
    features = 2 * np.eye(4)[classes] + rng.normal(size=(150, 4))
    layers = [rng.normal(size=(150, 4))]
    layers += [features + scale * rng.normal(size=(150, 4)) for scale in (0.2, 0.15, 0.1, 0.1)]
    labels = classes == 0 if class_count == 2 else classes
    return [layer.copy for layer in layers], labels, np.arange(150)


@pytest.mark.parametrize("class_count", [2, 3])
def test_alternative_is_nested_and_leaves_the_best_probe_unchanged(class_count):
    loaders, labels, groups = make_problem(class_count)
    folds = Folds.from_groups(groups, 0)
    options = {"select_alternative": LayerSelector(make_sites(0, 0.25, 0.5, 0.75, 1), groups)}
    plain, fit = (fit_nested_probe(loaders, labels, folds, **extra) for extra in ({}, options))
    np.testing.assert_array_equal(fit.scores, plain.scores)
    np.testing.assert_array_equal(fit.final.weights, plain.final.weights)

    saved = fit.alternative
    assert saved.selected_locations.min() > 0
    assert saved.selected_locations.mean() < fit.selected_locations.mean()
    for location in np.unique(saved.selected_locations):
        mask = saved.selected_locations[folds.outer] == location
        expected = fit_nested_probe([loaders[location]], labels, folds).scores
        np.testing.assert_allclose(saved.scores[mask], expected[mask], atol=0.05)

    mask = folds.outer == np.argmax(saved.selected_locations != fit.selected_locations)
    edited_labels = np.where(mask, np.roll(labels, 1), labels)
    edited = fit_nested_probe(loaders, edited_labels, folds, **options).alternative
    np.testing.assert_allclose(edited.scores[mask], saved.scores[mask], atol=0.05)


def test_split_probe_selects_a_cheaper_location_with_sites():
    loaders, labels, groups = make_problem(2)
    best, cheapest = (
        fit_split_probe(loaders, labels, groups, 0, sites=sites).location_index
        for sites in (None, make_sites(0, 0.25, 0.5, 0.75, 1))
    )
    assert 0 < cheapest < best


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ({}, [0.25, 1, 0.5, 1]),
        ({"reasoning_tokens": 8}, [1] * 4),
        ({"source": {EARLY_EXIT: False}}, [1] * 4),
        ({"source": {CLASSIFIER_LABELS: []}}, [1] * 4),
    ],
)
def test_build_sites_costs_a_whole_pass_when_no_layer_can_be_skipped(setup, expected):
    task = make_synthetic_task([True, False], [0, 1])
    settings = InferenceSettings(**{"source": {}} | setup)
    collection = Collection(task, make_synthetic_outputs(np.zeros(2)), settings)
    locations = [
        ProbeLocation(position=position, layer=layer)
        for position, layer in ((LAST_INPUT, 2), (LAST_INPUT, 8), (MEAN, 4), (ANSWER, 1))
    ]
    assert [site.cost for site in build_sites(locations, collection)] == expected
