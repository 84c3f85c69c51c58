"""Assignment of request partitions to Ray actors, and replacement of actors that fail.

This uses `ray.wait`, because Ray's higher-level tools do not fit a stateful worker:
- `ActorPool` cannot direct a call to the actor that holds a partition's KV cache, and does not
  return the actor or the input of a failed call.
- `max_restarts` reruns only the constructor, so a restarted actor has no model files or partition.
  It also counts all failures instead of consecutive ones, and ignores an out-of-memory exception.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from yeasayer.backends.ray_cluster.resources import WorkerResources
from yeasayer.backends.ray_cluster.session import get_session_id
from yeasayer.core.errors import InputError, ResourceError
from yeasayer.core.outputs import PreparedRequest, RequestOutput

InitializationCalls = Generator[Any, Any]

# The limit for one worker, and for one partition. Any output resets both counts.
_MAX_CONSECUTIVE_FAILURES = 3
_SCHEDULING_TIMEOUT_SECONDS = 120.0
_logger = logging.getLogger(__name__)


@dataclass
class RequestPartition:
    pending_requests: dict[str, PreparedRequest]
    failure_count: int = 0


@dataclass
class WorkerHandle:
    """An actor and its one call in flight. `pending_call` is None while it is idle."""

    resources: WorkerResources
    actor: Any
    pending_call: Any
    initialization: InitializationCalls | None
    failure_count: int
    is_scheduled: bool = False
    partition: RequestPartition | None = None


class WorkerPool:
    """Actors of `worker_class`, each initialized by the calls that `initialize` yields.

    An actor starts when there is a partition for it, and runs until `close`. `hosts` maps node ids
    to the addresses that messages show.
    """

    def __init__(
        self,
        worker_class: type,
        initialize: Callable[[Any], InitializationCalls],
        hosts: Mapping[str, str],
        allocations: Sequence[WorkerResources],
    ) -> None:
        self._actor_class: Any = ray.remote(worker_class)
        self._initialize, self._hosts = initialize, hosts
        self._workers: list[WorkerHandle] = []
        self._queue: deque[RequestPartition] = deque()
        self._unused_allocations = deque(allocations)
        self._session_id = get_session_id()

    @property
    def capacity(self) -> int:
        """The number of workers that run or can still be started."""
        return len(self._workers) + len(self._unused_allocations)

    @property
    def is_connected(self) -> bool:
        """False after the caller's `ray.shutdown()`, when a call to Ray would start a cluster."""
        return get_session_id() == self._session_id

    def run_partitions(
        self, partitions: Sequence[Sequence[PreparedRequest]]
    ) -> Iterator[list[tuple[PreparedRequest, RequestOutput]]]:
        """Yield batches of outputs as they arrive. The pool is reusable only if all have."""
        for partition in partitions:
            self._queue.append(
                RequestPartition({prepared.cache_key: prepared for prepared in partition})
            )
        self._ping_idle_workers()
        while self._unused_allocations and len(self._workers) < len(partitions):
            self._start_worker(self._unused_allocations.popleft(), failure_count=0)
        yield from self._run_event_loop()

    def close(self) -> None:
        if self.is_connected:
            for worker in self._workers:
                ray.kill(worker.actor)

    def _ping_idle_workers(self) -> None:
        """Detect workers that died while idle, before they count as failures of a partition."""
        for worker in self._workers:
            if worker.pending_call is None:
                worker.pending_call = worker.actor.__ray_ready__.remote()

    def _run_event_loop(self) -> Iterator[list[tuple[PreparedRequest, RequestOutput]]]:
        warning_deadline = error_deadline = time.monotonic() + _SCHEDULING_TIMEOUT_SECONDS
        while self._queue or any(worker.partition for worker in self._workers):
            batch = [pair for worker in self._wait() for pair in self._receive_result(worker)]
            self._assign_partitions()
            now, worker_count = time.monotonic(), len(self._workers)
            unscheduled_count = sum(not worker.is_scheduled for worker in self._workers)
            if unscheduled_count < worker_count:
                error_deadline = now + _SCHEDULING_TIMEOUT_SECONDS
            elif now > error_deadline:
                raise ResourceError(
                    f"Ray could not schedule any worker within {_SCHEDULING_TIMEOUT_SECONDS:g} "
                    "seconds. Check the usage of CPUs and GPUs with `ray status`, or increase "
                    "--workers so that each worker reserves less."
                )
            if not unscheduled_count:
                warning_deadline = now + _SCHEDULING_TIMEOUT_SECONDS
            elif now > warning_deadline:
                _logger.warning(
                    "%d of %d workers are still waiting for resources.",
                    unscheduled_count,
                    worker_count,
                )
                warning_deadline = float("inf")
            if batch:
                yield batch

    def _wait(self) -> list[WorkerHandle]:
        """Wait up to one second for a call to finish, and return all workers that have finished."""
        calls = {
            worker.pending_call: worker
            for worker in self._workers
            if worker.pending_call is not None
        }
        ray.wait([*calls], timeout=1)
        # With num_returns=1, Ray always returns the first ready call, which starves the others.
        ready_calls, _ = ray.wait([*calls], num_returns=len(calls), timeout=0)
        return [calls[call] for call in ready_calls]

    def _start_worker(self, resources: WorkerResources, failure_count: int) -> None:
        actor = self._actor_class.options(
            num_cpus=resources.cpu_count,
            num_gpus=resources.gpu_count,
            # Soft affinity lets a replacement run on another node if this one is down.
            scheduling_strategy=NodeAffinitySchedulingStrategy(resources.node_id, soft=True),
        ).remote()
        calls = self._initialize(actor)
        self._workers.append(WorkerHandle(resources, actor, next(calls), calls, failure_count))

    def _assign_partitions(self) -> None:
        for worker in self._workers:
            if worker.pending_call is None and self._queue:
                worker.partition = self._queue.popleft()
                pending_requests = worker.partition.pending_requests
                worker.pending_call = worker.actor.start_requests.remote(
                    [prepared.request for prepared in pending_requests.values()],
                    [*pending_requests],
                )

    def _receive_result(self, worker: WorkerHandle) -> list[tuple[PreparedRequest, RequestOutput]]:
        try:
            return self._process_reply(worker, ray.get(worker.pending_call))
        except (RayError, InputError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            worker_name = f"The Ray worker for {self._hosts[worker.resources.node_id]}"
            if isinstance(cause, ResourceError) and worker.partition is not None:
                # During inference this is a failed allocation, which a new process may not repeat.
                self._replace_worker(worker, f"{worker_name}: {cause.args[0].rstrip('.')}")
            elif isinstance(cause, InputError):
                error_class = ResourceError if isinstance(cause, ResourceError) else InputError
                raise error_class(f"{worker_name}: {cause.args[0]}") from None
            elif isinstance(cause, torch.OutOfMemoryError | MemoryError | OutOfMemoryError):
                self._replace_worker(worker, f"{worker_name} ran out of memory")
            elif not worker.is_scheduled and _is_import_failure(error):
                raise InputError(
                    f"{worker_name} cannot import yeasayer. Install the driver's version on every "
                    "node, in the environment that runs `ray start`."
                ) from error
            elif isinstance(cause, RayError):
                self._replace_worker(
                    worker, f"{worker_name} died, possibly from an OOM kill or the loss of its node"
                )
            else:
                raise
            return []

    def _process_reply(
        self, worker: WorkerHandle, reply: Any
    ) -> list[tuple[PreparedRequest, RequestOutput]]:
        """Submit the worker's next call, and return the outputs in `reply`."""
        worker.is_scheduled, worker.pending_call = True, None
        if worker.initialization is not None:
            try:
                worker.pending_call = worker.initialization.send(reply)
            except StopIteration:
                worker.initialization = None
            return []
        if (partition := worker.partition) is None:
            return []  # The reply to a ping.
        # The arrays are views of Ray's object store, which is freed when the session ends.
        batch = [(partition.pending_requests.pop(key), output) for key, output in deepcopy(reply)]
        if batch:
            worker.failure_count = partition.failure_count = 0
        if partition.pending_requests:
            worker.pending_call = worker.actor.compute_next_reply.remote()
        else:
            worker.partition = None
        return batch

    def _replace_worker(self, worker: WorkerHandle, reason: str) -> None:
        ray.kill(worker.actor)
        self._workers.remove(worker)
        self._ping_idle_workers()
        if worker.failure_count + 1 < _MAX_CONSECUTIVE_FAILURES:
            self._start_worker(worker.resources, worker.failure_count + 1)
        if (partition := worker.partition) is not None:
            partition.failure_count += 1
            self._queue.appendleft(partition)
        if not self._workers or (
            partition is not None and partition.failure_count >= _MAX_CONSECUTIVE_FAILURES
        ):
            raise ResourceError(
                f"{reason}. {_MAX_CONSECUTIVE_FAILURES} consecutive attempts have failed. "
                "Reduce --workers so that each worker has more memory, or check Ray's logs for "
                "another cause. Completed outputs remain in the run directory, if there is one."
            )
        _logger.warning("%s. Its pending requests will be retried.", reason)


def _is_import_failure(error: Exception) -> bool:
    """Ray reports an import failure either from the actor's creation or from its first call."""
    if isinstance(error, RayActorError):
        return bool(error.actor_init_failed)
    return isinstance(error, RayTaskError)
