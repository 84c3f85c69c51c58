"""Enumerated values and shared defaults of options, and helpers that validate options."""

from collections.abc import Collection, Iterable
from typing import Literal, get_args

from yeasayer.core.errors import InputError, format_values, suggest_match

Format = Literal["auto", "chat", "completion"]
Intervals = Literal["default", "percentile"]
Pooling = Literal["auto", "last", "mean"]
RepairLevel = Literal["margins", "default", "all"]
Study = Literal[
    "reasoning-flow",
    "maze-easy",
    "maze-hard",
    "sweep",
    "four-shot",
    "reasoning",
    "base",
    "qa",
    "transfer",
    "scale",
]
STUDIES: tuple[Study, ...] = get_args(Study)

DEFAULT_CONCURRENCY = 8
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_EXPORT_FORMATS = "svg,pdf,csv,md,tex"
DEFAULT_NEW_TOKENS = 16
DEFAULT_PROBE_C = 1.0
DEFAULT_TIMEOUT = 300.0

# The range of scikit-learn's default grid, on which the solver is tested.
_MIN_C, _MAX_C = 1e-4, 1e4
_MAX_C_COUNT = 10


def check_choice(flag: str, value: object, choices: Collection[str]) -> None:
    if value not in [*choices]:
        raise InputError(
            f"Unknown {flag} {format_values([value])}. Choose from {', '.join(choices)}."
            f"{suggest_match(str(value), choices)}"
        )


def parse_c_values(value: str | float | list[float]) -> tuple[float, ...]:
    """Return the distinct values of `--probe-c`, in ascending order."""
    items = value if isinstance(value, list) else str(value).split(",")
    try:
        c_values = sorted({*map(float, items)})
    except ValueError:
        c_values = []
    if not 0 < len(c_values) <= _MAX_C_COUNT or not all(_MIN_C <= c <= _MAX_C for c in c_values):
        raise InputError(
            f"--probe-c must be 1 to {_MAX_C_COUNT} numbers from {_MIN_C:g} to {_MAX_C:g}, such as "
            f"0.01,0.1,1; got {format_values([value])}."
        )
    return tuple(c_values)


def parse_class_prior(value: str | list[float]) -> tuple[float, ...]:
    """Return the rates of `--class-prior`, normalized to a sum of 1."""
    try:
        rates = [*map(float, value.split(",") if isinstance(value, str) else value)]
    except ValueError:
        rates = []
    if not rates or min(rates) < 0 or not 0 < sum(rates) < float("inf"):
        raise InputError(
            "--class-prior must be a rate or count of at least 0 for each answer, such as "
            f"0.5,0.3,0.2; got {format_values([value])}."
        )
    return tuple(rate / sum(rates) for rate in rates)


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_options_unset(names: Iterable[str], reason: str) -> None:
    """Raise `InputError` if `names`, the options that were set but do not apply, is not empty."""
    if flags := ", ".join(map(format_flag, names)):
        raise InputError(f"{flags} cannot be used {reason}.")
