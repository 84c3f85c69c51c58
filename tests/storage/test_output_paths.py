"""No command replaces an input, a run's source data, a run's files or an unrelated file."""

import shutil
import stat
from pathlib import Path

import pytest
from support import command
from support.errors import expect_error
from support.synthetic_margins import make_margin_table

import yeasayer
from yeasayer.core.files import write_text
from yeasayer.reporting import drawing
from yeasayer.storage.output_paths import check_output_path
from yeasayer.storage.run_directory import RESULT_FILENAME, THRESHOLD_FILENAME, RunDirectory
from yeasayer.storage.run_record import RECORD_FILENAME


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    make_margin_table(200).write_csv(directory / "margins.csv")
    rows = "".join(f"Box {index} is red.,{index % 2}\n" for index in range(12))
    (directory / "boxes.csv").write_text(f"statement,label\n{rows}")
    (directory / "prompt.json").write_text("True? {statement}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drawing, "render_svg", lambda *_: "")
        yeasayer.analyze(directory / "margins.csv", out=directory / "run", progress=False)
    return directory


@pytest.fixture(autouse=True)
def enter_project_copy(template_directory, tmp_path, monkeypatch):
    """A copy of the template, so every test also covers a run that has moved."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "project"))
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("symlink.csv").symlink_to("boxes.csv")
    Path("hardlink.csv").hardlink_to("boxes.csv")
    Path("rule.json").symlink_to("run/threshold.json")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "export run --out . --format csv",
        "trials boxes.csv --limit 6 --out boxes.csv",
        "trials boxes.csv --limit 6 --out run/../symlink.csv",
        "trials symlink.csv --limit 6 --out ~/hardlink.csv",
        "trials boxes.csv --prompt-file prompt.json --out prompt.json",
        "trials boxes.csv --out margins.csv",
        "trials boxes.csv --out rule.json",
        "trials boxes.csv --out run/collection.json",
        "trials boxes.csv --out run/readings/boxes.parquet",
        "trials boxes.csv --out run/history/1/threshold.json",
        "analyze run/trials.parquet --limit 40 --out run",
        "audit unloaded boxes.csv --prompt-file run/report.html --out run",
        "foils unloaded --corpus prompt.json --out prompt.json",
        "judge run run/trials.parquet --out margins.csv",
        "judge run/threshold.json margins.csv --out run/threshold.json",
    ],
)
def test_command_refuses_protected_path(arguments):
    Path("run/report.html").write_text("True? {statement}")
    original_files = read_files()
    result = command.run_cli(*arguments.split())
    assert (result.status, "--out" in result.err) == (2, True)
    assert read_files() == original_files


def test_save_trials_refuses_source_of_derived_task():
    task = yeasayer.load_task(yeasayer.load_task("boxes.csv"), limit=6)
    with expect_error("boxes.csv", parameter="out"):
        yeasayer.save_trials(task, "boxes.csv")


def test_check_output_path_protects_source_when_run_has_no_record():
    Path("run", RECORD_FILENAME).unlink()
    check_output_path("boxes.csv", runs=["run"])
    with expect_error("margins.csv", Path("run").resolve(), parameter="out"):
        check_output_path("margins.csv", runs=["run"])


def test_export_replaces_only_its_own_unchanged_files():
    paths = yeasayer.load_result("run").export("tables", "md")
    original_texts = [path.read_text() for path in paths]
    other_result = yeasayer.analyze(make_margin_table(200, seed=1), progress=False)
    assert other_result.export("tables", "md") == paths
    assert [path.read_text() for path in paths] != original_texts
    paths[-1].write_text("edited")
    original_files = read_files()
    with expect_error(paths[-1].name, parameter="out"):
        yeasayer.load_result("run").export("tables", "md")
    assert read_files() == original_files


def test_write_text_keeps_mode_and_symlink():
    Path("boxes.csv").chmod(0o640)
    write_text(Path("~/symlink.csv"), "new")
    assert Path("symlink.csv").is_symlink()
    assert Path("boxes.csv").read_text() == "new"
    assert stat.S_IMODE(Path("boxes.csv").stat().st_mode) == 0o640
    assert not Path("~").exists()


def test_save_keeps_mode_and_symlink_of_run_files():
    rule = Path("run", THRESHOLD_FILENAME)
    rule.rename("deployed.json").chmod(0o600)
    rule.symlink_to("../deployed.json")
    RunDirectory("run").save({RESULT_FILENAME: b"result", THRESHOLD_FILENAME: b"rule"})
    assert rule.is_symlink()
    assert Path("deployed.json").read_bytes() == b"rule"
    for path in (rule, Path("run/history/1", THRESHOLD_FILENAME)):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
