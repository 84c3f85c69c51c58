"""Extract the scalar fields of JSON objects in a reply.

`json.loads` cannot be used: objects may be embedded in prose, use single quotes or be truncated.
"""

import re
from dataclasses import dataclass

_OBJECT_START = re.compile(r"""\{\s{0,100}+(?:"[^"\n]{1,100}+"|'[^'\n]{1,100}+')\s{0,100}+:""")
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')|(?P<unclosed>["'].*)"""
    r"|[{}\[\]:,]|(?P<literal>[\w.+-]++)",
    re.S,
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")


@dataclass(frozen=True, slots=True)
class JsonField:
    """A key in snake case and its value without quotes.

    Attributes:
        depth: 1 in an outermost object.
        is_in_array: The field belongs to an element of an array, such as one criterion of many.
    """

    key: str
    value: str
    depth: int
    is_in_array: bool


def extract_fields(text: str) -> tuple[list[JsonField], str]:
    """Return the fields of every object in `text`, and the text outside the objects."""
    fields: list[JsonField] = []
    prose, index = [], 0
    while start := _OBJECT_START.search(text, index):
        prose.append(text[index : start.start()])
        index = _scan_object(text, start.start(), fields)
    return fields, "\n".join([*prose, text[index:]])


def normalize_key(key: str) -> str:
    return _WORD_BOUNDARY.sub("_", key.strip()).casefold()


def _scan_object(text: str, start: int, fields: list[JsonField]) -> int:
    """Append the fields of the object at `start`, and return the index of its end."""
    depth = array_depth = 0
    key = previous = ""
    for token in _TOKEN.finditer(text, start):
        value = token[0][1:-1] if token["string"] else token[0]
        if token["string"] or token["literal"]:
            if previous != ":":
                key = value
            elif token["string"] or token.end() < len(text) or value.isalpha():
                value = value.replace("\\n", "\n")
                fields.append(JsonField(normalize_key(key), value, depth, array_depth > 0))
        else:
            depth += (value == "{") - (value == "}")
            array_depth += (value == "[") - (value == "]")
            if not depth:
                return token.end()
        previous = token[0]
    return len(text)
