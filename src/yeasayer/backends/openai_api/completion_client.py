"""Compute one output from the completions of a server."""

from dataclasses import replace

from yeasayer.backends.openai_api.completion_sender import CompletionSender, classify_rejection
from yeasayer.backends.openai_api.exact_logprobs import ExactScorer, has_nested_numerals
from yeasayer.backends.openai_api.extra_body import RequestBody
from yeasayer.backends.openai_api.http_client import HttpClient, RequestRejectedError
from yeasayer.backends.openai_api.reasoning import (
    build_answer_request,
    build_reasoning_request,
    merge_reasoning,
)
from yeasayer.backends.openai_api.rejections import RequestFailedError
from yeasayer.backends.openai_api.responses import (
    Completion,
)
from yeasayer.backends.openai_api.server_profile import ServerProfile
from yeasayer.backends.top_k import (
    AmbiguousFirstTokenError,
    build_censored_output,
    decode_token,
    is_ambiguous_token,
    score_top_logprobs,
)
from yeasayer.backends.verdict_token import (
    MissingTopLogprobsError,
    UnscorableVerdictError,
    locate_verdict,
    score_token,
)
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import RequestOutput
from yeasayer.core.request import Request

_REASONING_START_TOKENS = ("<think>", "[THINK]", "<|channel|>", "<|channel>")
_TEST_REQUEST = Request("Say hello.", Answers())
_WHITESPACE_RETRY_TOKEN_COUNT = 8
_MAX_WHITESPACE_RETRIES = 3


class CompletionClient:
    """Runs one request per thread. `source` records the model and provider of the responses."""

    def __init__(self, http_client: HttpClient, profile: ServerProfile) -> None:
        self._http_client = http_client
        self._sender = CompletionSender(http_client, profile)
        self._exact_scorer = ExactScorer(http_client, profile)
        self._has_logprobs = False
        self.source = self._sender.source

    def fetch_model_version(self) -> str | None:
        """Return the model version behind the configured name, which only a response reports."""
        return self._sender.send_with_adaptation(
            _TEST_REQUEST, self._sender.request_completion
        ).model

    def count_prompt_tokens(self, text: str) -> int:
        """Return the server's token count for the prompt `text`, or 0 if it gives none."""
        request = replace(_TEST_REQUEST, text=text)
        try:
            return self._sender.send_with_adaptation(
                request, self._sender.request_completion
            ).prompt_tokens
        except RequestFailedError:
            return 0

    def run_preflight(self, request: Request) -> RequestOutput:
        """Run `request` before all others, and adapt the profile to what the server accepts."""
        output, answer_request, completion = self._sender.send_with_adaptation(
            request, self._compute_output
        )
        if (
            output.top_token
            and is_ambiguous_token(output.top_token, request.answers)
            and not has_nested_numerals(request.answers)
        ):
            raise AmbiguousFirstTokenError(output.top_token, request.answers)
        self._sender.check_truncation(answer_request, completion)
        return output

    def run_request(self, request: Request) -> RequestOutput:
        try:
            return self._compute_output(request)[0]
        except RequestRejectedError as rejection:
            raise classify_rejection(rejection) from None

    def _compute_output(self, request: Request) -> tuple[RequestOutput, Request, Completion]:
        """Return the output, the request for the final answer, and its completion."""
        reasoning, is_reasoning_truncated = None, False
        if request.reasoning_tokens:
            reasoning_completion = self._sender.request_completion(
                build_reasoning_request(request),
                request.reasoning_tokens,
                enable_thinking=True,
                with_grammar=False,
            )
            reasoning = merge_reasoning(reasoning_completion.thinking, reasoning_completion.text)
            is_reasoning_truncated = reasoning_completion.is_truncated
            request = build_answer_request(request, reasoning)
        if request.stop:
            output, completion = self._generate_text(request)
        elif request.verdict_position is None:
            output, completion = self._score_first_token(request)
        else:
            output, completion = self._score_verdict(request)
        output = replace(
            output,
            reasoning=output.reasoning if reasoning is None else reasoning,
            reasoning_cut=is_reasoning_truncated,
            provider=completion.provider,
            top_logprobs_accepted=None if request.stop else self._sender.profile.top_logprobs,
        )
        return output, request, completion

    def _generate_text(self, request: Request) -> tuple[RequestOutput, Completion]:
        completion = self._sender.request_completion(request, request.max_new_tokens)
        if _starts_with_reasoning(completion):
            raise _build_reasoning_error()
        text = min((completion.text.split(stop)[0] for stop in request.stop), key=len)
        is_cut = completion.is_truncated and text == completion.text
        return RequestOutput(text=text, text_cut=is_cut), completion

    def _score_first_token(self, request: Request) -> tuple[RequestOutput, Completion]:
        completion = self._sender.request_completion(
            request, request.max_new_tokens, with_logprobs=True
        )
        scored_completion = self._skip_whitespace(request, completion)
        has_answer = not _starts_with_reasoning(scored_completion)
        if has_answer and has_nested_numerals(request.answers):
            output = self._exact_scorer.score_numerals(
                RequestOutput(top_token=decode_token(scored_completion.first_token)),
                scored_completion,
                request.answers,
                scored_completion.first_index,
            )
        elif has_answer:
            output = replace(
                self._score_completion(request, scored_completion),
                top_logprobs_returned=scored_completion.top_logprobs_count or None,
            )
            output = self._exact_scorer.resolve_bounds(
                output, scored_completion, request.answers, scored_completion.first_index
            )
        elif request.max_new_tokens and not request.reasoning_tokens:
            # The first token is no answer. The text lets the caller find the verdict's position.
            output = replace(
                build_censored_output(request.answers), reasoning=scored_completion.thinking
            )
        else:
            raise _build_reasoning_error()
        if request.max_new_tokens:
            greedy_completion = self._get_greedy_completion(request, completion)
            output = replace(
                output, text=greedy_completion.text, text_cut=greedy_completion.is_truncated
            )
        return output, completion

    def _score_verdict(self, request: Request) -> tuple[RequestOutput, Completion]:
        """Take the text and the margin from one reply, which runs past its verdict."""
        assert request.verdict_position is not None
        completion = self._sender.request_completion(
            request,
            request.max_new_tokens,
            with_logprobs=True,
            temperature=self._sender.verdict_temperature,
        )
        text, tokens, answers = completion.text, completion.parse_tokens(), request.answers
        if completion.is_refusal or (text and not any(token.top_logprobs for token in tokens)):
            raise self._build_missing_logprobs_error(completion)
        try:
            location = locate_verdict(text, tokens, request.verdict_position, answers)
            if location is None:
                output = RequestOutput(text=text, verdict_missing=True)
            elif has_nested_numerals(answers):
                top_token = decode_token(tokens[location[0]].text)
                output = RequestOutput(text=text, top_token=top_token, verdict_tokens=location[0])
                output = self._exact_scorer.score_numerals(output, completion, answers, *location)
            else:
                output = score_token(text, tokens, *location, answers)
                output = self._exact_scorer.resolve_bounds(output, completion, answers, *location)
        except MissingTopLogprobsError:
            # Drafts are accepted for the most predictable verdicts, so dropping them would bias.
            raise
        except UnscorableVerdictError as error:
            raise RequestFailedError(str(error)) from None
        output = replace(output, text_cut=completion.is_truncated, reasoning=completion.thinking)
        return output, completion

    def _skip_whitespace(self, request: Request, completion: Completion) -> Completion:
        """Repeat `request` if `completion` ended inside its leading white space."""
        for _ in range(
            1 if self._sender.profile.has_raw_greedy_logprobs else _MAX_WHITESPACE_RETRIES
        ):
            if completion.is_before_answer:
                completion = self._sender.request_completion(
                    request,
                    max(request.max_new_tokens, _WHITESPACE_RETRY_TOKEN_COUNT),
                    with_logprobs=True,
                )
        return completion

    def _score_completion(self, request: Request, completion: Completion) -> RequestOutput:
        top_logprobs = completion.top_logprobs
        if self._sender.profile.kind == "ollama" and not (top_logprobs or completion.text):
            # Ollama returns no log-probabilities for the end token, even at the first position.
            return build_censored_output(request.answers)
        if (
            self._sender.profile.kind == "llama-server"
            and not completion.text.lstrip()[:1].isascii()
        ):
            # For a multi-token character, the server returns the last token's list, or none.
            # A grammar forces a complete character and does not change the listed values.
            grammar: RequestBody = {"grammar": 'root ::= "."'}
            top_logprobs = self._sender.request_completion(
                request, 1, with_logprobs=True, with_grammar=False, extra_body=grammar
            ).top_logprobs
        if not _has_top_logprobs(top_logprobs):
            raise self._build_missing_logprobs_error(completion)
        self._has_logprobs = True
        return score_top_logprobs(top_logprobs, request.answers, text=None)

    def _build_missing_logprobs_error(self, completion: Completion) -> InputError:
        if completion.is_refusal or self._can_list_logprobs():
            return RequestFailedError(
                f"The model {'refused' if completion.is_refusal else 'replied'} with no "
                f"log-probabilities for its answer: {format_values([completion.text])}."
            )
        return InputError(
            f"{self._http_client.address.base_url} returned no top_logprobs for the first "
            "token. Use a model and a server that return them (Ollama's cloud models and "
            "most reasoning models do not), or analyze only the text of the replies."
        )

    def _can_list_logprobs(self) -> bool:
        """Return True if other prompts get log-probabilities, sending a test prompt if needed."""
        if not self._has_logprobs:
            completion = self._sender.request_completion(_TEST_REQUEST, with_logprobs=True)
            self._has_logprobs = _has_top_logprobs(completion.top_logprobs)
        return self._has_logprobs

    def _get_greedy_completion(self, request: Request, completion: Completion) -> Completion:
        # A sample that took the top token at every position equals the greedy completion.
        # Its end token is not listed, so it must also contain an answer or be truncated.
        if self._sender.profile.has_raw_greedy_logprobs or (
            completion.is_greedy
            and (completion.is_truncated or request.answers.parse(completion.text) is not None)
        ):
            return completion
        return self._sender.request_completion(request, request.max_new_tokens)


def _starts_with_reasoning(completion: Completion) -> bool:
    leading_text = completion.leading_text.lstrip()
    return completion.thinking is not None or leading_text.startswith(_REASONING_START_TOKENS)


def _build_reasoning_error() -> InputError:
    return InputError(
        "The model emits reasoning tokens even with thinking disabled, so its first token is not "
        "its answer. Use a model or a variant that can answer directly."
    )


def _has_top_logprobs(top_logprobs: list[tuple[str, float]]) -> bool:
    return len(top_logprobs) >= 2 or any(value > -0.01 for _, value in top_logprobs)
