"""The base class of serialized records, and records that several commands share."""

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    """An immutable part of a result, which is saved as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Estimate(Record):
    """A value and its 95% interval. An undefined field is None, and `reason` explains why."""

    value: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = Field(default=None, exclude_if=lambda reason: reason is None)

    def is_above(self, bound: float) -> bool:
        """Return True if the entire interval is above `bound`."""
        return self.low is not None and self.low > bound

    def is_below(self, bound: float) -> bool:
        """Return True if the entire interval is below `bound`."""
        return self.high is not None and self.high < bound


class Count(Record):
    text: str
    count: int


class AnswerMass(Record):
    """The total probability of the two answers, and the most frequent first tokens."""

    median: float
    lowest: float
    too_little: bool
    first_tokens: list[Count]


class ProbeLocation(Record):
    position: str
    layer: int
