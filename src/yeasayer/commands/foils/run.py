"""The `write_foils` function, which generates minimal foils for the Reasoning-Flow proofs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from yeasayer.backends.factory import ModelSource
from yeasayer.commands.base import BaseResult, create_run_context
from yeasayer.commands.foils.config import FOILS_OPTIONS, FoilsConfig
from yeasayer.commands.foils.inference import generate_foils
from yeasayer.commands.foils.report import build_foils_report
from yeasayer.commands.foils.result import FoilResult
from yeasayer.commands.inputs import create_generative_backend, record_inputs, save_trials
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.configs import DataConfig, ModelConfig
from yeasayer.core.redaction import shorten_path
from yeasayer.core.task import Task, Trial
from yeasayer.reporting.document import Document
from yeasayer.storage.output_paths import check_output_path
from yeasayer.storage.paths import (
    RunDestination,
    get_source_name,
    resolve_run_directory,
    select_variant,
)
from yeasayer.storage.results import check_run_kind
from yeasayer.tables.write import check_writable


class Foils(FoilResult, BaseResult):
    """The result of `write_foils`: every attempt, and the accepted foils as `task`."""

    _task: Task = PrivateAttr()

    @property
    def task(self) -> Task:
        """Each accepted foil and its true conclusion, for `audit`."""
        return self._task

    def build_report(self) -> Document:
        return build_foils_report(self)


@document_options(FOILS_OPTIONS)
def write_foils(
    model: ModelSource,
    *,
    checker: ModelSource | None = None,
    out: str | Path | None = None,
    run: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Foils:
    """Have `model` edit each proof's conclusion so that it no longer follows, and check the edit.

    Args:
        checker: The model that judges entailment and grammar. Default: `model`.
        out: A file for the trials, which `audit` reads.
        run: A run directory, whose cached outputs are reused. If None, nothing is saved.
        options: The model options also apply to `checker`, except `revision`.
    """
    configs = ConfigSet(options, FOILS_OPTIONS)
    model_config, corpus = configs[ModelConfig], configs[DataConfig].corpus
    if out is not None:
        check_writable(out)
        check_output_path(out, [corpus, model, checker], search_runs=False)
    name_parts = [get_source_name(model), "foils"]
    record, key_values = record_inputs(configs), (model_config.server, model_config.revision)
    variant_options = configs.options | {"checker": checker and get_source_name(checker)}
    variant = select_variant(variant_options, ("server", "revision"))
    run_directory = resolve_run_directory(
        run, name_parts, *key_values, record=record, variant=variant
    )
    check_run_kind(run_directory, "foils")
    writer_backend = checker_backend = create_generative_backend(
        model, model_config, "foils", run_directory.memo
    )
    if checker not in (None, model):
        checker_backend = create_generative_backend(
            checker, model_config.replace(revision=None), "foils", run_directory.memo
        )
    context = create_run_context(run_directory, configs, progress)
    result, task = generate_foils(
        writer_backend, checker_backend, corpus, configs[FoilsConfig], context
    )
    foils = Foils(**dict(result))
    task = replace(
        task,
        trials=tuple(map(_shorten_model_paths, task.trials)),
        source_paths=tuple(file.path for file in record.inputs),
    )
    foils._task, foils._record = task, record
    if run is not None:
        foils.save(run_directory.path)
    if out is not None:
        save_trials(task, out)
    return foils


def _shorten_model_paths(trial: Trial) -> Trial:
    columns = trial.fields.keys() & {"written_by", "labelled_by"}
    model_names = {column: shorten_path(trial.fields[column]) for column in columns}
    return replace(trial, fields={**trial.fields, **model_names})
