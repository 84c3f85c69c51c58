"""Preconditioned nonlinear conjugate gradients for a batch of logistic losses, one in each row."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.core.errors import InputError
from yeasayer.probes.namespace import copy_to_device_of, dot_rows, get_namespace

MAX_STEPS = 10_000
# A fit also stops after this many consecutive steps whose score changes are near rounding error.
_MAX_STATIONARY_STEPS = 12
_STATIONARY_TOLERANCE = 3e-5
_RELATIVE_CHANGE_SCALE = 100
_MAX_UNCHECKED_CHANGE = 0.1  # Over this change of scores, the loss is nearly quadratic.
_MAX_BACKTRACKING_STEPS = 40
_MAX_SQUARED_COSINE = 0.999


class NoConvergenceError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The probe's solver did not converge on these hidden states, so its scores would be "
            "invalid. The outputs remain cached; use --no-states to audit the other rungs."
        )


@dataclass
class SolverStep:
    """A change of each fit's coefficients, with the changes that are linear in it.

    The current iterate is represented as the step from zero.
    """

    coefficients: Floats
    scores: Floats
    penalty_gradient: Floats

    def get_arrays(self) -> tuple[Floats, ...]:
        return self.coefficients, self.scores, self.penalty_gradient

    def select_fits(self, mask: Bools) -> SolverStep:
        return SolverStep(*(array[mask] for array in self.get_arrays()))

    def scale(self, factors: Floats) -> None:
        for array in self.get_arrays():
            array *= factors[:, None]

    def add(self, other: SolverStep, factors: Floats | None = None) -> None:
        for array, change in zip(self.get_arrays(), other.get_arrays(), strict=True):
            array += change if factors is None else change * factors[:, None]


class Curvature(Protocol):
    """The Hessian of each fit's loss in its scores. An array represents its diagonal."""

    def __mul__(self, score_changes: Floats, /) -> Floats: ...

    def __getitem__(self, fit_mask: Bools, /) -> Any: ...


class Loss[C](Protocol):
    """The losses of a batch of fits, with (fits, scores) `weights`."""

    @property
    def weights(self) -> Floats: ...

    def select_fits(self, mask: Bools) -> Self: ...

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, C]: ...


class Parameterization[C](Protocol):
    """Maps the coefficients of a batch of fits to their scores and penalties."""

    def compute_search_direction(
        self, iterate: SolverStep, score_gradients: Floats, curvature: C, fit_indices: Ints
    ) -> tuple[Floats, SolverStep, Bools]:
        """Return the gradient, the preconditioned ascent direction, and the mask of converged fits.

        `score_gradients` and `curvature` are the first and second derivatives of the loss with
        respect to each score.
        """
        ...


@dataclass(frozen=True)
class LogisticLoss:
    """Weighted logistic loss. `signs` (trials,) are ±1, and `weights` have shape (fits, trials)."""

    signs: Floats
    weights: Floats
    c: float = 1.0

    @classmethod
    def from_labels(
        cls, labels: Bools, train_masks: Bools, dtype: np.dtype[np.floating], c: float = 1.0
    ) -> LogisticLoss:
        """Weight the classes equally, so that each fit's weights sum to `c` times its trials."""
        positives, negatives = train_masks & labels, train_masks & ~labels
        positive_counts = np.count_nonzero(positives, axis=1)[:, None]
        negative_counts = np.count_nonzero(negatives, axis=1)[:, None]
        class_totals = c * (positive_counts + negative_counts) / 2
        weights = positives * (class_totals / positive_counts).astype(dtype)
        weights += negatives * (class_totals / negative_counts).astype(dtype)
        return cls(np.where(labels, 1, -1).astype(dtype), weights, c)

    def to_device_of(self, reference: Floats) -> LogisticLoss:
        signs, weights = (copy_to_device_of(reference, part) for part in (self.signs, self.weights))
        return LogisticLoss(signs, weights, self.c)

    def select_fits(self, mask: Bools) -> LogisticLoss:
        return LogisticLoss(self.signs, self.weights[mask], self.c)

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return the first and second derivatives with respect to each score."""
        xp, odds = get_namespace(scores), scores * self.signs
        # Clipping prevents overflow, and subnormal numbers, which are slow.
        xp.exp(xp.clip(odds, -30, 30, out=odds), out=odds)
        error_probabilities = odds + 1
        xp.reciprocal(error_probabilities, out=error_probabilities)
        score_gradients = error_probabilities * self.weights
        curvature = xp.multiply(odds, error_probabilities, out=odds)
        curvature *= score_gradients
        score_gradients *= -self.signs
        return score_gradients, curvature


def minimize_losses[C: Curvature](
    parameterization: Parameterization[C],
    loss: Loss[C],
    coefficient_count: int,
    max_steps: int = MAX_STEPS,
) -> Floats:
    """Return the (fits, coefficient_count) coefficients that minimize each penalized loss.

    Every fit starts from zero. A warm start from another fit would depend on held-out labels, and
    any remainder of it would rank trials whose scores should tie.
    """
    xp, dtype, device = get_namespace(loss.weights), loss.weights.dtype, loss.weights.device
    fit_indices = xp.arange(len(loss.weights), device=device)
    solution: Floats = xp.zeros((len(fit_indices), coefficient_count), dtype=dtype, device=device)
    iterate = SolverStep(*map(xp.zeros_like, (solution, loss.weights, solution)))
    score_gradients, curvature = loss.compute_derivatives(iterate.scores)
    step, stationary_counts = None, xp.zeros_like(fit_indices)
    for _ in range(max_steps):
        gradient, direction, is_converged = parameterization.compute_search_direction(
            iterate, score_gradients, curvature, fit_indices
        )
        step, max_changes, score_gradients, curvature = take_step(
            iterate, gradient, curvature, direction, step, loss
        )
        stationary_counts = (stationary_counts + 1) * (max_changes < _STATIONARY_TOLERANCE)
        is_active = ~is_converged & (stationary_counts < _MAX_STATIONARY_STEPS)
        if not is_active.all():
            solution[fit_indices] = iterate.coefficients
            if not is_active.any():
                return solution
            fit_indices, loss = fit_indices[is_active], loss.select_fits(is_active)
            iterate, step = iterate.select_fits(is_active), step.select_fits(is_active)
            score_gradients, curvature = score_gradients[is_active], curvature[is_active]
            stationary_counts = stationary_counts[is_active]
    raise NoConvergenceError


def take_step[C: Curvature](
    iterate: SolverStep,
    gradient: Floats,
    curvature: C,
    direction: SolverStep,
    previous_step: SolverStep | None,
    loss: Loss[C],
) -> tuple[SolverStep, Floats, Floats, C]:
    """Update `iterate` in place.

    Returns the step, each fit's maximum score change, and the loss's derivatives after the step.
    """
    step = _compute_subspace_newton_step(gradient, curvature, direction, previous_step)
    max_changes = _compute_max_changes(iterate.scores, step.scores)
    is_large = max_changes > _MAX_UNCHECKED_CHANGE
    return step, max_changes, *_apply_with_backtracking(iterate, gradient, step, loss, is_large)


def _compute_max_changes(scores: Floats, changes: Floats) -> Floats:
    """Return each fit's maximum change: absolute, but relative for large scores, which round."""
    xp, ratios = get_namespace(scores), abs(scores)
    ratios += _RELATIVE_CHANGE_SCALE
    xp.abs(xp.divide(changes, ratios, out=ratios), out=ratios)
    max_ratios: Floats = xp.amax(ratios, axis=1)
    return max_ratios * _RELATIVE_CHANGE_SCALE


def _compute_subspace_newton_step(
    gradient: Floats, curvature: Curvature, direction: SolverStep, previous_step: SolverStep | None
) -> SolverStep:
    """Overwrite `direction` with the Newton step in the span of it and `previous_step`."""
    slope = dot_rows(gradient, direction.coefficients)
    directional_curvature = _compute_slope(direction, curvature * direction.scores, direction)
    if previous_step is None:
        direction.scale(-_divide_or_zero(slope, directional_curvature))
        return direction
    gradient_changes = curvature * previous_step.scores
    previous_curvature = _compute_slope(previous_step, gradient_changes, previous_step)
    cross_curvature = _compute_slope(previous_step, gradient_changes, direction)
    projection = _divide_or_zero(cross_curvature, previous_curvature)
    # If the two are nearly parallel, rounding error determines their span: use `direction` alone.
    is_independent = projection * cross_curvature < _MAX_SQUARED_COSINE * directional_curvature
    projection = projection * is_independent
    previous_slope = dot_rows(gradient, previous_step.coefficients) * is_independent
    step_size = -_divide_or_zero(
        slope - projection * previous_slope, directional_curvature - projection * cross_curvature
    )
    direction.scale(step_size)
    direction.add(
        previous_step, -projection * step_size - _divide_or_zero(previous_slope, previous_curvature)
    )
    return direction


def _apply_with_backtracking[C](
    iterate: SolverStep, gradient: Floats, step: SolverStep, loss: Loss[C], is_large: Bools
) -> tuple[Floats, C]:
    """Apply `step`, halve large steps while they overshoot, and return the new derivatives."""
    max_slopes = abs(dot_rows(gradient, step.coefficients)) / 2
    iterate.add(step)
    for _ in range(_MAX_BACKTRACKING_STEPS):
        score_gradients, curvature = loss.compute_derivatives(iterate.scores)
        has_overshot = is_large & (_compute_slope(iterate, score_gradients, step) > max_slopes)
        if not has_overshot.any():
            break
        reductions = copy_to_device_of(max_slopes, has_overshot, max_slopes.dtype) / 2
        iterate.add(step, -reductions)
        step.scale(1 - reductions)
        max_slopes *= 1 - reductions
    return score_gradients, curvature


def _compute_slope(iterate: SolverStep, score_gradients: Floats, direction: SolverStep) -> Floats:
    """Compute the derivative of the objective along `direction`.

    For a step in place of `iterate`, and the change that it causes in `score_gradients`, this is
    the Hessian's bilinear form of that step and `direction`.
    """
    loss_slope = dot_rows(score_gradients, direction.scores)
    return loss_slope + dot_rows(iterate.penalty_gradient, direction.coefficients)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    divisors: Floats = get_namespace(numerator).where(denominator > 0, denominator, np.inf)
    return numerator / divisors
