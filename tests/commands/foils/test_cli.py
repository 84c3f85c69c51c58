import json

import pytest
from support.errors import expect_error
from support.flow_corpus import write_corpus
from support.foil_server import VALID_FOIL, make_foil_server
from support.mock_server import MODEL
from support.tiny_models import make_answering_model, make_tiny_tokenizer
from typer.testing import CliRunner

import yeasayer
from yeasayer.cli import build_app


def test_foils_command_writes_loadable_entailment_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = write_corpus(tmp_path)
    with make_foil_server() as server:
        command = ["foils", MODEL, "--server", server.url, "--corpus", corpus.name]
        text_result = CliRunner().invoke(build_app(), [*command, "--out", "foils.jsonl"])
        server.generations.clear()
        json_result = CliRunner().invoke(build_app(), [*command, "--out", "foils.jsonl", "--json"])
        assert server.generations == []
        collection = yeasayer.collect(MODEL, "foils.jsonl", server=server.url, progress=False)

    assert "1 of 4 foils were accepted" in text_result.stdout
    assert json.loads(json_result.stdout)["rejections"]["may follow"] == 1
    [result_path] = tmp_path.glob("runs/*/result.json")
    assert json.loads(json_result.stdout) == json.loads(result_path.read_text())
    assert "1 of 4 foils" in result_path.with_name("report.html").read_text("utf-8")

    _, foil = map(json.loads, (tmp_path / "foils.jsonl").read_text().splitlines())
    expected = {"label": False, "candidate": VALID_FOIL, "family": "minimal", "labelled_by": MODEL}
    assert expected.items() <= foil.items()
    assert collection.outputs.margins.tolist() == pytest.approx([1, -1])
    task = collection.task
    assert task.prompt == yeasayer.load_task("reasoning-flow", corpus=corpus).prompt
    assert [(trial.group, trial.label) for trial in task.trials] == [
        ("both", True),
        ("both", False),
    ]


def test_write_foils_accepts_nothing_when_model_generates_invalid_text(tmp_path):
    model = make_answering_model()
    model.config.max_position_embeddings = 4096
    foils = yeasayer.write_foils(
        (model, make_tiny_tokenizer()), corpus=write_corpus(tmp_path), limit=1, progress=False
    )
    assert foils.rejections == {"not a single edit": 1}
    assert foils.task.trials == ()
    assert "stronger writer" in str(foils)


def test_write_foils_rejects_unknown_suffix_before_inference():
    with make_foil_server() as server, expect_error("'foils.txt'", ".jsonl"):
        yeasayer.write_foils(MODEL, server=server.url, out="foils.txt")
    assert server.calls == []
