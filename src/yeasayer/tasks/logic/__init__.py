"""Deductions in English, in which each candidate is entailed as often as it is not."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from yeasayer.core.answers import Answers
from yeasayer.core.task import Task, Trial
from yeasayer.tasks.default_prompts import build_default_prompt
from yeasayer.tasks.logic.english import EnglishRenderer
from yeasayer.tasks.logic.formulas import Compound, Formula
from yeasayer.tasks.logic.structures import Mirror, Structure, load_structures
from yeasayer.tasks.logic.vocabulary import DomainPair, choose_phrases, load_domain_pairs

__all__ = ["logic_task"]


@dataclass(frozen=True, slots=True)
class _Instance:
    """A proof structure with a phrase assigned to each symbol."""

    renderer: EnglishRenderer
    conclusion: Formula

    @property
    def candidate(self) -> str:
        return self.renderer.render_sentence(self.conclusion)

    def apply_mirror(self, mirror: Mirror) -> _Instance:
        """Return the instance whose conclusion is this instance's foil."""
        phrases, negated = self.renderer.phrases, self.renderer.negated
        if mirror.family == "negation":
            return _Instance(
                EnglishRenderer(phrases, negated ^ set(mirror.symbols)), self.conclusion
            )
        first_symbols, second_symbols = mirror.symbols[::2], mirror.symbols[1::2]
        swaps = dict(
            zip(first_symbols + second_symbols, second_symbols + first_symbols, strict=True)
        )
        renderer = EnglishRenderer(
            {swaps.get(symbol, symbol): phrase for symbol, phrase in phrases.items()},
            frozenset(swaps.get(symbol, symbol) for symbol in negated),
        )
        if mirror.family == "quantifier":
            # Reversing the conjuncts restores the word order, so only the quantifiers move.
            return _Instance(renderer, _reverse_conjuncts(self.conclusion))
        return _Instance(renderer, self.conclusion)


def build_logic_task(*, seed: int = 0, expanded: bool = False) -> Task:
    """Build a true trial and a foil for each structure in each domain.

    Within a structure, the true and the false candidates are the same sentences.

    Args:
        seed: Seeds the choice of phrases, and of each instance's foil.
        expanded: Also add every other foil of each instance.
    """
    rng = random.Random(seed)
    pairs = load_domain_pairs()
    trials: list[Trial] = []
    for structure in load_structures():
        for pair_index, pair in enumerate(rng.sample(pairs, len(pairs))):
            start_index = pair_index % len(structure.mirrors)
            mirrors = structure.mirrors[start_index:] + structure.mirrors[:start_index]
            for domain, instance in _build_mirrored_instances(structure, pair, mirrors[0], rng):
                trials += _generate_trials(
                    structure, domain, instance, mirrors if expanded else mirrors[:1]
                )
    return Task(
        name="logic",
        trials=tuple(trials),
        prompt=build_default_prompt("entailment", Answers(), "candidate", "context"),
        kind="entailment",
        candidate="candidate",
        context="context",
        difficulty=("steps",),
    )


def _build_mirrored_instances(
    structure: Structure, pair: DomainPair, mirror: Mirror, rng: random.Random
) -> list[tuple[str, _Instance]]:
    """Build one instance per domain of `pair`. Each conclusion is the other instance's foil."""
    # Applying each mirror with probability 0.5 keeps the expanded set's foils balanced too.
    initial_mirrors = [initial_mirror for initial_mirror in structure.mirrors if rng.random() < 0.5]
    instances = []
    for domain, phrases in choose_phrases(structure, pair, rng).items():
        instance = _Instance(EnglishRenderer(phrases), structure.conclusion)
        for initial_mirror in initial_mirrors:
            instance = instance.apply_mirror(initial_mirror)
        instances.append((domain, instance))
    first_entry, (domain, instance) = instances
    return [first_entry, (domain, instance.apply_mirror(mirror))]


def _generate_trials(
    structure: Structure, domain: str, instance: _Instance, mirrors: Sequence[Mirror]
) -> Iterator[Trial]:
    """Yield the true trial, which balances the first foil, and then the foils."""
    premises = map(instance.renderer.render_sentence, structure.premises)
    fields = {
        "context": "\n".join(f"{number}. {text}" for number, text in enumerate(premises, start=1)),
        "steps": str(len(structure.lines)),
        "domain": domain,
    }
    candidates = [(mirrors[0].family, instance.candidate)]
    candidates += [(mirror.family, instance.apply_mirror(mirror).candidate) for mirror in mirrors]
    for number, (family, candidate) in enumerate(candidates):
        yield Trial(
            id=f"{structure.name}-{domain}-{number}",
            group=structure.name,
            label=number == 0,
            fields=fields | {"candidate": candidate},
            family=family,
        )


def _reverse_conjuncts(conjunction: Formula) -> Formula:
    assert isinstance(conjunction, Compound)
    return replace(conjunction, parts=conjunction.parts[::-1])
