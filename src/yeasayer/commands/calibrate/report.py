"""The report of `calibrate`."""

from yeasayer.commands.base import UNMEASURED_RULE_NOTE
from yeasayer.commands.calibrate.result import CalibrateResult
from yeasayer.reporting.cells import format_count
from yeasayer.reporting.document import Document


def build_calibration_report(result: CalibrateResult) -> Document:
    return Document(
        title=f"{result.model} on {result.task}" if result.model else result.task,
        subtitle=f"{format_count(result.rows, 'row')}, with a base rate of {result.base_rate:.1%}",
        verdict="centred",
        finding=f"A margin above {result.threshold:.6g} calls {result.true_rows:,} of "
        f"{format_count(result.rows, 'row')} true.",
        next_step="Give this run's directory, or its threshold.json, to yeasayer judge.",
        sections=[],
        notes=[UNMEASURED_RULE_NOTE, *result.notes],
    )
