"""First-order formulas, and the parser of the notation in structures.toml."""

import ast
from dataclasses import dataclass
from typing import Literal

Operator = Literal["not", "and", "or", "implies", "iff", "all", "some"]

_OPERATORS: dict[type[ast.AST], Operator] = {
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Gt: "implies",
    ast.Eq: "iff",
}


@dataclass(frozen=True, slots=True)
class Atom:
    symbol: str
    terms: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Compound:
    """An operator applied to `parts`. Only a quantifier has `variables`."""

    operator: Operator
    parts: tuple[Atom | Compound, ...]
    variables: tuple[str, ...] = ()


Formula = Atom | Compound


def parse_formula(text: str) -> Formula:
    """Parse `~`, `&`, `|`, `->`, `<->` (tightest first), `all(x, y, ...)` and `some(x, ...)`."""
    # Python's comparisons have lower precedence than its bitwise operators, as arrows must.
    return _convert_ast(ast.parse(text.replace("<->", "==").replace("->", ">"), mode="eval").body)


def _convert_ast(node: ast.expr) -> Formula:
    match node:
        case ast.Name(id=symbol):
            return Atom(symbol)
        case ast.UnaryOp(op=ast.Invert(), operand=part):
            return Compound("not", (_convert_ast(part),))
        case (
            ast.BinOp(left=left, op=operator, right=right)
            | ast.Compare(left=left, ops=[operator], comparators=[right])
        ):
            return Compound(_OPERATORS[type(operator)], (_convert_ast(left), _convert_ast(right)))
        case ast.Call(func=ast.Name(id="all" | "some" as quantifier), args=[*variables, body]):
            return Compound(quantifier, (_convert_ast(body),), tuple(map(ast.unparse, variables)))
        case ast.Call(func=ast.Name(id=symbol), args=terms):
            return Atom(symbol, tuple(map(ast.unparse, terms)))
    raise ValueError(f"Not a formula: {ast.unparse(node)}")


def get_free_symbols(formula: Formula) -> set[str]:
    """Return the predicates, propositions and free terms of `formula`."""
    if isinstance(formula, Atom):
        return {formula.symbol, *formula.terms}
    return {symbol for part in formula.parts for symbol in get_free_symbols(part)} - set(
        formula.variables
    )
