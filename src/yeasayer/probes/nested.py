"""Nested cross-validation of probes: each training set selects a location, C and threshold."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain

import numpy as np
from joblib import cpu_count

from yeasayer.core.arrays import Bools, Floats, Ints, Labels
from yeasayer.core.options import DEFAULT_PROBE_C
from yeasayer.probes.caching import cache_fits
from yeasayer.probes.device import create_thread_pool
from yeasayer.probes.fit_plan import CandidateResult, FitPlan, FitSpec
from yeasayer.probes.logistic import (
    MAX_BATCH_ELEMENTS,
    Features,
    choose_stack_size,
    limit_blas_threads,
    load_stack,
)
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.folds import Folds
from yeasayer.stats.selection import estimate_effective_candidate_count
from yeasayer.stats.thresholds import fit_threshold

# Of the locations within this AUC of the best, the first is selected, so rounding cannot decide.
AUC_TIE_TOLERANCE = 1e-4
_MEMORY_BUDGET_BYTES = 1_200_000_000
# With a smaller feature matrix, threads only contend for the GIL.
_MIN_PARALLEL_ELEMENTS = 50_000


@dataclass(frozen=True)
class InnerValidation:
    """What each training set knows about the locations. The last "fold" holds out no trial."""

    trial_indices: Ints
    """(rows,) the trials that were cross-validated."""
    labels: Labels
    """(rows,)"""
    train_masks: Bools
    """(folds, rows)"""
    aucs: Floats
    """(locations, folds)"""
    best_locations: Ints
    """(folds,)"""
    load_scores: Callable[[int], Floats]
    """Returns a location's (folds, rows) inner scores, which are valid within `train_masks`."""


type LocationSelector = Callable[[InnerValidation], Ints]


@cache_fits
def fit_nested_probe(
    loaders: Sequence[Callable[[], Features]],
    labels: Labels,
    folds: Folds,
    *,
    class_count: int | None = None,
    c_values: Sequence[float] = (DEFAULT_PROBE_C,),
    profile: bool = False,
    select_alternative: LocationSelector | None = None,
    advance: Callable[[], None] = lambda: None,
) -> NestedProbe:
    """Fit probes at each location, and compute a held-out score for every trial.

    Each of `loaders` returns the (trials, dimensions) features of one location. They run on
    worker threads, and may run more than once. `advance` is called once for each location, on the
    caller's thread. Every outer training set must have two classes. Each of them selects the
    location and the value among `c_values` by inner cross-validation. `class_count` is needed only
    if the last of more than two classes may have no label. `select_alternative` makes a second
    selection from the same inner scores, and does not affect the first.
    """
    plan = FitPlan(labels, folds, class_count)
    c_values = sorted(c_values)  # A tie then selects the strongest penalty.
    if plan.class_shape:
        return _fit_screened_probe(loaders, plan, c_values, profile, select_alternative, advance)
    worker_count, stacks = _schedule_locations(loaders, labels, len(plan.inner + plan.outer))
    # Outer fits are batched with the inner ones for a single candidate, which is always selected,
    # and on a device, where a second round would cost more than the unused fits.
    fits_all_outer = profile or len(loaders) * len(c_values) == 1 or len(stacks[0]) > 1
    initial_specs = plan.inner + plan.outer if fits_all_outer else plan.inner
    results = [
        [CandidateResult(c, np.zeros(plan.train_masks.shape)) for c in c_values] for _ in loaders
    ]
    candidates = [*chain.from_iterable(results)]

    def compute_inner_aucs(locations: Sequence[int]) -> list[list[list[float]]]:
        stack = load_stack([loaders[index] for index in locations], labels, len(initial_specs))
        for stack_results in zip(*(results[location] for location in locations), strict=True):
            plan.run_fits(initial_specs, stack, stack_results)
        return [
            [
                [compute_auc(*pair) for pair in plan.iterate_training_sets(result.scores)]
                for result in results[location]
            ]
            for location in locations
        ]

    def fit_outer_folds(indices: Ints, index: int) -> None:
        specs = [plan.outer[fold] for fold in np.flatnonzero(indices == index)]
        stack = load_stack([loaders[index // len(c_values)]], labels, len(specs))
        plan.run_fits(specs, stack, [candidates[index]])

    def load_location_scores(location: int) -> Floats:
        return plan.gather_scores([results[location][index] for index in c_indices[location]])

    def build_probe(indices: Ints) -> NestedProbe:
        """Return the probe for which each fold selects its candidate in `indices`."""
        if not fits_all_outer:
            list(pool.map(partial(fit_outer_folds, indices), np.unique(indices)))
        selected = [candidates[index] for index in indices]
        scores = plan.gather_scores(selected)
        thresholds = np.array([fit_threshold(*pair) for pair in plan.iterate_training_sets(scores)])
        return plan.build_probe(
            indices // len(c_values), selected, scores, thresholds, candidate_count
        )

    with limit_blas_threads(), create_thread_pool(worker_count) as pool:
        aucs = []
        for location_aucs in chain.from_iterable(pool.map(compute_inner_aucs, stacks)):
            aucs.append(np.array(location_aucs))
            advance()
        candidate_count = estimate_effective_candidate_count(
            np.array([result.scores[-1] for result in candidates]), labels
        )
        best_indices, c_indices = (
            select_best(np.concatenate(aucs)),
            np.array([*map(select_best, aucs)]),
        )
        probe, best_locations = build_probe(best_indices), best_indices // len(c_values)
        if select_alternative is not None:
            validation = InnerValidation(
                np.arange(len(labels)),
                labels,
                plan.train_masks,
                np.max(aucs, axis=1),
                best_locations,
                load_location_scores,
            )
            locations = select_alternative(validation)
            indices = locations * len(c_values) + c_indices[locations, np.arange(len(locations))]
            indices = np.where(locations == best_locations, best_indices, indices)
            probe = replace(probe, alternative=build_probe(indices))
    if not profile:
        return probe
    location_scores = [
        plan.select_held_out(load_location_scores(location)) for location in range(len(loaders))
    ]
    return replace(probe, location_scores=np.array(location_scores))


def _fit_screened_probe(
    loaders: Sequence[Callable[[], Features]],
    plan: FitPlan,
    c_values: Sequence[float],
    profile: bool,
    select_alternative: LocationSelector | None,
    advance: Callable[[], None],
) -> NestedProbe:
    """Select each fold's location with ridge regressions, and then its C with multinomial fits."""
    shape = plan.train_masks.shape + plan.class_shape
    worker_count, stacks = _schedule_locations(loaders, plan.labels, len(plan.outer))

    def screen_location(location: int) -> tuple[list[float], Floats]:
        """Return each outer fold's inner AUC, and the last fold's scores."""
        scores = plan.screen_features(loaders[location]())
        aucs = [compute_auc(scores[fold, mask], labels[mask]) for fold, mask in enumerate(masks)]
        return aucs, scores[-1].copy()

    def fit_folds(locations: Ints, folds: Ints) -> dict[int, CandidateResult]:
        """Select the C of each of `folds` at its location, and fit it there."""
        results = [CandidateResult(c, np.zeros(shape)) for c in c_values]

        def fit_location(location: int) -> dict[int, CandidateResult]:
            stack = load_stack([loaders[location]], plan.labels, len(plan.inner))
            location_folds = folds[locations[folds] == location]
            specs = plan.select_inner_specs(np.isin(np.arange(len(locations)), location_folds))
            for result in results:
                plan.run_fits(specs, stack, [result])
            selected = {}
            for fold in location_folds.tolist():
                mask = plan.train_masks[fold]
                aucs = [compute_auc(item.scores[fold, mask], plan.labels[mask]) for item in results]
                selected[fold] = results[int(select_best(np.array(aucs)))]
                plan.run_fits([plan.outer[fold]], stack, [selected[fold]])
            return selected

        # Threads write to separate folds of `results`.
        return dict(ChainMap(*pool.map(fit_location, np.unique(locations[folds]))))

    def build_probe(locations: Ints, results: dict[int, CandidateResult]) -> NestedProbe:
        selected = [results[fold] for fold in range(len(locations))]
        scores = np.array([result.scores[fold] for fold, result in enumerate(selected)])
        thresholds = np.zeros(len(locations))
        return plan.build_probe(
            locations, selected, scores, thresholds, candidate_count * len(c_values)
        )

    def compute_location_scores(locations: Sequence[int]) -> Sequence[Floats | None]:
        """Return the held-out scores at `locations`, with each fold's selected C, if `profile`."""
        if not profile:
            return [None] * len(locations)
        stack = load_stack([loaders[index] for index in locations], plan.labels, len(plan.outer))
        # The folds hold out different trials, so they all write to one row of scores.
        scores = np.zeros((len(locations), 1, *shape[1:]), np.float32)
        for c in c_values:
            specs = [
                FitSpec(mask, [(0, ~mask)])
                for fold, mask in enumerate(plan.train_masks[:-1])
                if best_results[fold].c == c and {*locations} != {best_locations[fold]}
            ]
            if specs:
                plan.run_fits(specs, stack, [CandidateResult(c, row) for row in scores])
        for fold, mask in enumerate(plan.train_masks[:-1]):
            if (location := best_locations[fold]) in locations:
                scores[locations.index(location), 0, ~mask] = best_results[fold].scores[fold, ~mask]
        return [*scores[:, 0]]

    rows = plan.screening_trials
    labels, masks = plan.labels[rows], plan.train_masks[:, rows]
    best_locations: Ints = np.zeros(len(plan.outer), dtype=np.int64)
    locations, candidate_count = best_locations, 1.0
    with limit_blas_threads(), create_thread_pool(worker_count) as pool:
        if len(loaders) > 1:
            aucs, final_scores = zip(*pool.map(screen_location, range(len(loaders))), strict=True)
            locations = best_locations = select_best(np.array(aucs))
            candidate_count = estimate_effective_candidate_count(np.array(final_scores), labels)
            if select_alternative is not None:
                # Keeping every location's scores would take gigabytes; few are screened again.
                validation = InnerValidation(
                    rows,
                    labels,
                    masks,
                    np.array(aucs),
                    best_locations,
                    lambda location: plan.screen_features(loaders[location]()),
                )
                locations = select_alternative(validation)
        best_results = fit_folds(best_locations, np.arange(len(best_locations)))
        probe = build_probe(best_locations, best_results)
        if select_alternative is not None:
            results = fit_folds(locations, np.flatnonzero(locations != best_locations))
            probe = replace(probe, alternative=build_probe(locations, best_results | results))
        location_scores = []
        for scores in chain.from_iterable(pool.map(compute_location_scores, stacks)):
            location_scores.append(scores)
            advance()
    return replace(probe, location_scores=np.array(location_scores)) if profile else probe


def select_best(aucs: Floats) -> Ints:
    """Return the index of the best candidate in each column of (candidates, folds) `aucs`."""
    return np.asarray(np.argmax(aucs >= aucs.max(axis=0) - AUC_TIE_TOLERANCE, axis=0))


def _schedule_locations(
    loaders: Sequence[Callable[[], Features]], labels: Labels, fit_count: int
) -> tuple[int, list[tuple[int, ...]]]:
    """Return the number of threads, and the stacks of locations that are fitted together."""
    if len(loaders) == 1:
        return 1, [(0,)]
    features = loaders[0]()
    stack_size = choose_stack_size(features, labels, fit_count)
    stacks = [*batched(range(len(loaders)), stack_size, strict=False)]
    # One stack may fill the device's memory.
    return 1 if stack_size > 1 else _choose_worker_count(features, fit_count), stacks


def _choose_worker_count(features: Features, fit_count: int) -> int:
    """Use one thread for each core, within the memory budget for matrices like `features`."""
    trial_count, dimension_count = features.shape
    if features.size < _MIN_PARALLEL_ELEMENTS:
        return 1
    # Copies of the features, the Hessians, and the solver's vectors for each fit.
    element_count = 6 * features.size + 8 * min(trial_count, dimension_count) ** 2
    element_count += 16 * min(trial_count * fit_count, MAX_BATCH_ELEMENTS)
    element_count += 16 * dimension_count * fit_count
    return max(1, min(int(cpu_count()), _MEMORY_BUDGET_BYTES // (4 * element_count)))
