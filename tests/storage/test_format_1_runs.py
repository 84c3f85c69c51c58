"""Every kind of run that the first release wrote. The fixtures must never be regenerated.

They are the golden values of the cache keys, the fingerprints and the stored columns.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import polars as pl
import pytest
from support.format_1 import CACHED_CALLS, load_judge, serve_at_fixed_url

import yeasayer

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1-runs"
RESULT_NAMES = sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob("runs/*/result.json"))
# `to_dict` redacts the absolute paths and server addresses that the first release stored.
REDACTED_LOCATIONS = ("/tmp/format-1/", "http://judge.test", "http://127.0.0.1")
EXPECTED_VERDICTS = defaultdict(list)
for verdict in map(json.loads, (FIXTURE_DIRECTORY / "verdicts.jsonl").read_text().splitlines()):
    EXPECTED_VERDICTS[verdict["rule_path"], verdict["repair"]].append(verdict)


@pytest.fixture(autouse=True)
def _use_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))
    # Rendering figures would take most of the time, and no stored value depends on it.
    monkeypatch.setattr("vl_convert.vegalite_to_svg", lambda *_, **__: "<svg></svg>")


def assert_contains(actual, expected, path="result"):
    """Assert that `actual` equals `expected`, except for additional keys at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    elif not any(location in str(expected) for location in REDACTED_LOCATIONS):
        assert actual == expected, path


def read_cache_keys(run_directory):
    shards = run_directory.glob("readings/*.parquet")
    return {key for shard in shards for key in pl.read_parquet(shard)["key"]}


def read_stored_formats(run_directory):
    """Return the trials' cache keys, the fingerprint and the column types, where those exist."""
    formats = {}
    if (collection_path := run_directory / "collection.json").exists():
        collection = json.loads(collection_path.read_bytes())
        formats |= {"keys": collection["keys"], "variants": collection["variants"]}
    # The first release kept repairs with worked examples in threshold.json itself.
    for filename in ("threshold.json", "threshold-examples.json"):
        if (rule_path := run_directory / filename).exists():
            formats["fingerprint"] = json.loads(rule_path.read_bytes())["fingerprint"]
    if (trials_path := run_directory / "trials.parquet").exists():
        formats["columns"] = dict(pl.read_parquet_schema(trials_path))
    return formats


def test_fixtures_cover_every_kind_of_result_and_rule():
    results = [json.loads(path.read_bytes()) for path in Path("runs").glob("*/result.json")]
    assert {result.get("kind", "audit") for result in results} == {
        *("audit", "calibrate", "comparison", "foils", "qa", "replication", "steering", "sweep")
    }
    assert {
        ("runs/local/probe.safetensors", "probe"),
        ("runs/local/threshold.json", "examples"),
        ("runs/local-bfloat16/threshold.json", "threshold"),
        ("runs/local-completion/threshold.json", "threshold"),
        ("runs/server/threshold.json", "threshold"),
        ("runs/analyze/threshold.json", "threshold"),
        ("runs/calibrate/threshold.json", "centring"),
    } <= EXPECTED_VERDICTS.keys()


@pytest.mark.parametrize("run_name", RESULT_NAMES)
def test_load_result_keeps_every_stored_value_and_renders(run_name):
    stored = json.loads(Path("runs", run_name, "result.json").read_bytes())
    result = yeasayer.load_result(Path("runs", run_name))
    assert_contains(result.to_dict(), stored)
    assert len(result.summary().splitlines()) > 3
    assert "&lt;h1" in result._repr_html_()


@pytest.mark.parametrize(("rule_path", "repair"), EXPECTED_VERDICTS)
def test_judge_gives_the_stored_verdicts(rule_path, repair):
    expected = EXPECTED_VERDICTS[rule_path, repair]
    with serve_at_fixed_url(Path(rule_path).parent.name):
        actual = list(load_judge(rule_path, repair)([verdict["row"] for verdict in expected]))
    for field in ("id", "verdict", "doubt"):
        assert [getattr(verdict, field) for verdict in actual] == [v[field] for v in expected]
    # One bfloat16 step of a logit near 12 is 0.0625, and kernels differ between processors.
    tolerance = 0.15 if "bfloat16" in rule_path else 1e-3
    margins = [verdict.margin for verdict in actual]
    assert margins == pytest.approx([verdict["margin"] for verdict in expected], abs=tolerance)
    if "bfloat16" not in rule_path:
        probabilities = [verdict.probability for verdict in actual]
        assert probabilities == pytest.approx([v["probability"] for v in expected], abs=5e-3)


@pytest.mark.parametrize("run_name", CACHED_CALLS)
def test_repeated_call_hits_the_cache_and_keeps_fingerprint_and_columns(run_name):
    run_directory = Path("runs", run_name)
    stored_keys, stored_formats = read_cache_keys(run_directory), read_stored_formats(run_directory)
    assert stored_keys

    with serve_at_fixed_url(run_name) as server:
        CACHED_CALLS[run_name](out=run_directory, progress=False)

    # A bfloat16 run adds the float32 outputs of its precision check, which had no equivalent.
    if "bfloat16" not in run_name:
        assert read_cache_keys(run_directory) == stored_keys
    assert [call.prompt for call in server.generations if "Yes or No?" in call.prompt] == []
    assert_contains(read_stored_formats(run_directory), stored_formats)


def test_analyze_keeps_fingerprint_and_columns():
    yeasayer.analyze("margins.csv", out="new", progress=False)
    assert_contains(read_stored_formats(Path("new")), read_stored_formats(Path("runs/analyze")))


@pytest.mark.parametrize("run_name", ["local-layers", "server-reasoning"])
def test_new_shards_have_the_stored_keys_and_columns(run_name):
    with serve_at_fixed_url(run_name):
        CACHED_CALLS[run_name](out="new", progress=False)
    stored_directory = Path("runs", run_name)
    assert read_cache_keys(Path("new")) == read_cache_keys(stored_directory)
    stored_schema = pl.read_parquet_schema(next(stored_directory.glob("readings/*.parquet")))
    for shard in Path("new").glob("readings/*.parquet"):
        assert_contains(dict(pl.read_parquet_schema(shard)), dict(stored_schema))
