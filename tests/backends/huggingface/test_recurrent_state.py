"""Hybrid models share prefixes through a bounded set of snapshots, and match a plain pass."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference_model import assert_matches_reference, decode_greedily, run_backend
from support.strategies import OVERLAPPING_TEXTS, build_scheduler_configs
from support.tiny_models import list_model_type_params, make_tiny_model, make_tiny_tokenizer

from yeasayer.backends.huggingface import recurrent_layers, running_sequence
from yeasayer.backends.huggingface.architecture import (
    compute_recurrent_state_bytes,
    get_decoder_layers,
)
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint
from yeasayer.backends.huggingface.recurrent_state import RecurrentBatch
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.backends.huggingface.sequence import StepInput
from yeasayer.core.answers import Answers
from yeasayer.core.request import Request

# Without a chat template, one prompt can be a prefix of another.
TOKENIZER = make_tiny_tokenizer(None)
RUBRIC = "Is this reply polite, complete and correct? " * 3
# " 1" and " 0" have the same first token, so scoring them backtracks.
DIGITS = Answers("1", "0")
REQUESTS = [
    Request(f"{RUBRIC}{first} {second}\n", DIGITS, max_new_tokens=2, states=True)
    for first in ("Lima", "Oslo")
    for second in ("is large", "is not")
]
SMALL_BATCHES = SchedulerConfig(40, 16, 400, max_num_seqs=3, state_cache_size=6)
HYBRID_TYPES = ("qwen3_5_text", "nemotron_h", "lfm2")


@cache
def make_hybrid_model(model_type):
    """Return a model whose state decays slowly, so that a wrong snapshot changes its outputs."""
    model = make_tiny_model(model_type)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 0, len(parameter))
    return model


def create_backend(model, scheduler_config=SMALL_BATCHES):
    return HuggingFaceBackend(LoadedCheckpoint(model, TOKENIZER), scheduler_config=scheduler_config)


def assert_backend_matches_reference(backend, requests):
    for request, output in zip(requests, run_backend(backend, requests), strict=True):
        assert_matches_reference(backend.checkpoint.model, TOKENIZER, request, output)


def count_computed_tokens(backend, requests, module):
    run_backend(backend, requests[:1])  # Runs the self-check.
    token_counts = []
    with module.register_forward_hook(lambda _, __, output: token_counts.append(output.shape[-2])):
        run_backend(backend, requests)
    return sum(token_counts)


@pytest.mark.parametrize("model_type", list_model_type_params({"qwen3_5_text"}, HYBRID_TYPES))
@settings(max_examples=6, derandomize=True, deadline=None)
@given(
    texts=OVERLAPPING_TEXTS,
    scheduler_config=build_scheduler_configs(max_kv_cache_size=80),
    state_cache_size=st.integers(1, 8),
    max_new_tokens=st.integers(0, 2),
    answers=st.sampled_from([Answers(), DIGITS]),
)
def test_hybrid_matches_reference_for_any_prefix_tree_and_cache_size(
    model_type, texts, scheduler_config, state_cache_size, max_new_tokens, answers
):
    requests = [
        Request(f"{text}\n", answers, max_new_tokens=max_new_tokens, states=True)
        for text in [*texts, f"{texts[0]}\n{texts[-1]}"]
    ]
    config = replace(scheduler_config, state_cache_size=state_cache_size)
    backend = create_backend(make_hybrid_model(model_type), config)
    assert_backend_matches_reference(backend, requests)
    assert backend.uses_prefix_cache


@pytest.mark.parametrize("model_type", list_model_type_params({"qwen3_5_text"}, HYBRID_TYPES))
@pytest.mark.parametrize(("max_token_count", "state_cache_size"), [(512, 8), (70, 1)])
def test_hybrid_matches_reference_within_cache_size_when_prompts_are_long(
    model_type, max_token_count, state_cache_size, monkeypatch
):
    model, cache_sizes, commit = make_hybrid_model(model_type), [], RecurrentBatch.commit

    def record_cache_size(batch):
        commit(batch)
        cache_sizes.append(sum(tensor.nbytes for tensor in batch.cache.tensors.values()))

    config = replace(
        SMALL_BATCHES, max_num_batched_tokens=max_token_count, state_cache_size=state_cache_size
    )
    backend = create_backend(model, config)
    run_backend(backend, REQUESTS[:1])
    monkeypatch.setattr(RecurrentBatch, "commit", record_cache_size)
    assert len(TOKENIZER.encode(RUBRIC)) > 70
    assert_backend_matches_reference(backend, REQUESTS[1:])
    assert max(cache_sizes) == state_cache_size * compute_recurrent_state_bytes(model)


@pytest.mark.parametrize("max_token_count", [7, 512])
def test_hybrid_computes_no_more_tokens_than_attention_model(max_token_count):
    config = replace(SMALL_BATCHES, max_num_batched_tokens=max_token_count, state_cache_size=12)
    requests = [replace(request, max_new_tokens=1) for request in REQUESTS]
    hybrid_count, attention_count = (
        count_computed_tokens(create_backend(model, config), requests, model.get_input_embeddings())
        for model in (make_hybrid_model("qwen3_5_text"), make_tiny_model("llama"))
    )
    assert hybrid_count == attention_count < 2 * len(TOKENIZER.encode(RUBRIC))


@pytest.mark.parametrize("wrong_ids", [(), (5, 6)])
def test_hybrid_matches_reference_when_decoding_drafts(wrong_ids, monkeypatch):
    model, drafts = make_hybrid_model("nemotron_h"), []

    def propose_draft(state, _):
        if state.step != StepInput(state.step.continuation_ids):
            return ()
        drafts.append(expected_ids[len(state.step.continuation_ids) :][:2])
        return (*drafts[-1], *wrong_ids)

    request = Request("Is Lima large?\n", Answers(), max_new_tokens=12)
    expected_ids = decode_greedily(
        model, TOKENIZER, TOKENIZER.encode(request.text + request.answer_prefix), 12
    )
    backend = create_backend(model, replace(SMALL_BATCHES, max_num_seqs=8))
    monkeypatch.setattr(running_sequence, "propose_draft", propose_draft)
    [output] = run_backend(backend, [request])
    assert output.text == TOKENIZER.decode(expected_ids)
    assert len(drafts) == 4


def test_kv_shared_layers_compute_only_last_tokens():
    model = make_tiny_model("gemma4_text")
    requests = [Request(request.text, Answers(), states=True) for request in REQUESTS]
    shared_mlp = get_decoder_layers(model)[2].mlp
    assert count_computed_tokens(create_backend(model, None), requests, shared_mlp) == len(requests)


def test_hybrid_matches_reference_when_out_of_memory_after_writing_snapshots():
    backend, rng = create_backend(make_hybrid_model("qwen3_5_text")), np.random.default_rng(0)
    run_backend(backend, REQUESTS[:1])
    failures = iter(rng.permutation([True] * 3 + [False] * 9))

    def raise_out_of_memory(*_):
        if next(failures, False):
            raise torch.OutOfMemoryError

    with get_decoder_layers(backend.checkpoint.model)[1].register_forward_hook(raise_out_of_memory):
        assert_backend_matches_reference(backend, REQUESTS)


@pytest.mark.parametrize("is_exception", [False, True])
def test_self_check_disables_prefix_cache_when_recurrence_is_wrong(is_exception, monkeypatch):
    def run_wrong_recurrence(batch, mixer, query, key, value, **_):
        if is_exception:
            raise TypeError("unexpected argument")
        return value, None

    monkeypatch.setattr(recurrent_layers, "_run_delta_rule", run_wrong_recurrence)
    backend = create_backend(make_tiny_model("qwen3_5_text"))
    assert_backend_matches_reference(backend, REQUESTS[:1])
    assert backend.uses_prefix_cache is False
