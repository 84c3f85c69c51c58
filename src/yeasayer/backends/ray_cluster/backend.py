"""The Ray backend. The driver prepares requests without loading weights, and workers run them."""

import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from pydantic import JsonValue

from yeasayer.backends.huggingface.architecture import supports_prefix_cache
from yeasayer.backends.huggingface.backend import HuggingFaceBackend, HuggingFacePreparedRequest
from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.huggingface.devices import choose_device, choose_reduced_precision
from yeasayer.backends.huggingface.scheduler import sort_by_prefix
from yeasayer.backends.ray_cluster.address import LOCAL_ADDRESS, parse_ray_address
from yeasayer.backends.ray_cluster.partitions import split_by_tokens
from yeasayer.backends.ray_cluster.resources import allocate_worker_resources
from yeasayer.backends.ray_cluster.worker import ModelSpec, Worker, initialize_worker
from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import PreparedRequest, RequestOutput
from yeasayer.core.precision import PrecisionCheck
from yeasayer.core.request import Request

if TYPE_CHECKING:
    from yeasayer.backends.ray_cluster.worker_pool import WorkerPool


class RayBackend:
    supports_hidden_states = True

    def __init__(
        self,
        name: str,
        *,
        ray: str,
        workers: int | None = None,
        format: str = "auto",
        template: TemplateOptions = TemplateOptions(),
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        _validate_options(ray, device)
        if ray == LOCAL_ADDRESS:
            device = "cuda" if choose_device(device).type == "cuda" else "cpu"
        self._address, self._worker_count, self._device = ray, workers, device
        checkpoint = Checkpoint(
            name, revision=revision, device="cpu", dtype=dtype, trust_remote_code=trust_remote_code
        )
        # Cache keys include the precision, so its candidates are fixed before connecting.
        self.reduced_precision = choose_reduced_precision(dtype, device or choose_device(None).type)
        self.can_fall_back = checkpoint.can_fall_back
        self._driver_backend = HuggingFaceBackend(checkpoint, format=format, template=template)
        self.model_spec = ModelSpec(
            name=checkpoint.name,
            revision=checkpoint.revision,
            is_directory=Path(checkpoint.name).is_dir(),
            dtype=dtype,
            precision=checkpoint.precision,
            format=format,
            template=template,
            trust_remote_code=trust_remote_code,
        )
        self.keeps_workers = False
        self._pool: WorkerPool | None = None
        self._exit_stack = ExitStack()
        weakref.finalize(self, self._exit_stack.close)

    def set_precision(self, precision: str, check: PrecisionCheck | None = None) -> None:
        if precision != self.model_spec.precision:
            self.stop_workers()
        self._driver_backend.set_precision(precision, check)
        self.model_spec = replace(self.model_spec, precision=precision)

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        # Without the `device` option, the workers' device is unknown until the driver connects.
        return self._driver_backend.get_metadata(request) | {
            "device": self._device or "not recorded"
        }

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        return self._driver_backend.prepare_requests(requests)

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        if not prepared_requests:
            return
        is_complete = False
        try:
            if self._pool is None or not self._pool.is_connected:
                self.stop_workers()
                self._pool = self._open_pool()
            partitions = self.partition_requests(prepared_requests, self._pool.capacity)
            yield from self._pool.run_partitions(partitions)
            is_complete = True
        finally:
            if not (is_complete and self.keeps_workers):
                self.stop_workers()

    def stop_workers(self) -> None:
        self._pool = None
        self._exit_stack.close()

    def _open_pool(self) -> WorkerPool:
        import ray

        from yeasayer.backends.ray_cluster.session import open_session
        from yeasayer.backends.ray_cluster.worker_pool import WorkerPool

        self._exit_stack.enter_context(open_session(self._address))
        all_nodes = ray.nodes()  # type: ignore[no-untyped-call,unused-ignore]
        nodes = {node["NodeID"]: node for node in all_nodes if node["Alive"]}
        resources = {node_id: node["Resources"] for node_id, node in nodes.items()}
        hosts = {node_id: node["NodeManagerAddress"] for node_id, node in nodes.items()}
        allocations = allocate_worker_resources(resources, self._worker_count, self._device)
        self._device = "cuda" if allocations[0].gpu_count else "cpu"
        initialize = partial(initialize_worker, model=self.model_spec, device=self._device)
        pool = WorkerPool(Worker, initialize, hosts, allocations)
        return self._exit_stack.enter_context(closing(pool))

    def partition_requests(
        self, prepared_requests: Sequence[PreparedRequest], worker_count: int
    ) -> list[list[PreparedRequest]]:
        """Split requests into partitions, keeping those with a long common prefix together."""
        sequences = [
            cast(HuggingFacePreparedRequest, prepared).tokenized for prepared in prepared_requests
        ]
        prepared_by_id = dict(zip(map(id, sequences), prepared_requests, strict=True))
        if supports_prefix_cache(self._driver_backend.checkpoint.config):
            order = sort_by_prefix(sequences)
        else:
            # Without a prefix cache, the model batches prompts of equal length.
            sequences.sort(key=lambda sequence: len(sequence.prompt))
            order = [(sequence, 0) for sequence in sequences]
        prefix_lengths = np.array([length for _, length in order])
        token_counts = (
            np.array([sequence.max_sequence_length for sequence, _ in order]) - prefix_lengths
        )
        return [
            [prepared_by_id[id(sequence)] for sequence, _ in order[partition]]
            for partition in split_by_tokens(token_counts, prefix_lengths, worker_count)
        ]


def _validate_options(address: str, device: str | None) -> None:
    if find_spec("ray") is None:
        raise InputError(
            "--ray needs the ray package, which has no build for Python 3.15. On Python 3.14, run "
            "this in a clone: pip install '.[ray]'"
        )
    parse_ray_address(address)
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            f"With --ray, --device must be 'cpu' or 'cuda'; got {device!r}. Ray assigns the GPUs "
            "of each worker."
        )
