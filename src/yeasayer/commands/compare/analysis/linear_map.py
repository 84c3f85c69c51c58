"""Transfer a probe to another model's states with a linear map fitted without labels."""

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.probes.dense import NEAR_CONSTANT_TOLERANCE

# The ridge penalty per standardized dimension. Tuning it would leak labels.
RIDGE_PENALTY = 0.1


def predict_mapped_scores(states: Floats, scores: Floats, train_mask: Bools) -> Floats:
    """Return the probe's scores for the rows outside `train_mask`, computed from `states`.

    The map from `states` to the probe's input is a ridge regression on the training rows. The map
    and the probe are both linear, so their composition equals a regression on the probe's `scores`
    alone, which is much cheaper.
    """
    from sklearn.linear_model import Ridge

    train_states: Floats = states[train_mask].astype(np.float64)
    mean, sd = train_states.mean(axis=0), train_states.std(axis=0)
    keep_mask = sd > NEAR_CONSTANT_TOLERANCE * np.abs(mean)
    if not keep_mask.any():
        # The intercept differs between folds, and would appear to rank the trials.
        return np.zeros(np.count_nonzero(~train_mask))
    train_features, test_features = (
        (rows - mean)[:, keep_mask] / sd[keep_mask] for rows in (train_states, states[~train_mask])
    )
    ridge = Ridge(alpha=RIDGE_PENALTY * train_features.shape[1], solver="cholesky")
    return np.asarray(ridge.fit(train_features, scores[train_mask]).predict(test_features))


def sample_same_label_indices(labels: Bools, train_mask: Bools, rng: np.random.Generator) -> Ints:
    """Return row indices in which the training rows are permuted within each label."""
    indices = np.arange(len(labels))
    for class_mask in (train_mask & labels, train_mask & ~labels):
        indices[class_mask] = rng.permutation(indices[class_mask])
    return indices
