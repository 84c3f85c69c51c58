"""Render a model's chat template, and check that it renders every message."""

import json
import logging
import string
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError, UndefinedError
from pydantic import JsonValue
from transformers import PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from yeasayer.backends.formats import ChatTemplateError, build_chat_messages
from yeasayer.backends.huggingface.message_content import (
    ContentFormat,
    convert_content,
    get_message_shape,
    list_texts,
    map_texts,
)
from yeasayer.core.errors import format_values
from yeasayer.core.prompt import PromptSegments
from yeasayer.core.request import Request
from yeasayer.core.transcript import (
    Message,
    decode_transcript,
    encode_transcript,
    list_content_texts,
)

# Some templates print today's date, which would change every prompt overnight.
_PINNED_DATE = date(2024, 7, 26)
_DATE_DIRECTIVES = {
    flag + letter: _PINNED_DATE.strftime(f"%{flag}{letter}")
    for flag in ("", *"-_0^#")
    for letter in string.ascii_letters
}
# Shadows the global function. transformers passes only data to a template, never a function.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% for chunk in format.split('%%') %}"
    "{{ '' if loop.first else '%' }}{% for part in chunk.split('%') %}"
    "{% set key = part[:2] if part[:2] in date_directives else part[:1] %}"
    "{{ part if loop.first else date_directives.get(key, '%' ~ key) ~ part[key | length :] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)
_COMPLETION_FORMAT_ADVICE = "write the model's format in --prompt-file and use --format completion"
# A template that expects another content format, or other arguments, raises any of these.
_RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError)


class _Layout(NamedTuple):
    """How a template renders conversations of one shape. `omitted` holds message indices."""

    content_format: ContentFormat
    omitted: frozenset[int] = frozenset()


class ChatTemplate:
    """The chat template `source`, with its date pinned and its content format detected."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, arguments: Mapping[str, JsonValue]
    ) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._variables: dict[str, Any] = {
            "date_string": _PINNED_DATE.strftime("%d %b %Y"),
            "enable_thinking": False,
            **arguments,
        }
        if "strftime_now" in self._source:
            self._source = _STRFTIME_MACRO + self._source
            self._variables["date_directives"] = _DATE_DIRECTIVES
        self._layouts: dict[Hashable, _Layout] = {}
        self._has_warned = False

    def render(self, request: Request, *, enable_thinking: bool) -> str:
        return self.render_batch([request], enable_thinking=enable_thinking)[0]

    def render_batch(self, requests: Sequence[Request], *, enable_thinking: bool) -> list[str]:
        """Return the input text of each request.

        Raises:
            ChatTemplateError: If the template rejects or omits a message in every content format.
        """
        conversations = []
        for request in requests:
            messages, layout = self._get_layout(request, enable_thinking)
            conversations.append(convert_content(messages, layout.content_format))
        return self._apply_template(conversations, enable_thinking)

    def is_verbatim(self, request: Request, rendered: str, *, enable_thinking: bool) -> bool:
        """Return True if `rendered` contains every selected message, trimmed at most."""
        messages, layout = self._get_layout(request, enable_thinking)
        return all(
            text.strip() in rendered
            for index, message in enumerate(messages)
            if index not in layout.omitted
            for text in list_texts(message)
        )

    def check_fields(self, request: Request, *, enable_thinking: bool) -> str | None:
        """Return an error message if the template truncates a message or a field of `request`.

        Sentinels around each of them survive escaping and rewriting, but not truncation.
        """
        sentinels: list[str] = []

        def add_sentinels(*segments: str) -> str:
            new_sentinels = [_make_sentinel(len(sentinels) + i) for i in range(len(segments) + 1)]
            sentinels.extend(new_sentinels)
            return "".join(map(str.__add__, new_sentinels, [*segments, ""], strict=True))

        omitted = self._get_layout(request, enable_thinking)[1].omitted
        turns = [
            turn if index in omitted else map_texts(turn, add_sentinels)
            for index, turn in enumerate(
                decode_transcript(request.transcript), _count_leading_messages(request)
            )
        ]
        segments = request.segments or PromptSegments((request.text,), (request.system or "",))
        instrumented_request = replace(
            request,
            text=add_sentinels(*segments.text) if request.text or not turns else "",
            system=request.system and add_sentinels(*segments.system),
            examples=tuple((add_sentinels(text), reply) for text, reply in request.examples),
            transcript=request.transcript and encode_transcript(turns),
        )
        rendered = self.render(instrumented_request, enable_thinking=enable_thinking)
        if all(sentinel in rendered for sentinel in sentinels):
            return None
        return (
            f"The model's chat template omits part of the text of trial {request.name!r}. Shorten "
            f"or remove the trial, or {_COMPLETION_FORMAT_ADVICE}."
        )

    def _get_layout(self, request: Request, enable_thinking: bool) -> tuple[list[Message], _Layout]:
        """Return the messages of `request`, and their layout."""
        messages = build_chat_messages(request)
        start = _count_leading_messages(request)
        end = start if request.transcript is None else len(messages) - bool(request.text)
        key = tuple(map(get_message_shape, messages)), range(start, end), enable_thinking
        if key not in self._layouts:
            self._layouts[key] = self._detect_layout(messages, range(start, end), enable_thinking)
        return messages, self._layouts[key]

    def _detect_layout(
        self, messages: list[Message], turn_indices: range, enable_thinking: bool
    ) -> _Layout:
        """Return the first layout that renders `messages`, of which `turn_indices` are data."""
        errors: list[tuple[int, ChatTemplateError]] = []
        for content_format in ContentFormat:
            try:
                omitted = self._find_omitted(messages, content_format, enable_thinking)
            except ChatTemplateError as error:
                # Priority: an omitted earlier message, then this error, then an omitted last one.
                errors.append((1, error))
                continue
            if omitted is None:
                continue
            if not omitted:
                return _Layout(content_format)
            is_last = omitted[-1] == len(messages) - 1
            is_data = all(index in turn_indices for index in omitted)
            shows_last_turn = is_data and turn_indices[-1] not in omitted
            if shows_last_turn and self._selects_turns(content_format, enable_thinking):
                self._warn_of_selection(len(messages) - len(omitted), len(messages))
                return _Layout(content_format, frozenset(omitted))
            index = next((i for i in reversed(omitted) if i not in turn_indices), omitted[-1])
            omission_error = (
                _build_turn_error(messages[index], index - turn_indices.start + 1)
                if is_data
                else _build_omission_error(messages[index]["role"], index == len(messages) - 1)
            )
            errors.append((2 * (is_last and not is_data), omission_error))
        if not errors:
            raise _build_omission_error("user", is_last=True)
        raise min(errors, key=lambda error: error[0])[1]

    def _find_omitted(
        self, messages: Sequence[Message], content_format: ContentFormat, enable_thinking: bool
    ) -> list[int] | None:
        """Return the indices of the messages with text that is not rendered.

        Return None if the template prints the dicts of typed parts instead of their text.
        """
        indices = count()
        probes = [map_texts(item, lambda _: _make_sentinel(next(indices))) for item in messages]
        conversation = convert_content(probes, content_format)
        [rendered] = self._apply_template([conversation], enable_thinking)
        if any(
            _is_serialized(text, rendered)
            for message in conversation
            if isinstance(message["content"], list)
            for text in list_content_texts(message)
        ):
            return None
        return [
            index
            for index, probe in enumerate(probes)
            if not all(text in rendered for text in list_texts(probe))
        ]

    def _selects_turns(self, content_format: ContentFormat, enable_thinking: bool) -> bool:
        """Return True if the template shows only the end of an ordinary conversation.

        Such a template omits turns by design. Any other omits only what it cannot render.
        """
        # A guard that judges replies against a context may reject the first conversation.
        for roles in (("user", "assistant") * 3, ("user", "assistant", "context", "assistant")):
            messages = [{"role": role, "content": "?"} for role in roles]
            with suppress(ChatTemplateError):
                omitted = self._find_omitted(messages, content_format, enable_thinking) or []
                return {0, 1} <= {*omitted} and len(roles) - 1 not in omitted
        return False

    def _warn_of_selection(self, shown_count: int, total_count: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "The chat template shows the model only some turns, such as %d of %d.",
                shown_count,
                total_count,
            )

    def _apply_template(
        self, conversations: list[list[Message]], enable_thinking: bool
    ) -> list[str]:
        thinking: dict[str, Any] = {"enable_thinking": True} if enable_thinking else {}
        try:
            texts: Any = self._tokenizer.apply_chat_template(
                conversations,
                chat_template=self._source,
                add_generation_prompt=True,
                tokenize=False,
                **self._variables | thinking,
            )
        except _RENDER_ERRORS as error:
            advice = (
                "If that is a variable of the template, set it with --template-arg."
                if isinstance(error, UndefinedError)
                else "If it has no system role, move the system text into the prompt."
            )
            raise ChatTemplateError(
                f"The model's chat template rejects this prompt: {error}. {advice} "
                f"Otherwise {_COMPLETION_FORMAT_ADVICE}."
            ) from error
        return list(texts)


def load_processor_template(name: str, revision: str | None) -> str | None:
    """Return the template in the model's chat_template.json, which tokenizers do not read."""
    path = cached_file(
        name,
        "chat_template.json",
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    if path is None:
        return None
    match json.loads(Path(path).read_bytes()):
        case {"chat_template": str(template)}:
            return template
    raise ValueError("its chat_template.json has no string under the key 'chat_template'")


def _make_sentinel(index: int) -> str:
    # No filter for case or escaping changes digits.
    return f"80417{index:04d}3"


def _is_serialized(sentinel: str, rendered: str) -> bool:
    """Return True if the template printed a typed part's dict instead of its text."""
    return f"'text': '{sentinel}'" in rendered or f'"text": "{sentinel}"' in rendered


def _count_leading_messages(request: Request) -> int:
    """Return the number of messages that precede the transcript."""
    return (request.system is not None) + 2 * len(request.examples)


def _build_turn_error(message: Message, number: int) -> ChatTemplateError:
    subject = "tool calls or text" if "tool_calls" in message else "text"
    return ChatTemplateError(
        f"The model's chat template omits the {subject} of turn {number} of --messages, whose role "
        f"is {format_values([message['role']])}. Remove such turns, or pass a --chat-template that "
        "renders them."
    )


def _build_omission_error(role: str, is_last: bool) -> ChatTemplateError:
    if is_last:
        omitted, advice = (
            "the trial's text (the user message)",
            f"Send the roles that it reads with --messages, or {_COMPLETION_FORMAT_ADVICE}",
        )
    elif role == "system":
        omitted, advice = "the system text", "Move the text of --system into the prompt"
    else:
        omitted, advice = "the worked examples", "Omit --shots, or use --format completion"
    return ChatTemplateError(f"The model's chat template omits {omitted} from the input. {advice}.")
