"""The multinomial loss. The solver sees each fit's classes as one concatenated row."""

from dataclasses import dataclass

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.namespace import copy_to_device_of, get_namespace
from yeasayer.probes.solver import MAX_STEPS, Parameterization, SolverStep, minimize_losses
from yeasayer.stats.labels import compute_balanced_weights

# Clipping prevents subnormal numbers, which are slow.
_MIN_SHIFTED_SCORE = -30


@dataclass(frozen=True)
class _SoftmaxCurvature:
    """The Hessian of each fit's loss in its scores. Both arrays are (fits, classes, trials)."""

    probabilities: Floats
    weighted_probabilities: Floats

    def __mul__(self, score_changes: Floats) -> Floats:
        changes = score_changes.reshape(self.probabilities.shape)
        means = get_namespace(changes).einsum("fct,fct->ft", self.probabilities, changes)
        deviations: Floats = changes - means[:, None]
        deviations *= self.weighted_probabilities
        return deviations.reshape(score_changes.shape)

    def __getitem__(self, fit_mask: Bools) -> _SoftmaxCurvature:
        return _SoftmaxCurvature(
            self.probabilities[fit_mask], self.weighted_probabilities[fit_mask]
        )

    def compute_diagonal(self) -> Floats:
        return self.weighted_probabilities * (1 - self.probabilities)


@dataclass(frozen=True)
class SoftmaxLoss:
    """The weighted cross-entropy of fits whose training sets contain the same classes.

    Attributes:
        targets: (fits, classes, trials) a trial's weight in the row of its class, and otherwise 0.
        weights: (fits, classes * trials) the weight of each score.
    """

    targets: Floats
    weights: Floats
    c: float

    @classmethod
    def from_labels(
        cls, classes: Ints, train_masks: Bools, dtype: np.dtype[np.floating], c: float
    ) -> SoftmaxLoss:
        weights = np.zeros(train_masks.shape, dtype)
        for fit_weights, mask in zip(weights, train_masks, strict=True):
            fit_weights[mask] = c * compute_balanced_weights(classes[mask])
        indicators = classes == np.unique(classes[train_masks[0]])[:, None]
        return cls(weights[:, None] * indicators, np.tile(weights, len(indicators)), c)

    def to_device_of(self, reference: Floats) -> SoftmaxLoss:
        targets = copy_to_device_of(reference, self.targets)
        return SoftmaxLoss(targets, copy_to_device_of(reference, self.weights), self.c)

    def select_fits(self, mask: Bools) -> SoftmaxLoss:
        return SoftmaxLoss(self.targets[mask], self.weights[mask], self.c)

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, _SoftmaxCurvature]:
        xp, scores = get_namespace(scores), scores.reshape(self.targets.shape)
        probabilities = scores - xp.amax(scores, axis=1, keepdims=True)
        xp.clip(probabilities, _MIN_SHIFTED_SCORE, None, out=probabilities)
        xp.exp(probabilities, out=probabilities)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        weighted_probabilities = probabilities * self.weights.reshape(scores.shape)
        score_gradients = (weighted_probabilities - self.targets).reshape(self.weights.shape)
        return score_gradients, _SoftmaxCurvature(probabilities, weighted_probabilities)


def minimize_softmax_losses(
    by_class: Parameterization[Floats],
    loss: SoftmaxLoss,
    coefficient_count: int,
    max_steps: int = MAX_STEPS,
) -> Floats:
    """Return (fits * classes, coefficient_count) coefficients. `by_class` indexes those rows."""
    row_length = loss.targets.shape[1] * coefficient_count
    solution = minimize_losses(_JointParameterization(by_class), loss, row_length, max_steps)
    return solution.reshape(-1, coefficient_count)


def index_class_rows(fit_indices: Ints, class_count: int) -> Ints:
    """Return the indices of these fits' rows, in an array with a row for each fit and class."""
    offsets = get_namespace(fit_indices).arange(class_count, device=fit_indices.device)
    indices: Ints = fit_indices[:, None] * class_count + offsets
    return indices.reshape(-1)


@dataclass(frozen=True)
class _JointParameterization:
    """Concatenates the classes of each fit, which `by_class` preconditions as separate rows."""

    by_class: Parameterization[Floats]

    def compute_search_direction(
        self,
        iterate: SolverStep,
        score_gradients: Floats,
        curvature: _SoftmaxCurvature,
        fit_indices: Ints,
    ) -> tuple[Floats, SolverStep, Bools]:
        fit_count, class_count, _ = curvature.probabilities.shape
        row_count = fit_count * class_count
        gradient, direction, is_converged = self.by_class.compute_search_direction(
            SolverStep(*(array.reshape(row_count, -1) for array in iterate.get_arrays())),
            score_gradients.reshape(row_count, -1),
            curvature.compute_diagonal().reshape(row_count, -1),
            index_class_rows(fit_indices, class_count),
        )
        # A shift of all classes changes only the penalty, so the optimum is centered. The
        # preconditioner would overestimate the curvature along that shift.
        arrays = (array.reshape(fit_count, class_count, -1) for array in direction.get_arrays())
        centered_arrays = (array - array.mean(axis=1, keepdims=True) for array in arrays)
        direction = SolverStep(*(array.reshape(fit_count, -1) for array in centered_arrays))
        is_fit_converged: Bools = is_converged.reshape(fit_count, -1).all(axis=1)
        return gradient.reshape(fit_count, -1), direction, is_fit_converged
