"""Scan a reply, which may be incomplete, for the paths and offsets of its scalar JSON values."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from yeasayer.core.errors import InputError

# Object keys and list indices, both as strings.
type FieldPath = tuple[str, ...]

MAX_PATH_DEPTH = 32
_PATH_SEGMENT = re.compile(r'\["(?P<quoted>[^"]+)"\]|\[(?P<index>\d+)\]|(?P<key>[^.\[\]]+)')
_PATH = re.compile(r'(?:(?:\["[^"]+"\]|\[\d+\]|(?:\A|(?<!\A)\.)[^.\[\]]++))+')
# The start of an object, or of a list of objects. Other brackets are prose.
_DOCUMENT_START = re.compile(r"""(?:\[\s{0,100}+)?\{\s{0,100}+["']""")
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]++|\\.)*+"|(?<!\w)'(?:[^'\\]++|\\.)*+')"""
    r"""|(?P<unclosed>(?:"|(?<!\w)').*)|[{}\[\]:,]|(?P<literal>[\w.+-]++)""",
    re.S,
)


class JsonValueLocation(NamedTuple):
    """A scalar's path, and the index of its first character after any quote and white space."""

    path: FieldPath
    offset: int


@lru_cache
def parse_field_path(field: str) -> FieldPath:
    """Parse a path such as `verdict`, `runs[0].label`, `runs.0.label` or `["a.b"].label`."""
    path = tuple(match[match.lastindex or 0] for match in _PATH_SEGMENT.finditer(field))
    if not _PATH.fullmatch(field) or len(path) > MAX_PATH_DEPTH:
        raise InputError(
            f"--verdict-field {field!r} is not a path of at most {MAX_PATH_DEPTH} keys and list "
            "indices, such as verdict, result.label or runs[0].label."
        )
    return path


def format_field_path(path: FieldPath) -> str:
    """Return the text that `parse_field_path` parses to `path`."""
    parts = [
        f"[{key}]" if key.isdecimal() else f'["{key}"]' if {*key} & {*".[]"} else f".{key}"
        for key in path
    ]
    return "".join(parts).removeprefix(".")


def iterate_json_values(text: str, start: int = 0) -> Iterator[JsonValueLocation]:
    """Yield each scalar of the JSON documents in `text`, as soon as it has a first character."""
    while document := _DOCUMENT_START.search(text, start):
        start = len(text)
        # For each open container, the current list index, or the current key.
        stack: list[int | str] = []
        previous = ""
        for token in _TOKEN.finditer(text, document.start()):
            value, current = token[0], stack[-1] if stack else ""
            if not token.lastgroup:
                if value in "{[":
                    stack.append("" if value == "{" else 0)
                elif value in "}]":
                    stack.pop()
                elif value == "," and isinstance(current, int):
                    stack[-1] = current + 1
                if not stack:
                    start = token.end()
                    break
            elif previous == ":" or isinstance(current, int):
                content = value if token["literal"] else value[1:].lstrip()
                if content and len(stack) <= MAX_PATH_DEPTH:
                    yield JsonValueLocation(tuple(map(str, stack)), token.end() - len(content))
            else:
                stack[-1] = _decode_key(value) if token["string"] else value
            previous = value


def _decode_key(quoted_key: str) -> str:
    if "\\" in quoted_key:
        with suppress(ValueError):
            return str(json.loads(quoted_key))
    return quoted_key[1:-1]
