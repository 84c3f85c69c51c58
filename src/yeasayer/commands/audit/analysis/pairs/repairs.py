"""Evaluate and certify the repairs of pairs."""

from dataclasses import replace

import numpy as np

from yeasayer.commands.audit.analysis.ladder import LadderPredictions
from yeasayer.commands.audit.analysis.probing import ProbeFits
from yeasayer.commands.audit.analysis.repairs import RepairComparison
from yeasayer.core.collection import Collection
from yeasayer.core.configs import AnalysisConfig
from yeasayer.core.pairs import SWAPPED
from yeasayer.core.repairs import RepairName
from yeasayer.evaluation.pairs import PreferencePredictions
from yeasayer.probes.antisymmetric import mirror_labels, mirror_loaders, remove_intercept
from yeasayer.repairs.certification import CertifiedRepair, certify_repair
from yeasayer.repairs.certified_rule import fit_split_probe
from yeasayer.repairs.evaluation import DecisionRule, RepairEvaluation
from yeasayer.repairs.guarantee import Certification, Guarantee
from yeasayer.repairs.pairs import (
    SymmetricRuleSearch,
    evaluate_symmetric_rule,
)
from yeasayer.repairs.results import Repairs


def evaluate_pair_repairs(
    collection: Collection,
    rungs: LadderPredictions,
    probe_fits: ProbeFits | None,
    config: AnalysisConfig,
) -> tuple[RepairComparison, dict[RepairName, CertifiedRepair]]:
    """Return the repairs, and the outcome of the certification that `config` requests."""
    certified: dict[RepairName, CertifiedRepair] = {}
    if config.max_error is not None:
        guarantee = Guarantee(confidence=config.confidence, max_error=config.max_error)
        certified["certified"] = _certify_band(collection, rungs, probe_fits, guarantee)
    if (forced := rungs.forced) is None or rungs.repaired is None:
        return RepairComparison(None, {}), certified
    scored: dict[RepairName, RepairEvaluation] = {
        "none": RepairEvaluation(forced, forced.scores, DecisionRule.from_bias(0.0)),
        "both-orders": evaluate_symmetric_rule(rungs.repaired),
    }
    skipped: dict[RepairName, str] = {}
    if probe_fits:
        scored["probe"] = probe_fits.repair
    elif collection.outputs.states:
        skipped["probe"] = "it needs each class in two folds or more"
    else:
        skipped["probe"] = "no hidden states were read"
    for name, repair in certified.items():
        if isinstance(repair.evaluation, str):
            skipped[name] = repair.evaluation
        else:
            scored[name] = repair.evaluation
    if probe_fits:
        scored = {name: probe_fits.add_site(evaluation) for name, evaluation in scored.items()}
    record = Repairs(
        scored={name: evaluation.to_record(forced) for name, evaluation in scored.items()},
        skipped=skipped,
        no_threshold="No threshold is offered for pairs, as it would favour one position.",
        base_rate=float(forced.plan.labels.mean()),
        base_rate_from_labels=True,
        placeholders=[],
        target=None,
        curve=[],
        notes=[],
    )
    return RepairComparison(record, scored), certified


def _certify_band(
    collection: Collection,
    rungs: LadderPredictions,
    probe_fits: ProbeFits | None,
    guarantee: Guarantee,
) -> CertifiedRepair:
    if rungs.repaired is None:
        sentence = "a guarantee requires margins, and this run has no usable ones"
        record = Certification(guarantee=guarantee, status="no-scores", sentence=sentence)
        return CertifiedRepair(record, sentence)
    plan = rungs.repaired.plan
    loaders = mirror_loaders([*probe_fits.state_loaders.values()] if probe_fits else [])
    probe = fit_split_probe(
        loaders,
        mirror_labels(plan.labels),
        np.tile(plan.groups, 2),
        plan.seed,
        plan.c_values,
        sites=probe_fits.sites if probe_fits else None,
    )
    first, swapped = collection.outputs.table, collection.variants[SWAPPED].table
    repair = certify_repair(
        plan,
        rungs.repaired.scores,
        guarantee,
        probe and remove_intercept(probe),
        verdict_mask=~(first["verdict_missing"] | swapped["verdict_missing"]).to_numpy(),
        excluded_count=collection.setup.missing_verdicts,
        adapt_search=SymmetricRuleSearch.from_search,
    )
    if isinstance(evaluation := repair.evaluation, str):
        return repair
    # The intercept of Platt scaling would make the probability depend on the order.
    calibrated = evaluate_symmetric_rule(PreferencePredictions(plan, evaluation.predictions.scores))
    rule = evaluation.final_rule._replace(calibration=calibrated.final_rule.calibration)
    evaluation = replace(evaluation, log_odds=calibrated.log_odds, final_rule=rule)
    return replace(repair, evaluation=evaluation)
