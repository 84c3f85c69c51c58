"""Design matrices: standardized features, with a last column of ones for the intercept."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from yeasayer.core.arrays import Floats, Ints
from yeasayer.probes.matmul import build_matmul
from yeasayer.probes.namespace import get_namespace


class Design(Protocol):
    """Multiplies one row for each of the ascending `fit_indices` by that fit's matrix."""

    def compute_scores(self, weights: Floats, fit_indices: Ints) -> Floats:
        """Map (fits, dimensions) `weights` to (fits, trials)."""
        ...

    def combine_rows(self, coefficients: Floats, fit_indices: Ints) -> Floats:
        """Map (fits, trials) `coefficients` to (fits, dimensions)."""
        ...

    def compute_max_squared_norms(self, metric: Floats) -> Floats:
        """Return the largest squared norm of a trial, in each fit's diagonal `metric`."""
        ...


class DesignMatrix:
    """One (trials, dimensions) matrix for all fits."""

    def __init__(self, matrix: Floats) -> None:
        self.matrix = matrix
        self._multiply, self._multiply_transposed = build_matmul(matrix), build_matmul(matrix.T)

    def compute_scores(self, weights: Floats, fit_indices: Ints | None = None) -> Floats:
        return self._multiply_transposed(weights)

    def combine_rows(self, coefficients: Floats, fit_indices: Ints | None = None) -> Floats:
        return self._multiply(coefficients)

    def compute_max_squared_norms(self, metric: Floats) -> Floats:
        return np.asarray((metric @ np.square(self.matrix).T).max(axis=1))


class DesignStack:
    """(matrices, trials, dimensions) `matrices`, with the ascending matrix index of each fit."""

    def __init__(self, matrices: Floats, matrix_indices: Ints) -> None:
        self.matrices, self.matrix_indices = matrices, matrix_indices
        self.xp = get_namespace(matrices)
        self.all_fits = self.xp.arange(len(matrix_indices), device=matrices.device)

    def compute_scores(self, weights: Floats, fit_indices: Ints) -> Floats:
        return self.map_by_matrix(lambda rows: rows @ self.matrices.mT, fit_indices, weights)

    def combine_rows(self, coefficients: Floats, fit_indices: Ints) -> Floats:
        return self.map_by_matrix(lambda rows: rows @ self.matrices, fit_indices, coefficients)

    def compute_max_squared_norms(self, metric: Floats) -> Floats:
        return self.map_by_matrix(
            lambda rows: self.xp.amax(rows @ (self.matrices**2).mT, axis=-1), self.all_fits, metric
        )

    def map_by_matrix(
        self, function: Callable[..., Floats], fit_indices: Ints, *arrays: Floats
    ) -> Floats:
        """Call `function` on (fits, size) `arrays` in the shape (matrices, slots, size)."""
        index, padded_arrays = self._pad(fit_indices, *arrays)
        return function(*padded_arrays)[index]

    def average_by_matrix(self, values: Floats, fit_indices: Ints) -> Floats:
        """Return the mean of each matrix's rows of `values`, or zero if it has none."""
        _, padded_arrays = self._pad(fit_indices, values, self.xp.ones_like(values[:, :1]))
        sums, counts = (array.sum(axis=1) for array in padded_arrays)
        means: Floats = sums / counts.clip(min=1)
        return means

    def _pad(self, fit_indices: Ints, *arrays: Floats) -> tuple[tuple[Ints, Ints], list[Floats]]:
        """Return each fit's (matrix, slot), and `arrays` with zeros in the unused slots."""
        matrix_indices = self.matrix_indices[fit_indices]
        first_rows = self.xp.searchsorted(matrix_indices, matrix_indices)
        slots = self.all_fits[: len(fit_indices)] - first_rows
        shape, padded_arrays = (len(self.matrices), int(slots.max()) + 1), []
        for array in arrays:
            padded = self.xp.zeros((*shape, array.shape[1]), dtype=array.dtype, device=array.device)
            padded[matrix_indices, slots] = array
            padded_arrays.append(padded)
        return (matrix_indices, slots), padded_arrays
