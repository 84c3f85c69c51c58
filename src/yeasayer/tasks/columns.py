"""Select the columns of a prompt and assign their roles."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from yeasayer.core.configs import DataConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.prompt import Prompt
from yeasayer.core.task import TaskKind
from yeasayer.tables.table import Table, normalize_column_name
from yeasayer.tasks.options import parse_list_option

CANDIDATE_KINDS: dict[str, TaskKind | None] = {
    "candidate": None,
    "statement": "statement",
    "claim": "statement",
    "conclusion": "entailment",
    "hypothesis": "entailment",
    "question": "question",
    "input": "question",
    "prompt": "question",
    "sentence": None,
    "text": None,
}
CONTEXT_NAMES = ("context", "passage", "premises", "premise", "evidence", "paragraph", "document")
# Next to a question, such a column holds the text to judge, which no default prompt covers.
JUDGED_NAMES = ("answer", "response", "output", "completion")


def find_role_columns(
    table: Table, requested: str | None, role: str, names: Iterable[str], available: Collection[str]
) -> list[str]:
    """Return the `requested` column, or else the `available` columns that match `names`."""
    if requested is not None:
        return [table.resolve_column(requested, f"--{role}")]
    matches = [column for column in table.find_columns(names) if column in available]
    return [column for column in matches if normalize_column_name(column) == role] or matches


def find_content_columns(
    table: Table,
    candidate: str | None,
    context: str | None,
    available: Collection[str],
    label: str | None = None,
) -> tuple[list[str], list[str]]:
    """Return the columns that match the candidate role, and those that match the context role."""
    assigned = {
        table.resolve_column(name, flag) for name, flag in _list_role_options(candidate, context)
    }
    unassigned = [column for column in available if column not in assigned]
    candidates = find_role_columns(table, candidate, "candidate", CANDIDATE_KINDS, unassigned)
    contexts = find_role_columns(table, context, "context", CONTEXT_NAMES, unassigned)
    if candidates and candidates == contexts:
        raise InputError(
            f"--candidate and --context both name {format_values(candidates)}. Omit --context."
        )
    if label in assigned:
        raise InputError(
            f"The label column {format_values([label])} cannot be the --candidate or the "
            "--context. Name another column."
        )
    return candidates, contexts


def _list_role_options(candidate: str | None, context: str | None) -> list[tuple[str, str]]:
    pairs = ((candidate, "--candidate"), (context, "--context"))
    return [(name, flag) for name, flag in pairs if name is not None]


def select_default_columns(
    table: Table, candidate: str | None, context: str | None, label: str | None
) -> tuple[str, str | None]:
    """Return the candidate and context columns of a default prompt, or raise if ambiguous."""
    non_label_columns = [column for column in table.frame.columns if column != label]
    candidates, contexts = find_content_columns(table, candidate, context, non_label_columns, label)
    advice = (
        "Write a --prompt with {column} fields, or name columns with --candidate and --context."
    )
    empty_columns = [
        column for column in non_label_columns if normalize_column_name(column) in CANDIDATE_KINDS
    ]
    if empty_columns and not candidates:
        raise InputError(
            f"The column {format_values(empty_columns[:1])} of {table.name} is empty. {advice}"
        )
    if not candidates:
        raise InputError(
            f"{table.name} has no candidate column with a standard name, such as 'statement' or "
            f"'question'. {table.describe_columns()} {advice}"
        )
    if candidate is None and normalize_column_name(candidates[0]) != "candidate":
        candidates += [
            column
            for column in table.find_columns(JUDGED_NAMES)
            if column != label and column not in contexts
        ]
    if len(candidates) > 1 or len(contexts) > 1:
        raise InputError(
            f"No default prompt covers the columns {format_values(candidates + contexts)} of "
            f"{table.name}. {advice}"
        )
    return candidates[0], contexts[0] if contexts else None


def infer_prompt_roles(
    table: Table, candidate: str | None, context: str | None, prompt_columns: Sequence[str]
) -> tuple[str | None, str | None]:
    """Return the candidate and context among `prompt_columns`, with None for an ambiguous role."""
    for name, flag in _list_role_options(candidate, context):
        if table.resolve_column(name, flag) not in prompt_columns:
            raise InputError(
                f"{flag} names {format_values([name])}, which is not a field of the prompt. Add "
                f"it to the prompt, or omit {flag}."
            )
    if len(prompt_columns) == 1 and context is None:
        return prompt_columns[0], None
    candidates, contexts = find_content_columns(table, candidate, context, prompt_columns)
    context_column = contexts[0] if len(contexts) == 1 else None
    # With a third column, a standard name does not imply that a column holds the whole claim.
    remaining = (
        candidates
        if candidate is not None
        else [column for column in prompt_columns if column != context_column]
    )
    return remaining[0] if len(remaining) == 1 else None, context_column


def infer_task_kind(table: Table, candidate: str, context: str | None) -> TaskKind:
    has_premises = context is not None and normalize_column_name(context) in ("premise", "premises")
    if has_premises and normalize_column_name(candidate) != "question":
        return "entailment"
    kind = CANDIDATE_KINDS.get(normalize_column_name(candidate))
    if kind is None:
        is_question = table.frame[candidate].str.contains(r"[?？]\s*$")
        return "question" if 2 * is_question.sum() > len(is_question) else "statement"
    return "statement" if kind == "entailment" and context is None else kind


def _is_valid_field_name(column: str) -> bool:
    return Prompt(f"{{{column}}}").columns == (column,)


def check_fields(prompt: Prompt, columns: Collection[str]) -> None:
    """Raise `InputError` if `prompt` has no field, or has a placeholder that cannot be filled."""
    for column in columns:
        if f"{{{column}}}" in f"{prompt.system}{prompt.template}" and not _is_valid_field_name(
            column
        ):
            raise InputError(
                f"The column name {format_values([column])} is not a valid prompt field. Rename "
                "it, using letters, digits and underscores."
            )
    if prompt.messages in replace(prompt, messages=None).columns:
        raise build_transcript_field_error(prompt.messages)
    if not prompt.template.strip() and (prompt.template or prompt.messages is None):
        raise InputError("The prompt is empty. Write a --prompt with {column} fields, or omit it.")
    if not prompt.columns:
        raise InputError(
            f"The prompt has no {{column}} field, so it would be identical for every trial. The "
            f"columns are {format_values(columns, 20)}."
        )


def build_transcript_field_error(name: str | None) -> InputError:
    return InputError(
        f"{format_values([name])} is both the column of --messages and a field of the prompt, so "
        "the model would get it twice. Remove the field, or omit --messages."
    )


def resolve_difficulty_columns(
    table: Table, config: DataConfig, label: str | None
) -> tuple[str, ...]:
    columns = tuple(
        table.resolve_column(name, "--difficulty") for name in parse_list_option(config.difficulty)
    )
    if label in columns:
        raise InputError(
            f"--difficulty must not include the label column {format_values([label])}. Remove it."
        )
    for column in columns:
        table.check_thousands_separators(column)
    return columns


def add_field(fields: dict[str, str], column: str, role: str) -> str:
    """Add `column` to `fields`, under `role` if its name is invalid. Return the field name."""
    name = column if _is_valid_field_name(column) else role
    fields[name] = column
    return name
