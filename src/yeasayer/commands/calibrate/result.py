"""The result of `calibrate`, as `result.json` stores it."""

from typing import Literal

from yeasayer.core.records import Record


class CalibrateResult(Record):
    """A threshold fitted to a base rate. `true_rows` counts the rows that it predicts true."""

    format: Literal[1] = 1
    kind: Literal["calibrate"] = "calibrate"
    model: str | None
    task: str
    base_rate: float
    threshold: float
    rows: int
    true_rows: int
    notes: list[str]
