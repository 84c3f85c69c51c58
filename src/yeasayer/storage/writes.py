"""Locked, atomic writes to a run directory."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from yeasayer.core.files import catch_write_errors, finalize_partial_file, open_partial_path


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Acquire the write lock. While it is held, any partial file is from a killed process."""
    with catch_write_errors(run_directory), FileLock(run_directory / ".lock"):
        yield


def write_files_atomically(
    files: Mapping[Path, bytes],
    paths_to_remove: Iterable[Path] = (),
    mode_directory: Path | None = None,
) -> None:
    """Remove `paths_to_remove`, then rename `files` into place in order.

    All content is written first, so a full disk changes nothing.

    Each file takes the mode of the file that it replaces, or of the file with its name in
    `mode_directory`.
    """
    with ExitStack() as cleanup:
        temporary_paths = {}
        for path, content in files.items():
            temporary_paths[path] = cleanup.enter_context(open_partial_path(path))
            temporary_paths[path].write_bytes(content)
            finalize_partial_file(
                temporary_paths[path], mode_directory / path.name if mode_directory else path
            )
        for path in paths_to_remove:
            path.unlink(missing_ok=True)
        for path, temporary_path in temporary_paths.items():
            with catch_write_errors(path):
                temporary_path.replace(path)
