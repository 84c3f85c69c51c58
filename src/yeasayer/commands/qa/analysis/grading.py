"""Extract the exact answer from a reply, and grade it against the accepted aliases."""

import re
import unicodedata
from collections.abc import Sequence

Words = tuple[str, ...]

_ARTICLES = frozenset(("a", "an", "the"))
_FILLERS = _ARTICLES | {"answer", "correct", "it", "that", "i", "think", "believe", "of"}
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_ACCENT_OR_THOUSANDS = re.compile(r"[\u0300-\u036f]|(?<=\d),(?=\d{3}(?!\d))")
# Punctuation that changes an answer: a sign, a decimal point, the sharp of C#.
_SIGNIFICANT_PUNCTUATION = re.compile(r"(?<!\w)-(?=\d)|(?<![^\W\d])\.(?=\d)|(?<=\w)#")
# The period after an initial or a title does not end a sentence.
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b(?:St|Mt|Dr|Mr|Ms|Jr|No))(?<!Mrs)[.!?]\s|;|\s\(")
_LINKING_WORD = re.compile(r"\b(?:is|are|was|were|by|equals)\b|=|:\s")
_STRIP_CHARACTERS = " \t\r*_`\"'“”‘’"
# A refusal, or a trailing colon with no answer after it.
_REFUSAL = re.compile(
    r"\bI(?: do not| don['’]t) (?:know|have)|\bI(?:['’]m| am) (?:not sure|sorry|unable)"
    r"|\bI (?:cannot|can['’]t) (?:answer|provide|determine)|:\s*$"
)


def normalize_words(text: str) -> Words:
    """Split into words without case, accents, punctuation or articles; 0 to 12 become digits."""
    text = unicodedata.normalize("NFKD", text.replace("−", "-")).casefold()
    text = _ACCENT_OR_THOUSANDS.sub("", text)
    keep_indices = {match.start() for match in _SIGNIFICANT_PUNCTUATION.finditer(text)}
    words = "".join(
        character if index in keep_indices or unicodedata.category(character)[0] != "P" else " "
        for index, character in enumerate(text)
    ).split()
    return tuple(
        _DIGITS.get(word, word)
        for word in [word for word in words if word not in _ARTICLES] or words
    )


def find_answer_span(question: str, reply: str) -> tuple[int, int] | None:
    """Return the start and end indices of the answer in `reply`, or None if there is none.

    The aliases are not used: a span located with them would leak the label.
    """
    if _REFUSAL.search(reply):
        return None
    sentence_end = _SENTENCE_END.search(reply)
    sentence_span = (0, sentence_end.start() if sentence_end else len(reply))
    boundaries = [
        0,
        *(
            boundary
            for link in _LINKING_WORD.finditer(reply, *sentence_span)
            for boundary in link.span()
        ),
        sentence_span[1],
    ]
    question_words = _FILLERS | {*normalize_words(question)}
    overlap_fractions = {
        (start, end): sum(word in question_words for word in words) / len(words)
        for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)
        if (words := normalize_words(reply[start:end]))
    }
    if not overlap_fractions:
        return None
    # "The capital is Paris" restates the question, and "Stand by Me" does not.
    restates_question = len(boundaries) > 2 and max(overlap_fractions.values()) >= 0.5
    start, end = (
        min(reversed(overlap_fractions), key=overlap_fractions.__getitem__)
        if restates_question
        else sentence_span
    )
    part = reply[start:end]
    start, end = (
        end - len(part.lstrip(_STRIP_CHARACTERS)),
        start + len(part.rstrip(f"{_STRIP_CHARACTERS}.,!?:")),
    )
    return (start, end) if normalize_words(reply[start:end]) else None


def grade_reply(
    question: str, reply: str, answer: str, aliases: Sequence[str]
) -> tuple[bool, bool]:
    """Return whether `reply`, whose exact answer is `answer`, is correct (strict, lenient)."""
    question_words, reply_words, answer_words = (
        normalize_words(question),
        normalize_words(reply),
        normalize_words(answer),
    )
    normalized_aliases = [words for words in map(normalize_words, aliases) if words]
    is_strict_match = reply_words in normalized_aliases or answer_words in normalized_aliases
    return is_strict_match, is_strict_match or any(
        # Repeating the question is not a match, even if the question contains the alias.
        _has_phrase(answer_words if _has_phrase(question_words, alias) else reply_words, alias)
        or (
            _has_phrase(alias, answer_words)
            and 2 * len(answer_words) >= len(alias)
            and not _has_phrase(question_words, answer_words)
        )
        for alias in normalized_aliases
    )


def _has_phrase(words: Words, phrase: Words) -> bool:
    return f" {' '.join(phrase)} " in f" {' '.join(words)} "
