import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear, silu

from yeasayer.kernels import onednn

needs_onednn = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX"
)


def import_on_avx512(monkeypatch):
    """Import a separate copy of the module, which repeats the feature test."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    module = importlib.util.module_from_spec(onednn.__spec__)
    onednn.__spec__.loader.exec_module(module)
    return module


def assert_matches_public_operators(module):
    generator = torch.Generator().manual_seed(0)
    gate, up, inputs = torch.randn(3, 24, 16, generator=generator)
    bias = torch.randn(24, generator=generator)
    packed_gate, packed_up = module.pack_weight(gate, 24), module.pack_weight(up, 24)
    for actual, expected in [
        (module.compute_linear(packed_gate, bias, inputs), linear(inputs, gate, bias)),
        (module.compute_small_batch_linear(gate, inputs), linear(inputs, gate)),
        (
            module.compute_swiglu(packed_gate, packed_up, inputs),
            silu(inputs @ gate.T) * (inputs @ up.T),
        ),
    ]:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


@needs_onednn
def test_onednn_operators_are_used_when_feature_test_passes(monkeypatch):
    module = import_on_avx512(monkeypatch)
    assert module.pack_weight(torch.ones(3, 4), 2).is_mkldnn
    assert_matches_public_operators(module)


def reject_arguments(*_):
    raise RuntimeError("unknown overload")


def return_zeros(inputs, weight, *_):
    return torch.zeros(len(inputs), len(weight))


def make_operators(linear_operator):
    linear_operator.binary = lambda inputs, gates, *_: gates
    return SimpleNamespace(
        _linear_pointwise=linear_operator, _reorder_linear_weight=lambda weight, _: weight
    )


@pytest.mark.parametrize(
    "operators",
    [SimpleNamespace(), make_operators(reject_arguments), make_operators(return_zeros)],
    ids=["missing", "changed_signature", "wrong_result"],
)
def test_public_operators_are_used_when_feature_test_fails(operators, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    module = import_on_avx512(monkeypatch)
    assert not module.is_supported(torch.ones(3, 4))
    assert_matches_public_operators(module)


@pytest.mark.parametrize("is_faster", [False, True])
def test_optimize_gate_layout_is_column_major_only_without_onednn(is_faster, monkeypatch):
    monkeypatch.setattr(onednn, "IS_FASTER", is_faster)
    weight = torch.arange(6.0).view(3, 2)
    optimized = onednn.optimize_gate_layout(weight)
    assert optimized.equal(weight)
    assert optimized.stride() == ((2, 1) if is_faster else (1, 3))
    assert onednn.optimize_gate_layout(weight.half()).is_contiguous()


@needs_onednn
@pytest.mark.slow
def test_compiled_kernels_use_bounded_memory():
    program = """
import psutil, torch
from yeasayer.kernels.onednn import compute_small_batch_linear
weight, start_bytes = torch.ones(192, 64), psutil.Process().memory_info().rss
for row_count in range(1, 800):
    compute_small_batch_linear(weight, torch.ones(row_count, 64))
print(psutil.Process().memory_info().rss - start_bytes)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 150e6
