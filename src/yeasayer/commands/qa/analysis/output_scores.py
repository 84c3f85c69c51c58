"""Confidence scores computed from the model's outputs. Higher scores predict a correct answer."""

import polars as pl

from yeasayer.commands.qa.analysis.replies import QaOutputs, select_candidates

ANSWER_SCORE_NAMES = (
    "p_true",
    "sequence_probability",
    "mean_token_probability",
    "least_token_probability",
    "agreement",
)
# These are equal for all replies to a question, so they cannot rank within one.
QUESTION_SCORE_NAMES = ("semantic_entropy", "discrete_entropy")


def score_candidates(qa_outputs: QaOutputs) -> pl.DataFrame:
    """Return the candidates with one column per score. Entropies are negated."""
    mean_log_probability = (pl.col("log_probability") / pl.col("tokens")).fill_nan(None)
    samples = qa_outputs.replies.filter(pl.col("sample") > 0)
    # An empty reply has no tokens, so its weight is the mean likelihood for its question.
    likelihood = (
        mean_log_probability.exp()
        .fill_null(mean_log_probability.exp().mean().over("trial"))
        .fill_null(1)
    )
    entropies = (
        samples.with_columns(likelihood=likelihood)
        .group_by("trial", "meaning", maintain_order=True)
        .agg(semantic_entropy=pl.col("likelihood").sum(), discrete_entropy=pl.len())
        .group_by("trial")
        .agg(-pl.col(name).cast(pl.Float64).entropy().round(9) for name in QUESTION_SCORE_NAMES)
    )
    fraction = pl.col("len") / pl.col("len").sum().over("trial")
    agreement = (
        samples.group_by("trial", "normalized_answer")
        .len()
        .select("trial", "normalized_answer", agreement=fraction)
    )
    return (
        select_candidates(qa_outputs.replies)
        .join(entropies, "trial", maintain_order="left")
        .join(agreement, ["trial", "normalized_answer"], "left", maintain_order="left")
        .with_columns(
            pl.col("agreement").fill_null(0),
            p_true=pl.Series(qa_outputs.margins),
            sequence_probability="log_probability",
            mean_token_probability=mean_log_probability,
            least_token_probability="least_log_probability",
        )
    )
