"""Commands that exchange configs and weights with a family's original project."""

import typer

app = typer.Typer()
