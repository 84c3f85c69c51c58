"""Numerical precisions for local inference, and the record of their rounding error."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from pydantic import JsonValue

from yeasayer.core.records import Record

AUTO = "auto"
FLOAT32 = "float32"
# Matrix products in float16; the residual stream, norms and logits in float32.
MIXED = "float16-mixed"
PRECISIONS = (FLOAT32, MIXED, "float16", "bfloat16")
# The key of a `PrecisionCheck` in a backend's metadata.
PRECISION_CHECK = "precision_check"

# Errors are fractions of the variation between trials.
# docs/reference/results.md gives their effect on AUC.
MAX_MARGIN_ERROR = 0.03
MAX_STATE_ERROR = 0.05


class PrecisionCheck(Record):
    """The error of one reduced precision against float32, on a sample of the trials.

    Attributes:
        precision: The precision that was checked, which may have been rejected.
        margin_error: The SD of the margins' error, divided by their SD. None if they do not vary.
        state_error: The same ratio for hidden states, averaged over dimensions, in the worst
            layer. None if no states were captured, or if they do not vary.
        overflowed: Whether an activation exceeded the range of float16.
        accurate: Whether there was no overflow and both errors are within their limits.
    """

    precision: str
    trials: int
    margin_error: float | None
    state_error: float | None
    overflowed: bool
    accurate: bool


@runtime_checkable
class HasPrecision(Protocol):
    """A backend whose arithmetic can be changed between calls.

    Attributes:
        reduced_precision: The precision to check against float32, or None to skip the check.
        can_fall_back: Whether float32 replaces that precision if it fails the check.
    """

    reduced_precision: str | None
    can_fall_back: bool

    def set_precision(self, precision: str, check: PrecisionCheck | None = None) -> None:
        """Run later requests in `precision`, and report `check` in the metadata."""


def get_precision_check(metadata: Mapping[str, JsonValue]) -> PrecisionCheck | None:
    check = metadata.get(PRECISION_CHECK)
    return None if check is None else PrecisionCheck.model_validate(check)


def is_rounding_suspect(metadata: Mapping[str, JsonValue]) -> bool:
    """Return True if the outputs have a reduced precision that was not shown to be accurate."""
    if metadata.get("precision", FLOAT32) == FLOAT32:
        return False
    check = get_precision_check(metadata)
    return check is None or not check.accurate
