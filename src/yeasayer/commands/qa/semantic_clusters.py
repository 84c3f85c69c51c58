"""Cluster each question's sampled answers by bidirectional entailment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, compress

import polars as pl

from yeasayer.commands.qa.result import QUESTION
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import Backend
from yeasayer.core.progress import Progress
from yeasayer.core.request import Request
from yeasayer.core.task import Task
from yeasayer.inference.plan import InferencePlan
from yeasayer.storage.run_directory import RunDirectory

# A trial index, and the normalized answers of the premise and the hypothesis.
AnswerPair = tuple[int, str, str]
_INTEGER_PATTERN = re.compile(r"-?[1-9]\d*|0")


def add_semantic_clusters(
    entailment_backend: Backend | None,
    task: Task,
    replies: pl.DataFrame,
    run_directory: RunDirectory,
    progress: Progress,
) -> pl.DataFrame:
    """Add the column `meaning`: the cluster index within a question, or null for greedy replies.

    If `entailment_backend` is None, a cluster contains only equal normalized answers.
    """
    # By trial index and normalized answer, the first text with that normalized form.
    answer_texts: defaultdict[int, dict[str, str]] = defaultdict(dict)
    samples = replies.filter(pl.col("sample") > 0).select(
        "trial", "normalized_answer", pl.coalesce("answer", "reply")
    )
    for trial_index, answer, text in samples.rows():
        answer_texts[trial_index].setdefault(answer, text.strip())
    questions = task.get_column(QUESTION)

    def format_statement(trial_index: int, answer: str) -> str:
        return f"{questions[trial_index]} {answer_texts[trial_index][answer]}"

    def filter_entailed(backend: Backend, pairs: Sequence[AnswerPair]) -> list[AnswerPair]:
        if not pairs:
            return []
        requests = [
            Request(
                format_statement(trial_index, hypothesis),
                Answers(),
                system=format_statement(trial_index, premise),
            )
            for trial_index, premise, hypothesis in pairs
        ]
        plan = InferencePlan(backend, run_directory, {"": requests})
        if plan.token_count:
            progress.log_message(
                f"Comparing {len(pairs):,} pairs of answers takes the entailment model "
                f"{plan.token_count:,} tokens; --entailment none skips it."
            )
        margins = plan.run(progress, "Comparing meanings")[""].margins
        assert margins is not None
        return [*compress(pairs, margins > 0)]

    equivalent_pairs: set[AnswerPair] = set()
    if entailment_backend is not None:
        pairs = [
            (trial_index, first, second)
            for trial_index, answers in answer_texts.items()
            for first, second in combinations(answers, 2)
            if _can_be_equivalent(first, second)
        ]
        # Most pairs fail in the first direction, and need no inference in the second.
        reversed_pairs = [
            (trial_index, second, first)
            for trial_index, first, second in filter_entailed(entailment_backend, pairs)
        ]
        equivalent_pairs = {*filter_entailed(entailment_backend, reversed_pairs)}
    cluster_indices: dict[tuple[int, str], int] = {}
    for trial_index, answers in answer_texts.items():
        representatives: list[str] = []
        for answer in answers:
            matches = (
                representative
                for representative in representatives
                if (trial_index, answer, representative) in equivalent_pairs
            )
            representative = next(matches, answer)
            if representative == answer:
                representatives.append(answer)
            cluster_indices[trial_index, answer] = representatives.index(representative)
    rows = replies.select("trial", "normalized_answer", "sample").iter_rows()
    cluster_column = [
        cluster_indices[trial_index, answer] if sample_index else None
        for trial_index, answer, sample_index in rows
    ]
    return replies.with_columns(meaning=pl.Series(cluster_column, dtype=pl.Int64))


def _can_be_equivalent(first: str, second: str) -> bool:
    """Return False if either of two distinct answers is empty, or if both are integers."""
    return bool(first and second) and not all(map(_INTEGER_PATTERN.fullmatch, (first, second)))
