"""Determine where the replies of a log or table have their verdict."""

import json
from collections.abc import Sequence
from dataclasses import replace

import polars as pl
from pydantic import TypeAdapter, ValidationError

from yeasayer.core.answers import Answers
from yeasayer.core.configs import DataConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.replies.detection import detect_verdict_position
from yeasayer.core.replies.json_paths import parse_field_path
from yeasayer.core.replies.position import VerdictPosition, find_verdict_offset
from yeasayer.logs.answers import count_parsed_replies, sample_cells
from yeasayer.logs.log import Log
from yeasayer.logs.trials_table import POSITION_COLUMN, is_trials_table
from yeasayer.tables.table import Table

_INFERENCE_SAMPLE_SIZE = 32


def read_position(table: Table, config: DataConfig) -> VerdictPosition | None:
    """Return the position that `config` names, or else the one that a run's table records."""
    position = VerdictPosition.from_options(config.verdict_field, config.verdict_after)
    if position is not None or not (is_trials_table(table) and POSITION_COLUMN in table.frame):
        return position
    try:
        return TypeAdapter(VerdictPosition).validate_json(table.frame[POSITION_COLUMN][0])
    except ValidationError as error:
        raise InputError(
            f"The column {POSITION_COLUMN!r} of {table.name} is not as an audit writes it. Pass "
            "--verdict-field or --verdict-after."
        ) from error


def select_field_column(
    table: Table, position: VerdictPosition | None, label_column: str | None
) -> tuple[Table, str] | None:
    """Return the column that the start of the field's path names, as in `runs[0].verdict`.

    The returned table has each cell of that column inside the JSON objects that the path implies.
    """
    if position is None or position.field is None:
        return None
    path = parse_field_path(position.field)
    for length in range(len(path), 0, -1):
        # A table has flattened nested objects to dotted names, and lists to one item per line.
        column = ".".join(path[:length])
        if column not in table.frame or column == label_column:
            continue
        cells = table.frame[column]
        if length == len(path):
            cells = pl.Series(column, map(json.dumps, cells), pl.String)
        elif path[length].isdecimal():
            items = "[" + cells.str.replace_all("\n", ",", literal=True) + "]"
            cells = cells.zip_with(cells.str.starts_with("["), items)
        prefix = "".join(f"{{{json.dumps(key)}: " for key in path[:length])
        replies = (prefix + cells + "}" * length).alias(column)
        return replace(table, frame=table.frame.with_columns(replies)), column
    return None


def apply_position(
    log: Log, position: VerdictPosition | None, answer_pairs: Sequence[Answers]
) -> Log:
    """Return `log` with `position`. If that is None, infer one where margins depend on it."""
    if position is not None:
        _check_position(log, position)
        return replace(log, verdict_position=position)
    if log.replies is None or not log.has_later_logprobs:
        return log
    replies = log.replies.filter(log.replies != "")
    texts = replies.gather_every(1 + len(replies) // _INFERENCE_SAMPLE_SIZE).to_list()
    candidates = [(answers, detect_verdict_position(texts, answers)) for answers in answer_pairs]
    _, position = max(
        candidates,
        key=lambda pair: count_parsed_replies(
            pl.Series(texts), pair[0], pair[1] or VerdictPosition()
        ),
    )
    return replace(log, verdict_position=position)


def _check_position(log: Log, position: VerdictPosition) -> None:
    if log.replies is None:
        raise InputError(
            f"--verdict-field and --verdict-after locate a verdict in a reply, but "
            f"{log.table.name} has no replies. Omit the option, or name a table's replies with "
            "--reply-column."
        )
    texts = sample_cells(log.replies).to_list()
    if position.marker is not None:
        is_found = any(position.marker.strip() in text for text in texts)
    else:
        is_found = any(find_verdict_offset(text, position, Answers()) is not None for text in texts)
    if not is_found:
        raise InputError(
            f"No reply in {log.table.name} has a verdict {position.describe()}; the first is "
            f"{format_values(texts[:1])}. Correct --verdict-field or --verdict-after."
        )
