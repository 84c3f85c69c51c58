"""Transcripts: lists of chat messages in OpenAI's format.

A trial's field and a request hold a transcript as JSON text, which is hashable and storable.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

type Message = dict[str, Any]


def encode_transcript(messages: Sequence[Message]) -> str:
    return json.dumps(messages, ensure_ascii=False)


def decode_transcript(transcript: str | None) -> list[Message]:
    return [] if transcript is None else list(json.loads(transcript))


def list_content_texts(message: Message) -> list[str]:
    """Return the content of `message` as one string for each part."""
    content = message.get("content") or []
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Apply `convert` to every string and object key in the JSON value `value`."""
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, Mapping):
        return {convert(key): map_strings(item, convert) for key, item in value.items()}
    return [map_strings(item, convert) for item in value] if isinstance(value, list) else value


def format_turn(message: Message) -> str:
    """Return `message` as "Role: text", followed by a line for each of its other fields."""
    lines = list_content_texts(message) + [
        f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in message.items()
        if key not in ("role", "content")
    ]
    role = message["role"]
    return f"{role[:1].upper()}{role[1:]}: " + "\n".join(lines)


def format_transcript(transcript: str) -> str:
    return "\n\n".join(map(format_turn, decode_transcript(transcript)))
