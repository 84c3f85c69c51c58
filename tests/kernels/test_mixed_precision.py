import pytest
import torch

from yeasayer.kernels.mixed_precision import has_float32_output, multiply_to_float32

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def _clear_feature_cache():
    has_float32_output.cache_clear()
    yield
    has_float32_output.cache_clear()


def assert_result_is_unrounded(device):
    # bfloat16 would round 257 to 256.
    weight = torch.tensor([[256, 1], [2, 3], [0, 1]], dtype=torch.bfloat16, device=device)
    product = multiply_to_float32(weight, torch.ones_like(weight[:1]))
    assert (product.dtype, product.tolist()) == (torch.float32, [[257, 5, 1]])


def patch_mm_to_raise(monkeypatch, error_class):
    def raise_error(*_, **__):
        raise error_class

    monkeypatch.setattr(torch, "mm", raise_error)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_multiply_to_float32_does_not_round_result(device):
    assert_result_is_unrounded(device)


@pytest.mark.parametrize("error_class", [TypeError, NotImplementedError])
def test_multiply_to_float32_falls_back_when_out_dtype_is_rejected(error_class, monkeypatch):
    patch_mm_to_raise(monkeypatch, error_class)
    assert not has_float32_output(torch.device("cpu"), torch.bfloat16)
    assert_result_is_unrounded("cpu")


def test_multiply_to_float32_uses_out_dtype_when_supported(monkeypatch):
    shapes = []

    def multiply(left, right, out_dtype):
        shapes.append(right.shape)
        return left.to(out_dtype) @ right.to(out_dtype)

    monkeypatch.setattr(torch, "mm", multiply)
    assert_result_is_unrounded("cpu")
    assert_result_is_unrounded("cpu")
    assert shapes == [(8, 8), (2, 3), (2, 3)]


def test_has_float32_output_propagates_out_of_memory(monkeypatch):
    patch_mm_to_raise(monkeypatch, torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        has_float32_output(torch.device("cpu"), torch.bfloat16)
