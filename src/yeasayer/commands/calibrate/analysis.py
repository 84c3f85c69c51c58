"""Fit a threshold from a base rate."""

import numpy as np

from yeasayer.core.collection import Collection
from yeasayer.core.errors import InputError
from yeasayer.evaluation.answer_mass import compute_answer_mass
from yeasayer.repairs.calibrators import fit_centering_rule
from yeasayer.repairs.export import build_threshold_file
from yeasayer.repairs.rule_file import (
    Rule,
    ThresholdFile,
)

# With fewer expected rows in either class, sampling noise dominates the threshold.
MIN_ROWS_PER_CLASS = 5


def check_row_count(row_count: int, base_rate: float) -> None:
    min_row_count = MIN_ROWS_PER_CLASS / min(base_rate, 1 - base_rate)
    if row_count < min_row_count - 1e-6:
        raise InputError(
            f"--base-rate is {base_rate:g}, which requires about {min_row_count:,.0f} rows or "
            f"more; got {row_count:,}. Add more rows."
        )


def fit_centering_threshold(collection: Collection, base_rate: float) -> ThresholdFile:
    """Fit, without labels, a threshold that predicts true for a fraction `base_rate` of rows."""
    margins, mass = collection.outputs.margins, compute_answer_mass(collection.outputs)
    if margins is None:
        raise InputError("A threshold requires margins or log-probabilities; got only replies.")
    if mass is not None and mass.too_little:
        raise InputError(
            f"The two answers have a median probability mass of {mass.median:.2%}, which is too "
            "low for a meaningful margin. Request them in the prompt, or set --answers to the "
            "words that the model generates."
        )
    check_row_count(len(margins), base_rate)
    decision_rule = fit_centering_rule(margins, base_rate)
    positive_fraction = np.mean(margins > decision_rule.threshold)
    if abs(positive_fraction - base_rate) > min(base_rate, 1 - base_rate) / 2:
        raise InputError(
            f"So many margins are equal that the nearest threshold predicts true for "
            f"{positive_fraction:.0%} of the rows, but --base-rate is {base_rate:.0%}. Run "
            "inference in higher precision, or change the prompt."
        )
    rule = Rule(**decision_rule._asdict(), balanced_accuracy=None)
    return build_threshold_file(collection, "centring", rule, {})
