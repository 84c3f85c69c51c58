"""Analyze one collection. The result is a pure function of its outputs."""

from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import polars as pl

from yeasayer.commands.audit.analysis import breakdown, output_statistics
from yeasayer.commands.audit.analysis.classes import describe_classes
from yeasayer.commands.audit.analysis.controls import ControlComparison, get_skipped_controls
from yeasayer.commands.audit.analysis.elicitation import compare_with_zero_shot
from yeasayer.commands.audit.analysis.explanation import explain_result
from yeasayer.commands.audit.analysis.guarantee import certify_collection, get_certification
from yeasayer.commands.audit.analysis.hidden_knowledge import assess_hidden_knowledge
from yeasayer.commands.audit.analysis.ladder import (
    LadderPredictions,
    predict_replies,
    predict_unrepaired,
)
from yeasayer.commands.audit.analysis.methods.comparison import MethodComparison
from yeasayer.commands.audit.analysis.option_checks import check_analysis_options
from yeasayer.commands.audit.analysis.pairs.explanation import explain_pairs
from yeasayer.commands.audit.analysis.pairs.probing import fit_pair_probes
from yeasayer.commands.audit.analysis.pairs.repairs import evaluate_pair_repairs
from yeasayer.commands.audit.analysis.pairs.summary import build_pair_columns, summarize_pairs
from yeasayer.commands.audit.analysis.permutation_tests import (
    run_refitted_tests,
    run_unfitted_tests,
)
from yeasayer.commands.audit.analysis.probe_details import describe_probe, describe_transfer
from yeasayer.commands.audit.analysis.probing import ProbeFits
from yeasayer.commands.audit.analysis.recommendation import recommend_repair
from yeasayer.commands.audit.analysis.regime import classify_regime, rank_significant_losses
from yeasayer.commands.audit.analysis.repairs import evaluate_repairs
from yeasayer.commands.audit.analysis.trial_table import build_trial_table
from yeasayer.commands.audit.analysis.verdict_position import summarize_verdict_position
from yeasayer.commands.audit.result import AuditResult, Provenance
from yeasayer.core.collection import Collection
from yeasayer.core.configs import AnalysisConfig
from yeasayer.core.methods import resolve_methods
from yeasayer.core.options import Intervals, parse_c_values
from yeasayer.core.pairs import combine_collection
from yeasayer.core.progress import Progress
from yeasayer.core.repairs import RepairName
from yeasayer.evaluation.answer_mass import compute_answer_mass
from yeasayer.evaluation.pairs import predict_both_orders
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.evaluation.repair import predict_repaired
from yeasayer.evaluation.scores import compute_usable_scores
from yeasayer.repairs.evaluation import RepairEvaluation
from yeasayer.stats.bootstrap import RESAMPLE_COUNT
from yeasayer.stats.permutations import get_permutable_mask


@dataclass(frozen=True)
class Analysis:
    """An audit's result, with its per-trial table and the fitted models."""

    collection: Collection
    result: AuditResult
    trial_table: pl.DataFrame
    rungs: LadderPredictions
    probe_fits: ProbeFits | None
    repair_evaluations: dict[RepairName, RepairEvaluation]


def analyze_collection(
    collection: Collection, progress: Progress, config: AnalysisConfig = AnalysisConfig()
) -> Analysis:
    task, outputs = collection.task, collection.outputs
    check_analysis_options(task, config)
    plan = EvaluationPlan.from_task(task, collection.setup.seed, config.intervals)
    plan = replace(plan, c_values=parse_c_values(config.probe_c))
    mass, texts = compute_answer_mass(outputs), outputs.texts
    probe_fits = None
    if outputs.states and plan.can_fit and not (mass and mass.too_little):
        fit_probes = fit_pair_probes if task.pair else ProbeFits.from_collection
        probe_fits = fit_probes(collection, plan, progress)
    rungs = _evaluate_ladder(collection, plan, probe_fits)
    text, forced, margin, probe = rungs.text, rungs.forced, rungs.margin, rungs.probe
    is_binary = plan.class_count == 2

    controls, probe_details = ControlComparison(), None
    if probe_fits and probe:
        controls = ControlComparison.from_fits(plan, probe_fits.probe, margin, probe_fits.controls)
        transfer = (
            describe_transfer(task, rungs, probe_fits.transfer) if probe_fits.transfer else []
        )
        probe_details = describe_probe(
            combine_collection(collection).outputs, probe_fits, rungs, transfer
        )
    predictions_by_name = {
        name: predictions
        for name, predictions in (("margin", margin), ("probe", probe))
        if predictions
    } | controls.predictions
    methods = resolve_methods(config.methods)
    method_comparison = MethodComparison.from_estimators(
        methods, collection, plan, probe_fits, forced, progress
    )
    loaders = [*probe_fits.state_loaders.values()] if probe_fits else []
    mixed_group_count = len(np.unique(plan.groups[get_permutable_mask(plan.labels, plan.groups)]))

    hidden_knowledge = assess_hidden_knowledge(collection, controls if probe else None)
    evidence = rungs.build_evidence(controls.joint, hidden_knowledge)
    threshold = (
        output_statistics.describe_threshold(rungs.repaired)
        if rungs.repaired and is_binary and not task.pair
        else None
    )
    if task.pair:
        repairs, certified = evaluate_pair_repairs(collection, rungs, probe_fits, config)
    else:
        certified = certify_collection(collection, plan, probe_fits, config)
        repairs = evaluate_repairs(
            collection, rungs, probe_fits, threshold, certified, config, progress
        )
    result = AuditResult(
        regime=classify_regime(evidence),
        diagnosis="",
        next_step="",
        hidden_knowledge=hidden_knowledge,
        trials=len(task.trials),
        true_trials=int(plan.labels.sum()) if is_binary else None,
        label_names=task.label_names,
        groups=plan.group_count,
        single_class_groups=plan.group_count - mixed_group_count,
        offset_sd=output_statistics.compute_offset(forced) if forced else None,
        probe_gain=gain.to_estimate() if (gain := rungs.probe_gain) else None,
        ladder=rungs.to_ladder(),
        losses=evidence.losses,
        clear_losses=rank_significant_losses(evidence.losses),
        threshold=threshold,
        classes=describe_classes(collection, plan, rungs, repairs.evaluations.get("threshold")),
        repairs=repairs.record,
        recommendation=recommend_repair(repairs.record, repairs.evaluations, text),
        certification=get_certification(certified),
        controls=controls.results,
        skipped_controls=get_skipped_controls(collection),
        joint=controls.joint,
        methods=method_comparison.results,
        skipped_methods=method_comparison.skipped,
        replies=output_statistics.describe_replies(
            task, texts, text, forced, outputs.table["text_cut"].to_list()
        )
        if text and texts
        else None,
        answer_mass=mass,
        margins=output_statistics.describe_margins(outputs, forced)
        if forced and is_binary
        else None,
        probe=probe_details,
        elicitation=compare_with_zero_shot(collection, forced),
        verdict_position=summarize_verdict_position(collection, rungs),
        families=breakdown.compute_family_aucs(task, plan, predictions_by_name),
        by_group=breakdown.compute_group_aucs(task, plan, predictions_by_name),
        permutation_tests=run_unfitted_tests(plan, rungs)
        + run_refitted_tests(plan, rungs, loaders, config.refit_permutations, progress),
        worst_errors=breakdown.find_worst_errors(task, outputs, rungs),
        notes=[*task.notes],
        provenance=_build_provenance(collection, plan, config.intervals),
    )
    result = explain_result(result)
    method_predictions = {
        f"method_{name}": predictions for name, predictions in method_comparison.predictions.items()
    }
    table = build_trial_table(collection, plan, rungs, controls.predictions | method_predictions)
    table = table.with_columns(repairs.build_trial_columns(task))
    if task.pair:
        result = explain_pairs(result, summarize_pairs(collection, plan))
        table = table.with_columns(build_pair_columns(collection))
    return Analysis(collection, result, table, rungs, probe_fits, repairs.evaluations)


def _evaluate_ladder(
    collection: Collection, plan: EvaluationPlan, probe_fits: ProbeFits | None
) -> LadderPredictions:
    task, outputs = collection.task, collection.outputs
    scores = compute_usable_scores(outputs, task)
    repaired: OutOfFoldPredictions | None = None
    if task.pair:
        repaired = predict_both_orders(plan, collection)
    elif scores is not None and plan.can_fit:
        repaired = predict_repaired(plan, scores)
    return LadderPredictions(
        text=predict_replies(plan, task, outputs),
        forced=None if scores is None else predict_unrepaired(plan, task, scores),
        repaired=repaired,
        probe=probe_fits.evaluation.predictions if probe_fits else None,
    )


def _build_provenance(
    collection: Collection, plan: EvaluationPlan, intervals: Intervals
) -> Provenance:
    prompt, settings = collection.task.prompt, collection.setup
    return Provenance(
        version=version("yeasayer"),
        task=collection.task.name,
        prompt=prompt.template,
        system=prompt.system,
        answers=prompt.answers.words,
        ordinal=prompt.answers.ordinal,
        exact_answers=prompt.answers.exact,
        source=settings.source,
        encoder=settings.encoder,
        seed=settings.seed,
        folds=plan.folds.count,
        resamples=RESAMPLE_COUNT,
        undefined_resamples=plan.bootstrap.undefined_resample_count,
        intervals=intervals,
        messages=prompt.messages,
    )
