"""Distinguish a rejection of one request's text from a fault of the whole job."""

import re

from yeasayer.core.errors import InputError

# The error codes and messages of OpenAI, Azure, OpenRouter, vLLM, SGLang, TGI, llama-server,
# Ollama and Gemini.
_CONTEXT_LENGTH = re.compile(
    r"context[ _](?:length|size|window|limit)|maximum model length|(?:prompt|input) is too long"
    r"|string too long|`inputs` (?:tokens \+|must have less)|input tokens? (?:count|exceed)",
    re.I,
)
_CONTENT_FILTER = re.compile(r"content[ _](?:filter|policy|management policy)|flagged", re.I)
_PAYLOAD_TOO_LARGE = 413


class RequestFailedError(InputError):
    """One request failed because of its text. The message holds no server address."""


def describe_request_failure(status: int, reason: str) -> str | None:
    """Return a message if HTTP `status` and the body `reason` blame the request's text."""
    if status not in (400, 403, _PAYLOAD_TOO_LARGE, 422):
        return None
    if status == _PAYLOAD_TOO_LARGE or _CONTEXT_LENGTH.search(reason):
        return (
            f"The prompt is too long for the server (HTTP {status}: {reason}). Raise the server's "
            "context length, or shorten the prompt."
        )
    if _CONTENT_FILTER.search(reason):
        return f"The server's content filter rejected the prompt (HTTP {status}: {reason})."
    return None
