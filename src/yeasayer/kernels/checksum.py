"""A checksum that runs on a tensor's own device. Copying 16 GB from a GPU takes seconds."""

import torch
from torch import Tensor

_CHUNK_WORD_COUNT = 1 << 24


def compute_device_checksum(tensor: Tensor) -> list[int]:
    """Return the byte count of `tensor`, and a multilinear hash of each chunk of its 32-bit words.

    With random 64-bit multipliers, an edit keeps a chunk's hash with a probability of at most 2⁻³².
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    is_aligned = len(data) % 4 == data.storage_offset() % 4 == 0
    aligned_data = data if is_aligned else torch.cat([data, data.new_zeros(-len(data) % 4)])
    words = aligned_data.view(torch.int32)
    multipliers = words.new_empty(min(len(words), _CHUNK_WORD_COUNT), dtype=torch.int64)
    generator = torch.Generator(tensor.device).manual_seed(0)
    multipliers.random_(torch.iinfo(torch.int64).min, None, generator=generator)
    sums = [(chunk * multipliers[: len(chunk)]).sum() for chunk in words.split(_CHUNK_WORD_COUNT)]
    return [len(data), *torch.stack(sums).tolist()]
