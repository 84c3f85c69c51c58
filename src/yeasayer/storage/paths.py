"""Resolve `out` to a run directory, and name the default directories."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeasayer.storage.run_directory import RunDirectory
from yeasayer.storage.run_record import RunRecord, read_run_record

_MAX_NAME_PART_LENGTH = 60
# These affect where and how fast a model runs, but not its requests.
_EXECUTION_OPTIONS = (
    *("device", "trust_remote_code", "ray", "workers"),
    *("concurrency", "timeout", "api_key_env"),
)


@dataclass(frozen=True)
class DefaultDirectory:
    """A value of `out` that selects a subdirectory of `parent` named after the run."""

    parent: str | Path


RunDestination = str | Path | DefaultDirectory | None


def get_source_name(source: object, default: str = "model") -> str | Path:
    """Return the name or path of a model or task, or `default` if `source` is an object."""
    return source if isinstance(source, str | Path) else default


def select_variant(
    options: Mapping[str, Any], excluded_names: Iterable[str] = ()
) -> dict[str, Any]:
    """Return the set options that change a run's data or requests, except `excluded_names`."""
    ignored_names = {*_EXECUTION_OPTIONS, *excluded_names}
    variant = {
        name: value
        for name, value in options.items()
        if name not in ignored_names and value is not None
    }
    return {name: value for name, value in variant.items() if name != "seed" or value != 0}


def resolve_run_directory(
    out: RunDestination,
    name_parts: Sequence[object],
    *settings: object,
    record: RunRecord | None = None,
    variant: Mapping[str, Any] | None = None,
) -> RunDirectory:
    """Open a run directory. Runs that differ in any argument get different default directories.

    `name_parts` and `settings` determine the base name, which must never change: users have paid
    for the responses that are cached under it. A `variant`, or input files with other contents,
    add a suffix. Directories with the same base name reuse each other's cached responses.

    Args:
        record: The run's inputs, which its files must not replace.
    """
    record = record or RunRecord()
    if isinstance(out, DefaultDirectory):
        slugs = [
            re.sub(r"[^\w.]+", "-", Path(str(name)).name)[:_MAX_NAME_PART_LENGTH]
            for name in name_parts
        ]
        base_path = Path(out.parent).expanduser() / "-".join(
            [*slugs, _hash_key(name_parts, settings)]
        )
        path, stored_record = base_path, read_run_record(base_path)
        if variant or (stored_record and stored_record.input_digests != record.input_digests):
            path = base_path.with_name(
                f"{base_path.name}-{_hash_key(variant, record.input_digests)}"
            )
        related_runs = {base_path, *base_path.parent.glob(f"{base_path.name}-*")} - {path}
        run_directory = RunDirectory(path, sorted(related_runs))
    else:
        run_directory = RunDirectory(out)
    run_directory.check_inputs(record)
    return run_directory


def _hash_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:6]
