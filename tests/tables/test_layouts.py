"""Headers, separators, quotes and blank rows of delimited files."""

import csv

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.tables.read import read_table
from yeasayer.tables.write import write_table


@pytest.fixture(scope="module")
def read_frame(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")

    def read_content(content, name="a.csv", **options):
        (directory / name).write_text(content, encoding="utf-8")
        return read_table(directory / name, **options).frame

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        "1,Owls hunt at night.\n0,Owls bark.\n1,Bats fly.\n",
        "spam;Win a prize now!\nham;See you at six\nspam;Free tickets, today\n",
        "0.5\t1\n-2.25\t0\n3\t1\n",
    ],
)
def test_headerless_file_requires_columns_and_keeps_first_row(read_frame, content):
    with expect_error(parameter="columns"):
        read_frame(content)
    frame = read_frame(content, columns="first, second")
    assert (frame.columns, frame.height) == (["first", "second"], 3)


@pytest.mark.parametrize("header", ["text,spam", "0,1", ",spam", "Q1,Is it spam?"])
def test_header_is_recognized_when_it_resembles_a_value(read_frame, header):
    assert read_frame(f"{header}\nWin a prize now.,spam\nSee you at six.,ham\n").height == 2


def test_columns_skips_row_that_repeats_them(read_frame):
    assert read_frame("1,2\n1,2\n3,4\n", columns=["1", "2"]).height == 2


@pytest.mark.parametrize(
    ("content", "name", "columns"),
    [
        ("1,a\n0,b\n", "a.csv", "x,y,z"),
        ("1,a,b\n0,b,c\n", "a.csv", "x,y"),
        ("1,a\n0,b\n", "a.csv", "x,x"),
        ("1,a\n0,b\n", "a.csv", 2),
        ("label,text\n0,b\n", "a.csv", "label,claim"),
        ('{"a": 1}', "a.json", "a"),
    ],
)
def test_columns_is_rejected_when_it_does_not_match_file(read_frame, content, name, columns):
    with expect_error(parameter="columns"):
        read_frame(content, name, columns=columns)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text('ab ",;|', max_size=8), max_size=5), st.integers(0, 5))
def test_unquoted_tsv_keeps_every_quote(read_frame, texts, index):
    texts.insert(index, '"Quoted" start')
    content = "label\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert read_frame(content, "a.tsv")["text"].to_list() == texts


def test_stray_quotes_in_tsv_do_not_join_rows(read_frame):
    frame = read_frame('text\tlabel\n"open\t1\nx\t0\nsize 5"\t0\n', "a.tsv")
    assert frame["text"].to_list() == ['"open', "x", 'size 5"']


@pytest.mark.parametrize(
    "cells",
    [
        ["It rains.", "It rains; we stay.", "It snows."],
        ["Yes, it is.", "No, it is not.", "Well, maybe."],
        ["1,5", "-2,25", "0,5"],
        ["a|b", "plain", "also plain"],
        ['"Stop" is a word.', "So is go."],
    ],
)
def test_one_column_is_not_split(read_frame, cells):
    assert read_frame("\n".join(["value", *cells]))["value"].to_list() == cells
    assert read_frame("\n".join(cells), columns="value")["value"].to_list() == cells


def test_blank_header_cells_are_named(tmp_path):
    for rows in ("0,a,\n1,b,more\n1,c,\n", "0,a,x\n1,b,more\n0,c,y\n"):
        (path := tmp_path / "a.csv").write_text(f"label,text,\n{rows}")
        table = read_table(path)
        assert table.frame.row(1, named=True) == {"label": "1", "text": "b", "column 3": "more"}
        assert "'column 3'" in table.notes[0]


def test_keep_blank_rows_preserves_row_positions(read_frame):
    frame = read_frame('\nscore\n4\n""\n\n\n5\n\n', keep_blank_rows=True)
    assert frame["score"].to_list() == ["4", "", "", "", "5"]
    frame = read_frame("a,b\n1,2\n,\n\n3,4\n", keep_blank_rows=True)
    assert frame["a"].to_list() == ["1", "", "3"]


def test_allow_empty_returns_table_without_rows(read_frame):
    assert read_frame("a,b\n", allow_empty=True).shape == (0, 2)
    assert read_frame("", "a.jsonl", allow_empty=True).is_empty()


def test_exported_csv_survives_resave_without_quotes(tmp_path):
    frame = pl.DataFrame({"candidate": ["- café", "=2"], "yeasayer_task": "{}"})
    write_table(frame, path := tmp_path / "a.csv")
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [*csv.reader(file)]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(rows)
    assert read_table(path).frame.equals(frame)


@pytest.mark.parametrize("cells", [["80", "2,500"], ["1,000,000", "3,5"], ["1.250,5", "2"]])
def test_parse_numbers_rejects_thousands_separators(cells):
    with expect_error("'x'", "thousands"):
        read_table({"x": cells, "y": cells}).parse_numbers("x")


def test_parse_numbers_reads_three_decimals_when_comma_is_unambiguous():
    cells = ["2,500", "0,125"]
    assert read_table({"x": cells, "y": cells}).parse_numbers("x").to_list() == [2.5, 0.125]
