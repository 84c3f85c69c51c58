"""Collect, analyze and audit."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from yeasayer.backends.factory import ModelSource, create_backend
from yeasayer.commands.audit.analysis import pipeline
from yeasayer.commands.audit.analysis.fold_seed import replace_fold_seed
from yeasayer.commands.audit.analysis.measures import add_measures
from yeasayer.commands.audit.analysis.option_checks import check_analysis_options
from yeasayer.commands.audit.audit_result import Audit as Audit
from yeasayer.commands.audit.config import (
    ANALYZE_OPTIONS,
    AUDIT_OPTIONS,
    COLLECT_OPTIONS,
    REPEATED_OPTIONS,
    GateConfig,
    ImportConfig,
)
from yeasayer.commands.audit.gate import find_gate_failure
from yeasayer.commands.audit.imported_controls import run_imported_controls
from yeasayer.commands.audit.stored_run import (
    amend_collection,
    import_collection,
    load_stored_options,
    load_stored_outputs,
    record_import,
)
from yeasayer.commands.audit.test_input import load_test_task
from yeasayer.commands.base import cache_stage, create_progress, create_run_context
from yeasayer.commands.inputs import (
    load_tracked_task,
    record_configs,
    record_inputs,
    record_trials,
    serialize_options,
)
from yeasayer.core.base_config import ConfigSet, collect_fields, document_options
from yeasayer.core.collection import Collection
from yeasayer.core.configs import (
    PROMPT_FIELDS,
    AnalysisConfig,
    DataConfig,
    InferenceConfig,
    ModelConfig,
)
from yeasayer.core.methods import resolve_methods
from yeasayer.core.workers import keep_workers
from yeasayer.evaluation.plan import get_labels
from yeasayer.inference import collection as inference
from yeasayer.inference.test_set import collect_test_outputs
from yeasayer.probes.device import use_device
from yeasayer.repairs.rule_io import has_edited_threshold, record_models
from yeasayer.storage.paths import (
    DefaultDirectory,
    RunDestination,
    get_source_name,
    resolve_run_directory,
    select_variant,
)
from yeasayer.storage.results import check_run_kind
from yeasayer.storage.run_context import RunContext
from yeasayer.storage.run_directory import THRESHOLD_FILENAME, RunDirectory
from yeasayer.storage.run_record import RunRecord, read_run_record
from yeasayer.tasks.options import check_two_answers

# These change the main requests, and are hashed in this order into the default directory's name.
_DIRECTORY_KEY_OPTIONS = (
    *("server", "revision", "dtype", "format", "shots", "reason", "reason_tokens"),
    *("sheet", "split", "label", "positive", "drop", "merge", "expanded", "corpus", "keep_invalid"),
)
_FOLD_SEED_KEY = "fold_seed"
_REPEATED_FIELDS = collect_fields(REPEATED_OPTIONS)


@document_options(COLLECT_OPTIONS)
def collect(
    model: ModelSource,
    task: object,
    *,
    test: object = None,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Collection:
    """Run inference on a task, and return the outputs for `analyze`.

    Args:
        model: A hub name, a directory, a name on `server`, or a loaded (model, tokenizer) pair.
        task: Anything that `load_task` takes.
        test: A source like `task`, on which fitted rules are scored.
        out: A run directory, whose cached outputs are reused. With None, nothing is saved.
        progress: Show progress on standard error.
    """
    configs = ConfigSet(options, COLLECT_OPTIONS)
    collection, context, record = _run_collection(
        model, task, test, out, progress, configs, needs_labels=False
    )
    if out is not None:
        # Reopen it without its related runs, so that outputs reused from them are copied into it.
        RunDirectory(context.directory.path).save({}, collection, record)
    return collection


@document_options(ANALYZE_OPTIONS)
def analyze(
    source: object,
    *,
    states: object = None,
    labels: object = None,
    test: object = None,
    test_states: object = None,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Audit:
    """Analyze a collection, a run directory, a log, or a table of margins or replies.

    Args:
        source: A `Collection`, a path, or a data frame. A run is analyzed with its stored
            options, which `options` override.
        states: For a table or log: a .npy file or an array of (trials, layers, dimensions).
        labels: For OpenAI batch output: a table of labels by `custom_id`.
        test: For a table or log: another one, on which fitted rules are scored.
        test_states: The `states` of `test`.
        out: The run directory in which to save the result.
    """
    attachments = ImportConfig(
        states=states, labels=labels, test=test, test_states=test_states
    ).get_options()
    if isinstance(source, str | Path) and Path(source).expanduser().is_dir():
        return _analyze_stored_run(
            RunDirectory.from_existing(str(source)), out, progress, options, attachments
        )
    configs = ConfigSet(options, ANALYZE_OPTIONS)
    data_config = configs[DataConfig]
    if isinstance(source, Collection):
        collection = amend_collection(source, data_config, attachments)
        record = record_inputs(configs, source.task, source.test and source.test.task)
    else:
        collection = import_collection(source, data_config, states, labels, test, test_states)
        record = record_import({"source": source, **attachments}, data_config)
        record = record_trials(record, source, collection.task, collection.outputs)
        record = record_configs(record, configs, exclude=["inference"])
    name_parts = [get_source_name(source, collection.task.name)]
    attachment_paths = [
        path for path in (states, labels, test, test_states) if isinstance(path, str | Path)
    ]
    run_directory = resolve_run_directory(
        out, name_parts, data_config.get_options(), attachment_paths, record=record
    )
    context = RunContext(run_directory, create_progress(progress))
    collection, record = run_imported_controls(
        collection, record, configs[InferenceConfig], context.progress
    )
    result = _run_analysis(collection, record, configs, context)
    if out is not None:
        result.save(run_directory.path)
    return result


@document_options(AUDIT_OPTIONS)
def audit(
    model: ModelSource,
    task: object,
    *,
    test: object = None,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Audit:
    """Find where a model loses accuracy on a task: `collect`, then `analyze`."""
    configs = ConfigSet(options, AUDIT_OPTIONS)
    collection, context, record = _run_collection(
        model, task, test, out, progress, configs, needs_labels=True
    )
    result = _run_analysis(collection, record, configs, context)
    result._api_key_env = configs[ModelConfig].api_key_env
    if out is not None:
        result.save(context.directory.path)
    return result


def _run_collection(
    model: ModelSource,
    source: object,
    test: object,
    out: RunDestination,
    show_progress: bool,
    configs: ConfigSet,
    *,
    needs_labels: bool,
) -> tuple[Collection, RunContext, RunRecord]:
    if has_methods := bool(resolve_methods(configs[InferenceConfig].methods)):
        check_two_answers(configs[DataConfig], "--methods")
    task = load_tracked_task(source, configs[DataConfig])
    if has_methods:
        check_two_answers(configs[DataConfig], "--methods", task)
    if needs_labels:
        get_labels(task)
        check_analysis_options(task, configs[AnalysisConfig])
    test_task = None if test is None else load_test_task(task, source, test, configs[DataConfig])
    name_parts = [get_source_name(model), get_source_name(source, task.name)]
    record = record_trials(record_inputs(configs, task, test_task), source, task)
    settings = task.prompt, [configs.options.get(name) for name in _DIRECTORY_KEY_OPTIONS]
    non_data_fields = (*InferenceConfig.model_fields, *_REPEATED_FIELDS)
    variant = select_variant(
        configs.options, (*_DIRECTORY_KEY_OPTIONS, *PROMPT_FIELDS, *non_data_fields)
    )
    run_directory = resolve_run_directory(
        out, name_parts, *settings, record=record, variant=variant
    )
    check_run_kind(run_directory, "audit")
    context = create_run_context(run_directory, configs, show_progress)
    backend = create_backend(model, configs[ModelConfig], run_directory.memo)
    config = configs[InferenceConfig]
    with keep_workers(backend):
        collection = inference.collect_outputs(backend, task, config, context)
        if test_task is not None:
            test_collection = collect_test_outputs(backend, collection, test_task, config, context)
            collection = replace(collection, test=test_collection)
    return collection, context, record


def _analyze_stored_run(
    run_directory: RunDirectory,
    out: RunDestination,
    show_progress: bool,
    options: dict[str, Any],
    attachments: dict[str, object],
) -> Audit:
    """Analyze a stored run with its stored options, which `options` override."""
    record = read_run_record(run_directory.path) or RunRecord()
    stored_options = load_stored_options(run_directory, record)
    repeated_options = {
        name: value for name, value in stored_options.items() if name in _REPEATED_FIELDS
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    configs = ConfigSet(options | repeated_options | overrides, ANALYZE_OPTIONS)
    data_config = configs[DataConfig]
    collection, record = load_stored_outputs(
        run_directory, record, data_config.replace(seed=None), attachments
    )
    if "seed" in overrides:
        # The stored `seed` still selects the rows of --limit.
        record_options = (record.options or {}) | {_FOLD_SEED_KEY: data_config.seed}
        record = record.model_copy(update={"options": record_options})
    output_directory = run_directory if isinstance(out, DefaultDirectory) else RunDirectory(out)
    record = record_configs(record, configs, exclude=["data", "inference"])
    context = RunContext(output_directory, create_progress(show_progress))
    collection, record = run_imported_controls(
        collection, record, configs[InferenceConfig], context.progress
    )
    result = _run_analysis(collection, record, configs, context)
    if out is not None:
        is_repeat = output_directory.path.resolve() == run_directory.path.resolve() and all(
            stored_options.get(name) == value
            for name, value in configs[AnalysisConfig].get_options().items()
        )
        is_edited = is_repeat and has_edited_threshold(run_directory.path)
        result._save(output_directory.path, [THRESHOLD_FILENAME] if is_edited else [])
        if is_edited:
            logging.getLogger(__name__).warning(f"The edited {THRESHOLD_FILENAME} stays in use.")
    return result


def _run_analysis(
    collection: Collection, record: RunRecord, configs: ConfigSet, context: RunContext
) -> Audit:
    stored_options: dict[str, Any] = dict(record.options or {})
    if resolve_methods(configs[AnalysisConfig].methods):
        check_two_answers(configs[DataConfig], "--methods", collection.task)
    reseeded_collection = replace_fold_seed(collection, stored_options.get(_FOLD_SEED_KEY))
    with use_device(context.device), cache_stage(context.directory, "probes", context.device):
        analysis = pipeline.analyze_collection(
            reseeded_collection, context.progress, configs[AnalysisConfig]
        )
        # The run keeps its outputs as they were collected.
        analysis, test_table = add_measures(replace(analysis, collection=collection))
    result = Audit(**dict(analysis.result))
    result._test_table = test_table
    result._analysis, result._table = analysis, analysis.trial_table
    stored_options |= configs[AnalysisConfig].get_options() | configs[GateConfig].get_options()
    if "methods" in stored_options:
        # A user's estimator object cannot be stored, so only built-in methods are repeated.
        methods = resolve_methods(stored_options["methods"])
        stored_options["methods"] = [
            name for name, estimator in methods.items() if estimator is None
        ]
    update = {
        "options": serialize_options(stored_options),
        "gate_failure": find_gate_failure(result, configs[GateConfig]),
    }
    result._record = record_models(record, collection.setup).model_copy(update=update)
    return result
