"""Notes on the rounding error of a run in reduced precision."""

from collections.abc import Mapping

from pydantic import JsonValue

from yeasayer.core.precision import get_precision_check, is_rounding_suspect

RERUN_ADVICE = "Repeat the run with --dtype float32."
ROUNDING_DIAGNOSIS = (
    "Neither the margin nor a probe is much better than chance, but the rounding error of this "
    "run's precision could explain that."
)


def describe_rounding(source: Mapping[str, JsonValue]) -> list[str]:
    """Return a note if the precision in the metadata `source` was not shown to be accurate."""
    if not is_rounding_suspect(source):
        return []
    check = get_precision_check(source)
    if check is None:
        finding = "its error against float32 was not measured"
    elif check.overflowed:
        finding = "it overflowed, so some trials were computed in float32"
    elif check.margin_error is None:
        finding = "the sampled margins vary too little to measure its error"
    else:
        finding = f"its error is {check.margin_error:.0%} of the margins' SD"
        if check.state_error is not None:
            finding += f" and up to {check.state_error:.0%} of the states' SD"
    return [
        f"The model ran in {source['precision']}, and {finding}. Rounding can lower an AUC and "
        f"change verdicts. {RERUN_ADVICE}"
    ]
