import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.commands.qa.analysis.grading import find_answer_span, grade_reply, normalize_words


def extract_answer(question, reply):
    span = find_answer_span(question, reply)
    return span and reply[slice(*span)]


@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        ("What is the capital of Mexico?", " Mexico City.", "Mexico City"),
        ("What is the capital of Peru?", "The capital of Peru is **Lima**. It is big.", "Lima"),
        ("Who wrote the novel Emma?", "Jane Austen is the one who wrote Emma.", "Jane Austen"),
        ("Who wrote The Hobbit?", "J. R. R. Tolkien (1937)", "J. R. R. Tolkien"),
        ("Which film won?", "Stand by Me", "Stand by Me"),
        ("What is 4 minus 9?", "4 - 9 = -5", "-5"),
        ("What is 1 over 2?", ".5", ".5"),
        ("When?", "The answer is July 4, 1776", "July 4, 1776"),
        ("Who?", "I don't know.", None),
        ("How?", "Here are the steps:", None),
        ("Who?", " ... ", None),
    ],
)
def test_find_answer_span_needs_only_question_and_reply(question, reply, answer):
    assert extract_answer(question, reply) == answer


@pytest.mark.parametrize(
    ("reply", "alias", "grades"),
    [
        ("the BOGOTA.", "Bogotá", (True, True)),
        ("H₂O", "H2O", (True, True)),
        ("1,024", "1024", (True, True)),
        ("9", "Nine", (True, True)),
        ("A", "a", (True, True)),
        ("Paris, France", "Paris", (False, True)),
        ("Austen", "Jane Austen", (False, True)),
        ("Emily Brontë", "Charlotte Brontë", (False, False)),
        ("-5", "5", (False, False)),
        (".5", "5", (False, False)),
        ("3.5", "35", (False, False)),
        ("142", "42", (False, False)),
        ("C#", "C", (False, False)),
        ("84 minus 42 is 41", "42", (False, False)),
        ("किला", "कुल", (False, False)),
    ],
)
def test_grade_reply_returns_strict_and_lenient_grades(reply, alias, grades):
    question = "What is 84 minus 42?"
    assert grade_reply(question, reply, extract_answer(question, reply), ["other", alias]) == grades


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["is", "the", "x", "5", ".", " ", "(", "=", "-", "é", "*", ":"])))
def test_extracted_answer_is_correct_when_used_as_alias(parts):
    reply = "".join(parts)
    if (answer := extract_answer("What is x?", reply)) is not None:
        assert normalize_words(answer)
        assert grade_reply("What is x?", reply, answer, [answer]) == (True, True)
