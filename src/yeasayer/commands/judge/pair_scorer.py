"""Apply a rule to imported margins of pairs in both orders."""

from dataclasses import replace

import numpy as np
import polars as pl

from yeasayer.commands.judge.analysis.verdicts import Failures, compute_verdicts
from yeasayer.commands.judge.job_input import JobInput, RowBatch
from yeasayer.commands.judge.pairs import combine_judged_orders
from yeasayer.commands.judge.probe_backend import check_probe_shape
from yeasayer.commands.judge.rule_selection import SelectedRule
from yeasayer.commands.judge.scorers import Scorer
from yeasayer.core.arrays import Floats, Ints
from yeasayer.core.configs import DataConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import OutputBatch
from yeasayer.core.progress import AdvanceCallback
from yeasayer.logs.pair_layouts import find_partner_rows, find_swapped_columns, split_columns
from yeasayer.logs.rows import ImportedRows, import_rows
from yeasayer.logs.states import read_states
from yeasayer.repairs.rule_file import ProbeFile
from yeasayer.tables.table import Table


class ImportedPairScorer(Scorer):
    """Reads both orders from one row, or from the two rows that share a key.

    Args:
        is_whole_table: If False, the rows may come from several callers, so none is matched with
            another.
    """

    def __init__(
        self,
        selected_rule: SelectedRule,
        job_input: JobInput,
        config: DataConfig,
        states: object,
        *,
        is_whole_table: bool,
    ) -> None:
        super().__init__(selected_rule, job_input)
        # A row's partner may be in any chunk.
        rule_file, table = selected_rule.rule_file, Table.from_chunks(job_input.table)
        pair, self._states = rule_file.pair, states
        if len(pair) == 1 or not {*pair} <= {*table.frame.columns}:
            pair = find_swapped_columns(table) or pair
        if (selected_rule.weights is None) != (states is None) or (
            states is not None and len(pair) == 2
        ):
            raise InputError(
                "With imported pairs, --repair probe and --states require each other, and a table "
                "with one row for each order."
            )
        config = DataConfig(answers=[*rule_file.answers.words], margin_column=config.margin_column)
        self._partners = pl.int_range(table.frame.height, eager=True)
        if len(pair) == 2:
            *tables, options = split_columns(table, pair)
            config = config.replace(margin_column=options["margin_column"])
            self._orders = [import_rows(order_table, config) for order_table in tables]
        elif is_whole_table:
            column = table.resolve_column(pair[0], "the audit's --pair")
            self._partners = find_partner_rows(table.frame[column])
            self._orders = [import_rows(table, config)] * 2
        else:
            raise InputError(
                "A pair needs the keys 'margin' and 'swapped_margin'; got "
                f"{format_values(table.frame.columns)}."
            )

    def judge_batch(self, batch: RowBatch, advance: AdvanceCallback) -> pl.DataFrame:
        first, swapped = self._orders
        partners = self._partners.gather(batch.indices)
        reasons = [
            "No other row, or more than one, has this row's pair."
            if partner is None
            else first.failures.get(index) or swapped.failures.get(partner)
            for index, partner in zip(batch.indices, partners, strict=True)
        ]
        failures: Failures = {
            index: ("invalid", reason) for index, reason in enumerate(reasons) if reason
        }
        is_valid = pl.Series([not reason for reason in reasons], dtype=pl.Boolean)
        rows = [indices.filter(is_valid).to_numpy() for indices in (batch.indices, partners)]
        outputs, swapped_outputs = map(_select_rows, self._orders, rows, strict=True)
        if self._selected_rule.pair:
            outputs = combine_judged_orders(outputs, swapped_outputs)
        advance(len(batch))
        probe_scores = self._compute_probe_scores(rows)
        return compute_verdicts(
            batch.ids,
            outputs,
            self._selected_rule.rule,
            probe_scores,
            failures,
            None,
            self._selected_rule.scored_answers,
        )

    def _compute_probe_scores(self, rows: list[Ints]) -> Floats | None:
        probe, weights = self._selected_rule.rule_file, self._selected_rule.weights
        if not isinstance(probe, ProbeFile) or weights is None:
            return None
        first, swapped = (
            read_states(self._states, len(self._partners), indices) for indices in rows
        )
        check_probe_shape(probe, weights, first.shape[1:])
        # Each order is scored alone, so that a swap negates the result exactly.
        first_scores, swapped_scores = (
            (states.get_layer(probe.layer) * weights).sum(axis=1) for states in (first, swapped)
        )
        return np.asarray((first_scores - swapped_scores) / 2)


def _select_rows(imported: ImportedRows, indices: Ints) -> OutputBatch:
    failed_indices = np.sort(np.fromiter(imported.failures, np.int64))
    table = imported.outputs.table[indices - np.searchsorted(failed_indices, indices)]
    return replace(imported.outputs, table=table)
