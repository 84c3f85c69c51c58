import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from yeasayer.tasks.reasoning_flow.corpus import ProofInstance
from yeasayer.tasks.reasoning_flow.foils import (
    FOIL_GENERATORS,
    generate_entity_swap_foils,
    generate_negation_foils,
    generate_quantifier_foils,
    generate_role_swap_foils,
)
from yeasayer.tasks.reasoning_flow.formulas import Proof

GUARDED_UNIVERSAL = "∀x(H(x)→J(x))"
RULE = "For every sailor x, if x pays, then x is moored."


def make_instance(conclusion, formula="A", premises=(RULE,), rule=GUARDED_UNIVERSAL):
    return ProofInstance("id", "structure", premises, conclusion, "", Proof((rule, formula), (0,)))


@pytest.mark.parametrize(
    ("formula", "conclusion", "foils"),
    [
        ("A", "The ferry is late.", ["The ferry is not late."]),
        ("A", "The ferry departs.", ["The ferry does not depart."]),
        ("A", "The ferries depart.", ["The ferries do not depart."]),
        ("A", "The ferry supplies salt.", ["The ferry does not supply salt."]),
        ("A", "The ferry won the cup.", ["The ferry did not win the cup."]),
        ("A", "The ferry has a mast.", ["The ferry does not have a mast."]),
        ("A", "The ferry may dock.", ["The ferry cannot dock."]),
        ("A", "A storm occurs.", ["No storm occurs."]),
        ("J(a)", "a owes rent.", ["a does not owe rent."]),
        ("∃xJ(x)", "Some sailor is moored.", ["No sailor is moored."]),
        ("∃xJ(x)", "There exists something that floats.", ["There exists nothing that floats."]),
        ("A∧B", "Fog forms and we depart.",
         ["Fog does not form and we depart.", "Fog forms and we do not depart."]),
        ("(A∨B)∧C", "It rains or it snows, and fog forms.",
         ["It rains or it snows, and fog does not form."]),
        # Negating a disjunct may leave the disjunction true.
        ("A∨B", "The ferry is late or the tide is low.", []),
        ("(A∧B)∨C", "Fog forms and the tide is low, or we depart.", []),
        ("∃x(J(x)∨A)", "Some sailor is moored or the tide is low.", []),
        ("A", "The ferry is not late.", []),
        ("A", "The ferry has reduced speed.", []),
        ("A", "The ferry zigzags.", []),
        ("A", "Her test scores improve.", []),
        ("A∧B", "Both gulls and terns are present.", []),
        ("A∧(B∨C)", "Bo has a score, and that score is high or low.", []),
        ("∃xJ(x)", "There exists a port—Oban—that is open.", []),
    ],
)  # fmt: skip
def test_negation_generates_expected_foils(formula, conclusion, foils):
    assert generate_negation_foils(make_instance(conclusion, formula)) == foils


@pytest.mark.parametrize(
    ("conclusion", "foils"),
    [
        ("There exists a sailor x who is moored.", ["Every sailor is moored."]),
        ("At least one sailor can land.", ["Every sailor can land."]),
        ("Someone is moored.", ["Everyone is moored."]),
        ("Some sailors are moored.", []),
        ("At least one sailor exists.", []),
        ("There exists a sailor whose boat is moored.", []),
        ("There exists a sailor who sings and whose boat is moored.", []),
    ],
)
def test_quantifier_generates_expected_foils(conclusion, foils):
    assert generate_quantifier_foils(make_instance(conclusion, "∃xJ(x)")) == foils


@pytest.mark.parametrize(
    "overrides",
    [
        {"premises": ("Every sailor is moored.",)},
        {"premises": ("For every x, if x is a sailor, then x is moored.",)},
        {"rule": "∀x(A→J(x))"},
    ],
)
def test_quantifier_generates_no_foil_when_universal_may_follow(overrides):
    assert (
        generate_quantifier_foils(make_instance("Some sailor is moored.", "∃xJ(x)", **overrides))
        == []
    )


@pytest.mark.parametrize(
    ("formula", "conclusion", "foils"),
    [
        ("A", "The tug follows the ferry.", ["The ferry follows the tug."]),
        ("A", "The tug must follow the ferries.", ["The ferries must follow the tug."]),
        ("A", "Mina visited the mayor.", ["The mayor visited Mina."]),
        ("A", "The tug follows the ferries.", []),
        ("A", "The tug meets the ferry.", []),
        ("A", "The tug passes the test.", []),
        ("A", "The tug follows the ferry to port.", []),
        ("A", "The board shows “Late.”", []),
        ("A∧B", "The tug follows the ferry and is late.", []),
    ],
)
def test_role_swap_generates_expected_foils(formula, conclusion, foils):
    assert generate_role_swap_foils(make_instance(conclusion, formula)) == foils


@pytest.mark.parametrize(
    ("premise", "foils"),
    [
        ("The bridge is old.", ["The bridge receives votes."]),
        ("The player is old.", []),
        ("The team is old.", []),
        ("The bill is put to a vote.", []),
        ("The bridges are old.", []),
    ],
)
def test_entity_swap_uses_only_subjects_that_cannot_corefer(premise, foils):
    assert (
        generate_entity_swap_foils(make_instance("Mina receives votes.", premises=(premise,)))
        == foils
    )


WORDS = [
    *("the", "a", "A", "Mina", "bridge", "tugs", "is", "can", "has", "follows", "rise", "won"),
    *("and", ",", "who", "some", "someone", "There exists", "at least one", "x", "(", "\\1", ""),
]
SENTENCES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map(
    lambda words: " ".join(" ".join(words).replace(" ,", ",").split()) + "."
)


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(SENTENCES, st.sampled_from(["A", "A∧B", "∃xJ(x)", "A∧∃xJ(x)"]), SENTENCES)
@example("Mina follows Mina.", "A", RULE)
@example("The bridge follows the bridge.", "A", RULE)
def test_foil_always_differs_from_conclusion(conclusion, formula, premise):
    for rule in FOIL_GENERATORS.values():
        for foil in rule(make_instance(conclusion, formula, (premise,))):
            assert foil.casefold() != conclusion.casefold()
