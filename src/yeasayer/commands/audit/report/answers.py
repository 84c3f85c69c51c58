"""The three answers that open an audit's report, and the terms that they may use."""

from yeasayer.commands.audit.report.classes import describe_class_repair
from yeasayer.commands.audit.report.descriptions import get_repair_labels
from yeasayer.commands.audit.report.guarantee import describe_guarantee
from yeasayer.commands.audit.report.ladder import build_accuracy_table
from yeasayer.commands.audit.report.test_set import describe_test_set
from yeasayer.commands.audit.result import AuditResult
from yeasayer.commands.audit.result.diagnosis import Regime
from yeasayer.commands.audit.result.ladder import Rung
from yeasayer.commands.audit.result.recommendation import Recommendation
from yeasayer.reporting.classification import LEVEL_METRICS
from yeasayer.reporting.document import (
    Answer,
    Block,
    Measure,
    Measures,
    OptionalBlock,
    Quote,
    Term,
)
from yeasayer.reporting.summary import BLANK_LINE_PRIORITY

# A summary over its line limit omits the lowest priority first.
_TABLE_PRIORITY, _HINT_PRIORITY = BLANK_LINE_PRIORITY - 2, BLANK_LINE_PRIORITY - 1
_REASON_PRIORITY, _EVIDENCE_PRIORITY = BLANK_LINE_PRIORITY + 1, BLANK_LINE_PRIORITY + 2
_COMMAND_HINT = "To apply it, run this with your new rows in place of the input file:"
_NO_COMMAND = "No command is given: it needs a saved run that passed its gate, and a named model."
_NOT_RECORDED = "This result is from an older version. Run yeasayer analyze on its directory."

_REGIME_LABELS: dict[Regime, str] = {
    "inconclusive": "these rows do not settle it",
    "inverted": "the model ranks the rows backwards",
    "absent": "the model has no answer to recover",
    "drifting": "in the format of the replies",
    "miscalibrated": "in a bias towards one answer",
    "concealed": "the model knows more than it says",
    "shortcut": "the model misses a cue in the text",
    "healthy": "no large loss",
    "limited": "no large loss that can be recovered",
}
_TERMS = (
    Term("Balanced accuracy", r"balanced accuracy", "the mean of the two labels' recalls"),
    Term("Precision", r"\bprecision\b(?! check)", "the share of positive verdicts that are right"),
    Term("Recall", r"\brecall\b", "the share of positive rows that are found"),
    Term("Margin", r"\bmargins?\b", "how much the model prefers one answer"),
    Term("AUC", r"\bAUCs?\b", "ranking quality, 0.5 by chance, 1 at best"),
    Term("Probe", r"\bprobes?\b", "a classifier on the model's hidden states"),
    Term("Controls", r"\bcontrols?\b", "classifiers on surface cues, like wording"),
    Term("Group", r"\bgroups?\b", "related rows"),
    Term("Trial", r"\btrials?\b", "one row"),
)
_EXPECTED_LEVEL = "the model's score, averaged over its probabilities"
_LEVEL_TERMS = (
    Term("Margin", r"\bmargins?\b", "the expected level"),
    Term("Expected level", r"\bmargins?\b|expected level", _EXPECTED_LEVEL),
)
_CLASS_TERMS = (
    Term("Balanced accuracy", r"balanced accuracy", "the mean of the labels' recalls"),
    Term("Precision", r"\bprecision\b(?! check)", "the share of a label's verdicts that are right"),
    Term("Recall", r"\brecall\b", "the share of a label's rows that are found"),
    Term("Margin", r"\bmargins?\b", "the answers' log-probabilities"),
    Term("Offset", r"\boffsets?\b", "a fitted bonus or penalty for one answer"),
    Term("Weighted kappa", r"\bkappa\b", "agreement, 0 by chance, 1 at best"),
)
_LEVEL_DESCRIPTIONS = {
    "weighted_kappa": "agreement: 0 by chance, 1 at best",
    "spearman": "how well it ranks the rows: 1 at best",
    "mean_absolute_error": "levels from the label, on average",
}


def build_answers(result: AuditResult) -> list[Answer]:
    return [
        _build_deployment_answer(result),
        _build_loss_answer(result),
        _build_knowledge_answer(result),
    ]


def build_glossary(result: AuditResult, answers: list[Answer]) -> list[Term]:
    """Return the terms, except those that a measure in `answers` defines in place."""
    defined_names = {
        measure.label
        for answer in answers
        for block in answer.all_blocks
        if isinstance(block, Measures)
        for measure in block.rows
    }
    terms = {
        term.name: term
        for term in (
            *_TERMS,
            *(_CLASS_TERMS if result.classes else ()),
            *(_LEVEL_TERMS if result.provenance.ordinal else ()),
        )
    }
    return [term for name, term in terms.items() if name not in defined_names]


def _build_deployment_answer(result: AuditResult) -> Answer:
    title, recommendation = "1. What to deploy", result.recommendation
    if recommendation is None:
        return Answer(title, "not recorded", [_NOT_RECORDED])
    blocks: list[Block | OptionalBlock]
    if recommendation.repair is None:
        verdict, blocks = "no repair", [recommendation.explanation]
        rung = result.ladder.text or result.ladder.forced
        if rung is not None:
            blocks = [f"{recommendation.explanation} As it is, the model scores:"]
            blocks.append(_build_metric_measures(rung, result))
    else:
        label = get_repair_labels(result)[recommendation.repair]
        verdict = label if recommendation.repair == "none" else f"{recommendation.repair} ({label})"
        blocks = [
            OptionalBlock(recommendation.explanation, _REASON_PRIORITY),
            _build_metric_measures(recommendation, result),
        ]
    blocks += filter(None, (describe_guarantee(result), describe_test_set(result)))
    if recommendation.command:
        blocks += [OptionalBlock(_COMMAND_HINT, _HINT_PRIORITY), Quote(recommendation.command)]
    elif recommendation.repair is not None:
        blocks.append(OptionalBlock(_NO_COMMAND, _REASON_PRIORITY))
    return Answer(title, verdict, blocks)


def _build_metric_measures(metrics: Recommendation | Rung, result: AuditResult) -> Measures:
    list_measures = _list_binary_measures if result.classes is None else _list_class_measures
    measures = list_measures(metrics, result)
    return Measures("recommendation", [measure for measure in measures if measure.value])


def _list_class_measures(metrics: Recommendation | Rung, result: AuditResult) -> list[Measure]:
    if result.has_levels:
        return [
            Measure(title, getattr(metrics, name), ".2f", _LEVEL_DESCRIPTIONS[name])
            for name, title in LEVEL_METRICS.items()
        ]
    description = f"the labels' mean recall; chance is {result.chance_accuracy:.1%}"
    return [
        Measure("Balanced accuracy", metrics.balanced_accuracy, ".1%", description),
        Measure("Macro F1", metrics.f1, ".1%", "also counts each label's false alarms"),
    ]


def _list_binary_measures(metrics: Recommendation | Rung, result: AuditResult) -> list[Measure]:
    positive = result.label_names[0]
    certification = result.certification
    is_abstaining = certification is not None and certification.abstain_above is not None
    rows = f"{'answered ' if is_abstaining else ''}“{positive}” rows"
    # This text continues a number, so it cannot follow the reason for an undefined one.
    has_precision = metrics.precision is not None and metrics.precision.value is not None
    description = f"of its “{positive}” verdicts are right" if has_precision else ""
    return [
        Measure("Precision", metrics.precision, ".1%", description),
        Measure("Recall", metrics.recall, ".1%", f"of the {rows} are found"),
        Measure(
            "Balanced accuracy", metrics.balanced_accuracy, ".1%", "the mean recall of both labels"
        ),
    ]


def _build_loss_answer(result: AuditResult) -> Answer:
    blocks: list[Block | OptionalBlock] = [result.diagnosis]
    table = build_accuracy_table(result)
    if len(table.rows) > 1:
        blocks.append(OptionalBlock(table, _TABLE_PRIORITY))
    if class_repair := describe_class_repair(result):
        blocks.append(OptionalBlock(class_repair, _REASON_PRIORITY))
    if result.next_step:
        blocks.append(f"Next: {result.next_step}")
    label = _REGIME_LABELS[result.regime]
    if result.regime == "miscalibrated" and result.provenance.ordinal:
        label = "in how the model uses the scale"
    elif result.regime == "miscalibrated" and result.classes:
        label = "in a bias towards some answers"
    verdict = f"{result.regime.upper()} ({label})"
    return Answer("2. Where accuracy is lost", verdict, blocks)


def _build_knowledge_answer(result: AuditResult) -> Answer:
    title, knowledge = "3. Hidden knowledge", result.hidden_knowledge
    if knowledge is None:
        return Answer(title, "not recorded", [])
    return Answer(
        title, knowledge.verdict, [OptionalBlock(knowledge.explanation, _EVIDENCE_PRIORITY)]
    )
