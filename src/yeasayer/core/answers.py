"""The answers that a model chooses from: their surface forms, and reply classification."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import not_
from typing import Annotated

from pydantic import Field

from yeasayer.core.errors import InputError, check_unicode, format_values
from yeasayer.core.replies.parser import ReplyClass, classify_reply, has_opening_answer, to_label

MAX_ANSWER_LENGTH = 1000
MAX_ANSWER_COUNT = 255
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(?:\.[0-9]{1,15})?")


@dataclass(frozen=True, slots=True, repr=False)
class Answers:
    """The answer strings. An answer's class index is its index in `words`.

    With two answers, `positive` means true and `negative` false. With more, they are merely the
    first two.

    Attributes:
        exact: Other surface forms are not scored.
        others: The answers after the first two.
        ordinal: The answers are levels, in ascending order.
    """

    positive: str = "YES"
    negative: str = "NO"
    exact: bool = False
    others: Annotated[tuple[str, ...], Field(exclude_if=not_)] = ()
    ordinal: Annotated[bool, Field(exclude_if=not_)] = False

    def __repr__(self) -> str:
        # Default run directory names hash this text, so the optional fields appear only when set.
        names = ["positive", "negative", "exact"]
        names += [name for name in ("others", "ordinal") if getattr(self, name)]
        return f"Answers({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def __post_init__(self) -> None:
        if len(self.words) > MAX_ANSWER_COUNT:
            raise InputError(
                f"There are {len(self.words):,} answers; the maximum is {MAX_ANSWER_COUNT}. Merge "
                "the rare classes, or audit a subset of them."
            )
        for word in self.words:
            check_unicode(word)
            if len(word) > MAX_ANSWER_LENGTH:
                raise InputError(
                    f"Answer {format_values([word])} has {len(word):,} characters; the maximum is "
                    f"{MAX_ANSWER_LENGTH:,}. Use a word or a short phrase."
                )
        counts = Counter(word.casefold() for word in self.stripped_words)
        if invalid_words := [word for word, count in counts.items() if count > 1 or not word]:
            raise InputError(
                f"The answers {self.positive!r} and {self.negative!r} must be two different "
                "words, such as --answers YES,NO."
                if self.is_binary
                else "--answers must be different words, ignoring case. These are empty or "
                f"repeated: {format_values(invalid_words)}."
            )
        if self.ordinal and self.is_binary:
            raise InputError(
                "--ordinal needs at least three levels, such as --answers 1,2,3,4,5; got "
                f"{format_values(self.words)}."
            )
        if self.ordinal and any(low >= high for low, high in pairwise(self.level_values)):
            raise InputError(
                "With --ordinal, numeric --answers must be in ascending order; got "
                f"{format_values(self.words)}."
            )

    @classmethod
    def from_words(
        cls, words: str | Sequence[str], *, exact: bool = False, ordinal: bool = False
    ) -> Answers:
        """Parse "a,b,c" or ("a", "b", "c"). Whitespace is stripped only in the string form."""
        parsed = _split_words(words)
        if len(parsed) < 2:
            raise InputError(
                "Expected at least two answers, such as YES,NO (the positive one first) or "
                f"red,green,blue; got {words!r}."
            )
        return cls(parsed[0], parsed[1], exact, tuple(parsed[2:]), ordinal)

    @classmethod
    def from_pair(cls, pair: str | Sequence[str], *, exact: bool = False) -> Answers:
        """Parse exactly two answers, as `from_words` does."""
        if len(_split_words(pair)) != 2:
            raise InputError(
                f"Expected two answers, the positive one first, such as YES,NO; got {pair!r}."
            )
        return cls.from_words(pair, exact=exact)

    @property
    def words(self) -> tuple[str, ...]:
        return self.positive, self.negative, *self.others

    @property
    def stripped_words(self) -> tuple[str, ...]:
        return tuple(word.strip() for word in self.words)

    @property
    def is_binary(self) -> bool:
        return not self.others

    @property
    def is_nominal(self) -> bool:
        """Whether there are more than two answers, with no order."""
        return not (self.is_binary or self.ordinal)

    @property
    def level_values(self) -> tuple[float, ...]:
        """The value of each level: the words if all are numbers, and otherwise 1 to K."""
        if all(map(_NUMBER.fullmatch, self.stripped_words)):
            return tuple(map(float, self.words))
        return tuple(map(float, range(1, len(self.words) + 1)))

    @property
    def surface_forms(self) -> tuple[tuple[str, ...], ...]:
        """For each answer, the forms whose probabilities are summed, the original string first."""
        return tuple((word,) if self.exact else _list_surface_forms(word) for word in self.words)

    def get_surface_forms(self, verdict: bool) -> tuple[str, ...]:
        """Return the `surface_forms` of the positive or the negative one of two answers."""
        return self.surface_forms[0 if verdict else 1]

    def get_word(self, label: int) -> str:
        """Return the answer for `label`: a bool with two answers, and otherwise a class index."""
        return self.words[int(not label) if self.is_binary else label]

    def format_alternatives(self) -> str:
        """Return "YES or NO", or "a, b or c"."""
        *first_words, last_word = self.stripped_words
        return f"{', '.join(first_words)} or {last_word}"

    def classify(self, text: str, *, is_cut: bool = False) -> ReplyClass:
        """Classify the reply's final answer. `is_cut` means that it reached the token limit."""
        return classify_reply(text, self.stripped_words, is_cut=is_cut)

    def parse(self, text: str, *, is_cut: bool = False) -> int | None:
        """Return the label of `classify`: a bool with two answers, else a class index, or None."""
        return to_label(self.classify(text, is_cut=is_cut))

    def is_settled(self, text: str) -> bool:
        """Return True if decoding can stop, because `text` starts with a complete answer."""
        return has_opening_answer(text, self.stripped_words)


def _split_words(words: str | Sequence[str]) -> Sequence[str]:
    return [word.strip() for word in words.split(",")] if isinstance(words, str) else words


def _list_surface_forms(original: str) -> tuple[str, ...]:
    word = original.strip()
    # A single letter keeps its case: "A" is a label, but "a" is an article.
    case_variants = (
        [word] if len(word) == 1 else [word, word.lower(), word.upper(), word.capitalize()]
    )
    return tuple(dict.fromkeys([original, *case_variants, *(f" {case}" for case in case_variants)]))
