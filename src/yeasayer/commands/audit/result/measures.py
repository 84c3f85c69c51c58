"""Error rates by segment, metrics on a test set, and suspected label errors."""

from operator import is_none
from typing import Literal

from pydantic import Field

from yeasayer.core.classification import ClassificationMetrics
from yeasayer.core.records import Estimate, Record
from yeasayer.core.repairs import RepairName, ScoreName

# A repair, or "text" for the verdicts in the replies.
type PredictorName = RepairName | Literal["text"]
type SegmentMetric = Literal[
    "false_positive_rate", "false_negative_rate", "balanced_accuracy", "error_rate"
]

MAX_STORED_LABEL_ERRORS = 20
# The columns of the table of trials, by field of `LabelError`.
LABEL_ERROR_COLUMNS = {
    field: f"label_error_{field}" for field in ("probability", "score", "text", "suggestion")
}


class SegmentFailure(Record):
    """A metric that is significantly worse in a segment than on all other trials."""

    metric: SegmentMetric
    value: float
    elsewhere: float


class SegmentRow(Record):
    """The held-out metrics of one segment. A reply with no verdict counts as an error.

    Attributes:
        error_rate: With more than two classes, it replaces `true_trials` and the two rates.
        auc: The AUC of the predictor's score, or None for replies.
        own_threshold_accuracy: The balanced accuracy under `segment-thresholds`.
        abstained: The fraction of `trials` that a certified rule does not answer. The other
            metrics exclude them.
    """

    name: str
    trials: int
    true_trials: int | None
    false_positive_rate: Estimate | None = None
    false_negative_rate: Estimate | None = None
    error_rate: Estimate | None = Field(default=None, exclude_if=is_none)
    balanced_accuracy: Estimate
    auc: Estimate | None
    own_threshold_accuracy: Estimate | None
    failure: SegmentFailure | None
    abstained: Estimate | None = Field(default=None, exclude_if=is_none)


class Segments(Record):
    """The error rates of `predictor` by segment, failing segments first.

    Attributes:
        column: The column that `segment` names, or None if the segments are the families.
        comparisons: The number of tests that the significance level was divided by.
    """

    column: str | None
    predictor: PredictorName
    comparisons: int
    rows: list[SegmentRow]

    @property
    def failing_rows(self) -> list[SegmentRow]:
        return [row for row in self.rows if row.failure]


class FrozenRuleMetrics(ClassificationMetrics):
    """The metrics on a test set of a rule that was fitted without it.

    Attributes:
        error: The fraction of incorrect verdicts.
        abstained: For a rule that abstains, the fraction of trials on which it does. The other
            metrics exclude those trials.
    """

    balanced_accuracy: Estimate
    false_positive_rate: Estimate | None
    error: Estimate
    abstained: Estimate | None


class TestSet(Record):
    """The metrics on the trials of `test`.

    Attributes:
        missing_verdicts: The trials that were excluded because their reply reached no verdict.
        skipped: The reason for each repair that was scored on the main data only.
    """

    name: str
    trials: int
    true_trials: int | None
    groups: int
    missing_verdicts: int
    scored: dict[PredictorName, FrozenRuleMetrics]
    skipped: dict[PredictorName, str]
    auc: dict[ScoreName, Estimate]

    @property
    def verdict_fraction(self) -> float:
        return self.trials / (self.trials + self.missing_verdicts)


class LabelError(Record):
    """`probability` is the held-out probability of the class that `label` denies.

    With more than two classes, that is `suggestion`, a class index like `label`.
    """

    id: str
    label: bool | int
    suggestion: int | None = Field(default=None, exclude_if=is_none)
    probability: float
    score: float | None
    text: str


class LabelErrors(Record):
    """The `count` trials whose label `predictor` confidently contradicts, most confident first.

    A result may be shared, so it has only the first `MAX_STORED_LABEL_ERRORS` of `rows`. The table
    of trials has all of them, in `LABEL_ERROR_COLUMNS`.
    """

    predictor: RepairName
    min_probability: float
    count: int
    rows: list[LabelError]
