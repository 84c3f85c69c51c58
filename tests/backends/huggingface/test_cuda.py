"""Inference on a CUDA device matches the reference, which runs one prompt at a time."""

import pytest
import torch
from accelerate import dispatch_model
from support.errors import expect_error
from support.reference_model import (
    assert_matches_reference,
    compute_answer_logprobs,
    render_reference_prompt,
    run_backend,
    run_reference_forward,
)
from support.tiny_models import (
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

import yeasayer
from yeasayer.backends.huggingface.architecture import PREFIX_CACHE_MODEL_TYPES
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.devices import build_device_map_options
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.core.answers import Answers
from yeasayer.core.errors import ResourceError
from yeasayer.core.outputs import LAST_INPUT
from yeasayer.core.request import Request

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
REQUESTS = [
    Request(f"The capital of {country} is {city}.", answers, max_new_tokens=4, states=True)
    for country, city in (("Peru", "Lima"), ("Peru", "Oslo"), ("Chad", "in the north"))
    for answers in (Answers(), Answers("1", "0"))
]


def assert_backend_matches_reference(model, reference_model):
    backend = HuggingFaceBackend(LoadedCheckpoint(model, make_tiny_tokenizer()))
    for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
        assert_matches_reference(reference_model, make_tiny_tokenizer(), request, output)
    assert backend.uses_prefix_cache == (model.config.model_type in PREFIX_CACHE_MODEL_TYPES)


@pytest.mark.parametrize(
    "model_type",
    ["qwen3", "phi3", "gemma2", "gpt2", "lfm2", "qwen3_5_text", "nemotron_h", "gemma4"],
)
def test_float32_and_mixed_precision_match_cpu(model_type, tmp_path):
    model, tokenizer = make_tiny_model(model_type, initializer_range=0.1), make_tiny_tokenizer()
    assert_backend_matches_reference(
        make_tiny_model(model_type, initializer_range=0.1).cuda(), model
    )

    backend = HuggingFaceBackend(Checkpoint(save_tiny_model(tmp_path, model)))
    assert (backend.reduced_precision, backend.can_fall_back) == ("float16-mixed", True)
    backend.set_precision("float16-mixed")
    for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
        ids = tokenizer.encode(
            render_reference_prompt(tokenizer, request), add_special_tokens=False
        )
        positive, negative = compute_answer_logprobs(model, tokenizer, ids, request.answers)
        margin = output.log_positive - output.log_negative
        assert margin == pytest.approx(positive - negative, abs=0.02)
        assert output.arrays[LAST_INPUT].shape == run_reference_forward(model, ids)[1].shape
    assert backend.uses_prefix_cache == (model_type in PREFIX_CACHE_MODEL_TYPES)


@pytest.mark.parametrize(("first", "second"), [(0, "cpu"), ("cpu", 0)])
def test_backend_matches_reference_when_model_spans_two_devices(first, second):
    """The CPU substitutes for a second GPU: it computes its layers, which are not offloaded."""
    model = make_tiny_model("qwen3")
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    later_layers = [f"model.layers.{index}" for index in range(1, len(model.model.layers))]
    device_map |= dict.fromkeys([*later_layers, "model.norm", "lm_head"], second)
    dispatched_model = dispatch_model(model, device_map, main_device="cpu")
    assert {weight.device.type for weight in dispatched_model.parameters()} == {"cpu", "cuda"}
    assert_backend_matches_reference(dispatched_model, make_tiny_model("qwen3"))


def test_checkpoint_raises_when_model_exceeds_gpu_memory(tmp_path, monkeypatch):
    load_options = {"device_map": "sequential", "max_memory": {0: 1000}}
    monkeypatch.setattr(
        "yeasayer.backends.huggingface.checkpoint.build_device_map_options", lambda _: load_options
    )
    with expect_error(tmp_path.name, parameter="device", error_class=ResourceError):
        run_backend(
            HuggingFaceBackend(Checkpoint(save_tiny_model(tmp_path, make_tiny_model()))), REQUESTS
        )


def test_device_map_is_sequential_unless_device_has_index(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (1000 * (gpu + 1), 8000))
    assert build_device_map_options(torch.device("cuda"))["max_memory"] == {0: 850, 1: 1700}
    indexed_device = torch.device("cuda:1")
    assert build_device_map_options(indexed_device) == {"device_map": {"": indexed_device}}


def test_collect_shrinks_batches_when_gpu_is_out_of_memory(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, make_tiny_model("qwen3", intermediate_size=65536))
    options = {"limit": 200, "controls": False, "dtype": "float32", "progress": False}
    expected = yeasayer.collect(model, "logic", **options).outputs.margins
    token_counts, run_packed_batch = [], ModelRunner.run_packed_batch

    def record_token_count(self, tokens, *rest):
        token_counts.append(len(tokens))
        return run_packed_batch(self, tokens, *rest)

    monkeypatch.setattr(ModelRunner, "run_packed_batch", record_token_count)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        actual = yeasayer.collect(model, "logic", **options).outputs.margins
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert max(token_counts[-5:]) < max(token_counts) / 2
    assert actual == pytest.approx(expected, abs=1e-3)


def test_audit_matches_cpu(tmp_path):
    model = save_tiny_model(tmp_path, make_answering_model())
    options = {"limit": 96, "controls": False, "dtype": "float32", "progress": False}
    gpu, cpu = (
        yeasayer.audit(model, "facts", device=device, **options) for device in ("cuda", "cpu")
    )
    assert gpu.table["margin"].to_numpy() == pytest.approx(cpu.table["margin"], abs=1e-3)
    assert gpu.ladder.probe.auc.value == pytest.approx(cpu.ladder.probe.auc.value, abs=0.02)
