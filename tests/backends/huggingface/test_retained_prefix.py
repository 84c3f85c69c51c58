"""Calls that reuse the prefix of an earlier call match a plain forward pass."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference_model import assert_matches_reference, run_backend, run_reference_forward
from support.tiny_models import (
    list_model_type_params,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

from yeasayer.backends.huggingface.architecture import PREFIX_CACHE_MODEL_TYPES
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import MEAN
from yeasayer.core.precision import FLOAT32, MIXED
from yeasayer.core.request import Request
from yeasayer.core.steering import ActivationEdit, Steering

# Without a chat template, one prompt can be a prefix of another.
TOKENIZER = make_tiny_tokenizer(None)
RUBRICS = ["Is this statement about a city true?\n", "Is this reply polite and correct?\n", ""]
SMALL_BATCHES = SchedulerConfig(
    max_num_batched_tokens=16, attention_block_size=6, kv_cache_size=200, max_num_seqs=3
)
FAST_MODEL_TYPES = ("llama", "gpt2", "gemma2", "qwen3_5_text")


def build_request(text, rubric=RUBRICS[0], **fields):
    return Request(f"{rubric}{text}\n", Answers(), states=True, **fields)


def encode_prompt(request):
    return TOKENIZER.encode(request.text + request.answer_prefix)


def assert_call_matches_reference(backend, model, requests):
    for request, output in zip(requests, run_backend(backend, requests), strict=True):
        assert_matches_reference(model, TOKENIZER, request, output)
        if MEAN in request.captures:
            _, expected = run_reference_forward(model, encode_prompt(request), averages_tokens=True)
            np.testing.assert_allclose(output.arrays[MEAN], expected, atol=1e-3)


@pytest.fixture(scope="module")
def create_backend(tmp_path_factory):
    """Return a function that returns a new backend and its reference model."""

    @cache
    def load_checkpoint(model_type, dtype):
        model, directory = make_tiny_model(model_type), tmp_path_factory.mktemp(model_type)
        checkpoint = Checkpoint(save_tiny_model(directory, model), device="cpu", dtype=dtype)
        checkpoint.tokenizer = TOKENIZER
        return checkpoint, model

    def create_backend(model_type="llama", scheduler_config=SMALL_BATCHES, dtype=None):
        checkpoint, model = load_checkpoint(model_type, dtype)
        return HuggingFaceBackend(checkpoint, scheduler_config=scheduler_config), model

    return create_backend


@pytest.fixture
def count_reused_tokens(monkeypatch):
    """Return a function that runs a request, and returns the position of its first new token."""
    positions, run_packed_batch = [], ModelRunner.run_packed_batch

    def record_position(self, token_ids, batch, *arguments):
        positions.append(int(batch.position_ids[0, 0]))
        return run_packed_batch(self, token_ids, batch, *arguments)

    def count_reused_tokens(backend, request):
        positions.clear()
        run_backend(backend, [request])
        return positions[0]

    monkeypatch.setattr(ModelRunner, "run_packed_batch", record_position)
    return count_reused_tokens


@pytest.mark.parametrize(
    "model_type", list_model_type_params(FAST_MODEL_TYPES, PREFIX_CACHE_MODEL_TYPES)
)
def test_retained_prefix_matches_reference(create_backend, model_type):
    backend, model = create_backend(model_type)
    for rubric, captures in [(0, ()), (0, ()), (0, (MEAN,)), (0, (MEAN,)), (1, (MEAN,)), (1, ())]:
        requests = [
            build_request(text, RUBRICS[rubric], captures=captures, max_new_tokens=2)
            for text in ("Lima", "Oslo")
        ]
        assert_call_matches_reference(backend, model, requests)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    calls=st.lists(
        st.lists(
            st.builds(
                build_request,
                st.text("ab\n", min_size=1, max_size=6),
                st.sampled_from(RUBRICS),
                captures=st.sampled_from([(), (MEAN,)]),
                max_new_tokens=st.integers(0, 2),
            ),
            min_size=1,
            max_size=3,
        ),
        min_size=2,
        max_size=4,
    ),
    scheduler_config=st.builds(
        SchedulerConfig,
        st.integers(8, 40),
        st.integers(1, 12),
        st.integers(1, 150),
        st.integers(1, 5),
        st.integers(1, 8),
    ),
)
@pytest.mark.parametrize("model_type", list_model_type_params({"mistral"}, {"mistral", "lfm3"}))
def test_retained_prefix_matches_reference_for_any_calls(
    create_backend, model_type, calls, scheduler_config
):
    backend, model = create_backend(model_type, scheduler_config)
    assert model.config.sliding_window < len(TOKENIZER.encode(RUBRICS[0]))
    for requests in calls:
        assert_call_matches_reference(backend, model, requests)


def test_retained_prefix_is_not_recomputed(create_backend, count_reused_tokens):
    backend, _ = create_backend()
    run_backend(backend, [build_request("a")])
    request = build_request("b")
    assert count_reused_tokens(backend, request) == len(TOKENIZER.encode(RUBRICS[0]))
    assert count_reused_tokens(backend, request) == len(encode_prompt(request)) - 1


@pytest.mark.parametrize(("model_type", "captures"), [("llama", (MEAN,)), ("qwen3_5_text", ())])
@pytest.mark.parametrize("first_calls", [["ab"], ["a", "b"]])
def test_retained_snapshot_is_reused_once_two_prompts_have_diverged(
    create_backend, count_reused_tokens, model_type, captures, first_calls
):
    backend, _ = create_backend(model_type)
    for texts in first_calls:
        run_backend(backend, [build_request(text, captures=captures) for text in texts])
    for text in "cd":
        request = build_request(text, captures=captures)
        assert count_reused_tokens(backend, request) == len(TOKENIZER.encode(RUBRICS[0]))


def test_retained_prefix_is_limited_to_kv_cache_size(create_backend, count_reused_tokens):
    backend, model = create_backend(scheduler_config=replace(SMALL_BATCHES, kv_cache_size=5))
    run_backend(backend, [build_request("a")])
    assert count_reused_tokens(backend, build_request("b")) == 5
    assert_call_matches_reference(backend, model, [build_request("c")])


def test_retained_prefix_excludes_steered_tokens(create_backend):
    backend, model = create_backend()
    vector = np.random.default_rng(0).normal(size=model.config.hidden_size).astype(np.float32)
    request = build_request("a")
    steered_request = replace(request, steering=Steering((ActivationEdit("state", 1, vector),)))
    [expected] = run_backend(backend, [steered_request])
    longer_request = replace(request, text=f"{request.text}{request.answer_prefix}b\n")
    assert_call_matches_reference(backend, model, [longer_request])
    [output] = run_backend(backend, [steered_request])
    assert output.log_positive == pytest.approx(expected.log_positive, abs=1e-3)


def test_retained_prefix_is_discarded_when_precision_changes(create_backend, count_reused_tokens):
    backend, model = create_backend(dtype=MIXED)
    run_backend(backend, [build_request("a")])
    backend.set_precision(FLOAT32)
    assert count_reused_tokens(backend, build_request("b")) == 0
    assert_call_matches_reference(backend, model, [build_request("c")])


def test_backend_matches_reference_when_caller_edits_weights_between_calls():
    model = make_tiny_model()
    backend = HuggingFaceBackend(LoadedCheckpoint(model, TOKENIZER))
    run_backend(backend, [build_request("a")])
    # An edit through `data` does not increment the tensor's version counter.
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert_call_matches_reference(backend, model, [build_request("b")])


def test_retained_prefix_matches_reference_when_calls_are_interrupted(create_backend, monkeypatch):
    backend, model = create_backend()
    run_backend(backend, [build_request("a")])
    requests = [build_request(text, RUBRICS[1]) for text in "abcde"]
    suspended_call = backend.run_requests(backend.prepare_requests(requests))
    next(suspended_call)
    assert_call_matches_reference(backend, model, [build_request("b"), *requests[:1]])
    for prepared, output in (pair for batch in suspended_call for pair in batch):
        assert_matches_reference(model, TOKENIZER, prepared.request, output)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "run_packed_batch", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_backend(backend, [build_request("c")])
    assert_call_matches_reference(backend, model, [build_request("c")])
