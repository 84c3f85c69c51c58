"""Synthetic hidden states that are as ill-conditioned as real ones."""

import numpy as np


def make_correlated_states(labels, groups, dimension_count, separation, seed=0):
    """Generate float32 states with a decaying spectrum, group effects and outlier dimensions.

    The class means differ by `separation` along one minor factor. Each group has a different mean
    and scale, so that holding out a group changes the curvature.
    """
    rng = np.random.default_rng(seed)
    group_count, factor_count = groups.max() + 1, min(max(dimension_count, 10), 1500)
    latent = rng.standard_normal((len(labels), factor_count))
    latent += 0.7 * rng.standard_normal((group_count, factor_count))[groups]
    latent *= rng.lognormal(0, 0.25, (group_count, 1))[groups]
    latent[:, 8] += separation * (labels - 0.5)
    latent *= np.arange(1, factor_count + 1) ** -0.75
    states = latent @ rng.standard_normal((factor_count, dimension_count))
    states += 3 * rng.standard_normal(dimension_count)
    states[:, ::240] = 50 * states[:, ::240] + 2000
    return states.astype(np.float32)
