"""The table of graded replies, and the selection of replies for each ranking."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl
from pydantic import JsonValue

from yeasayer.commands.qa.analysis.grading import find_answer_span, grade_reply, normalize_words
from yeasayer.commands.qa.result import ALIASES, GRADINGS, QUESTION, Grading, RankingSetting
from yeasayer.core.arrays import Floats, HiddenStates
from yeasayer.core.task import Task

_GRADE_SCHEMA = pl.Schema(
    {
        "answer": pl.String,
        "answer_end": pl.Int64,
        "normalized_reply": pl.String,
        "normalized_answer": pl.String,
    }
    | dict.fromkeys(GRADINGS, pl.Boolean)
)


@dataclass(frozen=True)
class QaOutputs:
    """The inference outputs for one model on one set of questions.

    Attributes:
        replies: The table from `grade_replies`, plus `meaning`, each sample's semantic cluster.
        margins: The log-odds of True for each row of `select_candidates(replies)`.
        states: Hidden states by position, with one row per candidate.
        encoded_replies: A text encoder's embedding of each candidate.
        models: Metadata of the "source", the "encoder" and any "entailment" model.
    """

    task: Task
    replies: pl.DataFrame
    margins: Floats
    states: Mapping[str, HiddenStates]
    encoded_replies: Floats
    encoded_questions: Floats
    models: dict[str, dict[str, JsonValue]]
    max_new_tokens: int


def grade_replies(task: Task, replies: pl.DataFrame) -> pl.DataFrame:
    """Add each reply's exact answer and grades, which are null if it is truncated or has none.

    `replies` has `trial` (an index), `sample` (0 is greedy), `reply`, `cut_off`, `tokens`,
    `log_probability` and `least_log_probability`. The added `normalized_answer` falls back
    to `normalized_reply` if there is no exact answer.
    """
    rows: list[list[object]] = []
    for trial, reply, cut_off in replies.select("trial", "reply", "cut_off").iter_rows():
        fields, normalized_reply = task.trials[trial].fields, " ".join(normalize_words(reply))
        span = None if cut_off else find_answer_span(fields[QUESTION], reply)
        if span is None:
            rows.append([None, None, normalized_reply, normalized_reply, None, None])
            continue
        answer = reply[slice(*span)]
        grades = grade_reply(fields[QUESTION], reply, answer, fields[ALIASES].split("\n"))
        rows.append([answer, span[1], normalized_reply, " ".join(normalize_words(answer)), *grades])
    return replies.hstack(pl.DataFrame(rows, _GRADE_SCHEMA, orient="row"))


def select_candidates(replies: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct graded replies that some ranking uses. Only these get a second pass."""
    distinct_replies = replies.drop_nulls("answer").unique(
        ["trial", "normalized_reply"], keep="first", maintain_order=True
    )
    filters = [
        build_ranking_filter("across", "strict"),
        *(build_ranking_filter("within", grading) for grading in GRADINGS),
    ]
    return distinct_replies.filter(pl.any_horizontal(filters))


def build_ranking_filter(setting: RankingSetting, grading: Grading) -> pl.Expr:
    """Select the greedy replies ("across"), or those of questions with both grades ("within")."""
    if setting == "across":
        return pl.col("sample") == 0
    return pl.col(grading).n_unique().over("trial") > 1
