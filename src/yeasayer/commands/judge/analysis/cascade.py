"""Estimate the accuracy of two judges together from the held-out verdicts of their audits."""

import polars as pl

from yeasayer.commands.judge.analysis.metrics import LabelledVerdicts
from yeasayer.commands.judge.result import VerdictMetrics
from yeasayer.core.answers import Answers
from yeasayer.core.repairs import EXPORTED_PROBE, RepairName

_TEXT_COLUMNS = ("context", "candidate")


def combine_held_out_verdicts(
    tables: tuple[pl.DataFrame, pl.DataFrame],
    repairs: tuple[RepairName, RepairName],
    answers: Answers | None,
) -> VerdictMetrics | None:
    """Return the metrics of the cascade on the trials in both `tables`, or None if unknown.

    Trials match by their text, or by id if a table has no text. One match with conflicting labels
    shows that ids are not comparable. `answers` is that of `LabelledVerdicts`.
    """
    verdict_columns = [*map(_find_verdict_column, tables, repairs, strict=True)]
    if None in verdict_columns:
        return None
    keys = [name for name in _TEXT_COLUMNS if all(name in table.columns for table in tables)]
    if "candidate" not in keys or any(table.select(keys).is_duplicated().any() for table in tables):
        keys.append("id")
    first, second = (
        table.select(*keys, "label", "group", verdict=pl.col(str(column)))
        for table, column in zip(tables, verdict_columns, strict=True)
    )
    shared = first.join(second, keys, suffix="_second", maintain_order="left")
    is_consistent = shared["label"] == shared["label_second"]
    if keys == ["id"] and not is_consistent.all():
        return None
    shared = shared.filter(is_consistent)
    if shared["label"].n_unique() < 2:
        return None
    coarser_group = min("group", "group_second", key=lambda name: shared[name].n_unique())
    verdicts = pl.coalesce("verdict", "verdict_second")
    rows = shared.select(
        "label",
        group=coarser_group,
        verdict=verdicts,
        abstained=verdicts.is_null() & (repairs[1] == "certified"),
    )
    return LabelledVerdicts(rows, answers, fitted=True).compute_metrics()


def _find_verdict_column(table: pl.DataFrame, repair: RepairName) -> str | None:
    prefix = {"threshold": "repaired", "none": "forced", "probe": EXPORTED_PROBE}.get(
        repair, repair
    )
    names = (f"{prefix}_verdict", f"{repair}_verdict")
    return next((name for name in names if name in table.columns), None)
