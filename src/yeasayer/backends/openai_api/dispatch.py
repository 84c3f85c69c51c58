"""Run jobs in order on a bounded number of threads, without losing a completed result."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Literal

# After Ctrl-C, running jobs are awaited until none has finished for this many seconds.
_GRACE_SECONDS = 2.0


def run_concurrently[Job, Result](
    run_job: Callable[[Job], Result], jobs: Sequence[Job], concurrency: int
) -> Generator[list[Result]]:
    """Yield results as they finish.

    A failure or Ctrl-C cancels pending jobs, and is raised after the running jobs' results.
    """
    pending_jobs = deque(jobs)
    results: deque[Result] = deque()
    failures: list[BaseException] = []
    events: SimpleQueue[Literal["finished", "worker ended", "interrupted"]] = SimpleQueue()

    def run_worker() -> None:
        try:
            for job in _drain_queue(pending_jobs):
                results.append(run_job(job))
                events.put("finished")
        except BaseException as failure:
            pending_jobs.clear()
            failures.append(failure)
        finally:
            events.put("worker ended")

    def cancel_jobs() -> None:
        pending_jobs.clear()
        failures.insert(0, KeyboardInterrupt())
        events.put("interrupted")

    worker_count = min(concurrency, len(jobs))
    timeout = None
    try:
        with _defer_interrupt(cancel_jobs), suppress(Empty):
            for _ in range(worker_count):
                # An executor's threads would block the exit until a hung server responded.
                threading.Thread(target=run_worker, daemon=True).start()
            while worker_count:
                event = events.get(timeout=timeout)
                worker_count -= event == "worker ended"
                if event == "interrupted":
                    timeout = _GRACE_SECONDS
                if results:
                    yield list(_drain_queue(results))
    finally:
        pending_jobs.clear()
    if failures:
        raise failures[0]


def _drain_queue[Job](queue: deque[Job]) -> Iterator[Job]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


@contextmanager
def _defer_interrupt(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `on_interrupt` on the first Ctrl-C, so that it cannot abort the storing of a batch."""
    default_handler = signal.default_int_handler
    is_main_thread = threading.current_thread() is threading.main_thread()
    # The command line makes SIGTERM act as Ctrl-C.
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    deferred_signals = [
        signal_number
        for signal_number in signals
        if signal.getsignal(signal_number) is default_handler
    ]

    def restore_handlers() -> None:
        for signal_number in deferred_signals:
            signal.signal(signal_number, default_handler)

    def handle_signal(*_: object) -> None:
        restore_handlers()
        on_interrupt()

    for signal_number in deferred_signals:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
