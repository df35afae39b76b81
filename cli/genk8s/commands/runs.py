"""Commands that work on a stored run."""

import typer

app = typer.Typer()
