"""Write files atomically."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yeasayer.core.errors import InputError, ResourceError

DEFAULT_RUNS_DIRECTORY = "runs"
_PARTIAL_FILE_PATTERN = f".{'[0-9a-f]' * 16}.partial*"
# Without a lock to show that its writer has exited, a partial file is stale after this time.
_STALE_FILE_AGE_SECONDS = 3600


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path that `path` refers to, with `~` and symbolic links resolved."""
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 (Path's raises for `~unknown`)


@contextmanager
def catch_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, to a `ResourceError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise ResourceError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Free disk space or choose "
            "another path, and repeat the command."
        ) from error


@contextmanager
def open_partial_path(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield a hidden temporary path next to `path`, and delete it on exit unless it was renamed."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial{suffix or path.suffix}")
    with catch_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.exists():
                # The existing file may be private, so its replacement starts as owner-only.
                temporary_path.touch(mode=0o600)
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)


def finalize_partial_file(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path`, and copy to it the mode and group of `path`."""
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    # `path` may not exist, and some file systems have no modes.
    with suppress(OSError):
        shutil.copymode(path, temporary_path)
        if os.name == "posix":
            os.chown(temporary_path, -1, path.stat().st_gid)


def discard_partial_files(directory: Path, min_age_seconds: float = float("-inf")) -> None:
    """Delete the partial files that killed processes left in `directory`."""
    for path in directory.glob(_PARTIAL_FILE_PATTERN):
        # The file may belong to another user, or have just been renamed.
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > min_age_seconds:
                path.unlink()


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and atomically replace `path` with it if the block succeeds.

    `~` is expanded. A symbolic link is preserved, and its target is replaced.
    """
    target = resolve_path(path)
    with open_partial_path(target, path.suffix) as temporary_path:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {str(path)!r}: it is not a regular file.")
        discard_partial_files(target.parent, _STALE_FILE_AGE_SECONDS)
        yield temporary_path
        finalize_partial_file(temporary_path, target)
        temporary_path.replace(target)


def write_text(path: Path, text: str) -> None:
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
