"""Build the report of minimal foil generation."""

from yeasayer.commands.foils.result import FoilResult
from yeasayer.reporting.document import Column, Document, Section, Table

_ACCEPTED = "accepted"


def build_foils_report(result: FoilResult) -> Document:
    outcomes = Table(
        "yield",
        [Column("Outcome"), Column("Foils", ","), Column("Share", ".0%")],
        [
            (outcome, count, count / result.instances)
            for outcome, count in {_ACCEPTED: result.accepted, **result.rejections}.items()
        ],
    )
    attempts = Table(
        "attempts",
        [Column("Proof"), Column("Conclusion"), Column("Foil"), Column("Outcome")],
        [
            (attempt.id, attempt.conclusion, attempt.foil, attempt.rejected or _ACCEPTED)
            for attempt in result.attempts
        ],
    )
    return Document(
        title="Minimal foils",
        subtitle=f"Written by {result.writer}, checked by {result.checker}",
        verdict="model-labelled",
        finding=f"{result.accepted:,} of {result.instances:,} foils were accepted.",
        next_step=(
            "Read them, since a model vouched for their labels. Then audit a third model: the "
            "checker would score too well on foils that it chose."
            if result.accepted
            else "Read the attempts in the report, and name a stronger writer."
        ),
        sections=[
            Section("Yield", [outcomes], show_in_terminal=True),
            Section("Attempts", [attempts]),
        ],
        notes=[
            f"On {2 * result.checked:,} sentences whose {check} is known, the checker's AUC is "
            f"{auc:.2f}."
            for check, auc in result.checker_auc.items()
        ],
    )
