import subprocess
import sys
import threading

import numpy as np
import pytest
from scipy import sparse
from support.reference_probe import compute_reference_scores, select_reference_location
from support.synthetic_states import make_correlated_states

from yeasayer.probes import logistic
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.folds import Folds


def make_dataset(kind, trial_count=160):
    rng = np.random.default_rng(1)
    group_count = 45 if kind == "many groups" else 8
    groups = rng.permutation(np.arange(trial_count) % group_count)
    labels = rng.random(trial_count) < (0.15 if kind == "unbalanced" else 0.5)
    if kind == "single-class groups":
        labels = groups % 2 == 0
    return labels, groups, Folds.from_groups(groups, seed=0)


def make_similar_layers(labels, groups, dimension_count):
    base = make_correlated_states(labels, groups, dimension_count, 2)
    noise = np.random.default_rng(2).standard_normal((3, *base.shape), dtype=np.float32)
    return list(base + 0.03 * noise)


def fit_probe(layers, labels, folds, **options):
    return fit_nested_probe(
        [lambda layer=layer: layer for layer in layers], labels, folds, **options
    )


DATASET_KINDS = ["balanced", "unbalanced", "single-class groups", "many groups"]


@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_nested_probe_matches_reference_loop(kind):
    labels, groups, folds = make_dataset(kind)
    layers = [layer.astype(np.float64) for layer in make_similar_layers(labels, groups, 12)]
    result = fit_probe(layers, labels, folds)
    for fold, train_mask in enumerate(folds.train_mask.T):
        location, threshold, inner_scores = select_reference_location(
            layers, labels, folds, train_mask
        )
        outer_scores = compute_reference_scores(layers[location], labels, train_mask, ~train_mask)
        assert result.selected_locations[fold] == location
        assert result.thresholds[fold] == pytest.approx(threshold, abs=1e-2)
        np.testing.assert_allclose(result.scores[~train_mask], outer_scores, atol=1e-2)
        np.testing.assert_allclose(result.fold_scores[~train_mask, fold], outer_scores, atol=1e-2)
        np.testing.assert_allclose(result.fold_scores[train_mask, fold], inner_scores, atol=1e-2)
    full_mask, final = np.ones(len(labels), dtype=bool), result.final
    location, threshold, inner_scores = select_reference_location(layers, labels, folds, full_mask)
    assert (final.location_index, final.threshold) == (location, pytest.approx(threshold, abs=1e-2))
    np.testing.assert_allclose(final.held_out_scores, inner_scores, atol=1e-2)
    np.testing.assert_allclose(
        layers[location] @ final.weights + final.intercept,
        compute_reference_scores(layers[location], labels, full_mask),
        atol=1e-2,
    )


@pytest.mark.parametrize("kind", DATASET_KINDS)
@pytest.mark.parametrize("layout", ["narrow", "wide", "sparse"])
def test_held_out_labels_do_not_affect_scores_location_or_threshold(kind, layout):
    labels, groups, folds = make_dataset(kind)
    layers = make_similar_layers(labels, groups, 20 if layout == "narrow" else 320)
    if layout == "sparse":
        layers = [sparse.csr_array(layer * (np.abs(layer) < 0.5)) for layer in layers]
    before = fit_probe(layers, labels, folds)
    for fold in (0, 5):
        test_mask = folds.outer == fold
        after = fit_probe(layers, labels ^ test_mask, folds)
        assert after.selected_locations[fold] == before.selected_locations[fold]
        assert after.thresholds[fold] == pytest.approx(before.thresholds[fold], abs=5e-3)
        np.testing.assert_allclose(
            after.fold_scores[:, fold], before.fold_scores[:, fold], atol=5e-3
        )
        # The other folds train on those labels, so their scores must change.
        assert np.abs(after.scores - before.scores)[~test_mask].max() > 0.1


def test_nested_probe_selects_informative_layer():
    labels, groups, folds = make_dataset("balanced", trial_count=400)
    layers = [
        make_correlated_states(labels, groups, 150, separation, seed)
        for seed, separation in enumerate([0, 6, 0])
    ]
    result = fit_probe(layers, labels, folds, profile=True)
    assert {*result.selected_locations, result.final.location_index} == {1}
    first_auc, signal_auc, last_auc = (
        compute_auc(scores, labels) for scores in result.location_scores
    )
    assert signal_auc > 0.95
    assert [first_auc, last_auc] == pytest.approx([0.5, 0.5], abs=0.1)


def test_profile_scores_each_location_without_changing_other_results():
    labels, groups, folds = make_dataset("balanced")
    # On noise, the folds select different locations.
    layers = [make_correlated_states(labels, groups, 12, 0, seed) for seed in range(6)]
    unprofiled, profiled = (
        fit_probe(layers, labels, folds),
        fit_probe(layers, labels, folds, profile=True),
    )
    assert unprofiled.location_scores is None
    assert len(set(unprofiled.selected_locations)) > 1
    np.testing.assert_allclose(profiled.fold_scores, unprofiled.fold_scores, atol=1e-3)
    np.testing.assert_allclose(profiled.final.weights, unprofiled.final.weights, atol=1e-3)
    for layer, scores in zip(layers, profiled.location_scores, strict=True):
        np.testing.assert_allclose(scores, fit_probe([layer], labels, folds).scores, atol=1e-3)


def test_nested_probe_is_independent_of_batch_size(monkeypatch):
    labels, groups, folds = make_dataset("many groups")
    layers = make_similar_layers(labels, groups, 12)
    unbatched = fit_probe(layers, labels, folds)
    monkeypatch.setattr(logistic, "MAX_BATCH_ELEMENTS", 1000)
    np.testing.assert_allclose(
        fit_probe(layers, labels, folds).fold_scores, unbatched.fold_scores, atol=1e-3
    )


def test_nested_probe_selects_first_tied_location_and_zeroes_constant_one():
    labels, groups, folds = make_dataset("balanced")
    layer = make_correlated_states(labels, groups, 12, 4)
    result = fit_probe([np.ones_like(layer), layer, 3 * layer], labels, folds, profile=True)
    assert set(result.selected_locations) == {1}
    assert not result.location_scores[0].any()


def test_nested_probe_handles_empty_inner_training_sets():
    groups, labels = np.repeat([0, 1], 10), np.arange(20) % 2 == 0
    layer = make_correlated_states(labels, groups, 12, 8)
    result = fit_probe([layer], labels, Folds.from_groups(groups, seed=0))
    assert result.thresholds.tolist() == [0, 0]
    expected = compute_reference_scores(layer.astype(np.float64), labels, groups == 1, groups == 0)
    np.testing.assert_allclose(result.scores[:10], expected, atol=1e-2)


def test_advance_is_called_once_per_location_on_calling_thread():
    labels, groups, folds = make_dataset("balanced")
    threads = []
    layers = make_similar_layers(labels, groups, 5)
    fit_probe(layers, labels, folds, advance=lambda: threads.append(threading.current_thread()))
    assert threads == [threading.current_thread()] * 3


def test_probes_import_neither_torch_nor_sklearn():
    code = "import sys, yeasayer.probes.nested; print({'torch', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
