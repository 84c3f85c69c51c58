"""Assert on an error's class, parameters and values, and not on its prose."""

from contextlib import contextmanager

import pytest

from yeasayer.core.errors import InputError


@contextmanager
def expect_error(*values, parameter=None, error_class=InputError):
    """Expect an `error_class` whose message names `parameter` and contains each of `values`."""
    assert values or parameter or error_class is not InputError, "any InputError would match"
    with pytest.raises(error_class) as caught:
        yield caught
    message = str(caught.value)
    assert parameter is None or parameter in caught.value.parameters, message
    assert all(str(value) in message for value in values), message
