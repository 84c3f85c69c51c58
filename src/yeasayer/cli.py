"""The `yeasayer` program: its subcommands, signal handling and exit codes."""

import io
import os
import signal
import sys
from collections.abc import Collection
from typing import Annotated, NoReturn

import typer

from yeasayer.commands import COMMANDS
from yeasayer.core.errors import InputError, use_flag_names
from yeasayer.reporting.terminal_encoding import ERROR_HANDLER

INPUT_ERROR_EXIT_CODE = 2


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"yeasayer {version('yeasayer')}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", metavar=" ", callback=_print_version, help="Print the version."),
    ] = False,
) -> None:
    """Find out why a language model gets yes/no questions wrong, and repair it."""


def build_app(arguments: Collection[str] | None = None) -> typer.Typer:
    """Return the app. With `arguments`, only the subcommands among them are imported."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_parse_global_options)
    for command in COMMANDS:
        for name, help_text in command.subcommands.items():
            is_needed = arguments is None or name in arguments
            function = command.load_attribute("cli", name) if is_needed else lambda: None
            app.command(name, help=help_text)(function)
    return app


def main() -> None:
    # Raise KeyboardInterrupt on SIGTERM too, so that pending outputs are cached before exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ERROR_HANDLER)
    with use_flag_names():
        try:
            build_app(sys.argv[1:])(prog_name="yeasayer")
        except InputError as error:
            _exit_with_error(str(error))


def _exit_with_error(message: str) -> NoReturn:
    # A message may quote a file or a server, whose control characters must not reach the terminal.
    escaped = "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in message
    )
    typer.echo(f"yeasayer: {escaped}", err=True)
    sys.exit(INPUT_ERROR_EXIT_CODE)
