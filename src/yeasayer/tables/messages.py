"""Render a list of chat messages as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# The keys of the speaker and the text: OpenAI's, then ShareGPT's.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))
TEXT_PART_TYPES = ("text", "input_text", "output_text")
# pandas holds the parts of a message in an array.
_PART_CONTAINERS = (list, np.ndarray)


def format_messages(items: Sequence[Any]) -> str | None:
    """Return a "Role: text" paragraph for each item, or None if `items` are not chat messages."""
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    for role_key, content_key in _MESSAGE_KEYS:
        has_roles = all(isinstance(item.get(role_key), str) for item in items)
        if has_roles and any(
            isinstance(item.get(content_key), (str, *_PART_CONTAINERS)) for item in items
        ):
            return "\n\n".join(_format_message(item, role_key, content_key) for item in items)
    return None


def _format_message(message: Mapping[str, Any], role_key: str, content_key: str) -> str:
    content = message.get(content_key)
    parts = content if isinstance(content, _PART_CONTAINERS) else [content]
    lines = [_format_part(part) for part in parts if part is not None]
    # Tool calls and names may be what is judged, so no other field is omitted.
    lines += [
        f"{key}: {_format_part(value)}"
        for key, value in message.items()
        if key not in (role_key, content_key) and value is not None
    ]
    role = message[role_key]
    return f"{role[:1].upper()}{role[1:]}: " + "\n".join(lines)


def _format_part(part: object) -> str:
    if isinstance(part, dict) and part.get("type") in TEXT_PART_TYPES:
        part = part.get("text", part)
    return (
        part
        if isinstance(part, str)
        else json.dumps(part, ensure_ascii=False, default=convert_to_json)
    )


def convert_to_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
