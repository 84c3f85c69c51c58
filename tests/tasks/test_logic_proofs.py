"""Verify the proof structures and the English text of every trial with z3."""

import random
import re
from functools import cache
from itertools import combinations, permutations

import pytest
import z3
from support.logic_parser import (
    PERSON,
    inflect_phrase,
    is_satisfiable,
    is_valid_inference,
    make_atom,
    parse_sentence,
    symbolize_sentences,
)

from yeasayer.tasks.logic import build_logic_task
from yeasayer.tasks.logic.english import EnglishRenderer
from yeasayer.tasks.logic.formulas import Atom, parse_formula
from yeasayer.tasks.logic.structures import load_structures
from yeasayer.tasks.logic.vocabulary import SORTS, choose_phrases, load_domain_pairs

STRUCTURES = load_structures()
parametrize_structures = pytest.mark.parametrize(
    "structure", STRUCTURES, ids=lambda structure: structure.name
)
OPERATORS = {
    "not": z3.Not,
    "and": z3.And,
    "or": z3.Or,
    "implies": z3.Implies,
    "iff": lambda left, right: left == right,
    "all": z3.ForAll,
    "some": z3.Exists,
}


def to_z3(formula, names=None):
    def make_constants(terms):
        return [z3.Const((names or {}).get(term, term), PERSON) for term in terms]

    if isinstance(formula, Atom):
        return make_atom(
            (names or {}).get(formula.symbol, formula.symbol), *make_constants(formula.terms)
        )
    bound = [make_constants(formula.variables)] if formula.variables else []
    return OPERATORS[formula.operator](*bound, *(to_z3(part, names) for part in formula.parts))


def find_used_lines(structure, number):
    cited_lines = structure.lines[number - 1].cited_lines
    return {number}.union(*(find_used_lines(structure, cited) for cited in cited_lines))


@parametrize_structures
def test_proof_step_follows_from_cited_lines_and_needs_all_of_them(structure):
    formulas = dict(enumerate((to_z3(line.formula) for line in structure.lines), start=1))
    assert 8 <= len(formulas) <= 16
    assert is_satisfiable(*map(to_z3, structure.premises))
    for number, line in enumerate(structure.lines, start=1):
        if line.cited_lines:
            assert max(line.cited_lines) < number
            cited = [formulas[earlier] for earlier in line.cited_lines]
            assert is_valid_inference(cited, formulas[number])
            for subset in combinations(cited, len(cited) - 1):
                assert not is_valid_inference(subset, formulas[number])
    unused_lines = set(formulas) - find_used_lines(structure, len(formulas))
    assert len(unused_lines) <= 1
    assert not any(structure.lines[number - 1].cited_lines for number in unused_lines)


def find_required_premises(structure):
    used = (
        structure.lines[number - 1] for number in find_used_lines(structure, len(structure.lines))
    )
    return [line.formula for line in used if not line.cited_lines]


def compute_signature(formulas):
    """Return the free symbols by arity, with -1 for names. Kinds and properties are equivalent."""
    symbols_by_arity = {arity: set() for arity in (-1, 0, 1, 2)}
    pending = list(formulas)
    while pending:
        formula = pending.pop()
        if isinstance(formula, Atom):
            symbols_by_arity[len(formula.terms)].add(formula.symbol)
            symbols_by_arity[-1].update(set(formula.terms) & set(SORTS["names"]))
        else:
            pending += formula.parts
    return [sorted(symbols) for symbols in symbols_by_arity.values()]


def is_isomorphic(first, second):
    """Return True if a renaming makes each premise of `first` equivalent to one of `second`."""
    first_signature, second_signature = compute_signature(first), compute_signature(second)
    if len(first) != len(second) or list(map(len, first_signature)) != list(
        map(len, second_signature)
    ):
        return False
    targets = [(to_z3(formula), compute_signature([formula])) for formula in second]

    def extend_mapping(remaining, names):
        if not remaining:
            return True
        formula, *rest = remaining
        return any(
            not is_satisfiable(to_z3(formula, extended_names) != target)
            and extend_mapping(rest, extended_names)
            for target, symbols in targets
            for extended_names in generate_renamings(compute_signature([formula]), symbols, names)
        )

    return extend_mapping(first, {})


def generate_renamings(sources, targets, names):
    """Yield every injective extension of `names` that maps each source list onto its targets."""
    if not sources:
        yield names
    elif len(sources[0]) == len(targets[0]):
        for order in permutations(targets[0]):
            extended_names = names | dict(zip(sources[0], order, strict=True))
            if names.items() <= extended_names.items() and len(set(extended_names.values())) == len(
                extended_names
            ):
                yield from generate_renamings(sources[1:], targets[1:], extended_names)


def test_structures_are_pairwise_non_isomorphic():
    assert len(STRUCTURES) == 30
    for first, second in combinations(STRUCTURES, 2):
        assert not is_isomorphic(find_required_premises(first), find_required_premises(second))


def test_is_isomorphic_detects_renamed_equivalent_premises():
    first = [parse_formula("K(a)"), parse_formula("all(x, K(x) -> A(x))")]
    assert is_isomorphic(first, [parse_formula("all(y, ~C(y) -> ~B(y))"), parse_formula("B(c)")])
    assert not is_isomorphic(first, [parse_formula("all(y, C(y) -> B(y))"), parse_formula("B(c)")])


@parametrize_structures
def test_sentence_has_single_parse_equivalent_to_formula(structure):
    phrases = choose_phrases(structure, load_domain_pairs()[0], random.Random(0))["hospital"]
    renderer = EnglishRenderer(phrases)
    for formula in [*structure.premises, structure.conclusion]:
        texts = [
            *(get_surface_form(symbol, phrases) for symbol in phrases),
            renderer.render_sentence(formula),
        ]
        *symbols, sentence = symbolize_sentences(texts, "hospital")
        (interpretation,) = parse_sentence(sentence, distinct=False)
        assert not is_satisfiable(
            interpretation != to_z3(formula, dict(zip(phrases, symbols, strict=True)))
        )


def get_surface_form(symbol, phrases):
    """Return the phrase of `symbol` as it appears in a sentence."""
    return inflect_phrase(phrases[symbol]) if symbol in "ABCDEFRST" else phrases[symbol]


def test_parse_sentence_returns_two_parses_when_ambiguous():
    (text,) = symbolize_sentences(
        ["Anna assists everyone who wears clogs and works nights."], "hospital"
    )
    assert len(parse_sentence(text, distinct=False)) == 2


def build_background_axioms(sentences):
    """Build the axioms that a reader may assume, although no premise states them."""
    symbols = sorted(set(re.findall(r"[nKR]\d+", " ".join(sentences))))
    names, kinds, relations = (
        [symbol for symbol in symbols if symbol[0] == letter] for letter in "nKR"
    )
    x, y = z3.Consts("x y", PERSON)
    return [
        *(
            z3.Const(first, PERSON) != z3.Const(second, PERSON)
            for first, second in combinations(names, 2)
        ),
        *(z3.Exists(x, make_atom(kind, x)) for kind in kinds),
        *(
            z3.Not(z3.Exists(x, make_atom(first, x) & make_atom(second, x)))
            for first, second in combinations(kinds, 2)
        ),
        *(
            z3.Not(z3.Exists([x, y], make_atom(relation, x, y) & make_atom(relation, y, x)))
            for relation in relations
        ),
    ]


@cache
def is_entailed(sentences, use_background_axioms):
    parses = [parse_sentence(sentence, distinct=use_background_axioms) for sentence in sentences]
    assert all(len(interpretations) == 1 for interpretations in parses), sentences
    *premises, candidate = (interpretations[0] for interpretations in parses)
    premises += build_background_axioms(sentences) if use_background_axioms else []
    assert is_satisfiable(*premises), sentences
    return is_valid_inference(premises, candidate)


@pytest.mark.parametrize("use_background_axioms", [False, True], ids=["literal", "background"])
@pytest.mark.parametrize("seed", [0, 1])
def test_label_is_provable_from_text(seed, use_background_axioms):
    for trial in build_logic_task(seed=seed, expanded=True).trials:
        premises = re.findall(r"^\d+\. (.*)$", trial.fields["context"], re.MULTILINE)
        sentences = symbolize_sentences(
            [*premises, trial.fields["candidate"]], trial.fields["domain"]
        )
        assert is_entailed(sentences, use_background_axioms) == trial.label, trial.id
