"""Command lines that can be printed and pasted into a shell."""

import shlex
from collections.abc import Iterable, Mapping


def join_shell_words(words: Iterable[str]) -> str:
    """Like `shlex.join`, but write unprintable characters other than line feeds as `$'...'`.

    Reports escape such characters, and a shell treats a pasted tab as a completion request.
    """
    return " ".join(map(_quote_word, words))


def _quote_word(word: str) -> str:
    if word.replace("\n", "").isprintable():
        return shlex.quote(word)
    return f"$'{''.join(map(_escape_character, word))}'"


def _escape_character(character: str) -> str:
    if character.isprintable():
        return f"\\{character}" if character in "\\'" else character
    named_escapes = {"\t": r"\t", "\n": r"\n"}
    encoded = character.encode(errors="surrogateescape")
    return named_escapes.get(character) or "".join(f"\\x{byte:02x}" for byte in encoded)


def format_flag_arguments(name: str, value: object) -> list[str]:
    """Format the keyword option `name` with `value` as command-line arguments."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool) and name != "positive":
        return [flag] if value else []
    if isinstance(value, Mapping):
        value = [f"{old}={new}" for old, new in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in (flag, str(item))]
