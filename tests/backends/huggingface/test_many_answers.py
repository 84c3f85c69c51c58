"""With more than two answers, local scores match plain forward passes."""

import numpy as np
import pytest
import torch
from support.reference_model import compute_answer_logprobs, render_reference_prompt, run_backend
from support.scripted_model import make_scripted_model
from support.tiny_models import make_tiny_model, make_tiny_tokenizer

from yeasayer.backends.huggingface import sequence
from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint
from yeasayer.backends.huggingface.scheduler import SchedulerConfig
from yeasayer.core.answers import Answers
from yeasayer.core.outputs import ANSWER, LAST_INPUT
from yeasayer.core.replies.position import VerdictPosition
from yeasayer.core.request import Request

TEXTS = ["Lima is in Peru.", "Lima is in Chad."]
SMALL_BATCHES = SchedulerConfig(
    max_num_batched_tokens=16, attention_block_size=6, kv_cache_size=140, max_num_seqs=3
)


def run_requests(source, requests):
    backend = HuggingFaceBackend(LoadedCheckpoint(*source), scheduler_config=SMALL_BATCHES)
    return run_backend(backend, requests)


def compute_expected(source, request, reply=""):
    prompt = render_reference_prompt(source[1], request) + reply
    prompt_ids = source[1].encode(prompt, add_special_tokens=False)
    return compute_answer_logprobs(*source, prompt_ids, request.answers)


@pytest.mark.parametrize(
    ("model_type", "answers"),
    [
        ("llama", Answers.from_words("is,is_a,is_b,No")),
        ("llama", Answers.from_words([str(level) for level in range(1, 101)], exact=True)),
        ("lfm2", Answers.from_words("1,2,10")),
        ("bloom", Answers.from_words("1,2,10")),
    ],
)
def test_scores_match_plain_passes(model_type, answers, monkeypatch):
    monkeypatch.setattr(sequence, "_MAX_SKIPPED_FRACTION", 1e-9)
    source = make_tiny_model(model_type), make_tiny_tokenizer()
    requests = [Request(text, answers, states=True, max_new_tokens=2) for text in TEXTS]
    for request, output in zip(requests, run_requests(source, requests), strict=True):
        expected = compute_expected(source, request)
        assert output.log_probabilities == pytest.approx(expected, abs=5e-4)
        assert output.log_positive is None
        assert output.arrays.keys() == {LAST_INPUT, ANSWER}


def test_skipped_branches_change_each_probability_by_at_most_documented_fraction():
    source = make_tiny_model(initializer_range=0.6), make_tiny_tokenizer()
    requests = [Request(text, Answers.from_words("is,is_a,is_b,No")) for text in TEXTS]
    actual = np.array([output.log_probabilities for output in run_requests(source, requests)])
    expected = np.array([compute_expected(source, request) for request in requests])
    errors = (np.exp(expected) - np.exp(actual)) / np.exp(expected).sum(axis=1, keepdims=True)
    assert np.isfinite(actual).all()
    assert abs(errors).max() <= 1e-3


@pytest.mark.parametrize(("script", "expected"), [(["1", "0"], "10"), (["1"], "1")])
def test_prefix_answer_excludes_probability_of_longer_answer(script, expected):
    source, answers = make_scripted_model(["\n", *script]), Answers.from_words("1,2,10")
    [output] = run_requests(source, [Request(TEXTS[0], answers, max_new_tokens=4)])
    probabilities = dict(zip(answers.words, np.exp(output.log_probabilities), strict=True))
    assert output.text == expected
    assert probabilities.pop(expected) > 0.99
    assert 0 < min(probabilities.values()) <= max(probabilities.values()) < 0.01


def test_scoring_skips_branch_when_its_probability_is_negligible(monkeypatch):
    model, tokenizer = source = make_tiny_model(), make_tiny_tokenizer()
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    model.lm_head.bias.data[tokenizer.encode(" ", add_special_tokens=False)] = -30
    continuations, advance = [], sequence.SequenceState.advance

    def record_step(state, output):
        continuations.append(tokenizer.decode(state.step.continuation_ids))
        advance(state, output)

    monkeypatch.setattr(sequence.SequenceState, "advance", record_step)
    request = Request(TEXTS[0], Answers.from_words("1,2,10"))
    [output] = run_requests(source, [request])
    assert [*filter(None, continuations)] == ["1"]
    assert output.log_probabilities == pytest.approx(compute_expected(source, request), abs=5e-4)


def test_scores_at_json_field_match_plain_passes():
    source = make_scripted_model(["\n", '{"score":', ("3", "4"), "}"])
    answers = Answers.from_words("1,2,3,4,5", exact=True, ordinal=True)
    request = Request(
        TEXTS[0], answers, max_new_tokens=8, verdict_position=VerdictPosition("score")
    )
    [output] = run_requests(source, [request])
    expected = compute_expected(source, request, '{"score":')
    assert output.log_probabilities == pytest.approx(expected, abs=5e-4)
    assert answers.parse(output.text) == np.argmax(expected)


def test_cache_key_depends_on_every_answer():
    backend = HuggingFaceBackend(LoadedCheckpoint(make_tiny_model(), make_tiny_tokenizer()))
    word_lists = ["a,b", "a,b,c", "a,b,d", "a,b,c,d", "a,b,d,c"]
    requests = [Request(TEXTS[0], Answers.from_words(words)) for words in word_lists]
    assert len({prepared.cache_key for prepared in backend.prepare_requests(requests)}) == 5
