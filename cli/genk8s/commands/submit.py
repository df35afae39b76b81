"""The command that sends work to a cluster."""

import typer

app = typer.Typer()
