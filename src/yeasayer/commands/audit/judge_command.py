"""The `judge` command line that applies an audit's recommendation."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeasayer.commands.audit.analysis.pipeline import Analysis
from yeasayer.commands.audit.result.recommendation import Recommendation
from yeasayer.core.configs import FILE_FIELDS, ModelConfig
from yeasayer.core.repairs import RepairName
from yeasayer.core.shell import format_flag_arguments, join_shell_words
from yeasayer.logs.log import PROMPT_COLUMN
from yeasayer.repairs.rule_file import IN_MEMORY_PREFIX
from yeasayer.repairs.text_classifier import TextClassifier
from yeasayer.storage.layout import TRIALS_FILENAME
from yeasayer.storage.run_record import RunRecord

_OUTPUT_FILENAMES = ("verdicts.csv", "new-verdicts.csv")
_REPEATED_MODEL_FIELDS = ("trust_remote_code", "top_logprobs", "timeout", "concurrency")
_AUXILIARY_FILE_OPTIONS = (("data", "prompt_file"), ("data", "corpus"), ("model", "chat_template"))


def add_judge_command(
    analysis: Analysis, record: RunRecord, run_directory: Path, api_key_env: str | None
) -> tuple[Recommendation | None, Recommendation | None]:
    """Return the recommendation with its command for this machine, and with one for sharing.

    There is no command if the run saves no rule, or if its model exists only in memory.
    """
    recommendation = analysis.result.recommendation
    if recommendation is None or recommendation.repair is None or record.gate_failure:
        return recommendation, recommendation
    revision = str(analysis.collection.setup.source.get("revision"))
    if revision.startswith(IN_MEMORY_PREFIX) and recommendation.repair != "text-classifier":
        return recommendation, recommendation
    command = _JudgeCommand(analysis, record, recommendation.repair, api_key_env)
    local, shared = (
        recommendation.model_copy(
            update={"command": command.format(run_directory, is_shared=is_shared)}
        )
        for is_shared in (False, True)
    )
    return local, shared


@dataclass(frozen=True)
class _JudgeCommand:
    """Builds the command that applies `repair` to the audited rows, so that it runs unchanged.

    Attributes:
        api_key_env: The audit's `--api-key-env`, which a run does not store.
    """

    analysis: Analysis
    record: RunRecord
    repair: RepairName
    api_key_env: str | None

    def format(self, run_directory: Path, *, is_shared: bool = False) -> str:
        """Return the command line. A path inside the working directory is relative to it.

        If `is_shared`, other paths are reduced to their base names. The command then reads the
        run's own table of trials if it can, so that it runs in the run's parent directory.
        """
        run_path, input_path = _make_relative(run_directory), self._find_input_file()
        needs_stored_rows = input_path is None or (
            is_shared and (run_path.is_absolute() or input_path.is_absolute())
        )

        def format_path(path: Path) -> str:
            text = path.name if is_shared and path.is_absolute() else str(path)
            return f".{os.sep}{text}" if text.startswith("-") else text

        run_word, fields = format_path(run_path), self._list_required_fields()
        # States have an entry for each input row, and the run's table omits the dropped rows.
        if needs_stored_rows and self._has_stored_fields(fields) and not self._reads_states:
            file_word = os.path.join(run_word, TRIALS_FILENAME)  # noqa: PTH118 (keeps "./")
            options = self._map_role_columns(fields, {role: role for role in self._roles})
            # The table's column is "margin", and a rule defaults to the column it was fitted on.
            if self._get_config("data").get("margin_column") and not self._reads_text:
                options["margin_column"] = "margin"
        else:
            file_word = format_path(input_path) if input_path else "FILE"
            data_config = self._get_config("data")
            options = {name: data_config.get(name) for name in FILE_FIELDS}
            options |= self._map_role_columns(fields, data_config)
        states = self.record.imported.get("states")
        if self._reads_states:
            options["states"] = format_path(_make_relative(Path(states.path))) if states else "FILE"
        options = {"repair": self.repair} | options | self._build_model_options()
        options["out"] = next(name for name in _OUTPUT_FILENAMES if name != file_word)
        words = ["yeasayer", "judge", run_word, file_word]
        for name, value in options.items():
            words += [] if value is None else format_flag_arguments(name, value)
        return join_shell_words(words)

    @property
    def _is_imported(self) -> bool:
        return "revision" not in self.analysis.collection.setup.source

    @property
    def _reads_text(self) -> bool:
        return self.analysis.repair_evaluations[self.repair].score == "text"

    @property
    def _reads_states(self) -> bool:
        return self._is_imported and self.analysis.repair_evaluations[self.repair].score == "probe"

    @property
    def _roles(self) -> dict[str, str | None]:
        task = self.analysis.collection.task
        return {"candidate": task.candidate, "context": task.context}

    def _get_config(self, key: str) -> dict[str, Any]:
        config = self.record.configs.get(key)
        return config if isinstance(config, dict) else {}

    def _find_input_file(self) -> Path | None:
        """Return the audited file, or None if there is none that `judge` can read for the rule."""
        if self._reads_text and self._is_imported and PROMPT_COLUMN in self._roles.values():
            return None  # The prompts of a log are not a column of its file.
        inputs, test = self.record.inputs, self.analysis.collection.test
        # A test file is recorded last. It is the only input if the main data is not a file.
        if test is not None and inputs and Path(inputs[-1].path).name == test.task.name:
            inputs = inputs[:-1]
        if self._is_imported:
            files = [file for role, file in self.record.imported.items() if role == "source"]
            files = files or [*inputs[:1]]
        else:
            auxiliary_names = {
                Path(str(self._get_config(key).get(name))).name
                for key, name in _AUXILIARY_FILE_OPTIONS
            }
            files = [file for file in inputs if Path(file.path).name not in auxiliary_names]
        paths = [Path(file.path) for file in files if file.sha256]
        is_table = len(paths) == 1 and paths[0].is_file() and paths[0].suffix != ".npy"
        return _make_relative(paths[0]) if is_table else None

    def _list_required_fields(self) -> tuple[str, ...]:
        """Return the fields of the task that the rule reads from each row."""
        task, evaluation = (
            self.analysis.collection.task,
            self.analysis.repair_evaluations[self.repair],
        )
        if self._reads_text and evaluation.linear_model is not None:
            collection = self.analysis.collection
            return TextClassifier.from_fit(collection, evaluation.linear_model).columns
        return () if self._is_imported else task.prompt.columns

    def _has_stored_fields(self, fields: tuple[str, ...]) -> bool:
        """Return True if `trials.parquet` has every column that the rule reads."""
        segments = self.analysis.repair_evaluations[self.repair].final_rule.segments
        return (
            {*fields} <= {*self._roles.values()}
            and self.analysis.collection.task.prompt.messages not in fields
            and (segments is None or segments.column in self.analysis.trial_table.columns)
        )

    def _map_role_columns(
        self, fields: tuple[str, ...], columns: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the options for those of `fields` whose role is in a column of another name."""
        return {
            role: columns.get(role)
            for role, field in self._roles.items()
            if field in fields and columns.get(role) != field
        }

    def _build_model_options(self) -> dict[str, Any]:
        if self._is_imported or self._reads_text:
            return {}
        source, config = self.analysis.collection.setup.source, self._get_config("model")
        options: dict[str, Any] = {"server": source.get("server"), "api_key_env": self.api_key_env}
        options |= {
            name: config.get(name)
            for name in _REPEATED_MODEL_FIELDS
            if config.get(name) != ModelConfig.model_fields[name].default
        }
        # `judge` takes no URL from a rule's file.
        if "://" in (extra_body := json.dumps(source.get("extra_body", {}))):
            options["extra_body"] = extra_body
        return options


def _make_relative(path: Path) -> Path:
    """Return `path` relative to the working directory if it is inside it, or else unchanged."""
    if not path.is_absolute():
        return path
    resolved_path, working_directory = path.resolve(), Path.cwd().resolve()
    is_inside = resolved_path.is_relative_to(working_directory)
    return resolved_path.relative_to(working_directory) if is_inside else path
