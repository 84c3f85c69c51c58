"""The `judge` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from yeasayer.commands.console import exit_if_gate_failed, get_run_destination, print_result
from yeasayer.commands.judge.config import JUDGE_OPTIONS, WRITE_OPTIONS
from yeasayer.commands.options import (
    JsonOption,
    add_options,
)
from yeasayer.core.base_config import collect_fields


@add_options(*JUDGE_OPTIONS, *WRITE_OPTIONS)
def judge(
    run: Annotated[Path, typer.Argument(help="A run directory, or its threshold.json.")],
    file: Annotated[str, typer.Argument(help="Rows with the prompt's columns, or with margins.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the verdicts to this file.")],
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    from yeasayer.commands.judge import run as api

    write_options = {name: options.pop(name, None) for name in collect_fields(WRITE_OPTIONS)}
    with api.Judge(run, store=get_run_destination(None), **options) as judge:
        report = judge.write(file, out, **write_options)
    print_result(report, as_json)
    typer.echo(f"Verdicts: {out}", err=as_json)
    exit_if_gate_failed(report.gate_failure)
