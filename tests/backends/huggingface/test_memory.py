"""Weights are freed without garbage collection, and failed allocations raise `ResourceError`."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from support.errors import expect_error
from support.qa_outputs import save_entailment_model
from support.reference_model import run_backend
from support.tiny_models import (
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)
from transformers import AutoModelForCausalLM, modeling_utils

import yeasayer
from yeasayer.backends.huggingface import memory
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.backends.huggingface.entailment import EntailmentBackend
from yeasayer.backends.huggingface.text_encoder import TextEncoder
from yeasayer.core.answers import Answers
from yeasayer.core.errors import ResourceError
from yeasayer.core.request import Request

REQUEST = Request("Is it true?", Answers(), system="It is.", max_new_tokens=2, states=True)


@pytest.fixture
def weight_references():
    """Disable the garbage collector, and collect a weak reference to each weight that is run."""
    references = []

    def record_weights(module, _):
        references.extend(map(weakref.ref, module.parameters(recurse=False)))

    gc.disable()
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(record_weights):
            yield references
    finally:
        gc.enable()


def count_live(references):
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("dtype", ["float32", "float16-mixed"])
@pytest.mark.parametrize("model_type", ["llama", "lfm2", "bloom"])
def test_backend_frees_weights_when_dropped(model_type, dtype, tmp_path, weight_references):
    backend = HuggingFaceBackend(
        Checkpoint(save_tiny_model(tmp_path, make_tiny_model(model_type)), dtype=dtype)
    )
    run_backend(backend, [REQUEST])
    assert count_live(weight_references) > 0
    del backend
    assert count_live(weight_references) == 0


@pytest.mark.parametrize("backend_class", [TextEncoder, EntailmentBackend])
def test_auxiliary_backend_frees_weights_when_dropped(backend_class, tmp_path, weight_references):
    if backend_class is TextEncoder:
        save_tiny_model(tmp_path, make_tiny_model(), make_tiny_tokenizer(None))
    else:
        save_entailment_model(tmp_path)
    backend = backend_class(str(tmp_path))
    run_backend(backend, [REQUEST])
    assert count_live(weight_references) > 0
    del backend
    assert count_live(weight_references) == 0


def test_audit_frees_weights_when_it_returns(tmp_path, weight_references):
    model_directory = save_tiny_model(tmp_path / "model", make_answering_model())
    options = {"limit": 48, "controls": False, "repairs": "margins", "progress": False}
    result = yeasayer.audit(model_directory, "facts", out=tmp_path / "run", **options)
    assert result.trials == 48
    assert weight_references
    assert count_live(weight_references) == 0


def allocate_huge_tensor(*_, **__):
    torch.empty(1 << 58)


def allocate_huge_buffer(*_, **__):
    bytearray(1 << 60)


@pytest.mark.parametrize("allocate", [allocate_huge_tensor, allocate_huge_buffer])
def test_backend_raises_resource_error_when_inference_is_out_of_memory(allocate, tmp_path):
    backend = HuggingFaceBackend(
        Checkpoint(save_tiny_model(tmp_path, make_tiny_model()), device="cpu")
    )
    backend.checkpoint.model.register_forward_pre_hook(allocate)
    with expect_error("'cpu'", parameter="device", error_class=ResourceError):
        run_backend(backend, [REQUEST])


def test_backend_does_not_report_other_runtime_errors_as_out_of_memory(tmp_path):
    backend = HuggingFaceBackend(
        Checkpoint(save_tiny_model(tmp_path, make_tiny_model()), device="cpu")
    )
    backend.checkpoint.model.register_forward_pre_hook(lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(yeasayer.InputError, match="inconsistent tensor size") as error:
        run_backend(backend, [REQUEST])
    assert not isinstance(error.value, ResourceError)
    assert isinstance(error.value.__cause__, RuntimeError)


@pytest.mark.parametrize("allocate", [allocate_huge_tensor, allocate_huge_buffer])
def test_backend_raises_resource_error_when_loading_is_out_of_memory(
    allocate, tmp_path, monkeypatch
):
    backend = HuggingFaceBackend(Checkpoint(save_tiny_model(tmp_path, make_tiny_model())))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", allocate)
    with expect_error(tmp_path.name, parameter="device", error_class=ResourceError):
        run_backend(backend, [REQUEST])
    assert modeling_utils.safe_open is safe_open


def test_trim_heap_periodically_accumulates_cpu_time_of_short_calls(monkeypatch):
    clock, is_trimmed = SimpleNamespace(seconds=0.0), []
    monkeypatch.setattr(memory, "time", SimpleNamespace(thread_time=lambda: clock.seconds))
    monkeypatch.setattr(memory, "_seconds_since_trim", 0.0)

    def generate_batch():
        clock.seconds += 0.4 * memory._TRIM_INTERVAL_SECONDS
        yield

    for _ in range(6):
        for _batch in memory.trim_heap_periodically(generate_batch()):
            clock.seconds += 100  # The consumer's time does not count.
        is_trimmed.append(memory._seconds_since_trim == 0)
    assert is_trimmed == [False, False, True] * 2
