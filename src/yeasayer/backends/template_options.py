"""The options that replace a chat template and set its variables."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic import JsonValue

from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError, check_unicode, format_values, suggest_match

MAX_TEMPLATE_BYTES = 1 << 20
# The renderer sets these variables, or takes them as its own parameters.
_RESERVED_NAMES = frozenset(
    {"messages", "conversations", "add_generation_prompt", "continue_final_message"}
    | {"chat_template", "tokenize", "return_assistant_tokens_mask", "sanitize_control_tokens"}
    | {"conversation", "padding", "truncation", "max_length", "return_tensors", "return_dict"}
    | {"tokenizer_kwargs", "date_directives"}
)


@dataclass(frozen=True)
class TemplateOptions:
    """`source` is the text of `--chat-template`, and `arguments` are those of `--template-arg`."""

    source: str | None = None
    arguments: Mapping[str, JsonValue] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.source is not None or bool(self.arguments)

    def get_metadata(self) -> dict[str, JsonValue]:
        """Return the options that are set, for a backend's metadata."""
        metadata: dict[str, JsonValue] = {
            "custom_chat_template": self.source,
            "template_args": dict(self.arguments),
        }
        return {key: value for key, value in metadata.items() if value}

    def check_arguments(self, source: str) -> None:
        """Raise `InputError` for an argument that the template `source` never reads."""
        if not self.arguments:
            return
        variables = _find_variables(source) - _RESERVED_NAMES
        if unused := [name for name in self.arguments if name not in variables]:
            raise InputError(
                f"--template-arg sets {format_values(unused)}, which the chat template never "
                f"reads. Its variables are {format_values(sorted(variables), 20) or 'none'}."
                f"{suggest_match(unused[0], variables)}"
            )


def load_template_options(config: ModelConfig) -> TemplateOptions:
    options = TemplateOptions(
        _read_source(config.chat_template), _parse_arguments(config.template_arg)
    )
    if options and config.format == "completion":
        raise InputError(
            "--chat-template and --template-arg have no effect with --format completion, which "
            "uses no chat template. Omit them, or omit --format."
        )
    if options.source is not None:
        _find_variables(options.source)
        options.check_arguments(options.source)
    return options


def _read_source(template: str | Path | None) -> str | None:
    """Return the text of the file `template`, or `template` itself if it has Jinja syntax."""
    if template is None or (isinstance(template, str) and _has_jinja_syntax(template)):
        return template
    path = Path(template)
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read --chat-template {str(path)!r}: {reason}.") from error
    if len(source.encode()) > MAX_TEMPLATE_BYTES:
        raise InputError(
            f"--chat-template {path.name!r} exceeds the limit of {MAX_TEMPLATE_BYTES >> 20} MiB."
        )
    if path.suffix == ".json":
        match _parse_value(source):
            case {"chat_template": str(source)}:
                pass
            case _:
                source = ""
    if not _has_jinja_syntax(source):
        raise InputError(
            f"--chat-template {path.name!r} holds no Jinja template. For a prompt with {{column}} "
            "fields, use --prompt-file."
        )
    return source


def _has_jinja_syntax(text: str) -> bool:
    return "{{" in text or "{%" in text


def _parse_arguments(option: str | list[str] | dict[str, Any] | None) -> dict[str, JsonValue]:
    arguments = dict(option) if isinstance(option, dict) else {}
    for item in [option] if isinstance(option, str) else option if isinstance(option, list) else []:
        name, separator, text = item.partition("=")
        if not separator or not name.isidentifier():
            raise InputError(f"--template-arg must be KEY=VALUE; got {format_values([item])}.")
        if name in arguments:
            raise InputError(f"--template-arg sets {name!r} twice. Pass it once.")
        arguments[name] = value = _parse_value(text)
        # A template would treat "False" as true, and find no key in a malformed object.
        if value is text and (text in ("True", "False", "None") or text.startswith(("{", '["'))):
            raise InputError(
                f"--template-arg {name} is not valid JSON; got {format_values([text])}. Write "
                "true, false, null and double quotes, or enclose a string in double quotes."
            )
    if reserved := sorted(_RESERVED_NAMES & arguments.keys()):
        raise InputError(f"--template-arg cannot set {format_values(reserved)}, which is reserved.")
    try:
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"--template-arg must hold only JSON values: {error}.") from error
    check_unicode(encoded)
    return dict(json.loads(encoded))


def _parse_value(text: str) -> Any:
    """Return the JSON value in `text`, or `text` itself if it is not JSON."""

    def reject_constant(name: str) -> NoReturn:
        raise ValueError(name)

    try:
        return json.loads(text, parse_constant=reject_constant)
    except ValueError, RecursionError:
        return text


def _find_variables(source: str) -> set[str]:
    """Return the names that the template `source` reads from its caller."""
    from jinja2 import Environment, TemplateSyntaxError, nodes
    from jinja2.ext import Extension
    from jinja2.meta import find_undeclared_variables
    from jinja2.parser import Parser

    class GenerationExtension(Extension):
        """Parses transformers' `generation` block, which does not change the rendered text."""

        tags = {"generation"}  # noqa: RUF012 (the type that Jinja declares)

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = Environment(extensions=["jinja2.ext.loopcontrols", GenerationExtension])
    try:
        tree = environment.parse(source)
        names = find_undeclared_variables(tree)
    except TemplateSyntaxError as error:
        raise InputError(
            f"The chat template does not compile: {error.message} (line {error.lineno})."
        ) from error
    read_names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    return (names & read_names) - {"raise_exception", "strftime_now"}
