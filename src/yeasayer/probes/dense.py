"""Logistic regressions on dense features, each standardized on its training rows.

All fits use one matrix that is standardized once. A fit's centering only shifts its unpenalized
intercept, and its scaling is equivalent to a diagonal penalty.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.probes.design import DesignMatrix
from yeasayer.probes.kernel_solver import can_use_kernel, solve_with_kernel
from yeasayer.probes.namespace import copy_to_device_of, get_namespace, is_tensor, to_numpy
from yeasayer.probes.partition import partition_trials
from yeasayer.probes.preconditioner import Preconditioner
from yeasayer.probes.primal import solve_primal
from yeasayer.probes.softmax import index_class_rows
from yeasayer.probes.solver import LogisticLoss, NoConvergenceError
from yeasayer.stats.labels import is_binary

NEAR_CONSTANT_TOLERANCE = 1e-5
_MIN_VARIANCE_RATIO = 1 / 30
# With at most this many trials or dimensions, float64 costs little.
_MAX_FLOAT64_TRIALS, _MAX_FLOAT64_DIMENSIONS = 30, 100
# Scores need float64 if the largest z-score of any feature, or of the median feature, is higher.
_MAX_FLOAT32_Z_SCORE = 300
_MAX_FLOAT32_MEDIAN_Z_SCORE = 10
_BLOCK_ELEMENTS = 1 << 17

type Solutions = tuple[Floats, Floats, Floats]
"""Weights, intercepts and scores, with one row for each fit, or for each fit and class."""


@dataclass(frozen=True)
class FitGroup:
    """Fits that use one standardization of `features`."""

    features: Floats
    fit_indices: Ints
    solution_rows: Ints
    center: Floats
    inverse_std: Floats
    penalties: Floats
    """(solution rows, dimensions + 1)"""

    def can_use_float32(self) -> bool:
        trial_count, dimension_count = self.features.shape
        if trial_count <= _MAX_FLOAT64_TRIALS or dimension_count <= _MAX_FLOAT64_DIMENSIONS:
            return False
        xp = get_namespace(self.features)
        highs, lows = xp.amax(self.features, axis=0), xp.amin(self.features, axis=0)
        z_scores = xp.maximum(highs - self.center, self.center - lows) * self.inverse_std
        return bool(
            z_scores.max() < _MAX_FLOAT32_Z_SCORE
            and xp.quantile(z_scores, 0.5) < _MAX_FLOAT32_MEDIAN_Z_SCORE
        )

    def write_design_matrix(self, matrix: Floats) -> None:
        """Fill `matrix` with the standardized features and a last column of ones."""
        matrix[:, -1] = 1
        for rows in _split_rows(self.features):
            matrix[rows, :-1] = (self.features[rows] - self.center) * self.inverse_std

    def write_solutions(self, solution: Floats, matrix: Floats, solutions: Solutions) -> None:
        """Convert the group's `solution` on `matrix` to raw units, in its rows of `solutions`."""
        weights = solution[:, :-1] * self.inverse_std
        parts = weights, solution[:, -1] - weights @ self.center, solution @ matrix.T
        for destination, part in zip(solutions, parts, strict=True):
            destination[self.solution_rows] = to_numpy(part)


def fit_dense(features: Floats, labels: Bools, train_masks: Bools, c: float) -> Solutions:
    """Fit each row of (fits, trials) `train_masks` on the CPU."""
    solutions = allocate_solutions(features, labels, train_masks)
    for group in group_fits(features, labels, train_masks):
        for dtype, solve in _select_solvers(group):
            matrix: Floats = np.empty((len(features), features.shape[1] + 1), dtype)
            group.write_design_matrix(matrix)
            loss = LogisticLoss.from_labels(labels, train_masks[group.fit_indices], matrix.dtype, c)
            with suppress(NoConvergenceError):
                solution = solve(DesignMatrix(matrix), group.penalties.astype(dtype), loss)
                break
        else:
            raise NoConvergenceError
        group.write_solutions(solution, matrix, solutions)
    return solutions


def allocate_solutions(features: Floats, labels: Labels, train_masks: Bools) -> Solutions:
    trial_count, dimension_count = features.shape
    row_count = len(train_masks) * _count_rows_per_fit(labels, train_masks)
    return (
        np.empty((row_count, dimension_count)),
        np.empty(row_count),
        np.empty((row_count, trial_count)),
    )


def group_fits(features: Floats, labels: Labels, train_masks: Bools) -> Iterator[FitGroup]:
    xp, (means, variances) = get_namespace(features), compute_moments(features, train_masks)
    rows_per_fit = _count_rows_per_fit(labels, train_masks)
    for fit_indices in _group_fits_by_scale(means, variances, np.arange(len(train_masks))):
        center, variance = _pool_moments(means[fit_indices], variances[fit_indices])
        inverse_std = xp.where(variance > 0, variance, np.inf) ** -0.5
        scales = variances[np.repeat(fit_indices, rows_per_fit)] * inverse_std**2
        penalties = xp.hstack([scales, xp.zeros_like(scales[:, :1])])
        rows = index_class_rows(fit_indices, rows_per_fit)
        yield FitGroup(features, fit_indices, rows, center, inverse_std, penalties)


def _count_rows_per_fit(labels: Labels, train_masks: Bools) -> int:
    return 1 if is_binary(labels) else len(np.unique(labels[train_masks[0]]))


def _split_rows(matrix: Floats) -> list[slice]:
    """Return blocks that fit a processor's cache. A device processes the whole matrix at once."""
    if is_tensor(matrix):
        return [slice(None)]
    block_size = max(16, _BLOCK_ELEMENTS // max(1, matrix.shape[1]))
    return [slice(start, start + block_size) for start in range(0, len(matrix), block_size)]


def compute_moments(features: Floats, train_masks: Bools) -> tuple[Floats, Floats]:
    """Compute each fit's feature means and variances. A near-constant feature gets variance 0."""
    xp, shape = get_namespace(features), (2, len(train_masks), features.shape[1])
    means, mean_squares = xp.empty(shape, dtype=xp.float64, device=features.device)
    sum_rows = _build_row_summation(features, train_masks)
    for columns in _split_rows(features.T):
        block = xp.empty(features[:, columns].shape, dtype=xp.float64, device=features.device)
        block[:] = features[:, columns]
        means[:, columns] = sum_rows(block)
        mean_squares[:, columns] = sum_rows(xp.square(block, out=block))
    trial_counts = copy_to_device_of(features, np.count_nonzero(train_masks, axis=1)[:, None])
    means /= trial_counts
    mean_squares /= trial_counts
    variances = mean_squares - means**2
    squared_scales = xp.maximum(mean_squares, xp.quantile(mean_squares, 0.5, 1)[:, None])
    return means, xp.where(variances > NEAR_CONSTANT_TOLERANCE**2 * squared_scales, variances, 0)


def _build_row_summation(features: Floats, train_masks: Bools) -> Callable[[Floats], Any]:
    """Return a function that sums each fit's training rows of a float64 block of `features`."""
    if is_tensor(features):
        trial_weights = copy_to_device_of(features, train_masks).double()
        return lambda block: trial_weights @ block
    membership, cell_masks = partition_trials(train_masks)
    cell_weights = cell_masks.astype(np.float64)
    return lambda block: cell_weights @ (membership @ block)


def _pool_moments(means: Floats, variances: Floats) -> tuple[Floats, Floats]:
    variance = variances.mean(axis=0) + get_namespace(means).var(means, axis=0, correction=0)
    return means.mean(axis=0), variance * variances.any(axis=0)


def _group_fits_by_scale(means: Floats, variances: Floats, fit_indices: Ints) -> list[Ints]:
    """Group the fits that can use one scaling. A fit that holds out an outlier needs another."""
    fit_variances = variances[fit_indices]
    _, pooled_variance = _pool_moments(means[fit_indices], fit_variances)
    is_mismatched = (fit_variances > 0) & (fit_variances < _MIN_VARIANCE_RATIO * pooled_variance)
    if not is_mismatched.any():
        return [fit_indices]
    split_mask = to_numpy(is_mismatched[:, is_mismatched.sum(axis=0).argmax()])
    if split_mask.all():
        split_mask = np.arange(len(fit_indices)) < len(fit_indices) // 2
    return [
        *_group_fits_by_scale(means, variances, fit_indices[split_mask]),
        *_group_fits_by_scale(means, variances, fit_indices[~split_mask]),
    ]


def _select_solvers(
    group: FitGroup,
) -> Iterator[tuple[type, Callable[[DesignMatrix, Floats, LogisticLoss], Floats]]]:
    """Yield (dtype, solver) pairs, fastest first. If one fails, the next restarts from zero."""
    if group.can_use_float32():
        # The kernel solver cannot drop a feature from only some of the fits.
        is_dropped_by_some = (group.penalties[:, :-1] == 0) & (group.inverse_std > 0)
        if can_use_kernel(*group.features.shape) and not is_dropped_by_some.any():
            yield np.float32, solve_with_kernel
        yield np.float32, _solve_primal
    yield np.float64, _solve_primal


def _solve_primal(design: DesignMatrix, penalties: Floats, loss: LogisticLoss) -> Floats:
    return solve_primal(design, Preconditioner(design.matrix, loss.weights > 0), penalties, loss)
