"""Requests that differ only in their answers cost one sequence, and keep their own outputs."""

from dataclasses import replace

import pytest
from support.reference_model import assert_matches_reference, run_backend
from support.tiny_models import make_tiny_model, make_tiny_tokenizer

from yeasayer.backends.huggingface.backend import HuggingFaceBackend
from yeasayer.backends.huggingface.checkpoint import LoadedCheckpoint
from yeasayer.core.answers import Answers
from yeasayer.core.request import Request

TEXT = "The capital of Peru is Lima."
FOLLOWERS = [
    Request(TEXT, answers)
    for answers in (Answers("Yes", "No", exact=True), Answers("no", "yes", exact=True), Answers())
]
LEADERS = {
    "reply": Request(TEXT, Answers(), max_new_tokens=3, states=True),
    "trie": Request(TEXT, Answers("1", "0")),
    "margin": Request(TEXT, Answers("A", "B", exact=True)),
}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("leader", LEADERS.values(), ids=LEADERS)
def test_followers_match_reference_and_add_no_token(model_type, leader):
    model, tokenizer = make_tiny_model(model_type), make_tiny_tokenizer()
    backend = HuggingFaceBackend(LoadedCheckpoint(model, tokenizer))
    run_backend(backend, [leader])  # The self-check runs first.
    token_counts = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: token_counts.append(inputs[0].numel())
    ):
        run_backend(backend, [leader])
        expected_counts, token_counts = token_counts, []
        requests = [*FOLLOWERS[:2], leader, FOLLOWERS[2]]
        outputs = run_backend(backend, requests)
    assert token_counts == expected_counts
    assert sum(prepared.token_count > 0 for prepared in backend.prepare_requests(requests)) == 1
    for request, output in zip(requests, outputs, strict=True):
        assert_matches_reference(model, tokenizer, request, output)


@pytest.mark.parametrize("changes", [{"prefill": "So"}, {"reasoning_tokens": 2}, {"system": "Hi"}])
def test_request_with_another_context_is_not_a_leader(changes):
    backend = HuggingFaceBackend(LoadedCheckpoint(make_tiny_model(), make_tiny_tokenizer()))
    [expected] = run_backend(backend, FOLLOWERS[:1])
    _, actual = run_backend(backend, [replace(LEADERS["reply"], **changes), FOLLOWERS[0]])
    assert actual.log_probabilities == pytest.approx(expected.log_probabilities, abs=1e-4)
