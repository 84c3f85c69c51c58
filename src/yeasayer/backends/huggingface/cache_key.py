"""Cache keys of requests to local models.

The lists below are a stored format: reordering one discards every cached output. A new setting is
appended only when it differs from its default.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yeasayer.backends.huggingface.checkpoint import Checkpoint
    from yeasayer.backends.huggingface.sequence import TokenizedRequest

# Increment when the same request gives a different output, so that cached outputs are not reused.
CACHE_KEY_VERSION = 1


def compute_request_key(checkpoint: Checkpoint, tokenized: TokenizedRequest) -> str:
    """Hash the identity of `checkpoint` with everything in the request that affects its output."""
    request, answer_tokens = tokenized.request, tokenized.answer_tokens
    answers = request.answers
    fields = [
        CACHE_KEY_VERSION,
        {"revision": checkpoint.cache_revision, "precision": checkpoint.precision},
        sorted(checkpoint.stop_tokens),
        [*answer_tokens.paths, *answers.words],
        [request.max_new_tokens, request.states, request.reasoning_tokens, request.stop],
        tokenized.reasoning and tokenized.reasoning.suffix_ids,
    ]
    if request.needs_weights:
        fields += [
            tokenized.prefill_ids,
            request.captures,
            request.temperature,
            request.sample,
            request.steering and request.steering.digest,
        ]
    if tokenized.layers:
        fields.append(tokenized.layers)
    if request.needs_full_reply:
        fields.append("full_reply")
    if request.verdict_position is not None:
        fields.append([*astuple(request.verdict_position), answers.exact])
    if request.exit_layer is not None:
        fields.append({"exit_layer": request.exit_layer})
    return hashlib.sha256(json.dumps(fields).encode() + tokenized.prompt.tobytes()).hexdigest()


def compute_embedding_key(revision: str, text: str) -> str:
    return hashlib.sha256(json.dumps(["embedding", revision, text]).encode()).hexdigest()


def compute_entailment_key(revision: str, token_ids: Sequence[int]) -> str:
    return hashlib.sha256(json.dumps(["entailment", revision, token_ids]).encode()).hexdigest()
