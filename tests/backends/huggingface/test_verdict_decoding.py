"""Local outputs at a verdict position match plain forward passes over the same tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.reference_model import (
    compute_answer_logprobs,
    decode_greedily,
    render_reference_prompt,
    run_backend,
    run_reference_forward,
)
from support.scripted_model import make_scripted_model
from support.tiny_models import CHAT_TEMPLATE
from transformers import AutoModelForCausalLM

from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import ANSWER, LAST_INPUT
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.core.request import Request

TEXTS = ["Lima is in Peru.", "Lima is in Chad.", "Is this statement true?", "No city"]
FIELD = VerdictPosition(field="verdict")
BOOLEANS = Answers("true", "false", exact=True)
JSON_START = ["\n", '{"why": "', 'é, \\"verdict\\": false', '", "verdict']
SMALL_BATCHES = SchedulerConfig(
    max_num_batched_tokens=16, attention_block_size=6, kv_cache_size=140, max_num_seqs=3
)


def run_requests(model, tokenizer, position, answers, **fields):
    fields = {"max_new_tokens": 12, "states": True, "verdict_position": position} | fields
    requests = [Request(text, answers, **fields) for text in TEXTS]
    backend = HuggingFaceBackend(LoadedCheckpoint(model, tokenizer), scheduler_config=SMALL_BATCHES)
    return zip(requests, run_backend(backend, requests), strict=True)


def get_reference_ids(model, tokenizer, request):
    prompt = render_reference_prompt(tokenizer, request) + request.prefill
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    return prompt_ids, decode_greedily(model, tokenizer, prompt_ids, request.max_new_tokens)


def measure_error(model, tokenizer, output, prompt_ids, reply_ids, answers):
    """Check the states, and return the largest error of the log-probabilities and the margin."""
    token_ids = prompt_ids + reply_ids[: output.verdict_tokens + 1]
    for name, ids in ((LAST_INPUT, token_ids[:-1]), (ANSWER, token_ids)):
        expected_states = run_reference_forward(model, ids)[1]
        np.testing.assert_allclose(output.arrays[name], expected_states, atol=1e-3, rtol=1e-5)
    expected = compute_answer_logprobs(model, tokenizer, token_ids[:-1], answers)
    errors = np.subtract([output.log_positive, output.log_negative], expected)
    return max(*abs(errors), abs(errors[0] - errors[1]))


@pytest.mark.parametrize("model_type", ["llama", "lfm2", "bloom"])
@pytest.mark.parametrize(
    ("script", "position", "answers", "scored_answers", "index"),
    [
        ([*JSON_START, '": "', ("yes", "no"), '"}'], FIELD, Answers(), Answers(), 4),
        (
            [*JSON_START, ('":true', '":false'), "}"],
            FIELD,
            BOOLEANS,
            Answers('":true', '":false', exact=True),
            3,
        ),
        (
            ["\n", "My Verdict: is due.", "\nVerdict:", (" Yes", " No")],
            VerdictPosition(marker="Verdict:"),
            Answers(),
            Answers(),
            2,
        ),
        (
            ["\n", "<think>", "NO", "</think>", "\t", ("Yes", "No")],
            VerdictPosition(),
            Answers(),
            Answers(),
            4,
        ),
    ],
)
def test_outputs_match_reference(model_type, script, position, answers, scored_answers, index):
    model, tokenizer = make_scripted_model(script, model_type)
    margins = []
    for request, output in run_requests(model, tokenizer, position, answers):
        prompt_ids, reply_ids = get_reference_ids(model, tokenizer, request)
        assert (output.verdict_tokens, output.text) == (index, tokenizer.decode(reply_ids))
        assert measure_error(model, tokenizer, output, prompt_ids, reply_ids, scored_answers) < 1e-3
        assert np.exp(output.log_positive) + np.exp(output.log_negative) > 0.9
        margins.append(output.log_positive - output.log_negative)
    assert np.ptp(margins) > 1e-2


def test_scoring_starts_at_the_token_that_excludes_the_other_answer():
    script = [*JSON_START, '":', "true", "}"]
    model, tokenizer = make_scripted_model(script, extra_tokens=['":false'])
    for request, output in run_requests(model, tokenizer, FIELD, BOOLEANS):
        prompt_ids, reply_ids = get_reference_ids(model, tokenizer, request)
        logprobs = run_reference_forward(model, prompt_ids + reply_ids[:3])[0]
        assert output.verdict_tokens == 3
        expected = float(logprobs[tokenizer.convert_tokens_to_ids('":false')])
        # The rest is the path through the generated `":`.
        after_colon = compute_answer_logprobs(
            model, tokenizer, prompt_ids + reply_ids[:4], BOOLEANS
        )
        path_logprobs = float(logprobs[reply_ids[3]]) + np.array(after_colon)
        assert output.log_positive == pytest.approx(path_logprobs[0], abs=1e-3)
        assert output.log_negative == pytest.approx(
            np.logaddexp(expected, path_logprobs[1]), abs=1e-3
        )


def test_prefill_is_part_of_the_reply_but_not_of_its_token_count():
    script = [*JSON_START, '":', ' "', ("yes", "no"), '"}']
    model, tokenizer = make_scripted_model(script)
    for request, output in run_requests(model, tokenizer, FIELD, Answers(), prefill='{"verdict":'):
        assert output.verdict_tokens == 1
        assert output.text in ('{"verdict": "yes"}', '{"verdict": "no"}')
        ids = get_reference_ids(model, tokenizer, request)
        assert measure_error(model, tokenizer, output, *ids, Answers()) < 1e-3


@pytest.mark.parametrize(("max_new_tokens", "is_cut"), [(2, True), (12, False)])
def test_reply_without_a_verdict_has_no_margin(max_new_tokens, is_cut):
    model, tokenizer = make_scripted_model(JSON_START)
    for _, output in run_requests(model, tokenizer, FIELD, BOOLEANS, max_new_tokens=max_new_tokens):
        assert (output.verdict_missing, output.text_cut) == (True, is_cut)
        assert (output.log_positive, output.arrays) == (None, {})


HARMONY_FINAL = "<|channel|>final<|message|>"
COHERE_EMPTY = "<|START_THINKING|><|END_THINKING|>"


@pytest.mark.parametrize(
    ("prompt_end", "opened", "closing", "skipped"),
    [
        (
            "<|start|>assistant",
            "<|start|>assistant<|channel|>analysis<|message|>",
            f"<|end|><|start|>assistant{HARMONY_FINAL}",
            f"<|start|>assistant{HARMONY_FINAL}",
        ),
        (
            "<|CHATBOT_TOKEN|>",
            "<|CHATBOT_TOKEN|><|START_THINKING|>",
            "<|END_THINKING|><|START_RESPONSE|>",
            "<|CHATBOT_TOKEN|><|START_RESPONSE|>",
        ),
        (
            COHERE_EMPTY,
            "<|START_THINKING|>",
            "<|END_THINKING|><|START_RESPONSE|>",
            f"{COHERE_EMPTY}<|START_RESPONSE|>",
        ),
        ("<think>\n", "<think>\n", "</think>\n\n", "<think>\n</think>\n\n"),
    ],
)
def test_reasoning_turn_is_well_formed(prompt_end, opened, closing, skipped):
    tokens = ["<|channel|>", "<|message|>", "<|START_THINKING|>", "<|END_THINKING|>"]
    tokens += ["<|CHATBOT_TOKEN|>", "<|START_RESPONSE|>"]
    template = CHAT_TEMPLATE.partition("{% if add")[0] + "{{ %r }}" % prompt_end  # noqa: UP031
    backend = HuggingFaceBackend(
        LoadedCheckpoint(*make_scripted_model(["\n"], template=template, extra_tokens=tokens))
    )
    request = Request("Q", Answers())
    reasoning, direct = (
        prepared.tokenized
        for prepared in backend.prepare_requests(
            [replace(request, reasoning_tokens=4), replace(request, skips_thinking=True)]
        )
    )
    decode = backend.checkpoint.tokenizer.decode
    assert decode(reasoning.prompt.tolist()).endswith(f"Q<|end|>\n{opened}")
    assert decode(reasoning.reasoning.suffix_ids) == closing
    assert reasoning.reasoning.end_id == reasoning.reasoning.suffix_ids[0]
    assert decode(direct.prompt.tolist()).endswith(f"Q<|end|>\n{skipped}")


@pytest.mark.slow
def test_pretrained_json_verdict_matches_reference():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = Checkpoint(name, device="cpu", dtype="float32")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = checkpoint.tokenizer
    template = (
        "Reply in JSON with a reason and a verdict.\n\nStatement: Ice is hot.\n"
        '{"reason": "Ice is frozen water.", "verdict": "no"}\n\nStatement: Cats are animals.\n'
        '{"reason": "Cats are mammals.", "verdict": "yes"}\n\nStatement: '
    )
    statements = ["Paris is in France.", "Dogs can fly.", "Snow is black.", "Fish live in water."]
    requests = [
        Request(template + text, Answers(), max_new_tokens=40, states=True, verdict_position=FIELD)
        for text in statements
    ]
    errors = []
    outputs = run_backend(HuggingFaceBackend(checkpoint), requests)
    for request, output in zip(requests, outputs, strict=True):
        if not output.verdict_missing:
            request = replace(request, max_new_tokens=output.verdict_tokens + 1)
            prompt_ids, reply_ids = get_reference_ids(model, tokenizer, request)
            assert tokenizer.decode(reply_ids[:-1]).endswith('.", "verdict": "')
            errors.append(measure_error(model, tokenizer, output, prompt_ids, reply_ids, Answers()))
    print(f"Largest error in {len(errors)} replies: {max(errors):.1e}")
    assert len(errors) >= 2
    assert max(errors) < 1e-3
