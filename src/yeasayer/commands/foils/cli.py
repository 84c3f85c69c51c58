"""The command-line interface of `foils`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from yeasayer.commands.console import get_run_destination, print_result
from yeasayer.commands.foils.config import FOILS_OPTIONS
from yeasayer.commands.options import (
    JsonOption,
    ModelArgument,
    RunDirectoryOption,
    add_options,
)
from yeasayer.core.configs import CLUSTER_FIELDS


@add_options(*FOILS_OPTIONS, exclude=CLUSTER_FIELDS)
def foils(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the trials to this file.")],
    run: RunDirectoryOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    from yeasayer.commands.foils import run as api

    print_result(api.write_foils(model, out=out, run=get_run_destination(run), **options), as_json)
    typer.echo(f"Trials: {out}", err=as_json)
