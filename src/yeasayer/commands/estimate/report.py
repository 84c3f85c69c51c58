"""The report of `estimate`."""

from functools import partial

from yeasayer.commands.estimate.result import EstimateResult, Rate, SystemRate
from yeasayer.reporting.cells import format_cell_with_reason, format_count, to_percentage_points
from yeasayer.reporting.charts import build_interval_plot
from yeasayer.reporting.document import Cell, Column, Document, Figure, Section, Table

_METHODS = {
    "labels": "corrected by the labelled rows",
    "audit": "corrected by the error rates in the judge's audit",
    "mixed": "corrected by the labelled rows, or by the audit for a system with few labels",
}
_GUIDE = (
    "The true rate is that of the population from which these rows were drawn. The raw rate counts "
    "the judge's verdicts as they are. Brackets are 95% intervals."
)


def build_estimate_report(result: EstimateResult) -> Document:
    groups = "" if result.groups == result.rows else f" in {format_count(result.groups, 'group')}"
    unjudged = f", {result.unjudged_rows:,} with no verdict" if result.unjudged_rows else ""
    raw_rate = "undefined" if result.raw_rate.value is None else f"{result.raw_rate.value:.1%}"
    return Document(
        title=f"Rates in {result.source}",
        subtitle=f"{format_count(result.rows, 'row')}{groups}, {result.labelled_rows:,} "
        f"labelled{unjudged}",
        verdict="estimate",
        finding=f"The true rate of {result.positive!r} is "
        f"{format_cell_with_reason(result.rate, '.1%')}, {_METHODS[result.method]}. The judge's "
        f"raw rate is {raw_rate}.",
        next_step=_describe_label_plans(result),
        sections=[
            _build_rates_section(result),
            *_build_level_sections(result),
            *_build_difference_sections(result),
        ],
        notes=result.notes,
    )


def _describe_label_plans(result: EstimateResult) -> str:
    if result.rate.value is None:
        return "The judge errs differently here than in its audit. Label a sample of these rows."
    if result.systems:
        return "Compare the systems by their differences, not by the overlap of their intervals."
    destination = "in the audit" if result.method == "audit" else "of these rows"
    sentences = [
        f"An interval {100 * plan.width:.1f} points wide takes "
        + (
            "more rows, and not only more labels."
            if plan.more_labels is None
            else f"about {plan.more_labels:,} more labels {destination}."
        )
        for plan in result.label_plans
    ]
    is_first_unreachable = result.label_plans and result.label_plans[0].more_labels is None
    return " ".join(sentences[:1] if is_first_unreachable else sentences)


def _build_rates_section(result: EstimateResult) -> Section:
    rates: list[tuple[str, Rate]] = []
    parts: list[tuple[str, list[SystemRate], Rate]] = [
        (row.name, row.systems, row) for row in result.classes
    ]
    for name, systems, overall in parts or [("", result.systems, result)]:
        rates += [(_join_names(name, system.name), system) for system in systems]
        rates.append((name if name and not systems else _join_names(name, "all rows"), overall))
    name_title = ": ".join(filter(None, ["Class" if result.classes else "", result.by]))
    columns = [Column(name_title), Column("True rate", ".1%"), Column("Raw rate", ".1%")]
    columns += [Column("Labels alone", ".1%"), Column("Rows", ","), Column("Labelled", ",")]
    table = Table(
        "rates",
        columns,
        [
            [name, rate.rate, rate.raw_rate, rate.labels_only, rate.rows, rate.labelled_rows]
            for name, rate in rates
        ],
    )
    chart = partial(
        build_interval_plot,
        [(name, value) for name, rate in rates for value in (rate.rate, rate.raw_rate)],
        "Rate",
        format=".0%",
        series=["true rate", "raw rate"] * len(rates),
    )
    figure = Figure("rates", "The true rate beside the judge's raw rate.", chart)
    return Section("Rates", [table, figure], show_in_terminal=True, guide=_GUIDE)


def _build_difference_sections(result: EstimateResult) -> list[Section]:
    if not result.differences:
        return []
    differences = Table(
        "differences",
        [
            Column("Systems"),
            Column("True difference, points", "+.1f"),
            Column("Raw difference", "+.1f"),
            Column("Shared groups", ","),
        ],
        [
            [
                _join_names(name, f"{row.first} − {row.second}"),
                to_percentage_points(row.difference),
                to_percentage_points(row.raw_difference),
                row.shared_groups,
            ]
            for name, rows in [(row.name, row.differences) for row in result.classes]
            or [("", result.differences)]
            for row in rows
        ],
    )
    plans = Table(
        "label-plans",
        [Column(result.by or ""), Column("Width, points", ".1f"), Column("More labels", ",")],
        [
            [system.name, 100 * plan.width, plan.more_labels or "needs more rows"]
            for system in result.systems
            for plan in system.label_plans
        ],
    )
    guide = (
        "Systems are paired on the groups that they share. The intervals hold together at 95%, "
        "whatever the number of pairs."
    )
    plans_guide = (
        f"The labels that would narrow each system's interval for {result.positive!r} by a "
        "quarter, and by half."
    )
    return [
        Section("Differences", [differences], show_in_terminal=True, guide=guide),
        Section(
            "Labels for a narrower interval", [plans], show_in_terminal=True, guide=plans_guide
        ),
    ]


def _build_level_sections(result: EstimateResult) -> list[Section]:
    rows: list[list[Cell]] = [[row.name, row.mean] for row in result.mean_levels]
    table = Table("mean-levels", [Column(result.by or ""), Column("True mean", ".2f")], rows)
    return [Section("Mean level", [table], show_in_terminal=True)] if rows else []


def _join_names(class_name: str, name: str) -> str:
    return f"{class_name}: {name}" if class_name else name
