"""The proof structures behind the trials, and the symmetries that generate their foils."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files

from yeasayer.tasks.logic.formulas import Formula, parse_formula


@dataclass(frozen=True, slots=True)
class ProofLine:
    """A proof step and the numbers of the lines that it follows from. A premise cites none."""

    formula: Formula
    cited_lines: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Mirror:
    """An edit that turns the conclusion into a foil, and the foil back into the conclusion.

    A negation reverses the polarity of its one symbol. The other families exchange symbols in
    pairs. Editing the premises in the same way makes the foil follow, and the conclusion fail.
    """

    family: str
    symbols: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Structure:
    name: str
    lines: tuple[ProofLine, ...]
    mirrors: tuple[Mirror, ...]

    @property
    def premises(self) -> list[Formula]:
        return [line.formula for line in self.lines if not line.cited_lines]

    @property
    def conclusion(self) -> Formula:
        return self.lines[-1].formula


def load_structures() -> list[Structure]:
    tables = tomllib.loads((files(__package__) / "structures.toml").read_text(encoding="utf-8"))
    return [
        Structure(
            name,
            tuple(map(_parse_proof_line, table["proof"].splitlines())),
            tuple(
                Mirror(family, tuple(symbols))
                for family, *symbols in map(str.split, table["foils"])
            ),
        )
        for name, table in tables.items()
    ]


def _parse_proof_line(text: str) -> ProofLine:
    formula, _, citations = text.split(maxsplit=1)[1].partition(" from ")
    return ProofLine(parse_formula(formula), tuple(map(int, citations.split())))
