"""The result object of `audit` and `analyze`."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import polars as pl
from pydantic import PrivateAttr

from yeasayer.commands.audit.analysis import pipeline
from yeasayer.commands.audit.judge_command import add_judge_command
from yeasayer.commands.audit.report.document import build_audit_report
from yeasayer.commands.audit.result import AuditResult
from yeasayer.commands.audit.result.recommendation import Recommendation
from yeasayer.commands.audit.rules import serialize_rules
from yeasayer.commands.audit.stored_run import (
    load_all_label_errors,
)
from yeasayer.commands.base import TableResult
from yeasayer.core.collection import Collection
from yeasayer.core.options import DEFAULT_EXPORT_FORMATS
from yeasayer.reporting.document import Document
from yeasayer.storage.layout import TEST_TRIALS_FILENAME


class Audit(AuditResult, TableResult):
    """The fields of `result.json` as attributes, with the per-trial table."""

    _analysis: pipeline.Analysis = PrivateAttr()
    _test_table: pl.DataFrame | None = PrivateAttr(default=None)
    _api_key_env: str | None = PrivateAttr(default=None)
    _shared_recommendation: Recommendation | None = PrivateAttr(default=None)

    @property
    def gate_failure(self) -> str | None:
        """Why the run failed `fail_under`, or None. Saving a failed run changes no rule file."""
        return self._record.gate_failure

    def build_report(self) -> Document:
        return build_audit_report(self)

    def export(
        self, folder: str | Path, formats: str | Sequence[str] = DEFAULT_EXPORT_FORMATS
    ) -> list[Path]:
        """Write the report's figures and tables, with every suspected label error."""
        table = (self.__pydantic_private__ or {}).get("_table")
        update = {"label_errors": load_all_label_errors(self, table, self.folder)}
        return super(Audit, self.model_copy(update=update)).export(folder, formats)

    def _save(self, path: str | Path, preserved_filenames: Sequence[str] = ()) -> Path:
        local, self._shared_recommendation = add_judge_command(
            self._analysis, self._record, Path(path).expanduser(), self._api_key_env
        )
        # The command names the run directory, so this one field changes after construction.
        object.__setattr__(self, "recommendation", local)
        return super()._save(path, preserved_filenames)

    def _redact(self) -> Self:
        update = {"recommendation": self._shared_recommendation or self.recommendation}
        return super(Audit, self.model_copy(update=update))._redact()

    def _serialize_files(self) -> dict[str, bytes]:
        margin_column = (self._record.options or {}).get("margin_column")
        files = super()._serialize_files()
        if self._test_table is not None:
            self._test_table.write_parquet(buffer := io.BytesIO())
            files[TEST_TRIALS_FILENAME] = buffer.getvalue()
        return files | serialize_rules(
            self._analysis, margin_column if isinstance(margin_column, str) else None
        )

    def _get_collection(self) -> Collection:
        return self._analysis.collection
