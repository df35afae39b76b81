"""The command that gets a script's files out of its run."""

import os
from pathlib import Path
from typing import Annotated

import typer

from genk8s.commands.options import AsJson, KubeContext, Namespace, RunLocation, open_run, print_result
from genk8s.terminal.run_summary import printable
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.output import Files, StoredFile, digest_of, folders_of, read_parts
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.store import DamagedError
from genk8s_trainers.utils.formatting import counted

app = typer.Typer()


@app.command()
def output(
    location: RunLocation,
    paths: Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="Only these files or folders.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Put the files here; by default, list them.")] = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """List or fetch what a script has written to GENK8S_OUTPUT. No file of yours is replaced."""
    run = open_run(location, namespace, context)
    if not is_script(run.family):
        raise UserError(f"{run.url} is a run of {run.family}, not of a script. Get its weights with `genk8s export`.")
    files = _stored_files(run, paths or [])
    while to is not None:
        try:
            run.output.download(files, to, present=_present(files, to))
            break
        except OSError as error:
            raise UserError(f"Cannot write to {to}: {error.strerror}. Choose another --to.") from None
        except DamagedError:
            # A job that is running may have replaced this version meanwhile.
            tried, files = files, _stored_files(run, paths or [])
            if files == tried:
                raise
    listing = "\n".join(f"{file.size:>15,}  {path}" for path, file in files.items())
    text = listing if to is None else f"Put {counted(len(files), 'file')} in {to}"
    print_result(as_json, {path: file.size for path, file in files.items()}, printable(text))


def _stored_files(run: Run, wanted: list[str]) -> Files:
    version = run.output.newest()
    if not (version and version.files):
        raise UserError(f"{run.url} has no output yet. A script must write to the folder that GENK8S_OUTPUT names.")
    chosen: Files = {}
    for name in wanted:
        found = {path: file for path, file in version.files.items() if name.rstrip("/") in (path, *folders_of(path))}
        if not found:
            raise UserError(f"The output has no {name}. Leave it out to list what there is.")
        chosen |= found
    return chosen or version.files


def _present(files: Files, folder: Path) -> set[str]:
    found = {path for path in files if os.path.lexists(folder / path)}
    for path in sorted(found):
        if not _holds(folder / path, files[path]):
            raise UserError(
                f"{folder / path} exists, and differs from the run's. Move it away, or choose another --to."
            )
    return found


def _holds(path: Path, file: StoredFile) -> bool:
    if path.is_symlink():
        return str(path.readlink()) == file.link
    return path.is_file() and (None, *map(digest_of, read_parts(path))) == file.content
