"""Parse the logic task's English into z3, sharing only the word lists with the generator.

The grammar is more permissive than the generator's and yields every parse, so an ambiguous sentence
has several.
"""

import re
from functools import cache

import z3

from yeasayer.tasks.logic.vocabulary import load_domain_pairs

PERSON = z3.DeclareSort("Person")
VARIABLES = {
    **dict.fromkeys(["a person", "that person", "one person", "the first"], "x"),
    **dict.fromkeys(["another person", "the second"], "y"),
    **dict.fromkeys(["a third person", "the third"], "z"),
}
# Regular verbs add -s. These are all the others in the word lists.
IRREGULAR_VERBS = {
    "be": "is",
    "have": "has",
    "carry": "carries",
    "coach": "coaches",
    "fix": "fixes",
    "fly": "flies",
    "go": "goes",
    "push": "pushes",
    "study": "studies",
    "teach": "teaches",
}
NOUNS_WITH_AN = {"actor", "analyst", "animator", "apprentice", "auditor", "editor", "engineer"}
NOUNS_WITH_AN |= {"instructor", "intern", "usher"}
CONNECTIVES = {
    "if _, then _": z3.Implies,
    "_, and _": z3.And,
    "either _ or _ (or both)": z3.Or,
    "_ if and only if _": lambda left, right: left == right,
    "it is not true both that _ and that _": lambda *parts: z3.Not(z3.And(parts)),
}
DETERMINERS = {
    "every": lambda x, subject, claim: z3.ForAll(x, z3.Implies(subject, claim)),
    "not every": lambda x, subject, claim: z3.Not(z3.ForAll(x, z3.Implies(subject, claim))),
    "no": lambda x, subject, claim: z3.Not(z3.Exists(x, z3.And(subject, claim))),
    "at least one": lambda x, subject, claim: z3.Exists(x, z3.And(subject, claim)),
}
PRONOUNS = {"everyone": "every", "nobody": "no", "someone": "at least one"}


def make_atom(symbol, *terms):
    """Build the atom `symbol(terms)`, negated if `symbol` starts with a tilde."""
    if symbol.startswith("~"):
        return z3.Not(make_atom(symbol[1:], *terms))
    return z3.Function(symbol, *[PERSON] * len(terms), z3.BoolSort())(*terms)


def is_satisfiable(*formulas):
    solver = z3.Solver()
    solver.set(timeout=20_000)
    solver.add(*formulas)
    result = solver.check()
    assert result != z3.unknown
    return result == z3.sat


def is_valid_inference(premises, conclusion):
    return not is_satisfiable(*premises, z3.Not(conclusion))


def symbolize_sentences(sentences, domain):
    """Replace each phrase in `sentences` with a symbol, numbered in order of first use.

    The symbols are p (proposition), V (property), K (kind), R (relation) and n (name).
    """
    forms, pattern = _build_lexicon(domain)
    phrase_indices = {}

    def replace_phrase(match):
        template, phrase = forms[match[0]]
        return template.format(phrase_indices.setdefault(phrase, len(phrase_indices)))

    return tuple(pattern.sub(replace_phrase, text.lower().removesuffix(".")) for text in sentences)


@cache
def _build_lexicon(domain):
    (pair,) = (pair for pair in load_domain_pairs() if domain in pair.domains)
    forms = {words: (variable, None) for words, variable in VARIABLES.items()}
    for sort, phrases in [*pair.shared.items(), *pair.domains[domain].items()]:
        for phrase in map(str.lower, phrases):
            forms |= {
                words: (template, phrase)
                for words, template in _get_surface_forms(sort, phrase).items()
            }
    longest_first = sorted(forms, key=len, reverse=True)
    return forms, re.compile(rf"\b(?:{'|'.join(longest_first)})\b")


def _get_surface_forms(sort, phrase):
    if sort == "names":
        return {phrase: "n{}"}
    if sort == "propositions":
        return {phrase: "p{}", phrase.replace(" is ", " is not "): "~p{}"}
    if sort == "kinds":
        return {phrase: "K{}", f"is {'an' if phrase in NOUNS_WITH_AN else 'a'} {phrase}": "is K{}"}
    symbol = "V{}" if sort == "properties" else "R{}"
    negative = f"is not {phrase[3:]}" if phrase.startswith("be ") else f"does not {phrase}"
    return {inflect_phrase(phrase): symbol, negative: f"~{symbol}"}


def inflect_phrase(phrase):
    verb = phrase.split()[0]
    return phrase.replace(verb, IRREGULAR_VERBS.get(verb, f"{verb}s"), 1)


@cache
def parse_sentence(sentence, *, distinct):
    """Return every parse of a symbolized sentence. With `distinct`, its variables must differ."""
    variables = [z3.Const(name, PERSON) for name in sorted(set(re.findall(r"\b[xyz]\b", sentence)))]
    if not variables:
        return list(_parse_clauses(sentence))
    guard = z3.Distinct(variables) if distinct else True
    return [z3.ForAll(variables, z3.Implies(guard, clause)) for clause in _parse_clauses(sentence)]


def _match_template(text, template):
    """Yield every pair of strings that fills the two blanks of `template` to give `text`."""
    before, between, after = template.split("_")
    if text.startswith(before) and text.endswith(after):
        inner = text.removeprefix(before).removesuffix(after)
        for match in re.finditer(re.escape(between), inner):
            yield inner[: match.start()], inner[match.end() :]


def _parse_clauses(text):
    if re.fullmatch(r"~?p\d+", text):
        yield make_atom(text)
    for template, connective in CONNECTIVES.items():
        for left, right in _match_template(text, template):
            yield from (
                connective(left_parse, right_parse)
                for left_parse in _parse_clauses(left)
                for right_parse in _parse_clauses(right)
            )
    if text.startswith("there is "):
        yield from (
            subject(lambda _: True)
            for subject in _parse_noun_phrases(text.removeprefix("there is "))
        )
    for left, right in _match_template(text, "_ _"):
        yield from (
            subject(claim)
            for subject in _parse_noun_phrases(left)
            for claim in _parse_verb_phrases(right)
        )


def _parse_noun_phrases(text):
    """Yield functions that map the meaning of a verb phrase to a formula."""
    if re.fullmatch(r"n\d+|[xyz]", text):
        yield lambda claim: claim(z3.Const(text, PERSON))
    head = r"(?:(every|not every|no|at least one) (K\d+)|(everyone|nobody|someone))"
    if match := re.fullmatch(rf"{head}(?: who (.+)| whom (n\d+) (R\d+))?", text):
        determiner, kind, pronoun, clause, name, relation = match.groups()
        quantify = DETERMINERS[determiner or PRONOUNS[pronoun]]
        x = z3.FreshConst(PERSON)
        restrictions = [make_atom(kind, x)] if kind else []
        restrictions += [make_atom(relation, z3.Const(name, PERSON), x)] if relation else []
        for restriction in _parse_verb_phrases(clause) if clause else [lambda _: True]:
            condition = z3.And(*restrictions, restriction(x))
            yield lambda claim, condition=condition: quantify(x, condition, claim(x))


def _parse_verb_phrases(text):
    """Yield functions that map a person to a formula."""
    if match := re.fullmatch(r"(~?V\d+)|is (K\d+)", text):
        yield lambda x: make_atom(match[1] or match[2], x)
    if verb := re.fullmatch(r"(~?R\d+) (.+)", text):
        for object_phrase in _parse_noun_phrases(verb[2]):
            yield lambda x, object_phrase=object_phrase: object_phrase(
                lambda y: make_atom(verb[1], x, y)
            )
    for template, connective in {"_ and _": z3.And, "either _ or _ (or both)": z3.Or}.items():
        for left, right in _match_template(text, template):
            for left_parse in _parse_verb_phrases(left):
                for right_parse in _parse_verb_phrases(right):
                    yield (
                        lambda x, left_parse=left_parse, right_parse=right_parse, join=connective: (
                            join(left_parse(x), right_parse(x))
                        )
                    )
