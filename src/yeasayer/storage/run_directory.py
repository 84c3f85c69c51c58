"""The run directory: cached outputs, the collection that they belong to, and result files."""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import is_none
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field, ValidationError
from rich.filesize import decimal

from yeasayer.core.collection import Collection, InferenceSettings
from yeasayer.core.errors import InputError, ResourceError, format_values
from yeasayer.core.files import catch_write_errors, discard_partial_files, resolve_path
from yeasayer.core.records import Record
from yeasayer.core.task import Task
from yeasayer.storage.history import archive_files
from yeasayer.storage.layout import COLLECTION_FILENAME as COLLECTION_FILENAME
from yeasayer.storage.layout import DERIVED_FILENAMES as DERIVED_FILENAMES
from yeasayer.storage.layout import (
    OWNED_FILENAMES,
    RULE_FILENAMES,
    SAVED_FILENAMES,
    find_owning_run,
    is_run_directory,
)
from yeasayer.storage.layout import PROBE_FILENAME as PROBE_FILENAME
from yeasayer.storage.layout import REPORT_FILENAME as REPORT_FILENAME
from yeasayer.storage.layout import RESULT_FILENAME as RESULT_FILENAME
from yeasayer.storage.layout import THRESHOLD_FILENAME as THRESHOLD_FILENAME
from yeasayer.storage.layout import TRIALS_FILENAME as TRIALS_FILENAME
from yeasayer.storage.manifest import (
    FORMAT_VERSION,
    RunManifest,
    build_unusable_file_error,
    compute_checksum,
    read_verified_file,
)
from yeasayer.storage.manifest import MANIFEST_FILENAME as MANIFEST_FILENAME
from yeasayer.storage.output_cache import (
    OUTPUT_CACHE_DIRECTORY,
    CachedOutputBatch,
    OutputCache,
    has_shards,
)
from yeasayer.storage.output_paths import check_not_input
from yeasayer.storage.preparation_memo import MEMO_DIRECTORY, PreparationMemo
from yeasayer.storage.run_record import RECORD_FILENAME, RunRecord, read_run_record
from yeasayer.storage.writes import lock_run_directory, write_files_atomically


class _CollectionFile(Record):
    task: Task
    setup: InferenceSettings
    keys: list[str]
    variants: dict[str, list[str]]
    test: _CollectionFile | None = Field(default=None, exclude_if=is_none)


class RunDirectory:
    """A run's files, created on the first write. If `path` is None, the directory is temporary.

    `related_runs` are other run directories whose cached outputs this one may reuse.
    """

    def __init__(self, path: str | Path | None = None, related_runs: Sequence[Path] = ()) -> None:
        self._related_runs = related_runs
        with catch_write_errors(Path("$TMPDIR")):
            self._temporary_directory = (
                TemporaryDirectory(prefix="yeasayer-") if path is None else None
            )
        self.path = Path(
            self._temporary_directory.name if self._temporary_directory else str(path)
        ).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{str(self.path)!r} is a file. Give --out a directory for the run.")
        existing_names = [
            name for name in (MANIFEST_FILENAME, *SAVED_FILENAMES) if (self.path / name).exists()
        ]
        # Read once, so that all reads are verified against one save, despite concurrent writers.
        self._manifest = RunManifest.from_directory(self.path)
        if existing_names and self._manifest is None and not has_shards(self.path):
            raise InputError(
                f"{str(self.path)!r} is not a run directory, and contains "
                f"{format_values(existing_names)}, which a run would overwrite. Give --out another "
                "directory."
            )
        self._has_discarded_partial_files = False
        self.memo = None if path is None else PreparationMemo(self.path, related_runs)

    @classmethod
    def from_existing(cls, path: str | Path) -> RunDirectory:
        directory = Path(path).expanduser()
        if not is_run_directory(directory):
            raise InputError(
                f"{str(path)!r} is not a run directory. Pass the directory that an audit wrote."
            )
        return cls(path)

    @cached_property
    def output_cache(self) -> OutputCache:
        return OutputCache(self.path, self._temporary_directory, self._related_runs)

    def check_inputs(self, record: RunRecord) -> None:
        """Raise `InputError` if a save would replace one of the inputs in `record`."""
        for name in OWNED_FILENAMES:
            check_not_input(self.path / name, [file.path for file in record.inputs])

    def initialize_directory(self, required_bytes: int = 0) -> None:
        """Create the directory and check for `required_bytes` of free space, to fail early."""
        with lock_run_directory(self.path):
            if not self._has_discarded_partial_files:
                for name in (".", OUTPUT_CACHE_DIRECTORY, MEMO_DIRECTORY):
                    discard_partial_files(self.path / name)
                self._has_discarded_partial_files = True
            if RunManifest.from_directory(self.path) is None:
                write_files_atomically(
                    {self.path / MANIFEST_FILENAME: RunManifest(format=FORMAT_VERSION).to_bytes()}
                )
        if self.memo is not None:
            self.memo.flush_values()
        if required_bytes > (free_bytes := shutil.disk_usage(self.path).free):
            raise ResourceError(
                f"The hidden states need {decimal(required_bytes)}, and {str(self.path)!r} has "
                f"{decimal(free_bytes)} free. Use another --out, a --limit, fewer --layers, or "
                "--no-states."
            )

    def read_file(self, name: str) -> bytes:
        return read_verified_file(self.path / name, self._manifest)

    def read_record[RecordType: Record](
        self, name: str, record_class: type[RecordType]
    ) -> RecordType:
        try:
            return record_class.model_validate_json(self.read_file(name))
        except ValidationError as error:
            raise build_unusable_file_error(
                self.path / name, "damaged, or of another kind of run"
            ) from error

    def load_collection(self) -> Collection:
        if (
            not (self.path / COLLECTION_FILENAME).exists()
            and (self.path / RESULT_FILENAME).exists()
        ):
            raise InputError(
                f"{str(self.path)!r} holds another kind of run, without the outputs of an audit. "
                "Name the directory that audit or analyze wrote."
            )
        return self._restore_collection(self.read_record(COLLECTION_FILENAME, _CollectionFile))

    def _restore_collection(self, collection_file: _CollectionFile) -> Collection:
        variants = {
            name: self.output_cache.get(keys) for name, keys in collection_file.variants.items()
        }
        return Collection(
            collection_file.task,
            self.output_cache.get(collection_file.keys),
            collection_file.setup,
            variants,
            self._restore_collection(collection_file.test) if collection_file.test else None,
        )

    def save(
        self,
        files: Mapping[str, bytes],
        collection: Collection | None = None,
        record: RunRecord | None = None,
        preserved: Sequence[str] = (),
    ) -> None:
        """Write the derived `files`, and remove those that were computed from other outputs.

        Imported outputs are not copied, because their source file contains them. A replaced or
        removed rule is archived in `history/`, as is a file that the last save did not write.

        `preserved` names the rule files to leave unchanged, whether present or absent.
        """
        if record is not None:
            self.check_inputs(record)
        self.initialize_directory()
        collection_file = self._store_collection(collection) if collection else None
        files = {name: content for name, content in files.items() if name not in preserved}
        if collection_file is not None:
            files = {COLLECTION_FILENAME: collection_file.model_dump_json().encode(), **files}
        with lock_run_directory(self.path):
            if (self.path / COLLECTION_FILENAME).exists() and collection_file is None:
                raise InputError(
                    f"{str(self.path)!r} contains an audit of a model, which this run would "
                    "overwrite. Give --out another directory."
                )
            unchanged_names = {
                name for name, content in files.items() if self._has_content(name, content)
            }
            if files.keys() == unchanged_names == {
                COLLECTION_FILENAME
            } and self._verify_collection_checksum(files[COLLECTION_FILENAME]):
                return
            preserved_names = [name for name in preserved if (self.path / name).exists()]
            if record is not None:
                files[RECORD_FILENAME] = self._serialize_record(record, bool(preserved_names))
            self._replace_files(files, unchanged_names, preserved_names)

    def _serialize_record(self, record: RunRecord, has_earlier_rule: bool) -> bytes:
        update: dict[str, object] = {"directory": str(self.path.resolve()), "rule_inputs": ()}
        if has_earlier_rule and (previous_record := read_run_record(self.path)):
            update["models"] = previous_record.models | record.models
            update["rule_inputs"] = previous_record.rule_inputs or previous_record.inputs
        # Unlike pydantic's encoder, this one accepts a path that is not valid Unicode.
        return json.dumps(record.model_copy(update=update).model_dump(), indent=1).encode()

    def _replace_files(
        self, files: Mapping[str, bytes], unchanged: set[str], preserved: Sequence[str]
    ) -> None:
        previous_manifest = RunManifest.from_directory(self.path)
        digests = (previous_manifest and previous_manifest.files) or {}
        if previous_manifest is None or previous_manifest.files is None:
            digests = {
                name: compute_checksum((self.path / name).read_bytes()) for name in preserved
            }
        # Old files are removed first, so that a kill never mixes two runs. The result is removed
        # first and written last, so that a directory with a result is complete.
        old_names = [
            name
            for name in dict.fromkeys((*reversed(SAVED_FILENAMES), *files))
            if name not in (*unchanged, *preserved)
        ]
        existing_names = [
            name for name in old_names if name != RECORD_FILENAME and (self.path / name).exists()
        ]
        modified_names = [
            name
            for name in existing_names
            if digests.get(name) != compute_checksum((self.path / name).read_bytes())
        ]
        archived_names = [
            name for name in existing_names if name in (*RULE_FILENAMES, *modified_names)
        ]
        archive_directory = archive_files(self.path, archived_names) if archived_names else None

        paths = {name: self.path / name for name in old_names}
        for name in (files.keys() & existing_names) - {*modified_names}:
            # A symbolic link stays, unless it leads to a file that is not this run's.
            if find_owning_run(target := resolve_path(paths[name])) is None:
                paths[name] = target
        digests = {name: digests[name] for name in preserved if name in digests}
        manifest = RunManifest(
            format=FORMAT_VERSION,
            files=digests | {name: compute_checksum(content) for name, content in files.items()},
        )
        new_files = {
            paths[name]: files[name]
            for name in sorted(files, key=RESULT_FILENAME.__eq__)
            if name not in unchanged
        }
        write_files_atomically(
            {self.path / MANIFEST_FILENAME: manifest.to_bytes(), **new_files},
            paths_to_remove=paths.values(),
        )
        self._manifest = manifest
        for name in archived_names:
            action = "replaced" if name in files else "withdrawn"
            logging.getLogger(__name__).warning(
                f"The earlier {name} was {action}, and is kept in {str(archive_directory)!r}."
            )

    def _verify_collection_checksum(self, content: bytes) -> bool:
        manifest = RunManifest.from_directory(self.path)
        return manifest is not None and manifest.verify_checksum(COLLECTION_FILENAME, content)

    def _has_content(self, name: str, content: bytes) -> bool:
        path = self.path / name
        return (
            path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
        )

    def _store_collection(self, collection: Collection) -> _CollectionFile | None:
        keys = []
        for outputs in (collection.outputs, *collection.variants.values()):
            if not isinstance(outputs, CachedOutputBatch):
                return None
            self.output_cache.copy(outputs)
            keys.append(list(outputs.keys))
        variants = dict(zip(collection.variants, keys[1:], strict=True))
        return _CollectionFile(
            task=collection.task.drop_unused_columns(),
            setup=collection.setup,
            keys=keys[0],
            variants=variants,
            test=self._store_collection(collection.test) if collection.test else None,
        )
