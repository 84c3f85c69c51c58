"""Format a request as chat messages, or as plain text for a model with no chat template."""

from collections.abc import Hashable

from yeasayer.core.errors import InputError
from yeasayer.core.request import Request
from yeasayer.core.transcript import Message, decode_transcript, format_transcript


class ChatTemplateError(InputError):
    """The model's chat template rejects or omits one of a request's messages."""


def get_prompt_key(request: Request) -> Hashable:
    """Return the fields of `request` that determine its prompt in either format."""
    return (
        request.system,
        request.examples,
        request.transcript,
        request.text,
        request.answer_prefix,
        request.segments,
    )


def build_chat_messages(request: Request) -> list[Message]:
    turns = [] if request.system is None else [("system", request.system)]
    for example_prompt, example_reply in request.examples:
        turns += [("user", example_prompt), ("assistant", example_reply)]
    messages: list[Message] = [{"role": role, "content": text} for role, text in turns]
    messages += decode_transcript(request.transcript)
    if request.text or request.transcript is None:
        messages.append({"role": "user", "content": request.text})
    return messages


def check_completion_format(request: Request) -> None:
    """Raise `InputError` if `request` has a transcript, which only chat format can send."""
    if request.transcript is not None:
        raise InputError(
            "--messages sends turns, which needs chat format. Use a chat model or --chat-template, "
            "without --format completion, or show the column as text with a {column} field."
        )


def build_completion_text(request: Request) -> str:
    """Return the prompt in completion format. With a transcript, this is only all of its text."""
    parts = [] if request.system is None else [request.system]
    for example_prompt, example_reply in request.examples:
        prefix = example_prompt + request.answer_prefix
        parts.append(prefix + ("" if prefix[-1:].isspace() else " ") + example_reply.strip())
    if request.transcript is not None:
        parts.append(format_transcript(request.transcript))
    return "\n\n".join([*parts, request.text + request.answer_prefix])
