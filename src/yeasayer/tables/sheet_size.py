"""Check the size of an .xlsx file's sheets before they are loaded.

fastexcel allocates every cell up to the last used one, copies a shared string into each cell that
refers to it, and aborts the process when memory runs out.
"""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import chain, pairwise
from typing import BinaryIO

from yeasayer.core.errors import InputError
from yeasayer.tables.table import MAX_CELLS, check_decompressed_size

# An empty cell has a self-closing tag, or no child element.
_FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^<>]{0,99}+(?<!/)><[^/]')
_SHARED_STRING_CELL = re.compile(rb' t="s"[^<>]{0,99}+><[\w:]{1,9}>(\d{1,9})<')
_SHARED_STRINGS_PATH = "xl/sharedStrings.xml"
_BLOCK_BYTES = 1 << 20


def check_sheets(filename: str, stream: BinaryIO) -> None:
    if not zipfile.is_zipfile(stream):
        return
    reference_counts: Counter[bytes] = Counter()
    with zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                columns, height = {b""}, 0
                for block in _read_blocks(archive, name):
                    cells = _FILLED_CELL.findall(block)
                    columns.update(column for column, _ in cells)
                    height = max([height, *map(int, {row for _, row in cells})])
                    reference_counts.update(_SHARED_STRING_CELL.findall(block))
                _check_extent(filename, max(columns, key=_parse_column_number), height)
        if _SHARED_STRINGS_PATH in archive.namelist():
            end_tags = re.finditer(rb"</(?:\w{1,9}:)?si>", archive.read(_SHARED_STRINGS_PATH))
            spans = enumerate(pairwise(chain([0], (tag.end() for tag in end_tags))))
            check_decompressed_size(
                filename,
                sum(
                    reference_counts[b"%d" % index] * (stop - start)
                    for index, (start, stop) in spans
                ),
            )


def _read_blocks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield the XML of the sheet `name` in blocks that end at a cell boundary."""
    remainder = b""
    with archive.open(name) as sheet:
        while chunk := sheet.read(_BLOCK_BYTES):
            block, _, remainder = (remainder[-_BLOCK_BYTES:] + chunk).rpartition(b"c>")
            yield block


def _parse_column_number(column: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, column, 0)


def _check_extent(filename: str, column: bytes, height: int) -> None:
    if _parse_column_number(column) * height > MAX_CELLS:
        raise InputError(
            f"A sheet of {filename} extends to column {column.decode()} and row {height:,}, which "
            f"exceeds the limit of {MAX_CELLS:,} cells. Delete any stray cells, or copy the "
            "table into a new workbook."
        )
