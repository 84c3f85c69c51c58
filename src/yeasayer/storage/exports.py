"""Write exported files, replacing only those that an earlier export wrote."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from yeasayer.core.errors import InputError, format_values
from yeasayer.core.files import catch_write_errors, open_atomic_path, write_text
from yeasayer.core.records import Record
from yeasayer.storage.manifest import compute_checksum, read_verified_file
from yeasayer.storage.output_paths import check_output_path
from yeasayer.storage.run_record import RunRecord

EXPORT_MANIFEST_FILENAME = ".yeasayer-export.json"


class ExportManifest(Record):
    """`files` holds the SHA-256 digests that exports have written under each file name."""

    files: dict[str, list[str]]


def write_exports(
    directory: Path, files: Mapping[str, bytes], record: RunRecord, run_directory: Path | None
) -> list[Path]:
    """Write `files` by name into `directory`, or none of them if any path is refused.

    Args:
        record: The inputs of the exported result.
        run_directory: Its run directory, if it was saved.
    """
    manifest_path = directory / EXPORT_MANIFEST_FILENAME
    digests: dict[str, list[str]] = {}
    with suppress(InputError, ValidationError):
        digests = ExportManifest.model_validate_json(read_verified_file(manifest_path, None)).files
    inputs, conflicting_names = [file.path for file in record.inputs], []
    for name, content in files.items():
        check_output_path(
            path := directory / name, inputs, [run_directory] if run_directory else []
        )
        allowed_digests = {compute_checksum(content), *digests.get(name, ())}
        with catch_write_errors(path):
            current_digests = (
                {compute_checksum(read_verified_file(path, None))} if path.exists() else set()
            )
        if not current_digests <= allowed_digests:
            conflicting_names.append(name)
        # The manifest is written first and keeps the old digest, so that a killed export resumes.
        digests[name] = sorted({compute_checksum(content), *current_digests})
    if conflicting_names:
        raise InputError(
            f"{str(directory)!r} holds {format_values(conflicting_names)}, which export did not "
            "write or which changed since. Move or delete those files, or give --out another "
            "directory."
        )
    if files:
        write_text(manifest_path, ExportManifest(files=digests).model_dump_json(indent=1))
    for name, content in files.items():
        with open_atomic_path(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    return [directory / name for name in files]
