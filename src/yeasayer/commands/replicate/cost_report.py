"""Build the report of a replication's estimated cost."""

from yeasayer.commands.replicate.result import CostResult
from yeasayer.reporting.document import Column, Document, Section, Table

_COST_COLUMNS = (
    *map(Column, ("Model", "Study", "Trials", "Tokens")),
    Column("Disk, MB", ",.0f"),
    Column("Minutes", ",.1f"),
)


def build_cost_report(cost: CostResult) -> Document:
    pending_studies = [study for study in cost.studies if not study.refused]
    rows = [
        (
            study.model,
            study.study,
            study.trials,
            study.tokens,
            study.bytes / 1e6,
            study.seconds / 60,
        )
        for study in pending_studies
    ]
    minutes = sum(study.seconds for study in pending_studies) / 60
    duration = f"{minutes:,.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    finding = (
        f"{sum(study.tokens for study in pending_studies):,} tokens of inference are left. They "
        f"take {sum(study.bytes for study in pending_studies) / 1e9:,.1f} GB of disk, and at "
        f"least {duration} at the {cost.flops / 1e9:,.0f} GFLOP/s measured here."
    )
    notes = [
        "Stored outputs are not counted. Nor are downloads, replies, the second pass of qa, or "
        "the analyses. Reasoning is counted at its whole budget.",
        *(
            f"{model.label} will not be tested. {model.unavailable}"
            for model in cost.models
            if model.unavailable
        ),
        *(
            f"{study.model} will not run {study.study}. {study.refused}"
            for study in cost.studies
            if study.refused
        ),
    ]
    sections = [Section("By study", [Table("cost", _COST_COLUMNS, rows)], show_in_terminal=True)]
    return Document("The cost of the replication", "", "", finding, "", sections, notes)
