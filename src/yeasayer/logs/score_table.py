"""Find and read the margins, probabilities, log-probabilities or replies in a table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import polars as pl

from yeasayer.backends.top_k import ROUNDING_TOLERANCE
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import OutputBatch
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.logs import scores
from yeasayer.logs.class_columns import (
    LOG_PROBABILITY_NAMES,
    PROBABILITY_NAMES,
    ClassScoreKind,
    find_class_columns,
)
from yeasayer.logs.levels import RATING_NAMES, convert_ratings
from yeasayer.logs.log import Log, parse_reply
from yeasayer.logs.trials_table import (
    is_trials_table,
    restore_class_bounds,
    restore_recorded_columns,
)
from yeasayer.tables.table import Table, normalize_column_name

NO_COLUMN = "none"
MARGIN_NAMES = ("margin", "log_odds", "logit_diff")
CLASS_SUFFIXES = (("yes", "no"), ("true", "false"), ("positive", "negative"), ("pos", "neg"))

type _Lookup = Callable[[Sequence[str]], list[str]]

# Columns with these names may instead hold the confidence in the predicted answer.
_UNSIGNED_NAMES = ("margin", *PROBABILITY_NAMES)
# The largest sum of two probabilities that were rounded to one decimal.
_MAX_PROBABILITY_SUM = 1.1 + ROUNDING_TOLERANCE
_TRUNCATION_COLUMNS = ("text_cut", "finish_reason", "stop_reason", "done_reason")
_TRUNCATION_VALUES = ("true", "length", "max_tokens", "max_output_tokens")
_MARGIN_ADVICE = "Correct it, or name a column of log-odds with --margin-column."

# Receives a mask of invalid rows, their problem, and advice.
type _RejectCallback = Callable[[pl.Series, str, str], None]


@dataclass(frozen=True)
class ScoreColumns:
    """The column of each answer's score, or the one column of margins or ordinal ratings.

    Attributes:
        columns: Of the two columns of probabilities, one may be None.
    """

    kind: Literal["margin", "rating"] | ClassScoreKind
    columns: tuple[str | None, ...]
    answers: Answers = field(default_factory=Answers)

    @property
    def names(self) -> list[str]:
        return [name for name in self.columns if name is not None]

    @property
    def allows_empty_cells(self) -> bool:
        return self.kind in ("logprob", "logit") or len(self.columns) > 2


def find_score_columns(
    table: Table, answers: Answers, margin_column: str | None, *, allow_blank: bool = False
) -> ScoreColumns | None:
    """Return the first kind of score in `table`. `allow_blank` accepts columns with no value."""
    if margin_column not in (None, NO_COLUMN):
        if not answers.is_binary and not answers.ordinal:
            raise InputError(
                f"--margin-column needs two answers or --ordinal; got {len(answers.words)} "
                "classes. Omit it, and give each answer a column logprob_ANSWER."
            )
        column = table.resolve_column(str(margin_column), "--margin-column")
        return ScoreColumns("rating" if answers.ordinal else "margin", (column,), answers)

    def find_in_header(names: Sequence[str]) -> list[str]:
        return [
            column
            for name in names
            for column in table.frame.columns
            if normalize_column_name(column) == name
        ]

    if not answers.is_binary:
        lookup = find_in_header if allow_blank else table.find_columns
        ratings = lookup(RATING_NAMES) if answers.ordinal and margin_column is None else []
        if (found := find_class_columns(table, answers)) and (
            allow_blank or not all(table.get_blank_mask(name).all() for name in found[1])
        ):
            # A run records the total probability if its scores are normalized.
            is_raw = is_trials_table(table) and not lookup(["answer_probability"])
            return ScoreColumns("logit" if is_raw else found[0], found[1], answers)
        return ScoreColumns("rating", (ratings[0],), answers) if ratings else None

    margin_names = MARGIN_NAMES if margin_column is None else ()
    columns = _find_first_kind(table.find_columns, answers, margin_names)
    if columns is None and allow_blank:
        return _find_first_kind(find_in_header, answers, margin_names)
    return columns


def _find_first_kind(
    lookup: _Lookup, answers: Answers, margin_names: Sequence[str]
) -> ScoreColumns | None:
    if margins := lookup(margin_names):
        return ScoreColumns("margin", (margins[0],))
    for names in (LOG_PROBABILITY_NAMES, ("logit",)):
        for pair in _find_pairs(lookup, names, answers):
            if None not in pair:
                return ScoreColumns("logit" if names == ("logit",) else "logprob", pair)
    unpaired = [(column, None) for column in lookup(PROBABILITY_NAMES)]
    pairs = [*_find_pairs(lookup, PROBABILITY_NAMES, answers), *unpaired]
    return ScoreColumns("probability", pairs[0]) if pairs else None


def _find_pairs(
    lookup: _Lookup, names: Sequence[str], answers: Answers
) -> Iterator[tuple[str | None, str | None]]:
    """Yield column pairs named like "logprob_yes" or "yes_logprob", trying `answers` first."""

    def find_column(answer: str) -> str | None:
        suffix = normalize_column_name(answer)
        column_names = [
            column_name
            for name in names
            for column_name in (f"{name}_{suffix}", f"{suffix}_{name}")
        ]
        return next(iter(lookup(column_names)), None)

    for positive, negative in ((answers.positive, answers.negative), *CLASS_SUFFIXES):
        if any(pair := (find_column(positive), find_column(negative))):
            yield pair


def build_table_log(table: Table, reply_column: str | None, margin_column: str | None) -> Log:
    replies = None if reply_column is None else table.frame[reply_column]
    truncated_mask = None
    if columns := table.find_columns(_TRUNCATION_COLUMNS):
        truncated_mask = (
            table.frame[columns[0]].str.strip_chars().str.to_lowercase().is_in(_TRUNCATION_VALUES)
        )
    return Log(
        table,
        partial(_score_table_rows, table, reply_column, margin_column, truncated_mask),
        replies,
        truncated_mask=truncated_mask,
    )


def read_row_scores(table: Table, columns: ScoreColumns) -> tuple[OutputBatch, dict[int, str]]:
    """Return outputs computed independently per row, and the failure reasons by row index."""
    failures: dict[int, str] = {}

    def record_failures(mask: pl.Series, problem: str, _advice: str) -> None:
        for index in mask.arg_true():
            failures.setdefault(index, f"{problem}.")

    def parse_column(column: str) -> pl.Series:
        values = _parse_cells(table.frame[column])
        is_blank = table.get_blank_mask(column)
        if not columns.allows_empty_cells:
            record_failures(is_blank, f"The column {format_values([column])} is empty", "")
        problem = f"The column {format_values([column])} holds no number such as -1.25"
        record_failures(values.is_null() & ~is_blank, problem, "")
        return values if columns.allows_empty_cells else values.fill_null(0)

    values = [parse_column(column) for column in columns.names]
    outputs = _convert_scores(columns, values, record_failures, row_wise=True)
    return _restore_flags(table, columns, outputs, row_wise=True), failures


def describe_one_sided_scores(
    table: Table, answers: Answers, outputs: OutputBatch, margin_column: str | None
) -> list[str]:
    """Return a note if inferred scores are never negative and no reply confirms their sign."""
    column = _find_one_sided_column(table, answers, outputs, margin_column)
    if column is None or outputs.texts is not None:
        return []
    return [
        f"The column {format_values([column])} never favours {answers.negative!r}. It is read as "
        f"the score of {answers.positive!r} against {answers.negative!r}. If it is a confidence "
        "or another score and no log-odds, name the right column with --margin-column."
    ]


def _parse_cells(cells: pl.Series) -> pl.Series:
    """Parse each cell as a number, or null. "1,200" is null unless commas are decimal marks."""
    text = cells.str.strip_chars().str.replace("−", "-", literal=True)
    is_grouped = text.str.contains(r"^[+-]?[1-9]\d{0,2},\d{3}$")
    if not (text.str.contains(r"^[+-]?\d+,\d+$") & ~is_grouped).any():
        text = text.set(is_grouped, "")
    digits = text.str.replace(",", ".", literal=True).str.strip_suffix("%").str.strip_chars()
    values = digits.cast(pl.Float64, strict=False).fill_nan(None)
    return values / (1 + 99 * text.str.ends_with("%").cast(pl.Float64))


def _score_table_rows(
    table: Table,
    reply_column: str | None,
    margin_column: str | None,
    truncated_mask: pl.Series | None,
    answers: Answers,
    position: VerdictPosition | None,
    row_indices: pl.Series,
) -> OutputBatch | None:
    table = replace(
        table,
        frame=table.frame[row_indices],
        source_row_numbers=table.source_row_numbers[row_indices],
    )

    def raise_error(mask: pl.Series, problem: str, advice: str) -> None:
        if mask.any():
            raise InputError(f"{problem} in {table.describe_first_row(mask)}. {advice}")

    columns = find_score_columns(table, answers, margin_column)
    if columns is None:
        if reply_column is not None and not is_trials_table(table):
            raise_error(
                table.get_blank_mask(reply_column)
                if truncated_mask is None
                else table.get_blank_mask(reply_column) & ~truncated_mask[row_indices],
                "The reply is empty",
                "Remove the rows of requests that failed, and write (nothing) where the model gave "
                "an empty reply.",
            )
        return None
    allow_empty = columns.allows_empty_cells
    values = [table.parse_numbers(column, allow_empty=allow_empty) for column in columns.names]
    outputs = _convert_scores(columns, values, raise_error, row_wise=False)
    column = _find_one_sided_column(table, answers, outputs, margin_column)
    if reply_column is not None and column is not None:
        replies = table.frame[reply_column]
        raise_error(
            replies.is_in(
                [text for text in replies.unique() if parse_reply(text, answers, position) is False]
            ),
            f"The column {format_values([column])} never favours the reply {answers.negative!r}",
            "It may hold another score than log-odds, or the confidence in the predicted answer. "
            + (
                f"Add --margin-column none to ignore it, or --margin-column "
                f"{format_values([column])} if it is the log-odds of {answers.positive!r}."
                if columns.kind == "margin"
                else f"Remove it, or name it 'p_yes' if it is P({answers.positive})."
            ),
        )
    return _restore_flags(table, columns, outputs, row_wise=False)


def _restore_flags(
    table: Table, columns: ScoreColumns, outputs: OutputBatch, *, row_wise: bool
) -> OutputBatch:
    if columns.answers.is_binary:
        return restore_recorded_columns(table, outputs, row_wise=row_wise)
    if columns.kind == "rating":
        return outputs
    return restore_class_bounds(table, outputs, columns.names)


def _find_one_sided_column(
    table: Table, answers: Answers, outputs: OutputBatch, margin_column: str | None
) -> str | None:
    """Return the score column if neither its name nor a negative value shows that it is signed."""
    columns, margins = find_score_columns(table, answers, margin_column), outputs.margins
    if columns is None or margins is None or is_trials_table(table) or (margins < 0).any():
        return None
    is_named = columns.kind == "margin" and margin_column is not None
    return (
        columns.names[0]
        if not is_named and normalize_column_name(columns.names[0]) in _UNSIGNED_NAMES
        else None
    )


def _convert_scores(
    columns: ScoreColumns, values: list[pl.Series], reject: _RejectCallback, *, row_wise: bool
) -> OutputBatch:
    if columns.kind == "margin":
        return scores.convert_margins(values[0], row_wise=row_wise)
    if columns.kind == "rating":
        lowest, *_, highest = columns.answers.level_values
        reject(
            ~values[0].is_between(lowest, highest),
            f"The column {format_values(columns.names)} holds no score from {lowest:g} to "
            f"{highest:g}",
            "List every level in --answers, or name another column with --margin-column.",
        )
        return convert_ratings(values[0].to_numpy(), columns.answers)
    low, high, requirement = {
        "probability": (0, 1, "probability between 0 and 1"),
        "logprob": (float("-inf"), ROUNDING_TOLERANCE, "log-probability, which is at most 0,"),
        "logit": (float("-inf"), 1e30, "finite logit"),
    }[columns.kind]
    for column, numbers in zip(columns.names, values, strict=True):
        problem = f"The column {format_values([column])} holds no {requirement}"
        is_invalid = ~numbers.fill_null(0).is_between(low, high)
        advice = _MARGIN_ADVICE if len(values) <= 2 else "Correct it, or rename the column."
        reject(is_invalid, problem.removesuffix("," if row_wise else ""), advice)
    values = [numbers.clip(low, high) for numbers in values]
    is_binary = len(values) <= 2
    if columns.allows_empty_cells:
        reject(
            pl.select(pl.all_horizontal(numbers.is_null() for numbers in values)).to_series(),
            f"{'Neither' if is_binary else 'No'} answer has a value",
            "Remove the rows of requests that failed.",
        )
    if columns.kind != "probability":
        outputs = scores.convert_logprobs(
            *values, is_normalized=columns.kind == "logprob", row_wise=row_wise
        )
    elif is_binary:
        positive = 1 - values[0] if columns.columns[0] is None else values[0]
        negative = 1 - values[0] if columns.columns[1] is None else values[-1]
        outputs = scores.convert_probabilities(
            positive, negative, has_both=len(values) == 2, row_wise=row_wise
        )
    else:
        outputs = scores.convert_class_probabilities(*values)
    if (total := outputs.answer_probability) is not None:
        other_scores = (
            "as a difference, in a column 'margin'" if is_binary else "in columns logit_ANSWER"
        )
        reject(
            pl.Series(total > _MAX_PROBABILITY_SUM),
            f"The {'two ' * is_binary}answers hold more than all the probability",
            "Where an answer was not listed, leave its log-probability empty and do not write 0. "
            f"Pass any other kind of score {other_scores}.",
        )
    return outputs


def describe_class_columns(answers: Answers) -> str:
    example = f"logprob_{answers.stripped_words[0]}"
    description = f"a column for each answer, such as {format_values([example])}"
    if answers.ordinal:
        description += ", or a column 'score', for which --margin-column names another"
    return description
