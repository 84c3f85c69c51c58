"""A temporary connection to a Ray cluster, with Ray's other network access disabled."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from multiprocessing.pool import ThreadPool
from typing import Any

import ray
from ray._private import ray_constants
from ray._private import worker as ray_worker
from ray._private.node import Node
from ray._private.worker import print_to_stdstream

from yeasayer.backends.ray_cluster.address import AUTO_ADDRESS, LOCAL_ADDRESS, check_reachable
from yeasayer.core.errors import InputError, ResourceError

# Ray reads their environment variables on import, and the caller may have imported it already.
_CONSTANT_OVERRIDES = {
    # Otherwise Ray listens on every interface, and gets its address from the route to 8.8.8.8.
    "ENABLE_RAY_CLUSTER": False,
    # Under `uv run`, Ray would upload the working directory, including any secrets.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
}
# With the dashboard and usage statistics both off, Ray still starts the dashboard process, which
# queries the metadata services of three cloud providers. No setting disables that.
_NODE_OVERRIDES = {"start_api_server": lambda *_, **__: None}
_START_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # At Ray's default of 15, any other process on the machine starves the workers.
    "RAY_worker_niceness": "0",
}
# Despite its name, this is the number of attempts to connect to the head node.
_JOIN_ENVIRONMENT = {"RAY_gcs_server_port_wait_time_s": "1"}


@contextmanager
def open_session(address: str) -> Iterator[None]:
    """Start or join a cluster. A session that the caller opened is reused, and is left open."""
    if ray.is_initialized():
        if address not in (AUTO_ADDRESS, ray.get_runtime_context().gcs_address):
            raise InputError(
                f"Cannot use --ray {address!r}, because this process is already connected to a "
                "Ray cluster. Use that cluster with --ray 'auto', or first close the Judge that "
                "uses it or call ray.shutdown()."
            )
        yield
        return
    check_reachable(address)
    with ExitStack() as stack:
        stack.enter_context(_override_attributes(ray_constants, _CONSTANT_OVERRIDES))
        stack.enter_context(_override_attributes(ray_worker, {"print_to_stdstream": _print_error}))
        try:
            if threading.current_thread() is threading.main_thread():
                _connect(address)
            else:
                # Linux kills a local cluster when the thread that started it exits.
                stack.enter_context(ThreadPool(1)).apply(_connect, [address])
        except BaseException:
            ray.shutdown(wait_for_processes=True)
            raise
        session_id = get_session_id()
        try:
            yield
        finally:
            if get_session_id() == session_id:
                ray.shutdown(wait_for_processes=True)


def get_session_id() -> tuple[str, str] | None:
    """Return the ids of the driver's node and job, or None if this process is not connected."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _print_error(data: dict[str, Any], ignore_prefix: bool) -> None:
    """Print to stderr. Ray reports the death of a worker on stdout, which holds the result."""
    print_to_stdstream(data | {"is_err": True}, ignore_prefix)


def _connect(address: str) -> None:
    is_local = address == LOCAL_ADDRESS
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(
            _override_environment(_START_ENVIRONMENT if is_local else _JOIN_ENVIRONMENT)
        )
        stack.enter_context(_override_attributes(Node, _NODE_OVERRIDES))
        try:
            ray.init(
                address,
                # Detecting TPUs would also query a metadata service.
                resources={"TPU": 0} if is_local else None,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:  # Ray also raises the base class.
            cause = " ".join(str(error).split()).rstrip(".")
            if is_local:
                raise ResourceError(f"Cannot start a local Ray cluster: {cause!r}.") from error
            raise ResourceError(
                f"Cannot join the cluster of --ray {address!r}: {cause!r}. Run this on a node "
                "that `ray start` has added to the cluster, with the same Ray and Python versions."
            ) from error


@contextmanager
def _override_attributes(target: object, overrides: Mapping[str, object]) -> Iterator[None]:
    """Set attributes temporarily. If Ray has removed one, raise AttributeError before it starts."""
    with ExitStack() as stack:
        for name, value in overrides.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


@contextmanager
def _override_environment(overrides: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables temporarily, and also undo the changes that Ray makes."""
    original = os.environ.copy()
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
