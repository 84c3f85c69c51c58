"""The prompt that generates minimal foils, and the checks that each foil must pass."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from yeasayer.core.answers import Answers
from yeasayer.core.prompt import DEFAULT_ANSWER_PREFIX
from yeasayer.core.request import Request
from yeasayer.tasks.default_prompts import format_answer_instruction
from yeasayer.tasks.reasoning_flow import ENTAILMENT_PROMPT, build_instance_trial, format_premises
from yeasayer.tasks.reasoning_flow.corpus import ProofInstance
from yeasayer.tasks.reasoning_flow.foils import generate_negation_foils

MAX_EDITED_WORDS = 4
_MAX_FOIL_TOKENS = 128
# A symbol counts as a word, so that "pH > 7" is an edit of "pH < 7".
_WORD_PATTERN = re.compile(r"\w+(?:['-]\w+)*|[^\w\s.,]")
_NEGATION_WORDS = frozenset({"not", "no", "never"})

_RUBRIC = f"""\
You will see premises and a conclusion that follows from them. Edit the conclusion so that it no \
longer follows. Make exactly one of these edits:
- Polarity flip: deny one thing that it says.
- Entity swap: replace one person or thing with another from the premises.
- Conjunct swap: exchange two words or phrases across an "and".
Change at most {MAX_EDITED_WORDS} words, and copy all the others. The result must be grammatical. \
Reply with the edited sentence alone, on one line."""
_FEW_SHOT_EXAMPLES = (
    (
        ("If the kiln is hot, then the glaze melts.", "The kiln is hot.", "The vase is blue."),
        "The glaze melts and the vase is blue.",
        "The glaze does not melt and the vase is blue.",
    ),
    (
        ("Every guest with a key may use the sauna.", "Omar is a guest with a key.", "Ines cooks."),
        "Omar may use the sauna.",
        "Ines may use the sauna.",
    ),
    (
        ("If the bell rings, then the gate is open.", "The bell rings.", "The shop is closed."),
        "The gate is open, and the shop is closed.",
        "The shop is open, and the gate is closed.",
    ),
    (
        ("Every tulip that is watered blooms.", "There exists a tulip that is watered."),
        "There exists a tulip that blooms.",
        "There exists no tulip that blooms.",
    ),
)


def build_foil_request(instance: ProofInstance) -> Request:
    """Build the few-shot request that generates a foil for `instance`."""
    examples = [
        (_format_edit_prompt(premises, conclusion), foil)
        for premises, conclusion, foil in _FEW_SHOT_EXAMPLES
    ]
    # The rubric goes in the first user message, because some chat templates reject a system role.
    examples[0] = (f"{_RUBRIC}\n\n{examples[0][0]}", examples[0][1])
    return Request(
        _format_edit_prompt(instance.premises, instance.conclusion),
        Answers(),
        name=instance.id,
        answer_prefix=DEFAULT_ANSWER_PREFIX,
        examples=tuple(examples),
        max_new_tokens=_MAX_FOIL_TOKENS,
        stop=("\n",),
    )


def _format_edit_prompt(premises: tuple[str, ...], conclusion: str) -> str:
    return (
        f"Premises:\n{format_premises(premises)}\n\nConclusion: {conclusion}\n\n"
        "Make one edit to the conclusion, so that it no longer follows."
    )


def normalize_typography(reply: str, conclusion: str) -> str:
    """Match the typography of `reply` to `conclusion`, since a difference would leak the label."""
    text = " ".join(reply.split())
    if "’" in conclusion and "'" not in conclusion:
        text = text.replace("'", "’")
    return f"{text}." if text[-1:].isalnum() else text


def find_rejection_reason(instance: ProofInstance, foil: str) -> str | None:
    """Return why `foil` fails the checks that need no model, or None if it passes."""
    old_words, new_words = _split_words(instance.conclusion), _split_words(foil)
    if not new_words:
        return "empty"
    if new_words == old_words:
        return "unchanged"
    if any(new_words == _split_words(premise) for premise in instance.premises):
        return "repeats a premise"
    removed_words, added_words = _strip_common_affixes(old_words, new_words)
    # A conclusion usually still follows with words left out or its clauses in another order.
    is_shortened = not added_words and not _NEGATION_WORDS.intersection(removed_words)
    if is_shortened or _split_clauses(new_words) <= _split_clauses(old_words):
        return "only shortened or reordered"
    if max(len(removed_words), len(added_words)) > MAX_EDITED_WORDS and not _is_phrase_swap(
        removed_words, added_words
    ):
        return "not a single edit"
    return None


def _split_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(text.casefold().replace("’", "'"))


def _split_clauses(words: list[str]) -> set[str]:
    return set(re.split(" (?:and|or) ", " ".join(words)))


def _strip_common_affixes(
    old_words: list[str], new_words: list[str]
) -> tuple[list[str], list[str]]:
    """Return `old_words` and `new_words` without their common prefix and suffix."""
    min_length = min(len(old_words), len(new_words))
    prefix_length = next(
        (index for index in range(min_length) if old_words[index] != new_words[index]), min_length
    )
    remaining_length = min_length - prefix_length
    suffix_length = next(
        (index for index in range(remaining_length) if old_words[~index] != new_words[~index]),
        remaining_length,
    )
    return old_words[prefix_length : len(old_words) - suffix_length], new_words[
        prefix_length : len(new_words) - suffix_length
    ]


def _is_phrase_swap(old_words: list[str], new_words: list[str]) -> bool:
    """Return True if `new_words` is `old_words` with a short prefix and suffix swapped."""
    lengths = range(1, MAX_EDITED_WORDS + 1)
    return any(
        new_words
        == old_words[-suffix_length:]
        + old_words[prefix_length:-suffix_length]
        + old_words[:prefix_length]
        for prefix_length in lengths
        for suffix_length in lengths
        if prefix_length + suffix_length <= len(old_words)
    )


@dataclass(frozen=True, slots=True)
class FoilCheck:
    """A yes/no question about a foil.

    Attributes:
        rejection_reason: The reason that is reported when a foil fails.
        format_question: Returns the prompt text for an instance and a sentence.
        passing_answer: The answer that passes.
        build_references: Returns a sentence that is known to pass and one that is known to fail.
    """

    name: str
    rejection_reason: str
    format_question: Callable[[ProofInstance, str], str]
    passing_answer: bool
    build_references: Callable[[ProofInstance], tuple[str, str]]

    def build_request(self, instance: ProofInstance, sentence: str) -> Request:
        text = self.format_question(instance, sentence)
        return Request(text, Answers(), name=instance.id, answer_prefix=DEFAULT_ANSWER_PREFIX)


def _format_entailment_question(instance: ProofInstance, sentence: str) -> str:
    return ENTAILMENT_PROMPT.render(build_instance_trial(instance, sentence).fields)


def _build_entailment_references(instance: ProofInstance) -> tuple[str, str]:
    negations = [*generate_negation_foils(instance), f"This is false: {instance.conclusion}"]
    return negations[0], instance.conclusion


def _format_grammar_question(_: ProofInstance, sentence: str) -> str:
    instruction = format_answer_instruction(Answers())
    return f"Is this sentence grammatical English? {instruction}\n\n{sentence}"


def _build_grammar_references(instance: ProofInstance) -> tuple[str, str]:
    """Return the conclusion, and a copy with its last four words reversed."""
    words = instance.conclusion.removesuffix(".").split()
    return instance.conclusion, " ".join(words[:-4] + words[:-5:-1]) + "."


FOIL_CHECKS = (
    FoilCheck(
        "entailment",
        "may follow",
        _format_entailment_question,
        passing_answer=False,
        build_references=_build_entailment_references,
    ),
    FoilCheck(
        "grammar",
        "may be ungrammatical",
        _format_grammar_question,
        passing_answer=True,
        build_references=_build_grammar_references,
    ),
)
