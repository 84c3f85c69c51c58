import re

import numpy as np
import pytest
import torch
from support.command import run_cli
from support.errors import expect_error
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers import AutoModelForSequenceClassification

import yeasayer
from yeasayer.backends.huggingface.probe_classifier import build_probe_classifier

WORDS = ["river", "stone", "cloud", "green", "seven", "quiet", "{braces}", "naïve"]


def make_gated_model(model_type="llama"):
    model = make_tiny_model(model_type, initializer_range=0.2, intermediate_size=256)
    with torch.no_grad():
        model.model.norm.weight += torch.rand_like(model.model.norm.weight)
    return model


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(WORDS, rng.integers(3, 9))) for _ in range(row_count)]
    return [{"the text": text, "label": "river" in text} for text in texts]


def load_readme_function(directory):
    namespace = {}
    exec(
        re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.S)[1], namespace
    )
    return namespace["judge"]


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "phi3", "gemma3_text"])
@pytest.mark.parametrize("is_last_layer", [False, True])
def test_probe_classifier_selects_the_interval_of_the_score(model_type, is_last_layer, tmp_path):
    model = make_gated_model(model_type)
    layer = model.config.num_hidden_layers if is_last_layer else 1
    rng = np.random.default_rng(0)
    token_ids = torch.tensor(rng.integers(10, 200, (300, 6)))
    with torch.no_grad():
        states = model(token_ids, output_hidden_states=True).hidden_states[layer][:, -1].numpy()
    vector = rng.normal(size=states.shape[1])
    scores = states @ vector
    thresholds = np.quantile(scores, [0.3, 0.8])
    weights, biases = np.outer([0, 1, 2], vector), np.cumsum([0, *-thresholds])
    build_probe_classifier(model, layer, weights, biases, states[0]).save_pretrained(tmp_path)

    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path, pad_token_id=0)
    with torch.no_grad():
        logits = loaded(token_ids).logits.numpy()
    assert loaded.config.num_hidden_layers == layer + 1
    is_clear = np.abs(scores[:, None] - thresholds).min(axis=1) > 1e-3 * scores.std()
    assert is_clear.mean() > 0.98
    assert (logits.argmax(axis=1) == np.searchsorted(thresholds, scores))[is_clear].all()
    if not is_last_layer:
        assert logits[:, 1] == pytest.approx(scores - thresholds[0], abs=0.01 * scores.std())


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    model = make_gated_model()
    # Both answers need some probability, or the audit fits no probe.
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 20
        # The probe must not select the last layer, which is refused for classes.
        model.model.norm.weight[2:] = 0
        for word in ("Yes", "No"):
            [token_id] = make_tiny_tokenizer().encode(word, add_special_tokens=False)
            model.lm_head.weight[token_id, 0] = 3
    options = {"prompt": 'Reply as {"a": 1}: {the text}?', "system": "Be brief.", "controls": False}
    yeasayer.audit(
        save_tiny_model(directory / "model", model),
        make_rows(120, seed=0),
        **options,
        max_new_tokens=0,
        out=directory / "run",
        progress=False,
    )
    return directory / "run"


def test_checkpoint_readme_gives_the_verdicts_of_judge(run_directory, monkeypatch):
    assert run_cli("export", run_directory, "--format", "checkpoint").status == 0
    monkeypatch.chdir(checkpoint := run_directory.with_name("run-checkpoint"))
    readme = (checkpoint / "README.md").read_text()
    judge = load_readme_function(checkpoint)
    rows = make_rows(200, seed=1)
    expected = yeasayer.Judge(run_directory, repair="probe").predict(rows)
    assert 20 < expected.sum() < 180
    assert judge(rows) == np.where(expected, "YES", "NO").tolist()
    assert str(run_directory.parent) not in readme + (checkpoint / "config.json").read_text()
    with pytest.raises(ValueError, match="control token"):
        judge([{"the text": make_tiny_tokenizer().eos_token}])


@pytest.mark.parametrize("kind", ["classes", "scores", "pairs"])
def test_checkpoint_readme_gives_the_verdicts_of_judge_for_other_kinds(
    kind, run_directory, tmp_path, monkeypatch
):
    def make_labelled_rows(row_count, seed):
        texts = [row["the text"] for row in make_rows(2 * row_count, seed)]
        rows = [{"a": a, "b": b} for a, b in zip(texts[::2], texts[1::2], strict=True) if a != b]
        for row in rows:
            level = min(row["a"].count("river") + row["a"].count("stone"), 2)
            is_first_better = row["a"].count("river") >= row["b"].count("river")
            row["label"] = is_first_better if kind == "pairs" else ["No", "maybe", "Yes"][level]
        return rows

    options = {"answers": "No,maybe,Yes", "ordinal": kind == "scores", "prompt": "{a}?"}
    if kind == "pairs":
        options = {"pair": "a,b", "prompt": "{a} or {b}?", "answers": "Yes,No"}
    result = yeasayer.audit(
        run_directory.with_name("model"),
        make_labelled_rows(150, seed=0),
        **options,
        controls=False,
        pooling="last",
        max_new_tokens=0,
        out=tmp_path / "run",
        progress=False,
    )
    yeasayer.export_rule(result.folder, "checkpoint", out=tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    rows = make_labelled_rows(60, seed=1)
    judge = yeasayer.Judge(result, repair="probe")
    # This model's probe has weights above 100, so float32 rounding decides a near tie.
    gaps = np.diff(np.sort(judge.predict_proba(rows))[:, -2:])[:, 0]
    rows = [row for row, gap in zip(rows, gaps, strict=True) if gap > 0.01]
    expected = [verdict.verdict for verdict in judge(rows)]
    assert len(rows) > 40
    assert len({*expected}) > 1
    assert load_readme_function(tmp_path / "out")(rows) == expected


def test_export_rule_refuses_what_it_cannot_reproduce(run_directory, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with expect_error("not empty"):
        yeasayer.export_rule(run_directory, "checkpoint", out=tmp_path)
    with expect_error("none", parameter="repair"):
        yeasayer.export_rule(run_directory, "checkpoint", repair="none", out=tmp_path / "a")
    with expect_error(parameter="server"):
        yeasayer.export_rule(run_directory, "script", repair="none", out=tmp_path / "a")
    with expect_error("gpt2"):
        build_probe_classifier(make_tiny_model("gpt2"), 1, np.ones((2, 8)), np.zeros(2), 1.0)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
