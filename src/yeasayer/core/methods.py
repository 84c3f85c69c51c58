"""The published methods that an audit can compare, and validation of `methods`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from yeasayer.core.errors import InputError, format_values, suggest_match
from yeasayer.core.outputs import HEADS, LOGITS

# Variants with one row per trial. The `HEADS` and `LOGITS` variants share their arrays' names.
PREFILLED_POSITIVE = "said_positive"
PREFILLED_NEGATIVE = "said_negative"


class MethodSpec(NamedTuple):
    """A published method. `variants` names the outputs that it needs beyond a default audit's."""

    title: str
    access: str
    variants: tuple[str, ...] = ()


STATES_AND_LABELS = "states, labels"
PUBLISHED_METHODS = {
    "mass_mean": MethodSpec("Mass-mean probe", STATES_AND_LABELS),
    "mass_mean_iid": MethodSpec("Mass-mean probe, whitened", STATES_AND_LABELS),
    "mlp": MethodSpec("MLP probe", STATES_AND_LABELS),
    "ccs": MethodSpec(
        "Contrast-consistent search",
        "states after each answer, labels for the sign",
        (PREFILLED_POSITIVE, PREFILLED_NEGATIVE),
    ),
    "heads": MethodSpec("Attention-head probe", "head outputs, labels", (HEADS,)),
    "logit_lens": MethodSpec("Logit lens", "states, output head, labels for the layer"),
    "tuned_lens": MethodSpec("Tuned lens", "states, margins, labels for the layer"),
    "first_logits": MethodSpec("First-token logit probe", "all logits, labels", (LOGITS,)),
    "selectivity": MethodSpec("Linear probe, with control task", STATES_AND_LABELS),
}


def resolve_methods(methods: object) -> dict[str, Any]:
    """Map each method name to the user's estimator, or to None for a published method."""
    entries: list[tuple[str, Any]] = []
    if isinstance(methods, str):
        names = [name.strip().replace("-", "_") for name in methods.split(",")]
        for name in names:
            if name not in ("all", *PUBLISHED_METHODS):
                raise InputError(
                    f"Unknown method {name!r}.{suggest_match(name, PUBLISHED_METHODS)} "
                    f"Choose all, or from {', '.join(PUBLISHED_METHODS)}."
                )
        entries = [(name, None) for name in (PUBLISHED_METHODS if "all" in names else names)]
    elif isinstance(methods, Mapping):
        entries = [
            (str(name), _validate_estimator(str(name), method)) for name, method in methods.items()
        ]
    elif isinstance(methods, Sequence):
        entries = [entry for method in methods for entry in resolve_methods(method).items()]
    else:
        entries = [(type(methods).__name__, _validate_estimator(type(methods).__name__, methods))]
    custom_names = [name for name, estimator in entries if estimator is not None]
    if duplicate_names := {
        name for name in custom_names if custom_names.count(name) > 1 or name in PUBLISHED_METHODS
    }:
        raise InputError(
            f"The method name {format_values(sorted(duplicate_names))} is taken. Give each "
            f"estimator a unique name, as in methods={{'my_svm': LinearSVC()}}."
        )
    return dict(entries)


def _validate_estimator(name: str, estimator: Any) -> Any:
    has_score_method = hasattr(estimator, "decision_function") or hasattr(
        estimator, "predict_proba"
    )
    if isinstance(estimator, type) or not (has_score_method and hasattr(estimator, "get_params")):
        raise InputError(
            f"The method {name!r} is not a scikit-learn classifier with decision_function or "
            "predict_proba. Pass an instance of one, as in methods={'svm': LinearSVC()}."
        )
    return estimator
