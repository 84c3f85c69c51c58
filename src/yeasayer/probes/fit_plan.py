"""The inner and outer fits of nested cross-validation, and the assembly of their scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.probes.logistic import (
    Features,
    check_finite_features,
    fit_stack_in_batches,
    get_class_shape,
)
from yeasayer.probes.results import LinearProbe, NestedProbe
from yeasayer.probes.screening import predict_held_out_classes, sample_screening_trials
from yeasayer.stats.folds import Folds


@dataclass
class CandidateResult:
    c: float
    scores: Floats
    """(outer folds, trials) inner scores on a fold's training trials, outer scores on the rest."""
    weights: Floats = field(default_factory=lambda: np.zeros(0))
    intercept: Any = 0.0


@dataclass(frozen=True)
class FitSpec:
    train_mask: Bools
    destinations: list[tuple[int, Bools]]
    """Outer folds, each with the mask of the trials whose scores come from this fit."""


class FitPlan:
    """The inner and outer fits that each location needs."""

    def __init__(self, labels: Labels, folds: Folds, class_count: int | None) -> None:
        self.labels, self.class_count = labels, class_count
        self.class_shape = get_class_shape(labels, class_count)
        self.screening_trials = sample_screening_trials(len(labels))
        # The exported probe is an additional, last outer fold that holds out no trial.
        self.train_masks = np.vstack([folds.train_mask.T, np.ones(len(labels), dtype=bool)])
        self.outer = [FitSpec(mask, [(fold, ~mask)]) for fold, mask in enumerate(self.train_masks)]
        # Outer folds inside one inner fold have the same inner training set, which is fitted once.
        unique_specs: dict[bytes, FitSpec] = {}
        for validation_mask in folds.inner == np.unique(folds.inner)[:, None]:
            for fold, outer_mask in enumerate(self.train_masks):
                mask = outer_mask & ~validation_mask
                spec = unique_specs.setdefault(np.packbits(mask).tobytes(), FitSpec(mask, []))
                spec.destinations.append((fold, outer_mask & validation_mask))
        self.inner = list(unique_specs.values())

    def run_fits(
        self, specs: list[FitSpec], stack: Sequence[Features], results: Sequence[CandidateResult]
    ) -> None:
        """Fit `specs` at each location of `stack`, and write to its result. All have one C."""
        train_masks = np.array([spec.train_mask for spec in specs]).T
        batches = fit_stack_in_batches(
            stack, self.labels, train_masks, results[0].c, self.class_count
        )
        for stack_index, columns, fits in batches:
            result = results[stack_index]
            for index, column in enumerate(columns):
                for fold, mask in specs[column].destinations:
                    np.copyto(result.scores[fold].T, fits.scores[..., index].T, where=mask)
                if specs[column] is self.outer[-1]:
                    result.weights = fits.weights[..., index].copy()
                    intercept = fits.intercepts[..., index]
                    result.intercept = intercept.copy() if self.class_shape else float(intercept)

    def select_inner_specs(self, fold_mask: Bools) -> list[FitSpec]:
        """Return the inner fits of the outer folds in `fold_mask`, with only those destinations."""
        return [
            FitSpec(spec.train_mask, destinations)
            for spec in self.inner
            if (destinations := [pair for pair in spec.destinations if fold_mask[pair[0]]])
        ]

    def screen_features(self, features: Features) -> Floats:
        """Return (outer folds, screening trials, classes) inner scores of ridge regressions."""
        check_finite_features(features)
        rows, (class_count,) = self.screening_trials, self.class_shape
        labels, scores = self.labels[rows], np.zeros((len(self.outer), len(rows), class_count))
        train_masks = np.array([spec.train_mask[rows] for spec in self.inner])
        predictions = predict_held_out_classes(features[rows], labels, class_count, train_masks)
        for spec, held_out_scores in zip(self.inner, predictions, strict=True):
            for fold, mask in spec.destinations:
                np.copyto(scores[fold], held_out_scores, where=mask[rows, None])
        return scores

    def gather_scores(self, selected: Sequence[CandidateResult]) -> Floats:
        """Return each outer fold's scores from its `selected` candidate.

        C changes the scale of scores, and metrics pool the folds. If the folds differ in C, each is
        therefore scaled to the standard deviation of the last one's inner scores.
        """
        scores = np.array([result.scores[fold] for fold, result in enumerate(selected)])
        if len({result.c for result in selected}) > 1:
            stds = scores.std(axis=1, where=self.train_masks)
            is_scalable = (stds > 0) & (stds[-1] > 0)
            scores[is_scalable] *= stds[-1] / stds[is_scalable, None]
        return scores

    def select_held_out(self, scores: Floats) -> Floats:
        """Return each trial's entry of (outer folds, trials) `scores` in its held-out fold."""
        return np.asarray(scores[self.train_masks.argmin(axis=0), np.arange(len(self.labels))])

    def build_probe(
        self,
        locations: Ints,
        selected: Sequence[CandidateResult],
        scores: Floats,
        thresholds: Floats,
        candidate_count: float,
    ) -> NestedProbe:
        """Assemble a result. The sequences have one entry for each outer fold."""
        final = selected[-1]
        return NestedProbe(
            scores=self.select_held_out(scores),
            thresholds=thresholds[:-1],
            selected_locations=locations[:-1],
            fold_scores=scores[:-1].swapaxes(0, 1).copy(),
            location_scores=None,
            final=LinearProbe(
                location_index=int(locations[-1]),
                weights=final.weights,
                intercept=final.intercept,
                threshold=float(thresholds[-1]),
                held_out_scores=scores[-1],
                c=final.c,
            ),
            effective_candidate_count=candidate_count,
            selected_c=np.array([result.c for result in selected[:-1]]),
        )

    def iterate_training_sets(self, scores: Floats) -> Iterator[tuple[Floats, Labels]]:
        """Yield the scores and labels of each outer fold's training trials."""
        for fold, mask in enumerate(self.train_masks):
            yield scores[fold, mask], self.labels[mask]
