"""The private record of a run: its local paths and options, which shared files must not hold."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from pydantic import JsonValue

from yeasayer.core.records import Record

RECORD_FILENAME = ".yeasayer-private.json"
_MAX_RECORD_BYTES = 16 << 20


class InputFile(Record):
    """An input by absolute `path`. `sha256` is None for a directory or an unreadable file."""

    path: str
    sha256: str | None = None

    @classmethod
    def from_path(cls, path: str) -> InputFile:
        with suppress(OSError):
            if Path(path).is_file():
                with Path(path).open("rb") as file:
                    return cls(path=path, sha256=hashlib.file_digest(file, "sha256").hexdigest())
        return cls(path=path)


class RunRecord(Record):
    """A run's inputs, and the options that `analyze RUN` repeats.

    Attributes:
        directory: The absolute path of the run directory at the time of saving.
        trials_sha256: The digest of the loaded trials, if their source is not a regular file.
        rule_inputs: The inputs of an earlier run whose rule is still in use.
        models: The full name or path of each rule's model, by `get_model_key`.
        imported: For a table or log, the paths given as `source`, `states` and `labels`.
        options: The keyword options of `analyze`, or None if the run was not analyzed.
        configs: The values of the run's configs, defaults included, without any credential.
        gate_failure: Why the run failed `fail_under`, in which case it wrote no rule.
    """

    directory: str = ""
    inputs: tuple[InputFile, ...] = ()
    trials_sha256: str | None = None
    rule_inputs: tuple[InputFile, ...] = ()
    models: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    imported: dict[str, InputFile] = {}  # noqa: RUF012
    options: dict[str, JsonValue] | None = None
    configs: dict[str, JsonValue] = {}  # noqa: RUF012
    gate_failure: str | None = None

    @property
    def input_digests(self) -> list[str]:
        return sorted(filter(None, (self.trials_sha256, *(file.sha256 for file in self.inputs))))


def read_run_record(directory: Path) -> RunRecord | None:
    """Return the record in `directory`, or None if it is missing or invalid.

    If the run directory has moved, each path that moved along with it is updated.
    """
    try:
        with (directory / RECORD_FILENAME).open("rb") as file:
            record = RunRecord.model_validate(json.loads(file.read(_MAX_RECORD_BYTES)))
    except OSError, ValueError, RecursionError:
        return None

    def relocate_path(path: str) -> str:
        if not (record.directory and Path(path).is_absolute()):
            return path
        with suppress(ValueError):  # Windows has no relative path between drives.
            relocated_path = os.path.normpath(
                directory.resolve() / os.path.relpath(path, record.directory)
            )
            if os.path.lexists(relocated_path):
                return relocated_path
        return path

    def relocate_file(file: InputFile) -> InputFile:
        return InputFile(path=relocate_path(file.path), sha256=file.sha256)

    if record.directory == str(directory.resolve()):
        return record
    return record.model_copy(
        update={
            "inputs": tuple(map(relocate_file, record.inputs)),
            "rule_inputs": tuple(map(relocate_file, record.rule_inputs)),
            "models": {key: relocate_path(name) for key, name in record.models.items()},
            "imported": {role: relocate_file(file) for role, file in record.imported.items()},
        }
    )
