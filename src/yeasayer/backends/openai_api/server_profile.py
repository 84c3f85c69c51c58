"""Each server's request parameters for greedy text and unmodified log-probabilities."""

import re
from dataclasses import dataclass, field, replace

from yeasayer.backends.formats import build_chat_messages, build_completion_text
from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.backends.openai_api.discovery import ServedModel
from yeasayer.backends.openai_api.extra_body import GRAMMAR_FIELDS, RequestBody, merge_bodies
from yeasayer.backends.openai_api.server_kinds import ServerKind, get_base_kind
from yeasayer.core.request import Request

# Other servers default to these values, and some reject or misread them: TGI refuses top_p=1 and
# turns presence_penalty=0 into a repetition penalty of 2, and Gemini refuses frequency_penalty.
_NEUTRAL_SAMPLING: RequestBody = {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
# A checkpoint's or an operator's penalties change even greedy text.
_NEUTRAL_SAMPLING_BY_KIND: dict[ServerKind, RequestBody] = {
    "vllm": {
        "repetition_penalty": 1,
        "top_k": -1,
        "min_p": 0,
        "return_tokens_as_token_ids": False,
    },
    "sglang": {"repetition_penalty": 1, "top_k": -1, "min_p": 0},
    "llama-server": {"samplers": ["temperature"], "mirostat": 0, "post_sampling_probs": False},
    "ollama": {"repeat_penalty": 1, "top_k": 0, "min_p": 0},
}
_TOP_LOGPROBS_LIMIT_PATTERN = re.compile(
    r"(?:logprobs|top_n_tokens).*?"
    r"(?:or equal to|max allowed:|between 0 and|at most|maximum(?: of| is)?|<=) ?(\d+)",
    re.I,
)
# A model that cannot stop thinking rejects reasoning_effort="none", not always by that name.
_REASONING_REJECTION_PATTERN = re.compile(r"reasoning|thinking", re.I)
# With one of these fields, the user controls reasoning. Gemini's is nested in "extra_body".
_REASONING_FIELDS = frozenset({"reasoning", "thinking", "extra_body"})
_MIN_OLLAMA_CONTEXT_LENGTH = 4096
_TEMPLATE_TOKEN_COUNT = 256
# Ollama lists nothing until a character is complete, and some OpenAI models reject a limit of 1.
_MIN_COMPLETION_TOKENS: dict[ServerKind, int] = {
    "vllm": 1,
    "llama-server": 1,
    "ollama": 4,
    "openai": 16,
    "compatible": 16,
}


@dataclass(frozen=True, slots=True)
class ServerProfile:
    """The request parameters that a server accepts. The preflight adapts those after `is_chat`.

    Attributes:
        uses_max_completion_tokens: Whether `max_completion_tokens` replaces `max_tokens`.
        sends_reasoning_effort: False for non-reasoning models, which reject `reasoning_effort`.
        context_length: Ollama's `num_ctx`, if its default was too short.
        sends_template_kwargs: False for Mistral's tokenizers, which reject `chat_template_kwargs`.
        extra_fields: The user's fields, which are merged into each request.
    """

    kind: ServerKind
    model: str
    is_chat: bool
    top_logprobs: int
    uses_max_completion_tokens: bool
    sends_reasoning_effort: bool = True
    context_length: int | None = None
    sends_template_kwargs: bool = True
    extra_fields: RequestBody = field(default_factory=dict)

    @classmethod
    def from_model(
        cls, served_model: ServedModel, format: str, top_logprobs: int | None
    ) -> ServerProfile:
        is_chat = served_model.has_chat_template if format == "auto" else format == "chat"
        # llama-server alone has no cap, and a longer list leaves fewer answers as bounds.
        top_logprobs_count = top_logprobs or (100 if served_model.kind == "llama-server" else 20)
        return cls(
            served_model.kind,
            served_model.name,
            is_chat,
            top_logprobs_count,
            is_chat and served_model.kind == "openai",
        )

    @property
    def has_raw_greedy_logprobs(self) -> bool:
        """Whether the server is known to return unscaled log-probabilities at temperature 0."""
        return self.kind in _NEUTRAL_SAMPLING_BY_KIND or self.kind == "tgi"

    @property
    def can_score_token_ids(self) -> bool:
        return self.kind in ("vllm", "sglang")

    @property
    def neutral_parameters(self) -> RequestBody:
        """The parameters that disable the server's default penalties and filters."""
        if self.kind not in _NEUTRAL_SAMPLING_BY_KIND:
            return {}
        return _NEUTRAL_SAMPLING | _NEUTRAL_SAMPLING_BY_KIND[self.kind]

    @property
    def _uses_template_kwargs(self) -> bool:
        """Whether thinking is controlled by a template variable, instead of `reasoning_effort`."""
        return self.kind in ("vllm", "llama-server")

    def get_url(self, address: ServerAddress) -> str:
        if self.kind == "ollama":
            # Its OpenAI endpoints truncate prompts silently, and one omits log-probabilities.
            return f"{address.root}/api/{'chat' if self.is_chat else 'generate'}"
        return f"{address.base_url}/{'chat/' if self.is_chat else ''}completions"

    def build_body(
        self,
        request: Request,
        max_tokens: int,
        *,
        with_logprobs: bool,
        enable_thinking: bool,
        temperature: int | None = None,
        with_grammar: bool = True,
    ) -> RequestBody:
        """Build the JSON body of `request`.

        Args:
            max_tokens: 0 requests the server's minimum.
            with_grammar: False omits the user's constraints on the format of the reply.
        """
        max_tokens = max_tokens or _MIN_COMPLETION_TOKENS[get_base_kind(self.kind)]
        if temperature is None:
            temperature = 1 if with_logprobs and not self.has_raw_greedy_logprobs else 0
        sampling = {**self.neutral_parameters, "temperature": temperature}
        body: RequestBody = {"model": self.model, "stream": False}
        if self.is_chat:
            body["messages"] = build_chat_messages(request)
        else:
            body["prompt"] = build_completion_text(request)
        if with_logprobs and (self.is_chat or self.kind == "ollama"):
            body |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        elif with_logprobs:
            body["logprobs"] = self.top_logprobs
        if self.kind == "ollama":
            body |= self._build_ollama_fields(sampling, max_tokens, enable_thinking)
        else:
            body |= self._build_openai_fields(request, max_tokens, enable_thinking) | sampling
        if with_logprobs and self.can_score_token_ids:
            body["return_token_ids"] = True
        extra_fields = {
            name: value
            for name, value in self.extra_fields.items()
            if with_grammar or name not in GRAMMAR_FIELDS
        }
        return merge_bodies(body, extra_fields)

    def _build_openai_fields(
        self, request: Request, max_tokens: int, enable_thinking: bool
    ) -> RequestBody:
        body: RequestBody = {}
        if request.stop and self.kind in ("vllm", "llama-server"):
            # Only an optimization: newer OpenAI models reject it, and in Ollama it would replace
            # the model's stop strings.
            body["stop"] = request.stop
        if request.verdict_position is not None and self.kind == "llama-server":
            # The tokens of an accepted draft have no log-probabilities.
            body["speculative.n_max"] = 0
        if self.is_chat and self._uses_template_kwargs:
            if self.sends_template_kwargs:
                body["chat_template_kwargs"] = {"enable_thinking": enable_thinking}
        elif (
            self.is_chat
            and self.sends_reasoning_effort
            and _REASONING_FIELDS.isdisjoint(self.extra_fields)
        ):
            # Hidden reasoning could be neither recorded nor carried into the next request.
            body["reasoning_effort"] = "none"
        body["max_completion_tokens" if self.uses_max_completion_tokens else "max_tokens"] = (
            max_tokens
        )
        return body

    def _build_ollama_fields(
        self, sampling: RequestBody, max_tokens: int, enable_thinking: bool
    ) -> RequestBody:
        context_options = {"num_ctx": self.context_length} if self.context_length else {}
        return {
            "truncate": False,
            "shift": False,
            "options": {**sampling, **context_options, "num_predict": max_tokens},
            **({} if self.is_chat else {"raw": True}),
            # `true` is an error for a non-reasoning model, and the default for a reasoning model.
            **({} if enable_thinking else {"think": False}),
        }

    def adapt_to_rejection(self, reason: str, request: Request) -> ServerProfile | None:
        """Return a profile that avoids the rejection `reason`, or None.

        No adaptation disables log-probabilities.
        """
        if (limit_match := _TOP_LOGPROBS_LIMIT_PATTERN.search(reason)) and 2 <= int(
            limit_match[1]
        ) < self.top_logprobs:
            return replace(self, top_logprobs=int(limit_match[1]))
        if self.kind == "ollama" and "context" in reason:
            context_length = _estimate_context_length(request)
            return (
                replace(self, context_length=context_length)
                if context_length > (self.context_length or 0)
                else None
            )
        if "chat_template" in reason and self.sends_template_kwargs and self._uses_template_kwargs:
            return replace(self, sends_template_kwargs=False)
        if _REASONING_REJECTION_PATTERN.search(reason) and self.sends_reasoning_effort:
            return replace(self, sends_reasoning_effort=False)
        if "max_completion_tokens" in reason and not self.uses_max_completion_tokens:
            return replace(self, uses_max_completion_tokens=True)
        return None


def _estimate_context_length(request: Request) -> int:
    # Two bytes per token overestimates the token count of prose.
    prompt_token_count = len(build_completion_text(request).encode()) // 2 + _TEMPLATE_TOKEN_COUNT
    required_token_count = prompt_token_count + request.reasoning_tokens + request.max_new_tokens
    return max(_MIN_OLLAMA_CONTEXT_LENGTH, 1 << required_token_count.bit_length())
