"""Import the outputs that another tool recorded, together with their task."""

from dataclasses import replace

import polars as pl

from yeasayer.core.answers import Answers
from yeasayer.core.configs import (
    COLUMN_FIELDS,
    FILE_FIELDS,
    LABEL_FIELDS,
    OUTPUT_COLUMN_FIELDS,
    SAMPLING_FIELDS,
    DataConfig,
)
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.label_scheme import LabelScheme
from yeasayer.core.outputs import LAST_INPUT, OutputBatch
from yeasayer.core.prompt import Prompt
from yeasayer.core.replies.position import find_verdict_offset
from yeasayer.core.task import Task
from yeasayer.logs.answers import (
    infer_answers,
    infer_class_options,
    list_answer_pairs,
    orient_labels,
)
from yeasayer.logs.detection import read_source
from yeasayer.logs.levels import convert_level_indices
from yeasayer.logs.log import PROMPT_COLUMN, Log, check_log_options, check_requests, parse_reply
from yeasayer.logs.reply_column import choose_reply_column, find_verdict_columns
from yeasayer.logs.score_table import (
    build_table_log,
    describe_class_columns,
    describe_one_sided_scores,
    find_score_columns,
)
from yeasayer.logs.states import read_states
from yeasayer.logs.trials_table import check_single_run, is_trials_table
from yeasayer.logs.verdict_position import apply_position, read_position, select_field_column
from yeasayer.tables.table import Table, normalize_column_name
from yeasayer.tasks.columns import add_field, find_content_columns, resolve_difficulty_columns
from yeasayer.tasks.groups import note_missing_classes
from yeasayer.tasks.labels import Labels, read_labels
from yeasayer.tasks.options import check_options, resolve_answers
from yeasayer.tasks.segments import add_segment_field, select_segment
from yeasayer.tasks.trials import build_trials


def import_outputs(
    source: object,
    config: DataConfig = DataConfig(),
    *,
    states: object = None,
    labels: object = None,
    label_scheme: LabelScheme | None = None,
) -> tuple[Task, OutputBatch]:
    """Read a table of scores or replies, or a log of lm-evaluation-harness, Inspect or a batch.

    Args:
        source: A file or a data frame.
        states: A .npy file or an array of (trials, layers, dimensions) or (trials, dimensions),
            with an entry for each row of the source.
        labels: For the output of OpenAI's Batch API, a table with `custom_id` and labels.
        label_scheme: Replaces the label options of `config`.
    """
    allowed = (
        *SAMPLING_FIELDS,
        *LABEL_FIELDS,
        *COLUMN_FIELDS,
        *OUTPUT_COLUMN_FIELDS,
        "answers",
        "ordinal",
        "segment",
        "verdict_field",
        "verdict_after",
    )
    check_options(config, allowed, "imported outputs")
    content = read_source(
        source, labels, require_labels=config.labelled, **config.get_options(*FILE_FIELDS)
    )
    if isinstance(content, Log):
        check_log_options(config)
        content = check_requests(content)
    table = content if isinstance(content, Table) else content.table
    if isinstance(content, Log) and content.choices and config.label is not None:
        raise InputError(f"--label cannot be used with {table.name}, which contains its labels.")
    check_single_run(table)
    config = infer_class_options(content, config)
    parsed_labels = read_labels(
        table, config, resolve_answers(config, Answers()), scheme=label_scheme
    )
    is_inferred = config.labelled and config.label is None
    if is_inferred and normalize_column_name(parsed_labels.column or "") in (
        "correct",
        "is_correct",
    ):
        raise InputError(
            f"The column {format_values([parsed_labels.column])} of {table.name} may record "
            "whether the model was correct, instead of the correct answer. Name the column of "
            "correct answers with --label."
        )
    answer_pairs, reply_column = list_answer_pairs(parsed_labels, config), None
    margin_column, is_table = config.margin_column, isinstance(content, Table)
    position = read_position(table, config)
    if isinstance(content, Table):
        reply_column, notes = choose_reply_column(table, answer_pairs, parsed_labels, config)
        needs_replies = reply_column is None and config.reply_column is None
        if needs_replies and (
            selection := select_field_column(table, position, parsed_labels.column)
        ):
            (table, reply_column), notes = selection, []
        content = build_table_log(table.add_notes(*notes), reply_column, margin_column)
    content = apply_position(content, position, answer_pairs)
    if content.failed_mask is not None:
        parsed_labels = replace(
            parsed_labels, keep_mask=parsed_labels.keep_mask & ~content.failed_mask
        )

    answers = infer_answers(content, answer_pairs, config)
    parsed_labels = orient_labels(content, parsed_labels, answers, config)
    if is_table and answers.ordinal:
        _check_rating_column(table, answers, parsed_labels, margin_column)
    task, row_indices = _build_task(content, parsed_labels, answers, reply_column, config)
    outputs = _build_outputs(content, answers, row_indices, config)
    if outputs is None:
        candidates = find_verdict_columns(table, answer_pairs, parsed_labels, config)
        raise _build_missing_outputs_error(table, answers, states is not None, candidates)
    if answers.ordinal and outputs.log_probabilities is None:
        task, outputs = _score_stated_levels(task, outputs)
    if is_table:
        notes = describe_one_sided_scores(table, answers, outputs, margin_column)
        task = replace(task, notes=(*task.notes, *notes))
    if states is None:
        return task, outputs
    hidden_states = read_states(states, table.frame.height, row_indices.to_numpy())
    return task, replace(outputs, arrays={LAST_INPUT: hidden_states})


def _check_rating_column(
    table: Table, answers: Answers, labels: Labels, margin_column: str | None
) -> None:
    columns = find_score_columns(table, answers, margin_column)
    if columns is not None and labels.column in columns.names:
        raise InputError(
            f"The column {format_values([labels.column])} holds the labels, so it cannot also hold "
            "the judge's scores. Name those with --margin-column, or add --margin-column none."
        )


def _score_stated_levels(task: Task, outputs: OutputBatch) -> tuple[Task, OutputBatch]:
    """Use the level that each reply states as its score, so that cuts can be fitted."""
    columns = outputs.table.select("text", "text_cut", "verdict_missing")
    levels = [task.prompt.parse_reply(text, is_cut=is_cut) for text, is_cut, _ in columns.rows()]
    note = "There are no log-probabilities, so each score is the level that the reply states."
    if unparsed_count := levels.count(None):
        note += (
            f" {unparsed_count:,} of {len(levels):,} replies state none, and get the mean level."
        )
    scored = convert_level_indices(levels, task.prompt.answers)
    scored = replace(scored, table=scored.table.with_columns(columns))
    return replace(task, notes=(*task.notes, note)), scored


def _build_task(
    log: Log, labels: Labels, answers: Answers, reply_column: str | None, config: DataConfig
) -> tuple[Task, pl.Series]:
    """Return the task, and the log row index of each trial."""
    table, role_options = log.table, (config.candidate, config.context)
    available = [
        column for column in table.frame.columns if column not in (reply_column, labels.column)
    ]
    # A "text" column that holds no replies is used only if an option names it.
    available = [column for column in available if column not in table.find_columns(["text"])]
    candidates, contexts = find_content_columns(table, *role_options, available, labels.column)
    # A run's groups already merge its duplicates, detected from all of its prompt columns.
    text_columns = [*contexts, *candidates] if candidates and not is_trials_table(table) else []
    context_column = contexts[0] if contexts else None
    if log.has_prompts:
        text_columns = [PROMPT_COLUMN]
        if role_options == (None, None):
            candidates, contexts = [PROMPT_COLUMN], []

    fields: dict[str, str] = {}
    context = add_field(fields, contexts[0], "context") if contexts else None
    candidate = add_field(fields, candidates[0], "candidate") if candidates else None
    prompt = Prompt(
        "\n\n".join(f"{{{name}}}" for name in fields),
        answers=answers,
        verdict_position=log.verdict_position,
    )
    difficulty = resolve_difficulty_columns(table, config, labels.column)
    fields |= {column: column for column in difficulty}
    segment = add_segment_field(fields, table, labels, config.segment)
    trial_set = build_trials(
        table, labels, config, fields=fields, text_columns=text_columns, context=context_column
    )
    task = Task(
        table.name,
        trial_set.trials,
        prompt,
        "custom",
        candidate,
        context,
        difficulty,
        None,
        trial_set.notes,
        class_names=labels.custom_class_names,
        label_scheme=labels.scheme,
    )
    return select_segment(note_missing_classes(task), segment), trial_set.row_indices


def _build_missing_outputs_error(
    table: Table, answers: Answers, has_states: bool, verdict_columns: list[str]
) -> InputError:
    advice = (
        "Hidden states are not sufficient, as a probe is compared with the model's answer: add "
        "'margin', the positive answer's logit minus the negative's."
        if has_states and answers.is_binary
        else "To run a model on it, use `yeasayer audit`."
    )
    if json_columns := [column.name for column in table.frame if column[0].startswith(("{", "[{"))]:
        advice = (
            f"If the JSON in {format_values(json_columns)} holds the verdicts, give their path "
            f"with --verdict-field, as in runs[0].verdict. {advice}"
        )
    if verdict_columns:
        advice = f"The judge's verdicts may be in {format_values(verdict_columns)}. {advice}"
    requirement = (
        "a column 'margin', 'probability' or 'reply', or both 'logprob_yes' and 'logprob_no'; "
        "--reply-column and --margin-column name others"
        if answers.is_binary
        else f"a column 'reply' (or --reply-column), or {describe_class_columns(answers)}"
    )
    return InputError(
        f"{table.name} has no model outputs. It needs {requirement}. "
        f"{table.describe_columns()} {advice}"
    )


def _build_outputs(
    log: Log, answers: Answers, row_indices: pl.Series, config: DataConfig
) -> OutputBatch | None:
    outputs = log.score_rows(answers, log.verdict_position, row_indices)
    if log.replies is None:
        return outputs
    replies = log.replies.gather(row_indices).alias("text")
    columns = {"text": replies}
    if log.truncated_mask is not None:
        columns["text_cut"] = log.truncated_mask.gather(row_indices)
    if (position := log.verdict_position) is not None:
        offsets = (find_verdict_offset(reply, position, answers) for reply in replies)
        columns["verdict_missing"] = pl.Series([offset is None for offset in offsets])
    if outputs is not None:
        return replace(outputs, table=outputs.table.with_columns(**columns))
    is_inferred = config.answers is None and not is_trials_table(log.table)
    is_all_truncated = "text_cut" in columns and columns["text_cut"].all()
    if (
        is_inferred
        and not is_all_truncated
        and all(parse_reply(reply, answers, position) is None for reply in replies.unique())
    ):
        raise InputError(
            f"No reply in {log.table.name} parses as {answers.positive!r} or "
            f"{answers.negative!r}; the first is {format_values(replies[:1])}. Pass the model's "
            "two answer words as --answers."
        )
    return OutputBatch.from_columns(is_normalized=True, **columns)
