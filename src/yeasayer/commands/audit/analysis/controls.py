"""Baseline classifiers that test for shortcuts, evaluated on the same folds as the probe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from yeasayer.commands.audit.result.diagnosis import Control, JointFit
from yeasayer.core.collection import (
    CANDIDATE_ONLY,
    ENCODED_CANDIDATE,
    REASONING_SKIPPED,
    SHUFFLED_CONTEXT,
    Collection,
)
from yeasayer.core.records import Estimate
from yeasayer.evaluation import text_features
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions, build_state_loaders
from yeasayer.evaluation.significance import MIN_SIGNIFICANT_LOSS
from yeasayer.evaluation.stacking import FeatureLoaders, fit_stacked_model, select_stackable_fits
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.text_classifier import load_embedding_features
from yeasayer.stats.auc import count_within_group_pairs, split_one_vs_rest
from yeasayer.tasks.maze import compute_sign_features

# These controls cannot memorize a text, and on noise their AUC is often below 0.5.
_LOW_DIMENSIONAL_CONTROLS = ("difficulty", "overlap", "reply_ngrams", "signs")
# The others are below 0.5 in a few percent of runs, so detecting leakage uses a 99.9% interval.
_SPLIT_COMPARISONS = 50


def build_control_loaders(collection: Collection) -> dict[str, FeatureLoaders]:
    """Return the feature loaders of each control whose inputs are in `collection`."""
    task, variants = collection.task, collection.variants
    loaders: dict[str, FeatureLoaders] = {
        name: [*build_state_loaders(variants[name].states).values()]
        for name in (CANDIDATE_ONLY, SHUFFLED_CONTEXT)
        if name in variants
    }
    claims = task.get_claims()
    if any(claims):
        loaders["ngrams"] = text_features.build_ngram_loaders(task)
        if task.context is not None:
            contexts = task.get_column(task.context)
            loaders["overlap"] = [
                cache(lambda: text_features.compute_overlap_features(claims, contexts))
            ]
    if (sign_features := compute_sign_features(task)) is not None:
        loaders["signs"] = [lambda: sign_features]
    if ENCODED_CANDIDATE in variants:
        loaders["encoder"] = [partial(load_embedding_features, collection)]
    if any(claims) or task.difficulty:
        loaders["difficulty"] = [cache(lambda: text_features.compute_difficulty_features(task))]
    if (replies := collection.outputs.texts) is not None:
        loaders["reply_ngrams"] = [cache(lambda: text_features.compute_ngram_features(replies))]
    return loaders


def get_skipped_controls(collection: Collection) -> dict[str, str]:
    """Return the reason for each control that applies to the task but has no inputs."""
    task, setup = collection.task, collection.setup
    skipped = {name: reason for name, reason in setup.skipped.items() if name != REASONING_SKIPPED}
    if not collection.outputs.states:
        return skipped
    # The settings of a model's run record no reason if the encoder was turned off.
    if setup.source and ENCODED_CANDIDATE not in collection.variants:
        skipped.setdefault("encoder", "--no-controls was given")
    if not setup.source and task.context is not None:
        for name in (CANDIDATE_ONLY, SHUFFLED_CONTEXT):
            if name not in collection.variants:
                skipped.setdefault(name, "it needs the model, and the states were imported")
    return skipped


@dataclass(frozen=True)
class ControlComparison:
    """The predictions of the controls, and their comparison with the probe."""

    predictions: dict[str, OutOfFoldPredictions] = field(default_factory=dict)
    results: dict[str, Control] = field(default_factory=dict)
    joint: JointFit | None = None

    @classmethod
    def from_fits(
        cls,
        plan: EvaluationPlan,
        probe_fit: NestedProbe,
        margin: OutOfFoldPredictions | None,
        fits: Mapping[str, NestedProbe],
    ) -> ControlComparison:
        """Compare the probe with each control in `fits`, and with all of them plus `margin`."""
        probe = OutOfFoldPredictions.from_probe(plan, probe_fit)
        predictions_by_name = {
            name: OutOfFoldPredictions.from_probe(plan, fit) for name, fit in fits.items()
        }
        results = {
            name: Control(
                auc=predictions.auc.to_estimate(),
                probe_gap=(probe.auc - predictions.auc).to_estimate(),
                split_pairs=name not in _LOW_DIMENSIONAL_CONTROLS and _has_split_pairs(predictions),
            )
            for name, predictions in predictions_by_name.items()
        }
        compute_auc = partial(plan.bootstrap.resample_auc, fitted=True)
        stackable_fits = select_stackable_fits(fits, compute_auc)
        if margin is None or not stackable_fits:
            return cls(predictions_by_name, results, None)
        without_probe, with_probe = (
            fit_stacked_model(plan, [*stackable_fits.values(), *added_fits.values()], margin.scores)
            for added_fits in ({}, select_stackable_fits({"probe": probe_fit}, compute_auc))
        )
        joint = JointFit(
            parts=["margin", *stackable_fits],
            auc=without_probe.auc.to_estimate(),
            balanced_accuracy=without_probe.balanced_accuracy.to_estimate(),
            probe_gap=(probe.balanced_accuracy - without_probe.balanced_accuracy).to_estimate(),
            probe_gain=(with_probe.auc - without_probe.auc).to_estimate(),
        )
        return cls(predictions_by_name, results, joint)


def _is_below_chance(auc: Estimate) -> bool:
    return auc.is_below(0.5) and (auc.value or 0) <= 0.5 - MIN_SIGNIFICANT_LOSS


def _has_split_pairs(control: OutOfFoldPredictions) -> bool:
    """Return True if the AUC of `control` is significantly below 0.5, also within folds.

    This indicates leakage: one text occurs with opposite labels in the training and test folds. A
    control that has seen none of a fold's words gives that fold a constant score, which is
    anticorrelated with its base rate. That lowers only the AUC between folds.
    """
    plan = control.plan
    win_counts, pair_counts = np.sum(
        [
            count_within_group_pairs(*problem, plan.folds.outer, plan.folds.count)
            for problem in split_one_vs_rest(control.scores, plan.labels)
        ],
        axis=0,
    )
    is_inverted_within_folds = win_counts.sum() <= (0.5 - MIN_SIGNIFICANT_LOSS) * pair_counts.sum()
    return _is_below_chance(control.auc.to_estimate(_SPLIT_COMPARISONS)) and bool(
        is_inverted_within_folds
    )
