"""Render a Vega-Lite chart as SVG or PDF."""

import hashlib
import json
from typing import Any

from yeasayer.core.stage_cache import get_stage_cache
from yeasayer.reporting.cells import escape_control_characters
from yeasayer.reporting.charts import (
    GRAY,
    GRID_COLOR,
    MUTED_COLOR,
    SERIES_COLORS,
    TEXT_COLOR,
    Chart,
)
from yeasayer.reporting.label_wrapping import wrap_labels
from yeasayer.reporting.renderer import Renderer
from yeasayer.reporting.svg_text import FONT_FAMILY, FONT_SIZE, set_text_lengths

DESKTOP_WIDTH, MOBILE_WIDTH = 820, 350
_RENDERER = Renderer()


def render_svg(chart: Chart, width: int = DESKTOP_WIDTH) -> str:
    specification = _apply_layout(chart, width)

    def render() -> str:
        return set_text_lengths(_RENDERER.render_chart(specification, "svg").decode(), _RENDERER)

    if (cache := get_stage_cache()) is None:
        return render()
    key = hashlib.sha256(json.dumps(specification).encode()).hexdigest()
    return cache.get_or_compute(key, render)


def render_pdf(chart: Chart) -> bytes:
    return _RENDERER.render_chart(_apply_layout(chart, DESKTOP_WIDTH), "pdf")


def _apply_layout(chart: Chart, width: int) -> Chart:
    sizing = {"width": width, "autosize": {"type": "fit-x", "contains": "padding"}}
    return {**sizing, "config": _build_theme(width), **wrap_labels(_escape_strings(chart), width)}


def _escape_strings(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _escape_strings(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_escape_strings(value) for value in node]
    return escape_control_characters(node) if isinstance(node, str) else node


def _build_theme(width: int) -> Chart:
    label_style = {
        "labelColor": MUTED_COLOR,
        "labelFontSize": FONT_SIZE,
        "titleColor": MUTED_COLOR,
        "titleFontSize": FONT_SIZE,
    }
    line_style = {"gridColor": GRID_COLOR, "domainColor": GRAY, "tickColor": GRAY}
    return {
        "background": "transparent",
        "font": FONT_FAMILY,
        "view": {"stroke": None},
        "mark": {"aria": False, "color": SERIES_COLORS[0]},
        "text": {"color": TEXT_COLOR, "fontSize": FONT_SIZE},
        "range": {"category": [*SERIES_COLORS]},
        "axis": label_style | line_style | {"titleFontWeight": "normal", "titlePadding": 8},
        "axisXDiscrete": {"labelOverlap": True},
        "axisXQuantitative": {"tickCount": width // 70, "labelSeparation": 4},
        "axisYQuantitative": {"tickCount": 5, "domain": False, "ticks": False, "labelPadding": 6},
        "legend": label_style | {"orient": "top", "title": None, "columns": width // 170},
    }
