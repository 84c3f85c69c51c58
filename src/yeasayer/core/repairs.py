"""Repair names, and the record of the additional prompts that some repairs need."""

from typing import Annotated, Literal

from pydantic import Field

from yeasayer.core.records import Record

RepairName = Literal[
    "none",
    "threshold",
    "platt",
    "temperature",
    "centring",
    "target-fpr",
    "content-free",
    "pmi",
    "order-prior",
    "examples",
    "leave-one-out",
    "probe",
    "segment-thresholds",
    "text-classifier",
    "certified",
    "both-orders",
]
# What a rule's threshold applies to: the margin, or the log-odds of a probe or text classifier.
ScoreName = Literal["margin", "probe", "text"]
# Starts the columns of the repair `probe` in `trials.parquet`. Earlier runs exported the rung.
EXPORTED_PROBE = "exported_probe"
# Repairs that need additional inference requests.
PROMPTED_REPAIRS: tuple[RepairName, ...] = (
    "content-free",
    "pmi",
    "order-prior",
    "examples",
    "leave-one-out",
)
SURFACE_FORMS_VARIANT = "spellings"
Examples = tuple[tuple[str, str], ...]
Rate = Annotated[float, Field(gt=0, lt=1)]


class RepairPrompts(Record):
    """The additional prompts for the repairs. Their outputs are variants named after the repairs.

    Attributes:
        input_template: The full input of a local model, with `{column}` for each field.
        placeholders: The text substituted for every column, one per content-free request.
        premise: The part of the prompt that was run alone, for PMI.
        swapped: The ids of the trials that were rerun with the answer order reversed.
        examples: Few-shot examples for a second pass, which excludes `example_groups`.
        spelled: The ids of the trials whose surface forms were scored one pair at a time. The
            variant `SURFACE_FORMS_VARIANT` lists all of them for each of `spelling_tokens` in turn.
        skipped: By repair name, why no request was made.
    """

    input_template: str | None = None
    placeholders: tuple[str, ...] = ()
    premise: str | None = None
    swapped: tuple[str, ...] = ()
    examples: Examples = ()
    example_groups: tuple[str, ...] = ()
    spelled: tuple[str, ...] = ()
    spelling_tokens: tuple[tuple[list[int], list[int]], ...] = ()
    skipped: dict[RepairName, str] = {}  # noqa: RUF012 (pydantic copies defaults)
