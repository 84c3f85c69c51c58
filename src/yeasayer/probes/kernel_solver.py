"""Dense logistic regressions on few trials, where a step is one (trials, trials) matrix product.

With a unit penalty, the optimal weights are a linear combination of the rows, and its dual
coefficients depend only on the kernel, the rows' inner products. Each fit's penalties are only
close to one, so short rounds of kernel steps alternate with corrections on the design matrix,
which also remove accumulated rounding error.
"""

from itertools import count

import numpy as np

from yeasayer.core.arrays import Floats
from yeasayer.probes.design import DesignMatrix
from yeasayer.probes.error_bound import ErrorBound
from yeasayer.probes.kernel_newton import KernelNewton, find_held_out_cells
from yeasayer.probes.matmul import compute_gram
from yeasayer.probes.preconditioner import get_initial_curvature, is_stale
from yeasayer.probes.solver import LogisticLoss, NoConvergenceError

_MAX_ROWS_PER_DIMENSION = 1.3
_MAX_ROWS = 3000
_INITIAL_STEP_COUNT = 8
_STEPS_PER_ROUND = 6
_MAX_STALLED_ROUNDS = 3  # Raise NoConvergenceError if the error bound does not halve in 3 rounds.
_REFRESH_ROUNDS = (1, 3, 7)  # A stale Hessian is refactored before these rounds.
_MIN_INITIAL_GRADIENT_NORM = 0.01
# About this fraction of a correction to one weight remains after the next kernel steps.
_RETAINED_FRACTION = 0.7
_MAX_SCORE_DRIFT = 1e-3


def can_use_kernel(trial_count: int, dimension_count: int) -> bool:
    return trial_count <= min(_MAX_ROWS_PER_DIMENSION * dimension_count, _MAX_ROWS)


def solve_with_kernel(design: DesignMatrix, penalties: Floats, loss: LogisticLoss) -> Floats:
    """Return (fits, dimensions) weights on a float32 `design`.

    Raises NoConvergenceError early if the kernel form is ill-conditioned for these fits.
    """
    matrix, compute_scores, combine_rows = design.matrix, design.compute_scores, design.combine_rows
    # Kernel steps need a penalty on the intercept, so it gets a much smaller one than the weights.
    inverse_penalties = np.ones_like(matrix[0])
    inverse_penalties[-1] = len(inverse_penalties)
    kernel, bound = compute_gram(matrix), ErrorBound(design, penalties, loss.c)
    kernel += inverse_penalties[-1] - 1

    scores, duals = np.zeros((2, *loss.weights.shape), matrix.dtype)
    score_gradients, _ = loss.compute_derivatives(scores)
    # If the optimum is zero, the kernel's rounding error would rank trials that must tie.
    if np.linalg.norm(combine_rows(score_gradients), axis=1).min() < _MIN_INITIAL_GRADIENT_NORM:
        raise NoConvergenceError
    newton = KernelNewton(kernel, get_initial_curvature(matrix))
    _, curvature = newton.take_steps(_INITIAL_STEP_COUNT, loss, scores, duals, np.zeros_like(duals))
    cells = find_held_out_cells(loss.weights > 0)
    newton, dual_changes = KernelNewton(kernel, curvature.mean(axis=0), cells), duals.copy()

    fit_indices, error_history = np.arange(len(penalties)), [np.inf] * _MAX_STALLED_ROUNDS
    # `residual` is `duals @ matrix` minus the penalty's gradient, and is zero at the optimum.
    solution, weights, residual = np.zeros((3, *penalties.shape), matrix.dtype)
    for round_index in count():
        if round_index in _REFRESH_ROUNDS and is_stale(newton.curvature, curvature.mean(axis=0)):
            newton = KernelNewton(kernel, curvature.mean(axis=0), cells)
        score_gradients, curvature = newton.take_steps(
            _STEPS_PER_ROUND, loss, scores, duals, dual_changes
        )
        weight_changes = combine_rows(dual_changes)
        weights += weight_changes * inverse_penalties
        residual += weight_changes * (1 - penalties)
        solution[fit_indices] = weights
        gradients = combine_rows(score_gradients + duals) - residual
        error_ratios = bound.compute_error_ratios(gradients, curvature, fit_indices)
        is_active = ~(error_ratios < 1)
        if not is_active.all():
            # The bound holds only if the scores have not drifted from the weights by rounding.
            drift = np.abs(compute_scores(weights[~is_active]) - scores[~is_active]).max(axis=1)
            is_active[~is_active] = drift > _MAX_SCORE_DRIFT
        if not is_active.any():
            return np.asarray(solution)
        error_history.append(float(error_ratios.max()))
        if not error_history[-1] < error_history[round_index] / 2:
            break
        fit_indices, loss = fit_indices[is_active], loss.select_fits(is_active)
        weights, penalties = weights[is_active], penalties[is_active]
        residual, duals = residual[is_active], duals[is_active]
        correction = residual * inverse_penalties
        correction[:, :-1] /= 1 + _RETAINED_FRACTION * (penalties[:, :-1] - 1)
        weights += correction
        residual -= correction * penalties
        scores, dual_changes = compute_scores(weights), np.zeros_like(duals)
    raise NoConvergenceError
