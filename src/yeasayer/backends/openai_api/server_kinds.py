"""The kinds of server."""

from typing import Literal, get_args

ServerKind = Literal[
    "openai", "azure", "gemini", "vllm", "sglang", "tgi", "llama-server", "ollama", "compatible"
]
# Selects an API, not a server: the kind of server is still detected.
DECISIONS = "decisions"
SERVER_KIND_CHOICES: tuple[str, ...] = (*get_args(ServerKind), DECISIONS)


def get_base_kind(kind: ServerKind) -> ServerKind:
    """Return the kind whose cache keys, model identity and prompt checks apply to `kind`."""
    return "compatible" if kind in ("azure", "gemini", "sglang", "tgi") else kind
