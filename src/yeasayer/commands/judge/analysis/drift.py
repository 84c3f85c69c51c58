"""Count verdicts, and monitor their margins for distribution shift."""

import math
from collections import Counter

import numpy as np
import polars as pl

from yeasayer.commands.judge.result import DistributionShift, WarningCode
from yeasayer.core.errors import format_values
from yeasayer.repairs.rule_file import QUANTILE_COUNT, Percentiles

# A shift is significant if its Kolmogorov-Smirnov distance exceeds this and the critical value.
MIN_SHIFT_DISTANCE = 0.1
_KS_CRITICAL_COEFFICIENT = 1.95  # Coefficient of the critical value at the 0.1% level.

_WARNING_DESCRIPTIONS: dict[WarningCode, str] = {
    "empty": "a required cell is empty",
    "invalid": "they cannot be scored as they are",
    "rejected": "the server rejected or filtered them",
    "no-verdict": "the reply ended, or used its token budget, before it reached its verdict",
    "no-answer": "the answers hold almost no probability",
    "undecided": "an answer was too unlikely to be listed, which leaves the verdict open",
    "bound": "an answer was too unlikely to be listed, so margin and probability are bounds",
}


class DriftMonitor:
    """Accumulates verdict counts and a histogram of margins, in constant memory.

    Args:
        field: What `percentiles` describe. A probe that exits early has only probabilities.
    """

    def __init__(self, percentiles: Percentiles, field: str = "margin") -> None:
        self._subject = "margins" if field == "margin" else "probabilities"
        self._percentiles, self._bin_edges = percentiles, np.sort(percentiles.quantiles)
        self._bin_counts = np.zeros(QUANTILE_COUNT + 1)
        self.row_count = 0
        self.verdict_counts: Counter[bool | str | None] = Counter()
        self.warning_counts: Counter[WarningCode] = Counter()
        self._first_details: dict[WarningCode, str] = {}

    def update(self, verdicts: pl.DataFrame, margins: pl.Series) -> None:
        """Count `verdicts`. `margins` are those of the monitored rule, even for escalated rows."""
        bin_indices = np.searchsorted(self._bin_edges, margins.drop_nulls().to_numpy())
        self._bin_counts += np.bincount(bin_indices, minlength=QUANTILE_COUNT + 1)
        self.row_count += verdicts.height
        self.verdict_counts.update(dict(verdicts["verdict"].value_counts().iter_rows()))
        self.warning_counts.update(verdicts["doubt"].drop_nulls())
        for row_id, warning_code, detail in (
            verdicts["id", "doubt", "detail"].drop_nulls().iter_rows()
        ):
            self._first_details.setdefault(
                warning_code, f" The first has id {format_values([row_id])}: {detail}"
            )

    @property
    def shift(self) -> DistributionShift | None:
        if not (margin_count := self._bin_counts.sum()):
            return None
        observed_cdf = self._bin_counts.cumsum()[:-1] / margin_count
        # Equal quantiles indicate tied margins, so the CDF there includes the whole tie.
        reference_cdf = (np.searchsorted(self._bin_edges, self._bin_edges, "right") - 1) / (
            QUANTILE_COUNT - 1
        )
        distance = float(np.abs(observed_cdf - reference_cdf).max())
        critical_value = _KS_CRITICAL_COEFFICIENT * math.sqrt(
            1 / margin_count + 1 / self._percentiles.rows
        )
        return DistributionShift(
            distance=distance,
            above_median=1 - observed_cdf[QUANTILE_COUNT // 2],
            clear=distance > max(MIN_SHIFT_DISTANCE, critical_value),
        )

    def build_warnings(self) -> dict[str, str]:
        """Return a message for each warning code that occurred, and for a significant "shift"."""
        warnings: dict[str, str] = {
            warning_code: f'{count:,} of {self.row_count:,} rows are marked "{warning_code}": '
            f"{_WARNING_DESCRIPTIONS[warning_code]}." + self._first_details.get(warning_code, "")
            for warning_code, count in self.warning_counts.items()
            if warning_code != "abstained"
        }
        if (shift := self.shift) and shift.clear:
            warnings["shift"] = (
                f"The {self._subject} have shifted from those that were fitted on: "
                f"{shift.above_median:.0%} lie above that median (distance {shift.distance:.2f}). "
                "Either the share of each label has changed, or the rule no longer holds. Labels "
                "on some of these rows show which."
            )
        return warnings
