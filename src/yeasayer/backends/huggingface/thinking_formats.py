"""The control tokens with which a model's turn opens, closes or omits its thinking block."""

from collections.abc import Collection
from dataclasses import dataclass

_HARMONY_FINAL_HEADER = "<|channel|>final<|message|>"
_COHERE_START, _COHERE_END = "<|START_THINKING|>", "<|END_THINKING|>"
# By the marker that a template leaves open: the token that closes it, and the text after that.
_CLOSING_MARKERS = {
    "<think>": ("</think>", "\n\n"),
    "<seed:think>": ("</seed:think>", ""),
    "[THINK]": ("[/THINK]", ""),
    "<|channel>thought": ("<channel|>", ""),
}


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    """How to continue a prompt.

    Attributes:
        opening: Starts the thinking block; empty if the prompt has opened it.
        end_token: The token with which the model ends the block.
        closing: Ends the block, `end_token` included, and starts the answer.
        skipping: Starts the answer with no thinking.
        is_closed: The prompt ends with an empty block, whose `end_token` is removed to think.
    """

    opening: str
    end_token: str
    closing: str
    skipping: str
    is_closed: bool = False


def detect_thinking_format(
    prompt_end: str, added_tokens: Collection[str], template: str
) -> ThinkingFormat | None:
    """Return the format of a chat prompt that ends with `prompt_end`, if it shows one."""
    if prompt_end.endswith("<|start|>assistant") and "<|channel|>" in added_tokens:
        closing = f"<|end|><|start|>assistant{_HARMONY_FINAL_HEADER}"
        return ThinkingFormat(
            "<|channel|>analysis<|message|>", "<|end|>", closing, _HARMONY_FINAL_HEADER
        )
    if _COHERE_END in added_tokens:
        header = "<|START_TEXT|>" if "<|START_TEXT|>" in template else "<|START_RESPONSE|>"
        closing = _COHERE_END + header
        if prompt_end.endswith("<|CHATBOT_TOKEN|>"):
            return ThinkingFormat(_COHERE_START, _COHERE_END, closing, header)
        if prompt_end.endswith(_COHERE_START):
            return ThinkingFormat("", _COHERE_END, closing, closing)
        if prompt_end.endswith(_COHERE_END):
            return ThinkingFormat("", _COHERE_END, closing, header, is_closed=True)
    for marker, (end_token, separator) in _CLOSING_MARKERS.items():
        if prompt_end.rstrip().endswith(marker):
            return ThinkingFormat("", end_token, end_token + separator, end_token + separator)
    return None
