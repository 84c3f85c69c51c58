"""Prefills, samples, captures and steering match the reference model with simple hooks."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support.errors import expect_error
from support.reference_model import (
    compute_answer_logprobs,
    render_reference_prompt,
    run_backend,
    run_reference_forward,
)
from support.tiny_models import (
    list_model_type_params,
    make_answering_model,
    make_tiny_model,
    make_tiny_tokenizer,
)

from yeasayer.backends.huggingface.architecture import (
    PREFIX_CACHE_MODEL_TYPES,
    get_decoder_layers,
    get_head_shape,
)
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import HEADS, LAST_INPUT, LIKELIHOOD, LOGITS
from yeasayer.core.request import Request
from yeasayer.core.steering import ActivationEdit, Steering

TOKENIZER = make_tiny_tokenizer()
REQUEST = Request("The capital of Peru is Lima.", Answers("Yes", "No"))
VECTORS = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)


def run_model(model, requests, scheduler_config=None, tokenizer=TOKENIZER):
    return run_backend(
        HuggingFaceBackend(LoadedCheckpoint(model, tokenizer), scheduler_config=scheduler_config),
        requests,
    )


def encode_text(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False)


def get_output_projection(layer):
    suffixes = ("o_proj", "attn.c_proj", "attn.dense", "attention.dense")
    return next(module for name, module in layer.named_modules() if name.endswith(suffixes))


def compute_steered_reference(model, request, tokenizer=TOKENIZER):
    ids = tokenizer.encode(
        render_reference_prompt(tokenizer, request),
        add_special_tokens=tokenizer.chat_template is None,
    )

    def apply_edit(edit, values):
        if values.ndim == 4:  # Gemma 3n stacks its AltUp streams, the active one first.
            return (torch.stack([*apply_edit(edit, values[0]), *values[1:]]),)
        steered = values[:, len(ids) - 1 :]
        projection = 0 if edit.read is None else (steered @ torch.tensor(edit.read))[..., None]
        steered = steered + torch.tensor(edit.write) * (edit.bias + projection)
        return (torch.cat([values[:, : len(ids) - 1], steered], dim=1),)

    with ExitStack() as hooks:
        for edit in request.steering.edits if request.steering else ():
            module = [*get_decoder_layers(model), model.get_output_embeddings()][edit.layer]
            module = get_output_projection(module) if edit.site == "heads" else module
            hooks.enter_context(
                module.register_forward_pre_hook(
                    lambda _, inputs, edit=edit: apply_edit(edit, inputs[0]) + inputs[1:]
                )
            )
        return compute_answer_logprobs(model, tokenizer, ids, request.answers)


STEERINGS = [
    None,
    *(Steering((ActivationEdit("state", layer, VECTORS[0]),)) for layer in range(4)),
    Steering((ActivationEdit("state", 2, VECTORS[0], VECTORS[1] / 9, -0.5),)),
    Steering(
        (ActivationEdit("heads", 1, VECTORS[0]), ActivationEdit("heads", 2, VECTORS[1], bias=2))
    ),
]


@pytest.mark.parametrize(
    "model_type",
    list_model_type_params(
        {"llama", "gpt2", "phi", "qwen3_moe", "gemma2", "gemma4", "lfm2_moe"},
        PREFIX_CACHE_MODEL_TYPES,
    ),
)
@pytest.mark.parametrize("scheduler_config", [None, SchedulerConfig(5, 3, 200, 4)])
def test_steering_matches_reference(model_type, scheduler_config):
    model = make_tiny_model(model_type)
    requests = [
        replace(REQUEST, answers=answers, steering=steering)
        for answers in (REQUEST.answers, Answers("1", "0"))
        for steering in (STEERINGS if get_head_shape(model.config) else STEERINGS[:-1])
    ]
    outputs = run_model(model, requests, scheduler_config)
    assert len({round(output.log_positive, 3) for output in outputs}) == len(outputs)
    for request, output in zip(requests, outputs, strict=True):
        expected = compute_steered_reference(model, request)
        assert [output.log_positive, output.log_negative] == pytest.approx(expected, abs=1e-3)


def test_scheduler_does_not_reuse_steered_token_for_longer_prompt():
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer(None)
    requests = [
        replace(REQUEST, text="a\n", steering=STEERINGS[2]),
        replace(REQUEST, text="a\nb\n"),
    ]
    for request, output in zip(requests, run_model(model, requests, None, tokenizer), strict=True):
        expected = compute_steered_reference(model, request, tokenizer)[0]
        assert output.log_positive == pytest.approx(expected, abs=1e-3)


def test_steering_computes_layers_below_edit_once():
    model = make_tiny_model()
    backend = HuggingFaceBackend(LoadedCheckpoint(model, TOKENIZER))
    run_backend(backend, [REQUEST])
    row_counts = []
    for layer in get_decoder_layers(model)[:2]:
        layer.mlp.down_proj.register_forward_hook(
            lambda _, inputs, __: row_counts.append(inputs[0].shape[1])
        )
    steerings = [
        Steering((ActivationEdit("state", 1, VECTORS[0], bias=bias),)) for bias in range(9)
    ]
    run_backend(backend, [replace(REQUEST, steering=steering) for steering in steerings])
    length = len(encode_text(render_reference_prompt(TOKENIZER, REQUEST)))
    assert row_counts == [length, length + 8]


@pytest.mark.parametrize(
    ("model_type", "edit", "values"),
    [
        ("bloom", ActivationEdit("state", 1, VECTORS[0]), ["'bloom'"]),
        ("lfm2", ActivationEdit("heads", 1, VECTORS[0]), ["'lfm2'", "attention heads"]),
        ("llama", ActivationEdit("heads", 3, VECTORS[0]), ["'heads'", "3", "0 to 2"]),
        ("llama", ActivationEdit("state", 1, VECTORS[0, :5]), ["(5,)", "(32,)"]),
    ],
)
def test_backend_raises_when_edit_does_not_match_model(model_type, edit, values):
    with expect_error(*values):
        run_model(make_tiny_model(model_type), [replace(REQUEST, steering=Steering((edit,)))])


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gemma4", "gemma3n_text"])
def test_backend_raises_when_layers_have_different_heads(model_type):
    with expect_error(repr(model_type), "attention heads"):
        run_model(make_tiny_model(model_type), [replace(REQUEST, captures=(HEADS,))])


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2", "gemma3"])
def test_captured_heads_and_logits_match_reference(model_type):
    model = make_tiny_model(model_type)
    [output, other_output] = run_model(model, [replace(REQUEST, captures=(HEADS, LOGITS)), REQUEST])
    heads = []
    for layer in get_decoder_layers(model):
        get_output_projection(layer).register_forward_pre_hook(
            lambda _, inputs: heads.append(inputs[0][0, -1])
        )
    logprobs, _ = run_reference_forward(
        model, encode_text(render_reference_prompt(TOKENIZER, REQUEST))
    )
    np.testing.assert_allclose(output.arrays[HEADS], torch.stack(heads), atol=1e-4)
    actual = torch.tensor(output.arrays[LOGITS][0]).log_softmax(-1)
    np.testing.assert_allclose(actual, logprobs, atol=1e-4)
    assert not other_output.arrays


@pytest.mark.parametrize("model_type", ["llama", "lfm2", "bloom"])
def test_prefill_moves_last_input_and_counts_in_likelihood(model_type):
    model = make_tiny_model(model_type)
    request = replace(
        REQUEST, prefill="It is", captures=(LIKELIHOOD,), states=True, max_new_tokens=2, stop=("?",)
    )
    [output] = run_model(model, [request])
    ids, token_logprobs = encode_text(render_reference_prompt(TOKENIZER, request)), []
    states = run_reference_forward(model, ids + encode_text("It is"))[1]
    for token in [*encode_text("It is"), None, None]:
        logprobs = run_reference_forward(model, ids)[0]
        ids.append(int(logprobs.argmax()) if token is None else token)
        token_logprobs.append(float(logprobs[ids[-1]]))
    np.testing.assert_allclose(output.arrays[LAST_INPUT], states, atol=1e-3)
    assert output.arrays[LIKELIHOOD][0] == pytest.approx(
        [sum(token_logprobs), min(token_logprobs), len(token_logprobs)], 1e-4
    )


def test_prefill_encodes_control_tokens_as_text():
    backend = HuggingFaceBackend(LoadedCheckpoint(make_tiny_model(), TOKENIZER))
    [tokenized] = backend._processor.tokenize_requests([replace(REQUEST, prefill="x<|end|>")], {})
    assert TOKENIZER.decode(tokenized.prefill_ids) == "x<|end|>"
    assert TOKENIZER.eos_token_id not in tokenized.prefill_ids


def test_sampling_follows_model_distribution_at_any_batch_size():
    words = ("Yes", "No", "safe")
    model = make_answering_model(words=words)
    requests = [
        replace(REQUEST, temperature=0.5, sample=index, max_new_tokens=1) for index in range(600)
    ]
    texts = [output.text for output in run_model(model, requests)]
    logprobs, _ = run_reference_forward(
        model, encode_text(render_reference_prompt(TOKENIZER, REQUEST))
    )
    probabilities = (logprobs[[encode_text(word)[0] for word in words]].double() / 0.5).softmax(-1)
    counts = Counter(texts)
    assert chisquare([counts[word] for word in words], 600 * probabilities.numpy()).pvalue > 0.01
    rebatched = run_model(model, requests[:20], SchedulerConfig(7, 4, 100, 3))
    assert [output.text for output in rebatched] == texts[:20]
