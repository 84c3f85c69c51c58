"""The Reasoning-Flow proofs of Zhou et al. (2026), converted to yes/no trials."""

import random
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from yeasayer.core.answers import Answers
from yeasayer.core.errors import InputError
from yeasayer.core.task import Task, Trial
from yeasayer.tasks.default_prompts import build_default_prompt
from yeasayer.tasks.reasoning_flow.corpus import ProofInstance, read_corpus
from yeasayer.tasks.reasoning_flow.foils import FOIL_GENERATORS

ENTAILMENT_PROMPT = build_default_prompt("entailment", Answers(), "candidate", "context")


def build_reasoning_flow_task(
    *, seed: int = 0, corpus: str | Path | None = None, keep_invalid: bool = False
) -> Task:
    """Build trials from each English proof: its conclusion, and at most one foil per family.

    Args:
        seed: Seeds the choice among a rule's possible edits.
        corpus: The corpus's JSON file. By default it is downloaded from the Hugging Face hub.
        keep_invalid: Keep a structure whose conclusion does not follow, labelled true.
    """
    loaded_corpus = read_corpus(corpus, keep_invalid=keep_invalid)
    trials = []
    for instance in loaded_corpus.instances:
        trials.append(build_instance_trial(instance, instance.conclusion))
        for family, rule in FOIL_GENERATORS.items():
            if foils := rule(instance):
                rng = random.Random(f"{seed} {instance.id} {family}")
                trials.append(build_instance_trial(instance, rng.choice(foils), family))
    foil_counts = Counter(trial.family for trial in trials if not trial.label)
    if not foil_counts:
        raise InputError(
            f"No rule produced a foil from the {len(loaded_corpus.instances):,} proofs in "
            "--corpus, so there are no false trials. Use the complete Reasoning-Flow corpus."
        )
    contexts_with_foils = {trial.fields["context"] for trial in trials if not trial.label}
    no_foil_count = sum(trial.fields["context"] not in contexts_with_foils for trial in trials)
    family_summary = ", ".join(f"{foil_counts[family]} {family}" for family in FOIL_GENERATORS)
    notes = (
        *loaded_corpus.notes,
        f"Rules made {foil_counts.total()} foils from {len(loaded_corpus.instances)} conclusions: "
        f"{family_summary}. A rule that is unsure skips the sentence, and {no_foil_count} "
        "conclusions have no foil.",
        "These foils can often be told from the candidate alone, so read the controls.",
    )
    return build_entailment_task("reasoning-flow", trials, notes)


def build_entailment_task(name: str, trials: Iterable[Trial], notes: tuple[str, ...] = ()) -> Task:
    return Task(
        name=name,
        trials=tuple(trials),
        prompt=ENTAILMENT_PROMPT,
        kind="entailment",
        candidate="candidate",
        context="context",
        difficulty=("steps",),
        notes=notes,
    )


def build_instance_trial(
    instance: ProofInstance, candidate: str, family: str | None = None
) -> Trial:
    """Build a trial for `candidate`: a foil of `family`, or the true conclusion if that is None."""
    return Trial(
        id=f"{instance.id}-{family or 'true'}",
        group=instance.structure,
        label=family is None,
        fields={
            "context": format_premises(instance.premises),
            "candidate": candidate,
            "steps": str(instance.steps),
            "domain": instance.domain,
        },
        family=family,
    )


def format_premises(premises: tuple[str, ...]) -> str:
    return "\n".join(f"{number}. {text}" for number, text in enumerate(premises, start=1))
