"""The methods that require activations beyond those that a default audit captures."""

from functools import lru_cache, partial
from statistics import mode

import numpy as np

from yeasayer.commands.audit.analysis.methods.context import (
    MethodContext,
    MethodOutput,
    MethodUnavailableError,
)
from yeasayer.core.arrays import Floats, HiddenStates
from yeasayer.core.methods import PREFILLED_NEGATIVE, PREFILLED_POSITIVE
from yeasayer.core.outputs import HEADS, LAST_INPUT, LOGITS
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.contrast import fit_ccs
from yeasayer.probes.logistic import fit_logistic
from yeasayer.probes.nested import fit_nested_probe

MAX_LOGIT_COUNT = 500_000_000


def run_ccs(context: MethodContext) -> MethodOutput:
    """Run contrast-consistent search on the last layer's states after each answer."""
    answer_states = [
        _get_captured_array(context, variant, LAST_INPUT, "The states after each answer")
        for variant in (PREFILLED_POSITIVE, PREFILLED_NEGATIVE)
    ]
    last_layer = answer_states[0].shape[1] - 1
    pairs = np.stack([states.get_layer(last_layer) for states in answer_states], axis=1)
    predictions = context.predict_out_of_fold(
        partial(fit_ccs, seed=context.plan.seed), lambda _: pairs
    )
    return MethodOutput(predictions, f"layer {last_layer}, after each answer")


def run_heads(context: MethodContext) -> MethodOutput:
    """Fit a nested probe that selects one attention head."""
    head_count = context.collection.setup.source.get("attention_heads", 0)
    if head_count is None:
        raise MethodUnavailableError(
            "The heads of this family cannot be read. Those of Llama, Qwen3 or Gemma can."
        )
    activations, plan = (
        _get_captured_array(context, HEADS, HEADS, "The heads' outputs"),
        context.plan,
    )
    assert isinstance(head_count, int)
    load_block = lru_cache(maxsize=2)(activations.get_layer)

    def load_head(index: int) -> Floats:
        return np.ascontiguousarray(
            np.hsplit(load_block(index // head_count), head_count)[index % head_count]
        )

    loaders = [partial(load_head, index) for index in range(activations.shape[1] * head_count)]
    with context.progress.track_stage(f"Fitting {context.name}", len(loaders)) as advance:
        probe = fit_nested_probe(loaders, plan.labels, plan.folds, advance=lambda: advance(1))
    description = "block {}, head {}".format(
        *divmod(mode(probe.selected_locations.tolist()), head_count)
    )
    return MethodOutput(OutOfFoldPredictions.from_probe(plan, probe), description)


def run_first_logits(context: MethodContext) -> MethodOutput:
    """Fit a logistic regression on the logits of the first generated token."""
    activations, plan = (
        _get_captured_array(context, LOGITS, LOGITS, "The first token's logits"),
        context.plan,
    )
    vocab_size = activations.shape[2]
    if len(plan.labels) * vocab_size > MAX_LOGIT_COUNT:
        raise MethodUnavailableError(
            f"It holds at most {MAX_LOGIT_COUNT:,} logits in memory. Audit a sample with "
            f"--limit {MAX_LOGIT_COUNT // vocab_size}."
        )
    context.progress.log_message(f"Fitting {context.name} on {vocab_size:,} logits for each trial.")
    fits = fit_logistic(activations.get_layer(0), plan.labels, plan.folds.train_mask)
    return MethodOutput(context.pool_fold_scores(fits.scores.T), f"{vocab_size:,} logits")


def _get_captured_array(
    context: MethodContext, variant: str, array_name: str, description: str
) -> HiddenStates:
    if variant not in context.collection.variants:
        if position := context.collection.task.prompt.verdict_position:
            raise MethodUnavailableError(
                f"{description} were not read at the verdict, which is {position.describe()}."
            )
        raise MethodUnavailableError(
            f"{description} were not read. `yeasayer audit MODEL TASK --methods {context.name}` "
            "reads them from local weights; with an audit's own options and --out, it reuses the "
            "rest."
        )
    return context.collection.variants[variant].arrays[array_name]
