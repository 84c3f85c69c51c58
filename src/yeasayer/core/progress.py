"""The interface for progress reporting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

AdvanceCallback = Callable[[int], None]


class Progress:
    """A progress reporter that outputs nothing. `TerminalProgress` overrides its methods."""

    def log_message(self, message: str) -> None:
        """Report a one-line status message."""

    @contextmanager
    def track_stage(self, description: str, total: int) -> Iterator[AdvanceCallback]:
        """Track `total` units of work, and yield a callback that adds a completed amount."""
        yield lambda amount: None
