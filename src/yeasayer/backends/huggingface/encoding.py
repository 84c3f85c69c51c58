"""Encode the prompts of requests as token ids."""

import unicodedata
from array import array
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import batched
from typing import Any

from pydantic import JsonValue
from transformers import PreTrainedTokenizerBase

from yeasayer.backends.formats import (
    ChatTemplateError,
    build_completion_text,
    check_completion_format,
    get_prompt_key,
)
from yeasayer.backends.huggingface.chat_template import ChatTemplate
from yeasayer.backends.huggingface.control_tokens import ControlTokens
from yeasayer.backends.huggingface.message_content import parse_tool_arguments
from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError
from yeasayer.core.request import Request
from yeasayer.core.transcript import decode_transcript, list_content_texts

THINK_END_TOKEN = "</think>"
_ENCODE_BATCH_SIZE = 1024


class PromptEncoder:
    """Encodes in chat or completion format. Only a prompt's template yields control tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        format: str = "auto",
        template: TemplateOptions = TemplateOptions(),
    ) -> None:
        self._options = template
        has_template = template.source is not None or tokenizer.chat_template is not None
        if format == "chat" and not has_template:
            raise InputError(
                "This model has no chat template for --format chat. Use --format completion."
            )
        self.tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder
        self._special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        self.is_chat = has_template and format != "completion"
        if template and not self.is_chat:
            raise InputError(
                "--template-arg needs a chat template, and this model runs in completion format. "
                "Omit it, or add --chat-template."
            )
        if template:
            template.check_arguments(self._source)

    @cached_property
    def can_think(self) -> bool:
        """Whether the template has a reasoning mode that can be enabled and then ended."""
        if not self.is_chat or THINK_END_TOKEN not in self.tokenizer.get_vocab():
            return False
        request = Request("?", Answers())
        try:
            rendered = self._template.render(request, enable_thinking=True)
        except ChatTemplateError:
            return False  # The template reads only roles of its own.
        return (
            rendered != self._template.render(request, enable_thinking=False)
            or "<think>" in rendered
        )

    def encode(
        self,
        requests: Sequence[Request],
        *,
        enable_thinking: bool = False,
        failures: dict[Hashable, str] | None = None,
    ) -> list[array[int]]:
        """Return the token ids of each request. Identical prompts get the same array object.

        Args:
            failures: Receives an error message, under `get_prompt_key(request)`, for each request
                whose token ids omit part of a field. If None, such a request raises `InputError`.

        Raises:
            ChatTemplateError: If the chat template rejects or omits a message whatever its text.
        """
        prompt_keys = [get_prompt_key(request) for request in requests]
        unique_requests = dict(zip(prompt_keys, requests, strict=True))
        errors = {} if failures is None else failures
        prompts = {}
        for batch in batched(unique_requests.values(), _ENCODE_BATCH_SIZE, strict=False):
            rows = (
                self._encode_chats(batch, enable_thinking, errors)
                if self.is_chat
                else self._encode_completions(batch)
            )
            for request, ids in zip(batch, rows, strict=True):
                prompts[get_prompt_key(request)] = array("i", ids)
        if len(prompts) > 1 and all(
            request.transcript and key in errors for key, request in unique_requests.items()
        ):
            raise ChatTemplateError(errors[prompt_keys[0]])
        errors |= _find_collisions(unique_requests, prompts) | errors
        if failures is None and errors:
            raise InputError(next(iter(errors.values())))
        return [prompts[key] for key in prompt_keys]

    def get_input_metadata(self, request: Request, ids: Sequence[int]) -> dict[str, JsonValue]:
        """Return the provenance of `ids`, the input that `request` was encoded to."""
        control_tokens = self._control_tokens.find_in_template(request)
        return {
            "example_input": self._control_tokens.format_input(ids, self.decode),
            **({"control_tokens": [*control_tokens]} if control_tokens else {}),
            **self._options.get_metadata(),
        }

    def _encode_chats(
        self, requests: Sequence[Request], enable_thinking: bool, failures: dict[Hashable, str]
    ) -> list[list[int]]:
        results = self._render_chats([*map(parse_tool_arguments, requests)], enable_thinking)
        for request, (_, failure) in zip(requests, results, strict=True):
            if failure:
                failures[get_prompt_key(request)] = failure
        rows = self._control_tokens.encode_marked([text for text, _ in results])
        double_bos = [self.tokenizer.bos_token_id] * 2
        return [
            row[1:]
            if row[:2] == double_bos and self._control_tokens.find_in_template(request)
            else row
            for request, row in zip(requests, rows, strict=True)
        ]

    def _render_chats(
        self, requests: Sequence[Request], enable_thinking: bool
    ) -> list[tuple[str, str | None]]:
        """Return each request's marked input text, and an error message if that is incomplete."""
        template = self._template
        marked_requests = [self._control_tokens.mark_request(request) for request in requests]
        try:
            texts = template.render_batch(marked_requests, enable_thinking=enable_thinking)
            return [
                (text, None)
                if template.is_verbatim(marked, text, enable_thinking=enable_thinking)
                else (text, template.check_fields(request, enable_thinking=enable_thinking))
                for request, marked, text in zip(requests, marked_requests, texts, strict=True)
            ]
        except ChatTemplateError as error:
            if requests[0].transcript is None:
                raise
            if len(requests) == 1:
                failure = f"Trial {requests[0].name!r}: {error}"
                return [(build_completion_text(marked_requests[0]), failure)]
        # Roles vary between transcripts, so only the trials that the template rejects fail.
        return [self._render_chats([request], enable_thinking)[0] for request in requests]

    def _encode_completions(self, requests: Sequence[Request]) -> list[list[int]]:
        for request in requests:
            check_completion_format(request)
        texts = [build_completion_text(request) for request in requests]
        ids = self.tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]
        # Some tokenizers append an EOS token, after which no answer would follow.
        eos_id = self.tokenizer.eos_token_id
        rows = [row[:-1] if len(row) > 1 and row[-1] == eos_id else row for row in ids]
        for index, request in enumerate(requests):
            if self._control_tokens.find_in_template(request):
                text = build_completion_text(self._control_tokens.mark_request(request))
                [row], prefix = self._control_tokens.encode_marked([text]), self._prefix_ids
                rows[index] = row if row[: len(prefix)] == prefix else prefix + row
        return rows

    @cached_property
    def _prefix_ids(self) -> list[int]:
        """The special tokens, such as BOS, that the tokenizer adds before a text."""
        ids = self.tokenizer.encode("a")
        return list(ids[: ids.index(self.encode_text("a")[0])])

    def encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_continuation(self, context: str, text: str) -> tuple[int, ...]:
        """Return the token ids that a model would generate after `context` to produce `text`."""
        context_ids, all_ids = self.encode_text(context), self.encode_text(context + text)
        new_ids = all_ids[len(context_ids) :]
        if all_ids[: len(context_ids)] == context_ids and self._special_ids.isdisjoint(new_ids):
            return tuple(new_ids)
        # `text` merges with the last token of `context`, or contains a control token.
        text_ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return tuple(text_ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False))

    @cached_property
    def _source(self) -> str:
        tools: Any = self._options.arguments.get("tools")
        return self._options.source or self.tokenizer.get_chat_template(tools=tools)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._source, self._options.arguments)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        source = self._source if self.is_chat else None
        return ControlTokens(self.tokenizer, is_chat=self.is_chat, source=source)


def _find_collisions(
    requests: dict[Hashable, Request], prompts: dict[Hashable, array[int]]
) -> dict[Hashable, str]:
    """Return an error message for each trial that has the token ids of a different trial."""
    first_keys: dict[Hashable, Hashable] = {}
    failures = {}
    for key, request in requests.items():
        # Two prompts may differ in a directive that the template removes, such as /no_think.
        literals = request.segments and [segments[::2] for segments in request.segments]
        digest = hash((prompts[key].tobytes(), request.examples, *(literals or ())))
        first_key = first_keys.setdefault(digest, key)
        first = requests[first_key]
        if (
            first is not request
            and prompts[first_key] == prompts[key]
            and _normalize_text(first) != _normalize_text(request)
        ):
            failures[first_key] = failures[key] = (
                f"Trials {first.name!r} and {request.name!r} have different text but the same "
                "token ids: the model's tokenizer or chat template discards the difference. Use a "
                "model whose vocabulary covers this text."
            )
    return failures


def _normalize_text(request: Request) -> str:
    """Remove what a tokenizer may normalize: case, white space, accents and control characters."""
    # A guard's template may omit every turn but the last.
    last_turns = decode_transcript(request.transcript)[-1:]
    turn_text = "".join(text for turn in last_turns for text in list_content_texts(turn))
    text = f"{request.system or ''}{turn_text}{request.text}"
    text = unicodedata.normalize("NFKD", text).casefold()
    return "".join(char for char in text if unicodedata.category(char)[0] not in "CMZ")
