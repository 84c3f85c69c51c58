"""The running totals of a `Judge`, from which its report is built."""

import logging
from functools import cached_property
from threading import Lock

import polars as pl

from yeasayer.commands.judge.analysis.cascade import combine_held_out_verdicts
from yeasayer.commands.judge.analysis.drift import DriftMonitor
from yeasayer.commands.judge.job import JudgedBatch
from yeasayer.commands.judge.result import Escalation, JudgeCost, JudgeResult, VerdictMetrics
from yeasayer.commands.judge.rule_runner import RuleRunner

_RULE_FIELDS = (
    *("threshold", "abstain_above", "calibration", "classes"),
    *("balanced_accuracy", "metrics", "guarantee"),
)


class RunningSummary:
    """Counts, drift and cost in constant memory. It is thread-safe.

    Attributes:
        notes: The notes of the latest job only, so that memory stays bounded.
    """

    def __init__(self, first: RuleRunner, second: RuleRunner | None) -> None:
        self._first, self._second, self._lock = first, second, Lock()
        self._drift_field = first.selected_rule.drift_field
        self._monitor = DriftMonitor(first.selected_rule.drift_percentiles, self._drift_field)
        self._logged_warning_codes: set[str] = set()
        self._escalated_row_count, self._seconds = 0, (0.0, 0.0)
        self.notes: tuple[str, ...] = ()

    def add_batch(self, batch: JudgedBatch) -> None:
        with self._lock:
            self._monitor.update(batch.verdicts, batch.first_verdicts[self._drift_field])
            self._escalated_row_count += int((batch.first_verdicts["doubt"] == "abstained").sum())
            self._seconds = self._seconds[0] + batch.seconds[0], self._seconds[1] + batch.seconds[1]

    def add_invalid_rows(self, verdicts: pl.DataFrame) -> None:
        with self._lock:
            self._monitor.update(verdicts, verdicts[self._drift_field])

    def log_new_warnings(self) -> None:
        with self._lock:
            for warning_code, warning in self._monitor.build_warnings().items():
                if warning_code not in self._logged_warning_codes:
                    logging.getLogger(__name__).warning(warning)
                    self._logged_warning_codes.add(warning_code)

    def build_result(self, combined: VerdictMetrics | None = None) -> JudgeResult:
        """Return the totals. `combined` holds the metrics of both judges on the input's labels."""
        selected_rule, monitor = self._first.selected_rule, self._monitor
        rule, model = selected_rule.rule, selected_rule.rule_file.model
        notes = [*self.notes]
        if self._second is not None and rule.abstain_above is None:
            notes.append("The first judge's rule never abstains, so no row is escalated.")
        with self._lock:
            abstained_count, counts = monitor.warning_counts["abstained"], monitor.verdict_counts
            return JudgeResult(
                model=model.name if model else None,
                repair=selected_rule.repair,
                **{name: getattr(rule, name) for name in _RULE_FIELDS},
                rows=monitor.row_count,
                ordinal=selected_rule.scored_answers.ordinal,
                true_rows=None if rule.classes else counts[True],
                verdict_counts={name: counts[name] for name in selected_rule.class_names} or None,
                null_rows=counts[None],
                abstained_rows=abstained_count,
                abstained_fraction=abstained_count / max(monitor.row_count, 1),
                doubts=monitor.warning_counts,
                shift=monitor.shift,
                escalation=self._build_escalation(self._second, combined) if self._second else None,
                warnings=[*monitor.build_warnings().values()],
                notes=notes,
            )

    def _build_escalation(self, second: RuleRunner, measured: VerdictMetrics | None) -> Escalation:
        combined = measured or self._held_out_metrics
        return Escalation(
            first=_build_cost(self._first, self._monitor.row_count, self._seconds[0]),
            second=_build_cost(second, self._escalated_row_count, self._seconds[1]),
            combined=combined,
            combined_source="labels" if measured else "audits" if combined else "unknown",
        )

    @cached_property
    def _held_out_metrics(self) -> VerdictMetrics | None:
        first, second = self._first, self._second
        assert second is not None
        first_trials = first.audited_rule.load_trials()
        if first_trials is None or (second_trials := second.audited_rule.load_trials()) is None:
            return None
        repairs = first.selected_rule.repair, second.selected_rule.repair
        return combine_held_out_verdicts(
            (first_trials, second_trials), repairs, first.selected_rule.class_answers
        )


def _build_cost(runner: RuleRunner, row_count: int, seconds: float) -> JudgeCost:
    model = runner.selected_rule.rule_file.model
    return JudgeCost(
        model=model.name if model else None,
        repair=runner.selected_rule.repair,
        rows=row_count,
        tokens=runner.token_count,
        seconds=seconds,
    )
