import json
import subprocess
import sys

import pytest
from support.command import run_cli
from support.tiny_models import make_answering_model, save_tiny_model

from yeasayer.backends.huggingface.checkpoint import Checkpoint

ROWS = [f"City {index} is large.,{index % 2}" for index in range(24)]


@pytest.fixture(scope="module", name="model_path")
def save_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), make_answering_model())


@pytest.fixture(autouse=True)
def enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(tmp_path, rows, header="statement,label"):
    (tmp_path / "data.csv").write_text("\n".join([header, *rows]))
    return "data.csv"


def test_audit_prints_only_json_when_json_flag_is_set(model_path, tmp_path):
    command_result = run_cli(
        "audit", model_path, write_csv(tmp_path, ROWS), "--json", "--no-controls"
    )
    assert command_result.status == 0
    result = json.loads(command_result.out)
    assert (result["format"], result["trials"], result["groups"]) == (1, 24, 24)
    assert set(result["ladder"]["probe"]["auc"]) == {"value", "low", "high"}
    [run_directory] = (tmp_path / "runs").iterdir()
    assert json.loads(run_cli("analyze", run_directory, "--json").out) == result


def test_audit_uses_separate_directories_when_prompts_differ(model_path, tmp_path):
    for prompt in ("True? {statement}", "Right? {statement}"):
        command_result = run_cli(
            "audit", model_path, write_csv(tmp_path, ROWS), "--prompt", prompt, "--no-states"
        )
        assert "report.html" in command_result.out
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 2


@pytest.mark.parametrize(
    ("rows", "flags", "expected_value"),
    [
        (ROWS, ["--group", "city"], "'city'"),
        (ROWS, ["--prompt", "{claim}?"], "'claim'"),
        ([*ROWS, "Perhaps.,maybe"], [], "'maybe'"),
        (ROWS[::2], [], "label"),
        ([f"{'x' * 600}{row}" for row in ROWS], [], "512 tokens"),
        (ROWS, ["--encoder", "./absent"], "'./absent'"),
    ],
    ids=["column", "field", "third label", "one class", "too long", "encoder"],
)
def test_audit_reports_invalid_input_before_loading_weights(
    model_path, tmp_path, monkeypatch, rows, flags, expected_value
):
    monkeypatch.setattr(Checkpoint, "model", property(lambda _: pytest.fail("weights loaded")))
    command_result = run_cli("audit", model_path, write_csv(tmp_path, rows), *flags)
    assert (command_result.status, command_result.out) == (2, "")
    [line] = command_result.err.splitlines()
    assert expected_value in line
    assert not (tmp_path / "runs").exists()


def test_audit_prints_one_error_line_when_model_is_missing(tmp_path):
    command_result = run_cli("audit", "./no/such/model", "facts")
    assert command_result.status == 2
    [line] = command_result.err.splitlines()
    assert "'./no/such/model'" in line


def test_audit_saves_no_threshold_when_model_generates_neither_answer(tmp_path):
    model_path = save_tiny_model(tmp_path / "model", make_answering_model(words=("safe",)))
    command_result = run_cli(
        "audit", model_path, write_csv(tmp_path, ROWS), "--out", "run", "--no-controls"
    )
    assert command_result.status == 0
    assert "safesafe" in command_result.out
    assert not (tmp_path / "run" / "threshold.json").exists()


def test_trials_writes_file_and_prints_preview(tmp_path):
    command_result = run_cli("trials", "maze-easy", "--out", "maze.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "maze.jsonl").read_text().splitlines()]
    assert len(rows) == 1300
    assert list(rows[0])[:6] == ["id", "group", "label", "context", "candidate", "family"]
    assert rows[0]["candidate"] in command_result.out


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"torch", "numpy", "polars", "pydantic"}),
        (["analyze", "data.csv"], {"torch", "transformers"}),
    ],
)
def test_cli_does_not_import_unneeded_libraries(tmp_path, arguments, forbidden_modules):
    write_csv(
        tmp_path, [f"{index % 2},{index % 2 + index / 50}" for index in range(60)], "label,margin"
    )
    command = [sys.executable, "-X", "importtime", "-m", "yeasayer", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()
    }
    assert "typer" in imported_modules
    assert not imported_modules & forbidden_modules
