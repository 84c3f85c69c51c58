"""Approximate Newton steps in score space. They affect the convergence rate, not the optimum."""

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.matmul import build_matmul
from yeasayer.probes.partition import partition_trials
from yeasayer.probes.preconditioner import DOWNDATE_FACTOR, select_influential_rows
from yeasayer.probes.solver import LogisticLoss, NoConvergenceError, SolverStep, take_step

_MIN_COUPLING = 0.15
_MIN_DESCENT_COSINE = 0.05


class KernelNewton:
    """Newton steps for a batch of fits, using one (trials,) `curvature` for all of them.

    With `cells`, the steps are approximately corrected for each fit's curvature and held-out rows.
    """

    def __init__(self, kernel: Floats, curvature: Floats, cells: list[Ints] | None = None) -> None:
        rows = select_influential_rows(curvature, kernel.diagonal())
        self.curvature = np.zeros_like(curvature)
        self.curvature[rows] = curvature[rows]
        response = _compute_response_matrix(kernel, self.curvature)
        self.compute_score_changes = build_matmul(response.T)
        self.leverage = DOWNDATE_FACTOR * response.diagonal()
        self.couplings = (
            None if cells is None else _compute_couplings(response, self.curvature, cells)
        )

    def take_steps(
        self,
        step_count: int,
        loss: LogisticLoss,
        scores: Floats,
        duals: Floats,
        dual_changes: Floats,
    ) -> tuple[Floats, Floats]:
        """Update `scores` and the dual coefficients in place, and return the loss's derivatives.

        The changes of `duals` are also added to `dual_changes`, where they are not rounded
        against a large total.
        """
        iterate, step = _ScoreSpaceStep(scores, duals), None
        score_gradients, curvature = loss.compute_derivatives(scores)
        is_held_out = (loss.weights == 0).astype(scores.dtype)
        leverage_complement = 1 - self.curvature * self.leverage
        for _ in range(step_count):
            corrected_gradient = gradient = score_gradients + duals
            if self.couplings is not None:
                # Exact if a fit differs from the others in one row, or by holding out one cell.
                corrected_gradient = gradient / (leverage_complement + curvature * self.leverage)
                corrected_gradient += is_held_out * (self.couplings @ gradient.T).T
            changes = self.compute_score_changes(corrected_gradient)
            # The corrections are not symmetric, and a fit stalls if they leave no descent.
            if self.couplings is not None and (mask := _lacks_descent(gradient, changes)).any():
                corrected_gradient[mask] = gradient[mask]
                changes[mask] = self.compute_score_changes(gradient[mask])
            direction = _ScoreSpaceStep(changes, corrected_gradient - self.curvature * changes)
            step, _, score_gradients, curvature = take_step(
                iterate, gradient, curvature, direction, step, loss
            )
            dual_changes += step.penalty_gradient
        return score_gradients, curvature


def _lacks_descent(gradient: Floats, changes: Floats) -> Bools:
    norms = np.sqrt(np.vecdot(gradient, gradient) * np.vecdot(changes, changes))
    return np.asarray(np.vecdot(gradient, changes) < _MIN_DESCENT_COSINE * norms)


def find_held_out_cells(train_masks: Bools) -> list[Ints]:
    """Return the row indices of each cell that has several rows and that some fit holds out."""
    membership, cell_masks = partition_trials(train_masks)
    cells = np.split(membership.indices, membership.indptr[1:-1])
    held_out_indices = np.flatnonzero(~cell_masks.all(axis=0))
    return [cells[index] for index in held_out_indices if len(cells[index]) > 1]


class _ScoreSpaceStep(SolverStep):
    """The coefficients are the scores, and the penalty's gradient is the dual coefficients."""

    def __init__(self, scores: Floats, duals: Floats) -> None:
        super().__init__(scores, scores, duals)

    def get_arrays(self) -> tuple[Floats, ...]:
        return self.scores, self.penalty_gradient


def _compute_response_matrix(kernel: Floats, curvature: Floats) -> Floats:
    """Compute the Newton step's change of each score (row) per unit of each gradient (column).

    The result is symmetric up to rounding. The symmetric formula would lose the kernel's leading
    eigenvectors in float32, and the scores would drift from the dual coefficients.
    """
    active, inactive = np.flatnonzero(curvature), np.flatnonzero(curvature == 0)
    rows = kernel[active]
    system, cross_kernel = rows.take(active, axis=1), rows.take(inactive, axis=1)
    system[np.diag_indices_from(system)] += 1 / curvature[active]
    lower, status = lapack.spotrf(system.T, lower=True, overwrite_a=True)
    if status:
        raise NoConvergenceError
    for transpose in (True, False):
        rows = blas.strsm(1, lower, rows.T, side=1, lower=1, trans_a=transpose, overwrite_b=1).T
    response = kernel.copy()
    response[inactive] -= build_matmul(rows)(cross_kernel.T)
    rows /= curvature[active, None]
    response[active] = rows
    return response


def _compute_couplings(response: Floats, curvature: Floats, cells: list[Ints]) -> sparse.csr_array:
    """Compute the correction for holding out each cell, minus the corrections for its rows."""
    values = [np.zeros(0)]
    indices: list[Ints] = [np.zeros((0, 2), np.int64)]
    for rows in cells:
        leverage = DOWNDATE_FACTOR * curvature[rows, None] * response[np.ix_(rows, rows)]
        complement = np.eye(len(rows)) - leverage
        couplings = np.linalg.inv(complement) - np.diag(1 / complement.diagonal())
        keep_mask = np.abs(couplings) > _MIN_COUPLING
        values.append(couplings[keep_mask])
        indices.append(rows[np.argwhere(keep_mask)])
    entries = np.concatenate(values), np.concatenate(indices).T
    return sparse.csr_array(entries, response.shape, response.dtype)
