"""Reuses a fitted probe if its features and all other arguments are unchanged."""

import base64
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any, get_args, get_type_hints

import joblib
import numpy as np
import safetensors.numpy
import xxhash
from scipy import sparse

from yeasayer.core.stage_cache import get_stage_cache
from yeasayer.probes.logistic import Features

_MAX_LOADED_BYTES = 1 << 28


def cache_fits[**Arguments, Result](
    fit: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Store the results of `fit` in the active stage cache.

    Its first argument is the feature loaders, its keyword `advance` is called once for each of
    them, and it returns a dataclass of arrays, numbers and such dataclasses.
    """

    @wraps(fit)
    def fit_or_load(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if (cache := get_stage_cache()) is None:
            return fit(*arguments, **options)
        inputs: dict[Any, Any] = dict(enumerate(arguments)) | options
        loaders, advance = inputs.pop(0), inputs.pop("advance", lambda: None)
        fitted: list[Result] = []

        def fit_and_encode() -> str:
            fitted.append(fit(*arguments, **options))
            return base64.b64encode(safetensors.numpy.save(_flatten(fitted[0]))).decode()

        key = joblib.hash([_digest_features(loaders), inputs], "sha1")
        content = cache.get_or_compute(key, fit_and_encode)
        if fitted:
            return fitted[0]
        for _ in loaders:
            advance()
        arrays = safetensors.numpy.load(base64.b64decode(content))
        result: Result = _restore(get_type_hints(fit)["return"], arrays)
        return result

    return fit_or_load


def _digest_features(loaders: Sequence[Callable[[], Features]]) -> list[str]:
    def compute_digest(features: Any) -> str:
        if sparse.issparse(features):
            return str(joblib.hash([features.shape, *sparse.find(features)], "sha1"))
        digest = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(features).data)
        return f"{features.shape} {features.dtype} {digest}"

    first = loaders[0]()
    worker_count = min(joblib.cpu_count(), _MAX_LOADED_BYTES // (4 * first.size + 1) + 1)
    with ThreadPoolExecutor(worker_count) as pool:
        return [compute_digest(first), *pool.map(lambda load: compute_digest(load()), loaders[1:])]


def _flatten(record: Any, prefix: str = "") -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for field in fields(record):
        if is_dataclass(value := getattr(record, field.name)):
            arrays |= _flatten(value, f"{prefix}{field.name}.")
        elif value is not None:
            arrays[prefix + field.name] = np.asarray(value, order="C")
    return arrays


def _restore(record_class: Any, arrays: Mapping[str, Any], prefix: str = "") -> Any:
    values: dict[str, Any] = {}
    for name, annotation in get_type_hints(record_class).items():
        if (array := arrays.get(prefix + name)) is not None:
            values[name] = array if array.ndim else array.item()
        elif any(key.startswith(f"{prefix}{name}.") for key in arrays):
            field_class = next(filter(is_dataclass, (annotation, *get_args(annotation))))
            values[name] = _restore(field_class, arrays, f"{prefix}{name}.")
        else:
            values[name] = None
    return record_class(**values)
