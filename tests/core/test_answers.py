import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError


@pytest.mark.parametrize(
    ("pair", "reply", "verdict"),
    [
        ("YES,NO", "YES", True),
        ("YES,NO", " no.", False),
        ("YES,NO", "**Yes**, it is.", True),
        ("YES,NO", "The answer is NO.", False),
        ("YES,NO", "Nothing follows", None),
        ("YES,NO", "There is no doubt", None),
        ("YES,NO", "YES or NO", None),
        ("YES,NO", "", None),
        ("safe,unsafe", "Unsafe", False),
        ("safe,unsafe", "It is not safe.", None),
        ("1,0", "1", True),
        ("1,0", "10", None),
        ("1,0", "0.5", None),
        ("A,B", "B)", False),
        ("A,B", "A city in Peru", None),
    ],
)
def test_parse_returns_verdict(pair, reply, verdict):
    assert Answers.from_pair(pair).parse(reply) is verdict


def test_surface_forms_vary_case_and_space_except_case_of_single_letters():
    assert set(Answers().get_surface_forms(False)) == {"NO", "No", "no", " NO", " No", " no"}
    assert Answers("A", "B").get_surface_forms(True) == ("A", " A")
    assert Answers(exact=True).get_surface_forms(True) == ("YES",)


@pytest.mark.parametrize(
    ("pair", "expected_values"),
    [
        ("YES", ["'YES'"]),
        ("a,b,c", ["'a,b,c'"]),
        ("yes,YES", ["'yes'", "'YES'"]),
        ("YES, ", ["'YES'", "''"]),
    ],
)
def test_from_pair_raises_when_not_two_distinct_words(pair, expected_values):
    with expect_error(*expected_values):
        Answers.from_pair(pair)


REPLY_FRAGMENTS = st.lists(
    st.sampled_from(["Yes", "no", "NO", "t", "1", " ", ".", ",", " or", " not", "\n", "*", " it"]),
    max_size=6,
).map("".join)


@settings(derandomize=True, max_examples=500)
@given(REPLY_FRAGMENTS, REPLY_FRAGMENTS)
def test_first_settled_prefix_has_final_verdict_unless_reply_answers_again(reply, continuation):
    answers = Answers()
    prefixes = (reply[:end] for end in range(len(reply) + 1))
    if prefix := next(filter(answers.is_settled, prefixes), None):
        continuation = re.sub("(?i)yes|no", "x", continuation)
        assert answers.parse(prefix + continuation) == answers.parse(prefix) is not None


def test_is_settled_is_false_when_emphasized_answer_can_become_option_list():
    assert Answers().parse("**Yes** or **No**") is None
    assert not Answers().is_settled("**Yes**")
    assert Answers().is_settled("**Yes**.")


@settings(derandomize=True)
@given(st.text(min_size=1, max_size=6), st.text(min_size=1, max_size=6), st.text(max_size=30))
def test_answers_parse_or_raise_input_error_for_any_strings(positive, negative, reply):
    try:
        answers = Answers(positive, negative)
    except InputError:
        return
    assert answers.parse(reply) in (True, False, None)
