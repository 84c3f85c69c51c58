"""Evaluate each setting on held-out groups, against random controls and a fitted threshold."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import polars as pl
from pydantic import JsonValue

from yeasayer.commands.steer.analysis.directions import DirectionSet
from yeasayer.commands.steer.analysis.split import DataSplit
from yeasayer.commands.steer.result import (
    RANDOM_CONTROL_NAMES,
    SteeringEffect,
    SteeringGains,
    SteeringMetrics,
    SteeringOutcome,
    SteeringSetting,
    SteerResult,
)
from yeasayer.core.arrays import Floats
from yeasayer.core.outputs import LAST_INPUT, OutputBatch
from yeasayer.core.progress import Progress
from yeasayer.evaluation.offsets import Offset
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.rounding import describe_rounding
from yeasayer.evaluation.significance import MIN_SIGNIFICANT_LOSS
from yeasayer.evaluation.trial_keys import build_trial_keys

# A setting is flagged if the answer probability halves on more than this fraction of trials.
MAX_DEGRADED_FRACTION = 0.1


@dataclass(frozen=True)
class SteeringOutputs:
    """The inference outputs on the held-out split, and the directions from the training split."""

    training: DataSplit
    held_out: DataSplit
    directions: DirectionSet
    unsteered_outputs: OutputBatch
    steered_outputs: Mapping[SteeringSetting, OutputBatch]
    source: dict[str, JsonValue]


class _MarginEvaluation:
    def __init__(self, plan: EvaluationPlan, outputs: OutputBatch) -> None:
        assert outputs.margins is not None
        self.forced = OutOfFoldPredictions(plan, outputs.margins)
        self.repaired = OutOfFoldPredictions.from_tuned_threshold(plan, outputs.margins)
        self.scores = SteeringMetrics(
            offset_sd=Offset.from_predictions(self.forced).to_estimate(),
            margin_auc=self.forced.auc.to_estimate(),
            forced_accuracy=self.forced.balanced_accuracy.to_estimate(),
            repaired_accuracy=self.repaired.balanced_accuracy.to_estimate(),
        )

    def compute_gains(
        self,
        unsteered: _MarginEvaluation,
        random_controls: list[_MarginEvaluation],
        comparison_count: int,
    ) -> SteeringGains:
        auc, baseline_accuracy = self.forced.auc, unsteered.repaired.balanced_accuracy
        best_random_auc = max(
            (control.forced.auc for control in random_controls),
            key=lambda statistic: statistic.value,
            default=None,
        )
        return SteeringGains(
            auc=(auc - unsteered.forced.auc).to_estimate(comparison_count),
            auc_over_random=(auc - best_random_auc).to_estimate(comparison_count)
            if best_random_auc
            else None,
            forced=(self.forced.balanced_accuracy - baseline_accuracy).to_estimate(
                comparison_count
            ),
            repaired=(self.repaired.balanced_accuracy - baseline_accuracy).to_estimate(
                comparison_count
            ),
        )


def analyze_steering(run: SteeringOutputs, progress: Progress) -> SteerResult:
    task, plan, directions = run.held_out.task, run.held_out.evaluation_plan, run.directions
    unsteered, unsteered_probability = (
        _MarginEvaluation(plan, run.unsteered_outputs),
        _get_answer_probability(run.unsteered_outputs),
    )
    flags = {
        setting: _describe_probability_loss(_get_answer_probability(outputs), unsteered_probability)
        for setting, outputs in run.steered_outputs.items()
    }
    evaluations = {}
    with progress.track_stage("Measuring", len(flags)) as advance:
        for setting, flag in flags.items():
            if flag is None:
                evaluations[setting] = _MarginEvaluation(plan, run.steered_outputs[setting])
            advance(1)
    # Flagged settings count toward the multiplicity correction, because they were tested.
    compared_settings = {setting for setting in flags if setting.strength and not setting.draw}
    effects = []
    for setting, flag in flags.items():
        gains = None
        if setting in compared_settings and not flag:
            control_key = RANDOM_CONTROL_NAMES[setting.direction], setting.strength
            random_controls = [
                evaluation
                for control, evaluation in evaluations.items()
                if control[:2] == control_key
            ]
            gains = evaluations[setting].compute_gains(
                unsteered, random_controls, len(compared_settings)
            )
        effects.append(
            SteeringEffect(
                **setting._asdict(),
                answer_probability=float(
                    np.median(_get_answer_probability(run.steered_outputs[setting]))
                ),
                flag=flag,
                scores=None if flag else evaluations[setting].scores,
                gains=gains,
            )
        )
    outcome, best = _determine_outcome(effects)
    states = run.unsteered_outputs.arrays[LAST_INPUT]
    return SteerResult(
        outcome=outcome,
        best=best,
        trials=len(run.training.task.trials) + len(task.trials),
        groups=run.training.evaluation_plan.group_count + plan.group_count,
        held_out_trials=len(task.trials),
        held_out_groups=plan.group_count,
        layer=directions.layer,
        last_layer=states.shape[1] - 1,
        unit=directions.unit,
        heads=directions.heads,
        comparisons=len(compared_settings),
        unsteered=unsteered.scores,
        answer_probability=float(np.median(unsteered_probability)),
        probe_auc=OutOfFoldPredictions(
            plan, states.get_layer(directions.layer) @ directions.probe_weights
        ).auc.to_estimate(),
        effects=effects,
        skipped=directions.skipped,
        notes=[*task.notes, *directions.notes, *describe_rounding(run.source)],
        version=version("yeasayer"),
        task=task.name,
        prompt=task.prompt.template,
        system=task.prompt.system,
        source=run.source,
        seed=plan.seed,
    )


def build_steering_table(run: SteeringOutputs) -> pl.DataFrame:
    """Build a table with one row per setting and held-out trial."""
    trials = build_trial_keys(run.held_out.task)
    return pl.concat(
        trials.select(
            *(pl.lit(value).alias(name) for name, value in setting._asdict().items()),
            pl.all(),
            margin=pl.Series(outputs.margins),
            unsteered_margin=pl.Series(run.unsteered_outputs.margins),
            answer_probability=pl.Series(_get_answer_probability(outputs)),
        )
        for setting, outputs in run.steered_outputs.items()
    )


def _get_answer_probability(outputs: OutputBatch) -> Floats:
    probability = outputs.answer_probability
    assert probability is not None
    return probability


def _describe_probability_loss(steered: Floats, unsteered: Floats) -> str | None:
    degraded_fraction = (steered < unsteered / 2).mean()
    if degraded_fraction <= MAX_DEGRADED_FRACTION:
        return None
    return (
        f"The answers lose over half of their probability on {degraded_fraction:.0%} of the trials."
    )


def _determine_outcome(
    effects: list[SteeringEffect],
) -> tuple[SteeringOutcome, SteeringEffect | None]:
    """Classify the run. A threshold cannot change the AUC, so only an AUC gain exceeds one."""
    scored_effects = [(effect, effect.gains) for effect in effects if effect.gains]
    scored_effects.sort(key=lambda pair: -(pair[1].auc.value or 0))
    improved_effects = [
        (effect, gains) for effect, gains in scored_effects if gains.auc.is_above(0)
    ]
    for effect, gains in improved_effects:
        if gains.auc_over_random is None or gains.auc_over_random.is_above(0):
            return "better ranking", effect
    if improved_effects:
        return "not specific", improved_effects[0][0]
    if not scored_effects:
        return "inconclusive", None
    # ROC curves can cross, so an equal AUC does not rule out a significant gain in accuracy.
    is_gain_ruled_out = all(
        gains.auc.is_below(MIN_SIGNIFICANT_LOSS)
        and not gains.forced.is_above(0)
        and not gains.repaired.is_above(0)
        for _, gains in scored_effects
    )
    return "threshold only" if is_gain_ruled_out else "inconclusive", scored_effects[0][0]
