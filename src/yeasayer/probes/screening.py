"""Cross-validated ridge regressions, which rank locations far faster than multinomial fits do."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.learners import fit_standardizer
from yeasayer.probes.namespace import copy_to_device_of, get_namespace, to_numpy
from yeasayer.probes.stacked import copy_to_device, count_device_capacity

MAX_SCREENING_TRIALS = 1500
_RELATIVE_PENALTY = 0.1  # Relative to the mean squared norm of a row.
_RELATIVE_INTERCEPT_VARIANCE = 100


def sample_screening_trials(trial_count: int) -> Ints:
    """Return at most MAX_SCREENING_TRIALS sorted trial indices, chosen without the labels."""
    return np.sort(np.random.default_rng(0).permutation(trial_count)[:MAX_SCREENING_TRIALS])


def predict_held_out_classes(
    features: Floats | sparse.csr_array, classes: Ints, class_count: int, train_masks: Bools
) -> Iterator[Floats]:
    """Regress class indicators on each row of `train_masks`, and yield (trials, classes) scores.

    The scores of a fit's training trials are zero. All fits share one standardization and one
    inverse kernel, neither of which depends on a label.
    """
    if isinstance(features, np.ndarray):
        matrix = fit_standardizer(features)(features)
        matrix = copy_to_device(matrix) if count_device_capacity(matrix, 0) else matrix
        matrix = copy_to_device_of(matrix, matrix, get_namespace(matrix).float64)
        kernel = matrix @ matrix.T
    else:
        kernel = (features @ features.T).toarray().astype(np.float64)
    xp, scale = get_namespace(kernel), float(kernel.diagonal().mean())
    if not scale:
        yield from (np.zeros((len(classes), class_count)) for _ in train_masks)
        return
    kernel += _RELATIVE_INTERCEPT_VARIANCE * scale
    kernel[np.diag_indices(len(kernel))] += _RELATIVE_PENALTY * scale
    precision = xp.linalg.inv(kernel)
    targets = copy_to_device_of(kernel, np.eye(class_count)[classes])
    for mask, device_mask in zip(train_masks, copy_to_device_of(kernel, train_masks), strict=True):
        # The conditional mean of a Gaussian process, in terms of its precision matrix.
        rows, scores = precision[~device_mask], np.zeros(targets.shape)
        shifts = rows @ (targets * device_mask[:, None])
        scores[~mask] = -to_numpy(xp.linalg.solve(rows[:, ~device_mask], shifts))
        yield scores
