"""The `steer` function, which measures the effects of activation steering."""

from typing import Any

from yeasayer.backends.factory import ModelSource
from yeasayer.commands.base import TableResult, create_run_context
from yeasayer.commands.inputs import create_generative_backend, record_inputs, record_trials
from yeasayer.commands.steer.analysis.effects import analyze_steering, build_steering_table
from yeasayer.commands.steer.analysis.split import split_task
from yeasayer.commands.steer.config import STEER_OPTIONS, SteerConfig
from yeasayer.commands.steer.inference import run_steering
from yeasayer.commands.steer.report import build_steering_report
from yeasayer.commands.steer.result import SteerResult
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.configs import (
    PROMPT_FIELDS,
    SERVER_FIELDS,
    AnalysisConfig,
    DataConfig,
    ModelConfig,
)
from yeasayer.core.errors import InputError
from yeasayer.core.options import check_options_unset
from yeasayer.probes.device import use_device
from yeasayer.reporting.document import Document
from yeasayer.storage.paths import (
    RunDestination,
    get_source_name,
    resolve_run_directory,
    select_variant,
)
from yeasayer.storage.results import check_run_kind
from yeasayer.tasks.load import load_task
from yeasayer.tasks.options import check_two_answers

# The options in the base name of a default run directory. They change the requests' content,
# whereas the other options change only the number of requests.
_DIRECTORY_KEY_OPTIONS = ("revision", "format", "layer")


class Steer(SteerResult, TableResult):
    """The result of `steer`: the fields of `result.json`, and the margins as `table`."""

    def build_report(self) -> Document:
        return build_steering_report(self)


@document_options(STEER_OPTIONS)
def steer(
    model: ModelSource,
    task: object,
    *,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Steer:
    """Add directions to a model's activations, and test whether they do more than a threshold.

    Args:
        model: A hub name, a directory, or a loaded (model, tokenizer) pair.
        task: Any input of `load_task`.
        out: A run directory, whose cached outputs are reused. If None, nothing is saved.
        progress: Show progress on standard error.
        options: `directions` and `strengths` may be lists.
    """
    configs = ConfigSet(options, STEER_OPTIONS)
    check_options_unset(
        configs[ModelConfig].get_options(*SERVER_FIELDS),
        "to steer: a server does not support activation edits. Use local weights",
    )
    check_two_answers(configs[DataConfig], "steer")
    loaded_task = load_task(task, configs[DataConfig])
    check_two_answers(configs[DataConfig], "steer", loaded_task)
    if (position := loaded_task.prompt.verdict_position) is not None:
        raise InputError(
            "--verdict-field and --verdict-after cannot be used to steer, which edits the "
            f"activations of the reply's first token; the verdict is {position.describe()}. Use a "
            "prompt that asks for the verdict first."
        )
    data_splits = split_task(
        loaded_task, configs[DataConfig].seed, configs[AnalysisConfig].intervals
    )
    name_parts = ["steer", get_source_name(model), get_source_name(task, loaded_task.name)]
    key_values = [configs.options.get(name) for name in _DIRECTORY_KEY_OPTIONS]
    record = record_trials(record_inputs(configs, task), task, loaded_task)
    variant = select_variant(
        configs.options, (*_DIRECTORY_KEY_OPTIONS, *PROMPT_FIELDS, "intervals")
    )
    run_directory = resolve_run_directory(
        out, name_parts, loaded_task.prompt, key_values, record=record, variant=variant
    )
    check_run_kind(run_directory, "steering")

    context = create_run_context(run_directory, configs, progress)
    backend = create_generative_backend(model, configs[ModelConfig], "steer", run_directory.memo)
    with use_device(context.device):
        steering_outputs = run_steering(backend, *data_splits, configs[SteerConfig], context)
        result = Steer(**dict(analyze_steering(steering_outputs, context.progress)))
    result._table, result._record = build_steering_table(steering_outputs), record
    if out is not None:
        result.save(run_directory.path)
    return result
