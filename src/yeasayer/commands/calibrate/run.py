"""Fit a threshold without labels."""

from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from yeasayer.backends.factory import ModelSource, create_backend
from yeasayer.commands.base import BaseResult, create_progress
from yeasayer.commands.calibrate.analysis import check_row_count, fit_centering_threshold
from yeasayer.commands.calibrate.config import CALIBRATE_OPTIONS, CalibrateConfig
from yeasayer.commands.calibrate.report import build_calibration_report
from yeasayer.commands.calibrate.result import CalibrateResult
from yeasayer.commands.inputs import record_inputs, record_trials
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.collection import Collection, InferenceSettings
from yeasayer.core.configs import DataConfig, InferenceConfig, ModelConfig
from yeasayer.core.options import check_options_unset
from yeasayer.inference.collection import collect_outputs
from yeasayer.logs.importer import import_outputs
from yeasayer.repairs.prompt_calibrators import get_required_margins
from yeasayer.repairs.rule_file import ThresholdFile
from yeasayer.repairs.rule_io import record_models, serialize_threshold
from yeasayer.reporting.document import Document
from yeasayer.storage.paths import RunDestination, resolve_run_directory, select_variant
from yeasayer.storage.results import check_run_kind
from yeasayer.storage.run_context import RunContext
from yeasayer.tasks.load import load_task
from yeasayer.tasks.options import check_two_answers


class Calibration(CalibrateResult, BaseResult):
    """A threshold that predicts true for a known fraction of the rows."""

    _threshold_file: ThresholdFile = PrivateAttr()
    _margin_column: str | None = PrivateAttr(None)

    def build_report(self) -> Document:
        return build_calibration_report(self)

    def _serialize_files(self) -> dict[str, bytes]:
        rule_file = self._threshold_file.model_copy(update={"margin_column": self._margin_column})
        return super()._serialize_files() | serialize_threshold(rule_file)


@document_options(CALIBRATE_OPTIONS)
def calibrate(
    model: ModelSource | None,
    rows: object,
    *,
    base_rate: float,
    out: RunDestination = None,
    progress: bool = True,
    **options: Any,
) -> Calibration:
    """Fit a threshold to unlabelled rows, of which the fraction `base_rate` is true.

    Args:
        model: As for `audit`, or None if `rows` is a table or log that holds the margins.
        rows: Anything that `load_task` takes. Labels are not needed, and not used.
        out: A run directory, whose cached outputs are reused.
    """
    configs = ConfigSet({**options, "base_rate": base_rate, "labelled": False}, CALIBRATE_OPTIONS)
    data_config, model_config = configs[DataConfig], configs[ModelConfig]
    base_rate = configs[CalibrateConfig].base_rate
    model_options = model_config.get_options() | configs[InferenceConfig].get_options()
    check_two_answers(data_config, "calibrate")
    if model is None:
        check_options_unset(model_options, "without a model")
        task, outputs = import_outputs(rows, data_config)
    else:
        task, outputs = load_task(rows, data_config), None
    check_two_answers(data_config, "calibrate", task)
    name_parts = [part for part in (model, rows) if isinstance(part, str | Path)]
    record = record_trials(record_inputs(configs, rows), rows, task, outputs)
    settings = data_config.get_options(), model_config.server
    variant = select_variant(model_options, ["server"])
    run_directory = resolve_run_directory(
        out, [*name_parts, "calibrate"], *settings, record=record, variant=variant
    )
    check_run_kind(run_directory, "calibrate")
    if outputs is not None:
        collection = Collection(task, outputs, InferenceSettings(source={}))
    else:
        assert model is not None
        check_row_count(len(task.trials), base_rate)
        context = RunContext(
            run_directory, create_progress(progress), device=model_config.local_device
        )
        inference_config = configs[InferenceConfig].replace(states=False)
        backend = create_backend(model, model_config, context.directory.memo)
        collection = collect_outputs(backend, task, inference_config, context, needs_text=False)
    threshold_file = fit_centering_threshold(collection, base_rate)
    result = Calibration(
        model=threshold_file.model.name if threshold_file.model else None,
        task=collection.task.name,
        base_rate=base_rate,
        threshold=threshold_file.threshold,
        rows=threshold_file.margins.rows,
        true_rows=int((get_required_margins(collection.outputs) > threshold_file.threshold).sum()),
        notes=[*filter(None, [collection.setup.preflight]), *collection.task.notes],
    )
    result._threshold_file, result._record = (
        threshold_file,
        record_models(record, collection.setup),
    )
    result._margin_column = data_config.margin_column
    if out is not None:
        result.save(run_directory.path)
    return result
