"""The answers' exact log-probabilities, on servers that score token IDs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain

from pydantic import BaseModel, Field
from scipy.special import logsumexp

from yeasayer.backends.answer_paths import TokenIds, find_unique_prefixes
from yeasayer.backends.openai_api.http_client import HttpClient, RequestRejectedError
from yeasayer.backends.openai_api.responses import Completion, OpenAIResponse, TokenizeResponse
from yeasayer.backends.openai_api.server_profile import ServerProfile
from yeasayer.backends.top_k import MISSING_LOGPROB
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import RequestOutput

# Precedes a surface form, because SentencePiece adds a space at the start of a text.
_ANCHOR = "\n"
# The generated token is scored again. A larger difference than rounding causes shows that the
# server scored another model or context, as SGLang does for an adapter.
_MAX_RESCORING_ERROR = 0.5
# A difference of float32 probabilities near 1 cannot resolve less than this.
_MIN_REMAINING_PROBABILITY = 1e-7

type _AnswerPaths = Sequence[Sequence[TokenIds]]


class _ScoreResponse(BaseModel):
    scores: list[list[float]] = Field(min_length=1)


@cache
def has_nested_numerals(answers: Answers) -> bool:
    """Return True if the answers are numerals of which one starts another, as 1 and 10 do."""
    words = answers.stripped_words
    return (
        not answers.is_binary
        and all(word.isdecimal() for word in words)
        and any(word[:end] in words for word in words for end in range(1, len(word)))
    )


class ExactScorer:
    """Scores the deciding tokens of each surface form, after the tokens of an earlier response."""

    def __init__(self, http_client: HttpClient, profile: ServerProfile) -> None:
        self._http_client = http_client
        self._profile = profile
        self._is_available = profile.can_score_token_ids
        self._tokenize = cache(self._request_token_ids)

    def resolve_bounds(
        self,
        output: RequestOutput,
        completion: Completion,
        answers: Answers,
        index: int,
        lead: str = "",
    ) -> RequestOutput:
        """Return `output` with exact values if it has a bound and the server can give them.

        Args:
            index: The position in `completion` that `output` was scored at.
            lead: The text in that token before the verdict.
        """
        if not any(output.bound_mask):
            return output
        values = self._score_answers(
            completion, index, lambda: self._find_first_tokens(answers, lead)
        )
        return output if values is None else output.replace_scores(values)

    def score_numerals(
        self,
        output: RequestOutput,
        completion: Completion,
        answers: Answers,
        index: int,
        lead: str = "",
    ) -> RequestOutput:
        """Return `output` with the values of nested numerals, which no top-k list separates."""
        values = self._score_answers(
            completion, index, lambda: find_unique_prefixes(self._encode_forms(answers, lead))
        )
        if values is None:
            raise InputError(
                f"The --answers {format_values(answers.words)} have a common prefix, and the "
                "server did not score their token IDs, or scored another model. Use levels of one "
                "digit, a newer release of the server, or local weights."
            )
        return output.replace_scores(values)

    def _score_answers(
        self, completion: Completion, index: int, find_paths: Callable[[], _AnswerPaths]
    ) -> list[float] | None:
        """Return each answer's log-probability at `index`, or None if the server cannot give it."""
        if not (
            self._is_available
            and completion.prompt_token_ids
            and index < len(completion.token_ids) == len(completion.positions)
        ):
            return None
        context_ids = [*completion.prompt_token_ids, *completion.token_ids[:index]]
        generated_id = completion.token_ids[index]
        try:
            if not all(paths := find_paths()):
                return None
            next_ids = defaultdict[TokenIds, set[int]](set, {(): {generated_id}})
            for path in chain(*paths):
                for end, token_id in enumerate(path):
                    next_ids[path[:end]].add(token_id)
            logprobs = {
                prefix: self._request_logprobs([*context_ids, *prefix], sorted(token_ids))
                for prefix, token_ids in next_ids.items()
            }
        except RequestRejectedError:
            # An older release, or a proxy that forwards only the OpenAI endpoints.
            self._is_available = False
            return None
        if any(logprobs[prefix].keys() != token_ids for prefix, token_ids in next_ids.items()):
            self._is_available = False
            return None
        listed_logprob = completion.positions[index].logprob
        values = [
            float(logsumexp([_score_path(path, logprobs) for path in forms])) for forms in paths
        ]
        if (
            listed_logprob is None
            or abs(logprobs[()][generated_id] - listed_logprob) > _MAX_RESCORING_ERROR
            or min(values) <= MISSING_LOGPROB / 2
        ):
            return None
        return values

    def _encode_forms(self, answers: Answers, lead: str) -> _AnswerPaths:
        prefixes = {lead, ""} if lead.isspace() else {lead}
        return [
            [self._encode_text(prefix + form) for form in forms for prefix in prefixes]
            for forms in answers.surface_forms
        ]

    def _find_first_tokens(self, answers: Answers, lead: str) -> _AnswerPaths:
        """Return the first token of each answer's forms, without those that decide nothing."""
        answer_ids = [
            {ids[:1] for ids in forms if ids} for forms in self._encode_forms(answers, lead)
        ]
        counts = Counter(chain(*answer_ids))
        undecided_ids = {ids for ids, count in counts.items() if count > 1}
        undecided_ids.add(self._encode_text(lead or " ")[:1])
        return [sorted(ids - undecided_ids) for ids in answer_ids]

    def _encode_text(self, text: str) -> TokenIds:
        anchor_ids, token_ids = self._tokenize(_ANCHOR), self._tokenize(_ANCHOR + text)
        if token_ids[: len(anchor_ids)] == anchor_ids:
            return tuple(token_ids[len(anchor_ids) :])
        return tuple(self._tokenize(text))

    def _request_token_ids(self, text: str) -> list[int]:
        body = {"model": self._profile.model, "prompt": text, "add_special_tokens": False}
        url = f"{self._http_client.address.root}/tokenize"
        return self._http_client.send_request(url, TokenizeResponse, body).tokens

    def _request_logprobs(
        self, context_ids: Sequence[int], token_ids: Sequence[int]
    ) -> dict[int, float]:
        base_url, model = self._http_client.address.base_url, self._profile.model
        if self._profile.kind == "sglang":
            body = {
                "model": model,
                "query": context_ids[:-1],
                "items": [context_ids[-1:]],
                "label_token_ids": token_ids,
                "apply_softmax": False,
            }
            response = self._http_client.send_request(f"{base_url}/score", _ScoreResponse, body)
            return {
                token_id: math.log(probability) if probability > 0 else MISSING_LOGPROB
                for token_id, probability in zip(token_ids, response.scores[0], strict=False)
            }
        body = {
            "model": model,
            "prompt": context_ids,
            "max_tokens": 1,
            **self._profile.neutral_parameters,
            "temperature": 0,
            "logprobs": 1,
            "logprob_token_ids": token_ids,
            "return_tokens_as_token_ids": True,
        }
        listed = dict(
            self._http_client.send_request(f"{base_url}/completions", OpenAIResponse, body)
            .to_completion()
            .top_logprobs
        )
        names = {token_id: f"token_id:{token_id}" for token_id in token_ids}
        return {token_id: listed[name] for token_id, name in names.items() if name in listed}


def _score_path(path: TokenIds, logprobs: dict[TokenIds, dict[int, float]]) -> float:
    """Return the log-probability of `path`, less that of the longer answers that it starts."""
    continued = math.fsum(map(math.exp, logprobs.get(path, {}).values()))
    path_logprob = sum(logprobs[path[:end]][token_id] for end, token_id in enumerate(path))
    return path_logprob + math.log(max(1 - continued, _MIN_REMAINING_PROBABILITY))
