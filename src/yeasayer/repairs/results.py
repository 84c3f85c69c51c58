"""The metrics of the repairs, as `result.json` stores them."""

from operator import is_none, not_
from typing import Self

from pydantic import Field, model_validator

from yeasayer.core.classification import ClassificationMetrics, ReliabilityBin
from yeasayer.core.records import Estimate, ProbeLocation, Record
from yeasayer.core.repairs import Rate, RepairName, ScoreName
from yeasayer.repairs.guarantee import Guarantee


class Calibration(Record):
    """P(true) = 1 / (1 + exp(-(slope * score + intercept))).

    Attributes:
        base_rate: The fraction of true rows that the probability assumes, or None if unknown.
        fitted_to_labels: If False, the slope is not fitted and the probability is uncalibrated.
    """

    slope: float = Field(ge=0)
    intercept: float
    base_rate: Rate | None = None
    fitted_to_labels: bool = False


class ClassRule(Record):
    """Maps a row's scores, one for each of more than two classes, to a logit for each class.

    The verdict is the class with the highest logit. The probabilities are the softmax of the logits
    times `Calibration.slope`, which is an inverse temperature.

    Attributes:
        offsets: Added to the scores.
        cuts: If set, the verdict is the number of cuts below the expected level instead.
        level_values: With `cuts`, the value of each level.
    """

    offsets: tuple[float, ...] = Field(default=(), exclude_if=not_)
    cuts: tuple[float, ...] = Field(default=(), exclude_if=not_)
    level_values: tuple[float, ...] = Field(default=(), exclude_if=not_)

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if bool(self.offsets) == bool(self.cuts):
            raise ValueError("exactly one of offsets and cuts must be set")
        if self.cuts and len(self.level_values) != len(self.cuts) + 1:
            raise ValueError("level_values must have one more value than cuts")
        if self.cuts != tuple(sorted(self.cuts)):
            raise ValueError("cuts must be in ascending order")
        return self

    @property
    def class_count(self) -> int:
        return len(self.offsets or self.level_values)


class SegmentThresholds(Record):
    """A threshold for each value of `column`. Other values take the rule's own threshold."""

    column: str
    thresholds: dict[str, float]


class ProbeSite(ProbeLocation):
    """A location, with the fraction of the model's layers that a judge runs to reach it."""

    cost: float


class Repair(ClassificationMetrics):
    """The metrics of one repair on held-out groups.

    Attributes:
        change: Balanced accuracy minus that of no repair, on the same trials.
        calibration_error: Expected calibration error over ten bins.
        labels: The number of labeled trials that the repair requires.
        trials: The number of trials that were scored.
        threshold: Fitted on all trials, like `calibration`. None if the score is uninformative.
        score: What `threshold` applies to. Results of format 1 may omit it for the probe.
        abstain_above: If set, a score above this and at most `threshold` gets no verdict.
        classes: Set with more than two classes, which changes the other fields as in `Rule`. The
            calibration metrics are then those of the verdict's probability.
        site: Where the saved rule reads its hidden state, if it is a probe.
    """

    balanced_accuracy: Estimate
    change: Estimate | None
    calibration_error: float
    brier: float
    labels: int
    trials: int
    threshold: float | None
    calibration: Calibration
    reliability: list[ReliabilityBin] = Field(default_factory=list, exclude_if=not_)
    score: ScoreName = Field(default="margin", exclude_if=lambda name: name == "margin")
    abstain_above: float | None = Field(default=None, exclude_if=is_none)
    guarantee: Guarantee | None = Field(default=None, exclude_if=is_none)
    segments: SegmentThresholds | None = Field(default=None, exclude_if=is_none)
    classes: ClassRule | None = Field(default=None, exclude_if=is_none)
    site: ProbeSite | None = Field(default=None, exclude_if=is_none)


class Placeholder(Record):
    """Content-free calibration with a single placeholder, whose margin is the threshold."""

    text: str
    margin: float
    balanced_accuracy: Estimate


class AchievedRates(Record):
    """The held-out rates of the threshold for a `target` false-positive rate."""

    target: float
    false_positive_rate: Estimate
    true_positive_rate: Estimate


class CurvePoint(Record):
    """Held-out balanced accuracy of a threshold fitted on `labels` randomly sampled trials.

    `low` and `high` are the 10th and 90th percentiles over the repetitions.
    """

    labels: int
    mean: float
    low: float
    high: float


class Repairs(Record):
    """The comparison of all repairs.

    Attributes:
        skipped: The reason for each repair that was not scored.
        no_threshold: The reason that no threshold is offered, or None if one is.
        base_rate: The positive rate used for centering, from `--base-rate` or from the labels.
        class_prior: With more than two classes, the rate of each, in place of `base_rate`.
    """

    scored: dict[RepairName, Repair]
    skipped: dict[RepairName, str]
    no_threshold: str | None
    base_rate: float | None
    class_prior: list[float] | None = Field(default=None, exclude_if=is_none)
    base_rate_from_labels: bool
    placeholders: list[Placeholder]
    target: AchievedRates | None
    curve: list[CurvePoint]
    notes: list[str]
