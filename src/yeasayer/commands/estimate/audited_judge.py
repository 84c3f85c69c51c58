"""What `estimate` takes from a judge's audit: its rule, its verdicts and its labelled rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from yeasayer.commands.estimate.class_rates import build_class_signals
from yeasayer.commands.estimate.judged_rows import (
    AuditSignal,
    JudgedRows,
    JudgeOutputs,
    impute_missing_verdicts,
)
from yeasayer.commands.estimate.table import read_judge_verdicts, to_floats
from yeasayer.commands.judge.audit_summary import read_audit_summary
from yeasayer.commands.judge.rule_selection import SelectedRule, select_rule
from yeasayer.commands.judge.run import Judge
from yeasayer.core.answers import Answers
from yeasayer.core.arrays import Bools, Floats
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.repairs import EXPORTED_PROBE
from yeasayer.repairs.decisions import apply_rule
from yeasayer.repairs.rule_file import AlternativeRule, Rule, ThresholdFile
from yeasayer.stats.calibration import fit_platt_scaling
from yeasayer.stats.folds import encode_groups
from yeasayer.storage.results import read_run_kind, read_trials
from yeasayer.storage.run_directory import RunDirectory
from yeasayer.tables.table import Table

# These repairs change the prompt, so their margins are not those of `trials.parquet`.
_EXAMPLE_REPAIRS = ("examples", "leave-one-out")
# A spreadsheet may have rounded the probabilities.
_PROBABILITY_TOLERANCE = 0.005


@dataclass(frozen=True)
class AuditedJudge:
    """An audit's run directory.

    Attributes:
        selected_rule: The rule that `judge` would apply, or None if the audit saved none.
        options: The keywords for `Judge`.
    """

    path: Path
    trials: pl.DataFrame
    selected_rule: SelectedRule | None
    options: dict[str, Any]

    @classmethod
    def from_directory(cls, path: str | Path, options: dict[str, Any]) -> AuditedJudge:
        directory = RunDirectory.from_existing(str(path))
        if read_run_kind(directory) != "audit":
            raise InputError(
                f"--run is {str(path)!r}, which is not the directory of an audit. Pass one that "
                "`yeasayer audit` or `yeasayer analyze` wrote."
            )
        trials = read_trials(directory)
        try:
            selected_rule = select_rule(directory.path, options.get("repair"))
        except InputError:
            # The error rates of a judge that has no repair are still known.
            if options.get("repair") not in (None, "none"):
                raise
            selected_rule = None
        return cls(directory.path, trials, selected_rule, options)

    @property
    def answers(self) -> Answers:
        if self.selected_rule is not None:
            return self.selected_rule.rule_file.answers
        summary = read_audit_summary(RunDirectory(self.path)).provenance
        return Answers.from_words(summary.answers, ordinal=summary.ordinal)

    def judge_rows(
        self, table: Table, class_names: Sequence[str], show_progress: bool
    ) -> JudgeOutputs:
        """Run the judge on rows that have no outputs yet."""
        with Judge(self.path, store=self.path, **self.options) as judge:
            verdicts = judge.judge_table(table.frame, progress=show_progress)
        return read_judge_verdicts(verdicts, class_names)

    def apply_repair(self, outputs: JudgeOutputs) -> JudgeOutputs:
        """Return `outputs` with the rule's verdicts, if they were only the sign of the margins."""
        if outputs.margins is None or outputs.verdict_column or outputs.probabilities is not None:
            return outputs
        verdicts = self._compute_verdicts(outputs.margins)
        return outputs if verdicts is None else replace(outputs, verdicts=verdicts)

    def build_signal(self, outputs: JudgeOutputs, is_fresh: bool) -> AuditSignal:
        """Return the most informative output that both the audit and `outputs` have.

        Args:
            is_fresh: `outputs` come from `judge_rows`, so that their repair is known.
        """
        labels, selected_rule = self.trials["label"].to_numpy(), self.selected_rule
        if outputs.probabilities is not None and outputs.margins is None and not is_fresh:
            selected_rule, is_fresh = self._find_early_exit_rule(), True
        groups = encode_groups(self.trials["group"].to_list())
        is_repair_known = is_fresh or "repair" in self.options
        if not is_repair_known:
            self._check_margin_source(outputs)
        elif outputs.margins is not None and self.options.get("repair") in _EXAMPLE_REPAIRS:
            raise InputError(
                f"--repair {self.options['repair']} adds examples to the prompt, and the audit "
                "does not store those margins. Label a random sample of the rows, or audit with "
                "--shots."
            )
        if selected_rule and is_repair_known and outputs.probabilities is not None:
            score_column = self._find_repair_column(selected_rule.repair, "score")
            if (scores := self._get_column(score_column, allow_nulls=True)) is not None:
                _check_calibration(outputs, selected_rule.rule)
                # A certified probe has no score on the trials that it was fitted on.
                mask = ~np.isnan(scores)
                probabilities = apply_rule(selected_rule.rule, scores[mask]).probabilities
                return AuditSignal(
                    "probability", probabilities, labels[mask], groups[mask], outputs.probabilities
                )
        # For a pair, the margin that `judge` writes is the preference of both orders.
        is_paired = "preference" in self.trials.columns and outputs.probabilities is not None
        is_paired &= self.options.get("repair") != "none"
        margins = self._get_column("preference" if is_paired else "margin")
        if outputs.margins is not None and margins is not None:
            # Unlike the best threshold, a smooth fit has error rates that are not optimistic.
            slope, intercept = fit_platt_scaling(margins, labels)
            audit_values, values = (
                expit(slope * scores + intercept) for scores in (margins, outputs.margins)
            )
            return AuditSignal("margin", audit_values, labels, groups, values)
        audit_verdicts, verdicts = impute_missing_verdicts(
            self._find_verdicts(outputs, labels), outputs.verdicts
        )
        return AuditSignal("verdict", audit_verdicts, labels, groups, verdicts)

    def build_class_signals(self, rows: JudgedRows, is_fresh: bool) -> list[AuditSignal]:
        """Return the signal of each of more than two classes, from the held-out verdicts."""
        outputs, selected_rule = rows.outputs, self.selected_rule
        if selected_rule and (is_fresh or (not outputs.verdict_column and self._has_output_rule)):
            repair: str | None = selected_rule.repair
        else:
            repair = self._get_repair(outputs) if outputs.verdict_column else "none"
        if repair == "certified":
            self._check_no_abstention()
        is_reply = repair in (None, "none") and not is_fresh and outputs.verdict_column
        rung = "text" if is_reply and "text_verdict" in self.trials.columns else "forced"
        rung = {None: rung, "none": rung, "temperature": "forced", "threshold": "repaired"}.get(
            repair, str(repair)
        )
        if (column := self._find_repair_column(rung, "verdict")) not in self.trials.columns:
            raise InputError(f"The audit in {str(self.path)!r} has no column {column!r}.")
        indices = {name: index for index, name in enumerate(rows.class_names)}
        verdicts, classes = (
            self.trials[name]
            .str.strip_chars()
            .replace_strict(indices, default=None, return_dtype=pl.Int64)
            for name in (column, "label")
        )
        if classes.has_nulls():
            raise InputError(f"The audit in {str(self.path)!r} has other classes than --answers.")
        groups = encode_groups(self.trials["group"].to_list())
        return build_class_signals(rows, to_floats(verdicts), classes.to_numpy(), groups)

    def _find_repair_column(self, repair: str, suffix: str) -> str:
        """Return the name of a held-out column. Earlier audits exported the rung `probe`."""
        name = f"{EXPORTED_PROBE}_{suffix}"
        return name if repair == "probe" and name in self.trials.columns else f"{repair}_{suffix}"

    def _find_early_exit_rule(self) -> SelectedRule:
        """Return the rule that wrote probabilities without margins, as only such a probe does."""
        rules = []
        for repair in (
            [self.options["repair"]] if "repair" in self.options else ["probe", "certified"]
        ):
            with suppress(InputError):
                rules.append(select_rule(self.path, repair))
        rules = [rule for rule in rules if rule.exit_layer is not None]
        if len(rules) != 1:
            raise InputError(
                "The rows have probabilities and no margins, so a probe wrote them. Name it with "
                "--repair probe or --repair certified, and pass its audit as --run."
            )
        return rules[0]

    def _check_margin_source(self, outputs: JudgeOutputs) -> None:
        """Raise `InputError` if `outputs` fit a repair whose margins differ from the audit's."""
        if outputs.margins is None or outputs.probabilities is None:
            return
        single_order_repairs = ["none"] if "preference" in self.trials.columns else []
        for repair in ("text-classifier", *_EXAMPLE_REPAIRS, *single_order_repairs):
            probabilities = None
            with suppress(InputError):
                rule = select_rule(self.path, repair).rule
                probabilities = apply_rule(rule, outputs.margins).probabilities
            if probabilities is None:
                continue
            is_judged = ~np.isnan(outputs.probabilities)
            if np.allclose(probabilities[is_judged], outputs.probabilities[is_judged]):
                raise InputError(
                    f"The rows' probabilities match the repair {repair!r}, whose margins have "
                    "error rates of their own. Name the repair that gave them with --repair."
                )

    def _check_no_abstention(self) -> None:
        """Raise `InputError` if the certified rule abstains, as it does unequally by class."""
        verdicts = self.trials.get_column("certified_verdict", default=None)
        if verdicts is None or verdicts.has_nulls():
            raise InputError(
                "The certified rule abstains, so its verdicts give the rate among the answered "
                "rows only. Judge and estimate with --repair threshold, or label a random sample "
                "of the rows."
            )

    def _get_repair(self, outputs: JudgeOutputs) -> str | None:
        """Return the repair that gave the verdicts of `outputs`. The user must name it."""
        repair: str | None = self.options.get("repair")
        selected_rule = self.selected_rule
        if repair is None and selected_rule is not None:
            raise InputError(
                f"The rows have verdicts in {format_values([outputs.verdict_column or 'verdict'])} "
                "and no margins, so their error rates depend on the repair that gave them. Add "
                f"--repair none for the judge's own replies, or --repair {selected_rule.repair}."
            )
        return repair

    def _find_verdicts(self, outputs: JudgeOutputs, labels: Bools) -> Floats:
        """Return the audit's verdicts from the same repair as those of `outputs`."""
        repair, selected_rule = self._get_repair(outputs), self.selected_rule
        if repair in (None, "none"):
            verdicts = self._get_column("text_verdict", allow_nulls=True)
            return self._require_column("forced_verdict") if verdicts is None else verdicts
        assert selected_rule is not None
        if repair == "certified":
            self._check_no_abstention()
        verdicts = self._compute_verdicts(self._require_column("margin"))
        if verdicts is None:
            raise InputError(
                f"Correcting --repair {repair} needs its probabilities or the margins. Pass the "
                "output of `yeasayer judge` with all of its columns."
            )
        # The rule was fitted on these rows, so its rates are moved to its held-out accuracy.
        held_out = selected_rule.rule.balanced_accuracy
        if held_out is None or held_out.value is None or np.isnan(verdicts).any():
            return verdicts
        accuracy = float(verdicts[labels].mean() + 1 - verdicts[~labels].mean()) / 2
        return np.asarray(verdicts - max(accuracy - held_out.value, 0) * np.where(labels, 1, -1))

    @property
    def _has_output_rule(self) -> bool:
        """Whether the rule depends only on the answers' probabilities under the audit's prompt."""
        selected_rule = self.selected_rule
        if selected_rule is None or not isinstance(selected_rule.rule_file, ThresholdFile):
            return False
        rule = selected_rule.rule
        has_examples = isinstance(rule, AlternativeRule) and rule.examples
        return not (rule.segments or has_examples or "preference" in self.trials.columns)

    def _compute_verdicts(self, scores: Floats) -> Floats | None:
        if self.selected_rule is None or not self._has_output_rule:
            return None
        decisions = apply_rule(self.selected_rule.rule, scores)
        is_missing = np.isnan(scores.reshape(len(scores), -1)[:, 0])
        return np.where(is_missing | decisions.abstained_mask, np.nan, decisions.verdicts)

    def _get_column(self, name: str, *, allow_nulls: bool = False) -> Floats | None:
        column = self.trials.get_column(name, default=None)
        if column is None or (column.has_nulls() and not allow_nulls):
            return None
        return to_floats(column)

    def _require_column(self, name: str) -> Floats:
        if (values := self._get_column(name)) is None:
            raise InputError(f"The audit in {str(self.path)!r} has no column {name!r}.")
        return values


def _check_calibration(outputs: JudgeOutputs, rule: Rule) -> None:
    """Raise `InputError` unless the verdicts change at the probability of `rule`'s threshold."""
    assert outputs.probabilities is not None
    boundary = apply_rule(rule, np.array([rule.threshold])).probabilities[0]
    distances = (outputs.probabilities - boundary) * (2 * outputs.verdicts - 1)
    if (distances < -_PROBABILITY_TOLERANCE).any():
        raise InputError(
            "The rows' verdicts and probabilities are not those of this --repair. Name the repair "
            "that wrote them, or judge the rows again without `--base-rate`."
        )
