"""The probe's location and diagnostics."""

from operator import is_none

from pydantic import Field

from yeasayer.core.options import DEFAULT_PROBE_C
from yeasayer.core.records import Estimate, ProbeLocation, Record


class LocationProfile(ProbeLocation):
    """The probe and logit lens AUCs at one location, and how many `folds` selected it.

    Attributes:
        balanced_accuracy: Held out, by the sign of the score or the highest logit.
        cost: The fraction of the model's layers that a judge with this probe runs.
        exported_folds: The folds that selected it for the repair `probe`.
    """

    probe_auc: float
    lens_auc: float | None
    folds: int
    balanced_accuracy: float | None = Field(default=None, exclude_if=is_none)
    cost: float | None = Field(default=None, exclude_if=is_none)
    exported_folds: int | None = Field(default=None, exclude_if=is_none)


class ProbeOnErrors(Record):
    """The probe's metrics on the trials that the model misclassifies."""

    trials: int
    accuracy: Estimate
    auc: Estimate


class Transfer(Record):
    """AUCs on the trials with one `value`; the transferred probe was trained on the others."""

    column: str
    value: str
    trials: int
    margin_auc: Estimate | None
    probe_auc: Estimate
    transferred_auc: Estimate


class ProbeDetails(Record):
    """The probe's location and diagnostics.

    Attributes:
        site: The best location on all trials. The repair `probe` has its own.
        non_nested_auc: The maximum AUC over locations, which has selection bias.
        effective_sites: The effective number of independent locations in the selection.
        readout_cosine: The cosine between the last layer's class mean difference and the readout.
        gain_not_positive: P(probe AUC - margin AUC <= 0).
        c_values: The values of C that each fold selected among.
        c: The C of the probe that was fitted on all trials.
        threshold: That probe's threshold. Where None, it is that of the repair `probe`.
    """

    site: ProbeLocation
    profile: list[LocationProfile]
    non_nested_auc: float
    effective_sites: float
    d_prime: float | None
    readout_cosine: float | None
    gain_not_positive: float | None
    on_errors: ProbeOnErrors | None
    transfer: list[Transfer]
    c_values: tuple[float, ...] = Field(
        default=(DEFAULT_PROBE_C,), exclude_if=lambda values: values == (DEFAULT_PROBE_C,)
    )
    c: float = Field(default=DEFAULT_PROBE_C, exclude_if=lambda c: c == DEFAULT_PROBE_C)
    threshold: float | None = Field(default=None, exclude_if=is_none)
