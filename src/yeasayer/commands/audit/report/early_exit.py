"""The report section on accuracy against cost by layer, and the layer that is saved."""

from yeasayer.commands.audit.report.probe import format_position, format_probe_location
from yeasayer.commands.audit.result import AuditResult
from yeasayer.commands.audit.result.probe import LocationProfile
from yeasayer.core.outputs import ANSWER
from yeasayer.repairs.results import ProbeSite
from yeasayer.reporting import charts
from yeasayer.reporting.document import Cell, Column, Figure, Measure, Measures, Section, Table


def build_early_exit_section(result: AuditResult) -> Section | None:
    scored = result.repairs.scored if result.repairs else {}
    probe, rung, repair = result.probe, result.ladder.probe, scored.get("probe")
    if probe is None or rung is None or repair is None or (site := repair.site) is None:
        return None
    if all(row.cost == 1 for row in probe.profile):
        return None
    measures = [
        Measure("Saved site", format_probe_location(site), description="For the repair probe."),
        Measure("Its cost", site.cost, ".0%", "The fraction of the layers that judge runs."),
        Measure(
            "Balanced accuracy",
            repair.balanced_accuracy,
            ".1%",
            "Each fold picks the cheapest site that is about as good as its best.",
        ),
        Measure("At the best site", rung.balanced_accuracy, ".1%", "The ladder's probe."),
    ]
    if (certified := scored.get("certified")) and certified.site:
        measures += [
            Measure("Certified site", format_probe_location(certified.site)),
            Measure("Certified cost", certified.site.cost, ".0%"),
        ]
    figure = Figure(
        "early-exit",
        "Held-out balanced accuracy against cost. The dot marks the saved site.",
        lambda: _plot_accuracy_by_cost(probe.profile, site),
    )
    columns = [
        *map(Column, ("Position", "Layer")),
        Column("Cost", ".0%"),
        Column("Balanced accuracy", ".1%"),
        Column("AUC", ".3f"),
        Column("Folds that chose it"),
    ]
    return Section(
        "Early exit",
        [
            figure,
            Measures("early-exit-choice", measures),
            Table("early-exit", columns, _build_rows(probe.profile, site)),
        ],
        guide="A probe judge runs only the layers below its probe. The table lists each site that "
        "has a higher AUC than every cheaper one, or that was chosen. Its accuracies use no tuned "
        "threshold, and flatter a site that you pick from it.",
    )


def _is_at_site(row: LocationProfile, site: ProbeSite) -> bool:
    return (row.position, row.layer) == (site.position, site.layer)


def _build_rows(profile: list[LocationProfile], site: ProbeSite) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    best_auc = 0.0
    for row in sorted(profile, key=lambda row: (row.cost, -row.probe_auc)):
        is_saved = _is_at_site(row, site)
        if row.probe_auc > best_auc or row.exported_folds or is_saved:
            position = format_position(row) + (" (saved)" if is_saved else "")
            metrics = row.cost, row.balanced_accuracy, row.probe_auc
            rows.append([position, row.layer, *metrics, row.exported_folds])
        best_auc = max(best_auc, row.probe_auc)
    return rows


def _plot_accuracy_by_cost(profile: list[LocationProfile], site: ProbeSite) -> charts.Chart:
    lines: dict[str, list[charts.Point]] = {}
    saved_points = []
    for row in profile:
        assert row.cost is not None and row.balanced_accuracy is not None
        name = format_position(row)
        # Every site at the answer token has the same cost, so they form no curve.
        if row.position != ANSWER or _is_at_site(row, site):
            lines.setdefault(name, []).append((row.cost, row.balanced_accuracy))
        if _is_at_site(row, site):
            saved_points.append({"series": name, "x": row.cost, "y": row.balanced_accuracy})
    chart = charts.build_line_plot(
        lines, "Layers run", "Balanced accuracy", x_format=".0%", y_format=".0%"
    )
    mark, encoding = {"type": "circle", "size": 160}, chart["layer"][-1]["encoding"]
    chart["layer"].append(charts.build_layer(saved_points, mark, **encoding))
    return chart
