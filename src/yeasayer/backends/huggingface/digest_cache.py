"""The SHA-256 digests of large weights, kept in the user's cache directory between processes."""

import hashlib
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from yeasayer.core.errors import ResourceError
from yeasayer.core.files import write_text

# Hashing fewer bytes takes about as long as writing an entry.
MIN_CACHED_BYTES = 16 << 20
# A second write within one tick of the file system's clock would leave the timestamps unchanged.
MIN_FILE_AGE_SECONDS = 2


def get_cached_digest(identity: object, compute_digest: Callable[[], str]) -> str:
    """Return `compute_digest()`, which the JSON value `identity` must determine."""
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    path = user_cache_path("yeasayer") / "digests" / key
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := path.read_text()):
            return digest
    digest = compute_digest()
    with suppress(ResourceError):  # The home directory may be read-only.
        write_text(path, digest)
    return digest


def get_file_version(path: Path) -> list[int]:
    """Return the metadata that a write to `path` changes. Unlike mtime, ctime cannot be reset."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def get_file_digest(path: Path) -> str:
    def compute_digest() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    version = _, size, *timestamps = get_file_version(path)
    if size < MIN_CACHED_BYTES or time.time() - max(timestamps) / 1e9 < MIN_FILE_AGE_SECONDS:
        return compute_digest()
    return get_cached_digest([str(path.resolve()), version], compute_digest)
