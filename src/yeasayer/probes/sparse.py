"""Logistic regression on sparse features in dual form: weights are combinations of the rows."""

import numpy as np
from scipy.sparse import csr_array

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.solver import LogisticLoss, SolverStep, minimize_losses

_MAX_KERNEL_ROWS = 3000
# A larger kernel costs more to build and to multiply by than the sparse features do.
_MAX_KERNEL_ENTRIES_PER_NONZERO = 20
# For rows of about unit norm, this is also the error of the scores.
_GRADIENT_TOLERANCE = 1e-4


def fit_sparse(
    features: csr_array, labels: Bools, train_masks: Bools, c: float
) -> tuple[Floats, Floats, Floats]:
    """Return weights, intercepts and scores for each row of (fits, trials) `train_masks`."""
    features = features.astype(np.float64)
    loss = LogisticLoss.from_labels(labels, train_masks, features.dtype, c)
    max_kernel_entries = min(_MAX_KERNEL_ROWS**2, _MAX_KERNEL_ENTRIES_PER_NONZERO * features.nnz)
    uses_kernel = len(labels) ** 2 <= max_kernel_entries
    parameterization = DualParameterization(features, train_masks, uses_kernel=uses_kernel)
    solution = minimize_losses(parameterization, loss, len(labels) + 1)
    weights, intercepts = solution[:, :-1] @ features, solution[:, -1]
    return weights, intercepts, weights @ features.T + intercepts[:, None]


class DualParameterization:
    """The coefficients are one dual coefficient for each trial, followed by the intercept."""

    def __init__(self, features: csr_array, train_masks: Bools, *, uses_kernel: bool) -> None:
        self.features, self.transposed_features = features, features.T.tocsr()
        self.kernel = (features @ self.transposed_features).toarray() if uses_kernel else None
        self.centroids = train_masks / np.count_nonzero(train_masks, axis=1)[:, None]
        self.centroid_scores = self._compute_scores(self.centroids)

    def compute_search_direction(
        self, iterate: SolverStep, score_gradients: Floats, curvature: Floats, fit_indices: Ints
    ) -> tuple[Floats, SolverStep, Bools]:
        # Centering the rows on each fit's centroid decouples the weights from the intercept.
        centroids = self.centroids[fit_indices]
        intercept_gradients = score_gradients.sum(axis=1, keepdims=True)
        duals = iterate.coefficients[:, :-1] + score_gradients - intercept_gradients * centroids
        scores = self._compute_scores(duals)
        intercepts = intercept_gradients / curvature.sum(axis=1, keepdims=True)
        intercepts -= np.vecdot(scores, centroids)[:, None]
        direction = SolverStep(
            coefficients=np.hstack([duals, intercepts]),
            scores=scores + intercepts,
            penalty_gradient=np.hstack([scores, np.zeros_like(intercepts)]),
        )
        dual_gradients = scores + intercept_gradients * self.centroid_scores[fit_indices]
        gradient = np.hstack([dual_gradients, intercept_gradients])
        is_converged = np.vecdot(gradient, direction.coefficients) < _GRADIENT_TOLERANCE**2
        return gradient, direction, is_converged

    def _compute_scores(self, duals: Floats) -> Floats:
        if self.kernel is None:
            return np.ascontiguousarray((self.features @ (self.transposed_features @ duals.T)).T)
        return np.asarray(duals @ self.kernel)
