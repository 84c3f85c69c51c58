"""A backend wrapper that reduces hidden states to a probe's score before they are cached."""

import hashlib
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from pydantic import JsonValue

from yeasayer.core.arrays import Floats
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import ANSWER, MEAN, Backend, PreparedRequest, RequestOutput
from yeasayer.core.request import Request
from yeasayer.repairs.rule_file import ProbeFile

PROBE_SCORE = "probe_score"


def check_probe_shape(probe: ProbeFile, weights: Floats, shape: Sequence[int]) -> None:
    """Raise `InputError` unless the probe applies to states of `shape` (layers, hidden_size)."""
    if shape[0] <= probe.layer or shape[1] != len(weights):
        raise InputError(
            f"The probe requires layer {probe.layer} with hidden size {len(weights):,}; got "
            f"{shape[0]} layers with hidden size {shape[1]:,}. Use the model that it was fitted on."
        )


class ProbeBackend:
    """Wraps a `Backend`, and replaces the arrays of each output with one, `PROBE_SCORE`.

    With the probe's `exit_layer`, the outputs have nothing else: no log-probability and no text.
    """

    supports_hidden_states = False

    def __init__(self, backend: Backend, probe: ProbeFile, weights: Floats) -> None:
        self._backend, self._probe, self._weights = backend, probe, weights
        location = repr((probe.position, probe.layer, probe.intercept)).encode()
        self._key_suffix = "-" + hashlib.sha256(location + weights.tobytes()).hexdigest()[:16]

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        return self._backend.get_metadata(request)

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        new_tokens = int(self._probe.position == ANSWER)
        captures = (MEAN,) if self._probe.position == MEAN else ()
        state_requests = [
            replace(
                request,
                states=True,
                captures=captures,
                exit_layer=self._probe.exit_layer,
                max_new_tokens=max(new_tokens, request.max_new_tokens),
            )
            for request in requests
        ]
        return [
            self._wrap_request(prepared_request)
            for prepared_request in self._backend.prepare_requests(state_requests)
        ]

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        inner_requests = [
            replace(
                prepared_request,
                cache_key=prepared_request.cache_key.removesuffix(self._key_suffix),
            )
            for prepared_request in prepared_requests
        ]
        with closing(self._backend.run_requests(inner_requests)) as batches:
            for batch in batches:
                yield [
                    (self._wrap_request(prepared_request), self._score_output(output))
                    for prepared_request, output in batch
                ]

    def _wrap_request(self, prepared_request: PreparedRequest) -> PreparedRequest:
        return replace(
            prepared_request, cache_key=prepared_request.cache_key + self._key_suffix, array_bytes=0
        )

    def _score_output(self, output: RequestOutput) -> RequestOutput:
        if output.failure:
            return output
        if output.verdict_missing:
            # The outputs of a batch must all have the same arrays.
            return replace(
                output, arrays={PROBE_SCORE: np.zeros((1, np.size(self._probe.intercept)))}
            )
        states = output.arrays[self._probe.position]
        # After an early exit, the probe's layer is the only row.
        first_layer = self._probe.exit_layer or 0
        check_probe_shape(self._probe, self._weights, (first_layer + len(states), states.shape[1]))
        score = states[self._probe.layer - first_layer] @ self._weights + self._probe.intercept
        return replace(output, arrays={PROBE_SCORE: np.reshape(score, (1, -1))})
