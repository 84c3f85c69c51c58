import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yeasayer.commands.foils.rubric import (
    build_foil_request,
    find_rejection_reason,
    normalize_typography,
)
from yeasayer.tasks.reasoning_flow.corpus import ProofInstance
from yeasayer.tasks.reasoning_flow.formulas import Proof

CONCLUSION = "The old gate is open and the shop by the pier is closed."


def make_instance(conclusion=CONCLUSION, premises=("The bell rings.",)):
    return ProofInstance("id", "structure", premises, conclusion, "", Proof(("A", "B∧C"), (0,)))


@pytest.mark.parametrize(
    ("foil", "rejection_reason"),
    [
        ("The old gate is not open and the shop by the pier is closed.", None),
        ("The bell is open and the shop by the pier is closed.", None),
        ("The shop is open and the old gate by the pier is closed.", None),
        ("The old gate is closed and the shop by the pier is open.", None),
        (" . ", "empty"),
        ("the old gate is open, and the shop by the pier is closed", "unchanged"),
        ("The bell rings.", "repeats a premise"),
        ("The old gate is open.", "only shortened or reordered"),
        ("The gate is open and the shop by the pier is closed.", "only shortened or reordered"),
        ("The old gate is open or the shop by the pier is closed.", "only shortened or reordered"),
        ("The shop by the pier is closed and the old gate is open.", "only shortened or reordered"),
        ("The old gate is not open and the shop by the pier is not closed.", "not a single edit"),
        (f"{CONCLUSION} That is my edit of it.", "not a single edit"),
    ],
)
def test_find_rejection_reason_classifies_edits(foil, rejection_reason):
    assert find_rejection_reason(make_instance(), foil) == rejection_reason


def test_find_rejection_reason_counts_symbol_as_word():
    instance = make_instance("Its pH is < 7 and the blue paper turns red.")
    assert find_rejection_reason(instance, "Its pH is > 7 and the blue paper turns red.") is None
    assert (
        find_rejection_reason(instance, "Its pH is > 7 and the blue paper turns pink.")
        == "not a single edit"
    )


def test_find_rejection_reason_accepts_removed_negation():
    assert (
        find_rejection_reason(make_instance("The gate is not open."), "The gate is open.") is None
    )


WORD_LISTS = st.lists(st.sampled_from("abc"), min_size=1, max_size=9)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(WORD_LISTS, WORD_LISTS)
def test_find_rejection_reason_matches_exhaustive_edit_search(old_words, new_words):
    spans = [
        (start, end)
        for start in range(len(old_words) + 1)
        for end in range(start, min(start + 4, len(old_words)) + 1)
    ]
    is_replacement = any(
        new_words == old_words[:start] + new_words[start : start + size] + old_words[end:]
        for start, end in spans
        for size in range(5)
    )
    is_swap = any(
        new_words
        == old_words[:start]
        + old_words[second_start:second_end]
        + old_words[end:second_start]
        + old_words[start:end]
        + old_words[second_end:]
        for start, end in spans
        for second_start, second_end in spans
        if start < end <= second_start < second_end
    )
    rejection_reason = find_rejection_reason(
        make_instance(" ".join(old_words)), " ".join(new_words)
    )
    if rejection_reason is None:
        assert is_replacement or is_swap
    if rejection_reason == "not a single edit":
        assert not is_replacement


def test_normalize_typography_matches_conclusion():
    assert normalize_typography("  Bo's  cat is out", "Bo’s cat is in.") == "Bo’s cat is out."
    assert normalize_typography("Bo's cat is out.", "Bo's cat is in.") == "Bo's cat is out."


def test_foil_request_starts_with_rubric_and_valid_examples():
    request = build_foil_request(make_instance())
    assert request.examples == build_foil_request(make_instance("Another.")).examples
    assert "exactly one of these edits" in request.examples[0][0]
    for prompt, foil in request.examples:
        conclusion = prompt.split("Conclusion: ")[1].splitlines()[0]
        assert find_rejection_reason(make_instance(conclusion), foil) is None
