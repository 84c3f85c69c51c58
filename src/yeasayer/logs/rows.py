"""Import the score of each row of a source, for a rule to be applied to."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from yeasayer.core.answers import Answers
from yeasayer.core.configs import (
    FILE_FIELDS,
    DataConfig,
)
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import OutputBatch
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.logs.answers import (
    infer_answers,
)
from yeasayer.logs.detection import stream_source
from yeasayer.logs.levels import convert_level_indices
from yeasayer.logs.log import check_log_options, parse_reply
from yeasayer.logs.reply_column import REPLY_NAMES
from yeasayer.logs.score_table import (
    describe_class_columns,
    find_score_columns,
    read_row_scores,
)
from yeasayer.tables.table import Table
from yeasayer.tasks.options import resolve_answers


@dataclass(frozen=True)
class ImportedRows:
    """The scores of a source, aligned with its rows.

    Attributes:
        table: Every input row, in order, including blank rows and failed requests.
        failures: The reason that a row has no usable score, by row index.
        outputs: The outputs of the remaining rows, in order.
    """

    table: Table
    failures: dict[int, str]
    outputs: OutputBatch


def import_rows(
    source: object,
    config: DataConfig = DataConfig(),
    *,
    position: VerdictPosition | None = None,
) -> ImportedRows:
    """Read the score of each row of `source`, independently of the other rows and of any labels.

    A log's replies are scored at `position`, or with None at their first token.
    """
    file_options = config.get_options(*FILE_FIELDS)
    content = stream_source(
        source, None, Table.from_chunks, require_labels=False, keep_blank_rows=True, **file_options
    )
    answers = resolve_answers(config, Answers())
    outputs: OutputBatch | None = None
    failures: dict[int, str] = {}
    if isinstance(content, Table):
        table, margin_column = content, config.margin_column
        if table.frame.is_empty():
            empty_scores = np.empty((0, len(answers.words)))
            return ImportedRows(table, {}, OutputBatch.from_log_probabilities(empty_scores))
        if columns := find_score_columns(table, answers, margin_column, allow_blank=True):
            outputs, failures = read_row_scores(table, columns)
        replies = _find_replies(table, config) if outputs is None and answers.ordinal else None
    else:
        table, replies = content.table, content.replies
        check_log_options(config)
        if content.choices:
            answers = infer_answers(content, [answers], config)
        outputs = content.score_rows(
            answers, position, pl.int_range(table.frame.height, eager=True)
        )
        for mask, reason in (
            (content.unscored_mask, "The reply has no log-probabilities."),
            (content.failed_mask, "The request failed or has no reply."),
        ):
            failures |= {} if mask is None else dict.fromkeys(mask.arg_true(), reason)
    if outputs is None and answers.ordinal and replies is not None:
        levels = [parse_reply(reply, answers, position) for reply in replies]
        outputs = convert_level_indices(levels, answers)
        unparsed_indices = [index for index, level in enumerate(levels) if level is None]
        failures = dict.fromkeys(unparsed_indices, "The reply states no level.") | failures
    if outputs is None:
        name = "margins" if answers.is_binary else "scores"
        advice = (
            "Add a column 'margin', or name one with --margin-column."
            if answers.is_binary
            else f"It needs {describe_class_columns(answers)}."
        )
        raise InputError(
            f"{table.name} has no {name}, and the rule was fitted on imported {name}, so there "
            f"is no model to run. {advice} {table.describe_columns()}"
        )
    indices = pl.int_range(table.frame.height, eager=True)
    indices = indices.filter(~indices.is_in(list(failures)))
    return ImportedRows(table, failures, replace(outputs, table=outputs.table[indices]))


def _find_replies(table: Table, config: DataConfig) -> pl.Series | None:
    """Return the reply column of unlabelled rows, which must be named or be the only candidate."""
    if config.reply_column is not None:
        return table.frame[table.resolve_column(config.reply_column, "--reply-column")]
    columns = table.find_columns(["reply"]) or table.find_columns({*REPLY_NAMES} - {"text"})
    return table.frame[columns[0]] if len(columns) == 1 else None
