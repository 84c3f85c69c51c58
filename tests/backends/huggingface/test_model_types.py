"""Every causal and image-text model type matches plain transformers, or is refused with a cause.

A pass is a match, an expected failure is a refusal, and a skip is a type that cannot be shrunk
to a model that transformers runs on text.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.reference_model import render_reference_prompt, run_backend
from support.shrunk_models import make_shrunk_model
from support.tiny_models import make_tiny_config, make_tiny_tokenizer, save_tiny_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, Gemma3nConfig
from transformers.models.auto import modeling_auto

from yeasayer.backends.factory import create_backend
from yeasayer.backends.huggingface.architecture import get_hidden_state_shape
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import LAST_INPUT
from yeasayer.core.request import Request

# A type in both mappings is published as its image-text class.
AUTO_CLASSES = dict.fromkeys(
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM
) | dict.fromkeys(
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, AutoModelForImageTextToText
)
FAST_TYPES = ("mistral3", "qwen3_vl")
ANSWERS = Answers("Yes", "No", exact=True)
REPLY_LENGTH = 3
# The prompts have equal lengths, so that they share a batch.
REQUESTS = [
    Request(text, ANSWERS, states=True, max_new_tokens=REPLY_LENGTH)
    for text in ("Is 1 3 true?", "Is 7 2 true?")
]


@torch.inference_mode()
def assert_matches_plain_pass(model, tokenizer, request, output):
    prompt_ids = tokenizer.encode(
        render_reference_prompt(tokenizer, request), add_special_tokens=False
    )
    expected = model(input_ids=torch.tensor([prompt_ids]), output_hidden_states=True)
    logits = expected.logits[0, -1]
    positive, negative = logits[tokenizer.convert_tokens_to_ids(["Yes", "No"])].tolist()
    assert output.log_positive - output.log_negative == pytest.approx(positive - negative, abs=1e-3)
    states = output.arrays[LAST_INPUT]
    assert len(states) == get_hidden_state_shape(model.config)[0]
    for actual, layer in zip(states, expected.hidden_states, strict=True):
        if layer.ndim == 3 and layer.shape[-1] == len(actual):
            np.testing.assert_allclose(actual, layer[0, -1], atol=1e-3, rtol=1e-4)
    reply_ids = [int(logits.argmax())]
    while len(reply_ids) < REPLY_LENGTH:
        logits = model(input_ids=torch.tensor([prompt_ids + reply_ids])).logits
        reply_ids.append(int(logits[0, -1].argmax()))
    reply = tokenizer.decode(reply_ids)
    assert reply == output.text if output.text_cut else reply.startswith(output.text)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in FAST_TYPES else pytest.mark.slow)
        for name in sorted(AUTO_CLASSES)
    ],
)
def test_model_type_matches_plain_pass_or_is_refused(model_type, tmp_path_factory):
    model, errors = make_shrunk_model(model_type, AUTO_CLASSES[model_type])
    assert not (errors and model_type in FAST_TYPES)
    if model is None:
        pytest.skip(f"{model_type} cannot be shrunk: {errors[0]:.150}")
    tokenizer = make_tiny_tokenizer()
    model_directory = tmp_path_factory.mktemp(model_type)
    try:
        save_tiny_model(model_directory, model, tokenizer)
        backend = create_backend(model_directory, ModelConfig(device="cpu"))
        outputs = run_backend(backend, REQUESTS)
    except InputError as error:
        assert model_type not in FAST_TYPES
        if errors:
            pytest.skip(f"{model_type} is refused, and fails in transformers: {errors[0]:.150}")
        pytest.xfail(str(error))
    finally:
        (model_directory / "model.safetensors").unlink(missing_ok=True)
    assert not errors
    for request, output in zip(REQUESTS, outputs, strict=True):
        assert_matches_plain_pass(model, tokenizer, request, output)


def test_gemma3n_wrapper_runs_without_its_vision_tower(tmp_path, monkeypatch):
    text_config = make_tiny_config("gemma3n_text", vocab_size=520)
    config = Gemma3nConfig(
        text_config=text_config,
        vision_config={"hidden_size": 8, "vocab_offset": 512, "vocab_size": 4},
        audio_config={"hidden_size": 8, "vocab_offset": 516, "vocab_size": 4},
    )

    def build_submodel(config):
        is_text = config.model_type == "gemma3n_text"
        return AutoModel.from_config(config) if is_text else torch.nn.Linear(1, 1)

    with monkeypatch.context() as patch:
        # The real vision tower needs timm, which is not a dependency.
        patch.setattr(
            "transformers.models.gemma3n.modeling_gemma3n.AutoModel",
            SimpleNamespace(from_config=build_submodel),
        )
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config).eval()
    tokenizer = make_tiny_tokenizer()
    for checkpoint in (
        Checkpoint(save_tiny_model(tmp_path, model)),
        LoadedCheckpoint(model, tokenizer),
    ):
        backend = HuggingFaceBackend(checkpoint)
        for request, output in zip(REQUESTS, run_backend(backend, REQUESTS), strict=True):
            assert_matches_plain_pass(model, tokenizer, request, output)
        assert backend.uses_prefix_cache
