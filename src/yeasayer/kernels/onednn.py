"""Float32 linear layers through torch's private oneDNN operators.

With AVX-512 on AMD processors, oneDNN is twice as fast as MKL or OpenBLAS. With only AVX2, MKL is
20% faster. If the operators fail their feature test, every function here uses public operators.
"""

import os

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability

# oneDNN compiles a kernel of 0.7 MB for each shape, and a packed batch may have any row count. It
# and torch each keep 1,024 kernels by default, and only these variables change that.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")


def _run_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def _run_swiglu(gate: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    gates = linear(inputs, gate, None, "swish", [], "")
    outputs: Tensor = linear.binary(inputs, gates, up, None, "mul")
    return outputs


def _reorder_weight(weight: Tensor, expected_row_count: int) -> Tensor:
    reordered: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, expected_row_count)
    return reordered


def _has_working_operators() -> bool:
    """Run each private operator on a tiny input, and compare it with the public operators."""
    values = torch.linspace(-1, 1, 23, dtype=torch.float32, device="cpu")
    weight, inputs, bias = values[:12].view(3, 4), values[12:20].view(2, 4), values[20:]
    product = inputs @ weight.T
    try:
        packed_weight = _reorder_weight(weight, len(inputs))
        cases = [
            (_run_linear(weight, None, inputs), product),
            (_run_linear(packed_weight, bias, inputs), product + bias),
            (_run_swiglu(packed_weight, weight, inputs), nn.functional.silu(product) * product),
        ]
        # The tolerance allows for a caller that has lowered the float32 matmul precision.
        return all(torch.allclose(actual, expected, 0.02, 0.02) for actual, expected in cases)
    except AttributeError, RuntimeError, TypeError:
        return False


_IS_AVAILABLE = get_cpu_capability().startswith("AVX") and _has_working_operators()
IS_FASTER = _IS_AVAILABLE and get_cpu_capability() == "AVX512"


def is_supported(weight: Tensor) -> bool:
    return IS_FASTER and weight.is_cpu and weight.dtype == torch.float32


def pack_weight(weight: Tensor, expected_row_count: int) -> Tensor:
    """Copy a supported `weight` into oneDNN's layout, which only this module can multiply by."""
    return _reorder_weight(weight, expected_row_count) if is_supported(weight) else weight


def optimize_gate_layout(weight: Tensor) -> Tensor:
    """Return a gate or up projection's `weight` in the layout that is fastest without oneDNN."""
    if IS_FASTER or not weight.is_cpu or weight.dtype != torch.float32:
        return weight
    # MKL multiplies 6% faster by a column-major weight that has more outputs than inputs.
    return weight.T.contiguous().T


def compute_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Compute `nn.functional.linear(inputs, weight, bias)`."""
    if not is_supported(weight):
        return nn.functional.linear(inputs, weight, bias)
    return _run_linear(weight, bias, inputs)


def compute_small_batch_linear(weight: Tensor, inputs: Tensor) -> Tensor:
    """Compute `inputs @ weight.T` for a large weight and at most a few hundred input rows.

    For these shapes oneDNN is faster with AVX2 too.
    """
    if _IS_AVAILABLE and weight.is_cpu:
        return _run_linear(weight, None, inputs)
    return inputs @ weight.T


def compute_swiglu(gate: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    """Compute `silu(inputs @ gate.T) * (inputs @ up.T)`, allocating only the two products."""
    if not is_supported(gate):
        return nn.functional.silu(inputs @ gate.T, inplace=True).mul_(inputs @ up.T)
    return _run_swiglu(gate, up, inputs)
