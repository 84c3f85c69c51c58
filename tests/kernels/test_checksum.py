"""The device checksum depends on every bit of a tensor and on its position, and on nothing else."""

import pytest
import torch

from yeasayer.kernels.checksum import compute_device_checksum

pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr("yeasayer.kernels.checksum._CHUNK_WORD_COUNT", 4)


def make_weights(length, device):
    return torch.linspace(-1, 2, length, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("length", [11, 12])
def test_each_edit_has_distinct_checksum(device, length):
    weights = make_weights(length, device)
    edited_tensors = [-weights, weights.roll(2), weights[:-1], weights[:0]]
    for bit_index in range(8 * weights.nbytes):
        edited_tensors.append(weights.clone())
        edited_tensors[-1].view(torch.uint8)[bit_index // 8] ^= 1 << bit_index % 8
    checksums = {tuple(compute_device_checksum(tensor)) for tensor in [weights, *edited_tensors]}
    assert len(checksums) == 1 + len(edited_tensors)


def test_equal_tensors_have_equal_checksums(device):
    weights = make_weights(13, device)
    for view in (weights[1:], weights[::2], weights[0]):
        assert compute_device_checksum(view) == compute_device_checksum(view.clone())
