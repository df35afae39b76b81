"""The `genk8s` command."""

import io
import sys
from typing import Annotated

import typer

from genk8s.commands import (
    catalogue,
    data,
    drill,
    jobs,
    monitoring,
    originals,
    output,
    planning,
    runs,
    submit,
    sweeps,
    training,
)
from genk8s_trainers import __version__
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.utils.logging import mask_output

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (training, planning, sweeps, runs, catalogue, output, data, originals, monitoring, submit, jobs, drill):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Train generative models here or on Kubernetes: kill any pod, resize the job, get the same model."""


def run_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not end a command.
        sys.stdout.reconfigure(errors="backslashreplace")
    mask_output()
    try:
        app(prog_name="genk8s")
    except Genk8sError as error:
        print(f"genk8s: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
