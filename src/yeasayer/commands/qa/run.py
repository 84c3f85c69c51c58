"""The `qa` function, which compares predictors of the correctness of open answers."""

from functools import partial
from typing import Any

from yeasayer.backends.factory import ModelSource
from yeasayer.commands.base import TableResult, create_run_context
from yeasayer.commands.inputs import create_generative_backend, record_inputs, record_trials
from yeasayer.commands.qa.analysis.pipeline import analyze_answers, build_reply_table
from yeasayer.commands.qa.config import QA_OPTIONS, QaConfig
from yeasayer.commands.qa.inference import answer_questions
from yeasayer.commands.qa.questions import BUILT_IN_QUESTIONS, load_questions
from yeasayer.commands.qa.report import build_qa_report
from yeasayer.commands.qa.result import QaResult
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.configs import (
    ANSWER_KIND_FIELDS,
    SERVER_FIELDS,
    DataConfig,
    InferenceConfig,
    ModelConfig,
)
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

# The options that are part of the base name of a default run directory.
_DIRECTORY_KEY_OPTIONS = ("revision", "format")


class Qa(QaResult, TableResult):
    """The result of `qa`: the fields of `result.json`, and the replies as `table`."""

    def build_report(self) -> Document:
        return build_qa_report(self)


@document_options(QA_OPTIONS)
def qa(
    model: ModelSource,
    questions: object = BUILT_IN_QUESTIONS,
    *,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Qa:
    """Have a model answer open questions, and test whether probes predict its errors best.

    Args:
        model: A hub name, a directory, or a loaded (model, tokenizer) pair.
        questions: A file, hub data set, data frame or list of dicts, or the built-in set.
        out: A run directory, whose cached outputs are reused. If None, nothing is saved.
        progress: Show progress on standard error.
    """
    check_options_unset(
        [name for name in ANSWER_KIND_FIELDS if options.get(name)],
        "with qa, which grades free-text replies. For classes, scores and pairs, use audit",
    )
    configs = ConfigSet(options, QA_OPTIONS)
    qa_config, model_config = configs[QaConfig], configs[ModelConfig]
    check_options_unset(
        model_config.get_options(*SERVER_FIELDS),
        "with qa, which needs hidden states that a server does not return. Use local weights",
    )
    task = load_questions(questions, qa_config, configs[DataConfig])
    name_parts = ["qa", get_source_name(model), get_source_name(questions, task.name)]
    record = record_trials(record_inputs(configs, questions), questions, task)
    key_values = [configs.options.get(name) for name in _DIRECTORY_KEY_OPTIONS]
    variant = select_variant(configs.options, _DIRECTORY_KEY_OPTIONS)
    run_directory = resolve_run_directory(
        out, name_parts, *key_values, record=record, variant=variant
    )
    check_run_kind(run_directory, "qa")

    context = create_run_context(run_directory, configs, progress)
    backend_factory = partial(
        create_generative_backend, model, model_config, "qa", run_directory.memo
    )
    encoder = configs[InferenceConfig].encoder
    qa_outputs = answer_questions(backend_factory, task, qa_config, encoder, context)
    with use_device(context.device):
        result = Qa(**dict(analyze_answers(qa_outputs, context.progress, context.seed)))
    result._table, result._record = build_reply_table(qa_outputs), record
    if out is not None:
        result.save(run_directory.path)
    return result
