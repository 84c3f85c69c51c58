import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.core.errors import ResourceError
from yeasayer.core.outputs import LAST_INPUT, RequestOutput
from yeasayer.storage.run_directory import RESULT_FILENAME, THRESHOLD_FILENAME, RunDirectory


def make_cache_entry(number):
    states = np.arange(6, dtype=np.float32).reshape(3, 2) + number
    return str(number), RequestOutput(-number, 0.0, text=f"é{number}", arrays={LAST_INPUT: states})


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1), min_size=1, max_size=4), st.data())
def test_cache_returns_outputs_in_key_order(shards, data):
    directory = RunDirectory()
    for shard in shards:
        directory.output_cache.add([make_cache_entry(number) for number in shard])
    stored = [number for shard in shards for number in shard]
    requested = data.draw(st.lists(st.sampled_from(stored), min_size=1))
    outputs = RunDirectory(directory.path).output_cache.get([str(number) for number in requested])
    assert outputs.margins.tolist() == [-number for number in requested]
    assert outputs.texts == [f"é{number}" for number in requested]
    assert outputs.states[LAST_INPUT].shape == (len(requested), 3, 2)
    assert outputs.states[LAST_INPUT].get_layer(2).tolist() == [
        [number + 4, number + 5] for number in requested
    ]


@pytest.mark.parametrize("suffix", ["parquet", "safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7f"),
    ],
    ids=["deleted", "truncated", "altered"],
)
def test_cache_ignores_and_replaces_damaged_shard(tmp_path, suffix, damage):
    RunDirectory(tmp_path).output_cache.add([make_cache_entry(1)])
    [path] = tmp_path.glob(f"readings/*.{suffix}")
    RunDirectory(tmp_path).output_cache.add([make_cache_entry(2)])
    damage(path)
    cache = RunDirectory(tmp_path).output_cache
    assert ("1" in cache, "2" in cache) == (False, True)
    with expect_error("1 cached", tmp_path / "readings"):
        cache.get(["1", "2"])
    cache.add([make_cache_entry(1)])
    assert cache.get(["1"]).states[LAST_INPUT].get_layer(0).tolist() == [[1, 2]]


def test_run_directory_rejects_unrelated_files(tmp_path):
    (tmp_path / RESULT_FILENAME).write_text("mine")
    with expect_error(repr(RESULT_FILENAME), parameter="out"):
        RunDirectory(tmp_path)
    with expect_error(repr(str(tmp_path / RESULT_FILENAME)), parameter="out"):
        RunDirectory(tmp_path / RESULT_FILENAME)


def test_run_directory_rejects_newer_format(tmp_path):
    (tmp_path / "yeasayer.json").write_text(json.dumps({"format": 2}))
    with expect_error("version 2"):
        RunDirectory(tmp_path)


def test_save_removes_stale_threshold(tmp_path):
    RunDirectory(tmp_path).save({RESULT_FILENAME: b"1", THRESHOLD_FILENAME: b"1"})
    RunDirectory(tmp_path).save({RESULT_FILENAME: b"2"})
    assert (tmp_path / RESULT_FILENAME).read_bytes() == b"2"
    assert not (tmp_path / THRESHOLD_FILENAME).exists()


def test_save_keeps_previous_files_when_write_fails(tmp_path, monkeypatch):
    directory = RunDirectory(tmp_path)
    directory.save({RESULT_FILENAME: b"old", THRESHOLD_FILENAME: b"old"})
    write_bytes = type(tmp_path).write_bytes

    def write_or_fail(path, content):
        if content == b"too large":
            raise OSError(28, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(type(tmp_path), "write_bytes", write_or_fail)
    with expect_error("No space left on device"):
        directory.save({RESULT_FILENAME: b"new", THRESHOLD_FILENAME: b"too large"})
    assert {path.read_bytes() for path in tmp_path.glob("[rt]*.json")} == {b"old"}
    assert not list(tmp_path.glob("*partial*"))


def test_initialize_directory_raises_when_disk_is_too_small(tmp_path):
    with expect_error("1.0 EB", parameter="out", error_class=ResourceError):
        RunDirectory(tmp_path).initialize_directory(10**18)
