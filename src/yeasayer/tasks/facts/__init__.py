"""Short factual statements, half of which are made false by swapping objects."""

import random
import tomllib
from importlib.resources import files

from yeasayer.core.answers import Answers
from yeasayer.core.task import Task, Trial
from yeasayer.tasks.blocks import generate_balanced_claims
from yeasayer.tasks.default_prompts import build_default_prompt

FACTS_PER_BLOCK = 4


def build_facts_task(*, seed: int = 0) -> Task:
    """Build the task. Each subject and object is in one true and one false trial of a group."""
    relations = tomllib.loads((files(__name__) / "relations.toml").read_text(encoding="utf-8"))
    rng = random.Random(seed)
    trials = []
    for name, relation in relations.items():
        claims = generate_balanced_claims(relation["facts"], FACTS_PER_BLOCK, rng)
        trials += [
            Trial(
                id=f"{name}-{index:03}",
                group=f"{name}-block{claim.block:02}",
                label=claim.label,
                fields={"candidate": relation["sentence"].format(claim.subject, claim.answer)},
                family=name,
            )
            for index, claim in enumerate(claims)
        ]
    return Task(
        name="facts",
        trials=tuple(trials),
        prompt=build_default_prompt("statement", Answers(), "candidate", None),
        kind="statement",
        candidate="candidate",
    )
