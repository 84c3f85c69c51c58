"""Load a rule, with what its audit recorded, from a path or from a result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from yeasayer.commands.base import BaseResult
from yeasayer.commands.judge.rule_selection import SelectedRule, select_rule
from yeasayer.core.errors import InputError
from yeasayer.repairs.rule_io import find_model_name
from yeasayer.storage.layout import TRIALS_FILENAME
from yeasayer.storage.results import read_trials
from yeasayer.storage.run_directory import RunDirectory
from yeasayer.storage.run_record import RunRecord, read_run_record
from yeasayer.tables.read import expand_user_path

type RuleSource = str | Path | BaseResult

_KINDS_WITH_RULES = ("audit", "calibrate")


@dataclass(frozen=True)
class AuditedRule:
    """A rule and its run.

    Attributes:
        path: The run directory or rule file, or None for an unsaved result.
        model_name: The name or path by which the audit opened its model.
        load_trials: Returns the audit's table of trials, or None if it is unavailable.
    """

    selected_rule: SelectedRule
    path: Path | None
    record: RunRecord | None
    model_name: str | None
    load_trials: Callable[[], pl.DataFrame | None]

    @classmethod
    def from_source(cls, source: RuleSource, repair: str | None) -> AuditedRule:
        if isinstance(source, BaseResult):
            return cls._from_result(source, repair)
        if not (isinstance(source, str) or hasattr(source, "__fspath__")):
            raise InputError(
                "A rule must be a run directory, a rule file, or the result of audit, analyze or "
                f"calibrate; got {type(source).__name__}."
            )
        path = expand_user_path(source)
        selected_rule = select_rule(path, repair)
        directory = path if path.is_dir() else path.parent
        record, model = read_run_record(directory), selected_rule.rule_file.model
        # After a failed gate, the record and the trials belong to a later run than the rule.
        record = None if record and record.gate_failure else record
        load_trials = partial(_load_trials, directory if record else None)
        model_name = find_model_name(path, model) if model else None
        return cls(selected_rule, path, record, model_name, load_trials)

    def is_trials_file(self, source: object) -> bool:
        """Return True if `source` is the path of the `trials.parquet` beside the rule."""
        if self.path is None or not isinstance(source, str | Path):
            return False
        directory = self.path if self.path.is_dir() else self.path.parent
        with suppress(OSError):
            return expand_user_path(source).samefile(directory / TRIALS_FILENAME)
        return False

    @classmethod
    def _from_result(cls, result: BaseResult, repair: str | None) -> AuditedRule:
        if (kind := getattr(result, "kind", "audit")) not in _KINDS_WITH_RULES:
            raise InputError(
                f"A result of kind {kind!r} has no rule. Pass the result of audit, analyze or "
                "calibrate."
            )
        if failure := result._record.gate_failure:
            raise InputError(f"The result has no rule, because it failed its gate: {failure}.")
        try:
            files = result._serialize_files()
        except InputError:
            # A result that was loaded from `result.json` has its rules only in its directory.
            if result.folder is None:
                raise
            return cls.from_source(result.folder, repair)
        # Its directory may hold a later run by now, so the rule is loaded from a private copy.
        with TemporaryDirectory(prefix="yeasayer-") as directory:
            RunDirectory(directory).save(files, None, result._record)
            try:
                audited_rule = cls.from_source(directory, repair)
            except InputError as error:
                raise InputError(error.args[0].replace(directory, "the result")) from None
        trials = getattr(result, "table", None)
        return replace(audited_rule, path=result.folder, load_trials=lambda: trials)


def _load_trials(directory: Path | None) -> pl.DataFrame | None:
    with suppress(InputError):
        return None if directory is None else read_trials(RunDirectory(directory))
    return None
