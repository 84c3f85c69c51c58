"""The errors that users see, and helpers for their messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_QUOTED = r"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*")(?!\w)"""
_CHOICES = "all|chat|completion|cpu|cuda|default|float32|margins|none|probe"
_VALUE = rf"{_QUOTED}|(?:\d+(?:\.\d+)?|[A-Z]{{2,}}(?:[,=][A-Z]+)*|{_CHOICES})(?![\w-])"
# Quoted data and commands in backticks match first, so that flags inside them stay unchanged.
_OPTION = re.compile(
    rf"{_QUOTED}|`(?P<keyword>[a-z_]+)(?:=[^`]*)?`|`[^`]*`"
    rf"|(?<![\w-])--(?P<negated>no-)?(?P<flag>[a-z][a-z-]*)(?: (?P<value>{_VALUE}))?"
)


class InputError(ValueError):
    """Invalid input, or a request that cannot be served. The message names the cause and the fix.

    A message is written with command-line flags, such as `--max-new-tokens`. `str()` shows them as
    Python keywords, except inside `use_flag_names`.
    """

    _shows_flags = False

    def __str__(self) -> str:
        message = super().__str__()
        return message if InputError._shows_flags else _OPTION.sub(_format_keyword, message)

    @property
    def parameters(self) -> frozenset[str]:
        """The keyword names of the options that the message mentions."""
        matches = _OPTION.finditer(super().__str__())
        names = (match["keyword"] or match["flag"] for match in matches)
        return frozenset(name.replace("-", "_") for name in names if name)


class ResourceError(InputError):
    """Disk space, memory, a download or a cluster failed. The same call may succeed later."""


class ServerError(InputError):
    """An inference server was unreachable, overloaded or faulty. The call may succeed later."""


# Failures of the environment, which say nothing about the input or the model.
TRANSIENT_ERRORS = (ResourceError, ServerError)


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Make error messages name command-line flags, in all threads."""
    previous, InputError._shows_flags = InputError._shows_flags, True
    try:
        yield
    finally:
        InputError._shows_flags = previous


def _format_keyword(match: re.Match[str]) -> str:
    if match["flag"] is None:
        return match[0]
    keyword, value = match["flag"].replace("-", "_"), match["value"]
    if match["negated"]:
        return f"`{keyword}=False`" + (f" {value}" if value else "")
    if value is None:
        return f"`{keyword}`"
    is_bare_text = value[0].islower() or (value[0].isupper() and not value.isalpha())
    return f"`{keyword}={repr(value) if is_bare_text else value}`"


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """Quote the first `max_count` values for a message, with control characters escaped."""
    quoted = [repr(str(value)[:60]) for value in values]
    overflow = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + overflow


def check_unicode(text: str) -> None:
    """Raise `InputError` if `text` has a lone surrogate, as JSON or a non-UTF-8 argv can."""
    with catch_lone_surrogates():
        text.encode()


@contextmanager
def catch_lone_surrogates() -> Iterator[None]:
    """Raise `InputError` for a lone surrogate, which tables and tokenizers cannot encode."""
    try:
        yield
    except UnicodeEncodeError as error:
        excerpt = error.object[max(0, error.start - 30) : error.end]
        raise InputError(
            f"Invalid Unicode: lone surrogate U+{ord(error.object[error.start]):04X} in "
            f"{format_values([excerpt])}, as from a truncated emoji or another encoding. Save the "
            "input as UTF-8, or remove the character."
        ) from error


def suggest_match(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest of `choices`, or "" if none is similar."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


_MAX_CAUSE_LENGTH = 300
# A proxy's URL may contain credentials, and a file's URL a signed query.
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\w[^\s'\"]*")


def format_download_failure(resource: str, error: BaseException) -> str:
    """Return one line that names `resource`, the cause of `error`, and what to check."""
    first_line = str(error).strip().partition("\n")[0]
    detail = _URL_SECRETS.sub("", first_line)[:_MAX_CAUSE_LENGTH].rstrip(".")
    cause = f"{type(error).__name__}: {detail}" if detail else type(error).__name__
    return (
        f"Cannot download {resource} from the Hugging Face Hub ({cause}). Check the name, the "
        "network connection and the free disk space. A gated or private repository needs HF_TOKEN."
    )
