"""The stopping criterion of dense fits: the gradient bounds the remaining error of every score."""

import numpy as np

from yeasayer.core.arrays import Floats, Ints
from yeasayer.probes.design import Design
from yeasayer.probes.namespace import dot_rows, get_namespace

_SCORE_TOLERANCE_BY_ITEMSIZE = {4: 8e-3, 8: 1e-3}


class ErrorBound:
    """Bounds the score errors of fits with (fits, dimensions) `penalties` on `design`."""

    def __init__(self, design: Design, penalties: Floats, c: float) -> None:
        # A stronger penalty shrinks the scores, so their tolerance must shrink too.
        self.tolerance = _SCORE_TOLERANCE_BY_ITEMSIZE[penalties.itemsize] * min(c, 1) ** 0.5
        self.design = design
        # Norms are measured in each fit's standardized units.
        self.metric = 1 / get_namespace(penalties).where(penalties > 0, penalties, np.inf)
        self.metric[:, -1] = 1
        self.max_row_norms = design.compute_max_squared_norms(self.metric) ** 0.5

    def compute_error_ratios(
        self, gradients: Floats, curvature: Floats, fit_indices: Ints
    ) -> Floats:
        """Return each fit's bound on the score error, divided by the tolerance.

        The penalty keeps the weights within one gradient norm of the optimum. The intercept is
        unpenalized, so its error is estimated from the curvature of the loss.
        """
        shifts = gradients[:, -1] / curvature.sum(axis=1)
        ratios = self._compute_ratios(gradients, shifts, fit_indices)
        if (mask := ratios < 1).any():
            # Shifting the intercept changes the weights' gradient, most if few rows have curvature.
            shifts, fit_indices = shifts[mask], fit_indices[mask]
            changes = self.design.combine_rows(curvature[mask] * shifts[:, None], fit_indices)
            ratios[mask] = self._compute_ratios(gradients[mask] - changes, shifts, fit_indices)
        return ratios

    def _compute_ratios(
        self, gradients: Floats, intercept_shifts: Floats, fit_indices: Ints
    ) -> Floats:
        gradient_norms = dot_rows(gradients * self.metric[fit_indices], gradients) ** 0.5
        bounds = gradient_norms * self.max_row_norms[fit_indices] + abs(intercept_shifts)
        ratios: Floats = bounds / self.tolerance
        return ratios
