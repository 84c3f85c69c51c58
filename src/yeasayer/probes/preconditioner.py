"""Approximate inverse Hessians for a batch of fits. They affect only the convergence rate."""

from collections.abc import Callable

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.design import DesignStack
from yeasayer.probes.matmul import build_matmul, compute_gram, invert_cholesky_factor
from yeasayer.probes.namespace import copy_to_device_of, get_namespace

# Maps gradients, and the curvature of their fits, to search directions.
InverseHessian = Callable[[Floats, Floats], Floats]

# The first steps only have to find which rows have curvature, so a sample of rows suffices.
_INITIAL_ROW_COUNT = 256
_INITIAL_CURVATURE = 0.0005
_REFRESH_STEPS = (6, 12, 26, 52, 104, 208, 416, 832)
_MIN_CURVATURE = 1e-10  # A row's correction divides by its curvature.
_EXPECTED_SAVING = 0.2  # The fraction of the remaining steps that a refresh is expected to save.
_MAX_RELATIVE_CURVATURE_CHANGE = 0.5
_MIN_RELATIVE_ROW_WEIGHT = 0.2  # A dual form omits rows below this fraction of the mean weight.
_MAX_DUAL_ROWS_PER_DIMENSION = 0.6
_MAX_CLUSTER_DISTANCE = 0.25  # The fraction of rows in which two training sets differ.
# Scales a low-rank downdate to slightly less than its exact size, so rounding cannot flip a sign.
DOWNDATE_FACTOR = 1 - 1e-4


class Preconditioner:
    """Tracks the curvature of the fits, and refreshes the inverse Hessians on a schedule.

    All fits use one inverse until it is cheaper to have one for each cluster of similar training
    sets. That is typical for nearly separable classes: few rows have curvature, so inverses are
    cheap.
    """

    def __init__(self, matrix: Floats, train_masks: Bools) -> None:
        self.matrix, self.train_masks = matrix, train_masks
        self.squared_norms = np.vecdot(matrix, matrix)
        self._refresh_inverses([get_initial_curvature(matrix)])
        self.cluster_ids = np.zeros(len(train_masks), dtype=np.int64)
        self.log_errors: list[float] = []

    def update(self, curvature: Floats, error_ratios: Floats, fit_indices: Ints) -> None:
        """Record one step, after which the error bounds are `error_ratios` times the tolerance."""
        self.log_errors.append(float(np.log1p(error_ratios).mean()))
        if len(self.log_errors) == _REFRESH_STEPS[0]:
            self._refresh_inverses([curvature.mean(axis=0)])
        elif len(self.log_errors) in _REFRESH_STEPS:
            cluster_ids = _cluster_training_sets(self.train_masks[fit_indices])
            cluster_means = [
                curvature[cluster_ids == cluster_id].mean(axis=0)
                for cluster_id in range(cluster_ids.max() + 1)
            ]
            mean, fit_count = curvature.mean(axis=0), len(fit_indices)
            current_mean = np.mean(self.curvatures, axis=0)
            if self._is_refresh_cheaper(cluster_means, fit_count):
                self.cluster_ids[fit_indices] = cluster_ids
                self._refresh_inverses(cluster_means)
            elif is_stale(current_mean, mean) and self._is_refresh_cheaper([mean], fit_count):
                self._refresh_inverses([mean])

    def apply(self, gradients: Floats, curvature: Floats, fit_indices: Ints) -> Floats:
        if len(self.inverses) == 1:
            return self.inverses[0](gradients, curvature)
        cluster_ids, directions = self.cluster_ids[fit_indices], np.empty_like(gradients)
        for cluster_id in np.unique(cluster_ids):
            mask = cluster_ids == cluster_id
            directions[mask] = self.inverses[cluster_id](gradients[mask], curvature[mask])
        return directions

    def _refresh_inverses(self, curvatures: list[Floats]) -> None:
        self.curvatures = curvatures
        self.inverses = [self._build_inverse(curvature) for curvature in curvatures]

    def _is_refresh_cheaper(self, curvatures: list[Floats], fit_count: int) -> bool:
        """Return True if new inverses cost less than the steps they save at the current rate."""
        trial_count, dimension_count = self.matrix.shape
        row_counts = [
            len(select_influential_rows(curvature, self.squared_norms)) for curvature in curvatures
        ]
        cost = sum(row_count * min(row_count, dimension_count) for row_count in row_counts)
        # A step also has a fixed cost, about that of ten fits.
        cost_in_steps = cost / (trial_count * (fit_count + 10))
        convergence_rate = (self.log_errors[-7] - self.log_errors[-1]) / 6
        return bool(cost_in_steps * convergence_rate < _EXPECTED_SAVING * self.log_errors[-1])

    def _build_inverse(self, curvature: Floats) -> InverseHessian:
        """Invert the Hessian that has this (trials,) `curvature` and a unit penalty."""
        rows = select_influential_rows(curvature, self.squared_norms)
        is_dual = len(rows) < _MAX_DUAL_ROWS_PER_DIMENSION * self.matrix.shape[1]
        if not is_dual:
            # In the primal form more rows cost little, and omitting them costs steps.
            rows = np.flatnonzero(curvature)
        return _invert_hessian(self.matrix, curvature, rows, is_dual)


class StackPreconditioner:
    """One inverse Hessian for each matrix of a stack, all of them refreshed on a fixed schedule.

    Selecting rows or clustering fits would give the matrices different shapes.
    """

    def __init__(self, stack: DesignStack) -> None:
        self.stack, self.step_count = stack, 0
        curvature = get_initial_curvature(stack.matrices[0])
        self._refresh_inverses(curvature, curvature > 0)

    def update(self, curvature: Floats, error_ratios: Floats, fit_indices: Ints) -> None:
        self.step_count += 1
        if self.step_count in _REFRESH_STEPS:
            means = self.stack.average_by_matrix(curvature, fit_indices) + _MIN_CURVATURE
            self._refresh_inverses(means, means[0] > 0)

    def apply(self, gradients: Floats, curvature: Floats, fit_indices: Ints) -> Floats:
        return self.stack.map_by_matrix(self.inverse, fit_indices, gradients, curvature)

    def _refresh_inverses(self, curvature: Floats, row_mask: Bools) -> None:
        matrices = self.stack.matrices
        (rows,) = get_namespace(row_mask).where(row_mask)
        self.inverse = _invert_hessian(matrices, curvature, rows, len(rows) < matrices.shape[-1])


def get_initial_curvature(matrix: Floats) -> Floats:
    stride = len(matrix) // _INITIAL_ROW_COUNT + 1 if matrix.shape[1] > _INITIAL_ROW_COUNT else 1
    curvature: Floats = get_namespace(matrix).zeros_like(matrix[:, 0])
    curvature[::stride] = _INITIAL_CURVATURE * stride
    return curvature


def select_influential_rows(curvature: Floats, squared_norms: Floats) -> Ints:
    weights = curvature * squared_norms
    return np.flatnonzero(weights >= _MIN_RELATIVE_ROW_WEIGHT * weights.mean())


def is_stale(cached_curvature: Floats, curvature: Floats) -> bool:
    change = np.abs(curvature - cached_curvature).sum()
    return bool(change > _MAX_RELATIVE_CURVATURE_CHANGE * curvature.sum())


def _invert_hessian(matrix: Floats, curvature: Floats, rows: Ints, is_dual: bool) -> InverseHessian:
    """Invert the Hessian of `rows` with a unit penalty. Arrays may have a leading stack axis."""
    scaled_rows = matrix[..., rows, :]
    scaled_rows *= curvature[..., rows, None] ** 0.5
    if is_dual:
        return _build_dual_inverse(scaled_rows, rows, curvature[..., None, rows])
    inverse_factor = _invert_regularized_factor(compute_gram(scaled_rows.mT))
    apply_inverse = build_matmul(compute_gram(inverse_factor.mT))
    return lambda gradients, _: apply_inverse(gradients)


def _build_dual_inverse(scaled_rows: Floats, rows: Ints, base_curvature: Floats) -> InverseHessian:
    """Invert the Hessian by Woodbury's identity, which allows a cheap per-row, per-fit downdate."""
    inverse_factor = _invert_regularized_factor(compute_gram(scaled_rows))
    basis = build_matmul(scaled_rows)(inverse_factor) * DOWNDATE_FACTOR
    leverage = (1 - (inverse_factor**2).sum(axis=-2, keepdims=True)) * DOWNDATE_FACTOR
    to_basis, from_basis = build_matmul(basis.mT), build_matmul(basis)

    def apply_inverse(gradients: Floats, curvature: Floats) -> Floats:
        # Correcting only curvature below `base_curvature` keeps the inverse positive definite.
        deficits = (1 - curvature[..., rows] / base_curvature).clip(min=0)
        coordinates = to_basis(gradients)
        corrections = coordinates @ inverse_factor * (deficits / (1 - deficits * leverage))
        return gradients - from_basis(coordinates - corrections @ inverse_factor.mT)

    return apply_inverse


def _invert_regularized_factor(gram: Floats) -> Floats:
    """Return the inverse Cholesky factor of `gram` + I, with jitter. Overwrites `gram`."""
    diagonal = copy_to_device_of(gram, np.arange(gram.shape[-1]))
    trace = gram[..., diagonal, diagonal].sum(axis=-1, keepdims=True)
    gram[..., diagonal, diagonal] += 1 + 2 * get_namespace(gram).finfo(gram.dtype).eps * trace
    return invert_cholesky_factor(gram)


def _cluster_training_sets(train_masks: Bools) -> Ints:
    """Assign cluster ids, so that the training sets in one cluster differ in few rows."""
    cluster_ids = np.full(len(train_masks), -1)
    while (unassigned := np.flatnonzero(cluster_ids < 0)).size:
        distances = (train_masks[unassigned] != train_masks[unassigned[0]]).mean(axis=1)
        cluster_ids[unassigned[distances < _MAX_CLUSTER_DISTANCE]] = cluster_ids.max() + 1
    return cluster_ids
