import pytest
import torch

from yeasayer.probes import matmul, stacked

_NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def matmul_backend(matmul_backend, monkeypatch):
    """Let the backend's own switch decide, for all but small matrices."""
    monkeypatch.setattr(matmul, "_has_unused_avx512", lambda: True)
    monkeypatch.setattr(matmul, "_MIN_TORCH_ELEMENTS", 40_000)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=_NEEDS_CUDA)])
def stack_sizes(request, monkeypatch):
    """Fit all dense probes as tensors, and return the number of matrices in each solved stack.

    The emulated device is the CPU. As on CUDA, numpy cannot read its tensors, and a tensor that is
    created without a device cannot be combined with them.
    """
    sizes, create_stack = [], stacked.DesignStack

    def create_recorded_stack(matrices, matrix_indices):
        sizes.append(len(matrices))
        return create_stack(matrices, matrix_indices)

    monkeypatch.setattr(stacked, "DesignStack", create_recorded_stack)
    monkeypatch.setattr(stacked, "_MIN_DEVICE_ELEMENTS", 1)
    if request.param == "emulated":
        monkeypatch.setattr(stacked, "get_cuda_device", lambda: "cpu")
        monkeypatch.setattr(stacked, "get_free_bytes", lambda device: 10**10)
        monkeypatch.setattr(torch.Tensor, "__array__", None)
    with torch.device("meta" if request.param == "emulated" else "cpu"):
        yield sizes
