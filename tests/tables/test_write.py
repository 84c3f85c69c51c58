import csv

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.tables.read import read_table
from yeasayer.tables.write import SUFFIXES, write_table

CELLS = st.text("=+-@'\"\t\r\n ,;|\\a1é", max_size=8) | st.text(max_size=8)


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
def test_write_table_round_trips_text(tmp_path_factory, suffix, cells):
    rows = [(str(index), *pair) for index, pair in enumerate(cells)]
    frame = pl.DataFrame(rows, ["id", "a", "=b"], orient="row")
    path = tmp_path_factory.getbasetemp() / f"written{suffix}"
    write_table(frame, path)
    assert read_table(path).frame.to_dicts() == frame.to_dicts()


def test_write_table_escapes_formulas_in_cells_and_header(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    write_table(pl.DataFrame({"=name": [*formulas, "-1.5"], "margin": -2.5}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "margin"]
    assert rows == [[f"'{cell}", "-2.5"] for cell in formulas] + [["-1.5", "-2.5"]]


def test_read_table_keeps_apostrophe_in_external_file(tmp_path):
    (tmp_path / "a.csv").write_text("claim,label\n'-ish' is a suffix.,1\n")
    assert read_table(tmp_path / "a.csv").frame["claim"][0] == "'-ish' is a suffix."


def test_write_table_rejects_unknown_suffix(tmp_path):
    with expect_error("'a.doc'", *SUFFIXES):
        write_table(pl.DataFrame({"a": [1]}), tmp_path / "a.doc")
    assert not list(tmp_path.iterdir())
