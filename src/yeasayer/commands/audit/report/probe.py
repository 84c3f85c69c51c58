"""The report sections on the probe's layer profile, geometry and transfer."""

from yeasayer.commands.audit.result import AuditResult
from yeasayer.commands.audit.result.probe import ProbeDetails
from yeasayer.core.options import DEFAULT_PROBE_C
from yeasayer.core.outputs import ANSWER, LAST_INPUT, MEAN
from yeasayer.core.records import ProbeLocation
from yeasayer.reporting import charts
from yeasayer.reporting.cells import mark_undefined
from yeasayer.reporting.document import Cell, Column, Figure, Measure, Measures, Section, Table

_POSITION_NAMES = {LAST_INPUT: "last input token", ANSWER: "answer token", MEAN: "mean over tokens"}
_NO_COSINE_REASON = "it needs the model's own head, and class means that differ"
_NO_VARIANCE_REASON = "the scores do not vary within a class"


def format_probe_location(location: ProbeLocation) -> str:
    return f"layer {location.layer}, {format_position(location)}"


def build_layers_section(result: AuditResult) -> Section | None:
    probe, rung = result.probe, result.ladder.probe
    if probe is None or rung is None:
        return None
    rows = [
        Measure(
            "Nested AUC", rung.auc, ".3f", "Each fold picks a site without its held-out groups."
        ),
        Measure(
            "Non-nested AUC",
            probe.non_nested_auc,
            ".3f",
            "The best site in hindsight, which is flattered by having been picked.",
        ),
        Measure(
            "Rival sites",
            probe.effective_sites,
            ".1f",
            "The independent sites that could have won.",
        ),
        Measure("Final site", format_probe_location(probe.site), description="Picked on all rows."),
    ]
    if probe.threshold is not None:
        rows.append(Measure("Final threshold", probe.threshold, ".3f", "On that site's score."))
    if probe.c_values != (DEFAULT_PROBE_C,):
        description = (
            f"The inverse L2 strength, among {', '.join(f'{c:g}' for c in probe.c_values)}."
        )
        rows.append(Measure("Final C", f"{probe.c:g}", description=description))
    columns = [
        Column("Position"),
        Column("Layer"),
        Column("Probe AUC", ".3f"),
        Column("Logit lens AUC", ".3f"),
        Column("Folds that chose it"),
    ]
    location_rows: list[list[Cell]] = [
        [
            format_position(location),
            location.layer,
            location.probe_auc,
            location.lens_auc,
            location.folds,
        ]
        for location in probe.profile
    ]
    if probe.profile[0].cost is not None:
        columns += [Column("Balanced accuracy", ".1%"), Column("Cost", ".0%")]
        columns.append(Column("Folds that chose it for early exit"))
        for cells, location in zip(location_rows, probe.profile, strict=True):
            cells += [location.balanced_accuracy, location.cost, location.exported_folds]
    guide = "A probe learns its own direction at each layer"
    if len(result.provenance.answers) > 2:
        del columns[3]
        for cells in location_rows:
            del cells[3]
    else:
        guide += (
            ", where the logit lens uses the model's. A probe well above the lens finds something "
            "that the output does not read"
        )
    caption = "Held-out AUC by layer. Dots mark the sites that folds chose, larger for more folds."
    return Section(
        "Layers",
        [
            Figure("layer-profile", caption, lambda: _plot_layer_profile(probe)),
            Measures("layer-choice", rows),
            Table(
                "layer-profile",
                columns,
                location_rows,
                collapsed_label="Every site, and the folds that chose it",
            ),
        ],
        guide=f"{guide}.",
    )


def build_geometry_section(result: AuditResult) -> Section | None:
    if (probe := result.probe) is None:
        return None
    readout_d_prime = (
        mark_undefined(result.margins.d_prime, _NO_VARIANCE_REASON)
        if result.margins
        else mark_undefined(None, "there are no margins")
    )
    rows = [
        Measure("d′ along the readout", readout_d_prime, ".2f", "What the margin sees."),
        Measure(
            "d′ along the probe",
            mark_undefined(probe.d_prime, _NO_VARIANCE_REASON),
            ".2f",
            "On held-out groups.",
        ),
        Measure(
            "cos(Δμ, u)",
            mark_undefined(probe.readout_cosine, _NO_COSINE_REASON),
            ".3f",
            "Between the last layer's difference of class means and the readout.",
        ),
    ]
    if result.classes:
        # These measures need a single direction between two classes.
        rows = []
    if errors := probe.on_errors:
        rows += [
            Measure("Trials answered wrongly", errors.trials, description="With no repair."),
            Measure("Probe accuracy on them", errors.accuracy, ".1%", "Plain, not balanced."),
            Measure("Probe AUC on them", errors.auc, ".3f"),
        ]
    if result.classes:
        return Section("What the probe finds", [Measures("geometry", rows)]) if rows else None
    return Section(
        "What the probe finds",
        [Measures("geometry", rows)],
        guide="d′ is the distance between the classes, in standard deviations. A cosine near zero "
        "means that they differ mostly in directions that the output ignores.",
    )


def build_transfer_section(result: AuditResult) -> Section | None:
    if result.probe is None or not (transfer := result.probe.transfer):
        return None
    titles = ("Margin AUC", "Probe AUC", "Transferred AUC")
    columns = [
        Column(transfer[0].column),
        Column("Trials"),
        *(Column(title, ".3f") for title in titles),
    ]
    rows: list[list[Cell]] = [
        [row.value, row.trials, row.margin_auc, row.probe_auc, row.transferred_auc]
        for row in transfer
    ]
    return Section(
        "Transfer",
        [Table("transfer", columns, rows)],
        guide=f"The transferred probe was trained only on other values of {transfer[0].column}. "
        "If it falls well below the usual probe, what that one reads is particular to each value.",
    )


def format_position(location: ProbeLocation) -> str:
    return _POSITION_NAMES.get(location.position, location.position)


def _plot_layer_profile(probe: ProbeDetails) -> charts.Chart:
    lines: dict[str, list[charts.Point]] = {}
    selected_points = []
    for location in probe.profile:
        name = f"probe, {format_position(location)}"
        lines.setdefault(name, []).append((location.layer, location.probe_auc))
        if location.folds:
            selected_points.append(
                {"series": name, "x": location.layer, "y": location.probe_auc, "n": location.folds}
            )
    if lens := [
        (location.layer, location.lens_auc)
        for location in probe.profile
        if location.lens_auc is not None
    ]:
        lines["logit lens"] = [*lens]
    colors = dict(zip(lines, (charts.BLUE, charts.GREEN, charts.PURPLE), strict=False))
    colors["logit lens"] = charts.ORANGE
    chart = charts.build_line_plot(
        lines, "Layer", "AUC", reference=0.5, y_domain=(0.5, 1), colors=colors
    )
    encoding = chart["layer"][-1]["encoding"]
    encoding["x"]["axis"] = {
        "format": "d",
        "labelExpr": "datum.value % 1 ? '' : datum.label",
        "grid": False,
    }
    encoding["x"]["scale"]["nice"] = False
    size = {"field": "n", "type": "quantitative", "legend": None, "scale": {"range": [30, 220]}}
    chart["layer"].append(
        charts.build_layer(selected_points, {"type": "circle"}, **encoding, size=size)
    )
    return chart
