import numpy as np
import pytest

from yeasayer.stats import permutations
from yeasayer.stats.moments import compute_ranks
from yeasayer.stats.permutations import compute_sum_p_values, generate_label_permutations

RNG = np.random.default_rng(0)
GROUPS = RNG.integers(20, size=600)
LABELS = RNG.random(600) < np.where(GROUPS < 10, 0.8, 0.2)
NOISE = RNG.normal(size=600)


def test_permutations_preserve_positive_count_of_each_group():
    for labels in generate_label_permutations(LABELS, GROUPS, 5, seed=0):
        assert (np.bincount(GROUPS, labels) == np.bincount(GROUPS, LABELS)).all()
        assert (labels != LABELS).any()


def test_p_value_is_one_when_scores_encode_only_group():
    values = np.stack(
        [compute_ranks(np.where(GROUPS < 10, 1.0, 0.0)), compute_ranks(NOISE + LABELS)]
    )
    assert compute_sum_p_values(values, LABELS, GROUPS, 0) == [1, pytest.approx(1 / 2001)]


def test_normal_approximation_matches_simulation(monkeypatch):
    values = np.stack([compute_ranks(NOISE + 0.15 * LABELS), compute_ranks(NOISE), np.ones(600)])
    simulated = compute_sum_p_values(values, LABELS, GROUPS, 0)
    monkeypatch.setattr(permutations, "_MAX_SIMULATED_TRIALS", 0)
    assert compute_sum_p_values(values, LABELS, GROUPS, 0) == pytest.approx(simulated, abs=0.03)
