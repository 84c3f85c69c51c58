"""The common representation of all log formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from yeasayer.backends.top_k import build_censored_output, score_top_logprobs
from yeasayer.backends.verdict_token import GeneratedToken, score_verdict
from yeasayer.core.answers import Answers
from yeasayer.core.configs import OUTPUT_COLUMN_FIELDS, DataConfig
from yeasayer.core.errors import InputError
from yeasayer.core.options import check_options_unset
from yeasayer.core.outputs import OutputBatch, RequestOutput, build_output_table
from yeasayer.core.replies.parser import to_label
from yeasayer.core.replies.position import VerdictPosition, classify_verdict
from yeasayer.evaluation.answer_mass import censor_missing_verdicts
from yeasayer.tables.table import Table, normalize_column_name

PROMPT_COLUMN = "prompt"


@dataclass(frozen=True)
class Log:
    """A table with one row per request, which can be scored once the answers are known.

    Attributes:
        table: Ids, labels, prompts and other trial metadata.
        score_rows: Returns the outputs at the given row indices, or None if there are no scores.
        replies: The generated text of each row.
        failed_mask: Marks the requests that returned no reply.
        choices: The answers, if the log specifies them.
        has_ordered_choices: `choices` are in class order. Otherwise either may be the positive one.
        has_prompts: Whether `PROMPT_COLUMN` holds the complete prompt.
        truncated_mask: Marks the replies that reached the token limit.
        correct_mask: Marks the replies that the log's scorer counted as correct.
        unscored_mask: Marks the replies without log-probabilities, if others have them.
        has_index_targets: A target of 0 or 1 may be an index into choices that the log omits.
        has_later_logprobs: Some reply has top log-probabilities beyond its first token.
        verdict_position: Where a reply has its verdict. With None, it is scored at its first
            token, and its text is parsed as a whole.
    """

    table: Table
    score_rows: Callable[[Answers, VerdictPosition | None, pl.Series], OutputBatch | None]
    replies: pl.Series | None = None
    failed_mask: pl.Series | None = None
    choices: tuple[str, ...] = ()
    has_ordered_choices: bool = False
    has_prompts: bool = False
    truncated_mask: pl.Series | None = None
    correct_mask: pl.Series | None = None
    unscored_mask: pl.Series | None = None
    has_index_targets: bool = False
    has_later_logprobs: bool = False
    verdict_position: VerdictPosition | None = None


def parse_reply(text: str, answers: Answers, position: VerdictPosition | None) -> int | None:
    return to_label(classify_verdict(text, position, answers))


@dataclass(frozen=True, slots=True)
class Generation:
    """A reply, with the top log-probabilities of its first token and of all its `tokens`."""

    text: str
    top_logprobs: Sequence[tuple[str, float]] = ()
    is_truncated: bool = False
    is_correct: bool = False
    tokens: Sequence[GeneratedToken] = ()


def build_log_row(
    trial_id: str, label: object, prompt: str, metadata: Mapping[str, object], prefix: str
) -> dict[str, object]:
    """Build a row. A `metadata` key gets `prefix` only on a collision, so --group can name it."""
    row = {"id": trial_id, "label": label, PROMPT_COLUMN: prompt}
    return row | {
        f"{prefix}.{name}" if normalize_column_name(name) in row else name: value
        for name, value in metadata.items()
    }


def build_generation_log(
    table: Table, generations: Sequence[Generation | None], *, has_prompts: bool
) -> Log:
    """Build a log from `generations`, in which None is a failed request."""
    failed_mask = pl.Series([generation is None for generation in generations], dtype=pl.Boolean)
    replies = [generation or Generation("") for generation in generations]
    has_logprobs = any(reply.top_logprobs for reply in replies)
    # An empty reply has no first token, and so no top log-probabilities.
    unscored_mask = pl.Series([bool(reply.text) and not reply.top_logprobs for reply in replies])

    def score_row(index: int, answers: Answers, position: VerdictPosition | None) -> RequestOutput:
        reply = replies[index]
        if not reply.top_logprobs:
            return replace(build_censored_output(answers), verdict_missing=position is not None)
        if position is None:
            return score_top_logprobs(reply.top_logprobs, answers, text=None)
        try:
            return score_verdict(reply.text, reply.tokens, position, answers)
        except InputError as error:
            location = table.describe_first_row(pl.int_range(len(replies), eager=True) == index)
            raise InputError(f"Cannot score the reply for {location}. {error}") from error

    def score_rows(
        answers: Answers, position: VerdictPosition | None, row_indices: pl.Series
    ) -> OutputBatch | None:
        if not has_logprobs:
            return None
        outputs = [score_row(index, answers, position) for index in row_indices]
        return censor_missing_verdicts(OutputBatch(build_output_table(outputs)), len(answers.words))

    texts = pl.Series([reply.text for reply in replies], dtype=pl.String)
    return Log(
        table,
        score_rows,
        texts,
        failed_mask,
        has_prompts=has_prompts,
        truncated_mask=pl.Series([reply.is_truncated for reply in replies], dtype=pl.Boolean),
        correct_mask=pl.Series([reply.is_correct for reply in replies], dtype=pl.Boolean),
        unscored_mask=unscored_mask if has_logprobs else None,
        has_later_logprobs=any(
            token.top_logprobs for reply in replies for token in reply.tokens[1:]
        ),
    )


def check_requests(log: Log) -> Log:
    """Raise `InputError` if `log` is partly unscored or has no replies, and note its failures."""
    table, failed_mask = log.table, log.failed_mask
    if log.unscored_mask is not None and log.unscored_mask.any():
        raise InputError(
            f"The reply for {table.describe_first_row(log.unscored_mask)} has no "
            "log-probabilities, but other replies do. Run all requests with the same settings."
        )
    if failed_mask is None or not failed_mask.any():
        return log
    if failed_mask.all():
        raise InputError(f"No request in {table.name} has a reply. Run the requests again.")
    note = (
        f"Requests that failed or have no reply are left out: {failed_mask.sum():,} of "
        f"{len(failed_mask):,}, in {table.describe_first_row(failed_mask)}."
    )
    return replace(log, table=table.add_notes(note))


def check_log_options(config: DataConfig) -> None:
    check_options_unset(config.get_options(*OUTPUT_COLUMN_FIELDS), "with a log")
