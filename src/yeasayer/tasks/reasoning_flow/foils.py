"""Four rules that edit a true conclusion into one that does not follow.

Each rule edits one conjunct, which invalidates the whole conjunction, and returns only foils that
are certain. The symbolic conclusion defines the conjuncts: nothing inside a disjunction is edited.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from yeasayer.tasks.reasoning_flow.corpus import ProofInstance
from yeasayer.tasks.reasoning_flow.english import (
    ASYMMETRIC_VERBS,
    DETERMINERS,
    ENTITY_KINDS,
    PREPOSITION,
    Clause,
    capitalize_sentence,
    get_verb_forms,
    is_plural,
    parse_simple_clause,
)
from yeasayer.tasks.reasoning_flow.formulas import is_atom

_CONJUNCT_SEPARATORS = (r"(, and |, | and )", r"(, and )")
_DO_FORMS = {"base": "do", "singular": "does", "past": "did"}
_THERE_IS = r"(?i:there) (?:exists|existed|is|was)"
_SOME = r"(?i:at least one|some)"
_EXISTENTIAL_NEGATIONS = (
    (rf"({_THERE_IS}) some(one|thing)\b", r"\1 no \2"),
    (rf"({_THERE_IS}) (?:an?|{_SOME}) ", r"\1 no "),
    (r"(?i:some)(one|thing)\b", r"no \1"),
    (rf"{_SOME} ", "no "),
)
_EXISTENTIAL = re.compile(
    rf"{_THERE_IS} (?:someone|(?:an?|{_SOME}) (?P<noun>[\w -]+?)(?: [x-z])?) "
    r"(?:who|that) (?P<predicate>.+)"
)
_LABEL = r"(?:[a-z]|[A-Z][\w-]{0,3}(?<![a-z])|\d+)"
_ENTITY = re.compile(
    rf"(?i:the) (?P<described>[a-z]+)|(?P<labelled>[A-Za-z]+) {_LABEL}|(?P<named>[A-Z][a-z]+)"
)
_PRONOUN = re.compile(r"\b(?:it|its|we|our|they|them|their|he|his|she|her|this|[x-z])\b", re.I)


@dataclass(frozen=True, slots=True)
class Conjunct:
    """One conjunct of a conclusion, with its formula and the text before and after it."""

    before: str
    text: str
    after: str
    formula: str

    def substitute_text(self, text: str) -> str:
        has_same_first_word = text.split()[0] == self.text.split()[0]
        start = text if self.before or has_same_first_word else capitalize_sentence(text)
        return self.before + start + self.after


def generate_negation_foils(instance: ProofInstance) -> list[str]:
    """Contradict a conjunct. "Some … not" would be no contradiction, so "some" becomes "no"."""
    foils = [
        conjunct.substitute_text(_negate_clause(clause))
        for conjunct, clause in _parse_simple_conjuncts(instance)
        # "Has no result, and that result is high" would refer to nothing.
        if not re.search(r"\band (?:that|those) ", conjunct.after)
    ]
    for conjunct in _split_conjuncts(instance):
        # "No student passes or the class is ready" can be read as a true disjunction.
        # An aside between dashes names the entity whose existence would be denied.
        if (
            conjunct.formula.startswith("∃")
            and "∨" not in conjunct.formula
            and "—" not in conjunct.text
        ):
            for pattern, replacement in _EXISTENTIAL_NEGATIONS:
                if match := re.match(pattern, conjunct.text):
                    start = match.expand(replacement).replace("no thing", "nothing")
                    foils.append(conjunct.substitute_text(start + conjunct.text[match.end() :]))
                    break
    return foils


def generate_quantifier_foils(instance: ProofInstance) -> list[str]:
    """Strengthen "some" to "every". With a true disjunct inside, that would still follow."""
    foils = []
    for conjunct in _split_conjuncts(instance):
        if not (conjunct.formula.startswith("∃") and instance.proof.has_only_guarded_universals):
            continue
        if "∨" in conjunct.formula or not (claim := _parse_existential(conjunct.text)):
            continue
        noun, predicate = claim
        if _PRONOUN.search(predicate.replace(" its ", " ").replace(" their ", " ")):
            continue
        if noun is None:
            foils.append(conjunct.substitute_text(f"everyone {predicate}"))
        elif not _has_universal_premise(noun, instance.premises):
            foils.append(conjunct.substitute_text(f"every {noun} {predicate}"))
    return foils


def generate_role_swap_foils(instance: ProofInstance) -> list[str]:
    """Swap a verb's subject and object, if the verb agrees with both without reinflection."""
    foils = []
    for conjunct, clause in _parse_simple_conjuncts(instance):
        modal, _, rest = clause.rest.strip().partition(" ")
        if clause.form == "auxiliary" and clause.verb not in ("is", "are", "was", "were"):
            base, verb, target = modal, f"{clause.verb} {modal}", rest
        else:
            base, verb, target = clause.base, clause.verb, clause.rest.strip()
        subject = _get_mid_sentence_form(clause.subject, conjunct, instance)
        if base not in ASYMMETRIC_VERBS or subject is None or _is_subject_shared(conjunct):
            continue
        if not (_is_simple_noun_phrase(subject) and _is_simple_noun_phrase(target)):
            continue
        # Exchanging the roles in "Mina follows Mina" gives the true conclusion again.
        if subject.casefold() == target.casefold():
            continue
        needs_agreement = clause.form in ("singular", "base")
        if not needs_agreement or is_plural(target.split()[-1]) == (clause.form == "base"):
            foils.append(conjunct.substitute_text(f"{target} {verb} {subject}"))
    return foils


def generate_entity_swap_foils(instance: ProofInstance) -> list[str]:
    """Replace a conjunct's subject with one from the premises that cannot be the same entity."""
    premise_clauses = [
        clause
        for premise in instance.premises
        for text in re.split(r"^If |,? (?:if|then|and|or) |, ", premise.removesuffix("."))
        if (clause := parse_simple_clause(text))
    ]
    stems_by_subject: defaultdict[str, set[str]] = defaultdict(set)
    for premise_clause in premise_clauses:
        stems_by_subject[premise_clause.subject.lower()] |= _extract_stems(
            f"{premise_clause.base} {premise_clause.rest}"
        )
    substitutes = dict.fromkeys(
        re.sub(r"^The ", "the ", premise_clause.subject) for premise_clause in premise_clauses
    )
    foils = []
    for conjunct, clause in _parse_simple_conjuncts(instance):
        kind = _get_entity_kind(clause.subject)
        if kind is None or _PRONOUN.search(clause.rest + conjunct.after):
            continue
        for substitute in substitutes:
            if _get_entity_kind(substitute) in (None, kind) or _extract_stems(
                substitute
            ) & _extract_stems(clause.rest):
                continue
            if not stems_by_subject[substitute.lower()] & _extract_stems(
                f"{clause.base} {clause.rest}"
            ):
                foils.append(conjunct.substitute_text(f"{substitute} {clause.verb}{clause.rest}"))
    return list(dict.fromkeys(foils))


FOIL_GENERATORS: dict[str, Callable[[ProofInstance], list[str]]] = {
    "negation": generate_negation_foils,
    "quantifier": generate_quantifier_foils,
    "role_swap": generate_role_swap_foils,
    "entity_swap": generate_entity_swap_foils,
}


def _split_conjuncts(instance: ProofInstance) -> list[Conjunct]:
    """Split the conclusion into one part per conjunct of its formula, or return an empty list."""
    formulas = instance.proof.conjuncts
    body = instance.conclusion.removesuffix(".")
    terminator = instance.conclusion[len(body) :]
    # The "and" of "both rain and fog are likely" does not join clauses.
    if len(formulas) > 1 and re.search(r"\bboth\b", body, re.I):
        return []
    for separator in _CONJUNCT_SEPARATORS:
        pieces = re.split(separator, body) if len(formulas) > 1 else [body]
        if len(pieces[::2]) == len(formulas):
            return [
                Conjunct(
                    "".join(pieces[:index]),
                    pieces[index],
                    "".join(pieces[index + 1 :]) + terminator,
                    formula,
                )
                for index, formula in zip(range(0, len(pieces), 2), formulas, strict=True)
            ]
    return []


def _parse_simple_conjuncts(instance: ProofInstance) -> Iterator[tuple[Conjunct, Clause]]:
    for conjunct in _split_conjuncts(instance):
        if is_atom(conjunct.formula) and (clause := parse_simple_clause(conjunct.text)):
            yield conjunct, clause


def _is_subject_shared(conjunct: Conjunct) -> bool:
    """Return True if the next conjunct may share this subject, as in "Alex runs and plays"."""
    following = re.sub(r"^(?:,? and|,) ", "", conjunct.after).removesuffix(".")
    is_independent = (
        parse_simple_clause(re.split(", | and ", following)[0]) or "there exist" in following
    )
    return bool(following) and (not is_independent or _PRONOUN.search(following) is not None)


def _negate_clause(clause: Clause) -> str:
    # "A flood does not occur" could be about one flood among several.
    if indefinite := re.fullmatch(r"(?i:an?) (.+)", clause.subject):
        return f"no {indefinite[1]} {clause.verb}{clause.rest}"
    if clause.form != "auxiliary":
        return f"{clause.subject} {_DO_FORMS[clause.form]} not {clause.base}{clause.rest}"
    # "May not" could mean "perhaps not", which "may" allows.
    verb = "cannot" if clause.verb in ("can", "may") else f"{clause.verb} not"
    return f"{clause.subject} {verb}{clause.rest}"


def _parse_existential(text: str) -> tuple[str | None, str] | None:
    """Split "some N does P" into N, which is None for "someone", and "does P"."""
    if match := _EXISTENTIAL.fullmatch(text):
        noun, predicate = match["noun"], match["predicate"]
    elif (match := re.match(rf"(?i:someone) |{_SOME} (?=(\w))", text)) and (
        clause := parse_simple_clause(f"the {'' if match[1] else 'person '}{text[match.end() :]}")
    ):
        noun = clause.subject.removeprefix("the ") if match[1] else None
        predicate = clause.verb + clause.rest
        if clause.base == "exist" or clause.form == "base" or clause.verb in ("are", "were"):
            return None
    else:
        return None
    if (
        re.search(r"\band (?:that|who|whose|for whom)\b", predicate)
        or len((noun or "").split()) > 2
    ):
        return None
    return None if noun and re.search(r"\b(?:whose|where|with)\b", noun) else (noun, predicate)


def _has_universal_premise(noun: str, premises: tuple[str, ...]) -> bool:
    """Return True if a premise may quantify over every `noun`: "if x is a deposit, …"."""
    text = " ".join(premises)
    plural = rf"{re.escape(noun.removesuffix('y'))}(?:y|ies|e?s)?"
    if " " in noun and not re.search(rf"For (?:every|any|all|each) {plural}(?: [x-z])?,", text):
        return True
    restricted = r"(?: [x-z])?(?:[,:] if| that| who| with)\b"
    rule = rf"\bis an? {plural}(?:,| then)|\b(?:every|all|each|any) {plural}\b(?!{restricted})"
    return re.search(rule, text, re.I) is not None


def _get_mid_sentence_form(subject: str, conjunct: Conjunct, instance: ProofInstance) -> str | None:
    """Return `subject` with its mid-sentence capitalization, or None if that is unknown."""
    first_word = subject.split()[0]
    lowered = subject[0].lower() + subject[1:]
    if conjunct.before:
        return subject
    if first_word.lower() in DETERMINERS and first_word != subject:
        return lowered
    text = " ".join(instance.premises)
    for variant in (lowered, subject):
        if re.search(rf"(?<=[\w,] ){re.escape(variant)}\b", text):
            return variant
    return subject if _get_entity_kind(subject) else None


def _is_simple_noun_phrase(text: str) -> bool:
    words = text.split()
    if not 0 < len(words) <= 4 or PREPOSITION.search(text) or _PRONOUN.search(text):
        return False
    if re.search('["“”]', text):
        return False
    adverb = re.search(r"(?:ly|^now|^today|^well|^faster|^worse|^soon|ing)$", words[-1])
    nested = set(words[1:-1]) & DETERMINERS or get_verb_forms(words[-1]) & {"past"}
    return not (adverb or nested or text == "a")


def _get_entity_kind(subject: str) -> str | None:
    """Return the entity kind of a short singular subject: "the court", "Robot a", "Alice"."""
    if not (match := _ENTITY.fullmatch(subject)):
        return None
    return ENTITY_KINDS.get(match["named"] or (match["described"] or match["labelled"]).lower())


def _extract_stems(text: str) -> set[str]:
    """Return the first four letters of each word of three or more letters, except "the"."""
    return {word[:4] for word in re.findall(r"[a-z]{3,}", text.lower())} - {"the"}
