"""Run a model in a higher precision than the dtype of its weights."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from yeasayer.backends.huggingface.linears import find_fast_forwards, override_forwards
from yeasayer.backends.huggingface.quantization import (
    get_quantization_settings,
    has_quantized_tensors,
    is_plain_linear,
)
from yeasayer.core.precision import FLOAT32, MIXED
from yeasayer.kernels import onednn

_HALF_DTYPES = (torch.float16, torch.bfloat16)
# A tensor of a module, with its attribute name.
_TensorAttribute = tuple[nn.Module, str, Tensor]


class ActivationOverflowError(ArithmeticError):
    """A forward pass returned logits that are not finite."""


def get_product_dtype(precision: str) -> torch.dtype:
    """Return the dtype of matrix products and of the KV cache."""
    dtype: torch.dtype = getattr(torch, precision.removesuffix("-mixed"))
    return dtype


def get_residual_dtype(precision: str) -> torch.dtype:
    return torch.float32 if precision == MIXED else get_product_dtype(precision)


def convert_to_mixed(model: nn.Module) -> None:
    """Convert matrices to float16 and vectors to float32, in place and one tensor at a time."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.half() if parameter.ndim > 1 else parameter.data.float()


def restore_float32_buffers(model: PreTrainedModel) -> None:
    """Recompute the constants, such as Gemma's embedding scale, that 16-bit loading rounded."""
    rounded_names = [
        name
        for name, buffer in model.named_non_persistent_buffers()
        if buffer.dtype in _HALF_DTYPES
    ]
    if not rounded_names:
        return
    with init_empty_weights(include_buffers=False):
        # A multimodal model builds its text model in the dtype of the config, which this sets.
        float32_model = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    buffers = dict(float32_model.named_buffers())
    for name in rounded_names:
        buffer = model.get_buffer(name)
        buffer.data = buffers[name].to(buffer.device)


class PrecisionPolicy:
    """Applies `precision` and its kernels to `model`, except to a plain output projection."""

    def __init__(self, model: PreTrainedModel, precision: str) -> None:
        self.precision = precision
        self._model = model
        head = model.get_output_embeddings()
        head = head if is_plain_linear(head) else None
        self._upcast_groups: dict[nn.Module, list[_TensorAttribute]] = {}
        # Searching the modules for each forward pass would take a tenth of a decode step.
        self._forwards = find_fast_forwards(model.base_model)
        if precision == FLOAT32:
            self._upcast_groups = dict(_group_by_block(model, head))
            if get_quantization_settings(model.config):
                for tensors in self._upcast_groups.values():
                    tensors[:] = [item for item in tensors if not has_quantized_tensors(item[0])]
        elif precision == MIXED:
            modules = [module for module in model.modules() if module is not head]
            # The embedding starts the residual stream, whose dtype each addition then keeps.
            self._upcast_groups = {
                module: _list_half_tensors(module)
                for module in modules
                if isinstance(module, nn.Embedding)
            }
            self._forwards |= {
                module: partial(_emulate_half_linear, module)
                for module in modules
                if is_plain_linear(module) and module.weight.is_cpu
            }

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Apply the precision. Only the running block is upcast, so there is never a full copy."""
        with ExitStack() as stack:
            for module, tensors in self._upcast_groups.items():
                if tensors:
                    upcast, restore = (
                        partial(_upcast_tensors, tensors),
                        partial(_restore_tensors, tensors),
                    )
                    stack.enter_context(module.register_forward_pre_hook(upcast))
                    stack.enter_context(module.register_forward_hook(restore))
                    stack.callback(restore)
            stack.enter_context(override_forwards(self._forwards))
            if self.precision == MIXED:
                stack.enter_context(torch.autocast(self._model.device.type, torch.float16))
            yield


def _group_by_block(
    module: nn.Module, head: nn.Module | None
) -> Iterator[tuple[nn.Module, list[_TensorAttribute]]]:
    """Yield 16-bit tensors by block: a layer may use a submodule's weight without calling it."""
    if isinstance(module, nn.ModuleList):
        for block in module:
            yield (
                block,
                [tensor for child in block.modules() for tensor in _list_half_tensors(child)],
            )
    elif module is not head:
        yield module, _list_half_tensors(module)
        for child in module.children():
            yield from _group_by_block(child, head)


def _list_half_tensors(module: nn.Module) -> list[_TensorAttribute]:
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return [(module, name, tensor) for name, tensor in tensors if tensor.dtype in _HALF_DTYPES]


def _upcast_tensors(tensors: list[_TensorAttribute], *_: object) -> None:
    # An instance attribute shadows the registered tensor, which stays unchanged.
    for module, name, tensor in tensors:
        vars(module)[name] = tensor.float()


def _restore_tensors(tensors: list[_TensorAttribute], *_: object) -> None:
    for module, name, _tensor in tensors:
        vars(module).pop(name, None)


def _emulate_half_linear(linear: nn.Linear, inputs: Tensor) -> Tensor:
    """Round as a GPU does, with a float32 kernel: most CPUs have no fast float16 product."""
    bias = None if linear.bias is None else linear.bias.half().float()
    with torch.autocast("cpu", enabled=False):
        return onednn.compute_linear(linear.weight.float(), bias, inputs.half().float()).half()
