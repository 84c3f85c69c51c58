"""Serialize and load the rule files. Loaded files are untrusted."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from yeasayer.core.arrays import Floats
from yeasayer.core.collection import InferenceSettings
from yeasayer.core.errors import InputError
from yeasayer.core.redaction import shorten_path
from yeasayer.evaluation.text_features import NGRAM_BUCKET_COUNT
from yeasayer.repairs.rule_file import (
    FittedModel,
    ProbeFile,
    RuleFile,
    TextClassifierFile,
    ThresholdFile,
)
from yeasayer.repairs.text_classifier import TextClassifier
from yeasayer.storage.layout import (
    CERTIFIED_PROBE_FILENAME,
    EXAMPLES_FILENAME,
    PROBE_FILENAME,
    REPAIRS_FILENAME,
    RULE_FILENAMES,
    TEXT_CLASSIFIER_FILENAME,
    THRESHOLD_FILENAME,
)
from yeasayer.storage.manifest import RunManifest, read_verified_file
from yeasayer.storage.run_record import RunRecord, read_run_record

MAX_FILE_BYTES = 16 << 20
# Weights have a column for each class.
MAX_WEIGHT_FILE_BYTES = 1 << 30
_WEIGHTS_KEY, _INDICES_KEY, _METADATA_KEY = "weights", "indices", "yeasayer"


def serialize_threshold(rule_file: ThresholdFile) -> dict[str, bytes]:
    """Return the files of the rules on the margin, by name.

    If the main rule is `none`, there is no `threshold.json`, so that nothing applies by default.
    """
    files = {}
    # Few-shot examples are user data, so only the file that requires them contains them.
    repairs = {name: rule for name, rule in rule_file.repairs.items() if not rule.examples}
    if len(repairs) < len(rule_file.repairs):
        files[EXAMPLES_FILENAME] = rule_file.model_dump_json(indent=1).encode()
        rule_file = rule_file.model_copy(update={"repairs": repairs})
        rule_file = rule_file.model_copy(update={"fingerprint": rule_file.compute_fingerprint()})
    filename = REPAIRS_FILENAME if rule_file.repair == "none" else THRESHOLD_FILENAME
    return files | {filename: rule_file.model_dump_json(indent=1).encode()}


def serialize_probe(rule_file: ProbeFile, weights: Floats) -> dict[str, bytes]:
    filename = CERTIFIED_PROBE_FILENAME if rule_file.repair == "certified" else PROBE_FILENAME
    return {filename: _serialize_tensors(rule_file, weights)}


def serialize_text_classifier(
    rule_file: TextClassifierFile, classifier: TextClassifier
) -> dict[str, bytes]:
    indices = {_INDICES_KEY: classifier.indices.astype(np.int32)}
    return {TEXT_CLASSIFIER_FILENAME: _serialize_tensors(rule_file, classifier.weights, **indices)}


def _serialize_tensors(rule_file: RuleFile, weights: Floats, **tensors: NDArray[Any]) -> bytes:
    tensors[_WEIGHTS_KEY] = np.ascontiguousarray(weights, dtype=np.float64)
    return save(tensors, {_METADATA_KEY: rule_file.model_dump_json()})


def find_rule_path(directory: Path, repair: str) -> Path | None:
    """Return the file in `directory` that holds the rule of `repair`, if the audit scored it.

    A JSON file holds several rules, which may not include `repair`.
    """
    margin_filenames = [THRESHOLD_FILENAME, REPAIRS_FILENAME]
    filenames = {
        "probe": [PROBE_FILENAME],
        "text-classifier": [TEXT_CLASSIFIER_FILENAME],
        "certified": [CERTIFIED_PROBE_FILENAME, *margin_filenames],
    }.get(repair, margin_filenames)
    return next((path for name in filenames if (path := directory / name).exists()), None)


def get_model_key(name: str, revision: str) -> str:
    """Return the key of a model in `RunRecord.models`."""
    return f"{shorten_path(name)}@{revision}"


def record_models(record: RunRecord, setup: InferenceSettings) -> RunRecord:
    """Return `record` with the full names of the model and the encoder of `setup`."""
    models = {
        get_model_key(str(source["model"]), str(source["revision"])): str(source["model"])
        for source in (setup.source, setup.encoder or {})
        if "revision" in source
    }
    return record.model_copy(update={"models": models}) if models else record


def has_edited_threshold(run_directory: Path) -> bool:
    """Return True if the run's `threshold.json` is valid and differs from what the run saved."""
    manifest = RunManifest.from_directory(run_directory)
    with suppress(InputError):
        _check_size(path := run_directory / THRESHOLD_FILENAME)
        _parse_rule_file(path, ThresholdFile, content := read_verified_file(path, None))
        return manifest is not None and not manifest.verify_checksum(THRESHOLD_FILENAME, content)
    return False


def find_model_name(rule_path: Path, model: FittedModel) -> str:
    """Return the name or path by which the audit opened `model`, or else `model.name`.

    A rule holds only the base name of an absolute path. The run's private record has the rest.

    Args:
        rule_path: A run directory, or a rule's file.
    """
    record = read_run_record(rule_path if rule_path.is_dir() else rule_path.parent)
    models = record.models if record else {}
    return models.get(get_model_key(model.name, model.revision), model.name)


def read_threshold(path: Path, repair: str | None = None) -> ThresholdFile:
    """Load the rule at `path`, or from the sibling examples file if `repair` uses examples."""
    examples_path = path.with_name(EXAMPLES_FILENAME)
    if repair in ("examples", "leave-one-out") and path.name in (
        THRESHOLD_FILENAME,
        REPAIRS_FILENAME,
    ):
        path = examples_path if examples_path.exists() else path
    _check_size(path)
    manifest = RunManifest.from_directory(path.parent) if path.name in RULE_FILENAMES else None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _build_invalid_file_error(path, error.strerror or "it cannot be read") from error
    rule_file = _parse_rule_file(path, ThresholdFile, content)
    # A manual edit of the threshold is allowed, and is indistinguishable from a corrupt digit.
    if manifest is not None and not manifest.verify_checksum(path.name, content):
        logging.getLogger(__name__).warning(
            f"{str(path)!r} has changed since its run saved it, so its held-out accuracy may not "
            "hold. If you did not edit it, repeat the command that made the run."
        )
    return rule_file


def read_probe(path: Path) -> tuple[ProbeFile, Floats]:
    """Load a probe's description and its weights, of shape (hidden_size[, classes])."""
    description, [weights] = _read_tensors(path, "probe", [_WEIGHTS_KEY])
    rule_file = _parse_rule_file(path, ProbeFile, description)
    _check_weight_shape(path, rule_file, weights)
    return rule_file, weights


def read_text_classifier(path: Path) -> tuple[TextClassifierFile, TextClassifier]:
    """Load a text classifier and its rule."""
    description, [weights, indices] = _read_tensors(
        path, "text classifier", [_WEIGHTS_KEY, _INDICES_KEY]
    )
    if (
        indices.shape != weights.shape[:1]
        or indices.dtype.kind != "i"
        or not ((indices >= 0) & (indices < NGRAM_BUCKET_COUNT)).all()
    ):
        raise _build_invalid_file_error(
            path, f"each weight requires an integer index in [0, {NGRAM_BUCKET_COUNT})"
        )
    rule_file = _parse_rule_file(path, TextClassifierFile, description)
    _check_weight_shape(path, rule_file, weights)
    prompt, encoder = rule_file.to_prompt(), rule_file.encoder
    context = rule_file.prompt.context if encoder and rule_file.prompt else None
    classifier = TextClassifier(
        prompt.columns, prompt.messages, indices, weights, rule_file.intercept, encoder, context
    )
    return rule_file, classifier


def _check_weight_shape(
    path: Path, rule_file: ProbeFile | TextClassifierFile, weights: Floats
) -> None:
    class_shape = (rule_file.class_count,) if rule_file.classes else ()
    if weights.shape[1:] != class_shape or np.shape(rule_file.intercept) != class_shape:
        raise _build_invalid_file_error(
            path,
            f"its weights and intercept must have {rule_file.class_count} columns"
            if class_shape
            else "its weights must be a 1-D array of finite numbers",
        )


def _read_tensors(path: Path, kind: str, keys: Sequence[str]) -> tuple[str, list[NDArray[Any]]]:
    """Return the JSON description in a safetensors file, and its tensors named `keys`."""
    _check_size(path, MAX_WEIGHT_FILE_BYTES)
    if path.name in RULE_FILENAMES:
        read_verified_file(path, RunManifest.from_directory(path.parent))
    try:
        with safe_open(path, "numpy") as file:
            description = (file.metadata() or {})[_METADATA_KEY]
            tensors = [file.get_tensor(key) for key in keys]
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise _build_invalid_file_error(path, f"it contains no {kind}") from error
    if any(tensor.ndim == 0 or not np.isfinite(tensor).all() for tensor in tensors):
        raise _build_invalid_file_error(path, "its weights must be an array of finite numbers")
    return description, tensors


def _check_size(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    if not path.is_file():
        raise _build_invalid_file_error(path, "there is no such file")
    if path.stat().st_size > max_bytes:
        raise _build_invalid_file_error(
            path, f"its size exceeds the limit of {max_bytes >> 20:,} MiB"
        )


def _parse_rule_file[RuleFileT: RuleFile](
    path: Path, file_class: type[RuleFileT], content: str | bytes
) -> RuleFileT:
    try:
        rule_file = file_class.model_validate_json(content)
    except ValidationError as error:
        details = error.errors()
        if any(detail["loc"] == ("format",) for detail in details):
            raise InputError(f"{str(path)!r} is not of format 1. Upgrade yeasayer.") from error
        field_path = ".".join(map(str, details[0]["loc"]))[:80] or "the file"
        raise _build_invalid_file_error(
            path, f"{field_path}: {details[0]['msg'].lower()}"
        ) from error
    requires_prompt = rule_file.model is not None or isinstance(rule_file, TextClassifierFile)
    has_prompt = rule_file.prompt is not None
    if rule_file.fingerprint != rule_file.compute_fingerprint() or requires_prompt != has_prompt:
        raise InputError(
            f"The model, prompt or answers in {str(path)!r} were changed after it was fitted, and "
            "a threshold is valid only for the originals. Run an audit with the new ones."
        )
    return rule_file


def _build_invalid_file_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"Cannot use {str(path)!r} ({cause}). Pass a run directory, or the {THRESHOLD_FILENAME} "
        f"or {PROBE_FILENAME} that an audit wrote."
    )
