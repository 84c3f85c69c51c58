"""Load open questions and their accepted answers as an unlabeled task."""

import ast
from contextlib import suppress

import polars as pl

from yeasayer.commands.qa.built_in_questions import KIND, build_question_trials
from yeasayer.commands.qa.config import QaConfig
from yeasayer.commands.qa.result import ALIASES, QUESTION
from yeasayer.core.configs import FILE_FIELDS, DataConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.options import check_options_unset
from yeasayer.core.prompt import DEFAULT_ANSWER_PREFIX, Prompt
from yeasayer.core.task import Task, Trial
from yeasayer.tables.read import is_source_name, read_table
from yeasayer.tables.table import Table
from yeasayer.tasks.groups import assign_groups
from yeasayer.tasks.load import load_task

BUILT_IN_QUESTIONS = "questions"
QA_PROMPT = Prompt(
    f"{{{QUESTION}}}",
    system="Answer each question with the answer alone, in as few words as possible.",
    cue=DEFAULT_ANSWER_PREFIX,
)
_QUESTION_COLUMNS = ("question", "query", "prompt", "input")
_ANSWER_COLUMNS = ("answer", "answers", "aliases", "answer.value", "answer.aliases", "answers.text")


def load_questions(
    source: object, config: QaConfig = QaConfig(), data_config: DataConfig = DataConfig()
) -> Task:
    """Load the questions of `source`: `BUILT_IN_QUESTIONS` or any input of `read_table`."""
    if isinstance(source, str) and source == BUILT_IN_QUESTIONS:
        table_options = config.get_options("question", "answer")
        table_options |= data_config.get_options("group", *FILE_FIELDS)
        check_options_unset(table_options, "with the built-in questions")
        task = Task(
            BUILT_IN_QUESTIONS,
            build_question_trials(),
            QA_PROMPT,
            candidate=QUESTION,
            difficulty=(KIND,),
        )
    elif isinstance(source, str) and not is_source_name(source):
        raise InputError(
            f"Questions file {format_values([source])} does not exist. Pass a file of questions "
            f"and answers, or {BUILT_IN_QUESTIONS!r} for the built-in set."
        )
    else:
        table = read_table(source, **data_config.get_options(*FILE_FIELDS))
        task = _build_task(table, config.question, config.answer, data_config.group)
    return load_task(task, DataConfig(labelled=False, **data_config.get_options("limit", "seed")))


def _build_task(table: Table, question: str | None, answer: str | None, group: str | None) -> Task:
    """Build a task from `table`. `question`, `answer` and `group` are optional column names."""
    question_column = _resolve_columns(table, question, "--question", _QUESTION_COLUMNS)[0]
    answer_columns = _resolve_columns(table, answer, "--answer", _ANSWER_COLUMNS)
    aliases = pl.Series(
        "\n".join(dict.fromkeys(alias for cell in row for alias in _parse_aliases(cell)))
        for row in table.frame.select(answer_columns).iter_rows()
    )
    if (blank_mask := table.get_blank_mask(question_column) | (aliases == "")).any():
        raise InputError(
            f"The question or its answer is empty in {table.describe_first_row(blank_mask)}. Fill "
            "in or remove such rows."
        )
    trial_ids = table.source_row_numbers.cast(pl.String)
    groups, group_notes = assign_groups(
        table,
        trial_ids,
        pl.repeat(None, len(trial_ids), dtype=pl.Boolean, eager=True),
        group=group and table.resolve_column(group, "--group"),
        context=None,
        text_columns=[question_column],
    )
    questions = table.frame[question_column].str.strip_chars()
    rows = zip(trial_ids, groups, questions, aliases, strict=True)
    trials = tuple(
        Trial(trial_id, group_name, None, {QUESTION: question_text, ALIASES: alias_lines})
        for trial_id, group_name, question_text, alias_lines in rows
    )
    column_note = (
        f"Questions are from {format_values([question_column])}, and right answers from "
        f"{format_values(answer_columns)}."
    )
    notes = (*table.notes, column_note, *group_notes)
    return Task(table.name, trials, QA_PROMPT, candidate=QUESTION, notes=notes)


def _resolve_columns(
    table: Table, column_name: str | None, flag: str, default_names: tuple[str, ...]
) -> list[str]:
    """Return the column `column_name` if it is set, and otherwise all in `default_names`."""
    columns = (
        [table.resolve_column(column_name, flag)]
        if column_name
        else table.find_columns(default_names)
    )
    if not columns:
        raise InputError(
            f"{table.name} has no {default_names[0]} column. Select one with {flag}. "
            f"{table.describe_columns()}"
        )
    return columns


def _parse_aliases(cell: str) -> list[str]:
    """Parse `cell` as a list literal, or else split it at line breaks and `|`."""
    parts = cell.replace("|", "\n").splitlines()
    if cell.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parts = [str(item) for item in ast.literal_eval(cell.strip())]
    return [alias for part in parts if (alias := " ".join(part.split()))]
