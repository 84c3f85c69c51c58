"""Locating and detecting the verdict position in the text of a reply."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.errors import expect_error

from yeasayer.core.answers import Answers
from yeasayer.core.replies.detection import build_skipping_prefill, detect_verdict_position
from yeasayer.core.replies.json_paths import format_field_path, parse_field_path
from yeasayer.core.replies.position import (
    VerdictPosition,
    classify_verdict,
    find_verdict_offset,
    find_verdict_token,
    is_verdict_settled,
)

ANSWERS = Answers()
BODY = VerdictPosition()
OPEN_BODY = VerdictPosition(starts_in_thinking=True)
FIELD = VerdictPosition(field="verdict")
MARKER = VerdictPosition(marker="Verdict:")
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
# "^" precedes the verdict.
REPLIES = [
    (BODY, "\n\n^YES"),
    (BODY, "<think>NO?</think>\n\n^YES."),
    (BODY, f"{ANALYSIS}NO?{FINAL}^YES"),
    (BODY, "<|channel|>final<|message|>^NO"),
    (BODY, "<|START_THINKING|>NO<|END_THINKING|><|START_RESPONSE|>^YES<|END_RESPONSE|>"),
    (BODY, "analysisWe say NO.assistantfinal^YES"),
    (BODY, "<think>YES"),
    (OPEN_BODY, "NO, or not\n</think>\n^YES"),
    (OPEN_BODY, "YES"),
    (FIELD, r'{"reason": "a \"verdict\": \"NO\" }", "verdict": "^YES"}'),
    (FIELD, '{"items": [{"verdict": "NO"}], "verdict":^true}'),
    (FIELD, '<think>{"verdict": "NO"}</think>It\'s {this}:\n```json\n{"verdict": " ^YES"}```'),
    (FIELD, "{'reason': \"it's\", 'verdict': '^NO'}"),
    (FIELD, '{"reason": "verdict", "verdict": "'),
    (VerdictPosition(field="runs[1].ok"), '{"runs": [{"ok": "NO"}, {"ok": "^YES"}]}'),
    (VerdictPosition(field="runs.1"), '{"runs": ["NO", "^YES"]}'),
    (MARKER, "My Verdict: follows.\n**Verdict:** ^YES\n\nQ: next\nVerdict: NO"),
    (MARKER, "One might say Verdict: NO, but it holds. Verdict: ^yes"),
    (MARKER, "Verdict: YES or NO is the format.\nVerdict: ^NO"),
    (MARKER, "Verdict: nothing"),
]


@pytest.mark.parametrize(("position", "marked_text"), REPLIES)
def test_every_prefix_gives_the_final_offset_or_none(position, marked_text):
    text = marked_text.replace("^", "")
    expected = marked_text.index("^") if "^" in marked_text else None
    assert find_verdict_offset(text, position, ANSWERS) == expected
    for end in range(len(text) + 1):
        offset = find_verdict_offset(text[:end], position, ANSWERS, is_complete=False)
        assert offset in (None, expected), text[:end]
        if is_verdict_settled(text[:end], position, ANSWERS):
            actual = classify_verdict(text[:end], position, ANSWERS)
            assert actual == classify_verdict(text, position, ANSWERS)


KEYS = st.sampled_from(["verdict", "a.b", "é", "x"])
DOCUMENTS = st.recursive(
    st.text("\"\\{}[]:,'verdict \n") | st.booleans() | st.integers() | st.none(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=8,
)


@given(st.lists(KEYS | st.integers(0, 2), max_size=3), DOCUMENTS, st.sampled_from([None, 2]))
def test_field_is_found_at_its_path_in_any_document(keys, sibling, indent):
    document, path = "YES", ["verdict", *keys]
    for key in reversed(path):
        document = (
            [*[sibling] * key, document] if isinstance(key, int) else {"y": sibling, key: document}
        )
    text = json.dumps(document, indent=indent)
    field = format_field_path(tuple(map(str, path)))
    assert parse_field_path(field) == tuple(map(str, path))
    assert find_verdict_offset(text, VerdictPosition(field=field), ANSWERS) == text.index("YES")


@pytest.mark.parametrize(
    "unit", ['{"a":', '{"a":1}', "Verdict: YES ", "<think>", "<|a|> ", "[ ", "'"]
)
def test_search_time_is_linear(unit):
    text = "x" * (unit == "Verdict: YES ") + unit * 20_000
    start = time.process_time()
    for position in (BODY, FIELD, MARKER):
        find_verdict_offset(text, position, ANSWERS)
    assert time.process_time() - start < 2


def test_deciding_token_may_start_before_the_verdict():
    assert find_verdict_token(['{"', "verdict", '":true', "}"], FIELD, ANSWERS) == (2, '":')
    assert find_verdict_token(['{"verdict":', "", ' "', "NO"], FIELD, ANSWERS) == (3, "")


@pytest.mark.parametrize(
    ("value", "expected"),
    [("1}", "positive"), ("1.0}", "positive"), ("0.05}", "neither"), ("10}", "neither")],
)
def test_field_value_must_be_a_whole_answer(value, expected):
    assert classify_verdict(f'{{"verdict": {value}', FIELD, Answers("1", "0")) == expected


@pytest.mark.parametrize("field", ["", "a..b", "a[x]", ".a", "a." * 40 + "a"])
def test_invalid_field_is_refused(field):
    with expect_error("verdict_field"):
        VerdictPosition(field=field)


@pytest.mark.parametrize(
    ("text", "wording", "expected"),
    [
        ("YES\nVerdict: YES", "", None),
        (" YES", "", None),
        ("The statement is true, so yes.", "Answer YES or NO.", None),
        (" It is.\n\nQ: Is ice hot?\nAnswer: NO", "Q: \nAnswer:", None),
        ('{"clear": "YES", "polite": "NO"}', "", None),
        ("\nYES", "", BODY),
        ("<think>NO</think>It is true.", "", BODY),
        ("Hm.</think>YES", "", OPEN_BODY),
        ('{"reason": "No", "clear": "NO", "verdict": "YES"}', "", FIELD),
        ("It holds.\nVerdict: YES", "", MARKER),
        (
            "It holds.\nSupported: YES",
            'End with "Supported: YES".',
            VerdictPosition(marker="Supported:"),
        ),
    ],
)
def test_detects_position(text, wording, expected):
    assert detect_verdict_position([text, text, "?"], ANSWERS, wording=wording) == expected


@pytest.mark.parametrize(
    ("position", "text", "expected"),
    [
        (BODY, "<think>\nHm.\n</think>\n\nYES", "<think>\n</think>\n\n"),
        (OPEN_BODY, "Hm.</think>YES", "</think>"),
        (BODY, f"{ANALYSIS}Hm.{FINAL}YES", ANALYSIS + FINAL),
        (BODY, "\nYES", None),
        (FIELD, '```json\n{"why": "Hm.", "verdict": "YES"}', '```json\n{"verdict":'),
        (FIELD, '{"verdict": "YES", "why": "Hm."}', None),
        (
            VerdictPosition(field="a[1].b"),
            '{"a": [{"b": "NO it is"}, {"b": "NO"}]}',
            '{"a": [null, {"b":',
        ),
        (MARKER, "Hm.\nVerdict: YES", "Verdict:"),
    ],
)
def test_skipping_prefill_has_no_reasoning(position, text, expected):
    assert build_skipping_prefill(text, position, ANSWERS) == expected
