"""Run the requests whose outputs are not cached, and cache the outputs as they arrive."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Protocol

from yeasayer.core.errors import InputError
from yeasayer.core.exclusions import describe_failure
from yeasayer.core.outputs import (
    Backend,
    OutputBatch,
    PreparedRequest,
    RequestOutput,
    build_output_table,
)
from yeasayer.core.progress import Progress
from yeasayer.core.request import Request
from yeasayer.core.server_metadata import check_single_provider
from yeasayer.storage.run_directory import RunDirectory

_MIN_FLUSH_INTERVAL_SECONDS = 2.0
_FLUSH_THRESHOLD_BYTES = 16 << 20


class OutputCacheProtocol(Protocol):
    """The cache in which an `InferencePlan` looks up and stores outputs, by cache key."""

    def find_cached(self, keys: Iterable[str]) -> set[str]: ...
    def reserve_space(self, byte_count: int) -> None: ...
    def add_outputs(self, outputs: Sequence[tuple[str, RequestOutput]]) -> None: ...
    def get_outputs(self, keys: Sequence[str]) -> OutputBatch: ...


@dataclass(frozen=True)
class _DirectoryCache:
    run_directory: RunDirectory

    def find_cached(self, keys: Iterable[str]) -> set[str]:
        return {key for key in keys if key in self.run_directory.output_cache}

    def reserve_space(self, byte_count: int) -> None:
        self.run_directory.initialize_directory(byte_count)

    def add_outputs(self, outputs: Sequence[tuple[str, RequestOutput]]) -> None:
        self.run_directory.output_cache.add(outputs)

    def get_outputs(self, keys: Sequence[str]) -> OutputBatch:
        return self.run_directory.output_cache.get(keys)


class InferencePlan:
    """Named sets of validated requests, which run together so that they share prefixes.

    A request fails during preparation if it cannot run, or during `run` if the server rejects it.
    Failures are never cached. More than `max_failures` of them raise `InputError`.

    Attributes:
        token_count: The number of tokens that the uncached requests will compute.
        array_bytes: The size of the arrays that they will return.
    """

    def __init__(
        self,
        backend: Backend,
        cache: RunDirectory | OutputCacheProtocol,
        requests: Mapping[str, Sequence[Request]],
        *,
        max_failures: float = 0,
    ) -> None:
        self._backend, self._max_failures = backend, max_failures
        self._cache = _DirectoryCache(cache) if isinstance(cache, RunDirectory) else cache
        prepared_requests = backend.prepare_requests([*chain.from_iterable(requests.values())])
        keys = (prepared.cache_key for prepared in prepared_requests)
        self._keys_by_set = {
            name: [*islice(keys, len(request_set))] for name, request_set in requests.items()
        }
        self._request_counts = Counter(prepared.cache_key for prepared in prepared_requests)
        self._failures: dict[str, str] = {}
        self._failure_count = 0
        # Keep the first of identical requests, because their tokens are counted on it.
        distinct_requests = [
            *reversed(
                {prepared.cache_key: prepared for prepared in reversed(prepared_requests)}.values()
            )
        ]
        self._record_failures(
            [(prepared, prepared.failure) for prepared in distinct_requests if prepared.failure]
        )
        self._cached_keys = self._cache.find_cached(
            prepared.cache_key for prepared in distinct_requests if not prepared.failure
        )
        self._uncached_requests = [
            prepared
            for prepared in distinct_requests
            if not prepared.failure and prepared.cache_key not in self._cached_keys
        ]
        if 0 < len(self._uncached_requests) < len(distinct_requests):
            # Recount tokens: a shared prefix may have been counted on a cached or failed request.
            self._uncached_requests = backend.prepare_requests(
                [prepared.request for prepared in self._uncached_requests]
            )
        self.token_count = sum(prepared.token_count for prepared in self._uncached_requests)
        self.array_bytes = sum(prepared.array_bytes for prepared in self._uncached_requests)

    def get_failures(self, name: str) -> dict[int, str]:
        """Return the reason for each failure so far, by the request's index in the set `name`."""
        keys = enumerate(self._keys_by_set[name])
        return {index: self._failures[key] for index, key in keys if key in self._failures}

    def run(
        self, progress: Progress, description: str = "Running inference"
    ) -> dict[str, OutputBatch]:
        """Return the outputs of each set in order, without those of failed requests."""
        if self._cached_keys and self._uncached_requests:
            progress.log_message(
                f"Reusing {len(self._cached_keys):,} cached outputs; "
                f"{len(self._uncached_requests):,} requests remain."
            )
        # A preflight may have run some of the requests since they were planned.
        self._cached_keys |= self._cache.find_cached(
            prepared.cache_key for prepared in self._uncached_requests
        )
        self._uncached_requests = [
            prepared
            for prepared in self._uncached_requests
            if prepared.cache_key not in self._cached_keys
        ]
        if self._uncached_requests:
            self._cache.reserve_space(self.array_bytes)
            self._run_uncached_requests(progress, description)
        return {name: self._get_outputs(keys) for name, keys in self._keys_by_set.items()}

    def _get_outputs(self, keys: Sequence[str]) -> OutputBatch:
        successful_keys = [key for key in keys if key not in self._failures]
        return (
            self._cache.get_outputs(successful_keys)
            if successful_keys
            else OutputBatch(build_output_table([]))
        )

    def _record_failures(self, failures: Sequence[tuple[PreparedRequest, str]]) -> None:
        for prepared, reason in failures:
            self._failures[prepared.cache_key] = reason
            self._failure_count += self._request_counts[prepared.cache_key]
        if self._failure_count > self._max_failures:
            prepared, reason = failures[0]
            limit = f", over the limit of {self._max_failures:,}" if self._max_failures else ""
            raise InputError(
                f"{self._failure_count:,} of {self._request_counts.total():,} requests failed"
                f"{limit}. {describe_failure(prepared.request.name, reason)}"
            )

    def _run_uncached_requests(self, progress: Progress, description: str) -> None:
        pending_outputs: list[tuple[str, RequestOutput]] = []
        start_time = last_flush_time = time.monotonic()
        pending_bytes = 0
        providers = set(self._get_outputs([*self._cached_keys]).table["provider"])
        token_count = sum(prepared.token_count for prepared in self._uncached_requests)
        with (
            progress.track_stage(description, token_count) as advance,
            closing(self._backend.run_requests(self._uncached_requests)) as batches,
            # Write in the background: a GPU produces states about as fast as they can be stored.
            ThreadPoolExecutor(1) as writer,
        ):
            write_future = writer.submit(self._cache.add_outputs, [])
            try:
                for batch in batches:
                    providers |= {output.provider for _, output in batch}
                    check_single_provider(providers)
                    pending_outputs += [
                        (prepared.cache_key, output)
                        for prepared, output in batch
                        if not output.failure
                    ]
                    self._record_failures(
                        [(prepared, output.failure) for prepared, output in batch if output.failure]
                    )
                    pending_bytes += sum(prepared.array_bytes for prepared, _ in batch)
                    advance(sum(prepared.token_count for prepared, _ in batch))
                    now = time.monotonic()
                    # Many small files of states would slow down every later analysis.
                    flush_interval = max(
                        _MIN_FLUSH_INTERVAL_SECONDS, (now - start_time) / 50 if pending_bytes else 0
                    )
                    if (
                        now - last_flush_time > flush_interval
                        or pending_bytes > _FLUSH_THRESHOLD_BYTES
                    ):
                        write_future.result()
                        write_future = writer.submit(self._cache.add_outputs, pending_outputs)
                        pending_outputs, last_flush_time, pending_bytes = [], now, 0
            finally:
                writer.submit(self._cache.add_outputs, pending_outputs).result()
            write_future.result()


def run_cached_inference(
    backend: Backend,
    cache: RunDirectory | OutputCacheProtocol,
    requests: Sequence[Request],
    progress: Progress,
    description: str = "Running inference",
) -> OutputBatch:
    """Return the outputs of `requests`, running only those that are not in `cache`."""
    return InferencePlan(backend, cache, {"": requests}).run(progress, description)[""]
