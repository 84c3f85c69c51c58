"""More than two answers, from a top-k list, from exact scores and from the decisions API."""

import math

import numpy as np
import pytest
from support.errors import expect_error
from support.mock_kinds import END_TOKEN, VERDICT, KindServer
from support.mock_server import MockServer, compute_true_margin
from support.server_backend import create_server_backend, make_request, run_single_request

from yeasayer.backends.top_k import score_top_logprobs
from yeasayer.core.answers import Answers
from yeasayer.core.replies.position import VerdictPosition

SENTIMENTS = Answers.from_words("positive,neutral,negative", exact=True)
SCALE = Answers.from_words([str(level) for level in range(1, 11)], ordinal=True)


def convert_to_logprobs(**probabilities):
    return [(token, math.log(value)) for token, value in probabilities.items()]


def test_unlisted_class_is_upper_bound():
    tokens = convert_to_logprobs(negative=0.6, positive=0.3, other=0.01)
    with MockServer(tokens=lambda _: tokens) as server:
        output = run_single_request(server, make_request(answers=SENTIMENTS, max_new_tokens=1))
    assert np.exp(output.log_probabilities) == pytest.approx([0.3, 0.01, 0.6])
    assert output.bound_mask == (False, True, False)


def test_shared_token_bounds_only_classes_that_it_begins():
    tokens = convert_to_logprobs(positive=0.5, ne=0.3, negative=0.1, other=0.01)
    output = score_top_logprobs(tokens, SENTIMENTS, text=None)
    assert np.exp(output.log_probabilities) == pytest.approx([0.5, 0.31, 0.4])
    assert output.bound_mask == (False, True, True)


@pytest.mark.parametrize(
    ("words", "ordinal", "expected"),
    [("refund,card_fee,card_arrival", False, "legend"), ("1,5,10", True, "one digit")],
)
def test_answers_are_rejected_when_first_token_is_shared(words, ordinal, expected):
    request = make_request(answers=Answers.from_words(words, ordinal=ordinal))
    with MockServer() as server, expect_error("common prefix", expected):
        create_server_backend(server).prepare_requests([request])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_exact_logprobs_replace_bound_of_unlisted_class(kind):
    request = make_request(answers=Answers.from_words("q,YES,NO", exact=True))
    with KindServer(kind, reply=(VERDICT,)) as server:
        output = run_single_request(server, request)
    values = output.log_probabilities
    assert not any(output.bound_mask)
    assert values[0] == pytest.approx(-500)
    assert values[1] - values[2] == pytest.approx(compute_true_margin(request.text))


class ScaleServer(KindServer):
    """A server whose `reply` ends in 10, as two tokens that are both uncertain."""

    def _compute_distribution(self, prompt, index):
        offset = index - self.reply.index("1")
        if offset not in (0, 1):
            return super()._compute_distribution(prompt, index)
        probabilities = [{"1": 0.5, "9": 0.3, "2": 0.1}, {"0": 0.8, END_TOKEN: 0.2}][offset]
        return convert_to_logprobs(**probabilities)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("marker", ["", "Score:"])
def test_exact_logprobs_divide_shared_token_between_one_and_ten(kind, marker):
    position = VerdictPosition.from_options(None, marker or None)
    request = make_request(answers=SCALE, verdict_position=position, max_new_tokens=12)
    with ScaleServer(kind, reply=(*marker, "1", "0")) as server:
        output = run_single_request(server, request)
    assert np.exp(output.log_probabilities) == pytest.approx([0.1, 0.1, *[0] * 6, 0.3, 0.4])
    assert not any(output.bound_mask)
    assert output.text == f"{marker}10"


@pytest.mark.parametrize("fault", [{"has_exact_scores": False}, {"score_shift": -1}])
def test_scale_is_rejected_when_server_cannot_score_token_ids(fault):
    with ScaleServer("vllm", reply=("1", "0"), **fault) as server, expect_error("one digit"):
        run_single_request(server, make_request(answers=SCALE))


@pytest.mark.parametrize("kind", ["compatible", "sglang"])
def test_decision_gives_probability_of_each_choice(kind):
    request = make_request(answers=Answers.from_words("yes,no,no idea"), system="Pick one.")
    with KindServer(kind) as server:
        output = run_single_request(server, request, server_kind="decisions")
    first = 1 / (1 + math.exp(-compute_true_margin(request.text)))
    assert np.exp(output.log_probabilities) == pytest.approx([first, *[(1 - first) / 2] * 2])


def test_cache_key_depends_on_every_answer():
    requests = [
        make_request(answers=Answers.from_words(words)) for words in ("A,B", "A,B,C", "A,B,D")
    ]
    with MockServer() as server:
        prepared_requests = create_server_backend(server).prepare_requests(requests)
    assert len({prepared.cache_key for prepared in prepared_requests}) == 3
