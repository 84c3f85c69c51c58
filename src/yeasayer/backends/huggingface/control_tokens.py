"""Encode control tokens as tokens in a prompt's template, and as text in a trial's fields."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import mark_control_tokens

from yeasayer.core.errors import InputError
from yeasayer.core.prompt import Segments
from yeasayer.core.request import Request
from yeasayer.core.transcript import (
    Message,
    decode_transcript,
    encode_transcript,
    list_content_texts,
    map_strings,
)


class ControlTokens:
    """A tokenizer's special tokens, and the added tokens that its chat template writes.

    A marked control token is wrapped in transformers' private-use markers, and encodes as text.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, *, is_chat: bool, source: str | None = None
    ) -> None:
        """`source` replaces the tokenizer's chat template."""
        self._tokenizer, self._is_chat = tokenizer, is_chat
        tokens = _list_control_tokens(
            tokenizer, tokenizer.get_chat_template(source) if is_chat else None
        )
        alternatives = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        self._pattern = re.compile(f"({alternatives or '(?!)'})")
        added_tokens = tokenizer.added_tokens_encoder
        self._ids = {token_id for token, token_id in added_tokens.items() if token in tokens}
        # These wrap plain functions: a cache of a bound method would form a reference cycle.
        self._find_tokens = lru_cache(partial(_find_tokens, self._pattern))
        self._mark_example = lru_cache(partial(_mark_example, self._pattern))
        self._mark_text = partial(_mark_text, self._pattern)

    def find_in_template(self, request: Request) -> tuple[str, ...]:
        """Return the distinct control tokens in the template of `request`, sorted."""
        if request.segments is None:
            return ()
        text, system = request.segments
        if "".join(text) != request.text or "".join(system) != (request.system or ""):
            return ()  # The text was replaced after rendering, so its template is unknown.
        return self._find_tokens(
            (*text[::2], *system[::2], "" if self._is_chat else request.answer_prefix)
        )

    def mark_request(self, request: Request) -> Request:
        """Return `request` with every control token outside its template marked."""
        if request.segments is not None and self.find_in_template(request):
            text, system = (_mark_segments(self._pattern, part) for part in request.segments)
            literals = request.segments.text[::2]
        else:
            text, system = self._mark_text(request.text), self._mark_text(request.system or "")
            literals = ()
        examples = tuple(
            (self._mark_example(example, literals), self._mark_text(reply))
            for example, reply in request.examples
        )
        if request.transcript is not None:
            turns = [
                map_strings(_merge_split_tokens(self._pattern, turn), self._mark_text)
                for turn in decode_transcript(request.transcript)
            ]
            request = replace(request, transcript=encode_transcript(turns))
        if (text, system, examples) == (request.text, request.system or "", request.examples):
            return request
        return replace(request, text=text, system=request.system and system, examples=examples)

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, with no special tokens added."""
        try:
            encoded = self._tokenizer(
                texts, add_special_tokens=False, sanitize_control_tokens=True, verbose=False
            )
        except ValueError as error:
            raise InputError(
                f"A control token in a trial cannot be encoded as text ({error}). Remove it."
            ) from error
        return list(encoded["input_ids"])

    def format_input(self, ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> str:
        r"""Decode `ids`, escaping each control token that is encoded as text, as in `<\|end|>`."""
        token_ends = {
            len(decode(ids[:end])) for end, token_id in enumerate(ids, 1) if token_id in self._ids
        }
        return self._pattern.sub(
            lambda match: (
                match[0] if match.end() in token_ends else f"{match[0][0]}\\{match[0][1:]}"
            ),
            decode(ids),
        )


def _find_tokens(pattern: re.Pattern[str], literals: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted({token for text in literals for token in pattern.findall(text)}))


def _mark_text(pattern: re.Pattern[str], text: str) -> str:
    return str(mark_control_tokens(text, pattern))


def _merge_split_tokens(pattern: re.Pattern[str], message: Message) -> Message:
    """Merge the parts of `message` if a template could concatenate them into a control token."""
    texts = list_content_texts(message)
    if len(texts) < 2:
        return message
    marked_texts = [_mark_text(pattern, text).strip() for text in texts]
    token_count = sum(len(pattern.findall(text)) for text in marked_texts)
    if len(pattern.findall("".join(marked_texts))) == token_count:
        return message
    return {**message, "content": [{"type": "text", "text": "".join(texts)}]}


def _mark_segments(pattern: re.Pattern[str], segments: Segments) -> str:
    # Text is marked between the template's control tokens, as a token can span a field boundary.
    parts = [""]
    for index, segment in enumerate(segments):
        first, *rest = [segment] if index % 2 else pattern.split(segment)
        parts[-1] += first
        parts += rest
    parts[::2] = (_mark_text(pattern, part) for part in parts[::2])
    return "".join(parts)


def _mark_example(pattern: re.Pattern[str], example: str, literals: tuple[str, ...]) -> str:
    """Mark a worked example, which is stored rendered, by locating the template's `literals`."""
    earliest = _align_literals(example, literals) if _find_tokens(pattern, literals) else None
    if earliest is None:
        return _mark_text(pattern, example)
    latest = _align_literals(example[::-1], _reverse_segments(literals))
    marked = _mark_segments(pattern, earliest)
    if latest is None or marked != _mark_segments(pattern, _reverse_segments(latest)):
        raise InputError(
            "A field of a worked example repeats the prompt's template with its control tokens, "
            "so the field's boundaries are ambiguous. Choose other examples with --seed."
        )
    return marked


def _list_control_tokens(tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> set[str]:
    if chat_template is None:
        # Completion format must work with a chat template that does not compile.
        source = str(tokenizer.chat_template or "")
        return {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content in source and not token.content.isspace())
        }
    try:
        # The set that apply_chat_template(sanitize_control_tokens=True) marks.
        return set(tokenizer._get_control_tokens(chat_template))
    except TemplateError as error:
        raise InputError(
            f"The model's chat template does not compile: {error}. Use --format completion."
        ) from error


def _align_literals(text: str, literals: tuple[str, ...]) -> Segments | None:
    """Split `text` at the earliest occurrence of each of `literals`; None if it does not match."""
    first, last = literals[0], literals[-1]
    if len(literals) == 1:
        return literals if text == first else None
    if not (text.startswith(first) and text[len(first) :].endswith(last)):
        return None
    segments, start, end = [first], len(first), len(text) - len(last)
    for separator in literals[1:-1]:
        if (index := text.find(separator, start, end)) < 0:
            return None
        segments += [text[start:index], separator]
        start = index + len(separator)
    return (*segments, text[start:end], last)


def _reverse_segments(segments: Segments) -> Segments:
    return tuple(segment[::-1] for segment in reversed(segments))
