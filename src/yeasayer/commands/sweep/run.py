"""Run a prompt sweep."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from yeasayer.backends.factory import ModelSource
from yeasayer.commands.base import TableResult, create_run_context
from yeasayer.commands.inputs import create_generative_backend, record_inputs, record_trials
from yeasayer.commands.sweep.analysis.metrics import analyze_sweep, build_sweep_table
from yeasayer.commands.sweep.audit_command import build_audit_command
from yeasayer.commands.sweep.config import SWEEP_OPTIONS, SweepConfig
from yeasayer.commands.sweep.grid import load_grid
from yeasayer.commands.sweep.grid_file import GridFile
from yeasayer.commands.sweep.inference import run_grid_inference
from yeasayer.commands.sweep.report.document import build_sweep_report, format_recommended_command
from yeasayer.commands.sweep.result import SweepResult
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.configs import PROMPT_FIELDS, AnalysisConfig, DataConfig, ModelConfig
from yeasayer.core.errors import InputError, format_values
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.reporting.document import Document
from yeasayer.storage.paths import (
    RunDestination,
    get_source_name,
    resolve_run_directory,
    select_variant,
)
from yeasayer.storage.results import check_run_kind

# Options that change the requests, and so select the default run directory. The others only
# change how many of the requests are run.
_DIRECTORY_KEY_OPTIONS = ("server", "revision", "format")


class Sweep(SweepResult, TableResult):
    """The fields of `result.json` as attributes, with the margins behind them."""

    def build_report(self) -> Document:
        return build_sweep_report(self)

    def summary(self, *, color: bool = False, width: int = 100, verbose: bool = False) -> str:
        summary = super().summary(color=color, width=width, verbose=verbose)
        return summary + format_recommended_command(self)


@document_options(SWEEP_OPTIONS)
def sweep(
    models: ModelSource | Sequence[ModelSource],
    task: object,
    *,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Run a task under many prompts, measure the effect of the wording, and select a prompt.

    Args:
        models: A model as `audit` accepts it, or a list of them.
        task: Any source that `load_task` accepts.
        out: A run directory, whose cached outputs are reused. If None, nothing is saved.
        progress: Show progress on standard error.
    """
    configs = ConfigSet(options, SWEEP_OPTIONS)
    data_config, grid_path = configs[DataConfig], configs[SweepConfig].grid
    models_by_name = _index_models_by_name(models)
    grid_file = (
        GridFile() if grid_path is None else GridFile.from_toml(Path(grid_path).expanduser())
    )
    loaded_task, configurations = load_grid(task, grid_file, data_config)
    evaluation_plan = EvaluationPlan.from_task(
        loaded_task, data_config.seed, configs[AnalysisConfig].intervals
    )
    if not evaluation_plan.can_fit:
        raise InputError(
            "A sweep cross-validates thresholds by group, so each label must occur in at least 2 "
            "groups. Add trials, or use another --group."
        )
    name_parts = ["sweep", next(iter(models_by_name)), get_source_name(task, loaded_task.name)]
    record = record_inputs(configs, task, grid_path)
    settings = (
        [*models_by_name],
        configurations,
        [configs.options.get(name) for name in _DIRECTORY_KEY_OPTIONS],
    )
    record = record_trials(record, task, loaded_task)
    variant = select_variant(
        configs.options, (*_DIRECTORY_KEY_OPTIONS, *PROMPT_FIELDS, "intervals", "grid")
    )
    run_directory = resolve_run_directory(
        out, name_parts, *settings, record=record, variant=variant
    )
    check_run_kind(run_directory, "sweep")

    context, model_config = (
        create_run_context(run_directory, configs, progress),
        configs[ModelConfig],
    )
    backend_factories = {
        name: partial(create_generative_backend, model, model_config, "sweep", run_directory.memo)
        for name, model in models_by_name.items()
    }
    sweep_outputs = run_grid_inference(
        backend_factories, loaded_task, configurations, configs[SweepConfig], context
    )
    prompts = {configuration.name: configuration.prompt for configuration in configurations}
    is_chat = {
        model_outputs.model: model_outputs.source.get("format") != "completion"
        for model_outputs in sweep_outputs
    }

    def build_command(model: str, configuration: str) -> str:
        return build_audit_command(
            model, task, loaded_task, prompts[configuration], configs, is_chat[model]
        )

    analysis = analyze_sweep(
        loaded_task, evaluation_plan, configurations, sweep_outputs, context.progress, build_command
    )
    result = Sweep(**dict(analysis))
    result._table, result._record = build_sweep_table(loaded_task, sweep_outputs), record
    if out is not None:
        result.save(run_directory.path)
    return result


def _index_models_by_name(models: ModelSource | Sequence[ModelSource]) -> dict[str, ModelSource]:
    is_pair = isinstance(models, tuple) and any(
        not isinstance(part, str | Path | tuple) for part in models
    )
    is_sequence = isinstance(models, list | tuple) and not is_pair
    model_list = [*cast(Sequence[ModelSource], models if is_sequence else [models])]
    if not model_list:
        raise InputError("`models` must contain at least 1 model; got 0.")
    names = [
        str(model)
        if isinstance(model, str | Path)
        else f"MODEL{number if len(model_list) > 1 else ''}"
        for number, model in enumerate(model_list, 1)
    ]
    if duplicates := {name for name in names if names.count(name) > 1}:
        raise InputError(
            f"`models` contains {format_values(duplicates)} more than once. Remove duplicates."
        )
    return dict(zip(names, model_list, strict=True))
