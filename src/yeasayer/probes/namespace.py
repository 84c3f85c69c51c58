"""Lets one solver run on numpy arrays and torch tensors, through the names that they share.

Throughout the solver, an annotation such as `Floats` also stands for a tensor on a device.
"""

import sys
from typing import Any

import numpy as np

from yeasayer.core.arrays import Floats


def get_namespace(array: Any) -> Any:
    """Return the module `numpy` or `torch`, whichever owns `array`."""
    return sys.modules["torch"] if is_tensor(array) else np


def is_tensor(array: object) -> bool:
    return not isinstance(array, np.ndarray) and hasattr(array, "data_ptr")


def copy_to_device_of(reference: Any, values: Any, dtype: Any = None) -> Any:
    """Return `values` in the namespace and on the device of `reference`. Copies only if needed."""
    return get_namespace(reference).asarray(values, dtype=dtype, device=reference.device)


def to_numpy(array: Any) -> Any:
    return array.cpu().numpy() if is_tensor(array) else array


def dot_rows(left: Floats, right: Floats) -> Floats:
    """Return the inner products along the last axis."""
    vecdot = np.vecdot if isinstance(left, np.ndarray) else get_namespace(left).linalg.vecdot
    products: Floats = vecdot(left, right)
    return products
