"""Generate a minimal foil for each proof, and validate it with a checker model."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from yeasayer.commands.foils.config import FoilsConfig
from yeasayer.commands.foils.result import FoilAttempt, FoilResult
from yeasayer.commands.foils.rubric import (
    FOIL_CHECKS,
    FoilCheck,
    build_foil_request,
    find_rejection_reason,
    normalize_typography,
)
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import Backend
from yeasayer.core.task import Task, Trial
from yeasayer.inference.plan import run_cached_inference
from yeasayer.inference.precision import select_precision
from yeasayer.stats.auc import compute_auc
from yeasayer.storage.run_context import RunContext
from yeasayer.tasks.reasoning_flow import build_entailment_task, build_instance_trial
from yeasayer.tasks.reasoning_flow.corpus import ProofInstance, read_corpus

FOIL_FAMILY = "minimal"
MIN_CHECKER_AUC = 0.7
# The threshold of a check is at least this quantile of the failing references' scores.
FAILING_SCORE_QUANTILE = 0.9


def generate_foils(
    writer: Backend,
    checker: Backend,
    corpus: str | Path | None,
    config: FoilsConfig,
    context: RunContext,
) -> tuple[FoilResult, Task]:
    """Return all attempts, and a task in which each accepted foil follows its true conclusion."""
    instances = _interleave_structures(read_corpus(corpus).instances, context.seed)[: config.limit]
    requests = [build_foil_request(instance) for instance in instances]
    # An unusable checker raises here, before any foil is generated.
    checker_metadata = checker.get_metadata(FOIL_CHECKS[0].build_request(instances[0], "It is."))
    select_precision(writer, [requests], context)
    replies = run_cached_inference(
        writer, context.directory, requests, context.progress, "Writing foils"
    ).table["text"]
    generated_foils = [
        (instance, normalize_typography(reply, instance.conclusion))
        for instance, reply in zip(instances, replies, strict=True)
    ]

    rejection_reasons = {
        instance.id: find_rejection_reason(instance, foil) for instance, foil in generated_foils
    }

    def select_unrejected_foils() -> list[tuple[ProofInstance, str]]:
        return [pair for pair in generated_foils if rejection_reasons[pair[0].id] is None]

    pending_foils = select_unrejected_foils()
    checker_auc = {}
    for check in FOIL_CHECKS if pending_foils else ():
        pass_mask, checker_auc[check.name] = _run_check(check, pending_foils, checker, context)
        for (instance, _), has_passed in zip(pending_foils, pass_mask, strict=True):
            if not has_passed and rejection_reasons[instance.id] is None:
                rejection_reasons[instance.id] = check.rejection_reason

    accepted_foils = select_unrejected_foils()
    result = FoilResult(
        writer=str(writer.get_metadata(requests[0])["model"]),
        checker=str(checker_metadata["model"]),
        instances=len(instances),
        accepted=len(accepted_foils),
        rejections=dict(Counter(filter(None, rejection_reasons.values())).most_common()),
        checked=len(pending_foils),
        checker_auc=checker_auc,
        attempts=[
            FoilAttempt(
                id=instance.id,
                conclusion=instance.conclusion,
                foil=foil,
                rejected=rejection_reasons[instance.id],
            )
            for instance, foil in generated_foils
        ],
    )
    trials = (trial for pair in accepted_foils for trial in _build_trial_pair(*pair, result))
    return result, build_entailment_task("minimal-foils", trials)


def _interleave_structures(instances: Sequence[ProofInstance], seed: int) -> list[ProofInstance]:
    """Shuffle `instances` round-robin by structure, so that a prefix covers the most structures."""
    instances_by_structure = defaultdict(list)
    for instance in random.Random(seed).sample(instances, len(instances)):
        instances_by_structure[instance.structure].append(instance)
    return list(filter(None, chain.from_iterable(zip_longest(*instances_by_structure.values()))))


def _run_check(
    check: FoilCheck,
    foils: Sequence[tuple[ProofInstance, str]],
    checker: Backend,
    context: RunContext,
) -> tuple[list[bool], float]:
    """Return the mask of the `foils` that pass, and the checker's AUC on the reference sentences.

    With a threshold of zero, a checker that always gives one answer would pass every foil or none.
    The threshold is therefore the midpoint of the median scores of the passing and the failing
    references, or the `FAILING_SCORE_QUANTILE` of the failing ones if that is higher.
    """
    requests = [
        check.build_request(instance, sentence)
        for instance, foil in foils
        for sentence in (foil, *check.build_references(instance))
    ]
    outputs = run_cached_inference(
        checker, context.directory, requests, context.progress, f"Checking {check.name}"
    )
    scores = np.asarray(outputs.margins) * (1 if check.passing_answer else -1)
    foil_scores, passing_scores, failing_scores = scores.reshape(-1, 3).T
    reference_auc = compute_auc(
        np.concatenate([passing_scores, failing_scores]), np.repeat([True, False], len(foils))
    )
    if reference_auc < MIN_CHECKER_AUC:
        raise InputError(
            f"The checker's AUC for {check.name} is {reference_auc:.2f} on {2 * len(foils):,} "
            f"sentences with known answers; the minimum is {MIN_CHECKER_AUC}. Set --checker to a "
            "stronger model. The generated foils are cached in the run directory."
        )
    midpoint = (np.median(passing_scores) + np.median(failing_scores)) / 2
    threshold = max(midpoint, np.quantile(failing_scores, FAILING_SCORE_QUANTILE, method="higher"))
    return (foil_scores > threshold).tolist(), reference_auc


def _build_trial_pair(instance: ProofInstance, foil: str, result: FoilResult) -> list[Trial]:
    """Return the trials of the true conclusion and of `foil`, each with its provenance."""
    positive = build_instance_trial(instance, instance.conclusion)
    negative = build_instance_trial(instance, foil, FOIL_FAMILY)
    corpus_provenance = {"written_by": "Reasoning-Flow", "labelled_by": "Reasoning-Flow"}
    model_provenance = {"written_by": result.writer, "labelled_by": result.checker}
    return [
        replace(positive, fields={**positive.fields, **corpus_provenance}),
        replace(negative, fields={**negative.fields, **model_provenance}),
    ]
