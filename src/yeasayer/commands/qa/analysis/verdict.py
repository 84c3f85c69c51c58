"""Decide whether the probes add to the controls."""

from collections.abc import Sequence

from yeasayer.commands.qa.result import (
    GRADINGS,
    MAX_NEGLIGIBLE_GAIN,
    SETTINGS,
    Conclusion,
    RankingResult,
)
from yeasayer.evaluation.significance import MIN_SIGNIFICANT_LOSS, is_significant


def determine_conclusion(ranking_results: Sequence[RankingResult]) -> Conclusion:
    gains_by_setting = {
        setting: [
            ranking.controls.added
            for ranking in ranking_results
            if ranking.controls and ranking.setting == setting
        ]
        for setting in SETTINGS
    }
    significant_counts = {
        setting: sum(map(is_significant, gains)) for setting, gains in gains_by_setting.items()
    }
    negligible_flags = {
        setting: [gain.is_below(MAX_NEGLIGIBLE_GAIN) for gain in gains]
        for setting, gains in gains_by_setting.items()
    }
    if not any(gains_by_setting.values()):
        return "too_few"
    if significant_counts["within"] == len(GRADINGS):
        return "hidden"
    if significant_counts["across"] == len(GRADINGS):
        return "across_only"
    if any(significant_counts[setting] and any(negligible_flags[setting]) for setting in SETTINGS):
        return "grading"
    primary_setting = next(setting for setting in SETTINGS if gains_by_setting[setting])
    if any(significant_counts.values()) or not all(negligible_flags[primary_setting]):
        return "inconclusive"
    primary_results = [ranking for ranking in ranking_results if ranking.setting == primary_setting]
    if not any(
        predictor.auc.is_above(0.5)
        for ranking in primary_results
        for predictor in ranking.predictors.values()
        if predictor.site
    ):
        return "absent"
    is_matched_by_surface = all(
        (ranking.surface.added.value or 0) < MIN_SIGNIFICANT_LOSS
        for ranking in primary_results
        if ranking.surface
    )
    return "shortcut" if is_matched_by_surface else "visible"
