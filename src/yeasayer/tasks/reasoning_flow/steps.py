"""Parse one line of a proof, removing its number, citations and leading connective.

An error message here is a phrase that says why a record is skipped. `read_corpus` counts them.
"""

import re
from dataclasses import dataclass

from yeasayer.core.errors import InputError
from yeasayer.tasks.reasoning_flow.english import capitalize_sentence, get_verb_forms

MAX_STEP_LENGTH = 1000

_CITED = r"\[\d+(?:[–-]\d+)?\](?:(?:,? and |, ?)\[\d+(?:[–-]\d+)?\])*"
_CITATION = re.compile(rf"^(?:from|by) {_CITED}[,:] | ?\((?:from|by) {_CITED}\)", re.I)
_CONNECTIVE = re.compile(r"^(?:therefore|thus|hence|consequently|so|in either case),? ", re.I)
_ASIDE = re.compile(r" \(((?:[^()]|\((?:[^()]|\([^()]*\))*\))+)\)")
_PROOF_METALANGUAGE = re.compile(
    r"\[\d|[∀∃∧∨¬↔]|\b[A-Z]\([a-z]\)|^(?:assume|suppose|let|since|because)\b"
    r"|\b(?:therefore|thus|hence|consequently|it follows|we conclude|modus|(?:step|premise)s? \d"
    r"|all hold)\b|\((?:from|by|assum)",
    re.I,
)
_IMPERATIVE = re.compile(r"(?:Approve|Initiate|Treat|Administer|Prescribe) ")
# "A student who either passes or the class is ready", "that is both a willow and stabilises".
_BROKEN_PARALLEL = re.compile(
    r"\b(?:who|that)(?: is)? either .* or (?:the |we |an? \w+ (?:around|occurs))"
    r"|\bis both an? .* and \w+s\b"
)
_HEDGE = re.compile(r"\b(?:typically|usually|generally|often)\b")
_RULE = re.compile(
    r"\b(?:if|when|whenever|every|everyone|everything|all|any|anyone|anything|each)\b", re.I
)


@dataclass(frozen=True, slots=True)
class Step:
    """`is_derived` is True if the line cites other steps or starts with a word like "Therefore"."""

    text: str
    is_derived: bool


def parse_step(line: str, number: int) -> Step:
    if len(line) > MAX_STEP_LENGTH:
        raise InputError(f"a step is longer than {MAX_STEP_LENGTH} characters")
    label, _, body = " ".join(line.split()).partition(" ")
    if label != f"[{number}]":
        raise InputError("the steps are not numbered in order")
    text = _CONNECTIVE.sub("", _CITATION.sub("", _CONNECTIVE.sub("", body))).strip()
    if not any(character.isalpha() for character in text):
        raise InputError("a step is empty")
    return Step(text, is_derived=text != body)


def clean_premise(step: Step, formula: str) -> str:
    if step.is_derived:
        raise InputError("a derived step stands where a premise should")
    if step.text.startswith("If ") if "→" not in formula else not _RULE.search(step.text):
        raise InputError("a premise does not have the form of its formula")
    if _HEDGE.search(step.text):
        raise InputError("a premise holds only typically, so nothing follows from it")
    return _clean_sentence(step.text, formula)


def clean_conclusion(step: Step, formula: str) -> str:
    sentence = _clean_sentence(step.text, formula)
    # In "a lacks capacity" and "a's debt", "a" is a name, and "A" would be another.
    first_word, second_word = (*sentence.split(), "")[:2]
    starts_with_name = first_word == "a" and get_verb_forms(second_word) & {"auxiliary", "singular"}
    if not (starts_with_name or first_word in ("a's", "a’s")):
        sentence = capitalize_sentence(sentence)
    if _IMPERATIVE.match(sentence):
        raise InputError("the conclusion is a command")
    if _BROKEN_PARALLEL.search(sentence):
        raise InputError("the conclusion is ungrammatical")
    return sentence


def _clean_sentence(text: str, formula: str) -> str:
    def strip_symbolic_aside(aside: re.Match[str]) -> str:
        # "(P(x))" repeats the formula; "(HCl)" and the name "(a)" belong to the sentence.
        inner = aside[1].replace(" ", "")
        return "" if inner in formula and not inner.islower() else aside[0]

    text = _ASIDE.sub(strip_symbolic_aside, text)
    if _PROOF_METALANGUAGE.search(text):
        raise InputError("a step talks about the proof")
    return text if text.endswith((".", ".”", '."')) else f"{text}."
