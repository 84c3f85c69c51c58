"""A small corpus in the Reasoning-Flow format, with original sentences."""

import json

CHAIN_FORMULAS = ["A→B", "A", "B (from [1] and [2])", "∀x(H(x)→J(x))", "H(a)"]


def number_steps(steps):
    return [f"[{number}] {step}" for number, step in enumerate(steps, start=1)]


def make_structure_records(formulas, **steps_by_topic):
    english_records = [
        {"topic": f"{topic}_en", "lang": "en", "steps": number_steps(steps)}
        for topic, steps in steps_by_topic.items()
    ]
    return [{"steps": number_steps(formulas)}, *english_records]


HARBOR_STEPS = [
    "If the tide turns, then the bridge is raised.",
    "The tide turns.",
    "The bridge is raised.",
    "For every sailor x, if x pays the toll, then x receives a berth.",
    "Mina pays the toll.",
]
BAKERY_STEPS = [
    "If the oven is hot, then the loaves rise.",
    "The oven is hot.",
    "Thus, the loaves rise (from [1] and [2]).",
    "Every apprentice who kneads daily earns a badge.",
    "Apprentice a kneads daily.",
]
CORPUS = {
    "both": [
        *make_structure_records(
            [*CHAIN_FORMULAS, "B ∧ J(a) (from [3], [4] and [5])"],
            harbour=[*HARBOR_STEPS, "Therefore, the bridge is raised and Mina receives a berth."],
            bakery=[
                *BAKERY_STEPS,
                "From [3] and [5], the loaves rise, and apprentice a earns a badge.",
            ],
        ),
        {"topic": "hafen_de", "lang": "de", "steps": number_steps(["Die Flut kommt."] * 6)},
    ],
    "some": make_structure_records(
        [*CHAIN_FORMULAS, "∃x J(x) (from [4] and [5])"],
        harbour=[*HARBOR_STEPS, "Hence, there exists a sailor who receives a berth (∃x J(x))."],
        bakery=[*BAKERY_STEPS, "So at least one apprentice earns a badge"],
    ),
    "witness": make_structure_records(
        ["∀x(H(x)→J(x))", "∃x H(x)", "H(a) (from [2])", "J(a) (from [1] and [3])"],
        choir=[
            "Every tenor is on time.",
            "Someone is a tenor.",
            "Bo is a tenor.",
            "Bo is on time.",
        ],
    ),
}


def write_corpus(directory, corpus=None):
    path = directory / "corpus.json"
    path.write_text(json.dumps(CORPUS if corpus is None else corpus), encoding="utf-8")
    return path
