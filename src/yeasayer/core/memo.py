"""The interface for results that later processes reuse."""

from typing import Any, Protocol


class Memo(Protocol):
    """A persistent mapping from hexadecimal digests to JSON values other than null."""

    def get_value(self, key: str) -> Any:
        """Return the value under `key`, or None if it is absent or damaged."""
        ...

    def set_value(self, key: str, value: object) -> None: ...
