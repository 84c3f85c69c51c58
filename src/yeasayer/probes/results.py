"""The results of nested cross-validation."""

from dataclasses import dataclass
from typing import Any

from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.options import DEFAULT_PROBE_C


@dataclass(frozen=True)
class LinearProbe:
    """A probe fitted on all trials: true when `features @ weights + intercept > threshold`.

    With more than two classes, `weights`, `intercept` and the scores have a last axis of classes,
    and the verdict is the class with the highest score.
    """

    location_index: int
    weights: Floats
    intercept: Any
    """A float, or an array of shape (classes,)."""
    threshold: float
    held_out_scores: Floats
    """(trials,) inner held-out scores, which selected the location and the threshold."""
    c: float = DEFAULT_PROBE_C


@dataclass(frozen=True)
class NestedProbe:
    """With more than two classes, all scores are logits with a last axis of classes."""

    scores: Floats
    """(trials,) held-out log-odds, at the location that each trial's outer fold selected."""
    thresholds: Floats
    """(folds,)"""
    selected_locations: Ints
    """(folds,) location indices."""
    fold_scores: Floats
    """(trials, folds) at a fold's location: `scores` if held out, otherwise the inner scores."""
    location_scores: Floats | None
    """(locations, trials) held-out log-odds at every location, if `profile` was True."""
    final: LinearProbe
    effective_candidate_count: float
    """The effective number of locations and values of C that could have been selected."""
    selected_c: Floats
    """(folds,)"""
    alternative: NestedProbe | None = None
    """The same procedure with the locations of `select_alternative`, if that was given."""
