"""Commands that show how runs went."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from genk8s import syncing
from genk8s.commands.options import KubeContext, Namespace, RunLocation, open_run
from genk8s.replacing import check_report_may_go, locate, sealed
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import is_remote
from genk8s_trainers.utils.extras import missing_extra
from genk8s_trainers.utils.formatting import counted

app = typer.Typer()


@app.command()
def report(
    locations: Annotated[list[str], typer.Argument(metavar="RUN...", help="Folders, s3:// URLs or jobs' names.")],
    out: Annotated[str, typer.Option(help="The page: a file or an s3:// URL.")] = "report.html",
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Write one self-contained HTML page about these runs: curves, previews, attempts, goodput and settings."""
    from genk8s.report.page import render

    if not out.lower().endswith((".html", ".htm")) or (is_remote(out) and out.count("/") < 3):
        raise UserError(f"--out must name an .html file, such as {out.rstrip('/')}/report.html.")
    store, name = locate(out)
    check_report_may_go(store, name)
    page = render([open_run(location, namespace, context) for location in locations])
    store.write(name, sealed(page.encode(errors="replace")))
    print(f"Open {out} in a browser.")


@app.command()
def sync(
    location: RunLocation,
    to: Annotated[Path | None, typer.Option(help="Send nothing; put the W&B and TensorBoard files here.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Send to W&B what a run recorded offline."""
    run = open_run(location, namespace, context)
    family, segments = run.family, syncing.wandb_segments(run, unsynced_only=to is None)
    if to is not None:
        try:
            events = syncing.fetch_tensorboard(run, to / "tensorboard")
            for segment in segments:
                syncing.unpack_wandb(run, segment, to / "wandb")
        except OSError as error:
            raise UserError(f"Cannot write to {to}: {error.strerror}. Choose another --to.") from None
        print(f"Put {counted(len(segments), 'W&B segment')} and {counted(events, 'TensorBoard file')} in {to}")
    elif not segments:
        print(f"This {family} run has nothing for W&B that was not sent. It records with track.wandb=true.")
    elif importlib.util.find_spec("wandb") is None:
        raise missing_extra("wandb", "train")
    else:
        with tempfile.TemporaryDirectory(prefix="genk8s-sync-") as scratch:
            syncing.send_to_wandb(run, segments, Path(scratch))
        print(f"Sent {counted(len(segments), 'segment')} to W&B.")
