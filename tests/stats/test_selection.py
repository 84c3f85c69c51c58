import numpy as np
import pytest

from yeasayer.stats.selection import estimate_effective_candidate_count

LABELS = np.arange(400) % 4 == 0
NOISE = np.random.default_rng(0).normal(size=(10, 400))


def test_effective_count_includes_each_independent_candidate():
    assert estimate_effective_candidate_count(NOISE, LABELS) == pytest.approx(10, rel=0.15)


def test_effective_count_excludes_duplicates_and_constants():
    scores = np.stack([NOISE[0], 2 * NOISE[0], np.exp(NOISE[0]), np.zeros(400)])
    assert estimate_effective_candidate_count(scores, LABELS) == pytest.approx(1, abs=0.15)


def test_effective_count_excludes_dominated_candidates():
    assert (
        estimate_effective_candidate_count(np.vstack([NOISE, NOISE[0] + 3 * LABELS]), LABELS) == 1
    )
