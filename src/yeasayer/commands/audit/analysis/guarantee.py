"""Certify the guarantees that an audit's options request."""

from collections.abc import Mapping

from yeasayer.commands.audit.analysis.probing import ProbeFits
from yeasayer.core.collection import Collection
from yeasayer.core.configs import AnalysisConfig
from yeasayer.core.repairs import RepairName
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.scores import compute_usable_scores
from yeasayer.repairs.certification import CertifiedRepair, certify_repair
from yeasayer.repairs.certified_rule import fit_split_probe
from yeasayer.repairs.class_certification import certify_class_repair
from yeasayer.repairs.guarantee import Certification, Guarantee


def certify_collection(
    collection: Collection,
    plan: EvaluationPlan,
    probe_fits: ProbeFits | None,
    config: AnalysisConfig,
) -> dict[RepairName, CertifiedRepair]:
    """Return those of `certified` and `target-fpr` that `config` requests, in that order."""
    repairs: dict[RepairName, CertifiedRepair] = {}
    guarantee = Guarantee(
        confidence=config.confidence,
        min_precision=config.min_precision,
        min_recall=config.min_recall,
        max_error=config.max_error,
        max_fpr=config.target_fpr,
    )
    if guarantee.repair == "certified":
        repairs["certified"] = _certify_guarantee(collection, plan, guarantee, probe_fits)
    if config.target_fpr is not None:
        guarantee = Guarantee(confidence=config.confidence, max_fpr=config.target_fpr)
        repairs["target-fpr"] = _certify_guarantee(collection, plan, guarantee, None)
    return repairs


def get_certification(repairs: Mapping[RepairName, CertifiedRepair]) -> Certification | None:
    """Return the record of the repair that has all the requested bounds."""
    repair = repairs.get("certified") or repairs.get("target-fpr")
    return repair.record if repair else None


def _certify_guarantee(
    collection: Collection,
    plan: EvaluationPlan,
    guarantee: Guarantee,
    probe_fits: ProbeFits | None,
) -> CertifiedRepair:
    if (margins := compute_usable_scores(collection.outputs, collection.task)) is None:
        sentence = "a guarantee requires margins, and this run has no usable ones"
        record = Certification(guarantee=guarantee, status="no-scores", sentence=sentence)
        return CertifiedRepair(record, sentence)
    probe = None
    if probe_fits:
        probe = fit_split_probe(
            [*probe_fits.state_loaders.values()],
            plan.labels,
            plan.groups,
            plan.seed,
            plan.c_values,
            plan.class_count,
            probe_fits.sites,
        )
    certify = certify_repair if plan.class_count == 2 else certify_class_repair
    return certify(
        plan,
        margins,
        guarantee,
        probe,
        verdict_mask=~collection.outputs.table["verdict_missing"].to_numpy(),
        excluded_count=collection.setup.missing_verdicts,
    )
