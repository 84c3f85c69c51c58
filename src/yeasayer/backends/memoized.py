"""Replay a local backend's preparation from a memo, so that a cached run imports no torch.

A cache key hashes token ids, and loading a tokenizer imports torch. Each call that needs no weights
is therefore memoized, under a digest of its arguments, the model's files and the environment.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from pydantic import JsonValue

from yeasayer.backends.environment import describe_environment
from yeasayer.backends.huggingface.model_files import (
    ModelLocation,
    convert_load_errors,
    describe_model_files,
    resolve_model_location,
)
from yeasayer.core.classifiers import ClassifierBackend
from yeasayer.core.memo import Memo
from yeasayer.core.outputs import Backend, PreparedRequest, RequestOutput
from yeasayer.core.precision import PrecisionCheck
from yeasayer.core.request import Request
from yeasayer.core.task import Task
from yeasayer.core.workers import HasWorkers

# The only logger that warns while requests are prepared. Its warnings are memoized too.
_TEMPLATE_LOGGER = logging.getLogger("yeasayer.backends.huggingface.chat_template")


def memoize_backend(
    create_backend: Callable[[str], Backend],
    name: str,
    revision: str | None,
    options: object,
    memo: Memo,
) -> Backend:
    """Return a backend for the model `name`, which calls `create_backend` only on a memo miss.

    Args:
        create_backend: Takes the immutable revision that `revision` resolves to.
        options: JSON values that cover every other argument of the backend.
    """
    with convert_load_errors(name):
        location = resolve_model_location(name, revision)
    calls = _MemoizedCalls(create_backend, location, options, memo)
    is_classifier, *attributes = calls.get_result(["attributes"], _read_attributes)
    return (_MemoizedClassifier if is_classifier else _MemoizedBackend)(calls, *attributes)


def _read_attributes(backend: Backend) -> list[object]:
    return [
        isinstance(backend, ClassifierBackend),
        backend.supports_hidden_states,
        getattr(backend, "reduced_precision", None),
        getattr(backend, "can_fall_back", False),
    ]


class _MemoizedCalls:
    """Reads results from the memo until the first miss, and from the backend after it."""

    def __init__(
        self,
        create_backend: Callable[[str], Backend],
        location: ModelLocation,
        options: object,
        memo: Memo,
    ) -> None:
        self._create_backend, self._location = create_backend, location
        self._options, self._memo = options, memo
        self._backend: Any = None
        self._precision: tuple[str, PrecisionCheck | None] | None = None
        self._identity = self._describe_identity()
        self._warnings: list[str] = []

    def load_backend(self) -> Any:
        if self._backend is None:
            self._backend = self._create_backend(self._location.revision)
            # Creating the backend may have downloaded the tokenizer.
            self._identity = self._describe_identity()
            if self._precision is not None:
                self._backend.set_precision(*self._precision)
        return self._backend

    def set_precision(self, precision: str, check: PrecisionCheck | None) -> None:
        self._precision = precision, check
        if self._backend is not None:
            self._backend.set_precision(precision, check)

    def stop_workers(self) -> None:
        if isinstance(self._backend, HasWorkers):
            self._backend.stop_workers()

    def get_result(self, arguments: Sequence[object], compute: Callable[[Any], object]) -> Any:
        """Return `compute(backend)`, a JSON value that the `repr` of `arguments` determines."""
        if self._backend is None and (entry := self._memo.get_value(self._compute_key(arguments))):
            result, warnings = entry
            for message in warnings[len(self._warnings) :]:
                self._warnings.append(message)
                _TEMPLATE_LOGGER.warning(message)
            return result
        _TEMPLATE_LOGGER.addFilter(self._record_warning)
        try:
            result = compute(self.load_backend())
        finally:
            _TEMPLATE_LOGGER.removeFilter(self._record_warning)
        self._memo.set_value(self._compute_key(arguments), [result, self._warnings])
        return result

    def _record_warning(self, record: logging.LogRecord) -> bool:
        if is_new := record.getMessage() not in self._warnings:
            self._warnings.append(record.getMessage())
        return is_new

    def _describe_identity(self) -> str:
        files = describe_model_files(self._location)
        return json.dumps([describe_environment(), files, self._options], default=str)

    def _compute_key(self, arguments: Iterable[object]) -> str:
        digest = hashlib.sha256()
        for argument in chain([self._identity, self._precision], arguments):
            if isinstance(argument, Request) and argument.steering is not None:
                # The repr of an array omits most of its values.
                argument = replace(argument, steering=None), argument.steering.digest
            digest.update(f"{argument!a}\n".encode())
        return digest.hexdigest()


class _MemoizedBackend:
    def __init__(
        self,
        calls: _MemoizedCalls,
        supports_hidden_states: bool,
        reduced_precision: str | None,
        can_fall_back: bool,
    ) -> None:
        self._calls = calls
        self.supports_hidden_states = supports_hidden_states
        self.reduced_precision, self.can_fall_back = reduced_precision, can_fall_back
        self.keeps_workers = False

    def stop_workers(self) -> None:
        self._calls.stop_workers()

    def set_precision(self, precision: str, check: PrecisionCheck | None = None) -> None:
        self._calls.set_precision(precision, check)

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        return dict(
            self._calls.get_result(
                ["metadata", request], lambda backend: backend.get_metadata(request)
            )
        )

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        prepared_requests: list[PreparedRequest] = []

        def prepare_rows(backend: Backend) -> object:
            prepared_requests.extend(backend.prepare_requests(requests))
            return [
                (prepared.cache_key, prepared.token_count, prepared.array_bytes, prepared.failure)
                for prepared in prepared_requests
            ]

        # The whole call is one entry, since token counts and failures depend on the other requests.
        rows = self._calls.get_result(["prepare", *requests], prepare_rows)
        return prepared_requests or [
            _ReplayedRequest(request, *row) for request, row in zip(requests, rows, strict=True)
        ]

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        backend: Backend = self._calls.load_backend()
        if isinstance(backend, HasWorkers):
            backend.keeps_workers = self.keeps_workers
        if any(isinstance(prepared, _ReplayedRequest) for prepared in prepared_requests):
            requests = [prepared.request for prepared in prepared_requests]
            prepared_requests = backend.prepare_requests(requests)
        return backend.run_requests(prepared_requests)


class _ReplayedRequest(PreparedRequest):
    """A prepared request from the memo, which has no token ids."""

    __slots__ = ()


class _MemoizedClassifier(_MemoizedBackend):
    def adapt_task(self, task: Task) -> Task:
        def adapt_fields(backend: ClassifierBackend) -> object:
            adapted_task = backend.adapt_task(task)
            return adapted_task.kind, adapted_task.prompt.template, adapted_task.prompt.cue

        kind, template, cue = self._calls.get_result(
            ["adapt", replace(task, trials=())], adapt_fields
        )
        return replace(task, kind=kind, prompt=replace(task.prompt, template=template, cue=cue))
