"""Hypothesis strategies that corrupt valid inputs, and the contract of every fuzzed parser."""

import copy
import json
import os
import signal
from contextlib import contextmanager

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from yeasayer.core.errors import InputError

# In linear time, the longest input takes well under a second.
_CPU_TIMEOUT_SECONDS = 10

fuzz_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "20")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)

# Strings with a special meaning to a parser, to polars, or to Unicode.
SPECIAL_TEXTS = [
    *("", " ", "\n", "\r", "\t", "\x00", "\ud83d", "\ufeff", "\u2028", "İ", "ß", "²", "٣", "😀"),
    *('"', "'", ",", ";", "|", "\\", "{", "}", "{{", "{a}", "[", "(", ")", "*", "^.*$", "^($", "."),
    *("0", "1", "-1", "1,5", "50%", "1e999", "-inf", "nan", "-9999", "1e308", "yes", "no", "true"),
    *("id", "label", "group", "text", "margin", "context", "candidate", "family", "index", "reply"),
]
SPECIAL_VALUES = [None, True, False, 0, 1, -1, 2, 0.5, 1e308, -1e308, 10**400, [], {}, [[]], [{}]]
SPECIAL_VALUES += [float("nan"), float("inf"), float("-inf")]
texts = st.lists(st.sampled_from(SPECIAL_TEXTS), min_size=1, max_size=3).map("".join) | st.text()
values = st.sampled_from(SPECIAL_VALUES) | texts


@contextmanager
def allow_input_error():
    """Suppress an InputError with a readable message. Other exceptions and timeouts fail."""

    def raise_timeout(*_):
        raise AssertionError(f"Timed out after {_CPU_TIMEOUT_SECONDS} s of CPU time.")

    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TIMEOUT_SECONDS)
    try:
        yield
    except InputError as error:
        if not 0 < len(str(error)) < 5000:
            raise AssertionError(
                f"The message has {len(str(error))} characters; expected 1 to 4,999."
            ) from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


@st.composite
def splice_randomly(draw, original, fragments=texts):
    """Delete, repeat or replace up to three slices of a str or bytes value."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(original)))
        end = start + draw(st.sampled_from([0, 1, 2, 5, 12, len(original)]))
        replacement = draw(fragments | st.sampled_from([original[:0], original[start:end] * 2]))
        original = original[:start] + replacement + original[end:]
    return original


@st.composite
def mutate_json(draw, original, fragments=texts):
    """Remove, rename, repeat, wrap, edit or replace up to three nodes of a JSON value."""
    root = [copy.deepcopy(original)]
    for _ in range(draw(st.integers(1, 3))):
        locations = [*_iterate_locations(root)]
        container, key = locations[draw(st.integers(0, len(locations) - 1))]
        old_value = container[key]
        mutation = draw(st.sampled_from(["edit", "replace", "remove", "move", "wrap", "copy"]))
        if mutation == "edit" and isinstance(old_value, str):
            container[key] = draw(splice_randomly(old_value, fragments))
        elif mutation == "remove" and container is not root:
            del container[key]
        elif mutation == "move" and isinstance(container, dict):
            container[draw(texts)] = container.pop(key)
        elif mutation == "move" and container is not root:
            container.append(copy.deepcopy(old_value))
        elif mutation == "wrap":
            container[key] = draw(st.sampled_from([[old_value], {"a": old_value}]))
        elif mutation == "copy":
            source_container, source_key = locations[draw(st.integers(0, len(locations) - 1))]
            container[key] = copy.deepcopy(source_container[source_key])
        else:
            container[key] = copy.deepcopy(draw(values))
    return root[0]


def generate_replacements(original):
    """Yield copies of a JSON value with each node in turn replaced by each special value."""
    for index in range(len([*_iterate_locations(original)])):
        for special_value in (*SPECIAL_VALUES, "", "\ud83d", "x"):
            container, key = [*_iterate_locations(mutant := copy.deepcopy(original))][index]
            container[key] = special_value
            yield mutant


def _iterate_locations(value):
    if isinstance(value, dict | list):
        # Long lists of numbers would receive most of the mutations.
        for key in value if isinstance(value, dict) else range(min(len(value), 8)):
            yield from _iterate_locations(value[key])
            yield value, key


def encode_text(text):
    return text.encode(errors="surrogatepass")


def encode_json_lines(records):
    return "\n".join(map(json.dumps, records if isinstance(records, list) else [records])).encode()
