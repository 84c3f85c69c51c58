"""Draft tokens and preemption change the batches, and never the outputs."""

from array import array
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference_model import assert_matches_reference, decode_greedily, run_backend
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model

from yeasayer.backends.huggingface import running_sequence, scheduler
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.backends.huggingface.speculation import _find_longest_match
from yeasayer.core.answers import Answers
from yeasayer.core.request import Request

REQUESTS = [
    Request(f"Is this statement true? {text}", Answers(), max_new_tokens=length, states=True)
    for text, length in (("Lima is in Peru.", 30), ("Lima is in Chad.", 24), ("No city", 1))
]
CONFIG = SchedulerConfig(
    max_num_batched_tokens=64, attention_block_size=6, kv_cache_size=400, max_num_seqs=16
)


def create_backend(model, **limits):
    checkpoint = LoadedCheckpoint(model, make_tiny_tokenizer())
    return HuggingFaceBackend(checkpoint, scheduler_config=replace(CONFIG, **limits))


def assert_outputs_match_reference(model, backend, requests):
    for request, output in zip(requests, run_backend(backend, requests), strict=True):
        assert_matches_reference(model, make_tiny_tokenizer(), request, output)


@settings(derandomize=True)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=12))
def test_longest_match_equals_exhaustive_search(token_ids):
    expected = max(
        (length, end)
        for end in range(len(token_ids))
        for length in range(end + 1)
        if token_ids[end - length : end] == token_ids[len(token_ids) - length :]
    )
    assert _find_longest_match(array("i", token_ids)) == expected


@pytest.fixture
def forward_passes(monkeypatch):
    token_counts, run_packed_batch = [], ModelRunner.run_packed_batch

    def record_token_count(self, token_ids, *arguments):
        token_counts.append(len(token_ids))
        return run_packed_batch(self, token_ids, *arguments)

    monkeypatch.setattr(ModelRunner, "run_packed_batch", record_token_count)
    return token_counts


def test_replies_match_reference_when_drafts_are_partly_wrong(monkeypatch, forward_passes):
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer()

    def propose_three_correct_tokens(state, _):
        return (*decode_greedily(model, tokenizer, [*state.token_ids], 3), 5, 6)

    monkeypatch.setattr(running_sequence, "propose_draft", propose_three_correct_tokens)
    assert_outputs_match_reference(model, create_backend(model), REQUESTS)
    assert len(forward_passes) < REQUESTS[0].max_new_tokens * 2 / 3


def test_repetitive_reply_takes_fewer_forward_passes_than_tokens(forward_passes):
    # With tied embeddings and small weights, the model repeats its last token.
    model = make_tiny_model(initializer_range=0.002, tie_word_embeddings=True)
    assert_outputs_match_reference(model, create_backend(model), REQUESTS[:1])
    assert len(forward_passes) < REQUESTS[0].max_new_tokens / 2


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_preempted_sequences_match_reference(model_type, monkeypatch):
    request_counts, create_scheduler = [], scheduler._Scheduler

    def record_request_count(runner, requests, *arguments):
        request_counts.append(len(requests))
        return create_scheduler(runner, requests, *arguments)

    monkeypatch.setattr(scheduler, "_Scheduler", record_request_count)
    model = make_tiny_model(model_type)
    backend = create_backend(model, kv_cache_size=70, reply_slot_count=2)
    assert_outputs_match_reference(model, backend, REQUESTS)
    assert 0 < request_counts[-1] < request_counts[-2]


def test_growing_sequence_does_not_overwrite_retained_prefix(tmp_path):
    model = make_tiny_model()
    checkpoint = Checkpoint(save_tiny_model(tmp_path, model), device="cpu")
    backend = HuggingFaceBackend(checkpoint, scheduler_config=replace(CONFIG, reply_slot_count=4))
    # The last prompt in sorted order finishes at once, and the other sequence then grows.
    tokenizer = make_tiny_tokenizer()
    first, last = sorted(REQUESTS[1:], key=lambda request: tokenizer.encode(request.text))
    last = replace(last, max_new_tokens=0)
    run_backend(backend, [replace(first, max_new_tokens=30), last])
    assert_outputs_match_reference(model, backend, [last])
