"""The result schema of minimal foil generation."""

from typing import Literal

from yeasayer.core.records import Record


class FoilAttempt(Record):
    """The foil generated for one conclusion. `rejected` names the first check that it failed."""

    id: str
    conclusion: str
    foil: str
    rejected: str | None


class FoilResult(Record):
    """All attempts, and the counts of accepted and rejected foils.

    Attributes:
        checked: The number of foils that reached the checker.
        checker_auc: By check, the checker's AUC on `2 * checked` sentences with known answers.
    """

    format: Literal[1] = 1
    kind: Literal["foils"] = "foils"
    writer: str
    checker: str
    instances: int
    accepted: int
    rejections: dict[str, int]
    checked: int
    checker_auc: dict[str, float]
    attempts: list[FoilAttempt]
