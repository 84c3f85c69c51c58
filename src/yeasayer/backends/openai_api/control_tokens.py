"""Detect text that a self-hosted server would tokenize as a control token.

These servers render the chat template to one string and then tokenize it, so a client cannot
mark "<|im_end|>" as plain text. OpenAI encodes it as text.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial

from yeasayer.backends.openai_api.discovery import ServedModel
from yeasayer.backends.openai_api.http_client import HttpClient
from yeasayer.backends.openai_api.responses import TokenizeResponse
from yeasayer.backends.openai_api.server_kinds import get_base_kind

_CONTROL_TOKEN_PATTERN = re.compile(
    r"<[|｜][^<>\s]{1,60}>|<[^<>\s]{1,60}[|｜]>"
    r"|</?s>|<(?:[be]os|pad|unk|(?:start|end)_of_\w{1,20}|SPECIAL_\d{1,4})>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|THINK|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|gMASK)\]"
)
_CACHE_SIZE = 4096
_BASELINE_PROMPT = "Say hello. "
# Repeated, a control token counts 1 token each time and plain text at least 2.
_REPEAT_COUNT = 8


class ControlTokenDetector:
    """Asks the server whether a string that resembles a control token is one.

    Args:
        count_prompt_tokens: Returns the server's token count for a prompt, or 0 if it gives none.
    """

    def __init__(
        self,
        http_client: HttpClient,
        served_model: ServedModel,
        count_prompt_tokens: Callable[[str], int],
    ) -> None:
        self._http_client = http_client
        self._served_model = served_model
        self._count_prompt_tokens = count_prompt_tokens
        self._count_baseline_tokens = cache(partial(count_prompt_tokens, _BASELINE_PROMPT))
        self._is_control_token = lru_cache(_CACHE_SIZE)(self._query_server)

    def find_control_token(self, text: str) -> str | None:
        """Return the first control token in `text`, if any."""
        if self._served_model.kind == "openai":
            return None
        return next(filter(self._is_control_token, _CONTROL_TOKEN_PATTERN.findall(text)), None)

    def _query_server(self, candidate: str) -> bool:
        """Return False only if the server shows that it splits `candidate` into several tokens."""
        kind = get_base_kind(self._served_model.kind)
        if kind == "ollama":
            return True
        if kind == "compatible":
            baseline_count = self._count_baseline_tokens()
            if not baseline_count:
                return True
            token_count = self._count_prompt_tokens(_BASELINE_PROMPT + candidate * _REPEAT_COUNT)
            return token_count - baseline_count < 1.5 * _REPEAT_COUNT
        field = "content" if kind == "llama-server" else "prompt"
        # Twice, because some tokenizers put a space token before the first.
        body = {"model": self._served_model.name, field: candidate * 2, "add_special_tokens": False}
        url = f"{self._http_client.address.root}/tokenize"
        response = self._http_client.send_optional_request(url, TokenizeResponse, body)
        return response is None or len(response.tokens) <= 3
