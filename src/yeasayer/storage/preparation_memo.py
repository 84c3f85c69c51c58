"""The `Memo` of a run directory, which holds what a local backend prepared without its weights."""

import gzip
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from yeasayer.storage.manifest import MANIFEST_FILENAME
from yeasayer.storage.writes import lock_run_directory, write_files_atomically

MEMO_DIRECTORY = "prepared"


class PreparationMemo:
    """One gzip file for each key, whose CRC detects damage. `related_runs` are only read."""

    def __init__(self, run_directory: Path, related_runs: Sequence[Path] = ()) -> None:
        self._run_directory, self._related_runs = run_directory, related_runs
        self._pending_files: dict[Path, bytes] = {}

    def get_value(self, key: str) -> Any:
        for directory in (self._run_directory, *self._related_runs):
            with suppress(OSError, EOFError, ValueError, zlib.error):
                return json.loads(gzip.decompress(_get_path(directory, key).read_bytes()))
        return None

    def set_value(self, key: str, value: object) -> None:
        content = gzip.compress(json.dumps(value).encode(), compresslevel=1)
        self._pending_files[_get_path(self._run_directory, key)] = content
        self.flush_values()

    def flush_values(self) -> None:
        """Write the pending values if the run exists: a rejected command creates no directory."""
        if self._pending_files and (self._run_directory / MANIFEST_FILENAME).exists():
            with lock_run_directory(self._run_directory):
                write_files_atomically(self._pending_files)
            self._pending_files.clear()


def _get_path(run_directory: Path, key: str) -> Path:
    return run_directory / MEMO_DIRECTORY / f"{key}.json.gz"
