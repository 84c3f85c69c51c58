"""Check that an output path may be written. Every command calls this before it writes."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from yeasayer.core.errors import InputError
from yeasayer.core.files import DEFAULT_RUNS_DIRECTORY, catch_write_errors, resolve_path
from yeasayer.storage.layout import RESULT_FILENAME, find_owning_run
from yeasayer.storage.manifest import read_verified_file
from yeasayer.storage.run_record import RECORD_FILENAME, read_run_record


def check_output_path(
    path: str | os.PathLike[str],
    inputs: Iterable[object] = (),
    runs: Iterable[str | os.PathLike[str]] = (),
    *,
    search_runs: bool = True,
) -> None:
    """Raise `InputError` if `path` is an input, a run's source data or a run's own file.

    Args:
        path: The file to write. Links and `~` are resolved.
        inputs: Whatever the command reads. A directory covers the files in it. Values that are
            not paths, such as None or a data frame, are ignored.
        runs: The runs that the command reads, each as a directory or as a file in one.
        search_runs: Also protect the source data of the runs beside `path` and in the working
            directory.
    """
    with catch_write_errors(Path(path)):
        target = resolve_path(path)
        check_not_input(path, inputs)
        for candidate in (target, resolve_path(Path(path).parent) / Path(path).name):
            if (owner := find_owning_run(candidate)) is not None:
                raise _build_error(path, f"it belongs to the run {str(owner)!r}")
        if not target.exists():
            return
        if any(map(target.is_relative_to, list_paths(inputs))):
            raise _build_error(path, "it is in a directory that this command reads")
        for run in list_paths(runs):
            directory = run if run.is_dir() else run.parent
            check_not_input(path, [run])
            _check_not_source(path, directory)
        for directory in _find_nearby_runs(target) if search_runs else ():
            _check_not_source(path, directory)


def check_not_input(path: str | os.PathLike[str], inputs: Iterable[object]) -> None:
    """Raise `InputError` if `path` and one of `inputs` are the same file."""
    if _is_same_file_as_any(path, inputs):
        raise _build_error(path, "it is an input of this command")


def list_paths(values: Iterable[object]) -> list[Path]:
    """Return the resolved path of each value that names an existing file or directory."""
    paths = []
    for value in values:
        if isinstance(value, str | os.PathLike) and os.fspath(value):
            with suppress(OSError, ValueError):
                if (path := resolve_path(value)).exists():
                    paths.append(path)
    return paths


def _is_same_file_as_any(path: str | os.PathLike[str], candidates: Iterable[object]) -> bool:
    return any(
        resolved.samefile(other)
        for resolved in list_paths([path])
        for other in list_paths(candidates)
    )


def _check_not_source(path: str | os.PathLike[str], run_directory: Path) -> None:
    record = read_run_record(run_directory)
    if record is not None and (record.inputs or record.rule_inputs):
        sources = list_paths(file.path for file in (*record.inputs, *record.rule_inputs))
        is_source = _is_same_file_as_any(path, sources) or any(
            map(resolve_path(path).is_relative_to, sources)
        )
    else:
        is_source = _read_task_name(run_directory) in (Path(path).name, resolve_path(path).name)
    if is_source:
        raise _build_error(path, f"it is source data of the run {str(run_directory)!r}")


def _read_task_name(run_directory: Path) -> object:
    """Return the base name of the source data, for a run that recorded no inputs."""
    with suppress(ValueError, AttributeError, RecursionError):
        result = json.loads(read_verified_file(run_directory / RESULT_FILENAME, None))
        return result.get("provenance", result).get("task")
    return None


def _find_nearby_runs(target: Path) -> Iterator[Path]:
    for root in {target.parent, Path.cwd()}:
        for pattern in ("", "*/", f"{DEFAULT_RUNS_DIRECTORY}/*/"):
            yield from (record.parent for record in root.glob(pattern + RECORD_FILENAME))


def _build_error(path: str | os.PathLike[str], reason: str) -> InputError:
    return InputError(f"Cannot write {os.fspath(path)!r}: {reason}. Give --out another path.")
