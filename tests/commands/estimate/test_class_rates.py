import numpy as np
import polars as pl
import pytest
from scipy.special import log_softmax
from support.errors import expect_error

import yeasayer

NAMES = ["red", "green", "blue"]


def make_rows(rates, row_count, label_count, names=NAMES, seed=0):
    """Return rows from a judge that favors the first class, and all class indices."""
    rng = np.random.default_rng(seed)
    classes = rng.choice(3, row_count, p=rates)
    logits = 2.5 * np.eye(3)[classes] + rng.normal(size=(row_count, 3)) + [2, 0, 0]
    columns = {
        f"logprob_{name}": values
        for name, values in zip(names, log_softmax(logits, axis=1).T, strict=True)
    }
    labels = [names[index] if row < label_count else None for row, index in enumerate(classes)]
    return pl.DataFrame(columns).with_columns(label=pl.Series(labels, dtype=pl.String)), classes


def check_rates(result, classes):
    for index, row in enumerate(result.classes):
        assert row.rate.value == pytest.approx(np.mean(classes == index), abs=0.06)
        assert row.rate.high - row.rate.low < 0.15


def test_estimate_gives_each_class_its_rate():
    rows, classes = make_rows([0.2, 0.3, 0.5], 2000, 200)
    result = yeasayer.estimate(rows, answers=NAMES, positive="Blue")
    check_rates(result, classes)
    assert result.rate == result.classes[2].rate
    assert result.classes[0].raw_rate.low > result.classes[0].rate.high
    assert "green" in result.summary()

    verdicts = np.array(NAMES)[rows.drop("label").to_numpy().argmax(axis=1)]
    check_rates(yeasayer.estimate(rows.select("label", verdict=verdicts), answers=NAMES), classes)


def test_estimate_gives_mean_level_of_each_system():
    levels, frames, means = ["1", "2", "3"], [], []
    for seed, rates in enumerate(([0.2, 0.3, 0.5], [0.4, 0.4, 0.2])):
        rows, classes = make_rows(rates, 1500, 150, levels, seed)
        frames.append(rows.with_columns(system=pl.lit("ab"[seed])))
        means.append(classes.mean() + 1)
    result = yeasayer.estimate(pl.concat(frames), answers=levels, ordinal=True, by="system")
    expected = {
        "a": means[0],
        "b": means[1],
        "all rows": np.mean(means),
        "a − b": means[0] - means[1],
    }
    assert [row.name for row in result.mean_levels] == [*expected]
    for row in result.mean_levels:
        assert row.mean.low <= expected[row.name] <= row.mean.high
        assert row.mean.value == pytest.approx(expected[row.name], abs=0.1)
    assert "a − b" in result.summary()
    assert "3: all rows" in result.summary()


def test_estimate_gives_pass_rate_from_scores():
    rng = np.random.default_rng(0)
    passes = rng.random(2000) < 0.3
    scores = np.clip(np.round(3 + 1.5 * passes + rng.normal(size=2000)), 1, 5).astype(int)
    labels = [["fail", "pass"][int(value)] for value in passes[:200]] + [None] * 1800
    result = yeasayer.estimate(
        pl.DataFrame({"reply": scores, "label": labels}), answers="1,2,3,4,5", ordinal=True
    )
    assert result.rate.low <= passes.mean() <= result.rate.high
    assert result.raw_rate.value == pytest.approx(np.mean(scores > 3))
    assert not result.classes


def test_estimate_inverts_confusion_matrix_when_class_rates_change(tmp_path):
    audit_rows = make_rows([1 / 3] * 3, 900, 900, seed=1)[0]
    yeasayer.analyze(audit_rows, answers=NAMES, out=tmp_path / "run", progress=False)
    rows, classes = make_rows([0.7, 0.25, 0.05], 3000, 0, seed=2)
    result = yeasayer.estimate(rows, run=tmp_path / "run")
    check_rates(result, classes)
    assert sum(row.rate.value for row in result.classes) == pytest.approx(1)

    yeasayer.Judge(tmp_path / "run").write(rows.drop("label"), tmp_path / "v.csv", progress=False)
    from_judge = yeasayer.estimate(tmp_path / "v.csv", run=tmp_path / "run", repair="threshold")
    assert from_judge.rate == result.rate
    with expect_error(parameter="repair"):
        yeasayer.estimate(tmp_path / "v.csv", run=tmp_path / "run")


@pytest.mark.parametrize("names", [NAMES, ["YES", "NO"]])
def test_estimate_counts_unparsed_replies_when_one_class_has_more(names, tmp_path):
    def make_replies(row_count, seed):
        rng = np.random.default_rng(seed)
        classes, guesses = rng.integers(len(names), size=(2, row_count))
        replies = np.array(names, object)[np.where(rng.random(row_count) < 0.9, classes, guesses)]
        replies[(classes == 0) & (rng.random(row_count) < 0.5)] = "Unsure"
        return pl.DataFrame({"reply": [*replies], "label": np.array(names)[classes]})

    yeasayer.analyze(make_replies(1500, 0), answers=names, out=tmp_path, progress=False)
    result = yeasayer.estimate(make_replies(4000, 1).drop("label"), run=tmp_path)
    # The rate among the parsed replies is lower by 0.13 or more.
    assert result.rate.low <= 1 / len(names) <= result.rate.high < result.rate.low + 0.12
    assert not any("no output" in note for note in result.notes)


def test_estimate_notes_unparsed_replies_when_the_audit_has_none(tmp_path):
    rows = pl.DataFrame({"reply": NAMES * 30, "label": NAMES * 30})
    yeasayer.analyze(rows, answers=NAMES, out=tmp_path, progress=False)
    result = yeasayer.estimate(pl.DataFrame({"reply": [*NAMES, "Unsure"] * 30}), run=tmp_path)
    assert result.rate.value == pytest.approx(1 / 3)
    assert any("no output" in note for note in result.notes)


def test_estimate_rejects_certified_rule_when_it_abstains_and_rows_have_no_labels(tmp_path):
    audit_rows = make_rows([1 / 3] * 3, 900, 900, seed=1)[0]
    yeasayer.analyze(audit_rows, answers=NAMES, max_error=0.05, out=tmp_path, progress=False)
    rows, classes = make_rows([0.7, 0.25, 0.05], 3000, 0, seed=2)
    with expect_error("abstains"):
        yeasayer.estimate(rows, run=tmp_path)
    check_rates(yeasayer.estimate(rows, run=tmp_path, repair="threshold"), classes)
