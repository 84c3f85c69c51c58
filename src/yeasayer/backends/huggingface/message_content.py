"""Convert messages to the content format that a chat template reads, and instrument them."""

import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from yeasayer.core.request import Request
from yeasayer.core.transcript import (
    Message,
    decode_transcript,
    encode_transcript,
    list_content_texts,
)


class ContentFormat(Enum):
    """Which messages have typed parts instead of a string, in order of preference."""

    AS_GIVEN = auto()
    STRINGS = auto()
    PARTS = auto()
    PARTS_EXCEPT_SYSTEM = auto()


def convert_content(messages: Sequence[Message], content_format: ContentFormat) -> list[Message]:
    converted = []
    for message in messages:
        has_parts = {
            ContentFormat.AS_GIVEN: isinstance(message["content"], list),
            ContentFormat.STRINGS: False,
            ContentFormat.PARTS: True,
            ContentFormat.PARTS_EXCEPT_SYSTEM: message["role"] != "system",
        }[content_format]
        texts = list_content_texts(message) or [""]
        # vLLM also joins parts with a newline for a template that reads strings.
        parts = [{"type": "text", "text": text} for text in texts]
        converted.append({**message, "content": parts if has_parts else "\n".join(texts)})
    return converted


def parse_tool_arguments(request: Request) -> Request:
    """Decode each tool call's arguments, which OpenAI sends as JSON text and templates as dicts."""
    if request.transcript is None or '"tool_calls"' not in request.transcript:
        return request
    messages = decode_transcript(request.transcript)
    for message in messages:
        for call in message.get("tool_calls", ()):
            with suppress(KeyError, TypeError, ValueError, RecursionError):
                arguments = json.loads(call["function"]["arguments"])
                json.dumps(arguments, ensure_ascii=False).encode()  # Rejects lone surrogates.
                if isinstance(arguments, dict):
                    call["function"]["arguments"] = arguments
    return replace(request, transcript=encode_transcript(messages))


def map_texts(message: Message, convert: Callable[[str], str]) -> Message:
    """Apply `convert` to each text that must be rendered: the content and tool call names."""
    content, calls = message["content"], message.get("tool_calls", ())
    if isinstance(content, list):
        content = [{**part, "text": convert(part["text"])} for part in content]
    elif content or not calls:
        content = convert(content)
    calls = [
        {**call, "function": {**call["function"], "name": convert(call["function"]["name"])}}
        for call in calls
    ]
    return {**message, "content": content, **({"tool_calls": calls} if calls else {})}


def list_texts(message: Message) -> list[str]:
    """Return the texts that `map_texts` converts."""
    texts: list[str] = []

    def record_text(text: str) -> str:
        texts.append(text)
        return text

    map_texts(message, record_text)
    return texts


def get_message_shape(message: Message) -> Hashable:
    """Return what determines how a template renders `message`, apart from its text."""
    content, calls = message["content"], message.get("tool_calls", ())
    part_count = len(content) if isinstance(content, list) else None
    return message["role"], part_count, len(calls), bool(calls and content)
