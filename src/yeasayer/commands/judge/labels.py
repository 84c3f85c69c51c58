"""Read the labels and groups of a job's input as the rule's audit read its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from yeasayer.commands.judge.audited_rule import AuditedRule
from yeasayer.commands.judge.job import Job
from yeasayer.commands.judge.job_input import RowBatch
from yeasayer.commands.judge.scorers import PromptScorer
from yeasayer.core.answers import Answers
from yeasayer.core.configs import LABEL_FIELDS, DataConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.label_scheme import LabelScheme
from yeasayer.tables.spool import ChunkedTable
from yeasayer.tables.table import Table, normalize_column_name
from yeasayer.tasks.class_labels import (
    OTHER_LABELS,
    map_labels_to_indices,
    match_names,
    resolve_scheme_classes,
)
from yeasayer.tasks.columns import find_role_columns
from yeasayer.tasks.label_meanings import STANDARD_LABELS, map_labels_to_classes, normalize_label
from yeasayer.tasks.labels import parse_merge_option
from yeasayer.tasks.options import parse_list_option
from yeasayer.tasks.trials import GROUP_NAMES

_MAX_DISTINCT_LABELS = 1000


@dataclass(frozen=True)
class LabelReader:
    """Reads each row's label and group.

    Attributes:
        classes: The correct verdict for each cell of `column`, or None if it is blank or dropped.
        group_columns: In order of priority, sets of columns whose equal cells form a group. A row
            in which all of them are blank is its own group.
    """

    column: str
    classes: Mapping[str, bool | str | None]
    group_columns: list[list[str]]

    def read_batch(self, batch: RowBatch) -> pl.DataFrame:
        """Return the columns `label`, which may be null, and `group`, which is a hash."""
        frame, groups = batch.table.frame, batch.indices.hash()
        for columns in reversed(self.group_columns):
            cells = pl.DataFrame([frame[column].str.strip_chars() for column in columns])
            is_blank = cells.select(pl.all_horizontal(pl.all() == "")).to_series()
            groups = groups.zip_with(is_blank, cells.hash_rows())
        has_words = any(isinstance(value, str) for value in self.classes.values())
        labels = frame[self.column].replace_strict(
            self.classes, return_dtype=pl.String if has_words else pl.Boolean
        )
        return pl.DataFrame({"label": labels, "group": groups})


def create_label_reader(
    job: Job,
    audited_rule: AuditedRule,
    config: DataConfig,
    *,
    is_required: bool,
    is_trials_file: bool = False,
) -> tuple[LabelReader | None, list[str]]:
    """Return a reader if the input has usable labels, and notes.

    Unless `is_required`, an unusable label column is ignored with a note instead of an error.

    Args:
        is_trials_file: The input is the audit's own `trials.parquet`.
    """
    table, scheme = job.input.table, audited_rule.selected_rule.rule_file.labels
    if is_trials_file:
        scheme = _build_trials_scheme(audited_rule.selected_rule.class_names)
    stored_options = None if scheme else _get_stored_options(audited_rule)
    options = (stored_options or {}) | config.get_options(*LABEL_FIELDS, "group")
    label_config = DataConfig(**options)
    name = label_config.label or (scheme.column if scheme else "label")
    scored_columns = [column for scorer in job.scorers for column in scorer.columns]
    if not is_required and not _find_column(table.sample, name, scored_columns):
        return None, []
    try:
        column = _resolve_label_column(table.sample, name, scored_columns)
        if scheme is None and stored_options is None and not is_required:
            raise InputError(
                "The rule does not record how its audit read labels. Pass --label, with the "
                "audit's --positive, --merge and --drop."
            )
        classes = _map_cells(_list_cells(table, column), column, label_config, audited_rule, scheme)
        if len({*classes.values()} - {None}) < (1 if is_required else 2):
            raise InputError(
                f"The column {format_values([column])} holds only {format_values(classes)}, which "
                "are not labels of two classes. To score one class, name it with --label."
            )
    except InputError as error:
        if is_required:
            raise
        return None, [f"The rule was not scored on the column {format_values([name])}. {error}"]
    group = config.group or label_config.group or (scheme.group if scheme else None)
    group_columns, notes = _find_group_columns(job, group, is_explicit=config.group is not None)
    return LabelReader(column, classes, group_columns), notes


def _build_trials_scheme(class_names: Sequence[str]) -> LabelScheme:
    """Return the scheme of `trials.parquet`, to whose labels the audit's was applied already."""
    classes: dict[str, bool | int | None] = {
        normalize_label(name): index for index, name in enumerate(class_names)
    }
    return LabelScheme(
        column="label", classes=classes or {"true": True, "false": False}, group="group"
    )


def _get_stored_options(audited_rule: AuditedRule) -> dict[str, Any] | None:
    """Return the label options in the run's record, for a rule file that has no label scheme."""
    if (record := audited_rule.record) is None:
        return None
    data_options = record.configs.get("data", record.options)
    if not isinstance(data_options, dict):
        return None
    return {name: data_options.get(name) for name in (*LABEL_FIELDS, "group")}


def _find_column(table: Table, name: str, excluded_columns: Collection[str] = ()) -> str | None:
    matches = table.find_columns([normalize_column_name(name)])
    return next((column for column in matches if column not in excluded_columns), None)


def _resolve_label_column(table: Table, name: str, scored_columns: Collection[str]) -> str:
    if not table.find_columns([normalize_column_name(name)]):
        raise InputError(
            f"Scoring the rule requires labels, but {table.name} has none in a column "
            f"{format_values([name])}. {table.describe_columns()} Name the column with --label."
        )
    if (column := table.resolve_column(name, "--label")) in scored_columns:
        raise InputError(
            f"The rule reads the column {format_values([column])}, so it cannot hold the labels. "
            "Name another with --label."
        )
    return column


def _list_cells(table: ChunkedTable, column: str) -> list[str]:
    cells: dict[str, None] = {}
    for chunk in table:
        cells |= dict.fromkeys(chunk.frame[column].unique(maintain_order=True))
        if len(cells) > _MAX_DISTINCT_LABELS:
            raise InputError(
                f"The column {format_values([column])} has more than {_MAX_DISTINCT_LABELS:,} "
                "distinct values. Name the label column with --label."
            )
    return [*cells]


def _map_cells(
    cells: list[str],
    column: str,
    config: DataConfig,
    audited_rule: AuditedRule,
    scheme: LabelScheme | None,
) -> dict[str, bool | str | None]:
    """Return the verdict for each of `cells`. `config` adds to or overrides `scheme`."""
    rule_file = audited_rule.selected_rule.rule_file
    class_names = audited_rule.selected_rule.class_names
    location = f"The column {format_values([column])}"
    if class_names and config.positive is not None:
        raise InputError(
            f"--positive requires two classes, and the rule has {len(class_names)}. Map a label to "
            "its answer with --merge FROM=TO."
        )
    merged = {
        normalize_label(source): normalize_label(target)
        for source, target in parse_merge_option(config)
    }
    dropped = {"", *map(normalize_label, parse_list_option(config.drop))}
    drops_others = bool(class_names) and OTHER_LABELS in dropped
    keys = {cell: merged.get(key := normalize_label(cell), key) for cell in cells}
    labels = {key: key for key in keys.values() if key not in dropped}
    classes: Mapping[str, int | None]
    if scheme is not None and config.positive is None:
        classes = resolve_scheme_classes(scheme, labels)
        if not drops_others and (unknown_labels := [key for key in labels if key not in classes]):
            raise InputError(
                f"{location} holds {format_values(unknown_labels)}, but the audit's labels were "
                f"{format_values(scheme.classes)}. Map them with --merge FROM=TO"
                f"{' or --drop' if class_names else ', --drop or --positive'}."
            )
    elif drops_others:
        classes = match_names(labels, class_names)
    elif class_names:
        classes, _ = map_labels_to_indices(labels, rule_file.answers, location)
    else:
        positive = None if config.positive is None else normalize_label(config.positive)
        positive = positive and merged.get(positive, positive)
        is_standard = {*labels, *filter(None, [positive])} <= STANDARD_LABELS.keys()
        if not is_standard and len(labels.keys() - {positive}) > (1 if positive else 2):
            raise InputError(
                f"{location} holds {format_values(labels)}; expected a positive and a negative "
                "label. Map them with --positive, --merge FROM=TO and --drop."
            )
        answers = rule_file.answers
        if answers.ordinal:
            # Levels do not name the two classes.
            answers = Answers("true", "false") if positive else Answers("pass", "fail")
        classes = map_labels_to_classes(labels, positive, answers, location)
    verdicts = {
        key: class_names[value] if class_names else bool(value)
        for key in labels
        if (value := classes.get(key)) is not None
    }
    return {cell: verdicts.get(key) for cell, key in keys.items()}


def _find_group_columns(
    job: Job, name: str | None, *, is_explicit: bool
) -> tuple[list[list[str]], list[str]]:
    """Return the columns that an audit would group by: its own, the context, or the whole text."""
    table, scorer, notes = job.input.table.sample, job.scorers[0], []
    if name is not None and not is_explicit and (name := _find_column(table, name)) is None:
        notes.append(
            "The audit's group column is missing, so the intervals may be too narrow. Name it with "
            "--group."
        )
    columns = find_role_columns(table, name, "group", GROUP_NAMES, table.frame.columns)[:1]
    if not isinstance(scorer, PromptScorer):
        return [columns] if columns else [], notes
    if not columns and (context := scorer.context_column):
        first_context = table.frame[context].head(1).to_list()
        is_constant = all(
            chunk.frame[context].is_in(first_context).all() for chunk in job.input.table
        )
        columns = [] if is_constant else [context]
    return [*filter(None, [columns, [*dict.fromkeys(scorer.columns)]])], notes
