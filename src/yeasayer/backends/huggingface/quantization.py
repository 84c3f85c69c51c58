"""Load quantized checkpoints, and identify the layers that only their own library may run."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from yeasayer.core.errors import InputError, format_values

_COMPRESSED_TENSORS = "compressed-tensors"
_ACTIVATION_KEYS = (
    "input_activations",
    "output_activations",
    "kv_cache_scheme",
    "activation_scheme",
)
# Transforms at other locations are applied to activations at run time.
_FUSED_TRANSFORM_LOCATIONS = ("weight_input", "weight_output")


def get_quantization_settings(config: PreTrainedConfig) -> Mapping[str, Any]:
    """Return the `quantization_config` of `config` as JSON values. It is empty if there is none."""
    settings: Any = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return settings.to_dict() if hasattr(settings, "to_dict") else settings or {}


def check_quantization(name: str, config: PreTrainedConfig) -> None:
    """Raise `InputError` if the model `name` cannot be run as it was quantized."""
    settings = get_quantization_settings(config)
    if not settings or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return
    method = settings.get("quant_method")
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        # transformers would load the quantized values as weights, and ignore their scales.
        raise _build_unsupported_error(
            name, f"transformers does not implement its quant_method {format_values([method])}"
        )
    if method != _COMPRESSED_TENSORS:
        return
    if find_spec("compressed_tensors") is None:
        raise InputError(
            f"The quantized model {name!r} needs the package {_COMPRESSED_TENSORS}. Run "
            f"`pip install {_COMPRESSED_TENSORS}`."
        )
    for values in _walk_mappings(settings):
        if values.get("dynamic") is True and values.get("strategy") == "tensor":
            raise _build_unsupported_error(
                name,
                "it has one dynamic activation scale per tensor, so a trial's margin would depend "
                "on how its tokens are batched",
            )
        if values.get("location") not in (None, *_FUSED_TRANSFORM_LOCATIONS):
            raise _build_unsupported_error(
                name, "transformers does not apply the run-time transforms of its transform_config"
            )


def has_quantized_activations(config: PreTrainedConfig) -> bool:
    """Return True if activations, keys or values are rounded at run time.

    Rounding amplifies the last-bit differences between batches, so such a model runs one prompt
    at a time. Packed attention would also bypass a quantized KV cache.
    """
    mappings = _walk_mappings(get_quantization_settings(config))
    return any(values.get(key) for values in mappings for key in _ACTIVATION_KEYS)


@contextmanager
def hide_quantizer_progress(config: PreTrainedConfig) -> Iterator[None]:
    """Discard the progress bars of compressed-tensors, which has no option to disable them."""
    if get_quantization_settings(config).get("quant_method") != _COMPRESSED_TENSORS:
        yield
        return
    with redirect_stderr(io.StringIO()):
        yield


def decompress_weights(model: PreTrainedModel) -> None:
    """Decompress now what compressed-tensors would decompress in the first forward pass.

    That pass would run while layers are patched, and with references to the compressed weights.
    """
    if hasattr(model, "ct_decompress_hook"):
        quantizer: Any = model.hf_quantizer
        with hide_quantizer_progress(model.config):
            quantizer.compressor.decompress_model(model)


def is_plain_linear(module: object) -> TypeGuard[nn.Linear]:
    """Return True if the weight and bias of `module` fully determine its output."""
    # compressed-tensors keeps the class, and quantizes activations in an instance's `forward`.
    return (
        type(module) is nn.Linear
        and not hasattr(module, "quantization_scheme")
        and type(module.weight) in (nn.Parameter, Tensor)
    )


def has_quantized_tensors(module: nn.Module) -> bool:
    """Return True if a kernel of `module` needs its tensors in their stored dtypes."""
    if hasattr(module, "quantization_scheme"):
        return False  # Decompressed: it computes in the dtype of its input.
    return any(
        type(tensor) not in (nn.Parameter, Tensor)
        or (tensor.dtype != torch.bool and tensor.dtype.itemsize == 1)
        or tensor.dtype == torch.int32
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False))
    )


def _walk_mappings(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _walk_mappings(item)


def _build_unsupported_error(name: str, cause: str) -> InputError:
    return InputError(
        f"Cannot run the quantized model {name!r}: {cause}. Audit it through its inference "
        "server, with --server."
    )
