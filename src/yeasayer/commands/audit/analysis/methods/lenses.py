"""The logit lens and tuned lens, which predict the margin. Labels only select the layer."""

from statistics import mode

import numpy as np

from yeasayer.commands.audit.analysis.methods.context import (
    MethodContext,
    MethodOutput,
    MethodUnavailableError,
)
from yeasayer.core.arrays import Floats
from yeasayer.core.layers import get_layer_indices
from yeasayer.core.outputs import LAST_INPUT, LENS
from yeasayer.probes.learners import fit_standardizer
from yeasayer.probes.logistic import limit_blas_threads
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.folds import Folds

_PENALTY_PER_DIMENSION = 0.01


def run_logit_lens(context: MethodContext) -> MethodOutput:
    lens = context.collection.outputs.arrays.get(LENS)
    if lens is None:
        raise MethodUnavailableError(
            "The output head was not applied to each layer. `yeasayer audit MODEL TASK --methods "
            "logit_lens` does so on local weights, if the two answers differ in their first token."
        )
    return _select_best_layer(
        context, [lens.get_layer(layer)[:, 0] for layer in range(lens.shape[1])]
    )


def run_tuned_lens(context: MethodContext) -> MethodOutput:
    if context.margin is None:
        raise MethodUnavailableError("There are no margins to tune it toward. Add a margin column.")
    states, margins = context.collection.outputs.states[LAST_INPUT], context.margin.scores
    if len(get_layer_indices(states)) < states.shape[1]:
        raise MethodUnavailableError("It needs every layer. Leave out --layers.")
    layers = context.track_steps(states.shape[1])
    return _select_best_layer(
        context,
        [
            _predict_margins(states.get_layer(layer), margins, context.plan.folds)
            for layer in layers
        ],
    )


def _predict_margins(states: Floats, margins: Floats, folds: Folds) -> Floats:
    """Predict each centered margin from `states`, by ridge regression on the other folds."""
    from sklearn.linear_model import Ridge

    predictions = np.empty(len(margins))
    ridge = Ridge(_PENALTY_PER_DIMENSION * states.shape[1], fit_intercept=False)
    with limit_blas_threads():
        for train_mask in folds.train_mask.T:
            scaled_states = fit_standardizer(states[train_mask])(states)
            ridge.fit(scaled_states[train_mask], margins[train_mask] - margins[train_mask].mean())
            predictions[~train_mask] = ridge.predict(scaled_states[~train_mask])
    return predictions


def _select_best_layer(context: MethodContext, layer_scores: list[Floats]) -> MethodOutput:
    labels = context.plan.labels
    selected_layers = [
        int(
            np.argmax(
                [compute_auc(scores[train_mask], labels[train_mask]) for scores in layer_scores]
            )
        )
        for train_mask in context.plan.folds.train_mask.T
    ]
    return MethodOutput(
        context.pool_fold_scores(layer_scores[layer] for layer in selected_layers),
        f"layer {mode(selected_layers)}, last input token",
        layer_aucs=[compute_auc(scores, labels) for scores in layer_scores],
    )
