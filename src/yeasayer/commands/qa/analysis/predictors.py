"""Fit and score every method and control on one ranking task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from yeasayer.commands.qa.analysis.entropy_probe import fit_entropy_probe
from yeasayer.commands.qa.analysis.output_scores import ANSWER_SCORE_NAMES, QUESTION_SCORE_NAMES
from yeasayer.commands.qa.analysis.ranking import RankingTask
from yeasayer.commands.qa.analysis.replies import QaOutputs
from yeasayer.commands.qa.result import LAST_ANSWER, LAST_QUESTION, QUESTION, Access
from yeasayer.core.records import ProbeLocation
from yeasayer.evaluation import text_features
from yeasayer.evaluation.predictions import build_state_loaders
from yeasayer.probes.logistic import Features
from yeasayer.probes.results import NestedProbe
from yeasayer.stats.intervals import BootstrapStatistic

LocatedProbe = tuple[NestedProbe, ProbeLocation]


@dataclass(frozen=True)
class PredictorStatistics:
    access: Access
    auc: BootstrapStatistic
    gains: Mapping[str, BootstrapStatistic] = field(default_factory=dict)
    site: ProbeLocation | None = None


@dataclass(frozen=True)
class RankingEvaluation:
    """`surface` and `controls` are joint AUCs, without and with the probes."""

    predictors: dict[str, PredictorStatistics]
    surface: tuple[BootstrapStatistic, BootstrapStatistic]
    controls: tuple[BootstrapStatistic, BootstrapStatistic]


class PredictorEvaluator:
    def __init__(
        self, qa_outputs: QaOutputs, scored_candidates: pl.DataFrame, advance: Callable[[], None]
    ):
        """`scored_candidates` is from `score_candidates`. `advance` is called once per position."""
        self._qa_outputs, self._scored_candidates, self._advance = (
            qa_outputs,
            scored_candidates,
            advance,
        )
        self._entropy_probes: dict[bytes, dict[str, LocatedProbe]] = {}

    def evaluate(self, ranking_task: RankingTask) -> RankingEvaluation:
        text_fits = {
            name: _fit_features(ranking_task, features)
            for name, features in self._text_features.items()
        }
        question_fits = (
            []
            if ranking_task.is_within_question
            else [_fit_features(ranking_task, features) for features in self._question_features]
        )
        baselines = {"answer_text": ranking_task.compute_joint_auc([*text_fits.values()])}
        if question_fits:
            baselines["question"] = ranking_task.compute_joint_auc(question_fits)

        def compare_with_baselines(
            access: Access, auc: BootstrapStatistic, site: ProbeLocation | None = None
        ) -> PredictorStatistics:
            return PredictorStatistics(
                access, auc, {name: auc - baseline for name, baseline in baselines.items()}, site
            )

        predictors = {
            name: PredictorStatistics("text", ranking_task.compute_auc(fit.scores))
            for name, fit in text_fits.items()
        }
        predictors |= {name: PredictorStatistics("text", auc) for name, auc in baselines.items()}
        output_scores = self._scored_candidates.select(
            *ANSWER_SCORE_NAMES, *(() if ranking_task.is_within_question else QUESTION_SCORE_NAMES)
        )
        output_aucs = {
            column.name: ranking_task.compute_auc(
                column.to_numpy()[ranking_task.rows], fitted=False
            )
            for column in output_scores
        }
        predictors |= {
            name: compare_with_baselines("outputs", auc) for name, auc in output_aucs.items()
        }
        baselines["best_output"] = max(output_aucs.values(), key=lambda auc: auc.value)
        probes = self._fit_probes(ranking_task)
        for name, (fit, site) in probes.items():
            predictors[name] = compare_with_baselines(
                "states", ranking_task.compute_auc(fit.scores), site
            )

        # Include both scales, so that a probe gains nothing by only rescaling a probability.
        output_features = output_scores.with_columns(
            pl.col("^.*probability$").exp().name.suffix("_raw")
        ).to_numpy()
        surface_fits = [*text_fits.values(), *question_fits]
        probe_fits = [fit for fit, _ in probes.values()]
        without_outputs, with_outputs = (
            (
                ranking_task.compute_joint_auc(fits),
                ranking_task.compute_joint_auc([*fits, *probe_fits]),
            )
            for fits in (
                surface_fits,
                [*surface_fits, _fit_features(ranking_task, output_features)],
            )
        )
        return RankingEvaluation(predictors, without_outputs, with_outputs)

    def _fit_probes(self, ranking_task: RankingTask) -> dict[str, LocatedProbe]:
        probes = {}
        for position, states in self._qa_outputs.states.items():
            if not (ranking_task.is_within_question and position == LAST_QUESTION):
                loaders = build_state_loaders({position: states})
                probes[f"{position}_probe"] = _attach_modal_site(
                    ranking_task.fit([*loaders.values()]), [*loaders]
                )
            self._advance()
        return (
            probes
            if ranking_task.is_within_question
            else probes | self._fit_entropy_probe(ranking_task)
        )

    def _fit_entropy_probe(self, ranking_task: RankingTask) -> dict[str, LocatedProbe]:
        """Fit the entropy probe. It uses no correctness labels, so both gradings share it."""
        if (key := ranking_task.rows.tobytes()) not in self._entropy_probes:
            loaders = build_state_loaders(
                {
                    position: self._qa_outputs.states[position]
                    for position in (LAST_QUESTION, LAST_ANSWER)
                }
            )
            entropy = -self._scored_candidates["discrete_entropy"].to_numpy()[ranking_task.rows]
            fit = fit_entropy_probe(
                ranking_task.restrict_loaders([*loaders.values()]), entropy, ranking_task.folds
            )
            self._entropy_probes[key] = (
                {"entropy_probe": _attach_modal_site(fit, [*loaders])} if fit else {}
            )
        return self._entropy_probes[key]

    @cached_property
    def _text_features(self) -> dict[str, Features]:
        replies = self._scored_candidates["reply"].str.strip_chars()
        counts = np.column_stack(
            [
                self._scored_candidates["tokens"],
                replies.str.len_chars(),
                replies.str.count_matches(r"\w+"),
            ]
        )
        return {
            "length": np.hstack([counts, np.log1p(counts)]),
            "ngrams": text_features.compute_ngram_features(replies.to_list()),
            "encoder": self._qa_outputs.encoded_replies,
        }

    @cached_property
    def _question_features(self) -> list[Features]:
        task, trials = self._qa_outputs.task, self._scored_candidates["trial"].to_numpy()
        return [
            text_features.compute_difficulty_features(task)[trials],
            text_features.compute_ngram_features(task.get_column(QUESTION))[trials],
            self._qa_outputs.encoded_questions[trials],
        ]


def _fit_features(ranking_task: RankingTask, features: Features) -> NestedProbe:
    return ranking_task.fit([lambda: features])


def _attach_modal_site(fit: NestedProbe, sites: list[ProbeLocation]) -> LocatedProbe:
    return fit, sites[np.bincount(fit.selected_locations).argmax()]
