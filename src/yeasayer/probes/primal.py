"""Dense logistic regressions whose coefficients are weights on a design, on any device."""

from typing import Protocol

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.design import Design
from yeasayer.probes.error_bound import ErrorBound
from yeasayer.probes.namespace import dot_rows, get_namespace
from yeasayer.probes.softmax import SoftmaxLoss, minimize_softmax_losses
from yeasayer.probes.solver import MAX_STEPS, LogisticLoss, SolverStep, minimize_losses

type DenseLoss = LogisticLoss | SoftmaxLoss

_MAX_FLOAT32_STEPS = 500
_MAX_INCREMENTAL_CHANGE = 0.01


class AdaptivePreconditioner(Protocol):
    def update(self, curvature: Floats, error_ratios: Floats, fit_indices: Ints) -> None: ...

    def apply(self, gradients: Floats, curvature: Floats, fit_indices: Ints) -> Floats: ...


def solve_primal(
    design: Design, preconditioner: AdaptivePreconditioner, penalties: Floats, loss: DenseLoss
) -> Floats:
    """Return weights in the shape of `penalties`: a row for each fit, or each fit and class.

    Raises NoConvergenceError, and does so sooner in float32.
    """
    parameterization = _PrimalParameterization(design, preconditioner, penalties, loss)
    max_steps = _MAX_FLOAT32_STEPS if penalties.itemsize == 4 else MAX_STEPS
    if isinstance(loss, SoftmaxLoss):
        return minimize_softmax_losses(parameterization, loss, penalties.shape[1], max_steps)
    return minimize_losses(parameterization, loss, penalties.shape[1], max_steps)


class _PrimalParameterization:
    """The coefficients are weights on the design matrix. A zero penalty marks a dropped feature."""

    def __init__(
        self,
        design: Design,
        preconditioner: AdaptivePreconditioner,
        penalties: Floats,
        loss: DenseLoss,
    ) -> None:
        xp, self.design, self.preconditioner = get_namespace(penalties), design, preconditioner
        self.penalties, self.feature_masks = penalties, penalties > 0
        self.feature_masks[:, -1] = True
        self.bound = ErrorBound(design, penalties, loss.c)
        self.score_gradients = xp.zeros_like(loss.weights).reshape(len(penalties), -1)
        self.loss_gradients = xp.zeros_like(penalties)

    def compute_search_direction(
        self, iterate: SolverStep, score_gradients: Floats, curvature: Floats, fit_indices: Ints
    ) -> tuple[Floats, SolverStep, Bools]:
        feature_masks = self.feature_masks[fit_indices]
        loss_gradients = self._update_loss_gradients(score_gradients, fit_indices)
        gradients = (loss_gradients + iterate.penalty_gradient) * feature_masks
        error_ratios = self.bound.compute_error_ratios(gradients, curvature, fit_indices)
        self.preconditioner.update(curvature, error_ratios, fit_indices)
        changes = self.preconditioner.apply(gradients, curvature, fit_indices) * feature_masks
        scores = self.design.compute_scores(changes, fit_indices)
        direction = SolverStep(changes, scores, changes * self.penalties[fit_indices])
        return gradients, direction, error_ratios < 1

    def _update_loss_gradients(self, score_gradients: Floats, fit_indices: Ints) -> Floats:
        """Return the gradients of the loss, which are updated incrementally near convergence.

        Recomputing them would add new rounding error at each step, which exceeds the gradient in
        directions of low curvature.
        """
        previous = self.score_gradients[fit_indices]
        changes = score_gradients - previous
        limits = _MAX_INCREMENTAL_CHANGE**2 * dot_rows(score_gradients, score_gradients)
        is_incremental = (dot_rows(changes, changes) < limits)[:, None]
        increments = self.design.combine_rows(
            score_gradients - previous * is_incremental, fit_indices
        )
        gradients: Floats = self.loss_gradients[fit_indices] * is_incremental + increments
        self.score_gradients[fit_indices] = score_gradients
        self.loss_gradients[fit_indices] = gradients
        return gradients
