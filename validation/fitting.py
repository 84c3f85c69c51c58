"""Build an audit's ladder from arrays, without its other sections."""

from collections.abc import Callable

from yeasayer.commands.audit.analysis.ladder import LadderPredictions
from yeasayer.core.arrays import Floats
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import NestedProbe


def build_layer_loaders(states: Floats) -> list[Callable[[], Floats]]:
    return [layer.copy for layer in states.transpose(1, 0, 2)]


def fit_probe(plan: EvaluationPlan, states: Floats) -> NestedProbe:
    return fit_nested_probe(build_layer_loaders(states), plan.labels, plan.folds)


def build_ladder_predictions(
    plan: EvaluationPlan, replies: Floats, margins: Floats, fit: NestedProbe | None
) -> LadderPredictions:
    return LadderPredictions(
        OutOfFoldPredictions(plan, replies),
        OutOfFoldPredictions(plan, margins),
        OutOfFoldPredictions.from_tuned_threshold(plan, margins),
        fit and OutOfFoldPredictions.from_probe(plan, fit),
    )
