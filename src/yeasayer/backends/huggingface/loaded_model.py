"""Identify a model that the caller loaded, and may edit between calls."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from xxhash import xxh3_128_hexdigest

from yeasayer.backends.huggingface import digest_cache
from yeasayer.backends.huggingface.adapters import serialize_adapter_state
from yeasayer.kernels.checksum import compute_device_checksum

# These packages hook a model to apply its stored weights and config, or to record its outputs.
_TRUSTED_PACKAGES = ("accelerate", "compressed_tensors", "peft", "transformers", "yeasayer")
# For each model, its state at the last call and the results of the self-checks in that state.
_SELF_CHECKS: WeakKeyDictionary[nn.Module, tuple[object, dict[object, object]]] = (
    WeakKeyDictionary()
)


def compute_model_digest(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the SHA-256 of the config, the vocabulary, the adapter settings and the weights."""
    settings = {
        key: value for key, value in model.config.to_dict().items() if not key.startswith("_")
    }
    config_bytes = json.dumps(settings, sort_keys=True, default=str).encode()
    vocabulary, adapter_bytes = tokenizer.get_vocab(), serialize_adapter_state(model)
    tensors = model.state_dict()

    def compute_digest() -> str:
        vocabulary_bytes = json.dumps(vocabulary, sort_keys=True).encode()
        digest = hashlib.sha256(config_bytes + vocabulary_bytes + adapter_bytes)
        for name, tensor in tensors.items():
            digest.update(name.encode())
            digest.update(_get_bytes(tensor))
        return digest.hexdigest()

    if sum(tensor.nbytes for tensor in tensors.values()) < digest_cache.MIN_CACHED_BYTES:
        return compute_digest()
    # Every byte is read, because an edit through `.data` or NumPy leaves `Tensor._version` as it
    # was. This checksum runs at memory bandwidth, and stored cache keys need the SHA-256.
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as executor:
        checksums = [*executor.map(_compute_checksum, tensors.values())]
    checksums += map(
        xxh3_128_hexdigest, [config_bytes, adapter_bytes, _pack_vocabulary(vocabulary)]
    )
    return digest_cache.get_cached_digest([[*tensors], checksums], compute_digest)


def get_self_check_results(model: PreTrainedModel, revision: str) -> dict[object, object]:
    """Return the mutable results of the self-checks of `model`, which are empty after any edit."""
    module_types = [type(module) for module in model.modules()]
    state = revision, model.device, model.config._attn_implementation, module_types
    if model not in _SELF_CHECKS or _SELF_CHECKS[model][0] != state:
        _SELF_CHECKS[model] = state, {}
    return _SELF_CHECKS[model][1]


def has_custom_hooks(model: nn.Module) -> bool:
    """Return True if the caller attached a forward hook to `model`, or replaced a `forward`."""
    functions = [
        *nn.modules.module._global_forward_pre_hooks.values(),
        *nn.modules.module._global_forward_hooks.values(),
    ]
    for module in model.modules():
        functions += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        forward = vars(module).get("forward")
        # Restoring a replaced `forward` leaves the class's own method as an instance attribute.
        if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
            functions.append(forward)
    return any(_get_package(function) not in _TRUSTED_PACKAGES for function in functions)


def _get_package(function: object) -> str:
    """Return the top-level package that defines `function`, or the function of a partial."""
    function = getattr(function, "func", function)
    # `functools.wraps` copies `__module__`, but not the globals.
    module_name = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return str(module_name).partition(".")[0]


def _pack_vocabulary(vocabulary: dict[str, int]) -> bytes:
    """Serialize the tokens in the order of their ids, which is much faster than sorting strings."""
    token_ids = np.fromiter(vocabulary.values(), np.int64)
    order = token_ids.argsort()
    tokens = np.fromiter(vocabulary, object)[order].tolist()
    return json.dumps(tokens).encode() + token_ids[order].tobytes()


def _compute_checksum(tensor: Tensor) -> str | list[int]:
    if tensor.is_cuda:
        return compute_device_checksum(tensor)
    return xxh3_128_hexdigest(_get_bytes(tensor))


def _get_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
