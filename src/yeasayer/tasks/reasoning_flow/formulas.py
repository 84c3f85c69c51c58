"""Parse a structure's symbolic proof, and derive the properties that the foil rules need."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from yeasayer.core.errors import InputError
from yeasayer.tasks.reasoning_flow.steps import parse_step

_FORMULA = re.compile(r"(?:[A-Z]|\([a-z]\)|[∀∃][a-z]|[()¬∧∨→↔])+")
_ATOM = re.compile(r"[A-Z](?:\([a-z]\))?")
_NAME = re.compile(r"[A-Z]\(([a-w])\)")
_GUARDED_UNIVERSAL = re.compile(r"∀([x-z])\([A-Z]\(\1\)→[^∀]*")


@dataclass(frozen=True, slots=True)
class Proof:
    """Each step's formula without spaces, and the indices of the steps that cite no other."""

    formulas: tuple[str, ...]
    premise_indices: tuple[int, ...]

    @classmethod
    def from_lines(cls, lines: Sequence[str]) -> Proof:
        steps = [parse_step(line, number) for number, line in enumerate(lines, start=1)]
        formulas = tuple(step.text.replace(" ", "") for step in steps)
        # "Assume A" opens a sub-proof. It cites nothing, yet it is not a premise.
        if not all(map(_is_formula, formulas)):
            raise InputError("a symbolic step is not a plain formula")
        premises = tuple(index for index, step in enumerate(steps) if not step.is_derived)
        if not premises or not steps[-1].is_derived:
            raise InputError("the symbolic proof does not derive its last step from premises")
        return cls(formulas, premises)

    @property
    def premises(self) -> list[str]:
        return [self.formulas[index] for index in self.premise_indices]

    @property
    def has_witness_in_conclusion(self) -> bool:
        """Whether the conclusion uses a name introduced during the proof, which invalidates it."""
        premise_names = _NAME.findall(" ".join(self.premises))
        return not set(_NAME.findall(self.formulas[-1])) <= set(premise_names)

    @property
    def has_only_guarded_universals(self) -> bool:
        """Whether an entity with no properties may exist, so that no "every x is P" follows."""
        return all(
            _GUARDED_UNIVERSAL.fullmatch(formula) for formula in self.premises if "∀" in formula
        )

    @property
    def conjuncts(self) -> list[str]:
        """The top-level conjuncts of the conclusion, in order."""
        parts, pending = [], [self.formulas[-1]]
        while pending:
            formula = pending.pop()
            depths = _compute_depths(formula)
            top_level = "".join(
                " " if depth else character
                for character, depth in zip(formula, depths, strict=True)
            )
            if formula.startswith("(") and top_level.strip() == ")":
                pending.append(formula[1:-1])
            elif (split_index := top_level.find("∧")) >= 0 and not re.search("[∨→↔]", top_level):
                pending += [formula[split_index + 1 :], formula[:split_index]]
            else:
                parts.append(formula)
        return parts


def is_atom(formula: str) -> bool:
    return _ATOM.fullmatch(formula) is not None


def _is_formula(text: str) -> bool:
    depths = _compute_depths(text)
    return _FORMULA.fullmatch(text) is not None and min(depths) == depths[-1] == 0


def _compute_depths(formula: str) -> list[int]:
    """Return the parenthesis nesting depth after each character."""
    return list(accumulate((character == "(") - (character == ")") for character in formula))
