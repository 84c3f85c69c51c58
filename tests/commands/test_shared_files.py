"""Files that are meant for sharing hold no absolute path, server address or unneeded row."""

import json
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic_margins import make_biased_server, make_statement_rows

import yeasayer
from yeasayer.core.redaction import Redactor, shorten_path
from yeasayer.reporting import drawing

SERVED_MODEL_NAME = "/srv/secret/judge"


@pytest.fixture(autouse=True)
def enter_project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drawing, "render_svg", lambda *_: "")
    Path("rows.json").write_text(json.dumps(make_statement_rows(60)))


def read_shared_text(result):
    paths = [*result.folder.glob("threshold*"), *result.folder.glob("re*.*")]
    paths += result.export("tables", "csv,md")
    table = pl.read_parquet(result.folder / "trials.parquet").write_csv()
    return "".join([json.dumps(result.to_dict()), table, *map(Path.read_text, paths)])


def test_audit_shares_no_path_address_or_example():
    with make_biased_server() as server:
        options = {"server": server.url}
        result = yeasayer.audit(
            SERVED_MODEL_NAME, "rows.json", out="run", repairs="all", progress=False, **options
        )
        text = read_shared_text(result)
        assert "secret" not in text
        assert "127.0.0.1" not in text
        rule_text = Path("run/threshold.json").read_text()
        assert not any(row["statement"] in rule_text for row in make_statement_rows(60))
        assert yeasayer.Judge("run", **options)("<3.0>")
        assert server.generations[-1].body["model"] == SERVED_MODEL_NAME
        yeasayer.Judge("run", repair="examples", **options)("<2.0>")
        assert server.generations[-1].prompt.count("<") == 5


def test_sweep_shares_distinct_names_and_prints_full_command(tmp_path):
    Path("grid.toml").write_text('phrasings = ["/think\\t{statement}", "It\'s\\t{statement}"]')
    data_path = Path("rows.json").rename(tmp_path / "Ann's rows.json")
    models = ["/srv/secret/a/final", "/srv/secret/b/final"]
    with make_biased_server() as server:
        options = {"grid": "grid.toml", "server": server.url, "progress": False}
        result = yeasayer.sweep(models, data_path, out="run", **options)
    text = read_shared_text(result)
    assert not [private for private in ("secret", "127.0.0.1", str(tmp_path)) if private in text]
    assert "/think" in text
    assert [entry.model for entry in yeasayer.load_result("run").models] == ["a/final", "b/final"]
    assert server.url in result.recommendation.command


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.text("ab.+( é", min_size=1).map("x{}".format), min_size=2, max_size=4))
def test_redactor_replaces_model_path_in_every_string(parts):
    path = "/" + "/".join(parts)
    result = {"source": {"model": path}, "notes": [f"Read {path!r}."], "prompt": "/y/z"}
    expected = {"source": {"model": parts[-1]}, "notes": [f"Read {parts[-1]!r}."], "prompt": "/y/z"}
    assert Redactor(result).redact(result) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("org/model", "org/model"), ("~/a/b/", "b"), (r"C:\a\b.gguf", "b.gguf")]
)
def test_shorten_path_keeps_hub_names(name, expected):
    assert shorten_path(name) == expected
