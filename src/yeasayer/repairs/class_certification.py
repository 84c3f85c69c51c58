"""Certify a rule for more than two classes that abstains unless its verdict is probable enough."""

from dataclasses import replace

import numpy as np

from yeasayer.core.arrays import Bools, Floats
from yeasayer.core.repairs import ScoreName
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.probes.results import LinearProbe
from yeasayer.repairs.certification import (
    CertifiedRepair,
    build_certified_repair,
    cross_fit_bands,
    describe_failure,
)
from yeasayer.repairs.certified_rule import (
    BAND_TRAIN_FRACTION,
    PROBE_TRAIN_FRACTION,
    RuleSearch,
    divide_alpha,
    sample_train_mask,
    select_certified_rule,
)
from yeasayer.repairs.class_calibrators import fit_probe_rule
from yeasayer.repairs.class_rules import fit_class_rule
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.evaluation import DecisionRule, RepairEvaluation
from yeasayer.repairs.guarantee import Guarantee

# Offsets or cuts get this many training trials for each class, within the two train fractions.
_TRAIN_TRIALS_PER_CLASS = 20


def certify_class_repair(
    plan: EvaluationPlan,
    scores: Floats,
    guarantee: Guarantee,
    probe: LinearProbe | None = None,
    *,
    verdict_mask: Bools | None = None,
    excluded_count: int = 0,
) -> CertifiedRepair:
    """Certify `guarantee.max_error`, as `certify_repair` does, for (trials, classes) `scores`.

    The offsets, cuts or probe are fitted on some groups, and the bound is tested on the others.
    """
    assert guarantee.max_error is not None
    evaluations: dict[ScoreName, RepairEvaluation] = {}

    def build_search(
        name: ScoreName, inputs: Floats, rule: DecisionRule, train_mask: Bools
    ) -> RuleSearch:
        evaluations[name] = RepairEvaluation.from_fixed_rule(plan, inputs, rule, len(inputs))
        decisions = apply_rule(rule, inputs)
        # The error rate above a probability is one minus the precision of "the verdict is correct".
        return RuleSearch(
            decisions.probabilities.max(axis=1),
            decisions.verdicts == plan.classes,
            plan.groups,
            Guarantee(
                confidence=guarantee.confidence, min_precision=1 - (guarantee.max_error or 0)
            ),
            train_mask,
            np.ones_like(train_mask) if verdict_mask is None else verdict_mask,
            1 - guarantee.confidence,
        )

    fraction = _TRAIN_TRIALS_PER_CLASS * plan.class_count / len(scores)
    train_mask = sample_train_mask(
        plan.groups, min(max(fraction, BAND_TRAIN_FRACTION), PROBE_TRAIN_FRACTION), plan.seed
    )
    rule = DecisionRule.from_bias(np.zeros(plan.class_count))
    if len(np.unique(plan.classes[train_mask])) > 1:
        rule = DecisionRule.from_classes(*fit_class_rule(plan, scores, train_mask))
    searches: dict[ScoreName, RuleSearch] = {
        "margin": build_search("margin", scores, rule, train_mask)
    }
    if probe is not None:
        train_mask = sample_train_mask(plan.groups, PROBE_TRAIN_FRACTION, plan.seed)
        rule = fit_probe_rule(plan, probe.held_out_scores, train_mask)
        probe_search = build_search("probe", probe.held_out_scores, rule, train_mask)
        searches = divide_alpha(searches["margin"], replace(probe_search, probe=probe))
    if (selected := select_certified_rule(searches)) is None:
        record = describe_failure(plan, guarantee, searches)
        return CertifiedRepair(record, record.sentence)
    score, band = selected
    search, evaluation = searches[score], evaluations[score]
    can_abstain = band.upper > 0
    thresholds = cross_fit_bands(plan, search)[1] if can_abstain else 0.0
    evaluation = replace(
        evaluation,
        predictions=replace(evaluation.predictions, fitted=True),
        final_rule=evaluation.final_rule._replace(
            threshold=max(band.upper, 0.0),
            abstain_above=0.0 if can_abstain else None,
            guarantee=guarantee,
        ),
        row_mask=search.test_mask & (search.scores > thresholds),
        score=score,
    )
    return build_certified_repair(evaluation, search, ~search.train_mask, excluded_count)
