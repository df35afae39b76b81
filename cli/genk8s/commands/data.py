"""Commands that prepare data, score a model and check a family."""

import typer

app = typer.Typer()
