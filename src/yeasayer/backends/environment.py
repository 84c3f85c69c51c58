"""Identify the code and the devices of this process, without importing torch."""

import hashlib
import os
import platform
import sys
from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_GPU_DEVICE_PATTERNS = ("nvidia*", "kfd", "dxg", "dri/*")
_DEVICE_VARIABLE_SUFFIXES = ("VISIBLE_DEVICES", "AFFINITY_MASK")


def describe_environment() -> list[object]:
    """Return JSON values that change with the interpreter, any library, or the visible GPUs."""
    device_variables = {
        name: value
        for name, value in os.environ.items()
        if name.endswith(_DEVICE_VARIABLE_SUFFIXES)
    }
    device_paths = [path for pattern in _GPU_DEVICE_PATTERNS for path in Path("/dev").glob(pattern)]
    return [
        [sys.version, sys.platform, platform.machine()],
        _describe_installed_code(),
        sorted(map(str, device_paths)),
        sorted(device_variables.items()),
    ]


@cache
def _describe_installed_code() -> tuple[str, ...]:
    """Return a digest of this package's source, and the name and version of every distribution."""
    # The version number does not identify the source in a clone.
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    # importlib.metadata would open a file for each distribution.
    names = (path.name for entry in sys.path for path in sorted(Path(entry).glob("*.*-info")))
    return digest.hexdigest(), *dict.fromkeys(names)
