"""Render formulas about people as English sentences with unambiguous scope."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from yeasayer.tasks.logic.formulas import Atom, Compound, Formula
from yeasayer.tasks.logic.vocabulary import SORTS

# The pronoun that replaces each determiner when there is no noun.
_PRONOUNS = {"every": "everyone", "no": "nobody", "at least one": "someone"}
# The first and the subsequent mentions of each variable.
_SINGLE_VARIABLE_MENTIONS = (("a person", "that person"),)
_MULTIPLE_VARIABLE_MENTIONS = (
    ("one person", "the first"),
    ("another person", "the second"),
    ("a third person", "the third"),
)


@dataclass(frozen=True, slots=True)
class EnglishRenderer:
    """Maps symbols to `phrases`. A symbol in `negated` denotes the negation of its phrase."""

    phrases: Mapping[str, str]
    negated: frozenset[str] = frozenset()

    def render_sentence(self, formula: Formula) -> str:
        clause = self._render_clause(formula)
        return f"{clause[0].upper()}{clause[1:]}."

    def _render_clause(self, formula: Formula) -> str:
        if subject := _find_subject(formula):
            return f"{self._render_term(subject)} {self._render_predicate(formula)}"
        match formula:
            case Atom(symbol) | Compound("not", (Atom(symbol),)):
                verb = " is not " if self._is_negative(formula) else " is "
                return self.phrases[symbol].replace(" is ", verb)
            case Compound("and", (left, right)):
                return f"{self._render_clause(left)}, and {self._render_clause(right)}"
            case Compound("or", (left, right)):
                return (
                    f"either {self._render_clause(left)} or {self._render_clause(right)} (or both)"
                )
            case Compound("implies", (left, right)):
                return f"if {self._render_clause(left)}, then {self._render_clause(right)}"
            case Compound("iff", (left, right)):
                return f"{self._render_clause(left)} if and only if {self._render_clause(right)}"
            case Compound("not", (Compound("and", (left, right)),)):
                first, second = self._render_clause(left), self._render_clause(right)
                return f"it is not true both that {first} and that {second}"
            case Compound("not", (Compound("all") as universal,)):
                return f"not {self._render_clause(universal)}"
            case Compound(
                "some", (Compound("and", (restriction, Compound("all") as claim)),), (variable,)
            ):
                # "At least one nurse helps every porter" could mean a different nurse for each.
                noun_phrase = self._render_noun_phrase("at least one", restriction, variable)
                return f"there is {noun_phrase} who {self._render_predicate(claim)}"
            case Compound("some", (Compound("and", (restriction, claim)),), (variable,)):
                noun_phrase = self._render_noun_phrase("at least one", restriction, variable)
                return f"{noun_phrase} {self._render_predicate(claim)}"
            case Compound("all", (Compound("implies", (_, Compound("some"))) as body,), variables):
                # "Every nurse helps at least one porter" could mean the same porter for all.
                return self._render_universal(body, variables)
            case Compound("all", (Compound("implies", (restriction, claim)),), (variable,)):
                if self._is_negative(claim):
                    # "Every nurse is not on call" could mean that not all are.
                    noun_phrase = self._render_noun_phrase("no", restriction, variable)
                    return f"{noun_phrase} {self._render_predicate(_negate_literal(claim))}"
                noun_phrase = self._render_noun_phrase("every", restriction, variable)
                return f"{noun_phrase} {self._render_predicate(claim)}"
            case Compound("all", (body,), variables):
                return self._render_universal(body, variables)
        raise ValueError(f"Cannot render {formula} as a clause")

    def _render_universal(self, body: Formula, variables: tuple[str, ...]) -> str:
        clause = self._render_clause(body)
        mentions = _SINGLE_VARIABLE_MENTIONS if len(variables) == 1 else _MULTIPLE_VARIABLE_MENTIONS
        for variable, (first, subsequent) in zip(variables, mentions, strict=False):
            placeholder = self._render_term(variable)
            clause = clause.replace(placeholder, first, 1).replace(placeholder, subsequent)
        return clause

    def _render_predicate(self, formula: Formula) -> str:
        """Render `formula` as a verb phrase, without its subject."""
        match formula:
            case Atom(symbol, terms) | Compound("not", (Atom(symbol, terms),)):
                verb = self._render_verb_phrase(symbol, negative=self._is_negative(formula))
                return " ".join([verb, *map(self._render_term, terms[1:])])
            case Compound("and", (left, right)):
                return f"{self._render_predicate(left)} and {self._render_predicate(right)}"
            case Compound("or", (left, right)):
                first, second = self._render_predicate(left), self._render_predicate(right)
                return f"either {first} or {second} (or both)"
            case Compound(quantifier, (Compound(_, (restriction, Atom(relation))),), (variable,)):
                determiner = "every" if quantifier == "all" else "at least one"
                verb = self._render_verb_phrase(relation, negative=False)
                return f"{verb} {self._render_noun_phrase(determiner, restriction, variable)}"
        raise ValueError(f"Cannot render {formula} as a predicate")

    def _render_noun_phrase(self, determiner: str, restriction: Formula, variable: str) -> str:
        """Render a noun phrase for the values of `variable` that satisfy `restriction`."""
        match restriction:
            case Atom(kind) if kind in SORTS["kinds"]:
                return f"{determiner} {self.phrases[kind]}"
            case Compound("and", (Atom(kind), rest)) if kind in SORTS["kinds"]:
                return f"{determiner} {self.phrases[kind]} who {self._render_predicate(rest)}"
            case Atom(relation, (name, _)) if name != variable:
                verb = self._render_verb_phrase(relation, negative=False)
                return f"{_PRONOUNS[determiner]} whom {self._render_term(name)} {verb}"
        return f"{_PRONOUNS[determiner]} who {self._render_predicate(restriction)}"

    def _render_verb_phrase(self, symbol: str, *, negative: bool) -> str:
        phrase = self.phrases[symbol]
        if symbol in SORTS["kinds"]:
            phrase = f"be {_select_article(phrase)} {phrase}"
        verb, *rest = phrase.split()
        if not negative:
            return " ".join([_inflect_third_person(verb), *rest])
        return " ".join(["is not" if verb == "be" else f"does not {verb}", *rest])

    def _render_term(self, term: str) -> str:
        """Render a name, or a placeholder for a variable."""
        return self.phrases.get(term, f"<{term}>")

    def _is_negative(self, formula: Formula) -> bool:
        match formula:
            case Atom(symbol):
                return symbol in self.negated
            case Compound("not", (Atom(symbol),)):
                return symbol not in self.negated
        return False


def _find_subject(formula: Formula) -> str | None:
    """Return the single free term of which `formula` is a predicate, or None."""
    match formula:
        case Atom(_, (term, *_)) | Compound("not", (Atom(_, (term, *_)),)):
            return term
        case Compound("and" | "or", (left, right)) if _find_subject(left) == _find_subject(right):
            return _find_subject(left)
        case Compound(
            "all" | "some", (Compound(_, (_, Atom(_, (term, object_term)))),), (variable,)
        ):
            return term if object_term == variable else None
    return None


def _negate_literal(literal: Formula) -> Formula:
    return Compound("not", (literal,)) if isinstance(literal, Atom) else literal.parts[0]


def _select_article(noun: str) -> str:
    return "an" if noun[0] in "aeiou" else "a"


def _inflect_third_person(verb: str) -> str:
    if irregular := {"be": "is", "have": "has"}.get(verb):
        return irregular
    if re.search("[^aeiou]y$", verb):
        return f"{verb[:-1]}ies"
    return f"{verb}es" if verb.endswith(("s", "sh", "ch", "x", "o")) else f"{verb}s"
