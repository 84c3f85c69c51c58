"""Validate keyword options into frozen configs, whose fields also describe the CLI's flags."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from yeasayer.core.errors import InputError, suggest_match
from yeasayer.core.options import check_choice, format_flag

_MAX_VALUE_LENGTH = 80
# Keyed by pydantic's error type.
_TYPE_DESCRIPTIONS = {
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "a boolean",
    "list_type": "a list",
    "dict_type": "a dict",
    "is_instance_of": "a path",
}
_RANGE_ERRORS = ("greater_than", "greater_than_equal", "less_than", "less_than_equal")


@dataclass(frozen=True)
class Flag:
    """How a field appears on the command line.

    Attributes:
        panel: The section of `--help`.
        cli_type: The type that the command line parses, if it is not the field's annotation.
    """

    panel: str
    metavar: str | None = None
    cli_type: Any = None


def declare_option(
    default: Any,
    description: str,
    panel: str,
    metavar: str | None = None,
    cli_type: Any = None,
    **field_arguments: Any,
) -> Any:
    """Return a field that is also a flag. `field_arguments`, such as `ge`, go to `Field`."""
    field: FieldInfo = Field(default, description=description, **field_arguments)
    field.metadata.append(Flag(panel, metavar, cli_type))
    return field


def describe_field(field: FieldInfo) -> str:
    """Return the help text of `field`, followed by its default where that is a string or number."""
    default = field.default
    if type(default) not in (str, int, float) or default == "default":
        return str(field.description)
    return (
        f"{field.description} Default: {default if isinstance(default, str) else f'{default:g}'}."
    )


class BaseConfig(BaseModel):
    """Validated options. None means "not set", and an invalid value raises `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    def __init__(self, /, **options: Any) -> None:
        fields = type(self).model_fields
        _check_option_names(options, fields)
        # A field of type Any holds an object, such as an array or an estimator.
        values = {
            name: value if fields[name].annotation is Any else _convert_to_builtin(value)
            for name, value in options.items()
            if value is not None
        }
        try:
            super().__init__(**values)
        except ValidationError as error:
            _raise_input_error(error, fields, values)

    @classmethod
    def select_fields(cls, *names: str) -> FieldSelection:
        return FieldSelection(cls, names)

    @classmethod
    def exclude_fields(cls, *names: str) -> FieldSelection:
        return FieldSelection(cls, tuple(name for name in cls.model_fields if name not in names))

    def get_options(self, *names: str) -> dict[str, Any]:
        """Return the options that were set: those among `names`, or by default all of them."""
        selected = self.model_fields_set.intersection(names or self.model_fields_set)
        return {name: value for name, value in self if name in selected}

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`, in which None unsets an option."""
        return type(self)(**self.get_options() | changes)


@dataclass(frozen=True)
class FieldSelection:
    """The fields of a config that one command accepts."""

    config_class: type[BaseConfig]
    names: tuple[str, ...]


type FieldSource = type[BaseConfig] | FieldSelection


def collect_fields(sources: Iterable[FieldSource]) -> dict[str, FieldInfo]:
    """Return the fields of `sources` by name, in order."""
    return {
        name: selection.config_class.model_fields[name]
        for selection in map(_to_selection, sources)
        for name in selection.names
    }


class ConfigSet:
    """The keywords of one call, validated into a config for each of `sources`.

    Attributes:
        options: The validated values of the options that were set, in the order of the call.
    """

    def __init__(self, options: Mapping[str, Any], sources: Iterable[FieldSource]) -> None:
        selections = [*map(_to_selection, sources)]
        _check_option_names(options, collect_fields(selections))
        self._configs: dict[type[BaseConfig], BaseConfig] = {}
        values: dict[str, Any] = {}
        for selection in selections:
            keywords = {name: options[name] for name in selection.names if name in options}
            config = self._configs[selection.config_class] = selection.config_class(**keywords)
            values |= config.get_options()
        self.options = {name: values[name] for name in options if name in values}

    def __getitem__[Config: BaseConfig](self, config_class: type[Config]) -> Config:
        return cast(Config, self._configs[config_class])

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return each config's values with its defaults, under a key such as "data" or "model"."""
        return {
            config_class.__name__.removesuffix("Config").lower(): config.model_dump()
            for config_class, config in self._configs.items()
        }


def document_options[Function: Callable[..., Any]](
    sources: Iterable[FieldSource],
) -> Callable[[Function], Function]:
    """List the fields of `sources` in a function's signature and docstring, for `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for name, field in collect_fields(sources).items():
            if name not in signature.parameters:
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(name, kind, default=field.default))
                lines.append(f"    {name}: {describe_field(field)}")
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines).lstrip()
        return function

    return decorate


def _to_selection(source: FieldSource) -> FieldSelection:
    return source if isinstance(source, FieldSelection) else source.exclude_fields()


def _check_option_names(names: Iterable[str], fields: Mapping[str, FieldInfo]) -> None:
    for name in names:
        if name not in fields:
            raise InputError(f"Unknown option {name!r}.{suggest_match(name, fields)}")


def _convert_to_builtin(value: Any) -> Any:
    """Convert NumPy values to Python's, and containers to lists and dicts."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_convert_to_builtin(key): _convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [*map(_convert_to_builtin, value)]
    return value


def _raise_input_error(
    error: ValidationError, fields: Mapping[str, FieldInfo], values: Mapping[str, Any]
) -> NoReturn:
    details = error.errors()
    first_error = details[0]
    if isinstance(cause := first_error.get("ctx", {}).get("error"), InputError):
        raise cause from None
    name = str(first_error["loc"][0])
    flag, value = format_flag(name), values.get(name)
    if first_error["type"] == "missing":
        raise InputError(f"{flag} is required.") from None
    if first_error["type"] == "literal_error":
        check_choice(flag, value, get_args(fields[name].annotation))
    if first_error["type"] in _RANGE_ERRORS:
        constraint = _describe_range(fields[name])
    else:
        # A union fails once for each of its members, and a container for each invalid item.
        failures = [detail for detail in details if detail["loc"][0] == name]
        if item_failures := [detail for detail in failures if len(detail["loc"]) > 2]:
            failures, flag = item_failures, f"Each item of {flag}"
        types = (_TYPE_DESCRIPTIONS.get(detail["type"], "valid") for detail in failures)
        constraint = " or ".join(dict.fromkeys(types))
    raise InputError(f"{flag} must be {constraint}; got {value!r:.{_MAX_VALUE_LENGTH}}.") from None


def _describe_range(field: FieldInfo) -> str:
    templates = {"ge": "{:,} or more", "gt": "above {:,}", "le": "at most {:,}", "lt": "below {:,}"}
    bounds = {
        key: getattr(constraint, key)
        for key in templates
        for constraint in field.metadata
        if hasattr(constraint, key)
    }
    if bounds.keys() == {"ge", "le"}:
        return "from {ge:,} to {le:,}".format_map(bounds)
    return " and ".join(templates[key].format(bound) for key, bound in bounds.items())
