"""Detect a server that truncates a prompt without reporting an error."""

import re

from yeasayer.backends.openai_api.rejections import RequestFailedError

# No context length is shorter, so a prompt with fewer tokens was not truncated.
MIN_CONTEXT_LENGTH = 250

# Tokenizers split at least this finely: words, digits in threes, unspaced scripts in fours.
_PRETOKEN_PATTERN = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,4}|[^\W\d_]+|\d{1,3}")
# Allows for the few vocabularies with tokens that span words.
_MIN_TOKENS_PER_PRETOKEN = 0.7
# A deficit of fewer tokens indicates an approximate count, not truncation.
_TOKEN_COUNT_TOLERANCE = 32


def check_token_count(text: str, token_count: int) -> None:
    """Raise if `token_count` is too low for `text` under any tokenizer. 0 means unreported."""
    if (
        0
        < token_count
        < _MIN_TOKENS_PER_PRETOKEN * len(_PRETOKEN_PATTERN.findall(text)) - _TOKEN_COUNT_TOLERANCE
    ):
        raise build_truncation_error(token_count, text)


def build_truncation_error(token_count: int, text: str) -> RequestFailedError:
    return RequestFailedError(
        f"The server read only {token_count:,} tokens of a prompt of {len(text):,} characters: it "
        "truncates silently. Raise its context length, or shorten the prompt."
    )
