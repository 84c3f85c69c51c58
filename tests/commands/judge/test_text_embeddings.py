"""A text classifier for classes, which may read a text encoder's embeddings."""

import shutil

import numpy as np
import polars as pl
import pytest
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.errors import expect_error
from support.tiny_models import (
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

import yeasayer

CLASSES = ["Yes", "No", "city"]
OPTIONS = {"answers": CLASSES, "max_new_tokens": 0, "layers": 0, "progress": False}


def draw_rows(row_count, seed):
    """The label is a substring of a word that occurs once, so n-grams cannot generalize."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 3
    texts = [f"{rng.integers(10**6)}{'qxz'[label] * 4}" for label in labels]
    contexts = [f"note {number}" for number in rng.integers(10**6, size=row_count)]
    return pl.DataFrame({"label": np.array(CLASSES)[labels], "text": texts, "note": contexts})


@pytest.fixture(name="paths", scope="module")
def run_audit(tmp_path_factory):
    root = tmp_path_factory.mktemp("embeddings")
    encoder = save_tiny_model(root / "encoder", make_tiny_model(), make_tiny_tokenizer(None))
    yeasayer.audit(
        save_tiny_model(root / "model", make_answering_model()),
        draw_rows(60, seed=0),
        test=draw_rows(30, seed=1),
        candidate="text",
        context="note",
        encoder=str(encoder),
        out=root / "run",
        **OPTIONS,
    )
    return root / "run", root / "encoder"


def test_judge_matches_a_plain_regression_on_the_embeddings(paths):
    run_directory, encoder_directory = paths
    encoder, training_rows = SentenceTransformer(str(encoder_directory)), draw_rows(60, seed=0)
    new_rows = draw_rows(30, seed=1)

    def compute_features(rows):
        text, note = (encoder.encode(rows[name].to_list()) for name in ("text", "note"))
        return np.hstack([text, note, text * note, abs(text - note)]).astype(float)

    regression = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=1000))
    regression.fit(compute_features(training_rows), training_rows["label"])
    expected = regression.predict(compute_features(new_rows))
    verdicts = yeasayer.Judge(run_directory, repair="text-classifier").judge_table(new_rows)
    assert verdicts["verdict"].to_list() == expected.tolist()

    result = yeasayer.load_result(run_directory)
    accuracy = (expected == new_rows["label"].to_numpy()).mean()
    assert accuracy > 2 / 3
    assert result.test_set.scored["text-classifier"].balanced_accuracy.value == pytest.approx(
        accuracy
    )


def test_judge_rejects_an_encoder_that_has_changed(paths, tmp_path):
    run_directory, encoder_directory = paths
    shutil.copy(config_path := encoder_directory / "config.json", tmp_path)
    config_path.write_text(config_path.read_text() + "\n")
    try:
        with expect_error("encoder", "changed"):
            yeasayer.Judge(run_directory, repair="text-classifier")
    finally:
        shutil.copy(tmp_path / "config.json", config_path)


def test_printed_command_applies_the_embeddings_when_the_states_are_noise(paths, tmp_path):
    rows, rng = draw_rows(90, seed=2).drop("note"), np.random.default_rng(0)
    scores = {f"logprob_{name}": -1 - rng.random(len(rows)) for name in CLASSES}
    rows.with_columns(**scores).write_csv(tmp_path / "rows.csv")
    result = yeasayer.analyze(
        tmp_path / "rows.csv",
        states=rng.normal(size=(len(rows), 1, 4)),
        candidate="text",
        encoder=str(paths[1]),
        out=tmp_path / "run",
        progress=False,
    )
    assert "--repair text-classifier" in result.recommendation.command
    judge = yeasayer.Judge(result, repair="text-classifier")
    new_rows = draw_rows(30, seed=3)
    verdicts = [verdict.verdict for verdict in judge.judge_batch(new_rows)]
    assert (new_rows["label"] == pl.Series(verdicts)).mean() > 2 / 3
    with expect_error("rows", "list"):
        judge.judge_batch("one row")
