"""Error rates by segment, the failing segment, and the repair `segment-thresholds`."""

import numpy as np
import polars as pl
import pytest
from support.errors import expect_error
from support.synthetic_margins import make_margin_table

import yeasayer
from yeasayer.commands.audit.analysis.segments import compute_segment_metrics
from yeasayer.core.prompt import Prompt
from yeasayer.core.task import Task, Trial
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import OutOfFoldPredictions
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.segment_thresholds import evaluate_segment_thresholds
from yeasayer.reporting import drawing
from yeasayer.stats.thresholds import fit_threshold


def make_segment_table(row_count=600):
    """Return an accurate judge whose margins are 8 too high in the segment `welsh`."""
    table = make_margin_table(row_count, gap=3.5).drop("group")
    languages = np.resize(["english", "french", "spanish", "welsh"], row_count)
    return table.with_columns(
        label=pl.when("label").then(pl.lit("spam")).otherwise(pl.lit("ham")),
        margin=table["margin"] - 4 + 8 * (languages == "welsh"),
        language=languages,
    )


def build_task(labels, segments):
    trials = tuple(
        Trial(str(index), str(index), bool(label), {"tier": str(segment)})
        for index, (label, segment) in enumerate(zip(labels, segments, strict=True))
    )
    return Task("rows", trials, Prompt(""), segment="tier")


@pytest.fixture(scope="module")
def segment_result():
    return yeasayer.analyze(make_segment_table(), positive="spam", segment="Language")


def test_segments_report_rates_of_each_value(segment_result):
    segments, table = segment_result.segments, segment_result.table
    verdict_column = {"none": "forced_verdict", "threshold": "repaired_verdict"}[segments.predictor]

    assert segments.column == "language"
    for row in segments.rows:
        rows = table.filter(segment=row.name)
        negatives, positives = (rows.filter(label=label)[verdict_column] for label in (False, True))
        assert row.trials == 150
        assert row.false_positive_rate.value == pytest.approx(negatives.mean())
        assert row.false_negative_rate.value == pytest.approx(1 - positives.mean())


def test_summary_names_failing_segment_in_label_words(segment_result):
    summary = " ".join(segment_result.summary().split())

    assert [row.name for row in segment_result.segments.failing_rows] == ["welsh"]
    assert "“welsh” fails: 100% of “ham” rows" in summary
    assert segment_result.recommendation.repair == "segment-thresholds"
    assert segment_result.segments.rows[0].own_threshold_accuracy.value > 0.9


def test_families_serve_as_segments_without_repair():
    result = yeasayer.analyze(make_segment_table(240), positive="spam", family="language")

    assert "“welsh” fails" in result.summary()
    assert "as it is" not in result.next_step
    assert "segment-thresholds" not in result.repairs.scored


def test_next_step_names_no_other_repair_when_rule_is_certified():
    options = {"positive": "spam", "family": "language"}
    table = make_segment_table(1200).with_columns(
        margin=pl.col("margin") - 5.8 * (pl.col("language") == "welsh")
    )
    plain, certified = (
        yeasayer.analyze(table, **options, **guarantee) for guarantee in ({}, {"min_recall": 0.7})
    )

    assert "--segment" in plain.next_step
    assert certified.recommendation.repair == "certified"
    assert "failing segment" in certified.next_step
    assert "--segment" not in certified.next_step


def test_analyze_adds_segment_to_stored_run_and_keeps_it_when_input_is_deleted(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(drawing, "render_svg", lambda *_: "")
    make_segment_table(240).write_csv(path := tmp_path / "scores.csv")
    yeasayer.analyze(path, positive="spam", out=tmp_path / "run")

    expected = yeasayer.analyze(tmp_path / "run", segment="language", out=tmp_path / "run")
    repeated = yeasayer.analyze(tmp_path / "run")
    path.unlink()
    restored = yeasayer.analyze(tmp_path / "run")

    assert expected.segments.failing_rows
    assert repeated.segments == restored.segments == expected.segments
    assert restored.label_names == ("spam", "ham")


@pytest.mark.parametrize(
    ("column", "fragment"), [("margin", "limit is 50"), ("label", "cannot also"), ("x", "'x'")]
)
def test_segment_is_refused_when_column_is_unsuitable(column, fragment):
    with expect_error(fragment, parameter="segment"):
        yeasayer.analyze(make_segment_table(80), positive="spam", segment=column)


def test_segment_rarely_fails_when_all_twenty_are_alike():
    rng = np.random.default_rng(0)
    task = build_task(np.arange(800) % 2, np.arange(800) // 40)
    plan, failure_count = EvaluationPlan.from_task(task), 0
    for _ in range(20):
        verdicts = plan.labels ^ (rng.random(800) < 0.2)
        predictions = OutOfFoldPredictions(plan, verdicts - 0.5)
        failure_count += bool(compute_segment_metrics(task, "text", predictions).failing_rows)
    assert failure_count <= 2


def test_segment_fails_when_it_has_one_label():
    labels = np.append(np.arange(200) % 2, np.zeros(40))
    task = build_task(labels, ["mixed"] * 200 + ["negative"] * 40)
    scores = np.append(labels[:200] - 0.5, np.ones(40))

    segments = compute_segment_metrics(
        task, "none", OutOfFoldPredictions(EvaluationPlan.from_task(task), scores)
    )

    [row] = segments.failing_rows
    assert (row.name, row.failure.metric) == ("negative", "false_positive_rate")


def test_segment_thresholds_are_cross_fitted_and_fall_back_to_common_threshold():
    rng = np.random.default_rng(0)
    labels, tiers = np.arange(212) % 2 == 1, np.repeat(["a", "b", "small"], [100, 100, 12])
    margins = 2 * labels + 5 * (tiers == "b") + rng.normal(size=212)
    task = build_task(labels, tiers)
    plan = EvaluationPlan.from_task(task)

    evaluation = evaluate_segment_thresholds(OutOfFoldPredictions(plan, margins), task)

    for index, tier in enumerate(tiers):
        mask = (plan.folds.outer != plan.folds.outer[index]) & ((tiers == tier) | (tier == "small"))
        assert evaluation.predictions.thresholds[index] == fit_threshold(
            margins[mask], labels[mask]
        )
    rule = evaluation.final_rule
    assert rule.segments.thresholds.keys() == {"a", "b"}
    scores = np.array([rule.segments.thresholds["b"], rule.threshold, rule.threshold]) + 1e-6
    decisions = apply_rule(rule, scores, ["b", "small", "unseen"])
    assert decisions.verdicts.all()
    assert np.ptp(decisions.probabilities) < 1e-9


def test_segments_describe_the_certified_rule_on_the_rows_that_it_answers():
    table = make_margin_table(1500, gap=2.5).drop("group")
    # The rule abstains on every margin of the segment `unsure`.
    tiers = np.resize(["a", "b", "a", "b", "unsure"], len(table))
    margins = np.where(tiers == "unsure", 4 + table["margin"] / 1000, table["margin"])
    table = table.with_columns(tier=tiers, margin=margins)
    plain, result = (
        yeasayer.analyze(table, segment="tier", **options) for options in ({}, {"max_error": 0.07})
    )
    assert result.segments.predictor == "certified"
    assert result.regime == plain.regime
    for row in result.segments.rows:
        trials = result.table.filter(segment=row.name)
        verdicts = trials["certified_verdict"]
        assert row.abstained.value == pytest.approx(verdicts.is_null().mean())
        assert row.false_positive_rate.value == pytest.approx(
            verdicts.filter(~trials["label"]).mean()
        )
    assert max(row.abstained.value for row in result.segments.rows) == 1
    assert "Abstains on" in " ".join(result.summary(verbose=True, width=300).split())
