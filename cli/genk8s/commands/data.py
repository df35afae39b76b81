"""Commands that prepare data, score a model and check a family."""

import dataclasses
import shlex
from typing import Annotated

import typer

from genk8s.commands.options import AsJson, ConfigFile, FamilyName, Overrides, needs_training_extra, print_json
from genk8s.progress import showing_progress
from genk8s_trainers.family import LOCAL_PRESET, find_family

app = typer.Typer()

Procs = Annotated[int | None, typer.Option(min=1, help="Processes; by default one for each GPU, or one.")]


@app.command()
def prepare(
    family: FamilyName,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder, a tar or zip archive, or an s3:// URL.")],
    out: Annotated[str, typer.Option(help="Where the data go: a folder or an s3:// URL.")],
    overrides: Overrides = None,
    preset: Annotated[str, typer.Option(help="The preset that will train on the data.")] = LOCAL_PRESET,
    config_file: ConfigFile = None,
    procs: Procs = None,
    as_json: AsJson = False,
) -> None:
    """Turn your files into the format that a family trains on. The same command again resumes."""
    found = find_family(family)
    config = found.resolve(preset, config_file, overrides or ())
    needs_training_extra()
    from genk8s_trainers.batch.prepare import Prepare
    from genk8s_trainers.batch.processes import count_processes, helped_by

    work = Prepare(found.reference, dataclasses.asdict(config), source, out)
    with showing_progress("Preparing", as_json) as bar, helped_by(work, count_processes(procs, config.train.device)):
        report = work(bar)
    if as_json:
        print_json(report)
    else:
        print(f"{work.describe(report)}\nTrain on them by adding: {shlex.quote(f'data.path={out}')}")
