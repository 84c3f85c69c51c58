"""Run the command line in this process."""

import io
import os
import signal
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from yeasayer.cli import main


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments):
    with (
        mock.patch("sys.argv", ["yeasayer", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        mock.patch.object(signal, "signal"),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as caught,
    ):
        main()
    return CommandResult(caught.value.code or 0, stdout.getvalue(), stderr.getvalue())
