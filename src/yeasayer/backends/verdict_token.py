"""Score the verdict in a reply from a server or a log, given each token's top log-probabilities."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from yeasayer.backends.top_k import decode_token, score_top_logprobs
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, format_values
from yeasayer.core.outputs import RequestOutput
from yeasayer.core.replies.position import VerdictPosition, find_verdict_offset

# Servers list the end token, but omit it from the reply's text.
_END_TOKEN = re.compile(r"\s*<[^<>\s]{1,60}>")
# The characters that are compared to align a reply with its tokens. The second pattern ignores
# what servers garble when a character spans tokens.
_ALIGNMENT_PATTERNS = (re.compile(r"\S"), re.compile(r"[!-~]"))
# No surface form starts with this character.
_NO_MATCH_PREFIX = "\0"


class UnscorableVerdictError(InputError):
    """A reply has a verdict, but its tokens do not show the distribution that decided it."""


class MissingTopLogprobsError(UnscorableVerdictError):
    """The token that decides the verdict has no alternatives."""


@dataclass(frozen=True, slots=True)
class GeneratedToken:
    """One token of a reply.

    Attributes:
        top_logprobs: The (token, log-probability) pairs at this position, in the server's order.
        logprob: The token's own log-probability, if the server gave one.
        listed_count: The length of the server's list, to which `top_logprobs` may add this token.
        is_listed: The server's list has an entry whose text is `text`.
    """

    text: str
    top_logprobs: Sequence[tuple[str, float]]
    logprob: float | None = None
    listed_count: int = 0
    is_listed: bool = True


def score_verdict(
    text: str, tokens: Sequence[GeneratedToken], position: VerdictPosition, answers: Answers
) -> RequestOutput:
    """Score `answers` at the token that decides the verdict of the reply `text`.

    `tokens` may also cover reasoning that the server removed from `text`.

    Raises:
        UnscorableVerdictError: `text` has a verdict, but `tokens` give no margin for it.
    """
    location = locate_verdict(text, tokens, position, answers)
    if location is None:
        return RequestOutput(text=text, verdict_missing=True)
    return score_token(text, tokens, *location, answers)


def locate_verdict(
    text: str, tokens: Sequence[GeneratedToken], position: VerdictPosition, answers: Answers
) -> tuple[int, str] | None:
    """Return the index of the deciding token and its text before the verdict, or None."""
    offset = find_verdict_offset(text, position, answers)
    if offset is None or not text[offset:].strip():
        return None
    token_texts = [decode_token(token.text) for token in tokens]
    while token_texts and _END_TOKEN.fullmatch(token_texts[-1]) and token_texts[-1] not in text:
        token_texts.pop()
    location = _align_offset(decode_token(text), offset, token_texts)
    if location is None:
        raise UnscorableVerdictError(
            "The tokens in the log-probabilities do not spell the reply "
            f"{format_values([text])}, so its verdict's token is unknown."
        )
    index = location[0]
    # The list of a character's last byte is conditional on the bytes that decided the verdict.
    follows_partial_character = index > 0 and token_texts[index - 1][-1:] in ("", "\ufffd")
    if not text[offset].isascii() and (follows_partial_character or not tokens[index].is_listed):
        raise UnscorableVerdictError(
            f"The verdict's first character {text[offset]!r} spans several tokens, whose "
            "log-probabilities cannot be matched to an answer. Use ASCII --answers."
        )
    return location


def score_token(
    text: str, tokens: Sequence[GeneratedToken], index: int, lead: str, answers: Answers
) -> RequestOutput:
    """Score `answers` among the alternatives of `tokens[index]` that continue its text `lead`."""
    token = tokens[index]
    if not token.top_logprobs:
        raise MissingTopLogprobsError(
            f"The verdict's token {token.text!r} has no top_logprobs. Speculative decoding omits "
            "them: disable it on the server."
        )
    top_logprobs = [(_remove_lead(entry, lead), value) for entry, value in token.top_logprobs]
    return replace(
        score_top_logprobs(top_logprobs, answers, text=text),
        top_token=decode_token(token.text),
        verdict_tokens=index,
        top_logprobs_returned=token.listed_count or None,
    )


def _remove_lead(token: str, lead: str) -> str:
    token = decode_token(token)
    if token.startswith(lead) or lead.isspace():
        return token.removeprefix(lead)
    # It stays in the list, because its probability tightens the bound on an unlisted answer.
    return _NO_MATCH_PREFIX + token


def _align_offset(text: str, offset: int, token_texts: Sequence[str]) -> tuple[int, str] | None:
    """Return the token that holds `text[offset]`, and its text before that character.

    The last match is taken, because reasoning precedes the reply and may quote it.
    """
    locations = []
    for pattern in _ALIGNMENT_PATTERNS:
        matches = [
            (index, match)
            for index, token_text in enumerate(token_texts)
            for match in pattern.finditer(token_text)
        ]
        start = "".join(match[0] for _, match in matches).rfind("".join(pattern.findall(text)))
        if start >= 0 and pattern.match(text, offset):
            index, match = matches[start + len(pattern.findall(text, 0, offset))]
            locations.append((index, token_texts[index][: match.start()]))
    return max(locations, default=None)
