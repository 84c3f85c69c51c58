"""Batches of logistic regressions on subsets of the rows of one matrix."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.core.errors import InputError
from yeasayer.core.options import DEFAULT_PROBE_C
from yeasayer.probes.dense import Solutions, fit_dense
from yeasayer.probes.multinomial import ABSENT_CLASS_SCORE, fit_multinomial
from yeasayer.probes.namespace import get_namespace, is_tensor, to_numpy
from yeasayer.probes.sparse import fit_sparse
from yeasayer.probes.stacked import copy_to_device, count_device_capacity, fit_stacked
from yeasayer.stats.labels import is_binary, split_by_class

type Features = Floats | sparse.csr_array

MAX_BATCH_ELEMENTS = 1 << 20
"""The maximum product of trials and fits in one batch."""
_ZERO_SCORE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class LogisticFits:
    """`weights` (dimensions, fits) and `intercepts` on raw features; `scores` (trials, fits).

    With more than two classes, each array has an axis of classes before the last axis.
    """

    weights: Floats
    intercepts: Floats
    scores: Floats


def fit_logistic(
    features: Features,
    labels: Labels,
    train_masks: Bools,
    c: float = DEFAULT_PROBE_C,
    *,
    class_count: int | None = None,
) -> LogisticFits:
    """Fit a model for each column of (trials, fits) `train_masks`, with balanced classes.

    `c` is the inverse strength of the L2 penalty, as in scikit-learn. `class_count` is needed only
    if the last of more than two classes may have no label.

    Dense features are standardized on each fit's rows, and near-constant ones are dropped. Sparse
    features are not scaled. A fit with one class is all zeros.
    """
    shape = *get_class_shape(labels, class_count), train_masks.shape[1]
    fits = LogisticFits(
        np.zeros((features.shape[1], *shape)), np.zeros(shape), np.zeros((len(labels), *shape))
    )
    stack = load_stack([lambda: features], labels, train_masks.shape[1])
    for _, columns, batch in fit_stack_in_batches(stack, labels, train_masks, c, class_count):
        fits.weights[..., columns], fits.scores[..., columns] = batch.weights, batch.scores
        fits.intercepts[..., columns] = batch.intercepts
    return fits


def get_class_shape(labels: Labels, class_count: int | None) -> tuple[int, ...]:
    """Return the shape of one trial's scores: () for two classes, otherwise (classes,)."""
    return () if is_binary(labels) else (class_count or int(labels.max()) + 1,)


def check_finite_features(features: Features) -> None:
    if not np.isfinite(features.data if sparse.issparse(features) else features).all():
        raise InputError(
            "The hidden states to probe contain NaN or infinite values, which half precision can "
            "cause. Run inference again with --dtype float32, or remove those trials."
        )


def load_stack(
    loaders: Sequence[Callable[[], Features]], labels: Labels, fit_count: int
) -> list[Features]:
    """Load the features of locations that are fitted together, onto a device if it is faster.

    `loaders` must be no longer than `choose_stack_size` allows.
    """
    stack: list[Features] = []
    for loader in loaders:
        check_finite_features(features := loader())
        # The first location decides: the free memory decreases as the others are copied.
        if is_tensor(stack[0]) if stack else choose_stack_size(features, labels, fit_count) > 1:
            features = features if sparse.issparse(features) else copy_to_device(features)
        stack.append(features)
    return stack


def choose_stack_size(features: Features, labels: Labels, fit_count: int) -> int:
    """Return the number of locations like `features` to fit together: more than 1 on a device."""
    if sparse.issparse(features):
        return 1
    rows_per_fit = prod(get_class_shape(labels, None))
    batch_size = min(fit_count, MAX_BATCH_ELEMENTS // (len(labels) * rows_per_fit) + 1)
    return count_device_capacity(features, batch_size * rows_per_fit) or 1


def fit_stack_in_batches(
    stack: Sequence[Features],
    labels: Labels,
    train_masks: Bools,
    c: float = DEFAULT_PROBE_C,
    class_count: int | None = None,
) -> Iterator[tuple[int, Ints, LogisticFits]]:
    """Yield (index in `stack`, column indices, fits) for `train_masks` with several classes."""
    masks, class_shape = np.ascontiguousarray(train_masks.T), get_class_shape(labels, class_count)
    # Without a signal, trials must tie instead of being ranked by rounding error.
    zero_tolerance = _ZERO_SCORE_TOLERANCE * min(c, 1)
    for indices in _group_locations(stack):
        locations = [stack[index] for index in indices]
        for columns in _split_fits(labels, masks, locations[0]):
            with limit_blas_threads():
                solutions = _fit_batch(locations, labels, masks[columns], c, class_shape)
            for index, (weights, intercepts, scores) in zip(indices, solutions, strict=True):
                is_zero = np.abs(scores).max(axis=-1) < zero_tolerance
                weights[is_zero], intercepts[is_zero], scores[is_zero] = 0, 0, 0
                yield index, columns, LogisticFits(weights.T, intercepts.T, scores.T)


def _group_locations(stack: Sequence[Features]) -> list[list[int]]:
    """Group the indices of adjacent tensors of one shape. Other features are fitted alone."""
    keys = [item.shape if is_tensor(item) else index for index, item in enumerate(stack)]
    return [[*indices] for _, indices in groupby(range(len(stack)), keys.__getitem__)]


def _split_fits(labels: Labels, masks: Bools, features: Features) -> Iterator[Ints]:
    """Yield batches of the fits that have several classes. The fits of a batch have the same."""
    class_sets = np.array([(masks & members).any(axis=1) for members in split_by_class(labels)]).T
    for class_set in np.unique(class_sets[class_sets.sum(axis=1) > 1], axis=0):
        indices = np.flatnonzero((class_sets == class_set).all(axis=1))
        element_count = len(indices) * len(labels) * (1 if is_binary(labels) else class_set.sum())
        batch_count = min(len(indices), element_count // MAX_BATCH_ELEMENTS + 1)
        # On the CPU, multinomial fits are solved one at a time.
        is_batched = is_binary(labels) or is_tensor(features)
        yield from np.array_split(indices, batch_count if is_batched else len(indices))


def _fit_batch(
    locations: Sequence[Any], labels: Labels, masks: Bools, c: float, class_shape: tuple[int, ...]
) -> list[Solutions]:
    """Return each location's solutions, with leading axes of fits and then `class_shape`."""
    solutions: list[Solutions] = []
    if is_tensor(locations[0]):
        # Another process may take the device's memory after the stack was sized.
        with suppress(get_namespace(locations[0]).OutOfMemoryError):
            solutions = fit_stacked(locations, labels, masks, c)
    if not solutions:
        fit = fit_sparse if sparse.issparse(locations[0]) else fit_dense
        solutions = [
            (fit_multinomial if class_shape else fit)(to_numpy(features), labels, masks, c)
            for features in locations
        ]
    if not class_shape:
        return solutions
    classes = np.unique(labels[masks[0]])
    return [_insert_absent_classes(solution, classes, *class_shape) for solution in solutions]


def _insert_absent_classes(solutions: Solutions, classes: Ints, class_count: int) -> Solutions:
    """Reshape rows for each fit and each of `classes` to (fits, class_count, ...)."""

    def expand(rows: Floats, fill_value: float) -> Floats:
        rows = rows.reshape(-1, len(classes), *rows.shape[1:])
        expanded = np.full((len(rows), class_count, *rows.shape[2:]), fill_value)
        expanded[:, classes] = rows
        return expanded

    weights, intercepts, scores = solutions
    return (
        expand(weights, 0.0),
        expand(intercepts, ABSENT_CLASS_SCORE),
        expand(scores, ABSENT_CLASS_SCORE),
    )


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread: numpy and scipy have separate pools, which contend for cores."""
    limit: AbstractContextManager[object] = _get_pool_controller().limit(limits=1, user_api="blas")
    return limit


@cache
def _get_pool_controller() -> ThreadpoolController:
    return ThreadpoolController()
