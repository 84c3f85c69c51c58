"""A run's saved files when they are corrupt, partly written, or read between two saves."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.damage import DAMAGES
from support.errors import expect_error

import yeasayer
from yeasayer.core.errors import InputError
from yeasayer.core.files import write_text
from yeasayer.core.outputs import LAST_INPUT
from yeasayer.repairs.rule_io import read_probe, read_threshold
from yeasayer.storage.results import read_trials
from yeasayer.storage.run_directory import (
    COLLECTION_FILENAME,
    DERIVED_FILENAMES,
    MANIFEST_FILENAME,
    PROBE_FILENAME,
    RESULT_FILENAME,
    THRESHOLD_FILENAME,
    TRIALS_FILENAME,
    RunDirectory,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"
FILES = {
    name: (FIXTURE_DIRECTORY / name).read_bytes()
    for name in (RESULT_FILENAME, TRIALS_FILENAME, THRESHOLD_FILENAME, PROBE_FILENAME)
}
LOADERS = {
    RESULT_FILENAME: yeasayer.load_result,
    TRIALS_FILENAME: lambda run_directory: read_trials(RunDirectory(run_directory)),
    PROBE_FILENAME: lambda run_directory: read_probe(run_directory / PROBE_FILENAME),
    COLLECTION_FILENAME: lambda run_directory: RunDirectory(run_directory).load_collection(),
}
parametrize_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


def save_run(run_directory, files=FILES, seed=0):
    collection = RunDirectory(FIXTURE_DIRECTORY).load_collection()
    settings = collection.setup.model_copy(update={"seed": seed})
    RunDirectory(run_directory).save(files, replace(collection, setup=settings))
    return run_directory


def read_saved_files(run_directory):
    return {
        name: (run_directory / name).read_bytes()
        for name in (COLLECTION_FILENAME, *DERIVED_FILENAMES)
        if (run_directory / name).exists()
    }


@pytest.fixture(name="run_directory")
def make_run_directory(tmp_path):
    return save_run(tmp_path / "run")


@parametrize_damage
@pytest.mark.parametrize("name", LOADERS)
def test_load_rejects_corrupt_file_until_it_is_saved_again(run_directory, name, damage):
    damage(run_directory / name)
    with pytest.raises(InputError):
        LOADERS[name](run_directory)
    LOADERS[name](save_run(run_directory))


def test_analyze_rejects_collection_with_flipped_label(run_directory):
    collection_path = run_directory / COLLECTION_FILENAME
    collection_path.write_text(
        collection_path.read_text().replace('"label":true', '"label":false', 1)
    )
    with expect_error(COLLECTION_FILENAME):
        yeasayer.analyze(run_directory, progress=False)


def test_read_threshold_warns_when_file_was_edited(run_directory, caplog):
    rule_file = read_threshold(run_directory / THRESHOLD_FILENAME)
    assert not caplog.text
    (run_directory / THRESHOLD_FILENAME).write_text(
        json.dumps(rule_file.model_dump() | {"threshold": 1.5})
    )
    assert read_threshold(run_directory / THRESHOLD_FILENAME).threshold == 1.5
    [warning] = caplog.records
    assert (warning.levelname, THRESHOLD_FILENAME in warning.getMessage()) == ("WARNING", True)


@parametrize_damage
def test_outputs_load_when_manifest_is_corrupt(run_directory, damage):
    margins = RunDirectory(run_directory).load_collection().outputs.margins
    damage(run_directory / MANIFEST_FILENAME)
    assert (
        RunDirectory.from_existing(run_directory).load_collection().outputs.margins == margins
    ).all()
    assert json.loads((save_run(run_directory) / MANIFEST_FILENAME).read_text())[
        "files"
    ].keys() == {
        COLLECTION_FILENAME,
        *FILES,
    }


def test_run_directory_rejects_foreign_file_with_manifest_name(tmp_path):
    (tmp_path / MANIFEST_FILENAME).write_bytes(FILES[RESULT_FILENAME])
    with expect_error(MANIFEST_FILENAME, parameter="out"):
        RunDirectory(tmp_path)


@parametrize_damage
def test_hidden_states_raise_when_shard_is_corrupted_after_loading(run_directory, damage):
    states = RunDirectory(run_directory).load_collection().outputs.states[LAST_INPUT]
    states.get_layer(0)
    [path] = run_directory.glob("readings/*.safetensors")
    damage(path)
    # Some file systems have timestamps too coarse to distinguish this change from the save.
    while (
        path.exists()
        and path.stat().st_ctime_ns <= (run_directory / RESULT_FILENAME).stat().st_ctime_ns
    ):
        path.touch()
    with expect_error(path.name):
        states.get_layer(0)


@pytest.mark.parametrize("seed", [0, 1], ids=["same outputs", "other outputs"])
def test_save_never_mixes_files_of_two_runs(run_directory, monkeypatch, seed):
    new_files = {name: content + b" " for name, content in FILES.items() if name != PROBE_FILENAME}
    old_files, expected_files = (
        read_saved_files(run_directory),
        read_saved_files(save_run(run_directory.with_name("new"), new_files, seed)),
    )
    snapshots = []

    def snapshot_after(operation):
        def call_and_snapshot(*arguments, **options):
            operation(*arguments, **options)
            snapshots.append(
                shutil.copytree(run_directory, run_directory.with_name(str(len(snapshots))))
            )

        return call_and_snapshot

    with monkeypatch.context() as patch:
        for operation in ("replace", "unlink"):
            patch.setattr(Path, operation, snapshot_after(getattr(Path, operation)))
        save_run(run_directory, new_files, seed)
    assert len(snapshots) > len(old_files)
    for snapshot in snapshots:
        snapshot_files = read_saved_files(snapshot)
        assert (
            snapshot_files.items() <= old_files.items()
            or snapshot_files.items() <= expected_files.items()
        )
        assert (
            snapshot_files in (old_files, expected_files) or RESULT_FILENAME not in snapshot_files
        )
        assert COLLECTION_FILENAME in snapshot_files or seed
        assert {
            name: RunDirectory(snapshot).read_file(name) for name in snapshot_files
        } == snapshot_files
        assert read_saved_files(save_run(snapshot, new_files, seed)) == expected_files
        assert not [*snapshot.rglob("*.partial*")]


def test_load_collection_raises_when_run_is_saved_again_after_opening(run_directory):
    opened_directory = RunDirectory(run_directory)
    opened_directory.read_file(RESULT_FILENAME)
    save_run(run_directory, seed=1)
    with expect_error(COLLECTION_FILENAME):
        opened_directory.load_collection()


def test_write_text_removes_only_abandoned_partial_files(tmp_path):
    abandoned, active = (tmp_path / f".{digit * 16}.partial.csv" for digit in "01")
    for path in (abandoned, active, user_file := tmp_path / ".notes.partial.csv"):
        path.touch()
    for path in (abandoned, user_file):
        os.utime(path, (0, 0))
    write_text(output_path := tmp_path / "verdicts.csv", "")
    assert {*tmp_path.iterdir()} == {active, user_file, output_path}
