"""The domains, and the assignment of phrases to a structure's symbols."""

import random
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

from yeasayer.tasks.logic.formulas import get_free_symbols
from yeasayer.tasks.logic.structures import Structure

SORTS = {
    "propositions": "pqrstuv",
    "properties": "ABCDEF",
    "kinds": "KL",
    "relations": "RST",
    "names": "abc",
}
NAMES = (
    *("Alice", "Anna", "Ben", "David", "Emma", "Hannah", "James", "Kate"),
    *("Leo", "Maria", "Omar", "Paul", "Rosa", "Sam", "Sarah", "Tom"),
)

PhrasesBySort = Mapping[str, Sequence[str]]


@dataclass(frozen=True, slots=True)
class DomainPair:
    """Two related domains: the phrases common to both, and those specific to each."""

    shared: PhrasesBySort
    domains: Mapping[str, PhrasesBySort]


def load_domain_pairs() -> list[DomainPair]:
    tables = tomllib.loads((files(__package__) / "domains.toml").read_text(encoding="utf-8"))
    return [
        DomainPair(table["shared"] | {"names": NAMES}, table["domains"])
        for table in tables.values()
    ]


def choose_phrases(
    structure: Structure, pair: DomainPair, rng: random.Random
) -> dict[str, dict[str, str]]:
    """Assign phrases to symbols in each domain. Candidates get the same phrases in both."""
    premise_symbols = {
        symbol for premise in structure.premises for symbol in get_free_symbols(premise)
    }
    candidate_symbols = get_free_symbols(structure.conclusion).union(
        *(mirror.symbols for mirror in structure.mirrors)
    )
    assignments: dict[str, dict[str, str]] = {domain: {} for domain in pair.domains}
    for sort, letters in SORTS.items():
        candidate_letters = [letter for letter in letters if letter in candidate_symbols]
        other_letters = [
            letter for letter in letters if letter in premise_symbols - candidate_symbols
        ]
        shared_phrases = _shuffle_phrases(pair.shared[sort], rng)
        for domain, domain_phrases in pair.domains.items():
            available_phrases = (
                _shuffle_phrases(domain_phrases.get(sort, ()), rng)
                + shared_phrases[len(candidate_letters) :]
            )
            assignments[domain].update(
                zip(candidate_letters, shared_phrases[: len(candidate_letters)], strict=True)
            )
            assignments[domain].update(
                zip(other_letters, available_phrases[: len(other_letters)], strict=True)
            )
    return assignments


def _shuffle_phrases(phrases: Sequence[str], rng: random.Random) -> list[str]:
    return rng.sample(phrases, len(phrases))
