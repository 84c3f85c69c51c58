"""Build the rule files from an audit's analysis."""

from typing import Any

import numpy as np

from yeasayer.commands.audit.analysis.pipeline import Analysis
from yeasayer.commands.audit.pair_rules import build_pair_rule_file
from yeasayer.core.pairs import combine_collection
from yeasayer.core.repairs import RepairName, RepairPrompts
from yeasayer.repairs.export import (
    add_fingerprint,
    build_text_classifier_file,
    build_threshold_file,
    compute_margin_percentiles,
    compute_probe_percentiles,
    describe_collection,
)
from yeasayer.repairs.rule_file import AlternativeRule, ProbeFile, Rule, ThresholdFile
from yeasayer.repairs.rule_io import (
    serialize_probe,
    serialize_text_classifier,
    serialize_threshold,
)
from yeasayer.repairs.text_classifier import TextClassifier


def serialize_rules(analysis: Analysis, margin_column: str | None) -> dict[str, bytes]:
    """Return, by file name, the files that hold the rule of every repair that was scored."""
    if (repairs := analysis.result.repairs) is None:
        return {}
    collection, update = analysis.collection, {"margin_column": margin_column}
    files = {}
    if "none" in repairs.scored:
        files = serialize_threshold(_export_margin_rules(analysis).model_copy(update=update))
    for name, evaluation in analysis.repair_evaluations.items():
        if (fit := evaluation.linear_model) is None or repairs.scored[name].threshold is None:
            continue
        rule = Rule.from_repair(repairs.scored[name])
        if evaluation.score == "text":
            classifier = TextClassifier.from_fit(collection, fit)
            scores = evaluation.predictions.scores
            rule_file = build_text_classifier_file(collection, rule, classifier, scores)
            files |= serialize_text_classifier(rule_file, classifier)
        else:
            assert evaluation.site is not None
            fields: dict[str, Any] = (
                describe_collection(combine_collection(collection)) | dict(rule) | update
            )
            fields |= evaluation.site.model_dump(exclude={"cost"})
            if fields["model"] is not None and evaluation.site.cost < 1:
                fields["scores"] = compute_probe_percentiles(rule, fit.held_out_scores)
            probe = ProbeFile(
                **fields, repair=name, repairs={}, intercept=np.asarray(fit.intercept).tolist()
            )
            files |= serialize_probe(add_fingerprint(probe), fit.weights)
    return files


def _export_margin_rules(analysis: Analysis) -> ThresholdFile:
    """Return the rules on the margin. The main one is `threshold`, or `none` if none is offered."""
    repairs, collection = analysis.result.repairs, analysis.collection
    assert repairs is not None
    if collection.task.pair:
        return build_pair_rule_file(collection, repairs)
    main_name: RepairName = "threshold" if repairs.no_threshold is None else "none"
    examples = (collection.setup.repairs or RepairPrompts()).examples
    other_rules: dict[RepairName, AlternativeRule] = {}
    for name, repair in repairs.scored.items():
        if name != main_name and repair.score == "margin" and repair.threshold is not None:
            fields: dict[str, Any] = dict(Rule.from_repair(repair))
            if name in ("examples", "leave-one-out") and examples:
                fields["examples"] = examples
                fields["margins"] = compute_margin_percentiles(
                    collection.variants["examples"], collection.task.prompt.answers
                )
            other_rules[name] = AlternativeRule(**fields)
    main_rule = Rule.from_repair(repairs.scored[main_name])
    return build_threshold_file(collection, main_name, main_rule, other_rules)
