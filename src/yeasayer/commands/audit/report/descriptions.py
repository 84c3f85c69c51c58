"""The descriptions of rungs and repairs, which depend on the kind of answers and labels."""

from typing import Literal

from yeasayer.commands.audit.result import AuditResult
from yeasayer.core.repairs import RepairName

# "pass-fail" has ordinal answers and two classes of labels.
type TaskKind = Literal["binary", "pass-fail", "classes", "levels", "pairs"]

# Each mapping has the descriptions for "binary", and those that differ for another kind.
_RUNG_LABELS: dict[TaskKind, dict[str, str]] = {
    "binary": {
        "text": "the written reply",
        "forced": "the likelier answer",
        "repaired": "a fitted threshold",
        "probe": "a probe",
    },
    "pass-fail": {"forced": "the default cut"},
    "classes": {"forced": "the likeliest answer", "repaired": "class offsets"},
    "levels": {"forced": "the likeliest level", "repaired": "fitted cuts"},
    "pairs": {"forced": "one order", "repaired": "both orders"},
}
_RUNG_PREDICTORS: dict[TaskKind, dict[str, str]] = {
    "binary": {
        "text": "the reply, parsed",
        "forced": "the sign of the margin between the two answers",
        "margin": "the margin as a score",
        "repaired": "the margin against a fitted threshold",
        "probe": "a linear readout of a hidden state",
    },
    "pass-fail": {
        "forced": "whether the expected level rounds to above the scale's midpoint",
        "margin": "the expected level as a score",
        "repaired": "the expected level against a fitted threshold",
    },
    "classes": {
        "forced": "the most probable answer",
        "margin": "each answer's probability as a score",
        "repaired": "the most probable answer after a fitted offset for each class",
    },
    "levels": {
        "forced": "the most probable level",
        "margin": "the expected level as a score",
        "repaired": "the expected level against fitted cuts",
    },
    "pairs": {
        "forced": "the sign of the margin in the first order",
        "margin": "the preference of both orders as a score",
        "repaired": "the sign of the preference of both orders",
    },
}
_CLASS_REPAIR_LABELS: dict[RepairName, str] = {
    "none": "the model's likeliest answer, as it is",
    "centring": "match the expected share of each class",
}
_REPAIR_LABELS: dict[TaskKind, dict[RepairName, str]] = {
    "binary": {
        "none": "the model's likelier answer, as it is",
        "threshold": "move the cut between the two answers",
        "platt": "recalibrate the model's probabilities",
        "temperature": "rescale the model's probabilities",
        "centring": "cut to match the expected share of positives",
        "target-fpr": "cut to limit false positives",
        "content-free": "subtract the bias on empty inputs",
        "pmi": "subtract the bias of the instruction",
        "order-prior": "subtract the bias of the answers' order",
        "examples": "put examples before the prompt",
        "leave-one-out": "subtract the bias on the examples",
        "probe": "classify the model's hidden states",
        "segment-thresholds": "one cut for each segment",
        "text-classifier": "classify the text, without the model",
        "certified": "the rule that meets your guarantee",
    },
    "pass-fail": {
        "none": "pass the levels above the scale's midpoint",
        "threshold": "move the cut on the expected level",
    },
    "classes": _CLASS_REPAIR_LABELS | {"threshold": "add a fitted offset to each class"},
    "levels": _CLASS_REPAIR_LABELS | {"threshold": "move the cuts between the levels"},
    "pairs": {"both-orders": "ask twice, and combine the two margins"},
}
_CLASS_REPAIR_METHODS: dict[RepairName, str] = {
    "none": "The most probable answer.",
    "temperature": "One factor on the log-probabilities, which moves no verdict (Guo 2017).",
    "centring": "Predicts each class as often as its prior says.",
    "content-free": "Divides by the probabilities that placeholders get (Zhao 2021).",
    "order-prior": "Subtracts what each answer's position in the list adds (Zheng 2024).",
    "certified": "Answers above the probability that meets the guarantee (Angelopoulos 2021).",
}
_REPAIR_METHODS: dict[TaskKind, dict[RepairName, str]] = {
    "binary": {
        "none": "The sign of the margin.",
        "threshold": "The cut with the best balanced accuracy, with Platt's probabilities.",
        "platt": "A logistic curve, cut where the probability passes the base rate.",
        "temperature": "One factor on the margin, which moves no verdict (Guo 2017).",
        "centring": "The cut that calls true as many rows as the base rate says.",
        "target-fpr": "The lowest cut that keeps to a false-positive rate.",
        "content-free": "Subtracts the margin that placeholders get (Zhao 2021).",
        "pmi": "Subtracts the margin that the instruction gets alone (Holtzman 2021).",
        "order-prior": "Subtracts what the order of the two answers adds (Zheng 2024).",
        "examples": "Worked examples before the prompt.",
        "leave-one-out": "Subtracts the bias measured on the examples (Reif and Schwartz 2024).",
        "probe": "A linear readout of a hidden state.",
        "segment-thresholds": "A separate cut for each value of the --segment column.",
        "text-classifier": "A linear classifier on the input text, without the judge model.",
        "certified": "The cut that meets the requested guarantee (Angelopoulos 2021).",
    },
    "pass-fail": {"none": "Passes the levels above the scale's midpoint."},
    "classes": _CLASS_REPAIR_METHODS
    | {"threshold": "A fitted offset on each answer's log-probability."},
    "levels": _CLASS_REPAIR_METHODS | {"threshold": "Fitted cuts on the expected level."},
    "pairs": {"both-orders": "The sign of half the difference of the two orders' margins."},
}


def get_task_kind(result: AuditResult) -> TaskKind:
    if result.pair is not None:
        return "pairs"
    if result.classes is None:
        return "pass-fail" if result.provenance.ordinal else "binary"
    return "levels" if result.has_levels else "classes"


def get_rung_labels(result: AuditResult) -> dict[str, str]:
    """Return a few words for the source of each rung's verdicts."""
    return _select_descriptions(_RUNG_LABELS, result)


def get_rung_predictors(result: AuditResult) -> dict[str, str]:
    return _select_descriptions(_RUNG_PREDICTORS, result)


def get_repair_labels(result: AuditResult) -> dict[RepairName, str]:
    """Return a few words for each repair, as an instruction."""
    return _select_descriptions(_REPAIR_LABELS, result)


def get_repair_methods(result: AuditResult) -> dict[RepairName, str]:
    return _select_descriptions(_REPAIR_METHODS, result)


def get_label_name(result: AuditResult, label: int) -> str:
    """Return the name of `label`: a bool with two classes, and otherwise a class index."""
    return result.label_names[label if result.classes else int(not label)]


def describe_label_counts(result: AuditResult, row_count: int, true_count: int | None) -> list[str]:
    """Return the row count of each of two labels, or else the number of classes."""
    if true_count is None:
        return [f"{len(result.label_names)} {'levels' if result.has_levels else 'classes'}"]
    counts = (true_count, row_count - true_count)
    return [f"{count:,} “{name}”" for count, name in zip(counts, result.label_names, strict=True)]


def _select_descriptions[Key](
    descriptions: dict[TaskKind, dict[Key, str]], result: AuditResult
) -> dict[Key, str]:
    return descriptions["binary"] | descriptions.get(get_task_kind(result), {})
