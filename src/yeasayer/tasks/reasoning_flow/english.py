"""A minimal parser that finds the verb of a simple clause, or returns None if it is uncertain."""

import re
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

VerbForm = Literal["auxiliary", "base", "singular", "past"]

_WORDS = tomllib.loads((files(__package__) / "words.toml").read_text(encoding="utf-8"))
ASYMMETRIC_VERBS = frozenset(_WORDS["one_way_verbs"].split())
ENTITY_KINDS: dict[str, str] = {
    noun: kind for kind, nouns in _WORDS["kinds"].items() for noun in nouns.split()
}
DETERMINERS = frozenset({"a", "an", "the", "this", "that", "its", "their", "our"})
PREPOSITION = re.compile(
    r"\b(?:about|across|after|against|along|around|as|at|before|below|between|by|during|for|from"
    r"|in|into|near|of|off|on|out|over|through|to|toward|under|up|via|with|within|without)\b(?!-)"
)
# These words change the scope of a "not", or start a clause with a separate verb.
_SCOPE_WORD = re.compile(
    r"\b(?:all|already|any|both|cannot|each|either|every|if|least|neither|never|no|nor|not|only|or"
    r"|some\w*|still|that|there|when|where|which|who|whose)\b|[,;:()]",
    re.I,
)


def _build_inflections() -> dict[str, dict[VerbForm, str]]:
    """Map each inflected word to its possible forms, and each form to its base verb."""
    inflections: defaultdict[str, dict[VerbForm, str]] = defaultdict(dict)
    for word in _WORDS["auxiliaries"].split():
        inflections[word]["auxiliary"] = word
    for base in (*ASYMMETRIC_VERBS, *_WORDS["other_verbs"].split()):
        stem = re.sub(r"(?<=[^aeiou])y$", "ie", base)
        singular = stem + ("es" if base.endswith(("s", "x", "ch", "sh")) else "s")
        past = _WORDS["irregular_past"].get(base, stem.removesuffix("e") + "ed")
        inflections[base]["base"] = inflections[singular]["singular"] = base
        if past:
            inflections[past]["past"] = base
    return {**inflections, "has": {"singular": "have"}}


_INFLECTIONS = _build_inflections()


def get_verb_forms(word: str) -> set[VerbForm]:
    return set(_INFLECTIONS.get(word, ()))


def capitalize_sentence(text: str) -> str:
    """Capitalize the first letter, unless the second is a capital, as in "pH"."""
    return text if text[1:2].isupper() else text[:1].upper() + text[1:]


@dataclass(frozen=True, slots=True)
class Clause:
    """A subject, a finite verb, and the remaining text with its leading space."""

    subject: str
    verb: str
    form: VerbForm
    rest: str

    @property
    def base(self) -> str:
        return _INFLECTIONS[self.verb][self.form]


def parse_simple_clause(text: str) -> Clause | None:
    """Parse an affirmative clause with an explicit subject and one unambiguous verb."""
    if _SCOPE_WORD.search(text):
        return None
    words = text.split()
    finite_verbs = [
        (index, form)
        for index in range(len(words))
        if (form := _classify_finite_verb(words, index))
    ]
    # "Results" is a noun before "are", and "reduced" a participle after "shows".
    auxiliaries = [(index, form) for index, form in finite_verbs if form == "auxiliary"]
    if not finite_verbs or get_verb_forms(words[0]) & {"auxiliary", "singular", "past"}:
        return None
    index, form = (auxiliaries or finite_verbs)[0]
    if index == 0 or (words[index - 1].endswith("ly") and words[index - 1].lower() != "assembly"):
        return None
    # In "the scores improve", either of two words could be the verb.
    if (index + 1, "base") in finite_verbs:
        return None
    rest = "".join(f" {word}" for word in words[index + 1 :])
    # "Has reduced risk" may be a perfect tense or a possession.
    if words[index] == "has" and re.match(r" \w+(?:ed|en|ly)\b", rest):
        return None
    return Clause(" ".join(words[:index]), words[index], form, rest)


def _classify_finite_verb(words: list[str], index: int) -> VerbForm | None:
    forms = get_verb_forms(words[index])
    previous_word = words[index - 1].lower() if index else ""
    if "auxiliary" in forms:
        return "auxiliary"
    # After a noun, as in "robot a", "a" is a name.
    is_after_name = (
        previous_word == "a" and index > 1 and not PREPOSITION.fullmatch(words[index - 2])
    )
    if previous_word.endswith(("'s", "’s")) or PREPOSITION.fullmatch(previous_word):
        return None
    if previous_word in DETERMINERS and not (
        is_after_name or (previous_word == "a" and "singular" in forms)
    ):
        return None
    if "base" in forms:
        return (
            "base"
            if previous_word == "we" or (index == len(words) - 1 and is_plural(previous_word))
            else None
        )
    return next(iter(forms), None)


def is_plural(noun: str) -> bool | None:
    """Return whether `noun` is plural, or None if its ending is ambiguous."""
    if re.search(r"(?:species|series|ics|data|media|criteria|people|staff)$", noun):
        return None
    return re.search(r"[^sui]s$", noun) is not None and not noun.endswith("gas")
