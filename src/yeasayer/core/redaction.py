"""Remove absolute paths and server addresses from results that are written for sharing."""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

SERVER_PLACEHOLDER = "URL"
_OPENAI_URL_PREFIX = "https://api.openai.com/"
# Only these keys name a model or a data source. Other strings may be users' text.
_NAME_KEYS = ("model", "writer", "checker", "task")
_ABSOLUTE_PATH = re.compile(r"[/\\]|~[^/\\]*[/\\]|[A-Za-z]:[/\\]")
_SHELL_WORD = re.compile(r"""\$'(?:\\.|[^'\\])*'|(?:'[^']*'|"'"|[^\s'"\\])+""")


def shorten_path(name: str, part_count: int = 1) -> str:
    """Return the last `part_count` components of an absolute path, and any other name unchanged."""
    if not _ABSOLUTE_PATH.match(name):
        return name
    # A server may run on either platform, and this class splits at both separators.
    return "/".join(PureWindowsPath(name).parts[1:][-part_count:]) or name


class Redactor:
    """Replaces the paths and addresses that `result`, a dumped record, names as its sources."""

    def __init__(self, result: object) -> None:
        names = sorted({*_find_private_names(result)}, key=lambda name: (-len(name), name))
        self._paths = {name: shorten_path(name) for name in names if _ABSOLUTE_PATH.match(name)}
        self._disambiguate_models([*_find_swept_models(result)])
        # A shell command quotes a path differently if it contains an apostrophe.
        quoted = {
            shlex.quote(path): shlex.quote(short_path)
            for path, short_path in self._paths.items()
            if "'" in path
        }
        self._paths |= quoted
        origins = {urlsplit(name).netloc for name in names if name.startswith(("http:", "https:"))}
        patterns = [rf"(?<![\w./]){re.escape(path)}(?![\w-])" for path in self._paths]
        patterns += [rf"(?i:https?://{re.escape(origin)})[^\s'\"]*" for origin in origins]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def redact(self, value: Any) -> Any:
        """Return a copy of `value` with every string in it redacted."""
        if isinstance(value, str):
            return self._pattern.sub(
                lambda match: self._paths.get(match[0], SERVER_PLACEHOLDER), value
            )
        if isinstance(value, dict):
            return {self.redact(key): self.redact(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.redact, value))
        return value

    def _disambiguate_models(self, models: list[str]) -> None:
        """Keep enough path components to give a sweep's models distinct names."""
        for part_count in range(1, max(map(len, models), default=0) + 1):
            names = {model: shorten_path(model, part_count) for model in models}
            if len({*names.values()}) == len(names):
                self._paths |= {model: names[model] for model in self._paths.keys() & names}
                return


def _find_swept_models(result: Any) -> Iterator[str]:
    if result.get("kind") == "sweep":
        yield from (entry["model"] for entry in result["models"])


def _find_private_names(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            # Only OpenAI's host is known to be public. Any other host may be private.
            if name != "server" or not str(item).startswith(_OPENAI_URL_PREFIX):
                yield from _find_private_names(item, key if key == "identity" else name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_private_names(item, key)
    elif isinstance(value, str):
        if key == "command":
            # shlex does not know the $'...' quoting of control characters, which paths lack.
            words = [
                "" if word[0] == "$" else shlex.split(word)[0]
                for word in _SHELL_WORD.findall(value)
            ]
            flags = ("--corpus", "--server", "--chat-template")
            yield from words[2:4]
            yield from (word for flag, word in pairwise(words) if flag in flags)
        elif key == "server" or (key in (*_NAME_KEYS, "identity") and _ABSOLUTE_PATH.match(value)):
            yield value
