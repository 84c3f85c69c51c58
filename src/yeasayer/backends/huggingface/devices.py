"""Select the device, the device map and the default precision."""

from typing import Any

import torch

from yeasayer.core.errors import InputError, format_values
from yeasayer.core.options import check_choice
from yeasayer.core.precision import AUTO, FLOAT32, MIXED, PRECISIONS

_WEIGHT_MEMORY_FRACTION = 0.85
# Device types on which float16 matrix products are faster than float32 ones.
FLOAT16_DEVICE_TYPES = ("cuda",)


def choose_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    choices = ["cpu"]
    if accelerator is not None:
        indexed_names = (f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))
        choices += [accelerator.type, *indexed_names]
    if name not in choices:
        raise InputError(
            f"--device {name!r} is not available. Choose from {format_values(choices)}."
        )
    return torch.device(name)


def build_device_map_options(device: torch.device) -> dict[str, Any]:
    """Return `from_pretrained` options. With no device index, the model fills GPUs in order."""
    if device.type != "cuda":
        return {}
    if device.index is not None or torch.cuda.device_count() == 1:
        return {"device_map": {"": device}}
    max_memory = {
        index: int(_WEIGHT_MEMORY_FRACTION * torch.cuda.mem_get_info(index)[0])
        for index in range(torch.cuda.device_count())
    }
    return {"device_map": "sequential", "max_memory": max_memory}


def choose_reduced_precision(dtype: str | None, device_type: str) -> str | None:
    """Return the precision to check against float32, or None where float32 is used unchecked."""
    check_choice("--dtype", dtype or AUTO, (AUTO, *PRECISIONS))
    if dtype in (None, AUTO):
        return MIXED if device_type in FLOAT16_DEVICE_TYPES else None
    return None if dtype == FLOAT32 else dtype
