"""Select the shallowest probe location that is about as good as the best, from inner scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.core.classifiers import CLASSIFIER_LABELS
from yeasayer.core.collection import Collection
from yeasayer.core.layers import EARLY_EXIT
from yeasayer.core.outputs import ANSWER, LAST_INPUT
from yeasayer.core.records import ProbeLocation
from yeasayer.probes.nested import InnerValidation
from yeasayer.repairs.results import ProbeSite
from yeasayer.repairs.selection import MIN_TOLERANCE, linearize_balanced_accuracy
from yeasayer.stats.selection import compute_auc_influences

# A location is about as good as the best if it loses at most one paired standard error of AUC and
# of balanced accuracy, clipped to this range. With few labels, a standard error is a real loss.
# With many, it is smaller than any difference that is worth more layers.
LOSS_TOLERANCE_RANGE = (0.005, MIN_TOLERANCE)

type _FoldMetrics = dict[int, list[tuple[float, Floats]]]


def can_exit_early(collection: Collection) -> bool:
    """Return False if tokens are generated before the states, or the model cannot be truncated."""
    setup = collection.setup
    generates_first = setup.reasoning_tokens or collection.task.prompt.verdict_position
    can_truncate = setup.source.get(EARLY_EXIT, CLASSIFIER_LABELS not in setup.source)
    return bool(can_truncate and not generates_first)


def build_sites(locations: Sequence[ProbeLocation], collection: Collection) -> list[ProbeSite]:
    """Return `locations`, each with the fraction of the model's layers that a judge runs for it."""
    last_layer = max(location.layer for location in locations)
    can_exit = last_layer > 0 and can_exit_early(collection)
    return [
        ProbeSite(
            **dict(location),
            cost=location.layer / last_layer if can_exit and location.position != ANSWER else 1,
        )
        for location in locations
    ]


def compute_untuned_correct(scores: Floats, labels: Labels) -> Bools:
    """Return whether the sign of each score, or its highest logit, gives the label."""
    return np.asarray((scores > 0 if scores.ndim == 1 else scores.argmax(axis=1)) == labels)


@dataclass(frozen=True)
class LayerSelector:
    """Selects the cheapest location that is about as good as the best in each training set.

    Attributes:
        sites: The locations, with their costs.
        groups: (trials,) the clusters of the standard errors.
    """

    sites: Sequence[ProbeSite]
    groups: Ints

    def __call__(self, validation: InnerValidation) -> Ints:
        """Return a location index for each of `validation.train_masks`."""
        best, aucs = validation.best_locations, validation.aucs
        if all(site.cost == 1 for site in self.sites):
            return best
        # At equal cost, the last input token needs neither pooling nor a generated token.
        keys = [(site.cost, site.position != LAST_INPUT) for site in self.sites]
        ranks = np.unique(keys, axis=0, return_inverse=True)[1]
        references: _FoldMetrics = {}
        for location in np.unique(best).tolist():
            references |= self._linearize_metrics(validation, location, best == location)
        min_aucs = aucs[best, np.arange(len(best))] - LOSS_TOLERANCE_RANGE[1]
        selected = best.copy()
        for location in np.argsort(ranks, stable=True).tolist():
            is_open = (selected == best) & (ranks[location] < ranks[best])
            fold_mask = is_open & (aucs[location] >= min_aucs)
            if not fold_mask.any():
                continue
            for fold, metrics in self._linearize_metrics(validation, location, fold_mask).items():
                if all(map(_is_about_as_good, metrics, references[fold], strict=True)):
                    selected[fold] = location
        return selected

    def _linearize_metrics(
        self, validation: InnerValidation, location: int, fold_mask: Bools
    ) -> _FoldMetrics:
        """Return, by fold, the AUC and the balanced accuracy, each with its groups' influences."""
        scores, groups = validation.load_scores(location), self.groups[validation.trial_indices]
        metrics_by_fold: _FoldMetrics = {}
        for fold in np.flatnonzero(fold_mask).tolist():
            mask = validation.train_masks[fold]
            fold_scores, labels = scores[fold, mask], validation.labels[mask]
            metrics = (
                compute_auc_influences(fold_scores, labels),
                linearize_balanced_accuracy(compute_untuned_correct(fold_scores, labels), labels),
            )
            metrics_by_fold[fold] = [
                (value, np.bincount(groups[mask], influences)) for value, influences in metrics
            ]
        return metrics_by_fold


def _is_about_as_good(metric: tuple[float, Floats], reference: tuple[float, Floats]) -> bool:
    standard_error = np.linalg.norm(reference[1] - metric[1])
    return bool(reference[0] - metric[0] <= np.clip(standard_error, *LOSS_TOLERANCE_RANGE))
