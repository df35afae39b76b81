"""Commands that show how runs went."""

import typer

app = typer.Typer()
