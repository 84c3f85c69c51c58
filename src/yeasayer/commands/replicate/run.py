"""The `replicate` and `replication_cost` functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yeasayer.commands.base import BaseResult, create_progress
from yeasayer.commands.inputs import record_inputs
from yeasayer.commands.replicate.config import DEFAULT_REPLICATION_DIRECTORY, REPLICATE_OPTIONS
from yeasayer.commands.replicate.cost_report import build_cost_report
from yeasayer.commands.replicate.report import build_replication_report
from yeasayer.commands.replicate.result import CostResult, ReplicationResult
from yeasayer.core.base_config import ConfigSet, document_options
from yeasayer.core.configs import ANSWER_KIND_FIELDS
from yeasayer.core.options import check_options_unset
from yeasayer.reporting.document import Document
from yeasayer.reporting.markdown import render_markdown
from yeasayer.storage.layout import REPLICATION_FILENAME

if TYPE_CHECKING:
    from yeasayer.commands.replicate.replicator import Replicator

NameOrPath = str | Path


class Replication(ReplicationResult, BaseResult):
    """The result of `replicate`, with the fields of `result.json` as attributes."""

    def build_report(self) -> Document:
        return build_replication_report(self)

    def markdown(self) -> str:
        """Return the report as Markdown, which is the content of `replication.md`."""
        return render_markdown(self.build_report())

    def _serialize_files(self) -> dict[str, bytes]:
        return super()._serialize_files() | {REPLICATION_FILENAME: self.markdown().encode()}


class ReplicationCost(CostResult, BaseResult):
    """The estimated inference cost of `replicate`."""

    def build_report(self) -> Document:
        return build_cost_report(self)


@document_options(REPLICATE_OPTIONS)
def replication_cost(
    models: NameOrPath | Sequence[NameOrPath] = (),
    *,
    out: NameOrPath = DEFAULT_REPLICATION_DIRECTORY,
    progress: bool = True,
    **options: Any,
) -> ReplicationCost:
    """Estimate the cost of `replicate` with these arguments. Loads no weights, writes no files."""
    configs = _parse_options(options)
    return ReplicationCost(
        **dict(_create_replicator(models, out, progress, configs).estimate_cost())
    )


@document_options(REPLICATE_OPTIONS)
def replicate(
    models: NameOrPath | Sequence[NameOrPath] = (),
    *,
    out: NameOrPath = DEFAULT_REPLICATION_DIRECTORY,
    progress: bool = True,
    **options: Any,
) -> Replication:
    """Run the paper's studies, and judge each of its claims.

    Args:
        models: Hub names or directories. Default: the paper's models and base checkpoints.
        out: The directory for the result, with a run directory for each model and study. Repeating
            the call resumes from it.
        progress: Show the cost, and then progress, on standard error.
        options: `base` maps tuned models to base checkpoints.

    Raises:
        ResourceError: The disk, the memory or a download failed. Repeat the call to resume.
    """
    configs = _parse_options(options)
    replicator = _create_replicator(models, out, progress, configs)
    if progress:
        create_progress(progress).log_message(
            ReplicationCost(**dict(replicator.estimate_cost())).summary()
        )
    result = Replication(**dict(replicator.run()))
    result._record = record_inputs(configs)
    result.save(out)
    return result


def _create_replicator(
    models: NameOrPath | Sequence[NameOrPath], out: NameOrPath, progress: bool, configs: ConfigSet
) -> Replicator:
    # Imported lazily, because it imports torch and `load_result` must not.
    from yeasayer.commands.replicate.replicator import Replicator

    return Replicator(models, out, progress, configs)


def _parse_options(options: dict[str, Any]) -> ConfigSet:
    check_options_unset(
        [name for name in ANSWER_KIND_FIELDS if options.get(name)],
        "with replicate, which repeats the paper's yes/no tasks. For classes, scores and pairs, "
        "use audit",
    )
    return ConfigSet(options, REPLICATE_OPTIONS)
