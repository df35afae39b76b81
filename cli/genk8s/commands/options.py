"""Arguments and output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from genk8s_trainers.family import family_names

FamilyName = Annotated[
    str, typer.Argument(metavar="FAMILY", help="A model family; see `genk8s families`.", autocompletion=family_names)
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A YAML or JSON file of settings.")]
RunLocation = Annotated[str, typer.Argument(metavar="RUN", help="A run: a folder or an s3:// URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
