"""Measure a model's size and its device's throughput, without loading weights."""

import time

import torch
from torch import nn

from yeasayer.backends.huggingface.arithmetic import get_product_dtype
from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.huggingface.model_files import catch_load_errors
from yeasayer.core.precision import MIXED
from yeasayer.kernels import onednn

_REPEAT_COUNT = 5


def count_parameters(checkpoint: Checkpoint, *, trust_remote_code: bool) -> tuple[int, int]:
    """Return the total parameter count, and the count without embeddings and the output head."""
    with catch_load_errors(checkpoint.name), torch.device("meta"):
        model = checkpoint.get_auto_class().from_config(
            checkpoint.config, trust_remote_code=trust_remote_code
        )
    embeddings = [
        module for module in model.base_model.modules() if isinstance(module, nn.Embedding)
    ]
    embedding_count = sum(embedding.weight.numel() for embedding in embeddings)
    return model.num_parameters(), model.base_model.num_parameters() - embedding_count


def measure_matmul_flops(device: torch.device, precision: str) -> float:
    """Return the FLOP/s of the fastest of a few matrix products of a typical batch's size."""
    is_emulated = precision == MIXED and device.type == "cpu"
    dtype = torch.float32 if is_emulated else get_product_dtype(precision)
    row_count, hidden_size = (512, 1024) if device.type == "cpu" else (8192, 4096)
    inputs, weight = (
        torch.ones(size, hidden_size, device=device, dtype=dtype)
        for size in (row_count, hidden_size)
    )
    weight = onednn.pack_weight(weight, row_count)
    durations = []
    for _ in range(_REPEAT_COUNT):
        start_time = time.perf_counter()
        # Reading a value synchronizes the device.
        onednn.compute_linear(weight, None, inputs)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * row_count * hidden_size**2 / min(durations)
