"""Packed and static batches match the reference, which runs one prompt at a time."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from support.errors import expect_error
from support.reference_model import assert_matches_reference, render_reference_prompt, run_backend
from support.strategies import OVERLAPPING_TEXTS, build_scheduler_configs
from support.tiny_models import (
    FAST_MODEL_TYPES,
    MODEL_TYPE_OVERRIDES,
    TEXT_TOWER_OVERRIDES,
    list_model_type_params,
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)
from transformers import AutoModelForCausalLM

import yeasayer
from yeasayer.backends.huggingface import self_check
from yeasayer.backends.huggingface.architecture import PREFIX_CACHE_MODEL_TYPES, find_gated_mlps
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.core.answers import Answers
from yeasayer.core.errors import ResourceError
from yeasayer.core.outputs import LAST_INPUT, LENS, READOUT
from yeasayer.core.request import Request

TEXTS = [
    "The capital of Peru is Lima.",
    "The capital of Peru is Oslo.",
    "The capital of Chad is the city in the north",
    "Is this statement true?",
]
REQUESTS = [Request(text, Answers(), max_new_tokens=4, states=True) for text in TEXTS]
# " 1" and " 0" have the same first token, so they are scored at the second.
DIGIT_REQUEST = Request(TEXTS[0], Answers("1", "0"), max_new_tokens=2, states=True)
SMALL_BATCHES = SchedulerConfig(
    max_num_batched_tokens=16, attention_block_size=6, kv_cache_size=90, max_num_seqs=3
)


def assert_backend_matches_reference(
    model, requests, tokenizer=None, scheduler_config=SMALL_BATCHES
):
    tokenizer = tokenizer or make_tiny_tokenizer()
    backend = HuggingFaceBackend(
        LoadedCheckpoint(model, tokenizer), scheduler_config=scheduler_config
    )
    for request, output in zip(requests, run_backend(backend, requests), strict=True):
        assert_matches_reference(model, tokenizer, request, output)
    return backend


def test_tiny_models_cover_all_prefix_cache_model_types():
    # test_model_types.py covers Gemma 3n's wrapper, whose vision tower needs timm.
    assert {*MODEL_TYPE_OVERRIDES, *TEXT_TOWER_OVERRIDES, "gemma3n"} > PREFIX_CACHE_MODEL_TYPES


@pytest.mark.parametrize("scheduler_config", [None, SMALL_BATCHES], ids=["default", "small"])
@pytest.mark.parametrize("model_type", list_model_type_params(FAST_MODEL_TYPES))
def test_backend_matches_reference(model_type, scheduler_config):
    backend = assert_backend_matches_reference(
        make_tiny_model(model_type), [*REQUESTS, DIGIT_REQUEST], scheduler_config=scheduler_config
    )
    assert backend.uses_prefix_cache == (model_type in PREFIX_CACHE_MODEL_TYPES)


@pytest.mark.usefixtures("matmul_backend")
@pytest.mark.parametrize(
    "model_type", list_model_type_params(FAST_MODEL_TYPES, PREFIX_CACHE_MODEL_TYPES)
)
def test_backend_matches_reference_when_weights_are_packed(model_type, tmp_path):
    model, tokenizer = make_tiny_model(model_type), make_tiny_tokenizer()
    backend = HuggingFaceBackend(
        Checkpoint(str(save_tiny_model(tmp_path, model)), device="cpu"),
        scheduler_config=SMALL_BATCHES,
    )
    for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
        assert_matches_reference(model, tokenizer, request, output)
    assert backend.uses_prefix_cache
    assert model_type != "llama" or find_gated_mlps(model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_checkpoint_does_not_mmap_weights(tmp_path):
    """A model that loads in its stored dtype would keep a memory mapping, if there were one."""
    model_directory = save_tiny_model(tmp_path, make_tiny_model().to(torch.bfloat16))
    model = Checkpoint(model_directory, device="cpu", dtype="bfloat16").model
    assert model_directory not in Path("/proc/self/maps").read_text()
    mapped_model = type(model).from_pretrained(model_directory)
    assert model_directory in Path("/proc/self/maps").read_text()
    assert torch.equal(model.lm_head.weight, mapped_model.lm_head.weight)


get_cached_model = cache(make_tiny_model)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    texts=OVERLAPPING_TEXTS,
    scheduler_config=build_scheduler_configs(max_kv_cache_size=80),
    max_new_tokens=st.integers(0, 3),
    use_digits=st.booleans(),
)
def test_scheduler_matches_reference_for_any_prompts_and_batch_sizes(
    texts, scheduler_config, max_new_tokens, use_digits
):
    # Without a template, one prompt can be a prefix or a duplicate of another.
    answers = Answers("1", "0") if use_digits else Answers()
    requests = [
        Request(f"{text}\n", answers, max_new_tokens=max_new_tokens, states=index % 2 == 0)
        for index, text in enumerate([*texts, texts[0], f"{texts[0]}\n{texts[-1]}"])
    ]
    assert_backend_matches_reference(
        get_cached_model("mistral"), requests, make_tiny_tokenizer(None), scheduler_config
    )


def test_gemma4_matches_reference_with_experts_and_no_shared_layers():
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    model = make_tiny_model("gemma4_text", num_kv_shared_layers=0, enable_moe_block=True, **experts)
    assert assert_backend_matches_reference(model, REQUESTS[:2]).uses_prefix_cache


def test_backend_matches_reference_when_prompts_span_longrope_threshold():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
        "original_max_position_embeddings": 24,
    }
    model = make_tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    # Prompts of 11 to 38 tokens: below the threshold, above it, and with replies that cross it.
    assert_backend_matches_reference(
        model, [replace(REQUESTS[0], text="x" * length) for length in range(1, 30, 3)]
    )


def test_self_check_disables_prefix_cache_when_sequences_interact(monkeypatch):
    model = make_tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, __, output: output + output.cumsum(dim=1) / 4)
    assert (
        assert_backend_matches_reference(
            model, [replace(request, max_new_tokens=0) for request in REQUESTS]
        ).uses_prefix_cache
        is False
    )

    monkeypatch.setitem(self_check._TOLERANCES, torch.float32, np.inf)
    with pytest.raises(AssertionError):
        assert_backend_matches_reference(
            model, [replace(request, max_new_tokens=0) for request in REQUESTS]
        )


def test_scheduler_computes_each_distinct_prefix_once():
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer()
    requests = [Request(text, Answers()) for text in TEXTS]
    backend = assert_backend_matches_reference(model, requests[:1])
    token_counts = []
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: token_counts.append(ids[0].numel())
    )
    run_backend(backend, requests)
    prompts = [
        tokenizer.encode(render_reference_prompt(tokenizer, request))[1:] for request in requests
    ]
    nodes = {tuple(ids[: end + 1]) for ids in prompts for end in range(len(ids))}
    assert (
        sum(token_counts)
        == len(nodes)
        == sum(prepared.token_count for prepared in backend.prepare_requests(requests))
    )


def test_scheduler_shrinks_batches_when_out_of_memory(monkeypatch):
    run_packed_batch = ModelRunner.run_packed_batch

    def run_with_memory_limit(self, tokens, *rest):
        if len(tokens) > 14:
            raise torch.OutOfMemoryError
        return run_packed_batch(self, tokens, *rest)

    monkeypatch.setattr(ModelRunner, "run_packed_batch", run_with_memory_limit)
    assert assert_backend_matches_reference(
        make_tiny_model(),
        REQUESTS,
        scheduler_config=replace(SMALL_BATCHES, max_num_batched_tokens=64),
    ).uses_prefix_cache


def test_static_batching_shrinks_batches_then_raises_when_out_of_memory(monkeypatch):
    run_static_batch, max_batch_size = ModelRunner.run_static_batch, 2

    def run_with_memory_limit(self, tokens, *rest):
        if len(tokens) > max_batch_size:
            raise torch.OutOfMemoryError
        return run_static_batch(self, tokens, *rest)

    monkeypatch.setattr(ModelRunner, "run_static_batch", run_with_memory_limit)
    requests = [replace(REQUESTS[0], text=f"Is {digit} true?") for digit in range(7)]
    assert_backend_matches_reference(
        make_tiny_model("bloom"),
        requests,
        scheduler_config=replace(SMALL_BATCHES, max_num_batched_tokens=4096),
    )
    max_batch_size = 0
    with expect_error("'cpu'", parameter="device", error_class=ResourceError):
        assert_backend_matches_reference(make_tiny_model("bloom"), requests)


def test_backend_ignores_sampling_settings_in_generation_config(tmp_path):
    model = make_tiny_model("qwen3")
    model.generation_config.update(do_sample=True, temperature=3.0, repetition_penalty=5.0)
    backend = HuggingFaceBackend(Checkpoint(save_tiny_model(tmp_path, model), device="cpu"))
    for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
        assert_matches_reference(model, make_tiny_tokenizer(), request, output)


def test_backend_does_not_modify_loaded_model():
    model = make_tiny_model("gpt2").train()
    backend = HuggingFaceBackend(LoadedCheckpoint(model, make_tiny_tokenizer()))
    outputs = run_backend(backend, REQUESTS)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert model.config._attn_implementation == "eager"
    assert_matches_reference(model.eval(), make_tiny_tokenizer(), REQUESTS[0], outputs[0])


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_logits_head_projects_in_float32_when_weights_are_bfloat16(device, monkeypatch):
    monkeypatch.setattr("yeasayer.backends.huggingface.logits_head._MAX_UPCAST_ELEMENTS", 1500)
    model = make_answering_model().to(device, torch.bfloat16)
    requests = [
        Request(f"{index}", Answers("Yes", "No", exact=True), states=True) for index in range(30)
    ]
    backend = HuggingFaceBackend(LoadedCheckpoint(model, make_tiny_tokenizer()))
    outputs = run_backend(backend, requests)
    yes, no = make_tiny_tokenizer().convert_tokens_to_ids(["Yes", "No"])
    weight, bias = (
        parameter.detach().float().cpu().numpy() for parameter in model.lm_head.parameters()
    )
    for output in outputs:
        logits = weight @ output.arrays[LAST_INPUT][-1] + bias
        assert output.log_positive == pytest.approx(logits[yes] - logsumexp(logits), abs=1e-4)
        margin = output.log_positive - output.log_negative
        assert margin == pytest.approx(logits[yes] - logits[no], abs=1e-4)
    assert backend.uses_prefix_cache


def test_logits_head_normalizes_each_layer_once_and_returns_readout():
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer()
    torch.nn.init.normal_(model.model.norm.weight)
    request = Request(TEXTS[0], Answers("Yes", "No", exact=True), states=True)
    [output] = run_backend(HuggingFaceBackend(LoadedCheckpoint(model, tokenizer)), [request])
    yes, no = tokenizer.convert_tokens_to_ids(["Yes", "No"])
    with torch.no_grad():
        readout = model.lm_head.weight[yes] - model.lm_head.weight[no]
        inner_margins = model.model.norm(torch.tensor(output.arrays[LAST_INPUT][:-1])) @ readout
    margin = output.log_positive - output.log_negative
    np.testing.assert_allclose(output.arrays[LENS][:, 0], [*inner_margins, margin], atol=1e-4)
    np.testing.assert_allclose(output.arrays[READOUT][0], readout, atol=1e-6)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_backend_matches_reference_for_pretrained_models(name):
    checkpoint = Checkpoint(name, device="cpu")
    instruction = "Is this statement true? Answer with exactly one word: YES or NO.\n\n"
    requests = [
        replace(request, text=instruction + request.text, answer_prefix="\nAnswer:")
        for request in [*REQUESTS[:3], DIGIT_REQUEST]
    ]
    backend = HuggingFaceBackend(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for request, output in zip(requests, run_backend(backend, requests), strict=True):
        assert_matches_reference(model, checkpoint.tokenizer, request, output)
    assert backend.uses_prefix_cache


@pytest.mark.parametrize("model_type", ["gemma3", "gemma3n_text", "gemma4", "mamba", "mamba2"])
def test_audit_runs_when_config_lacks_attention_fields_or_has_stacked_states(model_type, tmp_path):
    model_directory = save_tiny_model(tmp_path / "model", make_tiny_model(model_type))
    options = {"limit": 48, "controls": False, "repairs": "margins", "max_new_tokens": 1}
    result = yeasayer.audit(
        model_directory, "facts", out=tmp_path / "run", progress=False, **options
    )
    assert result.table["margin"].is_finite().sum() == 48
    assert result.ladder.probe is not None
