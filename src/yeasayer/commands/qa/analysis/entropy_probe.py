"""A probe trained on each question's semantic entropy, without correctness labels."""

from dataclasses import replace

import numpy as np

from yeasayer.core.arrays import Floats
from yeasayer.evaluation.stacking import FeatureLoaders
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.folds import Folds


def find_best_split(values: Floats) -> float:
    """Return the largest value of the lower part, for the split with the least squared error."""

    def compute_squared_error(split: float) -> float:
        return float(
            sum(
                len(part) * part.var() for part in (values[values <= split], values[values > split])
            )
        )

    return float(min(np.unique(values)[:-1].tolist(), key=compute_squared_error, default=values[0]))


def fit_entropy_probe(
    feature_loaders: FeatureLoaders, entropy: Floats, folds: Folds
) -> NestedProbe | None:
    """Fit held-out log-odds of low entropy. Return None if `entropy` varies too little."""
    # Each fold binarizes at the split of its training questions. Rounding lets most folds share one
    # fit.
    entropy = entropy.round(1)
    splits = [find_best_split(entropy[train_mask]) for train_mask in folds.train_mask.T]
    if not all(folds.can_train(entropy <= split) for split in splits):
        return None
    fits = {
        split: fit_nested_probe(feature_loaders, entropy <= split, folds) for split in set(splits)
    }
    fits_by_fold = [*enumerate(fits[split] for split in splits)]
    fold_scores = np.column_stack([fit.fold_scores[:, fold] for fold, fit in fits_by_fold])
    return replace(
        fits[splits[0]],
        scores=fold_scores[np.arange(len(entropy)), folds.outer],
        fold_scores=fold_scores,
        selected_locations=np.array([fit.selected_locations[fold] for fold, fit in fits_by_fold]),
    )
