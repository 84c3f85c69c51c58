"""Write the verdicts of a job to a file, and score them if its input has labels."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from yeasayer.commands.inputs import list_input_paths
from yeasayer.commands.judge.analysis.metrics import (
    LabelledVerdicts,
    evaluate_rule,
    find_gate_failure,
)
from yeasayer.commands.judge.analysis.verdicts import get_verdict_schema
from yeasayer.commands.judge.columns import resolve_passthrough_columns
from yeasayer.commands.judge.config import WriteConfig
from yeasayer.commands.judge.job import Job
from yeasayer.commands.judge.labels import create_label_reader
from yeasayer.commands.judge.result import JUDGE_COLUMN, VERDICT_COLUMNS, JudgeResult
from yeasayer.commands.judge.rule_runner import RuleRunner
from yeasayer.commands.judge.summary import RunningSummary
from yeasayer.core.answers import Answers
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.configs import LABEL_FIELDS, DataConfig
from yeasayer.core.progress import Progress
from yeasayer.storage.output_paths import check_output_path
from yeasayer.storage.run_record import InputFile
from yeasayer.tables.read import expand_user_path
from yeasayer.tables.spool import FrameSpool
from yeasayer.tables.write import check_writable, write_table


def run_file_job(
    source: object,
    out: str | Path,
    first: RuleRunner,
    second: RuleRunner | None,
    summary: RunningSummary,
    configs: ConfigSet,
    progress: Progress,
) -> JudgeResult:
    """Judge `source`, write `out` once it is complete, and return the totals of `summary`."""
    config, data_config = configs[WriteConfig], configs[DataConfig]
    runners = [first] if second is None else [first, second]
    check_writable(out)
    check_output_path(
        out,
        inputs=[source, config.states, *(runner.model for runner in runners)],
        runs=[path for runner in runners if (path := runner.audited_rule.path)],
    )
    job = Job(source, first, second, data_config, config.states, is_file_job=True)
    columns = [*VERDICT_COLUMNS, *([JUDGE_COLUMN] if second else [])]
    keep = [config.keep] if isinstance(config.keep, str) else config.keep or []
    kept_columns = resolve_passthrough_columns(job.input.table.sample, keep, columns)
    label_options = data_config.get_options(*LABEL_FIELDS, "group")
    is_required = config.fail_under is not None or bool(label_options)
    is_trials_file = first.audited_rule.is_trials_file(source)
    reader, notes = create_label_reader(
        job, first.audited_rule, data_config, is_required=is_required, is_trials_file=is_trials_file
    )

    output, first_rows, combined_rows = FrameSpool(), FrameSpool(), FrameSpool()
    for batch in job.generate_batches(progress):
        summary.add_batch(batch)
        kept_cells = [batch.rows.table.frame[column] for column in kept_columns]
        output.append(batch.verdicts.select(columns).hstack(kept_cells))
        if reader is not None:
            labels = reader.read_batch(batch.rows)
            first_rows.append(_select_labelled_rows(labels, batch.first_verdicts))
            if second is not None:
                combined_rows.append(_select_labelled_rows(labels, batch.verdicts))
    if not output:
        verdict_schema = get_verdict_schema(first.selected_rule.rule)
        schema = {name: verdict_schema.get(name, pl.String) for name in columns}
        output.append(pl.DataFrame(schema=schema | dict.fromkeys(kept_columns, pl.String)))
    write_table(output, expand_user_path(out))

    if reader is None:
        summary.notes = (*job.notes, *notes)
        return summary.build_result()
    summary.notes = (*job.notes, *notes, *_describe_fitted_input(source, runners))
    rule, answers = first.selected_rule.rule, first.selected_rule.class_answers
    evaluation = evaluate_rule(_load_verdicts(first_rows, answers), rule, reader.column)
    combined = _load_verdicts(combined_rows, answers).compute_metrics() if second else None
    gate_failure = None
    if config.fail_under is not None:
        metrics = combined or evaluation
        coverage = _compute_audited_coverage(first)
        gate_failure = find_gate_failure(metrics, evaluation.bounds, config.fail_under, coverage)
    update = {"evaluation": evaluation, "gate_failure": gate_failure}
    return summary.build_result(combined).model_copy(update=update)


def _compute_audited_coverage(runner: RuleRunner) -> float:
    """Return the fraction of the audit's trials that the rule answered, or 1 if it is unknown."""
    trials, column = runner.audited_rule.load_trials(), f"{runner.selected_rule.repair}_verdict"
    if trials is None or column not in trials.columns:
        return 1.0
    return trials[column].count() / trials.height


def _select_labelled_rows(labels: pl.DataFrame, verdicts: pl.DataFrame) -> pl.DataFrame:
    is_abstained = verdicts["doubt"].eq_missing("abstained")
    return labels.with_columns(verdicts["verdict"], abstained=is_abstained).drop_nulls("label")


def _load_verdicts(frames: Iterable[pl.DataFrame], answers: Answers | None) -> LabelledVerdicts:
    return LabelledVerdicts(pl.concat(frames, rechunk=True), answers)


def _describe_fitted_input(source: object, runners: list[RuleRunner]) -> list[str]:
    records = filter(None, (runner.audited_rule.record for runner in runners))
    fitted_digests = {digest for record in records for digest in record.input_digests}
    digests = (InputFile.from_path(path).sha256 for path in list_input_paths(source))
    is_trials_file = any(runner.audited_rule.is_trials_file(source) for runner in runners)
    if not is_trials_file and fitted_digests.isdisjoint(digests):
        return []
    return ["The rule was fitted on this file, so its metrics on these labels are optimistic."]
