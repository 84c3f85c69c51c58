"""Report progress on standard error: a bar in a terminal, and periodic lines in a log."""

import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as rich_progress
from rich.console import Console

from yeasayer.core.progress import AdvanceCallback, Progress

_LOG_INTERVAL_SECONDS = 20
_MIN_SAMPLED_SECONDS = 2
_MAX_RATE_RATIO = 1.3
# Fewer increments can have a stable rate by chance, unless they cover this fraction of the total.
_MIN_INCREMENT_COUNT = 16
_MIN_SAMPLED_FRACTION = 0.1


class RemainingTimeEstimator:
    """Extrapolates the mean rate of a stage, once that rate is stable.

    The rate is measured from the first update, which follows loading and start-up checks. Requests
    count only when they finish, so the early rate is far too low. It is stable once the second half
    of the elapsed time has about the rate of the whole.
    """

    def __init__(self, total: int) -> None:
        self._total = total
        # The (time, completed amount) of each update, until the rate is stable.
        self._samples: list[tuple[float, float]] = []
        self._amounts: set[float] = set()
        self._is_stable = False

    def estimate_seconds(self, now: float, completed: float) -> float | None:
        """Record an update, and return the remaining seconds, or None if they are unknown."""
        if not self._is_stable:
            self._samples.append((now, completed))
            self._amounts.add(completed)
        start_time, start_amount = self._samples[0]
        has_enough_samples = (
            len(self._amounts) > _MIN_INCREMENT_COUNT
            or completed - start_amount > _MIN_SAMPLED_FRACTION * self._total
        )
        if now - start_time < _MIN_SAMPLED_SECONDS or not has_enough_samples:
            return None
        rate = (completed - start_amount) / (now - start_time)
        if not self._is_stable:
            middle_index = bisect_right(self._samples, ((start_time + now) / 2,)) - 1
            middle_time, middle_amount = self._samples[middle_index]
            ratio = (completed - middle_amount) / (now - middle_time) / rate
            self._is_stable = middle_index > 0 and 1 / _MAX_RATE_RATIO < ratio < _MAX_RATE_RATIO
        return max(self._total - completed, 0) / rate if self._is_stable else None


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)

    def log_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    @contextmanager
    def track_stage(self, description: str, total: int) -> Iterator[AdvanceCallback]:
        is_interactive = self._console.is_terminal or self._console.is_jupyter
        bar = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TextColumn("{task.fields[remaining]}"),
            console=self._console,
            transient=True,
            disable=not is_interactive,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        bar.add_task(description, total=total, remaining="")
        [task] = bar.tasks
        estimator, last_log_time = RemainingTimeEstimator(total), time.monotonic()

        def advance_progress(amount: int) -> None:
            nonlocal last_log_time
            now = time.monotonic()
            seconds = estimator.estimate_seconds(now, task.completed + amount)
            remaining = "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
            bar.update(task.id, advance=amount, remaining=remaining)
            if (
                not (is_interactive or task.finished)
                and now - last_log_time > _LOG_INTERVAL_SECONDS
            ):
                status = ", ".join(filter(None, [f"{task.percentage:.0f}%", remaining]))
                self.log_message(f"{description}: {status}")
                last_log_time = now

        if not is_interactive:
            yield advance_progress
            return
        with bar:
            yield advance_progress
