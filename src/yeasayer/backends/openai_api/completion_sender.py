"""Send one completion request, adapt to what the server accepts, and validate the response."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from yeasayer.backends.formats import build_completion_text
from yeasayer.backends.openai_api import truncation
from yeasayer.backends.openai_api.extra_body import RequestBody
from yeasayer.backends.openai_api.http_client import HttpClient, RequestRejectedError
from yeasayer.backends.openai_api.rejections import RequestFailedError, describe_request_failure
from yeasayer.backends.openai_api.response_source import ResponseSource
from yeasayer.backends.openai_api.responses import (
    CONTENT_FILTER,
    Completion,
    OllamaResponse,
    OpenAIResponse,
)
from yeasayer.backends.openai_api.server_kinds import get_base_kind
from yeasayer.backends.openai_api.server_profile import ServerProfile
from yeasayer.backends.top_k import MISSING_LOGPROB
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, ServerError
from yeasayer.core.request import Request

_HINTS_BY_KEYWORD = {
    "chat template is passed": "Start vLLM with `--trust-request-chat-template`.",
    "mistral tokenizers": "Remove --chat-template and --template-arg.",
    "not a chat model": "Use --format completion for this model.",
    "chat template": "Use --format completion for this model.",
    "logprobs": (
        "The server returns no log-probabilities for this model. Use a model that returns them "
        "with reasoning disabled."
    ),
    "model": "Check the model's name.",
}
# Many first tokens are plausible, so a temperature visibly changes the gaps between them.
_TEMPERATURE_TEST_REQUEST = Request("Name any animal.", Answers())
_TEMPERATURE_TEST_RANK = 5
_MAX_GAP_RATIO = 1.25


class CompletionSender:
    """Sends completion requests with `profile`, which changes as the server rejects parameters."""

    def __init__(self, http_client: HttpClient, profile: ServerProfile) -> None:
        self._http_client = http_client
        self._truncated_token_count: int | None = None
        self.profile = profile
        self.source = ResponseSource()

    @cached_property
    def verdict_temperature(self) -> int:
        """0, unless the server applies the temperature to the log-probabilities that it returns."""
        if self.profile.has_raw_greedy_logprobs:
            return 0
        greedy_values, sampled_values = map(self._request_top_values, (0, 1))
        if not 2 <= len(greedy_values) == len(sampled_values):
            return 1
        small_gap, large_gap = sorted(
            values[0] - values[-1] for values in (greedy_values, sampled_values)
        )
        return 0 if large_gap <= _MAX_GAP_RATIO * small_gap else 1

    def check_truncation(self, request: Request, completion: Completion) -> None:
        """Raise if the token count of `request` does not grow when words are appended to it."""
        token_count = completion.prompt_tokens
        if (
            get_base_kind(self.profile.kind) == "compatible"
            and token_count >= truncation.MIN_CONTEXT_LENGTH
        ):
            extended_request = replace(request, text=request.text + " and so on" * 3)
            if self.request_completion(extended_request).prompt_tokens <= token_count:
                self._truncated_token_count = token_count
                raise truncation.build_truncation_error(token_count, build_completion_text(request))

    def send_with_adaptation[Result](
        self, request: Request, send: Callable[[Request], Result]
    ) -> Result:
        context_length = self.profile.context_length
        while True:
            profile = self.profile
            try:
                return send(request)
            except RequestRejectedError as rejection:
                adapted_profile = profile.adapt_to_rejection(rejection.reason, request)
                if adapted_profile is None:
                    # A context length that this request still exceeds would only waste memory.
                    self.profile = replace(self.profile, context_length=context_length)
                    raise classify_rejection(rejection) from None
                self.profile = adapted_profile

    def request_completion(
        self,
        request: Request,
        max_tokens: int = 0,
        *,
        with_logprobs: bool = False,
        enable_thinking: bool = False,
        temperature: int | None = None,
        with_grammar: bool = True,
        extra_body: RequestBody | None = None,
    ) -> Completion:
        url = self.profile.get_url(self._http_client.address)
        body = self.profile.build_body(
            request,
            max_tokens,
            with_logprobs=with_logprobs,
            enable_thinking=enable_thinking,
            temperature=temperature,
            with_grammar=with_grammar,
        ) | (extra_body or {})
        try:
            if self.profile.kind == "ollama":
                completion = self._http_client.send_request(
                    url, OllamaResponse, body
                ).to_completion()
            else:
                completion = self._http_client.send_request(
                    url, OpenAIResponse, body
                ).to_completion()
        except RequestRejectedError as rejection:
            hints = (
                hint for word, hint in _HINTS_BY_KEYWORD.items() if word in rejection.reason.lower()
            )
            raise RequestRejectedError(
                f"{rejection} {next(hints, '')}".strip(), rejection.reason, rejection.status
            ) from None
        if completion.failure == CONTENT_FILTER:
            raise RequestFailedError("The server's content filter stopped the reply.")
        if completion.failure:
            raise ServerError(
                "The server returned an incomplete response (finish reason "
                f"{completion.failure!r}). Repeat the command, and remove this trial if the error "
                "recurs."
            )
        truncation.check_token_count(build_completion_text(request), completion.prompt_tokens)
        if completion.prompt_tokens == self._truncated_token_count:
            raise truncation.build_truncation_error(
                completion.prompt_tokens, build_completion_text(request)
            )
        self.source.record_response(completion.model, completion.provider, completion.fingerprint)
        return completion

    def _request_top_values(self, temperature: int) -> list[float]:
        completion = self.request_completion(
            _TEMPERATURE_TEST_REQUEST,
            with_logprobs=True,
            temperature=temperature,
            with_grammar=False,
        )
        values = (value for _, value in completion.top_logprobs if value > MISSING_LOGPROB)
        return sorted(values, reverse=True)[:_TEMPERATURE_TEST_RANK]


def classify_rejection(rejection: RequestRejectedError) -> InputError:
    failure = describe_request_failure(rejection.status, rejection.reason)
    return RequestFailedError(failure) if failure else rejection
