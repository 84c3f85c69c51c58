"""Built-in factual and arithmetic questions, on which small models have partial accuracy."""

import random
import tomllib
from importlib.resources import files
from itertools import product

from yeasayer.commands.qa.result import ALIASES, QUESTION
from yeasayer.core.task import Trial

KIND = "kind"
_QUESTION_TEMPLATES = {
    "capital": "What is the capital of {}?",
    "state_capital": "What is the capital of the US state of {}?",
    "element_symbol": "What is the chemical symbol for {}?",
    "atomic_number": "What is the atomic number of {}?",
    "formula": "What is the chemical formula of {}?",
    "author": 'Who wrote the novel "{}"?',
}
_ANSWER_ALIASES = {
    "Kyiv": ["Kiev"],
    "Ulaanbaatar": ["Ulan Bator"],
    "Saint Paul": ["St. Paul"],
    "NH3": ["H3N"],
    "Fyodor Dostoevsky": ["Fyodor Dostoyevsky"],
    "Miguel de Cervantes": ["Miguel de Cervantes Saavedra"],
    "George Eliot": ["Mary Ann Evans"],
    "Mark Twain": ["Samuel Clemens"],
    "Arthur Conan Doyle": ["Sir Arthur Conan Doyle"],
}
_OPERAND_PAIR_COUNT = 100


def build_question_trials() -> tuple[Trial, ...]:
    """Build one trial per question, grouped by subject or by operand pair."""
    relations_file = files("yeasayer.tasks.facts") / "relations.toml"
    relations = tomllib.loads(relations_file.read_text(encoding="utf-8"))
    rows = [
        (kind, subject, template.format(subject), [answer, *_ANSWER_ALIASES.get(answer, [])])
        for kind, template in _QUESTION_TEMPLATES.items()
        for subject, answer in relations[kind]["facts"].items()
    ]
    operand_pairs = [*product(range(31, 500), range(3, 30))]
    for left, right in random.Random(0).sample(operand_pairs, _OPERAND_PAIR_COUNT):
        rows += [
            (kind, f"{left},{right}", question, [str(answer)])
            for kind, question, answer in (
                ("difference", f"What is {left} minus {right}?", left - right),
                ("product", f"What is {left} times {right}?", left * right),
                ("remainder", f"What is the remainder of {left} divided by {right}?", left % right),
            )
        ]
    return tuple(
        Trial(
            id=f"{kind}-{index:03}",
            group=subject,
            label=None,
            fields={QUESTION: question, ALIASES: "\n".join(aliases), KIND: kind},
        )
        for index, (kind, subject, question, aliases) in enumerate(rows)
    )
