"""Multinomial logistic regressions on the CPU, where each fit is solved in its own basis."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.dense import Solutions, compute_moments
from yeasayer.probes.softmax import SoftmaxLoss, minimize_softmax_losses
from yeasayer.probes.solver import SolverStep
from yeasayer.probes.sparse import DualParameterization

ABSENT_CLASS_SCORE = -30.0
"""The score of a class with no training trial. The other scores sum to zero, so it never wins."""
_SCORE_TOLERANCE = 1e-2
_MIN_RELATIVE_EIGENVALUE = 1e-12
_BLOCK_SIZE = 48
_REFRESH_STEPS = (6, 12, 20, 32, 52, 104, 208, 416, 832)


def fit_multinomial(
    features: Floats | sparse.csr_array, classes: Ints, train_masks: Bools, c: float
) -> Solutions:
    """Fit each row of (fits, trials) `train_masks`, over the classes in that training set."""
    if isinstance(features, np.ndarray):
        solutions = [*_solve_dense(features, classes, train_masks, c)]
    else:
        solutions = [*_solve_sparse(features, classes, train_masks, c)]
    weights = np.vstack([weights - weights.mean(axis=0) for weights, _ in solutions])
    intercepts = np.concatenate([intercepts - intercepts.mean() for _, intercepts in solutions])
    return weights, intercepts, (features @ weights.T + intercepts).T


def _solve_dense(
    features: Floats, classes: Ints, train_masks: Bools, c: float
) -> Iterator[tuple[Floats, Floats]]:
    """Solve on each fit's principal components, of which there are no more than trials."""
    for mask, mean, variance in zip(
        train_masks, *compute_moments(features, train_masks), strict=True
    ):
        inverse_std = np.where(variance > 0, variance, np.inf) ** -0.5
        matrix = features[mask] - mean
        matrix *= inverse_std
        is_wide = matrix.shape[0] < matrix.shape[1]
        eigenvalues, eigenvectors = np.linalg.eigh(
            matrix @ matrix.T if is_wide else matrix.T @ matrix
        )
        is_retained = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
        eigenvalues, eigenvectors = eigenvalues[is_retained], eigenvectors[:, is_retained]
        components = eigenvectors * eigenvalues**0.5 if is_wide else matrix @ eigenvectors
        loss = SoftmaxLoss.from_labels(classes[mask], mask[None, mask], components.dtype, c)
        parameterization = _ComponentParameterization(components, c)
        solution = minimize_softmax_losses(parameterization, loss, len(eigenvalues) + 1)
        weights = solution[:, :-1]
        if is_wide:
            weights = (weights * eigenvalues**-0.5) @ eigenvectors.T @ matrix
        else:
            weights = weights @ eigenvectors.T
        weights *= inverse_std
        yield weights, solution[:, -1] - weights @ mean


def _solve_sparse(
    features: sparse.csr_array, classes: Ints, train_masks: Bools, c: float
) -> Iterator[tuple[Floats, Floats]]:
    features = features.astype(np.float64)
    for mask in train_masks:
        loss = SoftmaxLoss.from_labels(classes, mask[None], features.dtype, c)
        class_masks = loss.weights.reshape(-1, len(classes)) > 0
        parameterization = DualParameterization(features, class_masks, uses_kernel=False)
        solution = minimize_softmax_losses(parameterization, loss, len(classes) + 1)
        yield solution[:, :-1] @ features, solution[:, -1]


class _ComponentParameterization:
    """The coefficients are weights on orthogonal (trials, components), then the intercept.

    The components are in ascending order of variance. The preconditioner has each class's exact
    Hessian for the last `_BLOCK_SIZE` coefficients, and a shared diagonal for the others.
    """

    def __init__(self, components: Floats, c: float) -> None:
        self.matrix = np.pad(components, ((0, 0), (0, 1)), constant_values=1)
        self.transposed_matrix = np.ascontiguousarray(self.matrix.T)
        self.penalties = np.r_[np.ones(components.shape[1]), 0]
        self.squared_matrix = np.square(self.matrix)
        # The penalty keeps the weights within about one gradient norm of the optimum.
        max_row_norm = self.squared_matrix.sum(axis=1).max() ** 0.5
        self.gradient_tolerance = _SCORE_TOLERANCE * min(c, 1) ** 0.5 / max_row_norm
        self.step_count = 0
        self.block_inverses: Floats | None = None

    def compute_search_direction(
        self, iterate: SolverStep, score_gradients: Floats, curvature: Floats, fit_indices: Ints
    ) -> tuple[Floats, SolverStep, Bools]:
        gradients = score_gradients @ self.matrix + iterate.penalty_gradient
        changes = gradients / (curvature.mean(axis=0) @ self.squared_matrix + self.penalties)
        self.step_count += 1
        if self.step_count in _REFRESH_STEPS:
            self.block_inverses = self._invert_blocks(curvature)
        if self.block_inverses is not None:
            changes[:, -_BLOCK_SIZE:] = np.matvec(self.block_inverses, gradients[:, -_BLOCK_SIZE:])
        direction = SolverStep(changes, changes @ self.transposed_matrix, changes * self.penalties)
        is_converged = np.vecdot(gradients, gradients) < self.gradient_tolerance**2
        # The intercept is unpenalized, so its error is estimated from the curvature of the loss.
        is_converged &= np.abs(changes[:, -1]) < _SCORE_TOLERANCE / 10
        return gradients, direction, is_converged

    def _invert_blocks(self, curvature: Floats) -> Floats:
        block = self.transposed_matrix[-_BLOCK_SIZE:]
        hessians = np.array([(block * class_curvature) @ block.T for class_curvature in curvature])
        return np.asarray(np.linalg.inv(hessians + np.diag(self.penalties[-_BLOCK_SIZE:])))
