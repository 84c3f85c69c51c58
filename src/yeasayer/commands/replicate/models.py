"""Resolve the models of a replication and count their parameters, without loading weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.huggingface.devices import choose_device, choose_reduced_precision
from yeasayer.backends.huggingface.workload import count_parameters
from yeasayer.commands.replicate.result import PAPER_BASE_MODELS, PAPER_MODELS, ModelInfo
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import TRANSIENT_ERRORS, InputError, format_values
from yeasayer.core.precision import AUTO, FLOAT32

NameOrPath = str | Path
BaseModels = Mapping[str, str] | Sequence[str] | str


@dataclass(frozen=True)
class ResolvedModel:
    """A model of the replication.

    Attributes:
        source: The name or path that the user passed.
        checkpoint: Used only for cost estimates, and never loaded. None if it is unavailable.
        matmul_parameter_count: The parameter count without embeddings and the output head.
    """

    source: str
    info: ModelInfo
    checkpoint: Checkpoint | None = None
    matmul_parameter_count: int = 0

    @property
    def label(self) -> str:
        return self.info.label


def resolve_models(
    models: NameOrPath | Sequence[NameOrPath], base: BaseModels, config: ModelConfig
) -> list[ResolvedModel]:
    """Resolve the tuned `models` in order, then their `base` checkpoints."""
    sources = [models] if isinstance(models, str | Path) else [*models]
    if invalid_types := [type(item) for item in sources if not isinstance(item, str | Path)]:
        raise InputError(
            "`models` must be hub names or directories, so that one model is loaded at a time; "
            f"got a {invalid_types[0].__name__}."
        )
    choose_reduced_precision(config.dtype, choose_device(config.device).type)
    tuned_names = [*map(str, sources or PAPER_MODELS)]
    base_names = _parse_base_models(base) or ({} if sources else PAPER_BASE_MODELS)
    if unknown_names := [name for name in base_names if name not in tuned_names]:
        raise InputError(
            f"--base takes TUNED=BASE, and {format_values(unknown_names)} is not among the "
            "models. Add it to the models, with the same spelling."
        )
    labels = [_get_label(name).lower() for name in (*tuned_names, *base_names.values())]
    if duplicate_labels := {label for label in labels if labels.count(label) > 1}:
        raise InputError(
            f"Duplicate model name {format_values(duplicate_labels)}: each model needs a separate "
            "run directory. List each model once, or rename one model's directory."
        )
    tuned_models = [_resolve_model(name, None, config) for name in tuned_names]
    if not any(model.checkpoint for model in tuned_models):
        raise InputError(f"No model could be opened. {tuned_models[0].info.unavailable}")
    return tuned_models + [
        _resolve_model(base_name, _get_label(tuned_name), config)
        for tuned_name, base_name in base_names.items()
    ]


def get_public_name(source: NameOrPath) -> str:
    """Return a hub name unchanged, or the base name of a path, which reveals no directories."""
    path = Path(source).expanduser()
    is_local = path.exists() or path.is_absolute() or len(path.parts) != 2
    return _get_label(str(source)) if is_local else str(source)


def _get_label(source: str) -> str:
    return Path(os.path.normpath(Path(source).expanduser().absolute())).name


def _parse_base_models(base: BaseModels) -> dict[str, str]:
    """Return a mapping from tuned model names to base checkpoint names."""
    if isinstance(base, Mapping):
        return {str(tuned_name): str(base_name) for tuned_name, base_name in base.items()}
    entries = [base] if isinstance(base, str) else base
    pairs = [entry.split("=") for entry in entries]
    if any(len(pair) != 2 or not all(pair) for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise InputError(
            "--base takes TUNED=BASE, at most once for each tuned model; got "
            f"{format_values(entries)}."
        )
    return dict(pairs)


def _resolve_model(source: str, base_of: str | None, config: ModelConfig) -> ResolvedModel:
    """Resolve `source`. An `InputError` is recorded as `unavailable`, unless it is transient."""
    name_fields: dict[str, Any] = {
        "name": get_public_name(source),
        "label": _get_label(source),
        "base_of": base_of,
    }
    try:
        checkpoint = Checkpoint(source, **config.get_options())
        parameter_count, matmul_parameter_count = count_parameters(
            checkpoint, trust_remote_code=config.trust_remote_code
        )
    except TRANSIENT_ERRORS:
        raise
    except InputError as error:
        return ResolvedModel(source, ModelInfo(**name_fields, unavailable=str(error)))
    precision = (
        AUTO if checkpoint.can_fall_back and checkpoint.reduced_precision else checkpoint.precision
    )
    # The cost estimate assumes that the reduced precision will pass its check.
    checkpoint.set_precision(checkpoint.reduced_precision or FLOAT32)
    info = ModelInfo(
        **name_fields, parameters=parameter_count, precision=precision, revision=checkpoint.revision
    )
    return ResolvedModel(source, info, checkpoint, matmul_parameter_count)
