import json
import subprocess
import sys

import polars as pl
import pytest
from support import command
from support.mock_server import MODEL
from support.synthetic_margins import make_biased_server, make_margin_table, make_statement_rows


@pytest.fixture(autouse=True)
def write_margin_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_margin_table(400).write_csv("old.csv")
    make_margin_table(50, seed=1).select("margin").write_csv("new.csv")


def run_command_line(line):
    return command.run_cli(*line.split())


@pytest.mark.parametrize(
    ("flags", "status", "expected_values"),
    [
        ("--fail-under 0.75", 0, []),
        ("--fail-under 0.95", 1, ["repaired", "95.00%"]),
        ("--fail-under 0.75 --fail-on forced", 1, ["forced", "75.00%"]),
        ("--fail-under 0 --fail-on probe", 1, ["probe"]),
    ],
)
def test_fail_under_exits_after_printing_and_saving_result(
    flags, status, expected_values, tmp_path
):
    result = run_command_line(f"analyze old.csv --json --out run {flags}")
    assert result.status == status
    assert all(value in result.err for value in expected_values)
    assert json.loads(result.out) == json.loads((tmp_path / "run/result.json").read_text())


@pytest.mark.parametrize("flags", ["--fail-under 80", "--base-rate 30", "--target-fpr nan"])
def test_analyze_rejects_out_of_range_fraction_before_writing(flags, tmp_path):
    assert run_command_line(f"analyze old.csv --out run {flags}").status == 2
    assert not (tmp_path / "run").exists()


def test_calibrate_and_judge_do_not_import_torch():
    script = (
        "import sys; from yeasayer.cli import build_app\n"
        "for line in sys.argv[1:]: build_app()(line.split(), standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    commands = ["calibrate new.csv --base-rate 0.3 --out run", "judge run new.csv --out v.jsonl"]
    result = subprocess.run(
        [sys.executable, "-c", script, *commands], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert pl.read_ndjson("v.jsonl")["verdict"].sum() == 15


def test_judge_caches_outputs_when_threshold_file_is_standalone(tmp_path):
    pl.DataFrame(make_statement_rows(40)).drop("label").write_csv("rows.csv")
    with make_biased_server() as server:
        run_command_line(
            f"calibrate {MODEL} rows.csv --base-rate 0.5 --out run --server {server.url}"
        )
        (tmp_path / "run/threshold.json").rename("threshold.json")
        judge_command = f"judge threshold.json rows.csv --server {server.url} --json --out"
        first_result = run_command_line(f"{judge_command} v.jsonl")
        server.generations.clear()
        second_result = run_command_line(f"{judge_command} v.jsonl")
        assert not any("<" in call.prompt for call in server.generations)
        assert run_command_line(f"{judge_command} rows.csv").status == 2
        assert pl.read_csv("rows.csv").columns == ["statement", "group"]
    assert json.loads(first_result.out) == json.loads(second_result.out)
    assert json.loads(second_result.out)["true_rows"] == 20


def test_judge_reads_headerless_and_header_only_files(tmp_path):
    run_command_line("analyze old.csv --out run")
    (tmp_path / "headerless.csv").write_text("b,30\nb,\na,-30\n")
    assert (
        run_command_line("judge run headerless.csv --columns id,margin --out v.jsonl").status == 0
    )
    assert pl.read_ndjson("v.jsonl")["id", "verdict"].rows() == [
        ("b", True),
        ("b", None),
        ("a", False),
    ]
    (tmp_path / "header.csv").write_text("id,margin\n")
    assert run_command_line("judge run header.csv --out v.parquet").status == 0
    assert pl.read_parquet("v.parquet").shape == (0, 5)


@pytest.mark.parametrize("subcommand", ["analyze", "calibrate --base-rate 0.5"])
def test_judge_defaults_to_fitted_margin_column(subcommand, tmp_path):
    make_margin_table(400).with_columns(score="margin", margin=-pl.col("margin")).write_csv(
        "both.csv"
    )
    assert run_command_line(f"{subcommand} both.csv --margin-column score --out run").status == 0
    (tmp_path / "run/threshold.json").rename("threshold.json")
    assert (
        run_command_line("judge threshold.json both.csv --keep score --out v.parquet").status == 0
    )
    verdicts = pl.read_parquet("v.parquet")
    assert verdicts["margin"].equals(verdicts["score"].cast(pl.Float64))
