"""Load a call's trials and model, and record its input files and configs for its run."""

import filecmp
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from yeasayer.backends.factory import ModelSource, create_backend
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.classifiers import ClassifierBackend
from yeasayer.core.configs import DataConfig, ModelConfig
from yeasayer.core.errors import InputError
from yeasayer.core.files import catch_write_errors, resolve_path
from yeasayer.core.memo import Memo
from yeasayer.core.outputs import Backend, OutputBatch
from yeasayer.core.task import Task
from yeasayer.storage.output_paths import check_output_path, list_paths
from yeasayer.storage.paths import get_source_name
from yeasayer.storage.run_record import InputFile, RunRecord
from yeasayer.tables.write import write_table
from yeasayer.tasks.exported import build_export_table
from yeasayer.tasks.load import BUILT_IN_TASKS, load_task


def load_tracked_task(source: object, config: DataConfig) -> Task:
    """Load a task, and set its `source_paths` so that no output replaces one of its inputs."""
    task = load_task(source, config)
    return replace(task, source_paths=list_input_paths(config.prompt_file, config.corpus, source))


def save_trials(task: Task, path: str | Path) -> None:
    """Write a row for each trial, as JSON Lines, JSON, CSV, TSV or Parquet."""
    check_output_path(path, task.source_paths, search_runs=False)
    table = build_export_table(task)
    # A script may write its trials, audit that file, and be run again.
    if not _has_same_contents(path, table):
        check_output_path(path)
        write_table(table, path)


def _has_same_contents(path: str | Path, table: pl.DataFrame) -> bool:
    if not (target := resolve_path(path)).is_file():
        return False
    with catch_write_errors(target), TemporaryDirectory(prefix="yeasayer-") as directory:
        write_table(table, temporary_path := Path(directory, Path(path).name))
        return filecmp.cmp(temporary_path, target, shallow=False)


def list_input_paths(*sources: object) -> tuple[str, ...]:
    """Return the absolute paths among `sources`, and the `source_paths` of each `Task`."""
    values: list[object] = []
    for source in sources:
        if isinstance(source, Task):
            values += source.source_paths
        elif not (isinstance(source, str) and source in BUILT_IN_TASKS):
            values.append(source)
    return tuple(dict.fromkeys(map(str, list_paths(values))))


def record_inputs(configs: ConfigSet, *sources: object) -> RunRecord:
    """Return a new run's record: its configs, and the digest of each of its input files."""
    file_options = map(configs.options.get, ("prompt_file", "corpus", "chat_template"))
    paths = list_input_paths(*file_options, *sources)
    inputs = tuple(map(InputFile.from_path, paths))
    return record_configs(RunRecord(inputs=inputs), configs)


def record_configs(
    record: RunRecord, configs: ConfigSet, exclude: Collection[str] = ()
) -> RunRecord:
    """Return `record` with its configs updated from `configs`, except for the keys in `exclude`."""
    updates = {key: values for key, values in configs.to_dict().items() if key not in exclude}
    stored_configs = record.configs | serialize_options(updates)
    return record.model_copy(update={"configs": stored_configs})


def record_trials(
    record: RunRecord, source: object, task: Task, outputs: OutputBatch | None = None
) -> RunRecord:
    """Return `record` with a digest of the loaded data, if `source` is a pipe or a data set.

    The contents of such a source can change, and it has no regular file to hash.
    """
    if (
        not isinstance(source, str | Path)
        or source in BUILT_IN_TASKS
        or resolve_path(source).is_file()
    ):
        return record
    digest = hashlib.sha256(b"" if outputs is None else outputs.table.write_ndjson().encode())
    for trial in task.trials:
        digest.update(json.dumps([trial.id, trial.group, trial.label, dict(trial.fields)]).encode())
    return record.model_copy(update={"trials_sha256": digest.hexdigest()})


def serialize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` as JSON values, for a `RunRecord`."""
    return dict(json.loads(json.dumps(options, default=str)))


def create_generative_backend(
    model: ModelSource, config: ModelConfig, command: str, memo: Memo | None
) -> Backend:
    """Return the backend, or raise `InputError` that names `command` if `model` is a classifier."""
    backend = create_backend(model, config, memo)
    if isinstance(backend, ClassifierBackend):
        raise InputError(
            f"{command} needs a model that generates text, and {str(get_source_name(model))!r} is "
            "a sequence classifier. Use audit."
        )
    return backend
