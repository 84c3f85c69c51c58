from collections import Counter
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy.stats import entropy
from support.qa_outputs import POSITIONS, make_synthetic_qa_outputs

from yeasayer.commands.qa.analysis.entropy_probe import find_best_split, fit_entropy_probe
from yeasayer.commands.qa.analysis.pipeline import analyze_answers, build_reply_table
from yeasayer.commands.qa.analysis.verdict import determine_conclusion
from yeasayer.commands.qa.report import build_qa_report
from yeasayer.commands.qa.result import JointAuc
from yeasayer.core.progress import Progress
from yeasayer.core.records import Estimate
from yeasayer.reporting.html import render_html
from yeasayer.stats.folds import Folds

# Each predictor, with a signal that it must find.
SIGNAL_BY_PREDICTOR = {
    **{f"{position}_probe": position for position in POSITIONS},
    "last_question_probe": "topic",
    "entropy_probe": "consistency",
    "p_true": "p_true",
    "sequence_probability": "likelihood",
    "mean_token_probability": "likelihood",
    "least_token_probability": "likelihood",
    "agreement": "consistency",
    "semantic_entropy": "consistency",
    "discrete_entropy": "consistency",
    "length": "length",
    "ngrams": "length",
    "answer_text": "length",
    "question": "topic",
}


@cache
def analyze_signals(*signals, **settings):
    return analyze_answers(make_synthetic_qa_outputs(*signals, **settings), Progress())


def get_ranking(result, setting):
    return next(ranking for ranking in result.standings if ranking.setting == setting)


@pytest.mark.parametrize(("name", "signal"), SIGNAL_BY_PREDICTOR.items())
def test_predictor_detects_only_its_signal(name, signal):
    assert get_ranking(analyze_signals(signal), "across").predictors[name].auc.is_above(0.8)
    other_signal = "likelihood" if signal == "p_true" else "p_true"
    assert get_ranking(analyze_signals(other_signal), "across").predictors[name].auc.is_below(0.7)


def test_entropy_probe_does_not_learn_correctness():
    predictors = get_ranking(analyze_signals("difficulty"), "across").predictors
    assert predictors["last_question_probe"].auc.is_above(0.9)
    assert predictors["entropy_probe"].site is not None
    assert predictors["entropy_probe"].auc.is_below(0.8)


@pytest.mark.parametrize(
    ("signals", "verdict"),
    [
        (("exact_answer",), "hidden"),
        (("length",), "shortcut"),
        (("topic",), "shortcut"),
        (("difficulty",), "across_only"),
        (("consistency",), "visible"),
        (("p_true",), "absent"),
        ((), "inconclusive"),
    ],
)
def test_verdict_matches_synthetic_signal(signals, verdict):
    result = analyze_signals(*signals)
    assert result.verdict == verdict
    assert build_qa_report(result).finding


def test_probe_exploits_length_artifact_across_and_within_questions():
    for setting in ("across", "within"):
        probe = get_ranking(analyze_signals("length"), setting).predictors["last_answer_probe"]
        assert probe.auc.is_above(0.8)
        assert not probe.gains["answer_text"].is_above(0)


def test_probe_outperforms_outputs_only_when_states_carry_signal():
    state_signal_probe = get_ranking(analyze_signals("verification"), "within").predictors[
        "verification_probe"
    ]
    assert state_signal_probe.gains["best_output"].is_above(0.2)
    assert state_signal_probe.site.layer == 1
    output_signal_probe = get_ranking(analyze_signals("p_true"), "within").predictors[
        "verification_probe"
    ]
    assert output_signal_probe.gains["best_output"].is_below(-0.2)
    difficulty_probe = get_ranking(analyze_signals("difficulty"), "within").predictors[
        "verification_probe"
    ]
    assert difficulty_probe.auc.is_below(0.65)


def test_scores_and_rankings_match_reference_definitions():
    table, win_fractions = build_reply_table(make_synthetic_qa_outputs("p_true")), []
    for _, question_rows in table.group_by("id"):
        samples, greedy = (
            question_rows.filter(pl.col("sample") > 0),
            question_rows.row(0, named=True),
        )
        weights = Counter()
        for answer, total in samples.select("answer", "log_probability").rows():
            weights[answer] += np.exp(total / 2)
        counts = Counter(samples["answer"])
        assert greedy["semantic_entropy"] == pytest.approx(entropy([*weights.values()]), abs=1e-8)
        assert greedy["discrete_entropy"] == pytest.approx(entropy([*counts.values()]), abs=1e-8)
        assert greedy["agreement"] == pytest.approx(counts[greedy["answer"]] / len(samples))
        scored = question_rows.drop_nulls("p_true").select("p_true", "strict").rows()
        if pairs := [
            score > other_score
            for score, is_correct in scored
            for other_score, is_other_correct in scored
            if is_correct and not is_other_correct
        ]:
            win_fractions.append(np.mean(pairs))
    within = get_ranking(analyze_signals("p_true"), "within")
    assert within.questions == len(win_fractions)
    assert within.predictors["p_true"].auc.value == pytest.approx(np.mean(win_fractions))


def test_verdict_is_too_few_when_answers_are_insufficient():
    result = analyze_signals("exact_answer", question_count=18)
    assert result.verdict == "too_few"
    assert not any(ranking.predictors or ranking.controls for ranking in result.standings)
    assert "too few right or wrong answers" in render_html(build_qa_report(result))


def test_report_states_when_gain_is_not_ruled_out():
    result = analyze_signals("topic")
    assert not get_ranking(result, "within").controls.added.is_below(0.05)
    assert "a gain is not ruled out" in build_qa_report(result).finding
    assert "not ruled out" not in build_qa_report(analyze_signals("length")).finding


def test_verdict_is_not_hidden_when_only_one_grading_gains():
    def replace_gain(ranking, value, half_width):
        added = Estimate(value=value, low=value - half_width, high=value + half_width)
        joint = JointAuc(without_probes=added, with_probes=added, added=added)
        return ranking.model_copy(update={"controls": joint})

    def compute_verdict(lenient, half_width):
        gains = {"strict": (0.2, 0.05), "lenient": (lenient, half_width)}
        return determine_conclusion(
            [
                replace_gain(ranking, *gains[ranking.grading])
                for ranking in analyze_signals("length").standings
            ]
        )

    assert compute_verdict(0.2, 0.05) == "hidden"
    assert compute_verdict(0.0, 0.02) == "grading"
    assert compute_verdict(0.0, 0.2) == "inconclusive"


def test_gain_intervals_widen_with_comparison_count():
    result = analyze_signals("p_true")
    gains = [
        gain
        for ranking in result.standings
        for predictor in ranking.predictors.values()
        for gain in predictor.gains.values()
    ]
    assert result.comparisons == len(gains)
    predictors = get_ranking(result, "across").predictors
    text, gain = predictors["answer_text"].auc, predictors["p_true"].gains["answer_text"]
    # P(True) has almost no variance, so an unadjusted interval would be as wide as the baseline's.
    assert gain.high - gain.low > 1.5 * (text.high - text.low)


def test_entropy_probe_ignores_held_out_entropies():
    rng = np.random.default_rng(0)
    values, states = rng.random(100), rng.normal(size=(100, 3))
    folds = Folds.from_groups(np.arange(100), 0)
    test_mask = folds.outer == 0
    before, after = (
        fit_entropy_probe([lambda: states], entropies, folds).scores[test_mask]
        for entropies in (values, np.where(test_mask, 1.4, values))
    )
    np.testing.assert_allclose(before, after, atol=1e-3)
    assert find_best_split(np.array([0, 0.1, 0.3, 1.2, 1.4])) == 0.3
    assert fit_entropy_probe([lambda: states], np.zeros(100), folds) is None
