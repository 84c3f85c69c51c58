"""Distinguish a header row from a title and from a row of data."""

import re
from collections.abc import Sequence
from statistics import median_low

HEADER_SEARCH_ROWS = 100

Cells = Sequence[str]

_NUMBER = re.compile(r"[+\-−]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?")
_COLUMN_NAME = re.compile(r"[^\W\d]{1,30}(?:[ .-][^\W\d]{1,30}){0,2}")
_SENTENCE = re.compile(r"\S+\s+\S+\s.*\.", re.DOTALL)


def find_header_index(rows: Sequence[Cells]) -> int:
    """Return the index of the first of the non-blank `rows` that spans the table."""
    filled_indices = [[index for index, cell in enumerate(row) if cell.strip()] for row in rows]
    # Titles are at the top, so the lower half shows what a row of the table looks like.
    lower_rows = filled_indices[len(filled_indices) // 2 :]
    median_count, median_last_index = (
        median_low(map(len, lower_rows)),
        median_low(row[-1] for row in lower_rows),
    )
    start = next(
        (
            index
            for index, row in enumerate(filled_indices)
            if 2 * len(row) > median_count and row[-1] >= median_last_index
        ),
        0,
    )
    # A header with blank cells does not span the table, but its first row of data does.
    if start and any(map(_is_data_cell, *_split_columns(rows[start:]), strict=True)):
        names = [rows[start - 1][index].strip() for index in filled_indices[start - 1]]
        is_title = len(names) == 1 and filled_indices[start - 1][0] < median_last_index
        if not is_title and all(map(_COLUMN_NAME.fullmatch, names)):
            return start - 1
    return start


def is_headerless(rows: Sequence[Cells]) -> bool:
    """Return True if `rows[0]` resembles the other rows, and none of its cells is a column name."""
    cells, columns = _split_columns(rows)
    # In "text,spam", the name "spam" is also a value of its column.
    if all(map(_COLUMN_NAME.fullmatch, filter(None, cells))):
        return False
    has_header_cell = any(map(_is_header_cell, cells, columns, strict=True))
    return not has_header_cell and any(map(_is_data_cell, cells, columns, strict=True))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _split_columns(rows: Sequence[Cells]) -> tuple[list[str], list[list[str]]]:
    """Return the cells of `rows[0]`, and the non-blank values below each."""
    columns = [
        [value for row in rows[1:] if index < len(row) and (value := row[index].strip())]
        for index in range(len(rows[0]))
    ]
    return [cell.strip() for cell in rows[0]], columns


def _is_data_cell(cell: str, values: Cells) -> bool:
    return cell in values or any(
        pattern.fullmatch(cell) and _is_majority_match(pattern, values)
        for pattern in (_NUMBER, _SENTENCE)
    )


def _is_header_cell(cell: str, values: Cells) -> bool:
    if not cell or cell in values:
        return False
    is_numeric_column = _is_majority_match(_NUMBER, values)
    return bool(_COLUMN_NAME.fullmatch(cell)) or is_number(cell) != is_numeric_column


def _is_majority_match(pattern: re.Pattern[str], values: Cells) -> bool:
    return 2 * sum(bool(pattern.fullmatch(value)) for value in values) > len(values)
