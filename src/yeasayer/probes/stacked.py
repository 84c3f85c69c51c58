"""Dense logistic regressions on a device, where each step advances the fits of many locations."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Labels
from yeasayer.probes.dense import FitGroup, Solutions, allocate_solutions, group_fits
from yeasayer.probes.design import DesignStack
from yeasayer.probes.device import allows_reduced_precision, get_cuda_device, get_free_bytes
from yeasayer.probes.namespace import copy_to_device_of, get_namespace
from yeasayer.probes.preconditioner import StackPreconditioner
from yeasayer.probes.primal import solve_primal
from yeasayer.probes.softmax import SoftmaxLoss
from yeasayer.probes.solver import LogisticLoss, NoConvergenceError
from yeasayer.stats.labels import is_binary

# For a smaller matrix, starting CUDA and launching its kernels cost more than they save.
_MIN_DEVICE_ELEMENTS = 200_000
_USABLE_MEMORY_FRACTION = 0.6

type _Job = tuple[FitGroup, Solutions]


def count_device_capacity(features: Floats, row_count: int) -> int:
    """Return the number of locations like `features` for one stack, or 0 to use the CPU."""
    if features.size < _MIN_DEVICE_ELEMENTS or not (device := get_cuda_device()):
        return 0
    trial_count, dimension_count = features.shape
    # Copies of the features, the old and new inverse Hessians, and the solver's vectors.
    element_count = 7 * features.size + 5 * min(features.shape) ** 2
    element_count += 24 * row_count * (trial_count + dimension_count)
    capacity = int(_USABLE_MEMORY_FRACTION * get_free_bytes(device) / (4 * element_count))
    # One location in float64 needs the memory of two.
    return capacity if capacity > 1 else 0


def copy_to_device(features: Floats) -> Any:
    import torch

    # torch warns of a read-only array, and rejects negative strides.
    return torch.asarray(np.require(features, requirements=["C", "W"]), device=get_cuda_device())


def fit_stacked(
    stack: Sequence[Floats], labels: Labels, train_masks: Bools, c: float
) -> list[Solutions]:
    """Fit each row of (fits, trials) `train_masks` on each of the equally shaped tensors.

    All of the training sets must contain the same classes.
    """
    solutions = [allocate_solutions(features, labels, train_masks) for features in stack]
    float32_jobs: list[_Job] = []
    float64_jobs: list[_Job] = []
    is_precise = not allows_reduced_precision()
    for features, destination in zip(stack, solutions, strict=True):
        for group in group_fits(features, labels, train_masks):
            jobs = float32_jobs if is_precise and group.can_use_float32() else float64_jobs
            jobs.append((group, destination))
    # The caller has reserved memory for one float32 matrix for each location.
    for batch in batched(float32_jobs, len(stack), strict=False):
        with suppress(NoConvergenceError, ArithmeticError):
            _solve_jobs(batch, labels, train_masks, c, "float32")
            continue
        float64_jobs += batch
    for batch in batched(float64_jobs, max(1, len(stack) // 2), strict=False):
        _solve_jobs(batch, labels, train_masks, c, "float64")
    return solutions


def _solve_jobs(
    jobs: Sequence[_Job], labels: Labels, train_masks: Bools, c: float, dtype_name: str
) -> None:
    groups = [group for group, _ in jobs]
    features, xp = groups[0].features, get_namespace(groups[0].features)
    shape, dtype = (len(groups), len(features), features.shape[1] + 1), getattr(xp, dtype_name)
    matrices = xp.empty(shape, dtype=dtype, device=features.device)
    for group, matrix in zip(groups, matrices, strict=True):
        group.write_design_matrix(matrix)
    row_counts = [len(group.solution_rows) for group in groups]
    matrix_indices = np.repeat(np.arange(len(groups)), row_counts)
    design = DesignStack(matrices, copy_to_device_of(features, matrix_indices))
    masks = train_masks[np.concatenate([group.fit_indices for group in groups])]
    loss_type = LogisticLoss if is_binary(labels) else SoftmaxLoss
    loss = loss_type.from_labels(labels, masks, np.dtype(dtype_name), c).to_device_of(features)
    penalties = xp.vstack([copy_to_device_of(features, group.penalties, dtype) for group in groups])
    solution = solve_primal(design, StackPreconditioner(design), penalties, loss)
    parts = xp.split(solution, row_counts)
    for (group, solutions), part, matrix in zip(jobs, parts, matrices, strict=True):
        group.write_solutions(part, matrix, solutions)
