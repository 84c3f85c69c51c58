"""Building blocks of figures, as plain Vega-Lite dicts.

Use only these colors: in dark mode, the page replaces them according to `DARK_MODE_COLORS`. Put
users' text in a chart's data, never in an expression or a field name.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from yeasayer.core.records import Estimate

Chart = dict[str, Any]
Point = tuple[float, float]

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2630", "#5d6877", "#e2e5ea"
BLUE, ORANGE, GREEN = "#2a69b8", "#d9741c", "#238a6b"
PURPLE, RED, GRAY = "#8659b5", "#c2414b", "#8b95a3"
SERIES_COLORS = (BLUE, ORANGE, GREEN, PURPLE, RED, GRAY)
DARK_MODE_COLORS = {
    TEXT_COLOR: "#e4e8ee",
    MUTED_COLOR: "#9da8b6",
    GRID_COLOR: "#2e3540",
    BLUE: "#6ca6f0",
    ORANGE: "#f0a05a",
    GREEN: "#55c4a1",
    PURPLE: "#b794e0",
    RED: "#ef8088",
    GRAY: "#7b8694",
}
LABEL_AXIS = {
    "title": None,
    "ticks": False,
    "domain": False,
    "labelColor": TEXT_COLOR,
    "labelPadding": 8,
}
_ROW_HEIGHT = 30


def build_interval_plot(
    rows: Sequence[tuple[str, Estimate]],
    title: str,
    *,
    format: str = "",
    reference: float | None = None,
    domain: Point | None = None,
    series: Sequence[str] = (),
    colors: Mapping[str, str] | None = None,
) -> Chart:
    """Plot a point and an interval for each row, top down. Undefined values are omitted.

    Args:
        format: The axis's d3 format, such as ".0%".
        reference: The position of a dashed line, such as the chance level.
        domain: The minimum range of the axis.
        series: The series name of each row. Rows with the same label are drawn side by side.
        colors: The color of each series. The default is `SERIES_COLORS`, in order.
    """
    values = [
        {
            "label": label,
            "series": series_name,
            "value": estimate.value,
            "low": estimate.low,
            "high": estimate.high,
        }
        for (label, estimate), series_name in zip(rows, series or [""] * len(rows), strict=True)
        if estimate.value is not None
    ]
    labels = {row["label"] for row in values}
    common_encoding: Chart = {
        "y": {"field": "label", "type": "nominal", "sort": None, "axis": LABEL_AXIS},
        "color": build_color_encoding(series, colors) if series else {"value": BLUE},
    }
    if has_repeated_labels := len(labels) < len(values):
        common_encoding["yOffset"] = {"field": "series", "sort": None}
        common_encoding["y"]["scale"] = {"paddingInner": 0.45}
    x = build_numeric_axis("value", title, format, domain)
    interval_encoding = {"x": x | {"field": "low"}, "x2": {"field": "high"}}
    layers = [
        *([build_reference_line("x", reference)] if reference is not None else []),
        build_layer(
            values,
            {"type": "rule", "strokeWidth": 2, "strokeCap": "round"},
            **common_encoding,
            **interval_encoding,
        ),
        build_layer(values, {"type": "circle", "size": 70, "opacity": 1}, **common_encoding, x=x),
    ]
    height = 13 * (len(values) + len(labels)) if has_repeated_labels else _ROW_HEIGHT * len(labels)
    return {"height": max(height, _ROW_HEIGHT), "layer": layers}


def build_line_plot(
    series: Mapping[str, Iterable[Point]],
    x_title: str,
    y_title: str,
    *,
    connect_points: bool = True,
    x_format: str = "",
    y_format: str = "",
    reference: float | None = None,
    y_domain: Point | None = None,
    colors: Mapping[str, str] | None = None,
) -> Chart:
    """Plot a line per series, or points if `connect_points=False`. "layer" may be extended."""
    values = [
        {"series": name, "x": x, "y": y} for name, points in series.items() for x, y in points
    ]
    mark = {"type": "line", "strokeWidth": 2} if connect_points else {"type": "circle", "size": 60}
    data_layer = build_layer(
        values,
        mark,
        x=build_numeric_axis("x", x_title, x_format),
        y=build_numeric_axis("y", y_title, y_format, y_domain),
        color=build_color_encoding(series, colors),
    )
    reference_lines = [build_reference_line("y", reference)] if reference is not None else []
    return {"height": 240, "layer": [*reference_lines, data_layer]}


def build_layer(values: Sequence[Mapping[str, object]], mark: Chart, **encoding: Chart) -> Chart:
    """Build one layer of a chart from its data, mark and encodings."""
    return {"data": {"values": [*values]}, "mark": mark, "encoding": encoding}


def build_numeric_axis(
    field: str, title: str, format: str = "", domain: Point | None = None
) -> Chart:
    """Build an x or y encoding that covers at least `domain`, and need not include zero."""
    scale: Chart = {"zero": False, **({"domain": {"unionWith": [*domain]}} if domain else {})}
    axis = {"format": format} if format else {}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale, "axis": axis}


def build_color_encoding(names: Iterable[str], colors: Mapping[str, str] | None = None) -> Chart:
    """Build the color encoding of the "series" field."""
    domain = [*dict.fromkeys(names)]
    color_range = [colors[name] for name in domain] if colors else [*SERIES_COLORS]
    return {"field": "series", "type": "nominal", "scale": {"domain": domain, "range": color_range}}


def build_reference_line(channel: str, position: float, color: str = GRAY) -> Chart:
    """Build a dashed line across the chart at `position` on `channel`, which is "x" or "y"."""
    mark = {"type": "rule", "strokeDash": [4, 3], "color": color}
    return build_layer(
        [{"at": position}], mark, **{channel: {"field": "at", "type": "quantitative"}}
    )
