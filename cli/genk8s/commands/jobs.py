"""Commands that operate jobs on a cluster."""

import typer

app = typer.Typer()
