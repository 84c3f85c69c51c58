"""The arrays that a rate is estimated from."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import logit

from yeasayer.core.arrays import Bools, Floats, Ints
from yeasayer.core.errors import InputError

_EPSILON = 1e-15


@dataclass(frozen=True)
class JudgeOutputs:
    """What a judge gave for each row. NaN marks a missing value.

    Attributes:
        verdicts: 1 for the positive answer and 0 for the negative or, with more than two classes,
            the class index.
        margins: With more than two classes, log-probabilities of shape (rows, classes).
        probabilities: The probabilities that `yeasayer judge` gave, if the outputs are its own.
        verdict_column: The column that `verdicts` was parsed from, if any.
    """

    verdicts: Floats
    margins: Floats | None = None
    probabilities: Floats | None = None
    verdict_column: str | None = None


@dataclass(frozen=True)
class JudgedRows:
    """Rows with a judge's outputs. `labels` holds 1, 0, or NaN for an unlabelled row.

    Attributes:
        systems: The row indices of each value of `by`; empty without it.
        positive: The text of the positive label.
        class_names: The names of more than two classes. `labels` then holds their indices.
    """

    name: str
    outputs: JudgeOutputs
    labels: Floats
    groups: Ints
    systems: dict[str, Ints]
    positive: str
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()

    def count_labelled_groups(self, indices: Ints) -> int:
        return len(np.unique(self.groups[indices][~np.isnan(self.labels[indices])]))

    def select_class(self, index: int) -> JudgedRows:
        """Return the two-class rows that oppose the class `index` to all others."""

        def binarize(values: Floats) -> Floats:
            return np.where(np.isnan(values), np.nan, values == index)

        margins = self.outputs.margins
        if margins is not None:
            margins = convert_to_log_odds(np.exp(margins[:, index]))
        return replace(
            self,
            outputs=JudgeOutputs(binarize(self.outputs.verdicts), margins),
            labels=binarize(self.labels),
            positive=self.class_names[index],
            class_names=(),
        )


@dataclass(frozen=True)
class AuditSignal:
    """One output of the judge, on an audit's labelled rows and on the judged rows.

    Attributes:
        audit_weights: The weight of each of the audit's rows within its label, if they differ.
    """

    score: Literal["margin", "probability", "verdict"]
    audit_values: Floats
    audit_labels: Bools
    audit_groups: Ints
    values: Floats
    audit_weights: Floats | None = None


def impute_missing_verdicts(audit_verdicts: Floats, verdicts: Floats) -> tuple[Floats, Floats]:
    """Replace NaN in both arrays by the mean of `verdicts` along axis 0, if the audit has any.

    The audit's error rates then include how often each class gets no verdict. Dropping those rows
    would give the rate among the answered ones.
    """
    if np.isnan(verdicts).all():
        raise InputError("No row has a verdict that the error rates of --run could correct.")
    if not np.isnan(audit_verdicts).any():
        return audit_verdicts, verdicts
    mean = np.nanmean(verdicts, axis=0)
    return (
        np.where(np.isnan(audit_verdicts), mean, audit_verdicts),
        np.where(np.isnan(verdicts), mean, verdicts),
    )


def convert_to_log_odds(probabilities: Floats) -> Floats:
    return np.asarray(logit(np.clip(probabilities, _EPSILON, 1 - _EPSILON)))
