"""Errors name keywords in Python and flags on the command line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yeasayer.core.errors import InputError, use_flag_names


@pytest.mark.parametrize(
    ("message", "expected", "parameters"),
    [
        ("--max-new-tokens is -1.", "`max_new_tokens` is -1.", {"max_new_tokens"}),
        ("Use --format completion.", "Use `format='completion'`.", {"format"}),
        ("Add --shots 4 or --no-states.", "Add `shots=4` or `states=False`.", {"shots", "states"}),
        ("Try --answers YES,NO.", "Try `answers='YES,NO'`.", {"answers"}),
        ("The row's text is '--out'.", "The row's text is '--out'.", set()),
        ("Run `ray start --head`.", "Run `ray start --head`.", set()),
    ],
)
def test_input_error_names_keywords_except_on_the_command_line(message, expected, parameters):
    error = InputError(message)
    assert (str(error), error.parameters) == (expected, parameters)
    assert InputError(f"Wrapped: {error}").parameters == parameters
    with use_flag_names():
        assert str(error) == message


@given(st.text(st.sampled_from("ab -\n")))
def test_input_error_keeps_quoted_values(text):
    assert repr(text) in str(InputError(f"--label is {text!r}."))
