"""Fit the probe and its controls on the differences between the two sides of each pair."""

from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from yeasayer.commands.audit.analysis.probing import ProbeFits
from yeasayer.core.arrays import Floats
from yeasayer.core.collection import ENCODED_CANDIDATE, ENCODED_CONTEXT, Collection
from yeasayer.core.outputs import EMBEDDING
from yeasayer.core.pairs import combine_collection, get_pair_fields
from yeasayer.core.progress import Progress
from yeasayer.evaluation import text_features
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import build_state_loaders
from yeasayer.evaluation.stacking import FeatureLoaders
from yeasayer.probes.antisymmetric import fit_antisymmetric_probe
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.layer_selection import LayerSelector, build_sites
from yeasayer.repairs.pairs import evaluate_antisymmetric_probe


def fit_pair_probes(collection: Collection, plan: EvaluationPlan, progress: Progress) -> ProbeFits:
    state_loaders = build_state_loaders(combine_collection(collection).outputs.states)
    sites = build_sites([*state_loaders], collection)
    control_loaders = _build_control_loaders(collection)
    with progress.track_stage(
        "Fitting probes", len(state_loaders) + len(control_loaders)
    ) as advance:

        def fit_probe(loaders: FeatureLoaders, **options: Any) -> NestedProbe:
            return fit_antisymmetric_probe(
                loaders,
                plan.labels,
                plan.folds,
                c_values=plan.c_values,
                advance=lambda: advance(1),
                **options,
            )

        # The probe is fitted on each trial and its mirror image.
        selector = LayerSelector(sites, np.tile(plan.groups, 2))
        probe = fit_probe([*state_loaders.values()], profile=True, select_alternative=selector)
        controls = {name: fit_probe(loaders) for name, loaders in control_loaders.items()}
    assert probe.alternative is not None
    rung, repair = (evaluate_antisymmetric_probe(plan, fit) for fit in (probe, probe.alternative))
    return ProbeFits(state_loaders, probe, controls, None, rung, repair, sites)


def _build_control_loaders(collection: Collection) -> dict[str, FeatureLoaders]:
    """Return each control's features of the first text minus those of the second."""
    task, variants = collection.task, collection.variants
    if not (fields := get_pair_fields(task)):
        return {}
    first, second = map(task.get_column, fields)

    def load_ngrams() -> sparse.csr_array:
        features = text_features.compute_ngram_features(first + second)
        return features[: len(first)] - features[len(first) :]

    def compute_lengths(texts: list[str]) -> Floats:
        return np.log1p([(len(text), len(text_features.split_words(text))) for text in texts])

    lengths = compute_lengths(first) - compute_lengths(second)
    loaders: dict[str, FeatureLoaders] = {
        "ngrams": [cache(load_ngrams)],
        "difficulty": [lambda: lengths],
    }
    if shared_fields := [name for name in task.prompt.columns if name not in fields]:
        rows = (trial.fields for trial in task.trials)
        contexts = text_features.join_fields(rows, shared_fields, task.prompt.messages)
        overlaps = [
            text_features.compute_overlap_features(texts, contexts) for texts in (first, second)
        ]
        loaders["overlap"] = [lambda: overlaps[0] - overlaps[1]]
    if ENCODED_CANDIDATE in variants:
        embeddings = [
            variants[name].arrays[EMBEDDING].get_layer(0)
            for name in (ENCODED_CANDIDATE, ENCODED_CONTEXT)
        ]
        loaders["encoder"] = [lambda: embeddings[0] - embeddings[1]]
    return loaders
