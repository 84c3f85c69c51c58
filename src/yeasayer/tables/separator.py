"""Determine the separator of a delimited file."""

import re
from collections.abc import Sequence

from yeasayer.tables.header import HEADER_SEARCH_ROWS, find_header_index, is_number

SEPARATORS = [",", ";", "\t", "|"]
SNIFFED_CHARACTERS = 20_000


def detect_separator(text: str, suffix: str, column_count: int | None) -> str | None:
    """Return the separator, or None if `text` has one column.

    Args:
        suffix: The file's suffix, such as ".tsv".
        column_count: The number of columns, if the user has named them.
    """
    if column_count == 1:
        return None
    # Quoted prose, with its commas and line breaks, misleads the sniffer, and NUL stops it.
    sample = re.sub(
        r'(?<![^,;|\s])(?:"[^"]*")++(?![^,;|\s])|(?<![^,;|\s])"[^"]{200,}+\Z|["\x00]',
        "x",
        text[:SNIFFED_CHARACTERS],
    )
    # Its search for addresses takes cubic time over a long word.
    sample = re.sub(r"[^\s,;|]{41,}", "x", sample)
    lines = [line for line in re.split(r"[\r\n]", sample) if line.strip()][:HEADER_SEARCH_ROWS]
    is_tsv = suffix in (".tsv", ".tab")
    if lines and "\t" in lines[0] and (is_tsv or all("\t" in line.strip() for line in lines)):
        return "\t"
    if lines and column_count is None:
        candidates = [item for item in SEPARATORS if item in lines[0] or _has_title(lines, item)]
        if len(candidates) <= 1:
            return next(iter(candidates), None)
    # Imported only for an ambiguous file, because its import takes 0.3 s.
    from clevercsv import Sniffer

    dialect = Sniffer().sniff(sample, delimiters=SEPARATORS)
    sniffed = (dialect and dialect.delimiter) or ("\t" if is_tsv else ",")
    if not lines:
        return sniffed
    if column_count is not None:
        candidates = [sniffed, *SEPARATORS]
        return next(
            (
                candidate
                for candidate in candidates
                if lines[0].count(candidate) + 1 == column_count
            ),
            sniffed,
        )
    if sniffed in lines[0] or _has_title(lines, sniffed):
        return sniffed
    return next(
        (candidate for candidate in SEPARATORS if _has_title(lines, candidate)),
        next((candidate for candidate in SEPARATORS if candidate in lines[0]), None),
    )


def _has_title(lines: Sequence[str], separator: str) -> bool:
    """Return True if `separator` makes a table of the lines below a title.

    In a single column, it is punctuation: absent from many lines, followed by a space, or a
    decimal comma.
    """
    rows = [cells for line in lines if "".join(cells := line.split(separator)).strip()]
    if not rows or not (start := find_header_index(rows)):
        return False
    header, body = rows[start], rows[start + 1 :]
    if len(header) == 1 or any(map(is_number, header)):
        return False
    is_prose = any(cell.startswith(" ") for cell in header[1:]) and separator in ",;"
    return not is_prose and 2 * sum(len(row) >= len(header) for row in body) > len(body)
