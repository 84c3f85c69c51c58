import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.backends.top_k import score_top_logprobs
from yeasayer.core.answers import Answers

YES_NO = Answers()
VOCABULARY = [
    *YES_NO.get_surface_forms(True),
    *YES_NO.get_surface_forms(False),
    *(f"w{index}" for index in range(12)),
]


def score_probabilities(pairs, answers=YES_NO):
    return score_top_logprobs(
        [(token, math.log(probability)) for token, probability in pairs], answers, text=None
    )


def approximate_probabilities(output):
    return pytest.approx((math.exp(output.log_positive), math.exp(output.log_negative)))


def test_scoring_sums_surface_forms_and_duplicate_tokens():
    output = score_probabilities(
        [("YES", 0.3), ("NO", 0.25), ("YES", 0.2), (" yes", 0.1), ("Not", 0.05)]
    )
    assert approximate_probabilities(output) == (0.6, 0.25)
    assert output.top_token == "YES"


def test_scoring_ignores_other_surface_forms_when_exact():
    assert approximate_probabilities(
        score_probabilities([("Yes", 0.5), ("YES", 0.2), ("NO", 0.1)], Answers(exact=True))
    ) == (0.2, 0.1)


def test_scoring_uses_first_token_of_multi_token_answer():
    top_tokens = [("Y", 0.4), ("NO", 0.2), ("No", 0.1), ("N", 0.1), ("Yes", 0.1)]
    assert approximate_probabilities(score_probabilities(top_tokens)) == (0.5, 0.3)


def test_scoring_does_not_match_pronoun_as_answer_prefix():
    output = score_probabilities(
        [("I", 0.8), ("Correct", 0.1), ("w", 0.001)], Answers("Correct", "Incorrect")
    )
    assert output.negative_is_bound
    assert output.log_negative < output.log_positive


@pytest.mark.parametrize("sentinel", [-9999.0, -3.4028234663852886e38, -math.inf, math.nan])
def test_scoring_treats_sentinel_as_missing(sentinel):
    top_tokens = [("YES", -0.1), ("w", -3.0), ("x", -9.0)]
    output = score_top_logprobs([*top_tokens, ("NO", sentinel)], YES_NO, text=None)
    assert output == score_top_logprobs(top_tokens, YES_NO, text=None)
    assert output.negative_is_bound
    assert output.log_negative == pytest.approx(-9.0 + math.log(6))


def test_clipped_logprob_is_a_bound_that_outranks_exact_margins():
    output = score_top_logprobs([("NO", 0.0), ("YES", -100.0)], YES_NO, text=None)
    assert (output.positive_is_bound, output.negative_is_bound) == (True, False)
    assert output.log_positive == pytest.approx(-100 + math.log(6))


@pytest.mark.parametrize("mark", ["▁", "Ġ"])
def test_scoring_decodes_vocabulary_space_marks(mark):
    assert approximate_probabilities(
        score_probabilities([(f"{mark}YES", 0.6), (f"{mark}no", 0.3)])
    ) == (0.6, 0.3)


def test_bound_ignores_rare_sampled_token_listed_first():
    output = score_probabilities([("rare", 1e-9), ("YES", 0.5), ("w", 0.01)])
    assert approximate_probabilities(output) == (0.5, 0.06)


def test_scoring_returns_bounds_when_space_begins_both_answers():
    output = score_probabilities([(" ", 0.9), ("1", 0.05), ("0", 0.01)], Answers("1", "0"))
    assert output.positive_is_bound
    assert output.negative_is_bound
    assert math.exp(output.log_negative) >= 0.91


@pytest.mark.parametrize("top_tokens", [[], [("YES", -9999.0)], [("YES", 21.5), ("NO", 19.0)]])
def test_scoring_rejects_list_without_logprobs(top_tokens):
    with expect_error("top_logprobs=20"):
        score_top_logprobs(top_tokens, YES_NO, text=None)


@pytest.mark.parametrize("pair", [("Option A", "Option B"), ("safe", "safe-ish"), ("1", "10")])
def test_scoring_rejects_answers_with_common_prefix(pair):
    with expect_error(*map(repr, pair), parameter="answers"):
        score_probabilities([("w", 0.5)], Answers(*pair))


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, len(VOCABULARY)))
def test_scoring_bounds_contain_true_probabilities(seed, top_k):
    weights = np.exp(np.random.default_rng(seed).normal(0, 3, len(VOCABULARY)))
    probabilities = dict(zip(VOCABULARY, weights / weights.sum(), strict=True))
    top_tokens = sorted(probabilities.items(), key=lambda pair: -pair[1])[:top_k]
    output = score_probabilities(top_tokens)
    for verdict, value, is_bound in (
        (True, output.log_positive, output.positive_is_bound),
        (False, output.log_negative, output.negative_is_bound),
    ):
        surface_forms = YES_NO.get_surface_forms(verdict)
        listed_probability = sum(
            probability for token, probability in top_tokens if token in surface_forms
        )
        assert is_bound == (listed_probability == 0)
        if is_bound:
            assert (
                sum(probabilities[surface_form] for surface_form in surface_forms)
                <= math.exp(value)
                <= 1
            )
        else:
            assert math.exp(value) == pytest.approx(listed_probability)
