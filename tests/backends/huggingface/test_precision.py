"""Reduced precision: its arithmetic, its error against float32, and the fallback."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.reference_model import run_backend
from support.tiny_models import (
    FAST_MODEL_TYPES,
    list_model_type_params,
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)

import yeasayer
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import LAST_INPUT
from yeasayer.core.request import Request
from yeasayer.inference.precision import compute_relative_error

REQUESTS = [
    Request(f"The capital of {country} is {city}.", Answers(), states=True)
    for country, city in (("Peru", "Lima"), ("Peru", "Oslo"), ("Chad", "in the north"))
]
OPTIONS = {"limit": 48, "controls": False, "repairs": "margins", "progress": False}


@pytest.fixture
def default_to_mixed_precision(monkeypatch):
    monkeypatch.setattr(
        "yeasayer.backends.huggingface.devices.FLOAT16_DEVICE_TYPES", ("cuda", "cpu")
    )


def compute_margins_and_states(backend):
    outputs = run_backend(backend, REQUESTS)
    margins = np.array([output.log_positive - output.log_negative for output in outputs])
    return margins, np.stack([output.arrays[LAST_INPUT] for output in outputs])


@pytest.mark.parametrize("model_type", list_model_type_params(FAST_MODEL_TYPES))
def test_upcast_and_mixed_precision_match_float32_model(model_type, tmp_path):
    path = save_tiny_model(tmp_path, make_tiny_model(model_type, initializer_range=0.1).bfloat16())
    margins, states = compute_margins_and_states(
        HuggingFaceBackend(Checkpoint(path, device="cpu", dtype="float32"))
    )
    backend = HuggingFaceBackend(Checkpoint(path, dtype="float16-mixed"))

    backend.set_precision("float32")
    actual_margins, actual_states = compute_margins_and_states(backend)
    assert backend.checkpoint.model.dtype == torch.bfloat16
    assert actual_margins == pytest.approx(margins, abs=1e-4)
    assert actual_states == pytest.approx(states, abs=1e-3)

    model = backend.checkpoint.model
    backend.set_precision("float16-mixed")
    actual_margins, actual_states = compute_margins_and_states(backend)
    assert backend.checkpoint.model is model
    assert actual_margins == pytest.approx(margins, abs=0.02)
    assert 1e-6 < np.linalg.norm(actual_states - states) / np.linalg.norm(states) < 5e-3


def test_float32_reference_leaves_a_loaded_model_unchanged():
    model = make_tiny_model().bfloat16()
    backend = HuggingFaceBackend(LoadedCheckpoint(model, make_tiny_tokenizer()))
    before = compute_margins_and_states(backend)[0]
    backend.set_precision("float32")
    assert (compute_margins_and_states(backend)[0] != before).all()
    backend.set_precision("bfloat16")
    assert (compute_margins_and_states(backend)[0] == before).all()
    assert not any("weight" in vars(module) for module in model.modules())


def save_saturated_model(path):
    """Save a model whose residual stream has a constant far larger than its variation."""
    model = make_answering_model()
    with torch.no_grad():
        for parameter in model.model.layers.parameters():
            if parameter.ndim > 1:
                parameter *= 0.3
        model.model.layers[0].mlp.fc2.bias += 300 * torch.randn(model.config.hidden_size)
    return save_tiny_model(path, model)


def test_default_keeps_mixed_precision_when_it_is_accurate(
    default_to_mixed_precision, tmp_path, monkeypatch
):
    path = save_tiny_model(tmp_path / "model", make_answering_model())
    result = yeasayer.audit(path, "facts", out=tmp_path / "run", **OPTIONS)
    source = result.provenance.source
    assert source["precision"] == "float16-mixed"
    assert source["precision_check"]["accurate"]
    assert source["precision_check"]["margin_error"] > 0

    monkeypatch.setattr(Checkpoint, "model", property(lambda _: pytest.fail("weights were loaded")))
    repeated = yeasayer.audit(path, "facts", out=tmp_path / "run", **OPTIONS)
    assert repeated.provenance.source == source


def test_default_falls_back_to_float32_when_the_error_is_large(
    default_to_mixed_precision, tmp_path
):
    path = save_saturated_model(tmp_path)
    collection = yeasayer.collect(path, "facts", **OPTIONS)
    assert collection.setup.source["precision"] == "float32"
    check = collection.setup.source["precision_check"]
    assert (check["precision"], check["accurate"]) == ("float16-mixed", False)
    expected = yeasayer.collect(path, "facts", dtype="float32", **OPTIONS).outputs.margins
    assert collection.outputs.margins == pytest.approx(expected, abs=1e-4)


def test_backend_reruns_in_float32_when_float16_overflows(default_to_mixed_precision, tmp_path):
    model = make_tiny_model()
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight *= 1e3
        model.model.layers[1].mlp.down_proj.weight *= 1e3
    path = save_tiny_model(tmp_path, model)
    expected = yeasayer.collect(path, "facts", dtype="float32", **OPTIONS).outputs.margins
    for dtype, precision in ((None, "float32"), ("float16-mixed", "float16-mixed")):
        collection = yeasayer.collect(path, "facts", dtype=dtype, **OPTIONS)
        assert collection.setup.source["precision"] == precision
        assert collection.setup.source["precision_check"]["overflowed"]
        assert collection.outputs.margins == pytest.approx(expected, abs=0.05)


def test_audit_uses_explicit_dtype_and_records_its_error(tmp_path):
    result = yeasayer.audit(save_saturated_model(tmp_path), "facts", dtype="bfloat16", **OPTIONS)
    source = result.provenance.source
    assert source["precision"] == "bfloat16"
    assert not source["precision_check"]["accurate"]
    assert any("--dtype" in note for note in result.notes)


@given(st.floats(-100, 100), st.floats(0.1, 100), st.floats(0, 1))
def test_relative_error_ignores_offset_and_scale(offset, scale, error):
    signs = np.resize([1.0, -1.0], (8, 3))
    expected = offset + scale * signs
    actual = expected + scale * error * signs[::-1] + 7
    assert compute_relative_error(actual, expected) == pytest.approx(error, abs=1e-9)
    assert compute_relative_error(actual, np.full_like(expected, offset)) is None
