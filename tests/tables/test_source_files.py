"""Compressed files, pipes and files with no suffix."""

import gzip
import os
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from support.errors import expect_error

from yeasayer.tables import text
from yeasayer.tables.read import read_table

FRAME = pl.DataFrame({"claim": ["Öl floats, mostly.", "Ice sinks."], "label": ["yes", "no"]})
WRITERS = {
    ".csv": FRAME.write_csv,
    ".tsv": lambda path: FRAME.write_csv(path, separator="\t"),
    ".json": FRAME.write_json,
    ".jsonl": FRAME.write_ndjson,
    ".parquet": FRAME.write_parquet,
    ".xlsx": FRAME.write_excel,
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"


@pytest.fixture(params=WRITERS)
def table_path(request, tmp_path):
    WRITERS[request.param](path := tmp_path / f"table{request.param}")
    return path


@pytest.mark.parametrize("name", ["copy", "copy.gz", "copy{suffix}.GZ"])
def test_read_table_reads_gzip_and_names_without_suffix(table_path, name):
    content = table_path.read_bytes()
    path = table_path.with_name(name.format(suffix=table_path.suffix))
    path.write_bytes(gzip.compress(content) if path.suffix else content)
    assert read_table(path).frame.equals(FRAME)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_read_table_reads_pipe(table_path):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, gzip.compress(table_path.read_bytes()))
    os.close(write_descriptor)
    try:
        assert read_table(f"/dev/fd/{read_descriptor}").frame.equals(FRAME)
    finally:
        os.close(read_descriptor)


def test_read_table_limits_decompressed_size(tmp_path, monkeypatch):
    content = b"claim\n" + b"text\n" * 200
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(text, "MAX_FILE_BYTES", len(content))
    assert read_table(path).frame.height == 200
    monkeypatch.setattr(text, "MAX_FILE_BYTES", len(content) - 1)
    with expect_error("a.csv.gz", "0 MiB"):
        read_table(path)


def test_read_table_refuses_truncated_gzip(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(FRAME.write_csv().encode())[:-9])
    with expect_error("a.csv.gz", "gzip"):
        read_table(path)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx", "a.jsonl.gz", "a"])
def test_read_table_identifies_lfs_pointer(tmp_path, name):
    (tmp_path / name).write_bytes(LFS_POINTER)
    with expect_error("git lfs pull"):
        read_table(tmp_path / name)


def test_read_table_survives_footer_that_aborts_pyarrow(tmp_path):
    """The footer declares a required column, but has the level histogram of an optional one."""
    pq.write_table(pl.DataFrame({"a": [1], "b": [[1]]}).to_arrow(), path := tmp_path / "a.parquet")
    optional_field, required_field = b"\x25\x02\x18\x01a", b"\x25\x00\x18\x01a"
    assert path.read_bytes().count(optional_field) == 1
    path.write_bytes(path.read_bytes().replace(optional_field, required_field))
    with expect_error("a.parquet", "footer"):
        read_table(path)
