"""The inference backend for OpenAI-compatible servers."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from threading import BoundedSemaphore
from typing import Any, cast

from pydantic import JsonValue

from yeasayer.backends.formats import build_completion_text, check_completion_format
from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.backends.openai_api.cache_key import (
    compute_request_key,
    compute_server_key,
    hash_json,
)
from yeasayer.backends.openai_api.completion_client import CompletionClient
from yeasayer.backends.openai_api.control_tokens import ControlTokenDetector
from yeasayer.backends.openai_api.decisions import DecisionsClient, validate_decision_request
from yeasayer.backends.openai_api.discovery import ServedModel, discover_model
from yeasayer.backends.openai_api.dispatch import run_concurrently
from yeasayer.backends.openai_api.exact_logprobs import has_nested_numerals
from yeasayer.backends.openai_api.extra_body import build_server_fields, parse_extra_body
from yeasayer.backends.openai_api.http_client import HttpClient
from yeasayer.backends.openai_api.rejections import RequestFailedError
from yeasayer.backends.openai_api.server_kinds import (
    DECISIONS,
    SERVER_KIND_CHOICES,
    ServerKind,
    get_base_kind,
)
from yeasayer.backends.openai_api.server_profile import ServerProfile
from yeasayer.backends.template_options import TemplateOptions
from yeasayer.backends.top_k import AmbiguousFirstTokenError, check_distinguishable
from yeasayer.backends.verdict_token import MissingTopLogprobsError
from yeasayer.core.errors import InputError, ServerError
from yeasayer.core.options import DEFAULT_CONCURRENCY, DEFAULT_TIMEOUT, Format, check_choice
from yeasayer.core.outputs import PreparedRequest, RequestOutput
from yeasayer.core.request import Request
from yeasayer.core.server_metadata import MixedProvidersError

_CHARACTERS_PER_TOKEN = 4
_DEFAULT_TEMPLATE = TemplateOptions()


class OpenAIBackend:
    """Runs inference through the openai client. The constructor sends no request.

    Args:
        model: The model's name on the server.
        server: The server's URL.
        format: "auto" is chat, unless the server shows that the model has no chat template.
        api_key_env: The environment variable with the key. OpenAI's is OPENAI_API_KEY by default;
            any other server is sent no key unless one is named.
        top_logprobs: The number of first-token candidates to request. The default depends on the
            kind of server.
        server_kind: One of `SERVER_KIND_CHOICES`. None detects the kind.
        extra_body: A JSON object, or its text, that is merged into each request.
        template: The chat template and its variables, for the servers that accept them.
        timeout: Seconds to wait for each attempt.
        retries: The maximum number of retries after a transient failure.
    """

    supports_hidden_states = False

    def __init__(
        self,
        model: str,
        *,
        server: str,
        concurrency: int = DEFAULT_CONCURRENCY,
        format: Format = "auto",
        api_key_env: str | None = None,
        top_logprobs: int | None = None,
        server_kind: str | None = None,
        extra_body: str | Mapping[str, Any] | None = None,
        template: TemplateOptions = _DEFAULT_TEMPLATE,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = 5,
    ) -> None:
        address = ServerAddress.from_url(server).add_deployment(model)
        if server_kind is not None:
            check_choice("--server-kind", server_kind, SERVER_KIND_CHOICES)
        self._is_decisions = address.is_decisions or server_kind == DECISIONS
        if self._is_decisions and (format == "completion" or top_logprobs or template.source):
            raise InputError(
                "The decisions API builds its own prompt and lists no tokens. Remove --format, "
                "--top-logprobs and --chat-template."
            )
        self._requested_kind = server_kind or (DECISIONS if self._is_decisions else None)
        self._kind = (
            address.kind if server_kind in (None, DECISIONS) else cast(ServerKind, server_kind)
        )
        api_key = address.get_api_key(api_key_env)
        self._http_client = HttpClient(
            address, api_key, timeout=timeout, retries=retries, is_azure=self._kind == "azure"
        )
        self._extra_body = parse_extra_body(extra_body, api_key)
        self._template = template
        self._model = model
        self._concurrency = concurrency
        # Limits the requests of all threads that call `run_requests`.
        self._request_semaphore = BoundedSemaphore(concurrency)
        self._format = format
        self._top_logprobs = top_logprobs

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        """Return the provenance. "fingerprints" and "provider" come from the responses so far."""
        metadata: dict[str, JsonValue] = {
            "model": self._served_model.name,
            "revision": hash_json(self._identity)[:12],
            "server": self._base_url,
            "server_kind": self._served_model.kind,
            "format": "chat" if self._profile.is_chat else "completion",
            "identity": self._identity,
            "fingerprints": [*sorted(self._client.source.fingerprints)],
        }
        optional_metadata: dict[str, JsonValue] = {
            "top_logprobs_requested": None if self._is_decisions else self._profile.top_logprobs,
            "provider": self._client.source.provider,
            "requested_server_kind": self._requested_kind,
            "extra_body": self._extra_body,
            **self._template.get_metadata(),
        }
        return metadata | {name: value for name, value in optional_metadata.items() if value}

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        for request in requests:
            _validate_request(request)
            is_scored_exactly = (
                has_nested_numerals(request.answers) and self._profile.can_score_token_ids
            )
            if not (request.stop or self._is_decisions or is_scored_exactly):
                check_distinguishable(request.answers)
        profile = self._profile
        for request in requests:
            if self._is_decisions:
                validate_decision_request(request, profile)
            elif not profile.is_chat:
                check_completion_format(request)
        server_key = compute_server_key(self._base_url, self._identity, profile)
        return [
            PreparedRequest(
                request,
                compute_request_key(server_key, request, profile.is_chat),
                _estimate_token_count(request),
                failure=self._find_failure(request),
            )
            for request in requests
        ]

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        if failed_outputs := [
            (prepared, RequestOutput(failure=prepared.failure))
            for prepared in prepared_requests
            if prepared.failure
        ]:
            yield failed_outputs
        prepared_requests = [prepared for prepared in prepared_requests if not prepared.failure]
        duplicates_by_key: dict[str, list[PreparedRequest]] = {}
        # Sorting sends prompts with a common prefix together, so they hit the server's cache.
        for prepared in sorted(
            prepared_requests, key=lambda prepared: build_completion_text(prepared.request)
        ):
            duplicates_by_key.setdefault(prepared.cache_key, []).append(prepared)
        # The longest prompt is the most likely to exceed the context length, so it runs before the
        # others are billed.
        for prepared in sorted(prepared_requests, key=lambda prepared: -prepared.token_count):
            if prepared.cache_key in duplicates_by_key:
                outputs = self._run_duplicates(
                    duplicates_by_key.pop(prepared.cache_key), preflight=True
                )
                yield outputs
                # A failed request validates no parameters, so the next longest is the preflight.
                if outputs[0][1].failure is None:
                    break
        jobs = list(duplicates_by_key.values())
        with closing(run_concurrently(self._run_duplicates, jobs, self._concurrency)) as batches:
            for batch in batches:
                yield [pair for outputs in batch for pair in outputs]

    @cached_property
    def _served_model(self) -> ServedModel:
        return discover_model(self._http_client, self._model, self._kind)

    @property
    def _base_url(self) -> str:
        """The base URL, normalized for Ollama, whose /api and /v1 are the same server."""
        address = self._http_client.address
        is_ollama_api = self._served_model.kind == "ollama" and address.base_url.endswith("/api")
        base_url = f"{address.root}/v1" if is_ollama_api else address.base_url
        return base_url + (f"?api-version={address.api_version}" if address.api_version else "")

    @cached_property
    def _detector(self) -> ControlTokenDetector:
        return ControlTokenDetector(
            self._http_client, self._served_model, self._client.count_prompt_tokens
        )

    @cached_property
    def _profile(self) -> ServerProfile:
        """The initial profile, so that cache keys do not depend on the preflight."""
        served_model = self._served_model
        format = "chat" if self._is_decisions or self._template else self._format
        profile = ServerProfile.from_model(served_model, format, self._top_logprobs)
        extra_fields = build_server_fields(self._extra_body, self._template, served_model.kind)
        if served_model.chat_template:
            self._template.check_arguments(served_model.chat_template)
        return replace(profile, extra_fields=extra_fields)

    @cached_property
    def _client(self) -> CompletionClient | DecisionsClient:
        client_class = DecisionsClient if self._is_decisions else CompletionClient
        return client_class(self._http_client, self._profile)

    @cached_property
    def _identity(self) -> dict[str, JsonValue]:
        served_model = self._served_model
        identity = served_model.identity | ({"api": DECISIONS} if self._is_decisions else {})
        if (
            get_base_kind(served_model.kind) in ("openai", "compatible")
            and not self._http_client.address.is_loopback
        ):
            # Hosted services repoint a name to a newer model without changing the model list.
            return {
                **identity,
                "answers_as": self._client.fetch_model_version(),
            }
        return identity

    def _find_failure(self, request: Request) -> str | None:
        """Return why `request` cannot be sent. A fault in text that all trials share is raised."""
        trial_label = f"Trial {request.name!r}"
        if not (request.text.strip() or request.transcript):
            return f"{trial_label} has an empty prompt. Fill it in or remove it."
        text = build_completion_text(request)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return (
                f"{trial_label} holds the lone surrogate U+{ord(text[error.start]):04X}, which "
                "cannot be sent as UTF-8. Repair or remove that character."
            )
        if (token := self._detector.find_control_token(text)) is None:
            return None
        problem = (
            f"contains {token!r}, which the server may read as a control token and not as text. "
            "Remove it or put a space inside it."
        )
        if token in build_completion_text(replace(request, text="", transcript=None)):
            raise InputError(f"The system text, the cue or a worked example {problem}")
        return f"{trial_label} {problem}"

    def _run_duplicates(
        self, duplicates: Sequence[PreparedRequest], *, preflight: bool = False
    ) -> list[tuple[PreparedRequest, RequestOutput]]:
        request = duplicates[0].request
        try:
            client = self._client
            with self._request_semaphore:
                output = (client.run_preflight if preflight else client.run_request)(request)
        except RequestFailedError as error:
            output = RequestOutput(failure=str(error))
        except AmbiguousFirstTokenError, MixedProvidersError, MissingTopLogprobsError:
            raise
        except InputError as error:
            error_class = ServerError if isinstance(error, ServerError) else InputError
            raise error_class(f"Stopped at trial {request.name!r}. {error}") from None
        return [(prepared, output) for prepared in duplicates]


def _validate_request(request: Request) -> None:
    if request.needs_weights:
        raise InputError(
            "A server does not support prefills, captures, sampling or steering. Remove --server "
            "to load the model locally."
        )
    if request.states:
        raise InputError(
            "A server does not return hidden states, which --states requires. Remove --server to "
            "fit a probe on local weights."
        )


def _estimate_token_count(request: Request) -> int:
    prompt_token_count = len(build_completion_text(request)) // _CHARACTERS_PER_TOKEN
    return prompt_token_count + max(1, request.max_new_tokens) + request.reasoning_tokens
