"""The probe's layer profile, its alignment with the readout, and its transfer."""

import numpy as np

from yeasayer.commands.audit.analysis.ladder import LadderPredictions
from yeasayer.commands.audit.analysis.probing import ProbeFits
from yeasayer.commands.audit.result.probe import (
    LocationProfile,
    ProbeDetails,
    ProbeOnErrors,
    Transfer,
)
from yeasayer.core.outputs import LAST_INPUT, LENS, READOUT, OutputBatch
from yeasayer.core.task import Task
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.scores import compute_plan_auc
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.layer_selection import compute_untuned_correct
from yeasayer.stats.auc import compute_auc
from yeasayer.stats.moments import compute_cosine_similarity, compute_d_prime
from yeasayer.stats.thresholds import compute_balanced_accuracy


def describe_probe(
    outputs: OutputBatch,
    probe_fits: ProbeFits,
    rungs: LadderPredictions,
    transfer: list[Transfer],
) -> ProbeDetails:
    fit, locations = probe_fits.probe, [*probe_fits.state_loaders]
    assert rungs.probe is not None and fit.location_scores is not None and fit.alternative
    labels, gain = rungs.probe.plan.labels, rungs.probe_gain
    has_margins = outputs.margins is not None
    lens = outputs.arrays.get(LENS) if has_margins else None
    profile = [
        LocationProfile(
            position=location.position,
            layer=location.layer,
            probe_auc=compute_plan_auc(rungs.probe.plan, scores),
            lens_auc=compute_auc(lens.get_layer(location.layer)[:, 0], labels)
            if lens is not None and location.position == LAST_INPUT
            else None,
            folds=int((fit.selected_locations == index).sum()),
            balanced_accuracy=compute_balanced_accuracy(
                compute_untuned_correct(scores, labels), labels
            ),
            cost=probe_fits.sites[index].cost,
            exported_folds=int((fit.alternative.selected_locations == index).sum()),
        )
        for index, (location, scores) in enumerate(zip(locations, fit.location_scores, strict=True))
    ]
    return ProbeDetails(
        site=locations[fit.final.location_index],
        profile=profile,
        non_nested_auc=max(row.probe_auc for row in profile),
        effective_sites=fit.effective_candidate_count,
        d_prime=compute_d_prime(fit.scores, labels) if fit.scores.ndim == 1 else None,
        readout_cosine=_compute_readout_cosine(outputs, rungs.probe.plan) if has_margins else None,
        gain_not_positive=gain.compute_one_sided_p_value() if gain else None,
        on_errors=_evaluate_on_errors(rungs.probe, rungs.baseline),
        transfer=transfer,
        c_values=rungs.probe.plan.c_values,
        c=fit.final.c,
        threshold=fit.final.threshold if fit.scores.ndim == 1 else None,
    )


def describe_transfer(task: Task, rungs: LadderPredictions, fit: NestedProbe) -> list[Transfer]:
    assert task.transfer is not None and rungs.probe is not None
    transferred = OutOfFoldPredictions(rungs.probe.plan, fit.scores, fitted=True)
    column = np.array(task.get_column(task.transfer))
    return [
        Transfer(
            column=task.transfer,
            value=value,
            trials=int(row_mask.sum()),
            margin_auc=rungs.forced.compute_auc(row_mask).to_estimate() if rungs.forced else None,
            probe_auc=rungs.probe.compute_auc(row_mask).to_estimate(),
            transferred_auc=transferred.compute_auc(row_mask).to_estimate(),
        )
        for value in np.unique(column).tolist()
        for row_mask in [column == value]
    ]


def _compute_readout_cosine(outputs: OutputBatch, plan: EvaluationPlan) -> float | None:
    if READOUT not in outputs.arrays:
        return None
    states = outputs.arrays[LAST_INPUT]
    last_layer = states.get_layer(states.shape[1] - 1)
    mean_difference = last_layer[plan.labels].mean(axis=0) - last_layer[~plan.labels].mean(axis=0)
    return compute_cosine_similarity(
        mean_difference, outputs.arrays[READOUT].get_layer(0).mean(axis=0)
    )


def _evaluate_on_errors(
    probe: OutOfFoldPredictions, baseline: OutOfFoldPredictions | None
) -> ProbeOnErrors | None:
    if baseline is None or baseline.correct.all():
        return None
    error_mask = ~baseline.correct
    return ProbeOnErrors(
        trials=int(error_mask.sum()),
        accuracy=probe.plan.bootstrap.resample_fraction(
            probe.correct, fitted=True, rows=error_mask
        ).to_estimate(),
        auc=probe.compute_auc(error_mask).to_estimate(),
    )
