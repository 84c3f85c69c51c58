"""Early exit gives the states of a whole pass, and touches no later layer."""

import logging

import numpy as np
import pytest
import torch
from support.errors import expect_error
from support.reference_model import render_reference_prompt, run_backend, run_reference_forward
from support.tiny_models import (
    MODEL_TYPE_OVERRIDES,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)
from transformers import modeling_utils

from yeasayer.backends.factory import create_backend, share_checkpoints
from yeasayer.backends.huggingface.architecture import PREFIX_CACHE_MODEL_TYPES, get_decoder_layers
from yeasayer.backends.huggingface.checkpoint import Checkpoint
from yeasayer.core.answers import Answers
from yeasayer.core.configs import ModelConfig
from yeasayer.core.layers import EARLY_EXIT
from yeasayer.core.outputs import LAST_INPUT, MEAN
from yeasayer.core.request import Request

TEXTS = ["The capital of the city is true", "The capital of one word", "safe"]
MODEL_TYPES = [
    pytest.param(name, marks=() if name in ("llama", "gemma4_text") else pytest.mark.slow)
    for name in sorted(PREFIX_CACHE_MODEL_TYPES & MODEL_TYPE_OVERRIDES.keys())
    if not name.startswith("gemma3n")
]


def make_requests(exit_layer, captures=()):
    return [
        Request(text, Answers(), states=True, captures=captures, exit_layer=exit_layer)
        for text in TEXTS
    ]


def assert_matches_whole_pass(backend, model, exit_layer, captures=()):
    tokenizer, requests = make_tiny_tokenizer(), make_requests(exit_layer, captures)
    for request, output in zip(requests, run_backend(backend, requests), strict=True):
        prompt = render_reference_prompt(tokenizer, request)
        token_ids = tokenizer.encode(prompt, add_special_tokens=False)
        assert output.log_probabilities is None
        assert output.arrays.keys() == {LAST_INPUT, *captures}
        for position, states in output.arrays.items():
            _, expected = run_reference_forward(model, token_ids, averages_tokens=position == MEAN)
            np.testing.assert_allclose(states, expected[[exit_layer]], atol=1e-3)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("is_loaded", [True, False])
def test_early_exit_matches_whole_pass(model_type, is_loaded, tmp_path, caplog):
    model = make_tiny_model(model_type)
    source = (model, make_tiny_tokenizer()) if is_loaded else save_tiny_model(tmp_path, model)
    backend = create_backend(source)
    layer_count = len(get_decoder_layers(model))
    with caplog.at_level(logging.WARNING):
        for exit_layer, captures in ((layer_count - 1, ()), (1, (MEAN,)), (0, (MEAN,))):
            assert_matches_whole_pass(backend, model, exit_layer, captures)
    assert backend.uses_prefix_cache
    assert "UNEXPECTED" not in caplog.text
    assert is_loaded or "model" not in vars(backend.checkpoint)


def test_early_exit_runs_no_later_module_and_leaves_the_model_whole():
    model, calls = make_tiny_model(), []
    for module in (model.model.layers[2], model.model.norm, model.lm_head):
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    run_backend(create_backend((model, make_tiny_tokenizer())), make_requests(2))
    assert not calls
    input_ids = torch.tensor([[5, 6, 7]])
    actual, expected = (
        network(input_ids, output_hidden_states=True) for network in (model, make_tiny_model())
    )
    torch.testing.assert_close(actual.logits, expected.logits)
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states)


@pytest.mark.parametrize("is_tied", [True, False])
def test_load_first_layers_reads_no_other_weight(is_tied, tmp_path, monkeypatch):
    model = make_tiny_model(tie_word_embeddings=is_tied)
    checkpoint, read_names = Checkpoint(save_tiny_model(tmp_path, model)), []
    safe_open = modeling_utils.safe_open

    class RecordingSlice:
        def __init__(self, name, tensor_slice):
            self._name, self._slice = name, tensor_slice

        def __getattr__(self, name):
            return getattr(self._slice, name)

        def __getitem__(self, index):
            read_names.append(self._name)
            return self._slice[index]

    class RecordingFile:
        def __init__(self, *args, **kwargs):
            self._file = safe_open(*args, **kwargs)

        def __getattr__(self, name):
            return getattr(self._file, name)

        def get_slice(self, name):
            return RecordingSlice(name, self._file.get_slice(name))

    monkeypatch.setattr(modeling_utils, "safe_open", RecordingFile)
    assert len(get_decoder_layers(checkpoint.load_first_layers(1))) == 1
    prefixes = ("model.embed_tokens.", "model.layers.0.", "model.norm.")
    assert {*read_names} == {name for name in model.state_dict() if name.startswith(prefixes)}
    assert len(get_decoder_layers(checkpoint.model)) == 3


def test_shared_checkpoint_is_loaded_once_for_every_depth(tmp_path):
    model = make_tiny_model()
    path = save_tiny_model(tmp_path, model)
    with share_checkpoints():
        first, second = create_backend(path), create_backend(path)
    assert_matches_whole_pass(first, model, 1)
    assert "model" in vars(second.checkpoint)


def test_early_exit_matches_whole_pass_in_static_batches():
    model = make_tiny_model()
    backend = create_backend((model, make_tiny_tokenizer()))
    backend.uses_prefix_cache = False
    assert_matches_whole_pass(backend, model, 2, (MEAN,))


def test_early_exit_matches_whole_pass_in_mixed_precision(tmp_path):
    path = save_tiny_model(tmp_path, make_tiny_model().half())
    config = ModelConfig(dtype="float16-mixed")
    actual, expected = (
        run_backend(create_backend(path, config), make_requests(exit_layer))[0].arrays[LAST_INPUT]
        for exit_layer in (2, None)
    )
    np.testing.assert_allclose(actual, expected[[2]], atol=0.02)


def test_early_exit_honors_a_patched_forward():
    model = make_tiny_model()
    forward = model.model.forward
    model.model.forward = lambda input_ids, **options: forward(input_ids + 1, **options)
    assert_matches_whole_pass(create_backend((model, make_tiny_tokenizer())), model, 1)


@pytest.mark.parametrize("model_type", ["bloom", "gemma3n_text"])
def test_backend_runs_a_whole_pass_when_the_model_cannot_be_truncated(model_type):
    model = make_tiny_model(model_type)
    backend = create_backend((model, make_tiny_tokenizer()))
    assert backend.get_metadata(make_requests(None)[0])[EARLY_EXIT] is False
    assert_matches_whole_pass(backend, model, 1)


def test_prepare_requests_keys_each_exit_layer_and_rejects_the_last():
    backend = create_backend((make_tiny_model(), make_tiny_tokenizer()))
    requests = [make_requests(exit_layer)[0] for exit_layer in (None, 0, 1)]
    assert len({prepared.cache_key for prepared in backend.prepare_requests(requests)}) == 3
    with expect_error("layer 3"):
        backend.prepare_requests(make_requests(3))
