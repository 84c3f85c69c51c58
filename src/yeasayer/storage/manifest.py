"""`yeasayer.json`: the format version of a run directory, and the checksums of its files."""

import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import ConfigDict, ValidationError

from yeasayer.core.errors import InputError
from yeasayer.core.records import Record

FORMAT_VERSION = 1
MANIFEST_FILENAME = "yeasayer.json"
MAX_FILE_BYTES = 8 << 30
_MAX_MANIFEST_BYTES = 1 << 20


class _FormatHeader(Record):
    model_config = ConfigDict(extra="ignore")
    format: int


class RunManifest(Record):
    """`files` maps each file of the last save to its SHA-256. It is None if none were recorded."""

    format: int
    files: dict[str, str] | None = None

    @classmethod
    def from_directory(cls, run_directory: Path) -> RunManifest | None:
        """Read the manifest of `run_directory`. Return None if it is missing or invalid."""
        with (
            suppress(OSError, ValidationError),
            (run_directory / MANIFEST_FILENAME).open("rb") as file,
        ):
            content = file.read(_MAX_MANIFEST_BYTES)
            if (
                format_version := _FormatHeader.model_validate_json(content).format
            ) > FORMAT_VERSION:
                raise InputError(
                    f"{str(run_directory)!r} has format version {format_version}, and this "
                    f"yeasayer supports versions up to {FORMAT_VERSION}. Upgrade yeasayer."
                )
            return cls.model_validate_json(content)
        return None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode()

    def verify_checksum(self, name: str, content: bytes) -> bool:
        return self.files is None or self.files.get(name) == compute_checksum(content)


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_verified_file(path: Path, manifest: RunManifest | None) -> bytes:
    """Return the content of `path`. Raise `InputError` if it fails the checksum in `manifest`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise build_unusable_file_error(
                path, f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB"
            )
        content = path.read_bytes()
    except OSError as error:
        raise build_unusable_file_error(path, "missing or damaged") from error
    if manifest is not None and not manifest.verify_checksum(path.name, content):
        raise build_unusable_file_error(path, "damaged, edited, or being replaced by another run")
    return content


def build_unusable_file_error(path: Path, problem: str) -> InputError:
    return InputError(
        f"{str(path)!r} is {problem}. Repeat the command that created this run: it reuses every "
        "cached output."
    )
