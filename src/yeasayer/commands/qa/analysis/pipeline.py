"""Compare every predictor of correctness with the controls, in both settings and gradings."""

from collections.abc import Mapping
from importlib.metadata import version
from itertools import product

import numpy as np
import polars as pl

from yeasayer.commands.qa.analysis.output_scores import (
    ANSWER_SCORE_NAMES,
    QUESTION_SCORE_NAMES,
    score_candidates,
)
from yeasayer.commands.qa.analysis.predictors import PredictorEvaluator, RankingEvaluation
from yeasayer.commands.qa.analysis.ranking import RankingTask
from yeasayer.commands.qa.analysis.replies import QaOutputs, build_ranking_filter
from yeasayer.commands.qa.analysis.verdict import determine_conclusion
from yeasayer.commands.qa.result import (
    GRADINGS,
    QUESTION,
    SETTINGS,
    Grading,
    JointAuc,
    PredictorResult,
    QaResult,
    RankingResult,
    RankingSetting,
    ReplyCounts,
)
from yeasayer.core.arrays import Ints
from yeasayer.core.precision import is_rounding_suspect
from yeasayer.core.progress import Progress
from yeasayer.evaluation.rounding import describe_rounding
from yeasayer.stats.bootstrap import ClusterBootstrap
from yeasayer.stats.folds import Folds, encode_groups
from yeasayer.stats.intervals import BootstrapStatistic

RankingKey = tuple[RankingSetting, Grading]


def analyze_answers(qa_outputs: QaOutputs, progress: Progress, seed: int = 0) -> QaResult:
    task, scored_candidates = qa_outputs.task, score_candidates(qa_outputs)
    groups = encode_groups([trial.group for trial in task.trials])
    ranking_tasks = _build_ranking_tasks(scored_candidates, groups, seed)
    evaluations = _evaluate_ranking_tasks(qa_outputs, scored_candidates, ranking_tasks, progress)
    comparison_count = sum(
        len(predictor.gains)
        for evaluation in evaluations.values()
        for predictor in evaluation.predictors.values()
    )
    ranking_results = [
        _build_ranking_result(
            key, ranking_task, evaluations.get(key), comparison_count, len(evaluations)
        )
        for key, ranking_task in ranking_tasks.items()
    ]
    is_greedy = pl.col("sample") == 0
    verdict, source = determine_conclusion(ranking_results), qa_outputs.models.get("source", {})
    return QaResult(
        verdict="inconclusive" if verdict == "absent" and is_rounding_suspect(source) else verdict,
        task=task.name,
        questions=len(task.trials),
        groups=int(groups.max()) + 1,
        greedy=_count_replies(qa_outputs.replies.filter(is_greedy), groups, seed),
        sampled=_count_replies(qa_outputs.replies.filter(~is_greedy), groups, seed),
        standings=ranking_results,
        comparisons=comparison_count,
        notes=[*task.notes, *describe_rounding(source)],
        models=qa_outputs.models,
        max_new_tokens=qa_outputs.max_new_tokens,
        seed=seed,
        version=version("yeasayer"),
    )


def build_reply_table(qa_outputs: QaOutputs) -> pl.DataFrame:
    """Build a table with one row per reply. Scores are null for replies in no ranking."""
    keys = ["trial", "sample"]
    rows = [(trial.id, trial.group, trial.fields[QUESTION]) for trial in qa_outputs.task.trials]
    questions = pl.DataFrame(rows, ["id", "group", QUESTION], orient="row")
    entropies = -pl.col(*QUESTION_SCORE_NAMES)
    scores = score_candidates(qa_outputs).select(*keys, *ANSWER_SCORE_NAMES, entropies)
    replies = qa_outputs.replies.join(scores, keys, "left", maintain_order="left")
    return questions[replies["trial"]].hstack(
        replies.drop("trial", "answer_end", "normalized_reply", "normalized_answer")
    )


def _build_ranking_tasks(
    scored_candidates: pl.DataFrame, groups: Ints, seed: int
) -> dict[RankingKey, RankingTask]:
    """Build one task per setting and grading. A question has the same fold in all of them."""
    folds, ranking_tasks = Folds.from_groups(groups, seed), {}
    for setting, grading in product(SETTINGS, GRADINGS):
        selected = scored_candidates.with_row_index().filter(build_ranking_filter(setting, grading))
        rows, labels, trials = (selected[name].to_numpy() for name in ("index", grading, "trial"))
        task_folds = Folds(
            np.unique(folds.outer[trials], return_inverse=True)[1], folds.inner[trials]
        )
        ranking_tasks[setting, grading] = RankingTask(
            rows, labels.astype(bool), trials, groups[trials], task_folds, setting == "within", seed
        )
    return ranking_tasks


def _evaluate_ranking_tasks(
    qa_outputs: QaOutputs,
    scored_candidates: pl.DataFrame,
    ranking_tasks: Mapping[RankingKey, RankingTask],
    progress: Progress,
) -> dict[RankingKey, RankingEvaluation]:
    # If the two gradings agree on every reply, they share their fits.
    content_keys = {
        key: (
            ranking_task.is_within_question,
            ranking_task.rows.tobytes(),
            ranking_task.labels.tobytes(),
        )
        for key, ranking_task in ranking_tasks.items()
        if ranking_task.has_enough_answers
    }
    distinct_tasks = {content_key: ranking_tasks[key] for key, content_key in content_keys.items()}
    with progress.track_stage(
        "Fitting probes", len(distinct_tasks) * len(qa_outputs.states)
    ) as advance:
        evaluator = PredictorEvaluator(qa_outputs, scored_candidates, lambda: advance(1))
        evaluations = {
            content_key: evaluator.evaluate(ranking_task)
            for content_key, ranking_task in distinct_tasks.items()
        }
    return {key: evaluations[content_key] for key, content_key in content_keys.items()}


def _build_ranking_result(
    key: RankingKey,
    ranking_task: RankingTask,
    evaluation: RankingEvaluation | None,
    comparison_count: int,
    ranking_count: int,
) -> RankingResult:
    def build_joint_auc(
        without_probes: BootstrapStatistic, with_probes: BootstrapStatistic
    ) -> JointAuc:
        added = (with_probes - without_probes).to_estimate(ranking_count)
        return JointAuc(
            without_probes=without_probes.to_estimate(),
            with_probes=with_probes.to_estimate(),
            added=added,
        )

    predictors = {
        name: PredictorResult(
            access=predictor.access,
            auc=predictor.auc.to_estimate(),
            gains={
                baseline: gain.to_estimate(comparison_count)
                for baseline, gain in predictor.gains.items()
            },
            site=predictor.site,
        )
        for name, predictor in (evaluation.predictors if evaluation else {}).items()
    }
    return RankingResult(
        setting=key[0],
        grading=key[1],
        questions=ranking_task.question_count,
        right=int(ranking_task.labels.sum()),
        wrong=int((~ranking_task.labels).sum()),
        predictors=predictors,
        surface=build_joint_auc(*evaluation.surface) if evaluation else None,
        controls=build_joint_auc(*evaluation.controls) if evaluation else None,
    )


def _count_replies(replies: pl.DataFrame, groups: Ints, seed: int) -> ReplyCounts:
    correct_masks = {grading: replies[grading].fill_null(False).to_numpy() for grading in GRADINGS}
    bootstrap = ClusterBootstrap(groups[replies["trial"].to_numpy()], correct_masks["strict"], seed)
    cut_off_count = int(replies["cut_off"].sum())
    return ReplyCounts(
        replies=len(replies),
        cut_off=cut_off_count,
        unparsed=replies["answer"].null_count() - cut_off_count,
        right={grading: int(correct_mask.sum()) for grading, correct_mask in correct_masks.items()},
        share_right={
            grading: bootstrap.resample_fraction(correct_mask).to_estimate()
            for grading, correct_mask in correct_masks.items()
        },
    )
