"""Escape text cells that a spreadsheet would evaluate as formulas."""

from collections.abc import Callable
from dataclasses import replace

import polars as pl

from yeasayer.tables.table import Table

TASK_COLUMN = "yeasayer_task"
# Columns that identify our tables: trials, verdicts, and the trials of a run.
_EXPORT_SIGNATURES = ({TASK_COLUMN}, {"id", "verdict", "margin"}, {"id", "group", "text_verdict"})

# Apostrophes before a formula are escaped too, so that removing one always restores the text.
_FORMULA = r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r\n])"
_NUMBER = r"^[+-]?[0-9]*\.?[0-9]+(?:[eE][+-]?[0-9]+)?$"


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each cell or header that would be evaluated."""

    def escape_text(text: pl.Expr) -> pl.Expr:
        is_formula = text.str.contains(f"^{_FORMULA}") & ~text.str.contains(_NUMBER)
        return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)

    return _transform_text(frame, escape_text)


def unescape_exported_table(table: Table, *, has_quoted_header: bool = False) -> Table:
    """Undo `escape_formulas` if we wrote `table`. Otherwise a leading apostrophe is data.

    `write_table` quotes its header. A spreadsheet saves it without quotes, but keeps the columns.
    """
    if not has_quoted_header and not any(
        map({*table.frame.columns}.issuperset, _EXPORT_SIGNATURES)
    ):
        return table
    frame = _transform_text(table.frame, lambda text: text.str.replace(f"^'({_FORMULA})", "${1}"))
    return replace(table, frame=frame)


def _transform_text(frame: pl.DataFrame, transform: Callable[[pl.Expr], pl.Expr]) -> pl.DataFrame:
    cells = frame.with_columns(
        transform(pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String))
    )
    header = pl.select(transform(pl.lit(pl.Series(frame.columns)))).to_series()
    if header.is_unique().all():
        cells.columns = header.to_list()
    return cells
