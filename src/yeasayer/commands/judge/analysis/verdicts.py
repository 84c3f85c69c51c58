"""Apply a rule to new outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import logit

from yeasayer.commands.judge.analysis.bounds import find_undecided
from yeasayer.commands.judge.result import WarningCode
from yeasayer.core.answers import Answers
from yeasayer.core.arrays import Bools, Floats
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import OutputBatch
from yeasayer.evaluation.answer_mass import MIN_ANSWER_PROBABILITY
from yeasayer.evaluation.scores import compute_scores, summarize_outputs
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.rule_file import Rule

VERDICT_SCHEMA = pl.Schema(
    {
        "verdict": pl.Boolean,
        "probability": pl.Float64,
        "margin": pl.Float64,
        "doubt": pl.String,
        "detail": pl.String,
    }
)
_CLASS_VERDICT_SCHEMA = pl.Schema(
    {**VERDICT_SCHEMA, "verdict": pl.String(), "probabilities": pl.List(pl.Float64)}
)
# Keeps the log-odds of a saturated probability finite.
_MAX_PROBABILITY = 1 - 1e-12

# Maps the index of each row that has no output to its warning code and error message.
Failures = Mapping[int, tuple[WarningCode, str]]


def get_verdict_schema(rule: Rule) -> pl.Schema:
    return VERDICT_SCHEMA if rule.classes is None else _CLASS_VERDICT_SCHEMA


def convert_to_margins(summaries: Floats, answers: Answers) -> Floats:
    """Convert the result of `summarize_outputs`: the highest probability becomes its log-odds."""
    if answers.is_binary or answers.ordinal:
        return summaries
    return np.asarray(logit(np.minimum(summaries, _MAX_PROBABILITY)))


def adjust_base_rate(rule: Rule, base_rate: float) -> Rule:
    """Return `rule` with its probabilities recalibrated to `base_rate`. Verdicts do not change."""
    if rule.classes is not None:
        raise InputError(
            f"--base-rate requires two classes, and this rule has {rule.classes.class_count}. "
            "Omit it."
        )
    calibration = rule.calibration
    if calibration.base_rate is None or not calibration.fitted_to_labels:
        raise InputError(
            f"--base-rate {base_rate:g} requires a calibration that was fitted at a known base "
            "rate, and this repair has none. Omit it, or use threshold, platt, target-fpr or probe."
        )
    intercept = calibration.intercept + float(logit(base_rate) - logit(calibration.base_rate))
    adjusted_calibration = calibration.model_copy(
        update={"intercept": intercept, "base_rate": base_rate}
    )
    return rule.model_copy(update={"calibration": adjusted_calibration})


def find_unanswered(outputs: OutputBatch) -> Bools:
    """Return a mask of the outputs with no verdict, or whose answers are censored or negligible."""
    unanswered = outputs.table["verdict_missing"].to_numpy(writable=True)
    if not unanswered.all():
        outputs = _drop_missing_verdicts(outputs)
        mask = outputs.bound_mask.all(axis=1)
        if (answer_probability := outputs.answer_probability) is not None:
            mask = mask | (answer_probability < MIN_ANSWER_PROBABILITY)
        unanswered[~unanswered] = mask
    return unanswered


def compute_verdicts(
    ids: pl.Series,
    outputs: OutputBatch,
    rule: Rule,
    probe_scores: Floats | None,
    failures: Failures,
    segments: pl.Series | None,
    answers: Answers,
) -> pl.DataFrame:
    """Return a frame with the columns `id` and `get_verdict_schema`, and a row for each of `ids`.

    Args:
        outputs: One output for each row that is not in `failures`, in row order.
        probe_scores: If not None, the rule is applied to these instead of the margins.
        segments: The segment of each of `ids`, if the rule has a threshold for each segment.
        answers: The answers whose log-probabilities `outputs` has.
    """
    failed_indices = np.fromiter(failures, np.int64)
    output_indices = np.delete(np.arange(len(ids)), failed_indices)
    is_missing = outputs.table["verdict_missing"].to_numpy()
    missing_indices, scored_indices = output_indices[is_missing], output_indices[~is_missing]
    frames = [
        _build_null_frame([*failures.values(), *[("no-verdict", None)] * is_missing.sum()], rule)
    ]
    if len(scored_indices):
        frames.append(
            _judge_outputs(
                _drop_missing_verdicts(outputs),
                answers,
                rule,
                None if probe_scores is None else probe_scores[~is_missing],
                None if segments is None else segments.gather(scored_indices).to_list(),
            )
        )
    order = np.argsort(np.concatenate([failed_indices, missing_indices, scored_indices]))
    return pl.concat(frames)[order].insert_column(0, ids.alias("id"))


def build_null_verdicts(
    ids: Sequence[str], warning_code: WarningCode, detail: str, rule: Rule | None = None
) -> pl.DataFrame:
    verdicts = _build_null_frame([(warning_code, detail)] * len(ids), rule)
    return verdicts.insert_column(0, pl.Series("id", ids, pl.String))


def _build_null_frame(reasons: Sequence[tuple[str, str | None]], rule: Rule | None) -> pl.DataFrame:
    rows = [{"doubt": warning_code, "detail": detail} for warning_code, detail in reasons]
    return pl.DataFrame(rows, VERDICT_SCHEMA if rule is None else get_verdict_schema(rule))


def _drop_missing_verdicts(outputs: OutputBatch) -> OutputBatch:
    return replace(outputs, table=outputs.table.filter(~pl.col("verdict_missing")), arrays={})


def _judge_outputs(
    outputs: OutputBatch,
    answers: Answers,
    rule: Rule,
    probe_scores: Floats | None,
    segments: Sequence[str] | None,
) -> pl.DataFrame:
    class_count = rule.classes.class_count if rule.classes else 2
    scores = compute_scores(outputs, answers, class_count) if probe_scores is None else probe_scores
    summaries = summarize_outputs(outputs, answers)
    assert scores is not None
    # A probe that exits early leaves the model's margin unknown.
    margins = [None] * len(scores) if summaries is None else convert_to_margins(summaries, answers)
    verdicts, is_abstained, probabilities = apply_rule(rule, scores, segments)
    is_unanswered, is_null = find_unanswered(outputs), np.zeros(len(scores), dtype=bool)
    warning_codes = pl.Series([None] * len(scores), dtype=pl.String)
    # A probe scores hidden states, so its verdict does not depend on the answer probabilities.
    if probe_scores is None:
        is_undecided = find_undecided(outputs, answers, rule, segments) & ~is_abstained
        warning_codes.scatter(np.flatnonzero(outputs.bound_mask.any(axis=1)), "bound")
        warning_codes.scatter(np.flatnonzero(is_undecided), "undecided")
        is_null = is_undecided | is_unanswered
    warning_codes.scatter(np.flatnonzero(is_unanswered), "no-answer")
    warning_codes.scatter(np.flatnonzero(is_abstained & ~is_null), "abstained")
    columns = {
        "verdict": pl.Series(verdicts),
        "probability": pl.Series(probabilities if rule.classes is None else probabilities.max(1)),
        "margin": pl.Series(margins, dtype=pl.Float64),
        "doubt": warning_codes,
        "detail": warning_codes.clear(len(warning_codes)),
    }
    if rule.classes is not None:
        columns["verdict"] = pl.Series(answers.stripped_words).gather(verdicts)
        columns["probabilities"] = pl.Series(probabilities).arr.to_list()
    null_masks = {
        "verdict": is_null | is_abstained,
        "probability": is_null,
        "probabilities": is_null,
        "margin": is_null & is_unanswered,
    }
    frame = pl.DataFrame(columns).with_columns(
        pl.when(pl.Series(~mask)).then(name).alias(name)
        for name, mask in null_masks.items()
        if name in columns
    )
    return frame.cast(get_verdict_schema(rule))
