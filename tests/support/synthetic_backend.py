"""A backend with synthetic hidden states and one analytically tractable layer."""

import hashlib

import numpy as np

from yeasayer.core.outputs import HEADS, LAST_INPUT, READOUT, PreparedRequest, RequestOutput

HIDDEN_SIZE = 48
HEAD_COUNT = 4
TRUTH, NOISE, GATE = np.eye(HIDDEN_SIZE)[:3]
ROWS = [
    {"statement": f"Claim {index}.", "label": index % 2, "group": index // 4}
    for index in range(400)
]


def parse_claim_index(request):
    return int(request.text.split("Claim ")[1].split(".")[0])


class SyntheticBackend:
    """Layer 1's state encodes the label along `TRUTH`, and so does the output of head 2.

    `margin` and `probability` are functions of that state plus head 2's first coordinate times
    `head_gain` along `GATE`. If `max_request_count` is set, the next request after that many raises
    `KeyboardInterrupt`.
    """

    supports_hidden_states = True

    def __init__(
        self, margin, *, signal=2.0, readout=NOISE, head_gain=0.0, probability=lambda _: 0.9
    ):
        self.margin, self.signal, self.readout = margin, signal, readout
        self.head_gain, self.probability = head_gain, probability
        self.requests, self.max_request_count = [], None

    def get_metadata(self, request):
        return {"model": "synthetic", "revision": "1", "attention_heads": HEAD_COUNT}

    def prepare_requests(self, requests):
        keys = (
            (
                request.text,
                request.states,
                request.captures,
                request.steering and request.steering.digest,
            )
            for request in requests
        )
        return [
            PreparedRequest(request, hashlib.sha256(repr(key).encode()).hexdigest(), 1)
            for request, key in zip(requests, keys, strict=True)
        ]

    def run_requests(self, prepared_requests):
        for prepared in prepared_requests:
            if len(self.requests) == self.max_request_count:
                raise KeyboardInterrupt
            self.requests.append(prepared.request)
            yield [(prepared, self._compute_output(prepared.request))]

    def _compute_output(self, request):
        claim_index = parse_claim_index(request)
        state, heads = 0.5 * np.random.default_rng(claim_index).standard_normal((2, HIDDEN_SIZE))
        label_signal = self.signal * (2 * (claim_index % 2) - 1)
        state[0] += label_signal
        heads[2 * HIDDEN_SIZE // HEAD_COUNT] += label_signal
        for edit in request.steering.edits if request.steering else ():
            target = state if edit.site == "state" else heads
            target += edit.write * (edit.bias + (0 if edit.read is None else target @ edit.read))
        final_state = state + self.head_gain * heads[2 * HIDDEN_SIZE // HEAD_COUNT] * GATE
        margin, answer_logprob = self.margin(final_state), np.log(self.probability(final_state))
        arrays = {HEADS: heads[None]} if request.captures else {}
        if request.states:
            arrays[LAST_INPUT] = np.stack([np.ones(HIDDEN_SIZE), state])
            arrays |= {} if self.readout is None else {READOUT: self.readout[None]}
        return RequestOutput(
            answer_logprob - np.logaddexp(0, -margin),
            answer_logprob - np.logaddexp(0, margin),
            arrays=arrays,
        )
