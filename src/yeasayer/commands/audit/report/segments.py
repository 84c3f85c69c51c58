"""The report section on error rates by segment, and the sentence that names a failing one."""

from yeasayer.commands.audit.result import AuditResult
from yeasayer.commands.audit.result.measures import PredictorName, SegmentRow, Segments
from yeasayer.reporting import charts
from yeasayer.reporting.cells import format_count
from yeasayer.reporting.document import Cell, Column, Figure, Section, Table

_MAX_NAME_LENGTH = 30


def describe_predictor(name: PredictorName) -> str:
    """Return the subject of a sentence about the verdicts of `name`."""
    return {"text": "the replies", "none": "the unrepaired model"}.get(name, f"the {name} repair")


def describe_failing_segments(result: AuditResult) -> str:
    """Return a sentence that names the worst failing segment, or "" if no segment fails."""
    if result.segments is None or not result.segments.failing_rows:
        return ""
    row, *other_rows = result.segments.failing_rows
    failure, (positive, negative) = row.failure, map(_shorten_name, result.label_names[:2])
    assert failure is not None
    finding = {
        "false_positive_rate": f"{failure.value:.0%} of “{negative}” rows are misjudged",
        "false_negative_rate": f"{failure.value:.0%} of “{positive}” rows are missed",
        "error_rate": f"{failure.value:.0%} of the verdicts are wrong",
        "balanced_accuracy": f"balanced accuracy is {failure.value:.0%}",
    }[failure.metric]
    is_repaired = result.recommendation and result.recommendation.repair == "segment-thresholds"
    subject = "Without its own cut, segment" if is_repaired else "Segment"
    if result.segments.column is None:
        subject = "Family"
    others = ""
    if len(other_rows) == 1:
        others = f" So does “{_shorten_name(_format_name(other_rows[0]))}”."
    elif other_rows:
        others = f" So do {len(other_rows)} more."
    return (
        f"{subject} “{_shorten_name(_format_name(row))}” fails: {finding}, against "
        f"{failure.elsewhere:.0%} elsewhere.{others}"
    )


def build_segments_section(result: AuditResult) -> Section | None:
    if (segments := result.segments) is None:
        return None
    positive, negative = result.label_names[:2]
    columns = [
        *map(Column, (segments.column or "Family", "Fails", "Rows", f"“{positive}” rows")),
        Column(f"Errors on “{negative}”", ".1%"),
        Column(f"Errors on “{positive}”", ".1%"),
        Column("Errors", ".1%"),
        Column("Balanced accuracy", ".1%"),
        Column("AUC", ".2f"),
        Column("With own threshold", ".1%"),
        Column("Abstains on", ".1%"),
    ]
    rows: list[list[Cell]] = [
        [
            *(_format_name(row), "yes" if row.failure else "no", row.trials, row.true_trials),
            *(row.false_positive_rate, row.false_negative_rate, row.error_rate),
            row.balanced_accuracy,
            *(row.auc, row.own_threshold_accuracy, row.abstained),
        ]
        for row in segments.rows
    ]
    indices = [index for index, cell in enumerate(rows[0]) if cell is not None]
    table = Table(
        "segments",
        [columns[index] for index in indices],
        [[row[index] for index in indices] for row in rows],
    )
    guide = (
        f"Held-out error rates of {describe_predictor(segments.predictor)} in each segment. A "
        "segment fails if it is clearly worse than all other rows together, allowing for "
        f"{format_count(segments.comparisons, 'comparison')}. A small segment can be bad without "
        "failing, so read its interval."
    )
    if segments.rows[0].abstained:
        guide += " The rates exclude the rows on which it abstains."
    if is_guaranteed := segments.predictor in ("certified", "target-fpr"):
        guide += " Its guarantee holds for all rows together, not in each segment."
    can_fit_segments = not (
        segments.predictor == "text" or is_guaranteed or result.classes or result.pair
    )
    if segments.column is None and segments.failing_rows and can_fit_segments:
        guide += " If new rows have this column too, --segment fits a threshold for each value."
    figure = Figure(
        "segments",
        f"Error rates by segment{'' if result.classes else ' and label'}, with 95% intervals.",
        lambda: _plot_error_rates(segments, positive, negative),
    )
    return Section("Segments", [figure, table], guide=guide)


def _format_name(row: SegmentRow) -> str:
    return row.name or "(empty)"


def _shorten_name(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"


def _plot_error_rates(segments: Segments, positive: str, negative: str) -> charts.Chart:
    rates = [
        (_format_name(row), series, rate)
        for row in segments.rows
        for series, rate in (
            (f"“{negative}” rows", row.false_positive_rate),
            (f"“{positive}” rows", row.false_negative_rate),
            ("all rows", row.error_rate),
        )
        if rate is not None
    ]
    return charts.build_interval_plot(
        [(name, rate) for name, _, rate in rates],
        "Error rate",
        format=".0%",
        domain=(0, 0.5),
        series=[series for _, series, _ in rates],
    )
