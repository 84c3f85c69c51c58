"""The figures of a sweep."""

from collections.abc import Sequence

from yeasayer.commands.sweep.result import PromptMetrics, ThresholdTransfer
from yeasayer.reporting import charts

_CELL_HEIGHT = 16


def plot_accuracy_by_offset(all_metrics: Sequence[PromptMetrics]) -> charts.Chart:
    offsets = [(metrics, metrics.offset_sd.value) for metrics in all_metrics if metrics.offset_sd]
    series = {
        name: [
            (abs(offset), getattr(metrics, f"{name}_accuracy").value)
            for metrics, offset in offsets
            if offset is not None
        ]
        for name in ("forced", "repaired")
    }
    return charts.build_line_plot(
        series,
        "|Offset| in standard deviations",
        "Balanced accuracy",
        connect_points=False,
        y_format=".0%",
        reference=0.5,
        colors={"forced": charts.ORANGE, "repaired": charts.BLUE},
    )


def plot_transfer_heatmap(transfer: ThresholdTransfer) -> charts.Chart:
    """Encode accuracy as opacity, which needs no second color scale for dark mode."""
    names = transfer.configurations
    cells = [
        {"giver": source, "taker": target, "accuracy": round(accuracy, 3)}
        for source, row in zip(names, transfer.accuracy, strict=True)
        for target, accuracy in zip(names, row, strict=True)
    ]
    axis = {"type": "nominal", "sort": None, "axis": charts.LABEL_AXIS}
    opacity = {
        "field": "accuracy",
        "type": "quantitative",
        "scale": {"domain": [0.5, 1], "range": [0.04, 1], "clamp": True},
        "legend": {"format": ".0%", "symbolType": "square", "symbolFillColor": charts.BLUE},
    }
    rectangles = charts.build_layer(
        cells,
        {"type": "rect", "color": charts.BLUE},
        x=axis | {"field": "taker"},
        y=axis | {"field": "giver"},
        opacity=opacity,
    )
    return {"height": _CELL_HEIGHT * len(names), "layer": [rectangles]}
