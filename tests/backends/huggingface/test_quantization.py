"""Quantized checkpoints give the outputs of transformers and their quantization library."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from support.errors import expect_error
from support.reference_model import assert_matches_reference, run_backend
from support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers import AutoModelForCausalLM

from yeasayer.backends.factory import create_backend
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.request import Request

REQUESTS = [
    Request(f"Is this statement true? {text}", Answers(), states=True, max_new_tokens=2)
    for text in ("1 < 2", "The capital")
]
SCHEMES = ("W4A16", "W8A8", "FP8", "FP8_DYNAMIC")
STATIC_INPUT_SCALE = 0.02


def save_quantized_model(directory, scheme, ignore=("lm_head",)):
    """Quantize a tiny bfloat16 model with a preset `scheme`, by rounding to nearest."""
    model = make_tiny_model(
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        initializer_range=0.1,
        head_dim=32,
    ).bfloat16()
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=[*ignore])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.view(*module.weight_scale.shape, -1)
            scale, _ = calculate_qparams(
                groups.amin(dim=-1), groups.amax(dim=-1), module.quantization_scheme.weights
            )
            module.weight_scale.data.copy_(scale)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(STATIC_INPUT_SCALE)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_tiny_model(directory, model)
    compressor.update_config(directory)
    return directory


def load_reference_model(directory, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
    with torch.no_grad():
        model(torch.tensor([[0]]))  # The first pass decompresses the weights.
    return model


def assert_matches_library(backend, model):
    for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
        assert_matches_reference(model, make_tiny_tokenizer(), request, output)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_checkpoint_matches_library(scheme, tmp_path, capsys):
    reference = load_reference_model(save_quantized_model(tmp_path, scheme))
    loaded_model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    capsys.readouterr()
    for source in (tmp_path, (loaded_model, make_tiny_tokenizer())):
        backend = create_backend(source)
        assert_matches_library(backend, reference)
        assert backend.uses_prefix_cache == (scheme == "W4A16")
    assert "ompressing" not in capsys.readouterr().err


@pytest.mark.parametrize("ignore", [(), ("re:.*gate_proj",)])
def test_quantized_head_and_partly_quantized_mlp_match_library(ignore, tmp_path):
    reference = load_reference_model(save_quantized_model(tmp_path, "W8A8", ignore))
    assert_matches_library(create_backend(tmp_path), reference)


@pytest.mark.parametrize("scheme", SCHEMES[:3])
def test_precision_changes_keep_quantized_weights(scheme, tmp_path):
    reference = load_reference_model(save_quantized_model(tmp_path, scheme))
    backend = create_backend(tmp_path, ModelConfig(dtype="float16-mixed"))
    backend.set_precision("float32")
    assert_matches_library(backend, reference)
    backend.set_precision("float16-mixed")
    assert all(output.log_positive < 0 for output in run_backend(backend, REQUESTS))
    torch.testing.assert_close(
        backend.checkpoint.model.state_dict(), reference.state_dict(), atol=0, rtol=0
    )


def test_loaded_16_bit_quantized_model_is_upcast(tmp_path):
    model = load_reference_model(save_quantized_model(tmp_path, "W4A16"), torch.bfloat16)
    backend = create_backend((model, make_tiny_tokenizer()))
    backend.set_precision("float32")
    outputs = run_backend(backend, REQUESTS)
    assert model.dtype == torch.bfloat16
    torch.nn.Module.float(model)
    for request, output in zip(REQUESTS, outputs, strict=True):
        assert_matches_reference(model, make_tiny_tokenizer(), request, output)


def save_quantization_config(directory, settings):
    save_tiny_model(directory, make_tiny_model())
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "compressed-tensors"}, "pip install compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "pip install"),
    ],
)
def test_quantization_error_names_missing_package(settings, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("yeasayer.backends.huggingface.quantization.find_spec", lambda _: None)
    save_quantization_config(tmp_path, settings)
    with expect_error("package", expected):
        run_backend(create_backend(tmp_path), REQUESTS)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "exl3"}, "exl3"),
        (
            {
                "config_groups": {
                    "a": {"input_activations": {"dynamic": True, "strategy": "tensor"}}
                }
            },
            "dynamic activation scale",
        ),
        (
            {"transform_config": {"config_groups": {"a": {"apply": [{"location": "input"}]}}}},
            "transform_config",
        ),
    ],
)
def test_unsupported_quantization_is_rejected(settings, expected, tmp_path):
    save_quantization_config(tmp_path, {"quant_method": "compressed-tensors"} | settings)
    with expect_error(expected, parameter="server"):
        create_backend(tmp_path)
