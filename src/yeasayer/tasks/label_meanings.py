"""Map label values to the positive and negative class."""

import re
from collections.abc import Mapping

from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError, format_values
from yeasayer.tables.cells import format_cell_text

# Pairs of (positive, negative) labels. The last two are Excel's in German and French.
STANDARD_LABEL_PAIRS = (
    *(("yes", "no"), ("true", "false"), ("1", "0"), ("t", "f"), ("y", "n")),
    *(("correct", "incorrect"), ("valid", "invalid"), ("entailment", "not_entailment")),
    *(("wahr", "falsch"), ("vrai", "faux")),
)
STANDARD_LABELS = {word: word == pair[0] for pair in STANDARD_LABEL_PAIRS for word in pair}

_INTEGER_PATTERN = re.compile(r"\+?(-?\d+)(?:[.,]0+)?")


def normalize_label(label: object) -> str:
    """Normalize a label for comparison: "Yes " becomes "yes", and "1.0" becomes "1"."""
    text = format_cell_text(label).strip().casefold()
    match = _INTEGER_PATTERN.fullmatch(text)
    return match[1] if match else text


def map_labels_to_classes(
    labels: Mapping[str, str], positive: str | None, answers: Answers, location: str
) -> dict[str, bool]:
    """Return, for each normalized label, whether the positive answer is correct.

    Args:
        labels: The original text of each label, by its normalized form.
        positive: The normalized label that the user set as positive.
        location: Where the labels are, as the subject of error messages.
    """

    def apply_mapping(mapping: Mapping[str, bool]) -> dict[str, bool] | None:
        is_covered = labels.keys() <= mapping.keys()
        return {key: mapping[key] for key in labels} if is_covered else None

    standard_classes = apply_mapping(STANDARD_LABELS) or apply_mapping({"1": True, "-1": False})
    answer_classes = ((answers.positive, True), (answers.negative, False))
    # Multiple-choice labels are often written "(A)".
    classes_from_answers = apply_mapping(
        {
            pattern.format(normalize_label(word)): is_positive
            for word, is_positive in answer_classes
            for pattern in ("{}", "({})")
        }
    )
    description = f"{location} holds {format_values(labels.values())}"
    if positive is None:
        if standard_classes and classes_from_answers and standard_classes != classes_from_answers:
            raise InputError(
                f"{description}, whose standard meaning is the reverse of the answers "
                f"{answers.positive!r} and {answers.negative!r}. Set --positive to the label for "
                f"which {answers.positive!r} is correct."
            )
        classes = classes_from_answers if standard_classes is None else standard_classes
        if classes is None:
            raise InputError(
                f"{description}. Set --positive to the label for which {answers.positive!r} is "
                "correct or, if the model answers with these words, pass them as --answers, "
                "positive first."
            )
        return classes
    if standard_classes and positive in STANDARD_LABELS:
        return {
            key: is_positive == STANDARD_LABELS[positive]
            for key, is_positive in standard_classes.items()
        }
    classes = {key: key == positive for key in labels}
    if classes_from_answers and not standard_classes and classes != classes_from_answers:
        raise InputError(
            f"--positive names the negative answer {answers.negative!r}. Put the positive answer "
            f"first: --answers {answers.negative.strip()},{answers.positive.strip()}."
        )
    return classes
