"""Export figures and tables, from a result object or a run directory."""

import csv
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.audit_results import (
    ESCAPED_MARKUP_TEXT,
    MARKUP_TEXT,
    make_audit_result,
    make_full_result,
)
from support.command import run_cli
from support.errors import expect_error

from yeasayer import load_result
from yeasayer.commands.foils.run import Foils
from yeasayer.reporting.cells import FormattedTable
from yeasayer.reporting.document import Column, Document, Section, Table
from yeasayer.reporting.exports import render_exports
from yeasayer.reporting.markup import render_latex_table, render_markdown_table


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    assert set(make_full_result(MARKUP_TEXT).export(directory)) == set(directory.glob("[!.]*"))
    return directory


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def make_formatted_table(text):
    return FormattedTable.from_block(Table("t", [Column("a"), Column("b")], [[text, "end"]]))


def test_csv_keeps_full_precision_and_splits_intervals(export_directory):
    result = make_full_result(MARKUP_TEXT)
    ladder = {row["Rung"]: row for row in read_csv_rows(export_directory / "ladder.csv")}
    auc = result.ladder.probe.auc
    values = [float(ladder["probe"][title]) for title in ("AUC", "AUC low", "AUC high")]
    assert values == [auc.value, auc.low, auc.high]
    assert ladder["text"]["AUC"] == ""
    # This column also holds text.
    choice = {
        row["Measure"]: row["Value"] for row in read_csv_rows(export_directory / "layer-choice.csv")
    }
    assert float(choice["Non-nested AUC"]) == result.probe.non_nested_auc


def test_csv_includes_reason_for_undefined_value(tmp_path):
    make_audit_result("equal margins").export(tmp_path, ["csv"])
    offset = read_csv_rows(tmp_path / "margins.csv")[0]
    assert (offset["Value"], offset["Value reason"]) == ("", "all margins are equal")


def test_csv_escapes_formulas(export_directory):
    cells = [
        cell
        for path in export_directory.glob("*.csv")
        for row in read_csv_rows(path)
        for cell in row.values()
    ]
    assert f"'{MARKUP_TEXT}" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_figures_are_valid_and_escape_text(export_directory):
    stems = {path.stem for path in export_directory.glob("*.svg")}
    assert stems >= {"losses", "margins", "layer-profile", "controls", "families"}
    for stem in stems:
        assert (export_directory / f"{stem}.pdf").read_bytes().startswith(b"%PDF")
        tags = {
            element.tag.split("}")[1]
            for element in ElementTree.parse(export_directory / f"{stem}.svg").iter()
        }
        assert tags <= {"svg", "g", "rect", "path", "line", "text"}
    assert "=1+1 <script>" in "".join(
        ElementTree.parse(export_directory / "families.svg").getroot().itertext()
    )


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.just(MARKUP_TEXT) | st.text("ab \\`*_[]()<>|&;~$:@#!-\n", max_size=12).map("x{}x".format))
def test_markdown_table_round_trips_text(text):
    html = MarkdownIt("js-default", {"html": True, "xhtmlOut": True}).render(
        render_markdown_table(make_formatted_table(text))
    )
    cell, last = ElementTree.fromstring(html.replace("<br>", "\n")).iter("td")
    assert (cell.text, len(cell), last.text) == (
        ESCAPED_MARKUP_TEXT if text == MARKUP_TEXT else text,
        0,
        "end",
    )


def test_latex_table_escapes_special_characters():
    row = render_latex_table(
        make_formatted_table("[1] \\input{x} 5% a_b & $c$ <d> -- -2\n\ne")
    ).splitlines()[4]
    assert row == (
        r"{[}1] \textbackslash{}input\{x\} 5\% a\_b \& \$c\$ \textless{}d\textgreater{} "
        r"-{}- $-$2  e & end \\"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_tables_compile(export_directory, tmp_path):
    tables = "\n\n".join(
        path.read_text(encoding="utf-8") for path in export_directory.glob("*.tex")
    )
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{tables}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-1000:]


def test_render_exports_sanitizes_and_deduplicates_filenames(tmp_path):
    table = Table("../A", [Column("x"), Column("x")], [[1, 2.5], [0.5, "n"]])
    files = render_exports(Document("", "", "", "", "", [Section("", [table, table])]), ["csv"])
    assert [*files] == ["a.csv", "a-2.csv"]
    (path := tmp_path / "a-2.csv").write_bytes(files[path.name])
    assert read_csv_rows(path) == [{"x": "1.0", "x-2": "2.5"}, {"x": "0.5", "x-2": "n"}]


FOILS = Foils(
    writer="w", checker="c", instances=1, accepted=0, rejections={"unchanged": 1}, checked=0,
    checker_auc={}, attempts=[],
)  # fmt: skip


@pytest.mark.parametrize(
    "result", [lambda: make_audit_result("healthy"), lambda: FOILS], ids=["audit", "foils"]
)
def test_export_command_needs_only_result_json(result, tmp_path):
    (tmp_path / "result.json").write_text(result().model_dump_json(), encoding="utf-8")
    loaded = load_result(tmp_path)
    assert (type(loaded), loaded.to_dict()) == (type(result()), result().to_dict())
    process = run_cli("export", tmp_path, "--out", tmp_path / "out", "--format", "CSV, tex")
    direct_paths = result().export(tmp_path / "direct", ["csv", "tex"])
    assert process.out.splitlines() == [str(tmp_path / "out" / path.name) for path in direct_paths]
    assert all(
        (tmp_path / "out" / path.name).read_bytes() == path.read_bytes() for path in direct_paths
    )


def test_table_raises_when_result_is_loaded_without_trials(tmp_path):
    loaded = load_result(make_audit_result("text alone").save(tmp_path))
    with expect_error("trials"):
        _ = loaded.table


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (None, [], "result.json"),
        ("{", [], "damaged"),
        ('{"kind": "other"}', [], "not a result"),
        (FOILS.model_dump_json(), ["--format", "csv,png"], "'png'"),
    ],
)
def test_export_command_rejects_invalid_input(content, options, expected, tmp_path):
    if content is not None:
        (tmp_path / "result.json").write_text(content, encoding="utf-8")
    process = run_cli("export", tmp_path, "--out", tmp_path / "out", *options)
    assert (process.status, process.out) == (2, "")
    assert expected in process.err
    assert not (tmp_path / "out").exists()
