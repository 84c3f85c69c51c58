"""The verdict for one row, and the summary of all judged rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import is_none, not_
from typing import Literal

import polars as pl
from pydantic import Field

from yeasayer.core.classification import ClassificationMetrics
from yeasayer.core.errors import InputError
from yeasayer.core.records import Estimate, Record
from yeasayer.core.repairs import RepairName
from yeasayer.repairs.guarantee import Guarantee
from yeasayer.repairs.results import Calibration, ClassRule

WarningCode = Literal[
    "empty", "invalid", "rejected", "no-verdict", "no-answer", "undecided", "bound", "abstained"
]
JudgeName = Literal["first", "second"]
BoundName = Literal["min_precision", "min_recall", "max_error", "max_fpr"]
VERDICT_COLUMNS = ("id", "verdict", "probability", "margin", "doubt")
# The output has this column only with escalation.
JUDGE_COLUMN = "judge"


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result for one row. `bool()` returns `verdict`, or raises if it is not a bool.

    Attributes:
        verdict: A bool or, with more than two classes, the answer. None if the rule abstained, or
            the row could not be judged.
        probability: The probability that the row is true or, with more than two classes, that of
            the most probable one.
        margin: The model's margin before the repair. For ordinal answers it is the expected level,
            and for other answers beyond two the log-odds of the most probable one. None for a
            probe that runs only the layers below it.
        doubt: Why `verdict` is None: the rule "abstained"; a required cell is "empty"; the row is
            "invalid", such as a prompt that is too long; the server "rejected" it; the reply never
            reached the verdict's position ("no-verdict"); the model gave "no-answer"; or a censored
            margin leaves it "undecided". "bound" marks a censored margin with a verdict.
        detail: The error message for "empty", "invalid" or "rejected".
        judge: With `escalate`, the judge that the other fields come from.
        probabilities: With more than two classes, the probability of each answer.
    """

    id: str
    verdict: bool | str | None
    probability: float | None
    margin: float | None
    doubt: WarningCode | None
    detail: str | None = None
    judge: JudgeName | None = None
    probabilities: dict[str, float] | None = field(default=None, repr=False, hash=False)

    def __bool__(self) -> bool:
        if self.verdict is None:
            raise InputError(
                f"Row {self.id!r} has no verdict (doubt={self.doubt!r}), so it is neither true nor "
                f"false. Test `.verdict is None` first. {self.detail or ''}".rstrip()
            )
        if isinstance(self.verdict, str):
            raise InputError(
                f"The verdict of row {self.id!r} is the class {self.verdict!r}, which is neither "
                "true nor false. Compare `.verdict` with an answer."
            )
        return self.verdict


def generate_verdicts(frame: pl.DataFrame, class_names: Sequence[str]) -> Iterator[Verdict]:
    """Yield the rows of `frame`, whose `probabilities` are in the order of `class_names`."""
    for row in frame.iter_rows(named=True):
        if probabilities := row.get("probabilities"):
            row["probabilities"] = dict(zip(class_names, probabilities, strict=True))
        yield Verdict(**row)


class DistributionShift(Record):
    """Compares the distribution of new margins with the one that the rule was fitted on.

    Attributes:
        distance: The Kolmogorov-Smirnov distance between the two.
        above_median: The fraction of new margins above the median of the fitted ones.
        clear: True if the distance is both large and statistically significant.
    """

    distance: float
    above_median: float
    clear: bool


class VerdictMetrics(ClassificationMetrics):
    """The metrics of verdicts on labelled rows.

    Rows on which the rule abstained count only in `abstained`. Any other row without a verdict is
    incorrect.
    """

    rows: int
    groups: int
    balanced_accuracy: Estimate
    abstained: Estimate


class BoundCheck(Record):
    """One bound of a guarantee, and its rate among the labelled rows that the rule answered.

    Attributes:
        status: "met" if the measured value is within the bound, "violated" if its whole interval is
            outside, and otherwise "inconclusive".
    """

    name: BoundName
    bound: float
    measured: Estimate
    status: Literal["met", "inconclusive", "violated"]


class LabelEvaluation(VerdictMetrics):
    """The first judge's rule on the labelled rows of one input.

    Attributes:
        label_column: The column that the labels were read from.
        below_audit: True if the interval of `balanced_accuracy` is below the audit's interval.
    """

    label_column: str
    below_audit: bool
    bounds: list[BoundCheck]


class JudgeCost(Record):
    """The work of one judge.

    Attributes:
        tokens: The tokens of its uncached requests, counting each reply at its maximum length. For
            a server they are estimated from characters. None if it runs no model.
        seconds: The wall time of its batches.
    """

    model: str | None
    repair: RepairName
    rows: int
    tokens: int | None
    seconds: float


class Escalation(Record):
    """The cost of two judges, and the metrics of their combined verdicts.

    Attributes:
        combined_source: Whether `combined` is measured on the input's "labels", or on the held-out
            trials that the two "audits" share. It is "unknown" if neither is available.
    """

    first: JudgeCost
    second: JudgeCost
    combined: VerdictMetrics | None
    combined_source: Literal["labels", "audits", "unknown"]


class JudgeResult(Record):
    """Summary of the judged rows. `balanced_accuracy` and `metrics` are the audit's estimates.

    Attributes:
        true_rows: None with more than two classes, which `verdict_counts` counts.
        classes: With more than two classes, the rule's offsets or cuts. `threshold` is then the
            probability that a verdict must exceed.
        ordinal: The answers are levels, so each margin is an expected level.
        null_rows: The rows without a verdict, which include `abstained_rows`.
        evaluation: The metrics on the input's labels, if it has any.
        gate_failure: Why the input failed `fail_under`, or None.
    """

    format: Literal[1] = 1
    kind: Literal["judge"] = "judge"
    model: str | None
    repair: RepairName
    threshold: float
    calibration: Calibration
    balanced_accuracy: Estimate | None
    rows: int
    true_rows: int | None
    verdict_counts: dict[str, int] | None = Field(default=None, exclude_if=is_none)
    null_rows: int = 0
    abstained_rows: int = 0
    abstained_fraction: float = 0.0
    doubts: dict[WarningCode, int]
    shift: DistributionShift | None
    warnings: list[str]
    notes: list[str]
    abstain_above: float | None = Field(default=None, exclude_if=is_none)
    classes: ClassRule | None = Field(default=None, exclude_if=is_none)
    ordinal: bool = Field(default=False, exclude_if=not_)
    metrics: ClassificationMetrics | None = Field(default=None, exclude_if=is_none)
    guarantee: Guarantee | None = Field(default=None, exclude_if=is_none)
    evaluation: LabelEvaluation | None = Field(default=None, exclude_if=is_none)
    escalation: Escalation | None = Field(default=None, exclude_if=is_none)
    gate_failure: str | None = Field(default=None, exclude_if=is_none)
