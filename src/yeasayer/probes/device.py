"""Selection of the device that fits large probes."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_DEVICE_NAME: ContextVar[str | None] = ContextVar("probe_device_name", default=None)
_GPU_DRIVER_PATHS = (
    "/dev/nvidiactl",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/nvmap",
)  # And ROCm, WSL, Tegra.


@contextmanager
def use_device(name: str | None) -> Iterator[None]:
    """Select the device of probes in the current context, without importing torch.

    None selects the current CUDA device, and "cuda" or "cuda:N" that device. Any other name, or a
    machine without CUDA (such as the driver of a GPU cluster), selects the CPU.
    """
    token = _DEVICE_NAME.set(name)
    try:
        yield
    finally:
        _DEVICE_NAME.reset(token)


def get_cuda_device() -> str | None:
    """Return the name of the selected CUDA device, or None if probes run on the CPU."""
    name = _DEVICE_NAME.get() or "cuda"
    if name.partition(":")[0] != "cuda" or not _may_have_gpu():
        return None
    import torch

    return name if torch.cuda.is_available() else None


def get_free_bytes(device: str) -> int:
    """Return the memory that new tensors can use, including what torch's allocator has cached."""
    import torch

    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def allows_reduced_precision() -> bool:
    """Return True if the calling program has enabled TF32, which is too coarse for the solver."""
    import torch

    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _may_have_gpu() -> bool:
    """Return False if there is no GPU driver, which is seconds faster than importing torch."""
    if "torch" in sys.modules or sys.platform == "win32":
        return True
    return any(Path(path).exists() for path in _GPU_DRIVER_PATHS)


def create_thread_pool(worker_count: int) -> ThreadPoolExecutor:
    """Create a pool whose threads use the caller's device: threads do not inherit a context."""
    return ThreadPoolExecutor(
        worker_count, initializer=_DEVICE_NAME.set, initargs=(_DEVICE_NAME.get(),)
    )
