"""Published methods from end to end, on a tiny model and on a table."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from support.command import run_cli
from support.synthetic import make_balanced_labels, make_synthetic_states
from support.tiny_models import (
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

import yeasayer
from yeasayer.core.methods import PREFILLED_NEGATIVE, PREFILLED_POSITIVE, PUBLISHED_METHODS
from yeasayer.core.outputs import LAST_INPUT, LOGITS

FAST_OPTIONS = {"limit": 40, "max_new_tokens": 0, "controls": False, "progress": False}
FAST_FLAGS = ("--limit", 40, "--max-new-tokens", 0, "--no-controls", "--answers", "Yes,No")


def test_audit_adds_all_methods_to_existing_run(tmp_path):
    model, run_directory = (
        save_tiny_model(tmp_path / "model", make_answering_model()),
        tmp_path / "run",
    )
    baseline = json.loads(
        run_cli("audit", model, "facts", *FAST_FLAGS, "--out", run_directory, "--json").out
    )
    assert baseline["methods"] == {}
    assert "Not run: ccs." in run_cli("analyze", run_directory, "--methods", "ccs").out

    command_result = run_cli(
        "audit", model, "facts", *FAST_FLAGS, "--out", run_directory, "--methods", "all"
    )
    assert command_result.status == 0, command_result.err
    assert "The methods add" in command_result.err
    assert "Reusing" in command_result.err
    result = json.loads((run_directory / "result.json").read_text())
    assert [*result["methods"]] == [*PUBLISHED_METHODS]
    assert result["ladder"] == baseline["ladder"]
    margin = result["ladder"]["margin"]["auc"]["value"]
    for name, method in result["methods"].items():
        assert method["gain"]["value"] == pytest.approx(method["auc"]["value"] - margin)
        assert PUBLISHED_METHODS[name].title in (run_directory / "report.html").read_text()
    reanalyzed = yeasayer.analyze(run_directory, methods="heads", progress=False).methods["heads"]
    assert reanalyzed.auc.value == result["methods"]["heads"]["auc"]["value"]


def test_collect_matches_reference_contrast_states_and_logits():
    model, tokenizer = make_answering_model(), make_tiny_tokenizer()
    collection = yeasayer.collect(
        (model, tokenizer), "facts", methods="ccs,first_logits", **FAST_OPTIONS
    )
    prompt = collection.setup.source["example_input"]

    def run_forward(text):
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        with torch.no_grad():
            return model(ids, output_hidden_states=True)

    logits = collection.variants[LOGITS].arrays[LOGITS].get_layer(0)[0]
    np.testing.assert_allclose(logits, run_forward(prompt).logits[0, -1], atol=1e-4)
    for variant, answer in ((PREFILLED_POSITIVE, "YES"), (PREFILLED_NEGATIVE, "NO")):
        layers = run_forward(prompt + answer).hidden_states
        state = collection.variants[variant].arrays[LAST_INPUT].get_layer(len(layers) - 1)[0]
        np.testing.assert_allclose(state, layers[-1][0, -1], atol=1e-4)


def test_collect_skips_heads_when_architecture_is_unsupported():
    collection = yeasayer.collect(
        (make_tiny_model("bloom"), make_tiny_tokenizer()), "facts", methods="all", **FAST_OPTIONS
    )
    assert {PREFILLED_POSITIVE, LOGITS} <= collection.variants.keys()
    assert "heads" not in collection.variants


def test_analyze_runs_methods_on_imported_states_without_torch(tmp_path):
    rng, (labels, signs, groups) = np.random.default_rng(0), make_balanced_labels(group_count=6)
    table = pl.DataFrame({"label": labels, "group": groups, "margin": rng.normal(size=len(labels))})
    table.write_csv(tmp_path / "margins.csv")
    np.save(tmp_path / "states.npy", make_synthetic_states(2 * signs, rng))
    script = (
        "import sys, yeasayer\n"
        "result = yeasayer.analyze('margins.csv', states='states.npy', methods='all')\n"
        "print(*result.methods, 'torch' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["mass_mean", "mass_mean_iid", "mlp", "tuned_lens", "False"]


def test_audit_rejects_unknown_method_before_resolving_model(tmp_path):
    command_result = run_cli("audit", tmp_path / "absent", "facts", "--methods", "css")
    assert command_result.status == 2
    assert all(value in command_result.err for value in ("'css'", "'ccs'"))
