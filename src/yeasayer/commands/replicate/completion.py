"""Record that a study is finished, and detect later changes to its code, inputs or files."""

import hashlib
import json
from functools import cache
from importlib import resources
from pathlib import Path

from yeasayer.core.files import write_text

COMPLETION_FILENAME = "finished.json"
_SOURCE_ROOT = Path(str(resources.files("yeasayer")))
# Source files with this in their path schedule and score studies, and change no study's result.
_EXCLUDED_SUBSTRING = "replicat"


def is_finished(directory: Path, inputs: object) -> bool:
    """Return True if the completion record matches the current code, `inputs` and files."""
    try:
        stored_record = (directory / COMPLETION_FILENAME).read_bytes()
        return stored_record == _build_completion_record(directory, inputs).encode()
    except OSError:
        return False


def mark_finished(directory: Path, inputs: object) -> None:
    write_text(directory / COMPLETION_FILENAME, _build_completion_record(directory, inputs))


def compute_directory_digest(directory: Path) -> str:
    """Hash the files of a run directory. Shards are content-addressed, so name and size suffice."""

    def get_fingerprint(path: Path) -> object:
        is_top_level = path.parent == directory
        return _compute_digest(path.read_bytes()) if is_top_level else path.stat().st_size

    paths = (path for path in sorted(directory.rglob("[!.]*")) if path.is_file())
    return _compute_digest(
        [(path.name, get_fingerprint(path)) for path in paths if path.name != COMPLETION_FILENAME]
    )


@cache
def compute_source_digest() -> str:
    """Hash the source files that determine a study's result.

    The package version alone would not change when a checkout is edited.
    """
    names = sorted(
        path.relative_to(_SOURCE_ROOT).as_posix()
        for path in _SOURCE_ROOT.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    )
    included_names = [name for name in names if _EXCLUDED_SUBSTRING not in name]
    if not 0 < len(included_names) < len(names):
        raise FileNotFoundError(
            f"Expected source files both with and without {_EXCLUDED_SUBSTRING!r} in their path "
            f"in {str(_SOURCE_ROOT)!r}; {len(included_names)} of {len(names)} are without it."
        )
    return _compute_digest(
        [(name, _compute_digest((_SOURCE_ROOT / name).read_bytes())) for name in included_names]
    )


def _build_completion_record(directory: Path, inputs: object) -> str:
    files_digest = compute_directory_digest(directory)
    return json.dumps(
        {"code": compute_source_digest(), "inputs": _compute_digest(inputs), "files": files_digest}
    )


def _compute_digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()
