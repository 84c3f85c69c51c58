"""Remove a reply's thinking blocks and channel markers."""

import re

_TAG_NAMES = "think|thinking|thought|seed:think|reasoning|analysis|explanation|scratchpad"
# A server that skips special tokens leaves only the names of harmony's roles and channels.
_MARKER = re.compile(
    rf"(?P<open>(?i:<(?:{_TAG_NAMES})>)|\[THINK\]|◁think▷|<\|START_THINKING\|>"
    r"|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)|\A\s?analysis(?=[A-Z]))"
    rf"|(?i:</(?:{_TAG_NAMES})>)|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>"
    r"|<channel\|>|<\|channel\|>final|assistantfinal"
)
_CONTROL_TOKEN = re.compile(r"<\|constrain\|>\w{0,20}|<\|\w{1,30}\|>")
_HEADER = re.compile(r"<\|start\|>assistant|<\|(?:message|end)\|>")
_MAX_MARKER_LENGTH = 32
# White space, control tokens, and harmony's headers with the role and channel names in them.
_PADDING = re.compile(
    r"(?:\s++|<\|start\|>assistant|<\|channel\|>(?:final|commentary)|<\|constrain\|> ?\w{0,20}+"
    r"|(?!<\|(?:channel|START_THINKING|begin_of_thought)\|>)<\|\w{1,30}\|>)*+"
)
# The end of a text that more characters may turn into a marker or a header.
_PARTIAL_MARKER = re.compile(
    r"(?:<\|channel\|?>\w{0,10}|[<\[◁][\w|/:]{0,32}"
    r"|a(?:n(?:a(?:l(?:y(?:s(?:is?)?)?)?)?)?)?|a(?:s(?:s(?:i(?:s(?:t(?:an?)?)?)?)?)?)?)\Z"
)


def find_body_start(text: str, starts_in_thinking: bool, *, is_complete: bool) -> int | None:
    """Return the index after the leading white space, thinking blocks and headers of `text`.

    Returns None if nothing follows them yet, or if not `is_complete` and more of them may follow.
    """
    index, is_open = 0, starts_in_thinking
    while True:
        if is_open:
            markers = _MARKER.finditer(text, index)
            closing = next((marker for marker in markers if not marker["open"]), None)
            if closing is None:
                return None
            index = closing.end()
        if not (marker := _MARKER.match(text, index)):
            index = padding.end() if (padding := _PADDING.match(text, index)) else index
            marker = _MARKER.match(text, index)
        if marker is None:
            is_partial = not is_complete and _PARTIAL_MARKER.match(text, index)
            return None if index == len(text) or is_partial else index
        index, is_open = marker.end(), bool(marker["open"])


def empty_thinking_blocks(preamble: str, starts_in_thinking: bool) -> str:
    """Remove the text inside the thinking blocks of `preamble`, and keep its control tokens."""
    parts, start, is_open = [], 0, starts_in_thinking
    for marker in _MARKER.finditer(preamble):
        if is_open and marker["open"]:
            continue
        content = preamble[start : marker.start()]
        if is_open:
            content = "".join(_HEADER.findall(content)) or "\n" * content.endswith("\n")
        parts += [content, marker[0]]
        start, is_open = marker.end(), bool(marker["open"])
    return "".join([*parts, preamble[start:]])


def ends_in_thinking(prompt: str) -> bool:
    """Return True if `prompt` ends with the marker that opens a thinking block."""
    end = prompt.rstrip().removesuffix("<|message|>")[-_MAX_MARKER_LENGTH:]
    return any(marker["open"] and marker.end() == len(end) for marker in _MARKER.finditer(end))


def has_unopened_thinking(text: str) -> bool:
    """Return True if `text` closes a thinking block that it did not open."""
    marker = _MARKER.search(text)
    return marker is not None and not marker["open"] and "final" not in marker[0]


def strip_thinking(text: str) -> tuple[str, bool]:
    """Return the text outside thinking blocks, and whether the last block was left open.

    A closing marker with no opening one ends a block that the prompt opened.
    """
    parts: list[str] = []
    start, is_open = 0, False
    for marker in _MARKER.finditer(text):
        if not marker["open"] and not is_open:
            parts.clear()
        elif not is_open:
            parts.append(text[start : marker.start()])
        start, is_open = marker.end(), bool(marker["open"])
    if not is_open:
        parts.append(text[start:])
    return _CONTROL_TOKEN.sub("\n", "\n".join(parts)), is_open
