import numpy as np
import pytest
from scipy import sparse
from support.reference_probe import compute_reference_scores
from support.synthetic_states import make_correlated_states
from threadpoolctl import threadpool_limits

from yeasayer.probes import dense, kernel_newton, kernel_solver
from yeasayer.probes.logistic import fit_logistic


def make_problem(trial_count, dimension_count, separation, positive_rate=0.5):
    groups = np.arange(trial_count) % 30
    labels = np.random.default_rng(0).random(trial_count) < positive_rate
    features = make_correlated_states(labels, groups, dimension_count, separation)
    # The fits' scales differ, because some features are much larger in some groups.
    features[groups % 4 == 0, 1:20] *= 3
    return features, labels, groups[:, None] % 4 != np.arange(5)


def compute_max_score_error(features, labels, train_masks):
    scores = fit_logistic(features, labels, train_masks).scores
    with threadpool_limits(1):
        expected = [
            compute_reference_scores(features.astype(np.float64), labels, train_mask)
            for train_mask in train_masks.T
        ]
    return np.abs(scores.T - expected).max()


@pytest.mark.usefixtures("matmul_backend")
@pytest.mark.parametrize("shape", [(240, 200), (200, 1100)])
@pytest.mark.parametrize(("separation", "positive_rate"), [(0, 0.5), (3, 0.1), (8, 0.5)])
def test_kernel_solver_converges_without_fallback(shape, separation, positive_rate, monkeypatch):
    monkeypatch.delattr(dense, "_solve_primal")
    assert compute_max_score_error(*make_problem(*shape, separation, positive_rate)) < 1e-2


@pytest.mark.parametrize("positive_count", [1, 3])
def test_intercept_converges_when_positives_are_rare(positive_count):
    labels = np.arange(110) < positive_count
    for seed in range(5):
        features = make_correlated_states(labels, np.arange(110) % 4, 400, 3, seed)
        assert compute_max_score_error(features, labels, np.ones((110, 1), dtype=bool)) < 8e-3


def test_primal_solver_is_used_when_kernel_solver_stalls(monkeypatch):
    features, labels, train_masks = make_problem(200, 300, 3)
    # A wrong kernel has a different optimum, which the error bound must reject.
    monkeypatch.setattr(kernel_solver, "compute_gram", lambda matrix: matrix @ matrix.T / 3)
    assert compute_max_score_error(features, labels, train_masks) < 1e-2
    assert compute_max_score_error(features, labels, train_masks[:, :1]) < 1e-2


def test_kernel_solver_converges_when_corrections_reverse_direction(monkeypatch):
    monkeypatch.delattr(dense, "_solve_primal")
    compute_couplings = kernel_newton._compute_couplings

    def compute_reversing_couplings(response, *arguments):
        identity = sparse.eye_array(len(response), dtype=response.dtype)
        return compute_couplings(response, *arguments) - 100 * identity

    monkeypatch.setattr(kernel_newton, "_compute_couplings", compute_reversing_couplings)
    assert compute_max_score_error(*make_problem(200, 1100, 3)) < 1e-2


def test_weight_is_zero_in_fit_where_feature_is_constant():
    features, labels, train_masks = make_problem(200, 300, 3)
    features[train_masks[:, 0], 30] = 1
    weights = fit_logistic(features, labels, train_masks).weights
    assert (weights[30] != 0).tolist() == [False, True, True, True, True]
