import json
import zipfile

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import run_cli
from support.errors import expect_error

from yeasayer.core.errors import InputError
from yeasayer.tables import table as limits
from yeasayer.tables import text
from yeasayer.tables.cells import MAX_NESTING_DEPTH
from yeasayer.tables.read import read_table

ROWS = [
    {"statement": "Abidjan is in Côte d'Ivoire.", "label": "yes", "code": "007"},
    {"statement": 'São Paulo, they say; is "small".', "label": "no", "code": "NA"},
    {"statement": "Two\nlines", "label": "no", "code": "1,50"},
]
GRID = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def make_csv_text(separator=",", newline="\n"):
    return pl.DataFrame(ROWS).write_csv(separator=separator, line_terminator=newline)


def write_and_read(directory, name, content, **options):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, **options)


def write_workbook(path, sheets, top=0):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(top + row_index, 0, row)
    return path


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_read_table_preserves_text_for_each_separator_and_encoding(tmp_path, separator, encoding):
    table = write_and_read(tmp_path, "a.csv", make_csv_text(separator, "\r\n").encode(encoding))
    assert table.frame.to_dicts() == ROWS


@pytest.mark.parametrize(
    ("encoding", "claim"),
    [("cp1252", "Côte"), ("cp1250", "Łódź"), ("cp1251", "Москва"), ("cp932", "東京")],
)
def test_read_table_requires_explicit_legacy_encoding(tmp_path, encoding, claim):
    content = f"claim,label\n{claim},1\nx,0\n".encode(encoding)
    for wrong_encoding in (None, "ascii", "no-such", "base64"):
        with expect_error(parameter="encoding"):
            write_and_read(tmp_path, "a.csv", content, encoding=wrong_encoding)
    assert f"\n{claim}" in run_cli(
        "trials", tmp_path / "a.csv", "--encoding", encoding
    ).out.replace(" ", "")
    record = f'{{"claim": "{claim}"}}'.encode(encoding)
    assert write_and_read(tmp_path, "a.json", record, encoding=encoding).frame["claim"][0] == claim


def test_read_table_skips_titles_and_blank_rows_but_counts_lines(tmp_path):
    table = write_and_read(
        tmp_path, "a.csv", f"Results,,\nExported by,me\n\n{make_csv_text()},,\n\nx,no,1\n"
    )
    assert table.frame.to_dicts()[:3] == ROWS
    assert table.source_row_numbers.to_list() == [5, 6, 7, 11]
    assert "line 4" in table.notes[0]


def test_read_table_handles_unnamed_index_padding_and_nul(tmp_path):
    assert write_and_read(tmp_path, "a.csv", ",a,b\n0,x\0,y\n").frame.rows() == [("0", "x\0", "y")]
    assert write_and_read(tmp_path, "a.csv", 'a, b\n1, "x, y"\n').frame.to_dicts() == [
        {"a": "1", "b": "x, y"}
    ]
    assert write_and_read(tmp_path, "a.csv", "a,b\n1, Yes\n").frame["b"].to_list() == [" Yes"]


@pytest.mark.parametrize("separator", [";", "\t", "|"])
def test_separator_detection_ignores_quoted_text(tmp_path, separator):
    frame = pl.DataFrame(
        {"premises": ["1. If A, then B.\n2. If B, then C.\n" * 9] * 99, "label": "1"}
    )
    assert write_and_read(tmp_path, "a.csv", frame.write_csv(separator=separator)).frame.equals(
        frame
    )


def test_read_table_reads_single_column_with_long_cell(tmp_path):
    cells = ["First one.", "x" * 200_000]
    assert (
        write_and_read(tmp_path, "a.csv", "\n".join(["claim", *cells])).frame["claim"].to_list()
        == cells
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"canary": "x", "examples": ROWS})),
        ("a.json", json.dumps({"about": {"version": 2}, "data": {"rows": ROWS}})),
        ("a.json", json.dumps(pl.DataFrame(ROWS).to_dict(as_series=False))),
        (
            "a.json",
            json.dumps(
                {column: dict(enumerate(row[column] for row in ROWS)) for column in ROWS[0]}
            ),
        ),
    ],
)
def test_read_table_reads_json_layout(tmp_path, name, content):
    assert write_and_read(tmp_path, name, content).frame.to_dicts() == ROWS


def test_read_table_reads_records_keyed_by_id(tmp_path):
    table = write_and_read(tmp_path, "a.json", json.dumps(dict(zip("xyz", ROWS, strict=True))))
    assert table.frame["id"].to_list() == ["x", "y", "z"]
    assert table.frame.drop("id").to_dicts() == ROWS


def test_read_table_requires_split_when_json_has_several_lists(tmp_path):
    content = json.dumps({"train": ROWS[:1], "test": ROWS[1:]})
    with expect_error("'train', 'test'", parameter="split"):
        write_and_read(tmp_path, "a.json", content)
    assert write_and_read(tmp_path, "a.json", content, split="test").frame.to_dicts() == ROWS[1:]


def test_json_and_parquet_format_nested_values_identically(tmp_path):
    records = [
        {"premises": ["A.", "B."], "meta": {"n": 2}, "label": True, "x": 0.5},
        {"premises": [], "meta": {"n": None}, "label": None, "x": None},
    ]
    expected = [
        {"premises": "A.\nB.", "meta.n": "2", "label": "true", "x": "0.5"},
        {"premises": "", "meta.n": "", "label": "", "x": ""},
    ]
    pl.DataFrame(records).write_parquet(tmp_path / "a[1].parquet")
    assert read_table(tmp_path / "a[1].parquet").frame.to_dicts() == expected
    assert write_and_read(tmp_path, "a.json", json.dumps(records)).frame.to_dicts() == expected


def test_read_table_keeps_field_that_first_appears_in_later_batch():
    rows = [{"a": 1}] * limits.ROW_BATCH_SIZE + [{"a": 2, "b": "late"}]
    assert read_table(rows).frame.rows()[-2:] == [("1", ""), ("2", "late")]


def test_workbook_skips_title_and_notes_sheet(tmp_path):
    sheets = {"Notes": [["Read me"]], "Data": [["Results"], [], *GRID, [1.5, True, 7]]}
    table = read_table(write_workbook(tmp_path / "a.xlsx", sheets, top=2))
    assert table.frame.to_dicts()[:3] == ROWS
    assert table.frame.row(3) == ("1.5", "true", "7")
    assert table.source_row_numbers.to_list() == [6, 7, 8, 9]


def test_workbook_keeps_precision_of_small_numbers(tmp_path):
    cells = [1e-12, 3.26e-9, 0.99999999996, 0.1 + 0.2, 7, "007", "1.50", "inf", "nan", True]
    table = read_table(
        write_workbook(tmp_path / "a.xlsx", {"a": [["p"], *([cell] for cell in cells)]})
    )
    expected = "1e-12 3.26e-09 0.99999999996 0.3 7 007 1.50 inf nan true"
    assert " ".join(table.frame["p"]) == expected


def test_workbook_requires_sheet_when_several_have_data(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {"Old": GRID[:2], "New": GRID})
    for sheet in (None, "Newer"):
        with expect_error("'Old', 'New'"):
            read_table(path, sheet=sheet)
    assert read_table(path, sheet="New").frame.to_dicts() == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected_values"),
    [
        ("a.csv", "", ["a.csv", "empty"]),
        ("a.csv", "a,b\n", ["a.csv", "no rows"]),
        ("a.csv", "a,a\n1,2\n", ["line 1", "'a'"]),
        ("a.csv", "a,b\n1,2\n1,2\nx,y,z\n1,2\n1,2\n", ["line 4", "'a', 'b'"]),
        ("a.csv", 'a,b\n1,2\n"open,2\n3,4\n', ["quotes", "line 3"]),
        ("a.tsv", 'a\tb\n"two\nlines"\t1\n"x" y\t0\n', ["quotes", "line 4"]),
        ("a.csv", bytes(range(128, 256)) * 9, ["'UTF-8'", "`encoding`"]),
        ("a.jsonl", '{"a": 1}\n{"a": \n', ["JSON", "line 3"]),
        ("a.jsonl", '{"a": 1}\n[1]\n', ["line 2", "[1]"]),
        ("a.json", '{"x": {"a": 1}, "x": {"a": 2}}', ["line 1", "'x'"]),
        ("a.json", '[{"a.b": 1, "a": {"b": 2}}]', ["record 1", "same name"]),
        ("a.json", '[{"a": "\\ud83d"}]', ["\\ud83d"]),
        ("a.json", "[" * 100_000, [f"{MAX_NESTING_DEPTH} levels"]),
        ("a.json", "[" + '{"a":' * 30 + "1" + "}" * 30 + "]", [f"{MAX_NESTING_DEPTH} levels"]),
        ("a.parquet", "not parquet", ["a.parquet", "Parquet"]),
        ("a.xlsx", "a,b\n1,2\n", ["a.xlsx", "workbook"]),
        ("a.pkl", "x", ["a.pkl", ".csv"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_table_error_identifies_invalid_content(tmp_path, name, content, expected_values):
    with expect_error(*expected_values):
        write_and_read(tmp_path, name, content)


@pytest.mark.parametrize("option", ["sheet", "split"])
def test_read_table_rejects_inapplicable_option(tmp_path, option):
    with expect_error(parameter=option):
        write_and_read(tmp_path, "a.csv", make_csv_text(), **{option: "x"})


def test_read_table_enforces_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    pl.DataFrame(ROWS).write_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(make_csv_text(), encoding="utf-8")
    for source in (ROWS, tmp_path / "a.parquet", tmp_path / "a.csv"):
        with expect_error(" 2 rows"):
            read_table(source)
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    (tmp_path / "a.csv").write_text("a\n" * 1000)
    for name in ("a.xlsx", "a.csv"):
        with expect_error(name, "0 MiB"):
            read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "−2", " 3e-1 ", "-inf"], [1.5, -2, 0.3, -float("inf")]),
        (["85%", "0.5"], [0.85, 0.5]),
    ],
)
def test_parse_numbers_accepts_decimal_comma_and_percent(cells, expected):
    assert read_table({"x": cells, "y": cells}).parse_numbers("x").to_list() == expected


@pytest.mark.parametrize("cell", ["1,234", "n/a", "", "NaN"])
def test_parse_numbers_error_names_row(cell):
    with expect_error("'x'", "row 2"):
        read_table([{"x": "0.5"}, {"x": cell}]).parse_numbers("x")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(["a.csv", "a.json", "a.parquet", "a.xlsx"]),
    st.binary(max_size=40) | st.text('ab1,;"\n\r\t {}[]:\\', max_size=40),
)
def test_read_table_returns_table_or_input_error_for_any_bytes(tmp_path_factory, name, content):
    try:
        table = write_and_read(tmp_path_factory.getbasetemp(), name, content)
    except InputError:
        return
    assert set(table.frame.dtypes) == {pl.String}
    assert len(table.source_row_numbers) == table.frame.height > 0
