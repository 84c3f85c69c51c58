"""A loaded model is hashed and checked once, and again after any edit."""

import hashlib
import json
from functools import wraps
from unittest import mock

import numpy as np
import pytest
import torch
from support.tiny_models import make_tiny_model, make_tiny_tokenizer

import yeasayer
from yeasayer.backends.huggingface import backend, digest_cache, loaded_model
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint

TOKENIZER = make_tiny_tokenizer()
ROWS = [{"claim": f"Claim {index}", "label": index % 2} for index in range(4)]


@pytest.fixture(autouse=True)
def _cache_small_digests(monkeypatch, tmp_path):
    monkeypatch.setattr(digest_cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digest_cache, "user_cache_path", lambda _: tmp_path / "cache")


def collect_margins(model, out=None):
    options = {"controls": False, "max_new_tokens": 0, "repairs": "margins", "progress": False}
    return yeasayer.collect((model, TOKENIZER), ROWS, out=out, **options).outputs.margins


def test_revision_is_the_sha256_of_the_weights_with_and_without_a_cached_digest():
    model = make_tiny_model()
    settings = {key: value for key, value in model.config.to_dict().items() if key[0] != "_"}
    content = json.dumps(settings, sort_keys=True, default=str).encode()
    content += json.dumps(TOKENIZER.get_vocab(), sort_keys=True).encode()
    for name, tensor in model.state_dict().items():
        content += name.encode() + tensor.numpy().tobytes()
    expected = f"weights:{hashlib.sha256(content).hexdigest()}"
    read_counts = []
    for _ in range(2):
        with mock.patch.object(loaded_model, "_get_bytes", wraps=loaded_model._get_bytes) as read:
            assert LoadedCheckpoint(model, TOKENIZER).revision == expected
        read_counts.append(read.call_count / len(model.state_dict()))
    assert read_counts == [2, 1]


def edit_through_numpy(model):
    model.model.norm.weight.detach().numpy()[0] += 3


def swap_two_values(model):
    weight = model.model.layers[0].mlp.down_proj.weight.data
    weight[[0, 1]] = weight[[1, 0]]


def replace_forward(model):
    forward = model.model.norm.forward
    model.model.norm.forward = wraps(forward)(lambda states: 2 * forward(states))


EDITS = {
    "data": lambda model: model.model.norm.weight.data.mul_(2),
    "numpy": edit_through_numpy,
    "permutation": swap_two_values,
    "hook": lambda model: model.model.norm.register_forward_hook(lambda *args: 2 * args[-1]),
    "pre-hook": lambda model: model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, inputs: (2 * inputs[0],)
    ),
    "forward": replace_forward,
}


@pytest.mark.parametrize("edit_model", EDITS.values(), ids=EDITS)
def test_edit_invalidates_cached_outputs_and_the_self_check(edit_model, tmp_path):
    model = make_tiny_model()
    with mock.patch.object(
        backend, "verify_prefix_cache", wraps=backend.verify_prefix_cache
    ) as verify:
        original = collect_margins(model, tmp_path / "run")
        collect_margins(model)
        assert verify.call_count == 1
        edit_model(model)
        actual = collect_margins(model, tmp_path / "run")
        assert verify.call_count == 2
    assert np.abs(actual - original).max() > 1e-4
    np.testing.assert_allclose(actual, collect_margins(model), atol=1e-6)


def test_outputs_follow_the_state_of_a_hook(tmp_path):
    model, scale = make_tiny_model(), torch.ones(1)
    original = collect_margins(model, tmp_path / "run")
    with model.model.norm.register_forward_hook(lambda *args: scale * args[-1]):
        np.testing.assert_allclose(collect_margins(model, tmp_path / "run"), original, atol=1e-6)
        scale += 1
        assert np.abs(collect_margins(model, tmp_path / "run") - original).max() > 1e-4
    assert not loaded_model.has_custom_hooks(model)


def test_config_or_vocabulary_edit_changes_the_revision():
    model = make_tiny_model()
    revision = LoadedCheckpoint(model, TOKENIZER).revision
    (tokenizer := make_tiny_tokenizer()).add_tokens(["<new>"])
    assert LoadedCheckpoint(model, tokenizer).revision != revision
    model.config.num_hidden_layers -= 1
    assert LoadedCheckpoint(model, TOKENIZER).revision != revision


def test_hooks_of_transformers_and_accelerate_are_not_custom():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module

    model = make_tiny_model()
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    add_hook_to_module(model.model.norm, AlignDevicesHook("cpu"))
    assert not loaded_model.has_custom_hooks(model)
    remove_hook_from_module(model.model.norm)
    assert not loaded_model.has_custom_hooks(model)
