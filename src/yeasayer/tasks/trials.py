"""Convert the rows of a table to trials, given its labels and content columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import polars as pl

from yeasayer.core.configs import DataConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.task import Trial
from yeasayer.tables.table import Table
from yeasayer.tasks.columns import find_role_columns
from yeasayer.tasks.groups import assign_groups, sample_groups
from yeasayer.tasks.labels import Labels
from yeasayer.tasks.options import parse_list_option

ID_NAMES = ("id", "trial_id", "example_id", "custom_id", "uid", "idx")
GROUP_NAMES = ("group", "group_id", "cluster", "cluster_id")


@dataclass(frozen=True)
class TrialSet:
    """Trials, with the table row index of each."""

    trials: tuple[Trial, ...]
    row_indices: pl.Series
    notes: tuple[str, ...]
    unused_columns: tuple[str, ...] = ()


def build_trials(
    table: Table,
    labels: Labels,
    config: DataConfig,
    *,
    fields: Mapping[str, str],
    text_columns: Sequence[str],
    context: str | None,
    keep_all_columns: bool = False,
) -> TrialSet:
    """Drop, group and sample the rows of `table`, and convert them to trials.

    Args:
        fields: The source column of each required field.
        text_columns: The columns that form a trial's text, used to detect duplicates.
        keep_all_columns: Also keep the columns that have no role.
    """
    columns = [column for column in table.frame.columns if column != labels.column]
    id_column = _get_first(find_role_columns(table, None, "id", ID_NAMES, columns))
    group = _get_first(find_role_columns(table, config.group, "group", GROUP_NAMES, columns))
    family = _get_first(find_role_columns(table, config.family, "family", ["family"], columns))
    if labels.column is not None and labels.column in (group, family):
        raise InputError(
            f"The label column {format_values([labels.column])} cannot also be the --group or the "
            "--family. Name another column."
        )
    requested = [table.resolve_column(name, "--keep") for name in parse_list_option(config.keep)]
    assigned = {id_column, group, family, *fields.values()}
    extra_columns = [
        column
        for column in columns
        if column not in assigned and (keep_all_columns or column in requested)
    ]
    unused = tuple(column for column in extra_columns if column not in (*requested, *fields))
    fields = {column: column for column in extra_columns} | dict(fields)

    ids, id_notes = _get_trial_ids(table, id_column)
    table = table.filter(labels.keep_mask)
    ids, label_values = ids.filter(labels.keep_mask), labels.values.filter(labels.keep_mask)
    groups, group_notes = assign_groups(
        table, ids, label_values, group=group, context=context, text_columns=text_columns
    )
    sample_mask, sample_notes = sample_groups(table.name, groups, label_values, config)

    frame, trial_ids = table.frame.filter(sample_mask), ids.filter(sample_mask).to_list()
    cells = zip(*(frame[column] for column in fields.values()), strict=True)
    trials = map(
        Trial,
        trial_ids,
        trial_ids if groups.equals(ids) else groups.filter(sample_mask),
        label_values.filter(sample_mask),
        (dict(zip(fields, row, strict=True)) for row in cells) if fields else repeat({}),
        repeat(None) if family is None else frame[family].str.strip_chars().replace("", None),
        strict=False,
    )
    notes = (*table.notes, *labels.notes, *id_notes, *group_notes, *sample_notes)
    return TrialSet(tuple(trials), labels.keep_mask.arg_true().filter(sample_mask), notes, unused)


def _get_first(columns: Sequence[str]) -> str | None:
    return columns[0] if columns else None


def _get_trial_ids(table: Table, column: str | None) -> tuple[pl.Series, list[str]]:
    row_numbers = pl.int_range(1, table.frame.height + 1, eager=True).cast(pl.String)
    if column is None:
        return row_numbers, []
    ids = table.frame[column].str.strip_chars()
    if ids.is_unique().all() and not (ids == "").any():
        return ids, []
    return row_numbers, [
        f"The column {format_values([column])} has repeated or empty ids, so trials are numbered "
        f"from 1. If rows with one id belong together, add --group {format_values([column])}."
    ]
