"""Apply a rule to the rows of one job: by a model, by a text classifier or to imported margins."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from yeasayer.commands.judge.analysis.verdicts import Failures, compute_verdicts
from yeasayer.commands.judge.columns import parse_fields, resolve_fields
from yeasayer.commands.judge.job_input import JobInput, RowBatch
from yeasayer.commands.judge.model_judge import FailureCounter, ModelJudge
from yeasayer.commands.judge.probe_backend import check_probe_shape
from yeasayer.commands.judge.rule_selection import SelectedRule
from yeasayer.core.configs import DataConfig
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import OutputBatch
from yeasayer.core.progress import AdvanceCallback, Progress
from yeasayer.logs.rows import ImportedRows, import_rows
from yeasayer.logs.score_table import find_score_columns
from yeasayer.logs.states import read_states
from yeasayer.repairs.rule_file import ProbeFile
from yeasayer.storage.run_directory import RunDirectory
from yeasayer.tables.table import Table

JUDGE_BATCH_SIZE = 1024
_IMPORTED_BATCH_SIZE = 65_536


class Scorer:
    """A rule whose columns have been resolved for one input.

    Attributes:
        columns: The columns from which it computes a score.
        notes: What the user should know about how the columns were resolved.
    """

    def __init__(self, selected_rule: SelectedRule, job_input: JobInput) -> None:
        self._selected_rule, self._input = selected_rule, job_input
        self.columns: list[str] = []
        self.notes: tuple[str, ...] = ()
        self.batch_size = JUDGE_BATCH_SIZE
        segments = selected_rule.rule.segments
        self._segment_column = (
            job_input.table.sample.resolve_column(
                segments.column, "the rule's thresholds by segment"
            )
            if segments
            else None
        )

    def check_rows(self) -> None:
        """Raise `InputError` if the job should not start."""

    def judge_batch(self, batch: RowBatch, advance: AdvanceCallback) -> pl.DataFrame:
        """Return the verdicts of `batch`, and call `advance` with numbers of finished rows."""
        raise NotImplementedError

    def _get_segments(self, batch: RowBatch) -> pl.Series | None:
        column = self._segment_column
        return None if column is None else batch.table.frame[column].str.strip_chars()


class PromptScorer(Scorer):
    """A scorer that reads the fields of a prompt.

    Attributes:
        context_column: The column of the evidence, if the prompt has that field.
    """

    def __init__(
        self, selected_rule: SelectedRule, job_input: JobInput, config: DataConfig
    ) -> None:
        super().__init__(selected_rule, job_input)
        assert selected_rule.rule_file.prompt is not None
        self._prompt = selected_rule.rule_file.prompt
        self._fields = resolve_fields(job_input.table.sample, selected_rule.rule_file, config)
        self.columns = [*filter(None, self._fields.columns.values())]
        self.context_column = self._fields.columns.get(self._prompt.context or "")
        self.notes = self._fields.notes


class TextScorer(PromptScorer):
    """Runs a text classifier, whose log-odds are reported as the margin."""

    def judge_batch(self, batch: RowBatch, advance: AdvanceCallback) -> pl.DataFrame:
        classifier, rule = self._selected_rule.classifier, self._selected_rule.rule
        assert classifier is not None
        rows, failures = parse_fields(self._fields.select_fields(batch.table.frame), self._prompt)
        scores = classifier.compute_scores(rows.values())
        if rule.classes is None:
            scores = np.column_stack([scores, np.zeros(len(scores))])
        outputs = OutputBatch.from_log_probabilities(scores, is_normalized=False)
        advance(len(batch))
        segments, answers = self._get_segments(batch), self._selected_rule.scored_answers
        return compute_verdicts(batch.ids, outputs, rule, None, failures, segments, answers)


class ModelScorer(PromptScorer):
    """Runs a language model.

    Args:
        limit_failures: Raise `InputError` as soon as most rows are known to fail.

    Attributes:
        run_directory: If not None, caches the outputs instead of the in-memory cache.
    """

    def __init__(
        self,
        selected_rule: SelectedRule,
        job_input: JobInput,
        config: DataConfig,
        model_judge: ModelJudge,
        *,
        limit_failures: bool,
    ) -> None:
        super().__init__(selected_rule, job_input, config)
        self._model_judge = model_judge
        self._failure_counter = FailureCounter(
            job_input.table.row_count if limit_failures else None
        )
        self.run_directory: RunDirectory | None = None

    def check_rows(self) -> None:
        """Count the invalid rows before any request to a server incurs a cost."""
        row_count = self._failure_counter.row_count
        if self._model_judge.is_served and (row_count or 0) > self.batch_size:
            failure_counter = FailureCounter(row_count)
            for batch in self._input.generate_batches(self.batch_size):
                fields = self._fields.select_fields(batch.table.frame)
                self._model_judge.count_invalid_rows(batch.ids, fields, failure_counter)

    def judge_batch(self, batch: RowBatch, advance: AdvanceCallback) -> pl.DataFrame:
        progress = _BatchProgress(advance, len(batch))
        verdicts = self._model_judge.judge_rows(
            batch.ids,
            self._fields.select_fields(batch.table.frame),
            self._get_segments(batch),
            self.run_directory,
            self._failure_counter,
            progress,
        )
        progress.advance_to(1.0)
        return verdicts


class ImportedScorer(Scorer):
    """Reads the margins in the input, and for a probe the hidden states in `states`."""

    def __init__(
        self, selected_rule: SelectedRule, job_input: JobInput, config: DataConfig, states: object
    ) -> None:
        if (selected_rule.weights is None) != (states is None):
            raise InputError(
                "With imported margins, --repair probe and --states require each other. Pass both, "
                "or neither."
            )
        super().__init__(selected_rule, job_input)
        self.batch_size, self._states = _IMPORTED_BATCH_SIZE, states
        answers, sample = selected_rule.rule_file.answers, job_input.table.sample
        self._config = DataConfig(
            answers=[*answers.words], ordinal=answers.ordinal, margin_column=config.margin_column
        )
        # Unless the table is spooled, its sample has every row.
        self._sample_rows = self._import_rows(job_input.log or sample)
        if job_input.log is None and job_input.table.row_count:
            columns = find_score_columns(sample, answers, config.margin_column, allow_blank=True)
            self.columns = columns.names if columns else []

    def judge_batch(self, batch: RowBatch, advance: AdvanceCallback) -> pl.DataFrame:
        rows, indices = self._sample_rows, batch.indices.to_numpy()
        if self._input.table.is_spooled:
            # With the sample appended, score columns and decimal marks are those of the whole file.
            rows = self._import_rows(Table.from_chunks([batch.table, self._input.table.sample]))
            indices = np.arange(len(batch))
        failed_indices = np.sort(np.fromiter(rows.failures, np.int64))
        is_failed = np.isin(indices, failed_indices)
        failures: Failures = {
            int(index): ("invalid", rows.failures[indices[index]])
            for index in np.flatnonzero(is_failed)
        }
        output_indices = (indices - np.searchsorted(failed_indices, indices))[~is_failed]
        outputs = replace(rows.outputs, table=rows.outputs.table[output_indices])
        probe, weights = self._selected_rule.rule_file, self._selected_rule.weights
        probe_scores = None
        if isinstance(probe, ProbeFile) and weights is not None:
            state_indices = batch.indices.to_numpy()[~is_failed]
            states = read_states(self._states, self._input.table.row_count, state_indices)
            check_probe_shape(probe, weights, states.shape[1:])
            probe_scores = states.get_layer(probe.layer) @ weights + probe.intercept
        advance(len(batch))
        rule, segments = self._selected_rule.rule, self._get_segments(batch)
        answers = self._selected_rule.scored_answers
        return compute_verdicts(batch.ids, outputs, rule, probe_scores, failures, segments, answers)

    def _import_rows(self, content: object) -> ImportedRows:
        position = self._selected_rule.rule_file.verdict_position
        return import_rows(content, self._config, position=position)


@dataclass
class _BatchProgress(Progress):
    """Reports the stages of one batch as a fraction of its `row_count` rows."""

    advance: AdvanceCallback
    row_count: int
    _completed_fraction: float = 0.0

    @contextmanager
    def track_stage(self, description: str, total: int) -> Iterator[AdvanceCallback]:
        yield lambda amount: self.advance_to(self._completed_fraction + amount / max(total, 1))

    def advance_to(self, fraction: float) -> None:
        self.advance(
            round(fraction * self.row_count) - round(self._completed_fraction * self.row_count)
        )
        self._completed_fraction = fraction
