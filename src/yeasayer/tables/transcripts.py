"""Validate a column of chat messages, and convert it to OpenAI's format."""

import ast
import json
import warnings
from dataclasses import replace
from typing import Any

import polars as pl

from yeasayer.core.errors import InputError, format_values
from yeasayer.core.transcript import Message, encode_transcript
from yeasayer.tables.cells import MAX_NESTING_DEPTH
from yeasayer.tables.messages import TEXT_PART_TYPES
from yeasayer.tables.table import Table

MAX_TURNS = 5_000
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "video")


def parse_transcript_column(table: Table, column: str) -> Table:
    """Return `table` with each cell of `column` as a transcript, or empty if it has no turn."""
    transcripts = []
    for row_number, cell in zip(table.source_row_numbers, table.frame[column], strict=True):
        try:
            transcripts.append(parse_transcript(cell))
        except ValueError as error:
            raise InputError(
                f"--messages cannot send the column {format_values([column])} in {table.unit} "
                f"{row_number} of {table.name}: {error}. Correct or remove such rows."
            ) from error
    return replace(table, frame=table.frame.with_columns(pl.Series(column, transcripts, pl.String)))


def parse_transcript(cell: str) -> str:
    """Return the transcript in `cell`. Raise `ValueError`, with the reason, if it is invalid."""
    items = _parse_literal(cell) if cell.strip() else []
    if not isinstance(items, list):
        raise ValueError(
            'expected a list such as [{"role": "user", "content": "Hello"}], got '
            f"{format_values([cell])}"
        )
    if len(items) > MAX_TURNS:
        raise ValueError(f"it exceeds the limit of {MAX_TURNS:,} turns")
    _check_json_value(items, 0)
    messages = [_parse_message(item, number) for number, item in enumerate(items, start=1)]
    return encode_transcript(messages) if messages else ""


def _parse_literal(cell: str) -> object:
    """Parse JSON, or the Python literal that pandas writes to a CSV file. None if it is neither."""
    try:
        return json.loads(cell)
    except ValueError, RecursionError:
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                return ast.literal_eval(cell.strip())
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            return None


def _check_json_value(value: object, depth: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            _check_json_value(item, depth + 1)
    elif isinstance(value, str):
        value.encode()  # A lone surrogate raises UnicodeEncodeError, which is a ValueError.
    elif not isinstance(value, int | float | None):
        raise ValueError(f"{format_values([value])} is not a JSON value")


def _parse_message(item: object, number: int) -> Message:
    # Parquet gives every message the keys of all of them, with null values.
    pairs = sorted(item.items()) if isinstance(item, dict) else []
    fields = {key: value for key, value in pairs if value is not None and value != []}
    if "role" not in fields and isinstance(speaker := fields.pop("from", None), str):
        fields |= {
            "role": _SHAREGPT_ROLES.get(speaker, speaker),
            "content": fields.pop("value", None),
        }
    role, content = fields.pop("role", None), fields.pop("content", None)
    if not isinstance(role, str) or not role.strip():
        raise ValueError(f"turn {number} has no 'role'")
    if media_keys := [key for key in _MEDIA_KEYS if key in fields]:
        raise ValueError(f"turn {number} has {media_keys[0]!r}, and only text is supported")
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_tool_call, calls)):
        raise ValueError(
            f'each of the tool_calls of turn {number} must be {{"function": {{"name": ...}}}}'
        )
    if "function_call" in fields:
        raise ValueError(f"turn {number} has the deprecated 'function_call', not 'tool_calls'")
    if isinstance(content, list):
        content = [_parse_part(part, number) for part in content]
    elif not isinstance(content, str) and not (content is None and calls):
        raise ValueError(f"the 'content' of turn {number} must be a string or a list of text parts")
    return {"role": role, "content": content, **fields}


def _is_tool_call(call: object) -> bool:
    match call:
        case {"function": {"name": str()}}:
            return True
    return False


def _parse_part(part: Any, number: int) -> dict[str, str]:
    match part:
        case str(text):
            return {"type": "text", "text": text}
        case {"type": part_type, "text": str(text)} if part_type in TEXT_PART_TYPES:
            return {"type": "text", "text": text}
    part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise ValueError(
        f"turn {number} has a part of type {format_values([part_type])} with no text, and only "
        "text is supported"
    )
