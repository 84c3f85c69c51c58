"""Run Llama's RMSNorm as one kernel. On a GPU, its seven operators move nine times the bytes."""

from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def is_plain_rms_norm(module: Any) -> bool:
    """Return True if `run_fused_rms_norm` computes the output of `module`."""
    return (
        "variance_epsilon" in vars(module)
        and type(getattr(module, "weight", None)) is nn.Parameter
        and module.weight.ndim == 1
        and _matches_fused_kernel(module.__class__)
    )


def run_fused_rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    # In mixed precision, a float32 weight may scale a float16 projection.
    dtype = torch.promote_types(weight.dtype, hidden_states.dtype)
    return nn.functional.rms_norm(
        hidden_states.to(dtype), weight.shape, weight.to(dtype), norm.variance_epsilon
    )


@cache
def _matches_fused_kernel(norm_class: Any) -> bool:
    """Test the class: variants with these attributes subtract the mean, add 1 or apply a gate."""
    if len(signature(norm_class.forward).parameters) != 2:
        return False
    values = torch.linspace(-1, 3, 16, dtype=torch.float32, device="cpu")
    norm: Any = SimpleNamespace(weight=values[:4], variance_epsilon=0.5)
    hidden_states = values[4:].view(1, 3, 4).half()
    try:
        expected = norm_class.forward(norm, hidden_states)
        actual = run_fused_rms_norm(norm, hidden_states)
        return actual.dtype == expected.dtype and torch.allclose(actual, expected, rtol=2e-3)
    except Exception:  # Model code raises every class of exception, as for a missing attribute.
        return False
