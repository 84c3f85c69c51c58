"""The partition of trials into cells: sets that every fit trains on or holds out together."""

import numpy as np
from scipy.sparse import csr_array

from yeasayer.core.arrays import Bools


def partition_trials(train_masks: Bools) -> tuple[csr_array, Bools]:
    """Return the (cells, trials) membership matrix, and `train_masks` with shape (fits, cells)."""
    patterns = np.packbits(train_masks, axis=0)
    order = np.lexsort(patterns)
    starts = np.flatnonzero(np.r_[True, np.diff(patterns[:, order]).any(axis=0)])
    membership = csr_array((np.ones(len(order)), order, np.r_[starts, len(order)]))
    return membership, train_masks[:, order[starts]]
