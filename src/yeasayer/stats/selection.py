"""How many candidates compete in the selection of the one with the highest AUC."""

import numpy as np
from scipy.special import ndtr

from yeasayer.core.arrays import Bools, Floats, Labels
from yeasayer.stats.auc import split_one_vs_rest
from yeasayer.stats.moments import compute_ranks

# A candidate that is more standard errors than this below the best could not have been selected.
_MAX_STANDARD_ERRORS = 4
_SIMULATION_COUNT = 4000


def estimate_effective_candidate_count(scores: Floats, labels: Labels) -> float:
    """Estimate the effective number of independent candidates in (candidates, trials) `scores`.

    Only those that could have been selected count, and highly correlated ones count as one.
    """
    if len(scores) == 1:
        return 1.0
    aucs, influences = map(
        np.array, zip(*(compute_auc_influences(row, labels) for row in scores), strict=True)
    )
    standard_errors, best_index = np.linalg.norm(influences, axis=1), aucs.argmax()
    difference_errors = np.linalg.norm(influences - influences[best_index], axis=1)
    is_selectable = aucs[best_index] - aucs <= _MAX_STANDARD_ERRORS * difference_errors
    candidates = np.flatnonzero(is_selectable & (standard_errors > 1e-12))
    if len(candidates) < 2:
        return 1.0
    unit_vectors = influences[candidates] / standard_errors[candidates, None]
    eigenvalues, eigenvectors = np.linalg.eigh(unit_vectors @ unit_vectors.T)
    noise = np.random.default_rng(0).normal(size=(len(candidates), _SIMULATION_COUNT))
    maxima = np.abs(eigenvectors * np.sqrt(eigenvalues.clip(0)) @ noise).max(axis=0)
    return float(np.clip(0.025 / ndtr(-np.quantile(maxima, 0.95)), 1, len(candidates)))


def compute_auc_influences(scores: Floats, labels: Labels) -> tuple[float, Floats]:
    """Return the AUC and each trial's contribution to its error, averaged over the classes."""
    aucs, influences = zip(
        *(_compute_binary_influences(*pair) for pair in split_one_vs_rest(scores, labels)),
        strict=True,
    )
    return float(np.mean(aucs)), np.mean(influences, axis=0)


def _compute_binary_influences(scores: Floats, labels: Bools) -> tuple[float, Floats]:
    """Return the AUC, and each trial's contribution to its sampling error (DeLong's placements)."""
    pooled_ranks, influences = compute_ranks(scores), np.empty(len(scores))
    for mask, sign in ((~labels, -1), (labels, 1)):
        placements = (pooled_ranks[mask] - compute_ranks(scores[mask])) / np.count_nonzero(~mask)
        influences[mask] = sign * (placements - placements.mean()) / len(placements)
    return float(placements.mean()), influences
