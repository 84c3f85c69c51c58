from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.probe_problems import (
    PERTURBATIONS,
    add_outlier_trial,
    assert_matches_reference,
    make_problem,
)
from support.reference_probe import compute_reference_scores
from support.synthetic_states import make_correlated_states

from yeasayer.probes import primal, stacked
from yeasayer.probes.logistic import fit_logistic, fit_stack_in_batches, load_stack
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.stats.folds import Folds


def assert_stack_matches_reference(matrices, labels, train_masks):
    stack = load_stack([matrix.copy for matrix in matrices], labels, train_masks.shape[1])
    batches = [*fit_stack_in_batches(stack, labels, train_masks)]
    assert [index for index, _, _ in batches] == [*range(len(matrices))]
    for matrix, (_, _, fits) in zip(matrices, batches, strict=True):
        matrix = matrix.astype(np.float64)
        expected = np.column_stack(
            [compute_reference_scores(matrix, labels, mask) for mask in train_masks.T]
        )
        for actual in (fits.scores, matrix @ fits.weights + fits.intercepts):
            np.testing.assert_allclose(actual, expected, atol=1e-2, rtol=1e-4)


def fit_on_cpu():
    return patch.object(stacked, "get_cuda_device", lambda: None)


def make_layers(trial_count, dimension_count, separations=(0, 3, 12)):
    _, labels, train_masks = make_problem(trial_count, 1)
    groups = np.arange(trial_count) % 4
    layers = [
        make_correlated_states(labels, groups, dimension_count, separation, seed=separation)
        for separation in separations
    ]
    return layers, labels, train_masks


@pytest.mark.parametrize("shape", [(300, 110), (120, 300)])
def test_locations_are_solved_together_and_match_sklearn(shape, stack_sizes):
    layers, labels, train_masks = make_layers(*shape)
    assert_stack_matches_reference([np.ones_like(layers[0]), *layers], labels, train_masks)
    assert stack_sizes == [4]


def test_stack_matches_sklearn_when_shapes_and_scalings_differ(stack_sizes):
    layers, labels, train_masks = make_layers(130, 110)
    add_outlier_trial(layers[1], labels, np.random.default_rng(0))
    assert_stack_matches_reference([*layers, layers[0][:, :20]], labels, train_masks)
    assert sum(stack_sizes) == 5


def test_stack_restarts_in_float64_when_float32_does_not_converge(stack_sizes, monkeypatch):
    monkeypatch.setattr(primal, "_MAX_FLOAT32_STEPS", 2)
    assert_stack_matches_reference(*make_layers(120, 110, (0, 3)))
    assert stack_sizes == [2, 1, 1]


@pytest.fixture
def _enable_tf32():
    options = torch.backends.cuda.matmul
    original, options.fp32_precision = options.fp32_precision, "tf32"
    yield
    options.fp32_precision = original


@pytest.mark.usefixtures("_enable_tf32")
def test_stack_uses_float64_when_tf32_is_enabled(stack_sizes):
    assert_stack_matches_reference(*make_layers(120, 110, (0, 3)))
    assert stack_sizes == [1, 1]


def test_cpu_is_used_when_device_runs_out_of_memory(stack_sizes):
    with patch.object(stacked, "solve_primal", side_effect=torch.OutOfMemoryError):
        assert_stack_matches_reference(*make_layers(120, 110, (0, 3)))
    assert stack_sizes == [2]


def test_cpu_is_used_when_device_memory_is_low(stack_sizes, monkeypatch):
    monkeypatch.setattr(stacked, "get_free_bytes", lambda device: 10**6)
    assert_stack_matches_reference(*make_layers(120, 110, (3,)))
    assert stack_sizes == []


@pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::scipy.optimize")
@settings(
    derandomize=True,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    trial_count=st.sampled_from([5, 20, 130]),
    dimension_count=st.sampled_from([1, 30, 110, 300]),
    separation=st.sampled_from([0, 3, 30]),
    perturb=st.sampled_from(PERTURBATIONS),
    seed=st.integers(0, 1000),
)
def test_device_fits_match_sklearn_when_features_are_degenerate(
    trial_count, dimension_count, separation, perturb, seed, stack_sizes
):
    features, labels, train_masks = make_problem(
        trial_count, dimension_count, separation, seed=seed
    )
    features = perturb(features, labels, np.random.default_rng(seed)).astype(np.float32)
    assert_matches_reference(features, labels, train_masks)
    assert stack_sizes


def test_multinomial_fits_match_cpu_when_classes_are_absent(stack_sizes):
    labels = np.arange(120) % 4
    features = make_correlated_states(labels / 3, np.arange(120) % 5, 150, 6)
    train_masks = np.column_stack([np.arange(120) < 90, labels != 1, labels < 9, labels == 0])
    actual = fit_logistic(features, labels, train_masks, class_count=5)
    assert stack_sizes == [1, 1]
    with fit_on_cpu():
        expected = fit_logistic(features, labels, train_masks, class_count=5)
    assert stack_sizes == [1, 1]
    for scores in (actual.scores, np.tensordot(features, actual.weights, 1) + actual.intercepts):
        np.testing.assert_allclose(scores, expected.scores, atol=1e-2)


@pytest.mark.parametrize("class_count", [2, 3])
def test_nested_probe_matches_cpu_and_stacks_all_locations(class_count, stack_sizes):
    classes, groups = np.arange(120) % class_count, np.arange(120) // 40
    labels = classes == 0 if class_count == 2 else classes
    loaders = [
        make_correlated_states(classes, groups, 110, separation, seed=separation).copy
        for separation in (0, 8, 1)
    ]
    fit_probe = partial(
        fit_nested_probe, loaders, labels, Folds.from_groups(groups, seed=0), profile=True
    )
    with fit_on_cpu():
        expected = fit_probe(c_values=(0.01, 1))
    assert stack_sizes == []
    actual = fit_probe(c_values=(0.01, 1))
    assert max(stack_sizes) == 3
    assert actual.selected_locations.tolist() == expected.selected_locations.tolist() == [1] * 3
    np.testing.assert_allclose(actual.location_scores, expected.location_scores, atol=1e-2)
    np.testing.assert_allclose(actual.fold_scores, expected.fold_scores, atol=1e-2)
