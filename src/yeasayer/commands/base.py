"""The base classes of result objects, and factories for the state of a run."""

import hashlib
import io
import json
import sys
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl
from pydantic import PrivateAttr

from yeasayer.backends.environment import describe_environment
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.collection import Collection
from yeasayer.core.configs import DataConfig, ModelConfig
from yeasayer.core.errors import InputError
from yeasayer.core.options import DEFAULT_EXPORT_FORMATS
from yeasayer.core.progress import Progress
from yeasayer.core.records import Record
from yeasayer.core.redaction import Redactor
from yeasayer.core.stage_cache import use_stage_cache
from yeasayer.reporting.document import Document
from yeasayer.reporting.progress import TerminalProgress
from yeasayer.reporting.terminal_encoding import make_encodable
from yeasayer.storage.exports import write_exports
from yeasayer.storage.layout import RULE_FILENAMES
from yeasayer.storage.results import check_run_kind
from yeasayer.storage.run_context import RunContext
from yeasayer.storage.run_directory import (
    REPORT_FILENAME,
    RESULT_FILENAME,
    TRIALS_FILENAME,
    RunDirectory,
)
from yeasayer.storage.run_record import RunRecord

# For a rule that was fitted without labels.
UNMEASURED_RULE_NOTE = (
    "Without labels, nothing shows that the margin ranks these rows at all. Label a few dozen "
    "and audit them before you rely on it."
)


class BaseResult(Record):
    """A result that prints its summary, and displays its report in a notebook."""

    _run_directory: Path | None = PrivateAttr(default=None)
    _record: RunRecord = PrivateAttr(default_factory=RunRecord)

    @abstractmethod
    def build_report(self) -> Document: ...

    @property
    def folder(self) -> Path | None:
        """The directory in which the result was last saved."""
        return self._run_directory

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `result.json`, which `--json` also prints."""
        return self._redact().model_dump(mode="json")

    def summary(self, *, color: bool = False, width: int = 100, verbose: bool = False) -> str:
        """Return the text that the command prints. `verbose=True` adds the report's sections."""
        from yeasayer.reporting.terminal import render_terminal_text

        return render_terminal_text(self.build_report(), color=color, width=width, verbose=verbose)

    def save(self, folder: str | Path) -> Path:
        """Write the result, the report and the run's other files to the directory `folder`."""
        return self._save(folder)

    def _save(self, path: str | Path, preserved_filenames: Sequence[str] = ()) -> Path:
        run_directory = RunDirectory(path)
        preserved_filenames = RULE_FILENAMES if self._record.gate_failure else preserved_filenames
        check_run_kind(run_directory, getattr(self, "kind", "audit"))
        with cache_stage(run_directory, "charts"):
            run_directory.save(
                self._serialize_files(), self._get_collection(), self._record, preserved_filenames
            )
        self._run_directory = run_directory.path
        return run_directory.path

    def export(
        self, folder: str | Path, formats: str | Sequence[str] = DEFAULT_EXPORT_FORMATS
    ) -> list[Path]:
        """Write the report's figures (svg, pdf) and tables (csv, md, tex); return their paths."""
        from yeasayer.reporting.exports import render_exports

        format_names = formats.replace(",", " ").split() if isinstance(formats, str) else formats
        files = render_exports(
            self._redact().build_report(), [name.lower() for name in format_names]
        )
        return write_exports(Path(folder).expanduser(), files, self._record, self._run_directory)

    def _redact(self) -> Self:
        """Return the result without absolute paths or server addresses, for sharing."""
        fields = self.model_dump()
        redacted = Redactor(fields).redact(fields)
        return self if redacted == fields else self.model_validate(redacted)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in self.__private_attributes__ and name not in self.__pydantic_private__:
                raise InputError(
                    f"This result was loaded from {RESULT_FILENAME}, without the trials and fitted "
                    "models. Repeat the call that created it, which reuses all cached outputs."
                )
            return super().__getattr__(name)

    def __str__(self) -> str:
        return make_encodable(self.summary(), getattr(sys.stdout, "encoding", None) or "utf-8")

    def __repr__(self) -> str:
        document = self.build_report()
        verdicts = "; ".join(answer.verdict for answer in document.answers)
        return f"<{type(self).__name__}: {verdicts or document.finding}>"

    def _repr_html_(self) -> str:
        from yeasayer.reporting.html import render_notebook_html

        return render_notebook_html(self._redact().build_report())

    def _serialize_files(self) -> dict[str, bytes]:
        from yeasayer.reporting.html import render_html

        redacted = self._redact()
        return {
            RESULT_FILENAME: redacted.model_dump_json(indent=1).encode(),
            REPORT_FILENAME: render_html(redacted.build_report()).encode(),
        }

    def _get_collection(self) -> Collection | None:
        return None


class TableResult(BaseResult):
    """A result with a per-trial table."""

    _table: pl.DataFrame = PrivateAttr()

    @property
    def table(self) -> pl.DataFrame:
        """The contents of `trials.parquet`."""
        return self._table

    def _serialize_files(self) -> dict[str, bytes]:
        buffer, frame = io.BytesIO(), self.table
        if "model" in frame.columns:
            redactor = Redactor(self.model_dump())
            redacted_names = {name: redactor.redact(name) for name in frame["model"].unique()}
            frame = frame.with_columns(pl.col("model").replace(redacted_names))
        frame.write_parquet(buffer)
        return super()._serialize_files() | {TRIALS_FILENAME: buffer.getvalue()}


def create_progress(show_progress: bool) -> Progress:
    return TerminalProgress() if show_progress else Progress()


def create_run_context(
    directory: RunDirectory, configs: ConfigSet, show_progress: bool
) -> RunContext:
    """Return the context of a run whose `configs` include a `DataConfig` and a `ModelConfig`."""
    seed, device = configs[DataConfig].seed, configs[ModelConfig].local_device
    return RunContext(directory, create_progress(show_progress), seed, device)


def cache_stage(
    run_directory: RunDirectory, stage_name: str, device: str | None = None
) -> AbstractContextManager[None]:
    """Return a context in which results of the same code, libraries and `device` are reused."""
    if run_directory.memo is None or not run_directory.path.is_dir():
        return nullcontext()
    # A copy of the directory recomputes everything, so another person's results are not trusted.
    status = run_directory.path.stat()
    identity = [str(run_directory.path.resolve()), status.st_dev, status.st_ino]
    scope = hashlib.sha256(json.dumps([describe_environment(), identity, device]).encode())
    return use_stage_cache(run_directory.memo, stage_name, scope.hexdigest())
