"""Mean-pooled hidden states match a plain forward pass over each prompt."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference_model import (
    assert_matches_reference,
    render_reference_prompt,
    run_backend,
    run_reference_forward,
)
from support.strategies import OVERLAPPING_TEXTS, build_scheduler_configs
from support.tiny_models import list_model_type_params, make_tiny_model, make_tiny_tokenizer

from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import LIKELIHOOD, MEAN
from yeasayer.core.request import Request

TEXTS = ["The capital of Peru is Lima.", "The capital of Peru is Oslo.", "Is this true?"]
REQUESTS = [Request(text, Answers(), states=True, captures=(MEAN,)) for text in TEXTS]
SMALL_BATCHES = SchedulerConfig(
    max_num_batched_tokens=16, attention_block_size=6, kv_cache_size=200, max_num_seqs=3
)
FAST_MODEL_TYPES = ("llama", "gpt2", "gemma3n_text", "mamba")

get_cached_model = cache(make_tiny_model)


def create_backend(model, tokenizer, scheduler_config=SMALL_BATCHES):
    return HuggingFaceBackend(LoadedCheckpoint(model, tokenizer), scheduler_config=scheduler_config)


def assert_means_match_reference(model, tokenizer, requests, scheduler_config=SMALL_BATCHES):
    outputs = run_backend(create_backend(model, tokenizer, scheduler_config), requests)
    for request, output in zip(requests, outputs, strict=True):
        assert (MEAN in output.arrays) == (MEAN in request.captures)
        if not request.prefill:
            assert_matches_reference(model, tokenizer, request, output)
        if MEAN in request.captures:
            token_ids = tokenizer.encode(
                render_reference_prompt(tokenizer, request) + request.prefill,
                add_special_tokens=tokenizer.chat_template is None,
            )
            expected = run_reference_forward(model, token_ids, averages_tokens=True)[1]
            np.testing.assert_allclose(output.arrays[MEAN], expected, atol=1e-3)


@pytest.mark.parametrize("model_type", list_model_type_params(FAST_MODEL_TYPES))
def test_mean_states_match_reference(model_type):
    # With LIKELIHOOD, the prefill is decoded token by token before the states are captured.
    prefilled_request = replace(REQUESTS[0], prefill="the city", captures=(MEAN, LIKELIHOOD))
    requests = [*REQUESTS, replace(REQUESTS[1], captures=()), prefilled_request]
    assert_means_match_reference(make_tiny_model(model_type), make_tiny_tokenizer(), requests)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    texts=OVERLAPPING_TEXTS,
    scheduler_config=build_scheduler_configs(max_kv_cache_size=150),
    max_new_tokens=st.integers(0, 2),
)
def test_mean_states_match_reference_when_prompts_share_prefixes(
    texts, scheduler_config, max_new_tokens
):
    requests = [
        Request(f"{text}\n", Answers(), max_new_tokens=max_new_tokens, captures=captures)
        for text in [*texts, f"{texts[0]}\n{texts[-1]}"]
        for captures in ((), (MEAN,))
    ]
    assert_means_match_reference(
        get_cached_model("mistral"), make_tiny_tokenizer(None), requests, scheduler_config
    )


def test_mean_states_keep_selected_layers():
    backend = create_backend(get_cached_model("llama"), make_tiny_tokenizer())
    full, subset = run_backend(backend, [REQUESTS[0], replace(REQUESTS[0], layers="1")])
    np.testing.assert_allclose(subset.arrays[MEAN], full.arrays[MEAN][[1, 3]], atol=1e-4)
