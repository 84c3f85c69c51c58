"""Matrix products of half-precision operands with a float32 result."""

from functools import cache

import torch
from torch import Tensor


@cache
def has_float32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Test whether `torch.mm` accepts `out_dtype=torch.float32` for this device and input type."""
    operand = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        product = torch.mm(operand, operand, out_dtype=torch.float32)
    except torch.OutOfMemoryError:
        raise  # It is transient, so it must not be cached as a missing feature.
    except RuntimeError, TypeError:
        return False
    return product.dtype == torch.float32


def multiply_to_float32(weight: Tensor, inputs: Tensor) -> Tensor:
    """Compute `inputs @ weight.T` in float32, without rounding the result to the input type.

    The fallback makes a float32 copy of `weight`. To avoid that for a large weight, check
    `has_float32_output` and pass it in chunks.
    """
    if inputs.dtype == weight.dtype and has_float32_output(weight.device, weight.dtype):
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)
    return inputs.float() @ weight.float().T
