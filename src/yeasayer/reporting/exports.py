"""Render a document's figures and tables as separate files."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from yeasayer.core.errors import ResourceError
from yeasayer.core.files import catch_write_errors
from yeasayer.core.options import check_choice
from yeasayer.core.records import Estimate
from yeasayer.reporting import drawing
from yeasayer.reporting.cells import FormattedTable
from yeasayer.reporting.document import Cell, Column, Document, Figure, Measures, Table
from yeasayer.reporting.markup import render_latex_table, render_markdown_table
from yeasayer.reporting.renderer import RendererError
from yeasayer.tables.write import write_table

FORMATS = ("svg", "pdf", "csv", "md", "tex")


def render_exports(document: Document, formats: Collection[str]) -> dict[str, bytes]:
    """Return the content of each file by its name."""
    for name in formats or [""]:
        check_choice("--format", name, FORMATS)
    blocks = [block for section in document.sections for block in section.blocks]
    figures = [block for block in blocks if isinstance(block, Figure)]
    tables = [block for block in blocks if isinstance(block, Table | Measures)]
    files = {}
    for suffix in dict.fromkeys(formats):
        selected_blocks: Sequence[Figure | Table | Measures] = (
            figures if suffix in ("svg", "pdf") else tables
        )
        stems = _deduplicate_names(
            "-".join(re.findall(r"\w+", block.name.lower()))[:60] for block in selected_blocks
        )
        for block, stem in zip(selected_blocks, stems, strict=True):
            files[f"{stem}.{suffix}"] = _render_block(block, suffix)
    return files


def _render_block(block: Figure | Table | Measures, suffix: str) -> bytes:
    if isinstance(block, Figure):
        # The text is dark, so a standalone file needs a light background.
        chart = block.chart() | {"background": "white"}
        try:
            return (
                drawing.render_pdf(chart) if suffix == "pdf" else drawing.render_svg(chart).encode()
            )
        except RendererError as error:
            raise ResourceError(
                f"Cannot export figures: {error}. To export only tables, set --format to "
                "'csv,md,tex'."
            ) from error
    if suffix == "csv":
        with (
            catch_write_errors(Path("$TMPDIR")),
            TemporaryDirectory(prefix="yeasayer-") as directory,
        ):
            write_table(_build_frame(block), path := Path(directory, "table.csv"))
            return path.read_bytes()
    return (render_markdown_table if suffix == "md" else render_latex_table)(
        FormattedTable.from_block(block)
    ).encode()


def _build_frame(block: Table | Measures) -> pl.DataFrame:
    if isinstance(block, Measures):
        columns = [*map(Column, ("Measure", "Value", "Meaning"))]
        block = Table(
            block.name,
            columns,
            [[measure.label, measure.value, measure.description] for measure in block.rows],
        )
    split_columns = [
        split_column
        for index, column in enumerate(block.columns)
        for split_column in _split_estimates(column.title, [row[index] for row in block.rows])
    ]
    titles = _deduplicate_names(title for title, _ in split_columns)
    return pl.DataFrame(
        pl.Series(title, cells, strict=False)
        for title, (_, cells) in zip(titles, split_columns, strict=True)
    )


def _split_estimates(
    title: str, cells: list[Cell]
) -> Iterator[tuple[str, Sequence[str | float | None]]]:
    """Yield a column of values, then columns for the estimates' bounds and reasons, if any."""
    yield title, [cell.value if isinstance(cell, Estimate) else cell for cell in cells]
    estimates = [cell if isinstance(cell, Estimate) else None for cell in cells]
    if any(estimates):
        yield f"{title} low", [estimate.low if estimate else None for estimate in estimates]
        yield f"{title} high", [estimate.high if estimate else None for estimate in estimates]
    if any(reasons := [estimate.reason if estimate else None for estimate in estimates]):
        yield f"{title} reason", reasons


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    used_names: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in used_names:
            number += 1
            candidate = f"{name}-{number}"
        used_names[candidate] = None
    return [*used_names]
