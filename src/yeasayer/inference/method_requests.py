"""Build the additional requests that some published methods need."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from yeasayer.core.classifiers import ClassifierBackend
from yeasayer.core.methods import PREFILLED_NEGATIVE, PREFILLED_POSITIVE, PUBLISHED_METHODS
from yeasayer.core.outputs import HEADS, LOGITS, Backend
from yeasayer.core.request import Request


def build_method_requests(
    backend: Backend, methods: Iterable[str], requests: Sequence[Request], layers: str | None
) -> dict[str, list[Request]]:
    """Return the variants of `requests` that `methods` need, by name.

    They are separate requests, so that the audit's main requests keep their cache keys.

    Args:
        layers: The layers to keep in the variants that capture hidden states. None keeps all.
    """
    if isinstance(backend, ClassifierBackend):
        return {}
    answers = requests[0].answers
    overrides: dict[str, dict[str, Any]] = {
        PREFILLED_POSITIVE: {"prefill": answers.positive, "states": True, "layers": layers},
        PREFILLED_NEGATIVE: {"prefill": answers.negative, "states": True, "layers": layers},
        HEADS: {"captures": (HEADS,)},
        LOGITS: {"captures": (LOGITS,)},
    }
    variants = [
        variant
        for name in methods
        if name in PUBLISHED_METHODS
        for variant in PUBLISHED_METHODS[name].variants
    ]
    if HEADS in variants and backend.get_metadata(requests[0]).get("attention_heads") is None:
        variants.remove(HEADS)
    if requests[0].verdict_position is not None:
        # A prefilled answer would start the reply, and not stand at the verdict position.
        variants = [variant for variant in variants if "prefill" not in overrides[variant]]
    return {
        variant: [replace(request, **overrides[variant]) for request in requests]
        for variant in variants
    }
