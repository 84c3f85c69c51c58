"""Build the report document of an audit."""

from yeasayer.commands.audit.report.answers import build_answers, build_glossary
from yeasayer.commands.audit.report.breakdown import build_families_section, build_groups_section
from yeasayer.commands.audit.report.classes import build_classes_section
from yeasayer.commands.audit.report.classification import (
    build_classification_section,
    build_curves_section,
)
from yeasayer.commands.audit.report.controls import build_controls_section
from yeasayer.commands.audit.report.descriptions import describe_label_counts
from yeasayer.commands.audit.report.early_exit import build_early_exit_section
from yeasayer.commands.audit.report.elicitation import build_elicitation_section
from yeasayer.commands.audit.report.guarantee import build_guarantee_section
from yeasayer.commands.audit.report.label_errors import build_label_errors_section
from yeasayer.commands.audit.report.ladder import (
    build_ladder_section,
    build_losses_section,
    build_permutations_section,
)
from yeasayer.commands.audit.report.margins import build_margins_section, build_threshold_section
from yeasayer.commands.audit.report.methods import build_methods_section, describe_skipped_methods
from yeasayer.commands.audit.report.pairs import build_pairs_section
from yeasayer.commands.audit.report.probe import (
    build_geometry_section,
    build_layers_section,
    build_transfer_section,
)
from yeasayer.commands.audit.report.provenance import build_provenance_section
from yeasayer.commands.audit.report.repairs import (
    build_learning_curve_section,
    build_repairs_section,
)
from yeasayer.commands.audit.report.replies import build_errors_section, build_replies_section
from yeasayer.commands.audit.report.segments import (
    build_segments_section,
    describe_failing_segments,
)
from yeasayer.commands.audit.report.test_set import build_test_set_section
from yeasayer.commands.audit.report.verdict_position import (
    build_position_section,
    build_skipped_reasoning_section,
)
from yeasayer.commands.audit.result import AuditResult
from yeasayer.reporting.cells import format_count
from yeasayer.reporting.document import Document, Section

# With a blank line and the report's path, the command prints 30 lines.
MAX_SUMMARY_LINES = 28


def build_audit_report(result: AuditResult) -> Document:
    task, model = result.provenance.task, result.provenance.source.get("model")
    answers, segment_warning = build_answers(result), describe_failing_segments(result)
    return Document(
        title=f"{model} on {task}" if model else task,
        subtitle=_describe_rows(result),
        verdict="warning" if segment_warning else "",
        finding=segment_warning,
        next_step="",
        sections=[section for section in _build_sections(result) if section is not None],
        notes=[*result.notes, *describe_skipped_methods(result)],
        answers=answers,
        glossary=build_glossary(result, answers),
        max_summary_lines=MAX_SUMMARY_LINES,
    )


def _describe_rows(result: AuditResult) -> str:
    groups = f" in {format_count(result.groups, 'group')}" if result.groups < result.trials else ""
    labels = describe_label_counts(result, result.trials, result.true_trials)
    return f"{result.trials:,} rows ({', '.join(labels)}){groups}. Brackets: 95% intervals."


def _build_sections(result: AuditResult) -> list[Section | None]:
    """Return the sections in page order, with None for each one that has no content."""
    return [
        build_pairs_section(result),
        build_guarantee_section(result),
        build_segments_section(result),
        build_test_set_section(result),
        build_repairs_section(result),
        build_losses_section(result),
        build_ladder_section(result),
        build_classes_section(result),
        build_classification_section(result),
        build_curves_section(result),
        build_position_section(result),
        build_margins_section(result),
        build_threshold_section(result),
        build_learning_curve_section(result),
        build_elicitation_section(result),
        build_skipped_reasoning_section(result),
        build_replies_section(result),
        build_layers_section(result),
        build_early_exit_section(result),
        build_geometry_section(result),
        build_controls_section(result),
        build_methods_section(result),
        build_families_section(result),
        build_groups_section(result),
        build_transfer_section(result),
        build_permutations_section(result),
        build_errors_section(result),
        build_label_errors_section(result),
        build_provenance_section(result),
    ]
