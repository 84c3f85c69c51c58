"""The repairs that have a guarantee: their held-out metrics, or the reason that they fail."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from yeasayer.core.arrays import Bools, Floats
from yeasayer.core.records import Estimate
from yeasayer.core.repairs import ScoreName
from yeasayer.evaluation.classification import compute_classification_metrics
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.probes.results import LinearProbe
from yeasayer.repairs.calibrators import evaluate_platt
from yeasayer.repairs.certified_rule import RuleSearch, build_searches, select_certified_rule
from yeasayer.repairs.evaluation import RepairEvaluation
from yeasayer.repairs.guarantee import Certification, Guarantee


@dataclass(frozen=True)
class CertifiedRepair:
    """The outcome of a certification.

    Attributes:
        evaluation: Scored on the answered held-out trials, or the reason that there is no rule.
            Its `linear_model` is not the probe of the repair `probe`.
    """

    record: Certification
    evaluation: RepairEvaluation | str


def certify_repair(
    plan: EvaluationPlan,
    margins: Floats,
    guarantee: Guarantee,
    probe: LinearProbe | None = None,
    *,
    verdict_mask: Bools | None = None,
    excluded_count: int = 0,
    adapt_search: Callable[[RuleSearch], RuleSearch] = lambda search: search,
) -> CertifiedRepair:
    """Certify a rule on `margins` or on `probe`, which is from `fit_split_probe`.

    Args:
        plan: The labels, groups and folds.
        margins: Shape (trials,).
        guarantee: The bounds to certify.
        probe: Fitted with `plan.seed`.
        verdict_mask: The trials whose reply reaches a verdict. No rule answers the others.
        excluded_count: The trials without a verdict that are not in `plan`.
        adapt_search: Changes the sequence of rules that is tested for each score.
    """
    searches = build_searches(
        margins, probe, plan.labels, plan.groups, guarantee, plan.seed, verdict_mask
    )
    searches = {name: adapt_search(search) for name, search in searches.items()}
    if (selected := select_certified_rule(searches)) is None:
        record = describe_failure(plan, guarantee, searches)
        return CertifiedRepair(record, record.sentence)
    score, band = selected
    search = searches[score]
    held_out_mask = ~search.train_mask if search.probe else np.ones_like(plan.labels)
    lowers, uppers = cross_fit_bands(plan, search)
    if band.lower == band.upper:
        # The shipped rule never abstains, although a fold, with fewer labels, may have to.
        lowers = uppers = np.clip(band.upper, lowers, uppers)
    is_in_band = (search.scores > lowers) & (search.scores <= uppers)
    answered_mask = search.verdict_mask & ~is_in_band
    predictions = OutOfFoldPredictions(plan, search.scores, uppers, fitted=True)
    abstain_above = band.lower if band.lower < band.upper else None
    calibrated = evaluate_platt(OutOfFoldPredictions(plan, search.scores))
    evaluation = replace(
        calibrated,
        predictions=predictions,
        final_rule=calibrated.final_rule._replace(
            threshold=band.upper, abstain_above=abstain_above, guarantee=guarantee
        ),
        row_mask=held_out_mask & answered_mask,
        score=score,
    )
    return build_certified_repair(evaluation, search, held_out_mask, excluded_count)


def build_certified_repair(
    evaluation: RepairEvaluation, search: RuleSearch, held_out_mask: Bools, excluded_count: int
) -> CertifiedRepair:
    """Measure a certified rule. `evaluation.row_mask` has the held-out trials that it answers."""
    predictions, rule, row_mask = evaluation.predictions, evaluation.final_rule, evaluation.row_mask
    plan = predictions.plan
    assert row_mask is not None and rule.guarantee is not None

    def estimate_fraction(indicators: Bools, rows: Bools) -> Estimate:
        if not rows.any():
            return Estimate(value=None, reason="no held-out trial counts toward it")
        return plan.bootstrap.resample_fraction(indicators, fitted=True, rows=rows).to_estimate()

    included_fraction = len(plan.labels) / (len(plan.labels) + excluded_count)
    record = Certification(
        **dict(compute_classification_metrics(predictions, row_mask)),
        guarantee=rule.guarantee,
        status="certified",
        sentence="",
        score=evaluation.score,
        threshold=rule.threshold,
        abstain_above=rule.abstain_above,
        abstained=_rescale_estimate(
            estimate_fraction(~row_mask, held_out_mask),
            included_fraction,
            1 - included_fraction,
        ),
        error=estimate_fraction(~predictions.correct, row_mask),
        # The labels of the excluded trials are unknown, so they are taken to be typical.
        overall_recall=None
        if rule.classes
        else _rescale_estimate(
            estimate_fraction(row_mask & predictions.verdicts, held_out_mask & plan.labels),
            included_fraction,
        ),
        calibration_trials=int(search.test_mask.sum()),
    )
    record = record.model_copy(update={"sentence": _describe_success(record)})
    evaluation = replace(
        evaluation, linear_model=search.probe, abstained_mask=held_out_mask & ~row_mask
    )
    return CertifiedRepair(record, evaluation)


def cross_fit_bands(plan: EvaluationPlan, search: RuleSearch) -> tuple[Floats, Floats]:
    """Return each trial's (lower, upper), as selected without the trials of its fold.

    With one fold fewer the labels may certify no rule. That fold gets the nearest rule instead.
    """
    bands = np.array(
        [search.select_rule(plan.folds.outer != fold).band for fold in range(plan.folds.count)]
    )
    return bands[plan.folds.outer, 0], bands[plan.folds.outer, 1]


def _rescale_estimate(estimate: Estimate, scale: float, offset: float = 0.0) -> Estimate:
    return estimate.model_copy(
        update={
            name: scale * value + offset
            for name in ("value", "low", "high")
            if (value := getattr(estimate, name)) is not None
        }
    )


def _describe_success(record: Certification) -> str:
    """Return the guarantee, followed by the held-out values of what it leaves free."""
    guarantee = record.guarantee
    abstained = (record.abstained and record.abstained.value) or 0.0
    measured = {
        "precision": None if guarantee.min_precision else record.precision,
        "recall": None if guarantee.min_recall else record.recall,
    }
    parts = [guarantee.describe()] + [
        f"{estimate.value:.0%} {name}"
        for name, estimate in measured.items()
        if estimate and estimate.value is not None and record.class_recalls is None
    ]
    if not abstained and record.abstain_above is None:
        return f"{', '.join(parts)}, none sent to a person"
    abstained_text = "under 1%" if abstained < 0.005 else f"{abstained:.0%}"
    return f"{', '.join(parts)} on the rows it answers, {abstained_text} sent to a person"


def describe_failure(
    plan: EvaluationPlan, guarantee: Guarantee, searches: Mapping[ScoreName, RuleSearch]
) -> Certification:
    multiples = [
        multiple for search in searches.values() if (multiple := search.estimate_sample_multiple())
    ]
    if not multiples:
        return Certification(
            guarantee=guarantee,
            status="unreachable",
            sentence=f"no rule reaches {guarantee.describe_bounds()} even on these labels, so "
            "more labels are unlikely to help",
        )
    multiple, trial_count = min(multiples), len(plan.labels)
    label_count, group_count = (
        _round_count_up(multiple * count) for count in (trial_count, plan.group_count)
    )
    is_grouped = plan.group_count < trial_count
    groups_text = f" in {group_count:,} groups" if is_grouped else ""
    return Certification(
        guarantee=guarantee,
        status="too-few-labels",
        sentence=f"{guarantee.describe()} takes about {label_count:,} labels{groups_text}, and "
        f"there are {trial_count:,}{f' in {plan.group_count:,}' if is_grouped else ''}",
        required_labels=label_count,
        required_groups=group_count if is_grouped else None,
    )


def _round_count_up(count: float) -> int:
    """Round `count` up to two significant digits."""
    step: int = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / step) * step
