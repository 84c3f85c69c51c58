"""Replace a model's linear layers and norms with the fastest kernels for its device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from yeasayer.backends.huggingface.architecture import find_gated_mlps
from yeasayer.backends.huggingface.quantization import is_plain_linear
from yeasayer.backends.huggingface.rms_norm import is_plain_rms_norm, run_fused_rms_norm
from yeasayer.kernels import onednn

_TYPICAL_ROW_COUNT = 512


def pack_weights(model: nn.Module) -> None:
    """Convert weights to faster layouts, in place. `model` then needs `use_fast_linears` to run."""
    for mlp in find_gated_mlps(model):
        mlp.is_fused = mlp.gate_proj.weight.is_cpu and all(
            map(is_plain_linear, (mlp.gate_proj, mlp.up_proj))
        )
        if mlp.is_fused:
            for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
                weight.data = onednn.optimize_gate_layout(weight.data)
    for linear in _find_onednn_linears(model):
        linear.packed_weight = onednn.pack_weight(linear.weight.detach(), _TYPICAL_ROW_COUNT)
        linear.weight = nn.Parameter(linear.weight.new_empty(0), requires_grad=False)


def use_fast_linears(model: nn.Module) -> AbstractContextManager[None]:
    return override_forwards(find_fast_forwards(model))


def find_fast_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return replacements that use oneDNN where it is faster, and fuse gated MLPs and RMSNorm."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {
        linear: partial(_run_linear, linear) for linear in _find_onednn_linears(model)
    }
    for mlp in find_gated_mlps(model):
        if getattr(mlp, "is_fused", False):
            forwards[mlp] = partial(_run_fused_mlp, mlp)
    for module in model.modules():
        # An instance's own `forward`, such as accelerate's wrapper, may move tensors to a device.
        if is_plain_rms_norm(module) and "forward" not in vars(module):
            forwards[module] = partial(run_fused_rms_norm, module)
    return forwards


@contextmanager
def override_forwards(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(override_forward(module, forward))
        yield


def override_forward(
    module: nn.Module, forward: Callable[..., Tensor]
) -> AbstractContextManager[None]:
    return override_attribute(module, "forward", forward)


@contextmanager
def override_attribute(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Override an attribute, then restore any earlier override, such as accelerate's wrapper."""
    previous = vars(module).get(name)
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        if previous is not None:
            vars(module)[name] = previous


def _get_weight(linear: nn.Linear) -> Tensor:
    packed_weight: Tensor | None = vars(linear).get("packed_weight")
    return linear.weight if packed_weight is None else packed_weight


def _run_linear(linear: nn.Linear, inputs: Tensor) -> Tensor:
    return onednn.compute_linear(_get_weight(linear), linear.bias, inputs)


def _run_fused_mlp(mlp: Any, hidden_states: Tensor) -> Tensor:
    intermediate = onednn.compute_swiglu(
        _get_weight(mlp.gate_proj), _get_weight(mlp.up_proj), hidden_states
    )
    outputs: Tensor = mlp.down_proj(intermediate)
    return outputs


def _find_onednn_linears(model: nn.Module) -> list[nn.Linear]:
    return [
        module
        for module in model.modules()
        if is_plain_linear(module) and onednn.is_supported(module.weight)
    ]
