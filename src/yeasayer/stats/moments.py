"""Descriptive statistics of scores: offset, class separation and correlation."""

import numpy as np
import polars as pl

from yeasayer.core.arrays import Bools, Floats


def compute_margin_offset(margins: Floats, labels: Bools) -> float | None:
    """Compute the class-balanced mean margin in total standard deviations; None if constant."""
    weights = np.where(labels, 1 / labels.sum(), 1 / (~labels).sum())
    mean = np.average(margins, weights=weights)
    std = np.sqrt(np.average((margins - mean) ** 2, weights=weights))
    return float(mean / std) if np.ptp(margins) > 0 else None


def compute_d_prime(scores: Floats, labels: Bools) -> float | None:
    """Compute the difference of the class means in within-class standard deviations."""
    positives, negatives = scores[labels], scores[~labels]
    if not (np.ptp(positives) or np.ptp(negatives)):
        return None
    pooled_std = np.sqrt((positives.var() + negatives.var()) / 2)
    return float((positives.mean() - negatives.mean()) / pooled_std)


def compute_cosine_similarity(first: Floats, second: Floats) -> float | None:
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.clip(first @ second / norm_product, -1, 1)) if norm_product > 0 else None


def compute_ranks(values: Floats) -> Floats:
    """Rank `values` from 1, giving ties their mean rank."""
    return pl.Series(values).rank("average").to_numpy()


def compute_rank_correlation(first: Floats, second: Floats) -> float | None:
    """Compute Spearman's rho, or None if either input is constant."""
    mean_rank = (len(first) + 1) / 2
    return compute_cosine_similarity(
        compute_ranks(first) - mean_rank, compute_ranks(second) - mean_rank
    )
