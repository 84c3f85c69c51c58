"""The fields of an audit's `result.json` that commands read without importing `audit`."""

from pydantic import ConfigDict

from yeasayer.core.records import Record
from yeasayer.repairs.results import Repairs
from yeasayer.storage.run_directory import RESULT_FILENAME, RunDirectory


class _ProvenanceSummary(Record):
    model_config = ConfigDict(extra="ignore")
    answers: tuple[str, ...]
    ordinal: bool = False


class AuditSummary(Record):
    """The answers of an audit, and the fields that explain why it saved no rule."""

    model_config = ConfigDict(extra="ignore")
    provenance: _ProvenanceSummary
    diagnosis: str
    repairs: Repairs | None = None


def read_audit_summary(run_directory: RunDirectory) -> AuditSummary:
    return run_directory.read_record(RESULT_FILENAME, AuditSummary)
