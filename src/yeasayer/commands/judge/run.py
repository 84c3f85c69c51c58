"""Apply a repair to new rows."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any, NoReturn, Self, overload

import numpy as np
import polars as pl
from numpy.typing import NDArray

from yeasayer.backends.factory import ModelSource
from yeasayer.commands.base import BaseResult, create_progress
from yeasayer.commands.judge import scorers
from yeasayer.commands.judge.analysis.verdicts import build_null_verdicts
from yeasayer.commands.judge.audited_rule import AuditedRule, RuleSource
from yeasayer.commands.judge.config import (
    JUDGE_OPTIONS,
    WRITE_OPTIONS,
    EscalationConfig,
    JudgeConfig,
)
from yeasayer.commands.judge.escalation import check_label_agreement, create_second_runner
from yeasayer.commands.judge.file_job import run_file_job
from yeasayer.commands.judge.job import Job
from yeasayer.commands.judge.records import (
    NumberedRows,
    Row,
    build_record,
    find_record_id,
    partition_rows,
    transpose_columns,
)
from yeasayer.commands.judge.report import build_judge_report
from yeasayer.commands.judge.result import JUDGE_COLUMN, JudgeResult, Verdict, generate_verdicts
from yeasayer.commands.judge.rule_runner import RuleRunner, Store
from yeasayer.commands.judge.summary import RunningSummary
from yeasayer.core.arrays import Floats
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError
from yeasayer.core.options import check_options_unset
from yeasayer.core.progress import Progress
from yeasayer.reporting.document import Document

type SecondJudge = Judge | RuleSource


class JudgeReport(JudgeResult, BaseResult):
    """Counts and warnings for all rows that a `Judge` has processed."""

    def build_report(self) -> Document:
        return build_judge_report(self)


class _VerdictIterator(Iterator[Verdict]):
    """An iterator whose `bool()` raises. A generator would be truthy regardless of its verdicts."""

    def __init__(self, verdicts: Iterator[Verdict]) -> None:
        self._verdicts = verdicts

    def __next__(self) -> Verdict:
        return next(self._verdicts)

    def __bool__(self) -> NoReturn:
        raise InputError(
            "The truth value of an iterator of verdicts is ambiguous. Use any(), all() or a loop."
        )


class Judge:
    """Computes verdicts for new rows with the model, prompt and repair of an audit.

    It is thread-safe. Calls to a local model run one at a time. Calls to a server overlap, with at
    most `concurrency` requests in flight in total. With `ray`, all calls share one pool of workers,
    which runs until `close` or the end of a `with` block.

    Args:
        source: A run directory, a rule file, or the result of `audit`, `analyze` or `calibrate`.
        repair: A repair that the audit scored. Defaults to "certified" if there is such a rule, and
            otherwise to the fitted threshold.
        model: The current location of the fitted model, or a loaded (model, tokenizer) pair.
        base_rate: The fraction of true rows that the probabilities assume.
        store: A run directory that caches every output, so that no row is computed twice. By
            default, calls cache the latest outputs in memory, and `write` uses the run directory
            of `source` if it is writable. False disables caching.
        escalate: The judge of the rows on which this one abstains: a `Judge`, or a `source`.
    """

    @document_options(JUDGE_OPTIONS)
    def __init__(
        self,
        source: RuleSource,
        *,
        repair: str | None = None,
        model: ModelSource | None = None,
        base_rate: float | None = None,
        store: Store = None,
        escalate: SecondJudge | None = None,
        **options: Any,
    ) -> None:
        options |= {"repair": repair, "base_rate": base_rate, "escalate": escalate}
        configs = ConfigSet(options, JUDGE_OPTIONS)
        second_options = configs[EscalationConfig].replace(escalate=None).get_options()
        self._second: RuleRunner | None = None
        audited_rule = AuditedRule.from_source(source, configs[JudgeConfig].repair)
        self.runner = RuleRunner(audited_rule, model, store, configs)
        self._class_names = self.runner.selected_rule.class_names
        if escalate is None:
            check_options_unset(second_options, "without --escalate")
        elif isinstance(escalate, Judge):
            check_options_unset(second_options, "if --escalate is a Judge")
            if escalate._second is not None:
                raise InputError("The Judge in --escalate must not escalate to a third judge.")
            self._second = escalate.runner
        else:
            self._second = create_second_runner(configs, store)
        if self._second is not None:
            check_label_agreement(self.runner, self._second)
        self._summary = RunningSummary(self.runner, self._second)
        # The default executor of an event loop may have fewer threads than `concurrency`.
        self._executor = ThreadPoolExecutor(configs[ModelConfig].concurrency)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers of `ray`, and a local cluster. A later call starts them again."""
        self.runner.stop_workers()

    @property
    def classes_(self) -> NDArray[Any]:
        """The class of each column of `predict_proba`: False and True, or the answers in order."""
        return np.array(self._class_names or [False, True])

    @overload
    def __call__(self, rows: Row) -> Verdict: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, rows: Iterable[Row]) -> Iterator[Verdict]: ...
    def __call__(self, rows: Row | Iterable[Row]) -> Verdict | Iterator[Verdict]:
        """Judge one row, or lazily judge the rows of an iterable or a data frame, in order.

        A row is a dict keyed by column. It may be a string if the prompt has one field, or a number
        if the rule was fitted on imported margins. A dict of lists is read as a table of columns.
        """
        rows = transpose_columns(rows)
        if _is_table(rows):
            return _VerdictIterator(self._generate_verdicts(rows))
        [verdict] = self._generate_verdicts([self._build_record(rows, 1, allow_none=False)])
        return verdict

    @overload
    async def acall(self, rows: Row) -> Verdict: ...  # type: ignore[overload-overlap]
    @overload
    async def acall(self, rows: Iterable[Row]) -> list[Verdict]: ...
    async def acall(self, rows: Row | Iterable[Row]) -> Verdict | list[Verdict]:
        """Judge one row or several in a worker thread, without blocking the event loop."""

        def judge_rows() -> Verdict | list[Verdict]:
            verdicts: Verdict | Iterator[Verdict] = self(rows)
            return verdicts if isinstance(verdicts, Verdict) else [*verdicts]

        return await asyncio.get_running_loop().run_in_executor(self._executor, judge_rows)

    def judge_batch(self, rows: Iterable[Row]) -> list[Verdict]:
        """Judge independent rows together. An invalid row gets a null verdict, and never raises."""
        rows = transpose_columns(rows)
        # Iterating over a data frame, a dict or a string would yield its columns, keys or letters.
        if _is_frame(rows) or not _is_table(rows):
            return [*generate_verdicts(self.judge_table(rows), self._class_names)]
        numbered_rows = [*enumerate(rows, start=1)]
        verdicts = self._judge_records(numbered_rows, require_valid_row=False)
        return [*generate_verdicts(verdicts, self._class_names)]

    def judge_table(self, rows: object, *, progress: bool = False) -> pl.DataFrame:
        """Return a polars frame with the fields of `Verdict`, for a data frame or for records.

        `progress` shows the progress of a data frame on standard error.
        """
        if not _is_table(rows := transpose_columns(rows)):
            raise InputError(
                f"`rows` must be a data frame or an iterable of rows; got {type(rows).__name__}. "
                "Wrap a single row in a list."
            )
        batches = self._generate_batches(rows, create_progress(progress))
        return pl.concat([self._build_null_verdicts([], ""), *batches])

    def predict(self, rows: object, *, null_label: object = None) -> NDArray[Any]:
        """Return the verdicts of a data frame or of records, with shape (rows,).

        The dtype is bool if every row has a verdict. Otherwise each other row is `null_label`, in
        an array of objects, or of integers if `null_label` is an integer such as -1. With more
        than two classes, the verdicts are answers, in an array of objects.
        """
        verdicts = self.judge_table(rows)["verdict"]
        if self._class_names:
            return np.array([word or null_label for word in verdicts], dtype=object)
        labels = verdicts.fill_null(False).to_numpy(writable=True)
        if verdicts.has_nulls():
            is_numeric = isinstance(null_label, bool | int | float)
            labels = labels.astype(type(null_label) if is_numeric else object)
            labels[verdicts.is_null().to_numpy()] = null_label
        return labels

    def predict_proba(self, rows: object) -> Floats:
        """Return the probabilities of `classes_`, with shape (rows, classes).

        A row on which the rule abstains has probabilities. A row that cannot be judged has NaN.
        """
        verdicts = self.judge_table(rows)
        if class_count := len(self._class_names):
            column = verdicts["probabilities"].fill_null([np.nan] * class_count)
            return column.list.to_array(class_count).to_numpy(writable=True)
        probabilities = verdicts["probability"].to_numpy()
        return np.column_stack([1 - probabilities, probabilities])

    @document_options(WRITE_OPTIONS)
    def write(
        self, source: object, out: str | Path, *, progress: bool = True, **options: Any
    ) -> JudgeReport:
        """Judge a file or a table, write one verdict per row to `out`, and return the report.

        If `source` has labels, the report's `evaluation` scores the rule on them, and its
        `gate_failure` says why they fail `fail_under`.
        """
        result = run_file_job(
            transpose_columns(source),
            out,
            self.runner,
            self._second,
            self._summary,
            ConfigSet(options, WRITE_OPTIONS),
            create_progress(progress),
        )
        return JudgeReport(**dict(result))

    def report(self) -> JudgeReport:
        """Return the counts, the drift and the warnings for all rows judged so far."""
        return JudgeReport(**dict(self._summary.build_result()))

    def _generate_verdicts(self, rows: Any) -> Iterator[Verdict]:
        for batch in self._generate_batches(rows, Progress()):
            yield from generate_verdicts(batch, self._class_names)

    def _generate_batches(self, rows: Any, progress: Progress) -> Iterator[pl.DataFrame]:
        if _is_frame(rows):
            yield from self._run_job(Job(rows, self.runner, self._second), progress)
            return
        numbered_batches = batched(enumerate(rows, start=1), scorers.JUDGE_BATCH_SIZE, strict=False)
        for index, batch in enumerate(numbered_batches):
            # If no row of the first batch has the rule's columns, the call itself is invalid.
            yield self._judge_records(batch, require_valid_row=index == 0)

    def _judge_records(self, rows: NumberedRows, *, require_valid_row: bool) -> pl.DataFrame:
        jobs = [*partition_rows(rows, self._prepare_records)]
        errors = [job for _, job in jobs if isinstance(job, InputError)]
        if require_valid_row and len(errors) == len(jobs):
            raise errors[0]
        frames = [self._build_null_verdicts([], "")]
        for group, job in jobs:
            if isinstance(job, InputError):
                [(row_number, row)] = group
                ids = [find_record_id(row) or str(row_number)]
                frames.append(self._build_null_verdicts(ids, str(job)))
                self._summary.add_invalid_rows(frames[-1])
                self._summary.log_new_warnings()
            else:
                frames += self._run_job(job, Progress())
        row_numbers = [row_number for group, _ in jobs for row_number, _ in group]
        return pl.concat(frames)[np.argsort(row_numbers)]

    def _prepare_records(self, rows: NumberedRows) -> Job:
        records = [self._build_record(row, number, allow_none=True) for number, row in rows]
        return Job(records, self.runner, self._second)

    def _build_record(self, row: object, number: int, *, allow_none: bool) -> Mapping[str, object]:
        rule_file, config = self.runner.selected_rule.rule_file, self.runner.data_config
        return build_record(row, number, rule_file, config, allow_none=allow_none)

    def _build_null_verdicts(self, ids: list[str], detail: str) -> pl.DataFrame:
        verdicts = build_null_verdicts(ids, "invalid", detail, self.runner.selected_rule.rule)
        judge_column = pl.lit("first").alias(JUDGE_COLUMN)
        return verdicts.with_columns(judge_column) if self._second else verdicts

    def _run_job(self, job: Job, progress: Progress) -> Iterator[pl.DataFrame]:
        self._summary.notes = job.notes
        for batch in job.generate_batches(progress):
            self._summary.add_batch(batch)
            self._summary.log_new_warnings()
            yield batch.verdicts


def _is_frame(rows: object) -> bool:
    return isinstance(rows, pl.LazyFrame) or hasattr(rows, "columns")


def _is_table(rows: object) -> bool:
    is_iterable = isinstance(rows, Iterable | pl.LazyFrame)
    return is_iterable and not isinstance(rows, Mapping | str)
