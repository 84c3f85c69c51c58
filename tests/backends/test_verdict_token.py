"""Aligning a reply with its tokens, and scoring the token that decides its verdict."""

import json
import math
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.backends.openai_api.responses import OpenAIResponse
from yeasayer.backends.verdict_token import (
    GeneratedToken,
    UnscorableVerdictError,
    locate_verdict,
    score_verdict,
)
from yeasayer.core.answers import Answers
from yeasayer.core.replies.position import VerdictPosition

FIELD = VerdictPosition("verdict")
BOOLEANS = Answers("true", "false")


def make_tokens(*texts):
    return [GeneratedToken(text, [(text, -0.1), ("w", -5.0)]) for text in texts]


@given(
    reason=st.text('aé€😀 "{}:\\\n', max_size=12),
    cuts=st.sets(st.integers(1, 80)),
    has_bytes=st.booleans(),
    has_reasoning=st.booleans(),
)
@example(reason=":é", cuts={14}, has_bytes=False, has_reasoning=True)
def test_locate_verdict_matches_byte_offset(reason, cuts, has_bytes, has_reasoning):
    text = json.dumps({"reason": reason, "verdict": True}, ensure_ascii=False)
    encoded = text.encode()
    bounds = sorted({0, len(encoded), *(cut for cut in cuts if cut < len(encoded))})
    reasoning = [b"<think>", encoded, b"</think>"] if has_reasoning else []
    pieces = [*reasoning, *(encoded[start:end] for start, end in pairwise(bounds)), b"<|im_end|>"]
    content = [
        {"token": piece.decode(errors="replace"), "bytes": [*piece] if has_bytes else None}
        for piece in pieces
    ]
    choice = {"message": {"content": text}, "logprobs": {"content": content}}
    tokens = OpenAIResponse.model_validate({"choices": [choice]}).to_completion().parse_tokens()

    index, _ = locate_verdict(text, tokens, FIELD, BOOLEANS)
    offset = encoded.rindex(b"true")
    assert index == len(reasoning) + sum(bound <= offset for bound in bounds) - 1


@pytest.mark.parametrize(
    ("prefix", "top_probabilities"),
    [
        ('{"verdict', {'":true': 0.6, '":false': 0.2, "false": 0.1}),
        ('{"verdict":', {" true": 0.5, "true": 0.1, " false": 0.1, "false": 0.1}),
        ('{"verdict":', {"▁true": 0.6, "▁false": 0.2}),
    ],
)
def test_score_verdict_counts_only_alternatives_that_continue_reply(prefix, top_probabilities):
    top_logprobs = [(token, math.log(value)) for token, value in top_probabilities.items()]
    token = GeneratedToken(top_logprobs[0][0], top_logprobs)
    text = f"{prefix}{token.text}}}".replace("▁", " ")
    output = score_verdict(text, [*make_tokens(prefix), token, *make_tokens("}")], FIELD, BOOLEANS)
    assert output.log_positive - output.log_negative == pytest.approx(math.log(3))


def test_locate_verdict_ignores_answer_inside_end_token():
    tokens = make_tokens("\n", "e", "<|im_end|>")
    assert locate_verdict("e", tokens, VerdictPosition(), Answers("e", "f")) == (1, "")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (make_tokens("\n", "", "是"), "ASCII"),
        ([GeneratedToken("是", [("", -0.1)], is_listed=False)], "ASCII"),
        (make_tokens("token_id:1"), "'是'"),
    ],
)
def test_score_verdict_rejects_tokens_that_do_not_show_decision(tokens, expected):
    with expect_error(expected, error_class=UnscorableVerdictError):
        score_verdict("是", tokens, VerdictPosition(), Answers("是", "否"))
