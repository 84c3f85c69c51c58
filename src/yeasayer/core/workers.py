"""The protocol of backends that run requests in other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable


@runtime_checkable
class HasWorkers(Protocol):
    """A backend that starts its workers when it has requests to run.

    Attributes:
        keeps_workers: If True, the workers run until `stop_workers`, a failure, or the garbage
            collection of the backend. If False, they stop after each call of `run_requests`.
    """

    keeps_workers: bool

    def stop_workers(self) -> None:
        """Release the workers' resources. A later request starts new workers."""


@contextmanager
def keep_workers(backend: object) -> Iterator[None]:
    """Use one pool of workers for all requests in this block, if `backend` has workers."""
    if not isinstance(backend, HasWorkers) or backend.keeps_workers:
        yield
        return
    backend.keeps_workers = True
    try:
        yield
    finally:
        backend.keeps_workers = False
        backend.stop_workers()
